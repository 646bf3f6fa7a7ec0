//! Where a new buffer's block comes from: the cache if it can, and else its [`Backing`].

mod driver;
pub(super) mod pool;
pub(super) mod slot;

use std::num::NonZeroU32;

use devsan_shadow::{Backing, Buffer, BufferRef, CacheKey, Fit, Placement, Span, StreamId};

use super::device::Attached;
use super::{Checker, Request};

/// A buffer that is looking for a block.
pub(super) struct Allocation<'a> {
    pub request: Request<'a>,
    pub attached: &'a Attached,
    /// The stream that it is ordered in.
    pub stream: Option<StreamId>,
    /// Its record, but for what depends on the block.
    pub template: Buffer,
}

/// A new buffer, and a copy of its record. It has no name if the map could not take it.
pub(super) type Placed = (Option<BufferRef>, Buffer);

/// Decides where in a block's memory a buffer lies.
type Place<'a> = &'a dyn Fn(Span) -> (Span, Placement);

impl Allocation<'_> {
    fn record(
        &self,
        block: Span,
        backing: Backing,
        (user, placement): (Span, Placement),
    ) -> Buffer {
        let mut record = self.template.clone();
        (record.block, record.backing, record.user, record.placement) =
            (block, backing, user, placement);
        record.class = self.class(backing.is_slot());
        record
    }

    /// Only plain memory has guard pages, so all slots are of one class.
    fn class(&self, is_guarded: bool) -> Option<NonZeroU32> {
        if is_guarded {
            Some(NonZeroU32::MIN)
        } else {
            self.request.class
        }
    }

    fn key(&self, is_guarded: bool, len: u64) -> Option<CacheKey> {
        Some(CacheKey {
            device: self.request.device,
            class: self.class(is_guarded)?,
            is_guarded,
            len,
            stream: self.stream,
        })
    }
}

impl super::State {
    fn reuse_block(
        &mut self,
        allocation: &Allocation,
        key: CacheKey,
        fit: Fit,
        place: Place,
    ) -> Option<Placed> {
        let old = self.shadow.find_cached(key, allocation.request.size, fit)?;
        let cached = &self.shadow[old];
        let record = allocation.record(cached.block, cached.backing, place(cached.footprint()));
        let new = self.shadow.reuse(old, record);
        Some((Some(new), self.shadow[new].clone()))
    }
}

impl Checker {
    fn record_block(
        &self,
        allocation: &Allocation,
        block: Span,
        backing: Backing,
        place: Place,
    ) -> Placed {
        let record = allocation.record(block, backing, place(backing.mapped_part(block)));
        let mut state = self.state();
        // The context may have ended meanwhile, and the block with it.
        let is_attached = state.devices.contains_key(&record.device);
        (
            is_attached
                .then(|| state.shadow.insert(record.clone()))
                .flatten(),
            record,
        )
    }
}
