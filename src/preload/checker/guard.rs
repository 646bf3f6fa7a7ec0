//! Guard pages: device buffers that end, or start, where nothing is mapped.
//!
//! ```text
//! slot   | gap | mapped: slack, redzone, buffer | gap |
//! ```
//!
//! A slot is the block of its buffer, so an address in a gap still leads to that buffer. It stays
//! mapped when it has left the quarantine, and serves the next buffer that needs as many pages.

use std::sync::LazyLock;

use devsan_shadow::{Buffer, DeviceId, Memory, Origin, Site, Span};

use super::device::Attached;
use super::ordered::Behind;
use super::slots::{Fate, Slot};
use super::work::WORK_TIMEOUT;
use super::{Checker, Counter, Request};
use crate::options::GuardPages;
use crate::sys::{Backoff, limits};

/// The widest gap, while no more than so many addresses are reserved. The program needs some too.
const GAPS: [(u64, u64); 2] = [(2 << 30, 1 << 40), (128 << 20, 4 << 40)];
/// Guarding may add one part in so many of a device's memory, unless `guard_mb` is given. Its wide
/// gaps may take the same share of a limited address space.
const SHARE: u64 = 4;
/// A slot takes up to four of the kernel's mappings, and the program's `mmap` must not run out.
static MOST_SLOTS: LazyLock<usize> = LazyLock::new(|| limits::mappings() / 6);
const FULL: &str = "the device had no room for their pages";

#[derive(Clone, Copy, Debug)]
pub struct Guarding {
    pub side: GuardPages,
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

/// A device's calls for mapping memory. [`Device`](super::Device) says when they are made.
pub trait VirtualMemory {
    /// How a buffer of `size` bytes would be mapped. `None` if the driver cannot do that.
    fn paging(&self, size: u64) -> Option<Paging>;

    /// Why no memory can be mapped or unmapped just now, if that is so.
    fn obstacle(&self) -> Option<&'static str> {
        None
    }

    /// Sets aside `len` addresses that start on a granule.
    fn reserve(&self, len: u64) -> Option<u64>;

    fn unreserve(&self, reservation: Span);

    /// Puts new memory at reserved addresses, and returns its handle.
    fn map(&self, span: Span) -> Option<u64>;

    /// This must work after the context has ended too, if the memory outlives that.
    fn unmap(&self, span: Span, handle: u64);

    /// Whether a transfer of devsan's own may yet touch memory that it has let go of.
    fn is_stalled(&self) -> bool {
        false
    }
}

impl Checker {
    pub fn is_guarding(&self) -> bool {
        self.guarding.side != GuardPages::Off
    }

    /// A new buffer in a slot. `None` if it is to have redzones. `stream` is the serial number of the
    /// request's, or 0.
    pub(super) fn guard(
        &self,
        attached: &Attached,
        request: &Request,
        (site, stream): (Site, u32),
    ) -> Option<Buffer> {
        if !self.is_guarding() || request.memory != Memory::Device || !self.is_usable(attached) {
            return None;
        }
        let placed = attached.enter(|| self.place_in_slot(attached, request, (site, stream)))?;
        placed.inspect_err(|why| self.warn(why)).ok()?
    }

    fn place_in_slot(
        &self,
        attached: &Attached,
        request: &Request,
        (site, stream): (Site, u32),
    ) -> Result<Option<Buffer>, String> {
        let (runtime, size, device) = (attached.device.runtime(), request.size, attached.id);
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
            .paging(size)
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

        let reuse = || self.state().slots.reuse((device, len, stream), size);
        let idle = reuse().or_else(|| {
            self.collect_slots(attached);
            reuse()
        });
        let slot = match idle {
            Some((slot, _)) => slot,
            None => {
                memory.obstacle().map_or(Ok(()), |why| Err(instead(why)))?;
                if !self.may_add_slot(attached) {
                    return Err(instead("vm.max_map_count allows no more mappings"));
                }
                let budget = self.guarding.budget.unwrap_or(paging.total / SHARE);
                let (fits, unwanted) = self.state().slots.book(device, len - size, budget);
                unmap(attached, unwanted);
                if !fits {
                    return Err(instead("guard_mb is used up"));
                }
                let slot = self.map_slot(memory, device, len, paging.granule, size);
                if slot.is_err() {
                    self.state().slots.unbook(device, len - size);
                }
                slot.map_err(instead)?
            }
        };
        let (user, placement) = match self.guarding.side {
            GuardPages::Front => self.padding.place_first(slot.mapped, size),
            _ => self.padding.place_last(slot.mapped, size, align),
        };
        let mut buffer = Buffer::new(user, device, Origin::Allocated, request.family, site);
        (buffer.block, buffer.placement, buffer.class) = (slot.block, placement, request.class);
        buffer.set_gaps(slot.mapped.start - slot.block.start);
        Ok(Some(buffer))
    }

