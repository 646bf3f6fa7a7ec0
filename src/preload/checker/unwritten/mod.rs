//! Memory that nothing has written.
//!
//! No shadow records that. New memory is [filled](fills) with a pattern, as are [arrays], so whatever writes or moves it, seen or not, keeps
//! the state right. Checked kernels look for the pattern in what they load, [scans] in what
//! a framework's own are about to read, and the host in what it [downloads].

mod arrays;
mod downloads;
mod fills;
mod scans;

use devsan_shadow::{BufferRef, Time};
use hashbrown::{HashMap, HashSet};

pub(super) use self::arrays::ArrayFills;
pub(super) use self::scans::Scans;
pub use self::scans::{Input, Words};

/// Nothing else would bound the buffers that are remembered.
const MOST_BLAMED: usize = 1 << 16;
/// Copies may go round in a circle.
const LONGEST_CHAIN: usize = 8;

/// The buffers that the host has written in full, and when. One word of the pattern in those is chance, which a kernel that makes billions
/// of random integers will have.
#[derive(Default)]
pub(super) struct Uploads(HashMap<BufferRef, Time>);

impl Uploads {
    fn add(&mut self, buffer: BufferRef, time: Time) {
        if self.0.len() >= MOST_BLAMED {
            self.0.clear();
        }
        self.0.entry(buffer).or_insert(time);
    }

    pub fn was_before(&self, buffer: BufferRef, time: Time) -> bool {
        self.0.get(&buffer).is_some_and(|&uploaded| uploaded < time)
    }
}

/// The buffers whose unwritten bytes a finding has explained. A kernel that has read such bytes may pass them on, and to report
/// each later read of those would make many findings of one bug.
#[derive(Default)]
pub(super) struct Blamed {
    read: HashSet<BufferRef>,
    /// The same kernels may have written these.
    derived: HashSet<BufferRef>,
    /// The buffer that each was last copied from. A kernel's finding is often made after such a copy was submitted.
    sources: HashMap<BufferRef, BufferRef>,
}

impl Blamed {
    pub fn add(
        &mut self,
        read: impl Iterator<Item = BufferRef>,
        derived: impl Iterator<Item = BufferRef>,
    ) {
        if self.read.len() + self.derived.len() >= MOST_BLAMED {
            *self = Self::default();
        }
        self.read.extend(read);
        self.derived.extend(derived);
    }

    fn note_copy(&mut self, destination: BufferRef, source: BufferRef) {
        if self.sources.len() >= MOST_BLAMED {
            self.sources.clear();
        }
        self.sources.insert(destination, source);
    }

    pub fn is_derived(&self, buffer: BufferRef) -> bool {
        let chain = std::iter::successors(Some(&buffer), |&buffer| self.sources.get(buffer));
        chain
            .take(LONGEST_CHAIN)
            .any(|buffer| self.derived.contains(buffer))
    }

    fn has(&self, buffer: BufferRef) -> bool {
        self.read.contains(&buffer) || self.is_derived(buffer)
    }
}
