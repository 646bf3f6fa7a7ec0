//! Keeping a [directory](devsan_instrument::directory) up to date, for the kernels that load pointers from memory.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use devsan_instrument::directory::{self, ANYTHING, Entry};
use devsan_shadow::Shadow;

use crate::report::sink;
use crate::sys::SharedWords;

const MOST_BLOCKS: usize = (1 << 16) - 1;
const WORDS: usize = size_of::<Entry>() / size_of::<u64>();
/// No index has this version, which is odd.
const STALE: u64 = u64::MAX;

pub struct Directory {
    /// It starts with a directory in which every access passes. The device has it at the host's address.
    memory: SharedWords,
    /// That of the index when it was written.
    version: AtomicU64,
}

impl Directory {
    pub const WORDS: usize = (ANYTHING.len() + MOST_BLOCKS + 2) * WORDS;

    /// `memory` must have [`WORDS`](Self::WORDS).
    pub fn new(memory: SharedWords) -> Self {
        let made = Self {
            memory,
            version: AtomicU64::new(STALE),
        };
        made.write(0, ANYTHING.into_iter());
        made
    }

    /// The count comes last, so that a running kernel is not sent beyond what has been written.
    fn write(
        &self,
        first: usize,
        entries: impl DoubleEndedIterator<Item = Entry> + ExactSizeIterator,
    ) {
        for (place, entry) in self.memory.as_chunks::<WORDS>().0[first..]
            .iter()
            .zip(entries)
            .rev()
        {
            place
                .iter()
                .zip(entry)
                .for_each(|(word, value)| word.store(value, Relaxed));
        }
    }

    /// Only a launch calls this, so its context is running.
    pub(super) fn refresh(&self, shadow: &Shadow, version: u64) -> bool {
        if self.version.load(Relaxed) == version {
            return true;
        }
        let (blocks, is_settled) = shadow.blocks_for_kernels();
        let entries = Vec::from_iter(
            blocks
                .iter()
                .map(|[block, usable]| [block.start, block.len, usable.start, usable.len]),
        );
        let fits = entries.len() <= MOST_BLOCKS;
        if fits {
            self.write(ANYTHING.len(), directory::of(&entries));
            self.version
                .store(if is_settled { version } else { STALE }, Relaxed);
        }
        fits
    }

    #[cold]
    pub(super) fn say_that_it_is_full() {
        sink::limit(format_args!(
            "a pointer that a kernel loads from memory is not checked while there are more than {MOST_BLOCKS} buffers"
        ));
    }

    pub(super) fn address(&self, lists_buffers: bool) -> u64 {
        self.memory.address()
            + if lists_buffers {
                size_of_val(&ANYTHING) as u64
            } else {
                0
            }
    }
}
