//! Recognizing a stack without walking it.
//!
//! A walk is a function of where it starts and of the words it reads. If they are the same again,
//! so is the result, and comparing words is several times quicker than looking up rules.
//!
//! Walks that start alike form a trie, flattened into a hash table. The first word that differs
//! from a branch is mixed into the key, which leads to the branch that goes on from there. So each
//! word of a stack is compared once, however many stacks are known.

use devsan_shadow::StackId;
use hashbrown::HashTable;

use super::table::mix;
use super::walk::{Frame, Limit, Registers, Walk, Word};

/// Walks that one thread remembers. One more, and it starts afresh.
const CAPACITY: usize = 3_500;

/// One thread's walks on its own stack.
#[derive(Default)]
pub(super) struct Memo(HashTable<Branch>);

struct Branch {
    key: u64,
    /// The rest of a walk, after the word where it left an earlier one.
    words: Box<[Word]>,
    witnesses: Box<[&'static Frame]>,
    stack: StackId,
}

#[inline]
fn root(start: &Registers, limit: Limit) -> u64 {
    let limit = limit.depth << 1 | usize::from(limit.at_interpreter);
    mix((start.pc ^ limit << 48) as u64, start.sp)
}

#[inline]
fn fork(key: u64, word: Word) -> u64 {
    mix(mix(key, word.address), word.value)
}

impl Memo {
    #[inline]
    pub fn recall(&self, start: &Registers, limit: Limit) -> Option<StackId> {
        let mut key = root(start, limit);
        loop {
            let branch = self.0.find(key, |branch| branch.key == key)?;
            // In order, and no further than they agree: so a walk would read each of them too.
            let changed = branch.words.iter().find_map(
                |&Word {
                     address,
                     value: then,
                 }| {
                    // SAFETY: on this thread's stack, as `remember` demands.
                    let value = unsafe { (address as *const usize).read_volatile() };
                    (value != then).then_some(Word { address, value })
                },
            );
            let Some(word) = changed else {
                return branch
                    .witnesses
                    .iter()
                    .all(|frame| frame.is_current())
                    .then_some(branch.stack);
            };
            key = fork(key, word);
        }
    }

    /// # Safety
    /// Every word of `walk` must be on the stack of the thread that this memo belongs to.
    pub unsafe fn remember(
        &mut self,
        start: &Registers,
        limit: Limit,
        walk: &Walk,
        stack: StackId,
    ) {
        let root = root(start, limit);
        let place = self
            .place(root, &walk.words)
            .filter(|_| self.0.len() < CAPACITY);
        let (key, words) = place.unwrap_or_else(|| {
            self.0.clear();
            (root, &walk.words)
        });
        let branch = Branch {
            key,
            words: words.into(),
            witnesses: walk.witnesses[..].into(),
            stack,
        };
        self.0.insert_unique(key, branch, |branch| branch.key);
    }

    /// Where a walk leaves the trie, and its words from there on. `None` if it parts from a branch
    /// at no word: then the rules have changed, because a library was replaced.
    fn place<'a>(&self, mut key: u64, mut words: &'a [Word]) -> Option<(u64, &'a [Word])> {
        while let Some(branch) = self.0.find(key, |branch| branch.key == key) {
            let at = words.iter().zip(&branch.words).position(|(a, b)| a != b)?;
            if words[at].address != branch.words[at].address {
                return None;
            }
            (key, words) = (fork(key, words[at]), &words[at + 1..]);
        }
        Some((key, words))
    }
}
