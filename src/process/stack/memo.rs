//! Recognizing a stack without walking it.
//!
//! A walk is a function of its starting registers and of the words it read. If they are the same
//! again, so is the result, and comparing words is several times quicker than looking up rules.
//!
//! Stacks that start alike form a trie, flattened into a hash table: the first word that differs
//! from one remembered walk is mixed into the key, which leads to the next candidate.

use devsan_shadow::StackId;
use hashbrown::HashTable;

use super::table::mix;
use super::walk::{Evidence, Registers};

/// Walks that one thread remembers. One more, and it starts afresh.
const CAPACITY: usize = 1024;
/// Beyond this many candidates, walking is quicker.
const MAX_CANDIDATES: usize = 8;

/// One thread's walks on its own stack.
#[derive(Default)]
pub(super) struct Memo(HashTable<Remembered>);

struct Remembered {
    key: u64,
    stack: StackId,
    evidence: Evidence,
}

/// Where a walk that was not recognized belongs.
pub(super) struct Vacancy(u64);

impl Memo {
    #[inline]
    pub fn recall(&self, start: Registers, depth: usize) -> Result<StackId, Option<Vacancy>> {
        let mut key = mix((start.pc ^ depth << 48) as u64, start.sp);
        for _ in 0..MAX_CANDIDATES {
            let Some(Remembered {
                stack, evidence, ..
            }) = self.0.find(key, |walk| walk.key == key)
            else {
                return Err(Some(Vacancy(key)));
            };
            match first_difference(evidence, start) {
                Some(word) => key = mix(key, word),
                None if evidence.witnesses.iter().all(|call| call.is_current()) => {
                    return Ok(*stack);
                }
                None => return Err(Some(Vacancy(key))),
            }
        }
        Err(None)
    }

    /// # Safety
    /// Every word of `evidence` must be on the stack of the thread that this memo belongs to.
    pub unsafe fn remember(&mut self, Vacancy(key): Vacancy, stack: StackId, evidence: &Evidence) {
        if self.0.len() == CAPACITY {
            self.0.clear();
        }
        let evidence = evidence.clone();
        let entry = self.0.entry(key, |walk| walk.key == key, |walk| walk.key);
        entry.insert(Remembered {
            key,
            stack,
            evidence,
        });
    }
}

#[inline]
fn first_difference(evidence: &Evidence, start: Registers) -> Option<usize> {
    if evidence.bp.is_some_and(|bp| bp != start.bp) {
        return Some(start.bp);
    }
    // In order, and no further than they agree: so each is a word that a walk would read too.
    evidence.words.iter().find_map(|&(address, then)| {
        // SAFETY: on this thread's stack, as `remember` demands.
        let now = unsafe { (address as *const usize).read_volatile() };
        (now != then).then_some(now)
    })
}
