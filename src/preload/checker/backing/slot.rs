//! Guard pages: device buffers that end, or start, where nothing is mapped.
//!
//! ```text
//! slot   | gap | mapped: slack, redzone, buffer | gap |
//! ```
//!
//! A slot is the block of its buffer, so an address in a gap still leads to that buffer. It stays
//! mapped when it has left the quarantine, and serves the next buffer that needs as many pages.

use devsan_shadow::{Backing, Block, Fit, Memory, Span};
use hashbrown::HashMap;

use super::{Allocation, Placed};
use crate::checker::device::Attached;
use crate::checker::reclaim::Leeway;
use crate::checker::{Checker, Counter};
use crate::clients::sharing::{self, Sharer};
use crate::options::GuardPages;
use crate::sys::limits;

/// The widest gap, while no more than so many addresses are reserved. The program needs some too.
const GAPS: [(u64, u64); 2] = [(2 << 30, 1 << 40), (128 << 20, 4 << 40)];
/// Guarding may add one part in so many of a device's memory, unless `guard_mb` is given. Its wide
/// gaps may take the same share of a limited address space.
const SHARE: u64 = 4;
/// A slot takes up to four of the kernel's mappings, and the program's `mmap` must not run out. So
/// there is at most one slot for so many of them.
const MAPPINGS_PER_SLOT: usize = 6;

#[derive(Clone, Copy, Debug)]
pub struct Guarding {
    pub side: GuardPages,
    /// The user has asked for it by name, and not just by `strict`.
    pub is_explicit: bool,
    pub align: Option<u64>,
    /// The most bytes that it may add on each device.
    pub budget: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub struct Paging {
    /// The unit of a mapping's address and length. A power of two.
    pub granule: u64,
    /// What the runtime promises of every buffer.
    pub align: u64,
    /// The memory of the whole device.
    pub total: u64,
}

/// A device's calls for mapping memory. [`Device`](crate::checker::Device) says when they are made.
pub trait VirtualMemory {
    /// How a buffer would be mapped that has `size` bytes with its redzones. `None` if the driver cannot do that.
    fn paging(&self, size: u64) -> Option<Paging>;

    /// Why no memory can be mapped or unmapped just now, if that is so.
    fn obstacle(&self) -> Option<&'static str>;

    /// Sets aside `len` addresses that start on a granule.
    fn reserve(&self, len: u64) -> Option<u64>;

    fn unreserve(&self, reservation: Span);

    /// Puts new memory at reserved addresses, and returns its handle.
    fn map(&self, span: Span) -> Option<u64>;

    /// This must work after the context has ended too, if the memory outlives that.
    fn unmap(&self, span: Span, handle: u64);

    /// Whether a transfer of devsan's own may yet touch memory that it has let go of.
    fn is_stalled(&self) -> bool;
}

#[derive(Default)]
pub(in crate::checker) struct Slots {
    /// The memory behind each, by the start of its block.
    handles: HashMap<u64, u64>,
    /// The addresses that they take.
    reserved: u64,
    most: Option<usize>,
    has_had_any: bool,
}

impl Checker {
    pub fn is_guarding(&self) -> bool {
        self.guarding.side != GuardPages::Off
    }

    /// `None` if the buffer is to have redzones.
    pub(in crate::checker) fn place_in_slot(&self, allocation: &Allocation) -> Option<Placed> {
        let Allocation {
            request, attached, ..
        } = allocation;
        if !self.is_guarding() || request.memory != Memory::Device || !self.is_usable(attached) {
            return None;
        }
        let is_overruled = |&sharer: &Sharer| {
            !self.guarding.is_explicit
                || (sharer == Sharer::Messaging && attached.capabilities.exports_descriptors)
        };
        if let Some(sharer) = sharing::foreseen().filter(is_overruled) {
            self.sink
                .limit(&format!("no guard pages, as {}", sharer.doing()));
            return None;
        }
        let placed = attached.enter(|| self.find_slot(allocation))?;
        let placed = placed.inspect_err(|why| self.warn(why)).ok()??;
        self.sink.count(Counter::Guarded);
        Some(placed)
    }

