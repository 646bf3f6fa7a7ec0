//! Heap blocks that device work has been given. Each has a record so that pending work and lists can
//! name it. No check of an address finds that record: the heap's own records decide those.

use crate::index::Tier;
use crate::{Buffer, BufferRef, Described, DeviceId, Family, Origin, Shadow, Site};

impl Shadow {
    /// The record of the live block that starts at `start`, if it has one.
    pub fn heap_block_at(&self, start: u64) -> Option<BufferRef> {
        let buffer = self.index.find(Tier::Heap, start)?;
        (self[buffer].user.start == start).then_some(buffer)
    }

    /// Gives a block a record, in place of any that lie in its way.
    pub fn track_heap_block(&mut self, block: Described) -> Option<BufferRef> {
        for old in self.index.overlapping(Tier::Heap, block.span) {
            self.forget(old);
        }
        let (device, family) = (DeviceId::NONE, Family(&"free"));
        self.insert_beside(Buffer {
            memory: block.memory,
            ..Buffer::new(block.span, device, Origin::Heap, family, block.allocated)
        })
    }

    /// The block has been freed. A list that names it is told so when it runs again.
    pub fn free_heap_block(&mut self, buffer: BufferRef, site: Site) {
        if self.get(buffer).is_some() {
            self.begin_free(buffer, site, None);
            self.forget(buffer);
        }
    }
}
