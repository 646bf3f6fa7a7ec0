//! Memory that nothing has written.
//!
//! No shadow records that. New memory is [filled](fills) with a pattern, so whatever writes or moves it, seen or not, keeps
//! the state right. Checked kernels look for the pattern in what they load, and the host in what it [downloads].

mod downloads;
mod fills;

use devsan_shadow::BufferRef;
use hashbrown::HashSet;

pub(super) use self::fills::ArrayFills;

/// Nothing else would bound the buffers that are remembered.
const MOST_BLAMED: usize = 1 << 16;

/// The buffers whose unwritten bytes a finding has explained. A kernel that has read such bytes may pass them on, and to report
/// each later read of those would make many findings of one bug.
#[derive(Default)]
pub(super) struct Blamed {
    read: HashSet<BufferRef>,
    /// The same kernels may have written these.
    derived: HashSet<BufferRef>,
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

    pub fn is_derived(&self, buffer: BufferRef) -> bool {
        self.derived.contains(&buffer)
    }

    fn has(&self, buffer: BufferRef) -> bool {
        self.read.contains(&buffer) || self.is_derived(buffer)
    }
}