    /// The error is a warning that says why there is no slot.
    fn find_slot(&self, allocation: &Allocation) -> Result<Option<Placed>, String> {
        let Allocation {
            request, attached, ..
        } = allocation;
        let (runtime, size) = (attached.capabilities.runtime, request.size);
        let instead =
            |why: &str| format!("some {runtime} buffers have redzones and no guard pages: {why}");
        let no_effect =
            |why: &str| format!("guard_pages has no effect on {runtime} buffers: {why}");
        let memory = attached.device.virtual_memory();
        if request.stream.is_some() && memory.is_none() {
            return Err(instead("they are stream-ordered"));
        }
        let memory = memory.ok_or_else(|| no_effect("devsan cannot map memory on this runtime"))?;
        if !request.guardable || !request.pad {
            return Err(instead("they were allocated with special properties"));
        }
        let paging = memory
            .paging(size.saturating_add(self.padding.front + self.padding.back))
            .ok_or_else(|| no_effect("the driver cannot map memory"))?;
        let align = self
            .guarding
            .align
            .unwrap_or(paging.align)
            .max(request.align);
        if align > paging.granule {
            return Err(instead(
                "their alignment is larger than a page of the device",
            ));
        }
        let len = self.padding.mapped_size(size, align, paging.granule);
        // The driver is about to refuse such a buffer, so there is nothing to warn of.
        let Some(len) = len.filter(|&len| len <= paging.total) else {
            return Ok(None);
        };

        let place = |mapped| match self.guarding.side {
            GuardPages::Front => self.padding.place_first(mapped, size),
            _ => self.padding.place_last(mapped, size, align),
        };
        let reuse = || {
            let (key, mut state) = (allocation.key(true, len)?, self.state());
            let mut reuse = |fit| state.reuse_block(allocation, key, fit, &place);
            reuse(Fit::SameSize).or_else(|| reuse(Fit::SameLength))
        };
        let reuse_after_polling = || {
            self.poll_all_streams();
            reuse()
        };
        if let Some(placed) = reuse().or_else(reuse_after_polling) {
            return Ok(Some(placed));
        }
        memory.obstacle().map_or(Ok(()), |why| Err(instead(why)))?;
        let budget = self.guarding.budget.unwrap_or(paging.total / SHARE);
        self.make_room_for_slot(attached, len - size, budget)
            .map_err(instead)?;
        let (block, backing) = self
            .map_slot(memory, len, paging.granule)
            .map_err(instead)?;
        Ok(Some(self.record_block(allocation, block, backing, &place)))
    }

    /// Has cached slots make way for a new one that adds so many `bytes`.
    fn make_room_for_slot(
        &self,
        attached: &Attached,
        bytes: u64,
        budget: u64,
    ) -> Result<(), &'static str> {
        const SPENT: &str = "guard_mb is used up";
        let known = self.state().slots.most;
        let most = known.unwrap_or_else(|| limits::mappings() / MAPPINGS_PER_SLOT);
        let mut state = self.state();
        state.slots.most = Some(most);
        let left = budget.checked_sub(bytes).ok_or(SPENT)?;
        let target = if state.slots.handles.len() < most {
            left
        } else {
            0
        };
        let actions = state.shadow.trim_slots(attached.id, target);
        let overhead = state.shadow.guard_overhead(attached.id, budget);
        drop(state);
        self.reclaim(actions, Leeway::NONE);
        if self.state().slots.handles.len() >= most {
            return Err("vm.max_map_count allows no more mappings");
        }
        (overhead <= left).then_some(()).ok_or(SPENT)
    }

    fn map_slot(
        &self,
        memory: &dyn VirtualMemory,
        len: u64,
        granule: u64,
    ) -> Result<(Span, Backing), &'static str> {
        let (share, reserved) = (limits::address_space() / SHARE, self.state().slots.reserved);
        let wide = GAPS
            .into_iter()
            .filter(|&(gap, limit)| gap > granule && reserved + 2 * gap <= limit.min(share));
        let mut gaps = wide.map(|(gap, _)| gap).chain([granule]);
        let reservation = gaps.find_map(|gap| Some((gap, memory.reserve(len + 2 * gap)?)));
        let (gap, start) = reservation.ok_or("the driver would not reserve addresses")?;
        let block = Span::new(start, len + 2 * gap);
        let Some(handle) = memory.map(Span::new(start + gap, len)) else {
            memory.unreserve(block);
            return Err("the device had no room for their pages");
        };
        let mut state = self.state();
        state.slots.handles.insert(start, handle);
        state.slots.reserved += block.len;
        let is_first = !std::mem::replace(&mut state.slots.has_had_any, true);
        drop(state);
        if is_first {
            self.sink.note("the first buffer has guard pages");
        }
        let gap_log2 = gap.ilog2() as u8;
        Ok((block, Backing::Slot { gap_log2 }))
    }

    pub(in crate::checker) fn unmap_slot(&self, attached: &Attached, slot: Block) {
        let mut state = self.state();
        let handle = state
            .slots
            .handles
            .remove(&slot.span.start)
            .expect("a slot is unmapped once");
        state.slots.reserved -= slot.span.len;
        drop(state);
        let memory = attached
            .device
            .virtual_memory()
            .expect("the device has mapped the slot");
        memory.unmap(slot.backing.mapped_part(slot.span), handle);
        memory.unreserve(slot.span);
    }

    /// Whether the buffer at `address` cannot be shared with another process, which is then said.
    pub fn refuses_export(&self, address: u64) -> bool {
        let is_guarded =
            self.is_guarding() && self.lookup(address).is_some_and(|known| known.is_guarded);
        if is_guarded {
            self.warn(
                "a buffer with guard pages cannot be shared with another process, so the call \
                 fails; run this process with guard_pages=off",
            );
        }
        is_guarded
    }
}