    /// Makes the slots idle that their streams have finished with. Returns whether others are left.
    fn collect_slots(&self, attached: &Attached) -> bool {
        let keys = self.state().slots.busy(attached.id);
        let is_left = |&key: &_| loop {
            let Some((start, behind)) = self.state().slots.pop_busy(key) else {
                break false;
            };
            if !behind.fence.is_reached() {
                self.state().slots.keep_busy(key, (start, behind));
                break true;
            }
            let unwanted = self.state().slots.vacate(start, &None);
            unmap(attached, unwanted.unwrap_or_default());
        };
        keys.into_iter().filter(is_left).count() > 0
    }

    /// Idle slots of other lengths make way.
    fn may_add_slot(&self, attached: &Attached) -> bool {
        let most = *MOST_SLOTS;
        let is_short = || self.state().slots.count() >= most;
        if is_short() {
            let idle = self.state().slots.trim(attached.id, 0);
            unmap(attached, idle);
        }
        !is_short()
    }

    fn map_slot(
        &self,
        memory: &dyn VirtualMemory,
        device: DeviceId,
        len: u64,
        granule: u64,
        used: u64,
    ) -> Result<Slot, &'static str> {
        let (share, reserved) = (limits::address_space() / SHARE, self.state().slots.reserved);
        let wide = GAPS
            .into_iter()
            .filter(|&(gap, limit)| gap > granule && reserved + 2 * gap <= limit.min(share));
        let mut gaps = wide.map(|(gap, _)| gap).chain([granule]);
        let reservation = gaps.find_map(|gap| Some((gap, memory.reserve(len + 2 * gap)?)));
        let (gap, start) = reservation.ok_or("the driver would not reserve addresses")?;
        let (block, mapped) = (Span::new(start, len + 2 * gap), Span::new(start + gap, len));
        let Some(handle) = memory.map(mapped) else {
            memory.unreserve(block);
            return Err(FULL);
        };
        let slot = Slot {
            device,
            block,
            mapped,
            handle,
            used,
            fate: Fate::Reused,
        };
        self.state().slots.add(slot);
        Ok(slot)
    }

    /// Takes back the slot of a released buffer. Returns whether the block is one. The caller must
    /// be inside the gate.
    pub(super) fn recycle(
        &self,
        attached: &Attached,
        block: Span,
        behind: &Option<Behind>,
    ) -> bool {
        let memory = attached.device.virtual_memory();
        let Some(memory) = memory.filter(|_| self.is_guarding()) else {
            return false;
        };
        if memory.is_stalled() {
            self.state().slots.destine(block, Fate::Abandoned);
        }
        let unwanted = self.state().slots.vacate(block.start, behind);
        unwanted.map(|it| unmap(attached, it)).is_some()
    }

    /// Stands in for the real free of a guarded buffer that is not held. Work may be using it until
    /// what it is `behind`, or else for ever if it `may_be_in_use`.
    pub(super) fn free_slot(&self, record: &Buffer, may_be_in_use: bool, behind: Option<Behind>) {
        if may_be_in_use {
            self.state().slots.destine(record.block, Fate::Abandoned);
        }
        if let Some(attached) = self.attached(record.device).filter(|it| self.is_usable(it)) {
            attached.enter(|| self.recycle(&attached, record.block, &behind));
        }
    }

    /// Gives the memory of all slots that have no buffer back to the drivers. A pool would have
    /// reused what a stream has yet to finish with, so an allocation that `is_short` waits for that.
    pub(super) fn unmap_idle_slots(&self, is_short: bool) {
        let devices = self.state().slots.devices();
        let attached = devices.into_iter().filter_map(|it| self.attached(it));
        for attached in attached.filter(|it| self.is_usable(it)) {
            attached.enter(|| {
                let mut backoff = Backoff::default();
                while self.collect_slots(&attached) && is_short && backoff.elapsed() < WORK_TIMEOUT
                {
                    backoff.pause();
                }
                let idle = self.state().slots.trim(attached.id, 0);
                unmap(&attached, idle);
            });
        }
    }

    pub(super) fn count_if_guarded(&self, buffer: &Buffer) {
        if buffer.is_guarded() {
            self.sink.count(Counter::Guarded);
        }
    }

    /// Whether the buffer at `address` cannot be shared with another process, which is then said.
    pub fn refuses_export(&self, address: u64) -> bool {
        let is_guarded = self.is_guarding() && self.lookup(address).is_some_and(|it| it.is_guarded);
        if is_guarded {
            self.warn(
                "a buffer with guard pages cannot be shared with another process, so the call \
                 fails; run this process with guard_pages=off",
            );
        }
        is_guarded
    }
}

pub(super) fn unmap(attached: &Attached, slots: Vec<Slot>) {
    if let Some(memory) = attached
        .device
        .virtual_memory()
        .filter(|_| !attached.inherited)
    {
        for slot in slots {
            memory.unmap(slot.mapped, slot.handle);
            memory.unreserve(slot.block);
        }
    }
}
