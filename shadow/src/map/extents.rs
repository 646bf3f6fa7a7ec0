//! How far a checked kernel may go from a pointer, and what it may have meant if it goes further.

use crate::buffer::Slab;
use crate::index::Tier;
use crate::{Buffer, BufferRef, Described, Origin, Phase, Role, Shadow, Span};

/// The buffer that a pointer is held to, as it was at the launch.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub buffer: BufferRef,
    pub described: Described,
    /// With its padding.
    pub block: Span,
}

/// What was at an address when a kernel was launched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occupant {
    /// Padding, or a part of a pool that has not been handed out.
    Nothing,
    Buffer(Described),
    /// A pool has been shared out anew since.
    Forgotten,
    /// Memory that the map knows nothing of, if any.
    Unknown,
}

impl Extent {
    /// The bytes that may be used. A freed buffer has none.
    #[inline]
    pub fn usable(&self) -> Span {
        let Described { span, phase, .. } = self.described;
        Span::new(span.start, if phase.is_live() { span.len } else { 0 })
    }
}

impl Shadow {
    /// `None` if nothing certain is known of the address, or if the launch is a finding already.
    #[inline]
    pub fn extent_of(&self, address: u64, role: Role, takes_only_starts: bool) -> Option<Extent> {
        let mut buffer = self.innermost(address)?;
        let record = &self[buffer];
        if !record.phase().is_live() {
            let is_ours = record.origin.is_pooled() || record.phase().is_held();
            let is_news = self
                .check_argument(address, role, || takes_only_starts)
                .is_ok();
            (is_ours && is_news).then_some(())?;
        } else if matches!(record.origin, Origin::Registered | Origin::Heap) {
            // The memory around it is the host's, which many devices can reach as well.
            return None;
        } else if record.origin == Origin::Mapped {
            // Adjacent mappings join, and a kernel faults between them.
            buffer = self
                .block_at(address)
                .filter(|&around| self[around].user.contains(address))?;
        } else if record.origin == Origin::Chunk && self.starts_pool(address) {
            // A kernel may be given the whole pool.
            buffer = self.block_at(address)?;
        }
        Some(self.extent(buffer))
    }

    /// That of the buffer whose block has `address`, or had it last.
    pub fn extent_around(&self, address: u64) -> Option<Extent> {
        Some(self.extent(self.innermost(address)?))
    }

    fn extent(&self, buffer: BufferRef) -> Extent {
        let record = &self[buffer];
        Extent {
            buffer,
            described: record.describe(),
            block: record.block,
        }
    }

    /// Each block in order of address, with the bytes of it that a kernel may use. Work that was submitted before a free
    /// may still use its buffer, and while there is such a buffer the list is not settled, which the flag says.
    pub fn blocks_for_kernels(&self) -> (Vec<[Span; 2]>, bool) {
        let mut is_settled = true;
        let blocks = self
            .index
            .overlapping(Tier::Block, Span::new(0, u64::MAX))
            .into_iter()
            .map(|found| &self[found]);
        let listed = blocks
            .filter(|record| record.phase().is_allocated())
            .map(|record| {
                let is_in_use = matches!(record.phase(), Phase::Freeing | Phase::AwaitingWork);
                is_settled &= !is_in_use;
                [
                    record.block,
                    Span::new(
                        record.user.start,
                        if is_in_use || record.phase().is_live() {
                            record.user.len
                        } else {
                            0
                        },
                    ),
                ]
            });
        (listed.collect(), is_settled)
    }

    /// Grows whenever the map loses track of what was at some address.
    #[inline]
    pub fn displaced(&self) -> u64 {
        self.displaced
    }

    /// `displaced` is what [that](Self::displaced) was at the launch.
    pub fn occupant(&self, address: u64, displaced: u64) -> Occupant {
        let Some(record) = self.innermost(address).map(|found| &self[found]) else {
            return Occupant::Unknown;
        };
        let is_buffer = record.slab.is_none_or(|slab| slab == Slab::Graphs);
        if record.user.contains(address) && is_buffer {
            Occupant::Buffer(record.describe())
        } else if displaced != self.displaced
            && (record.slab.is_some() || record.origin.is_pooled())
        {
            Occupant::Forgotten
        } else {
            Occupant::Nothing
        }
    }

    /// The block whose redzones or poison a write to `span` would change.
    pub fn canaries_under(&self, span: Span) -> Option<BufferRef> {
        let is_hit = |record: &Buffer| !(record.phase().is_live() && record.user.covers(span));
        self.block_at(span.start)
            .filter(|&block| self[block].origin == Origin::Allocated && is_hit(&self[block]))
    }

    /// Whether a kernel can touch `address` with no fault.
    pub fn is_backed(&self, address: u64) -> bool {
        self.innermost(address)
            .map(|found| &self[found])
            .is_some_and(|record| {
                record.origin.is_pooled()
                    || record.origin != Origin::Reserved
                        && record.phase().is_allocated()
                        && record.footprint().contains(address)
            })
    }
}
