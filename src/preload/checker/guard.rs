//! Guard pages: device buffers that end, or start, where nothing is mapped.
//!
//! ```text
//! slot   | gap | mapped: slack, redzone, buffer | gap |
//! ```
//!
//! A slot is the block of its buffer, so an address in a gap still leads to that buffer. It stays
//! mapped when it has left the quarantine, and serves the next buffer that needs as many pages.

use std::collections::BTreeMap;

use devsan_shadow::{Buffer, DeviceId, Memory, Origin, Site, Span};

use super::device::Attached;
use super::{Checker, Counter, Request};
use crate::options::GuardPages;

/// The widest gap, while less than so many addresses are reserved. The program needs some too.
const GAPS: [(u64, u64); 2] = [(2 << 30, 1 << 40), (128 << 20, 4 << 40)];
/// Guarding may add one part in so many of a device's memory, unless `guard_mb` is given.
const SHARE: u64 = 4;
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

#[derive(Clone, Copy)]
pub(super) struct Slot {
    device: DeviceId,
    block: Span,
    mapped: Span,
    handle: u64,
    /// The size of its buffer, live or in quarantine.
    used: u64,
    fate: Fate,
}

/// What becomes of a slot after its buffer. A later variant overrides an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fate {
    Reused,
    /// It has something that no later buffer may inherit.
    Unmapped,
    /// Work that devsan cannot wait for may still use it, so it lasts as long as its context.
    Abandoned,
}

#[derive(Default)]
struct Account {
    /// The mapped bytes that are in no buffer.
    added: u64,
    budget: u64,
    /// The starts of the slots that have no buffer, by their mapped length.
    idle: BTreeMap<u64, Vec<u64>>,
}

#[derive(Default)]
pub(super) struct Slots {
    by_start: BTreeMap<u64, Slot>,
    accounts: BTreeMap<DeviceId, Account>,
    reserved: u64,
}

impl Slots {
    fn account(&mut self, device: DeviceId) -> &mut Account {
        self.accounts.entry(device).or_default()
    }

    pub fn holds(&self, address: u64) -> bool {
        let below = self.by_start.range(..=address).next_back();
        below.is_some_and(|(_, slot)| slot.block.contains(address))
    }

    pub fn idle_bytes(&self, device: DeviceId) -> u64 {
        let idle = self
            .accounts
            .get(&device)
            .into_iter()
            .flat_map(|it| &it.idle);
        idle.map(|(len, starts)| len * starts.len() as u64).sum()
    }

    /// Does nothing for a block that is no slot.
    pub fn destine(&mut self, block: Span, fate: Fate) {
        if let Some(slot) = self.by_start.get_mut(&block.start) {
            slot.fate = slot.fate.max(fate);
        }
    }

    fn reuse(&mut self, device: DeviceId, len: u64, size: u64) -> Option<Slot> {
        let account = self.accounts.get_mut(&device)?;
        let slot = self.by_start.get_mut(&account.idle.get_mut(&len)?.pop()?)?;
        slot.used = size;
        account.added -= size;
        Some(*slot)
    }

    fn remove(&mut self, start: u64) -> Option<Slot> {
        let slot = self.by_start.remove(&start)?;
        self.reserved -= slot.block.len;
        self.account(slot.device).added -= slot.mapped.len - slot.used;
        Some(slot)
    }

    /// Takes out idle slots, largest first, until no more than `most` bytes are added.
    fn trim(&mut self, device: DeviceId, most: u64) -> Vec<Slot> {
        let mut unwanted = Vec::new();
        while let Some(account) = self.accounts.get_mut(&device).filter(|it| it.added > most)
            && let Some(start) = account.idle.values_mut().rev().find_map(Vec::pop)
        {
            unwanted.extend(self.remove(start));
        }
        unwanted
    }

    /// Takes out every slot of a device.
    pub fn end(&mut self, device: DeviceId) -> Vec<Slot> {
        let own = self.by_start.values().filter(|it| it.device == device);
        let starts: Vec<_> = own.map(|it| it.block.start).collect();
        let slots = starts
            .into_iter()
            .filter_map(|it| self.remove(it))
            .collect();
        self.accounts.remove(&device);
        slots
    }
}

impl Checker {
    pub fn is_guarding(&self) -> bool {
        self.guarding.side != GuardPages::Off
    }

    /// A new buffer in a slot. `None` if it is to have redzones.
    pub(super) fn guard(
        &self,
        attached: &Attached,
        request: &Request,
        site: Site,
    ) -> Option<Buffer> {
        if !self.is_guarding() || request.memory != Memory::Device || !self.is_usable(attached) {
            return None;
        }
        let placed = attached.enter(|| self.place_in_slot(attached, request, site))?;
        placed.inspect_err(|why| self.warn(why)).ok()
    }

    fn place_in_slot(
        &self,
        attached: &Attached,
        request: &Request,
        site: Site,
    ) -> Result<Buffer, String> {
        let (runtime, size, device) = (attached.device.runtime(), request.size, attached.id);
        let instead =
            |why: &str| format!("some {runtime} buffers have redzones and no guard pages: {why}");
        let no_effect =
            |why: &str| format!("guard_pages has no effect on {runtime} buffers: {why}");
        let memory = attached.device.virtual_memory();
        if request.stream.is_some() {
            return Err(instead("they are stream-ordered"));
        }
        let memory = memory.ok_or_else(|| no_effect("devsan cannot map memory on this runtime"))?;
        if !request.guardable {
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
        let full = || instead(FULL);
        let len = self.padding.mapped_size(size, align, paging.granule);
        let len = len.filter(|&len| len <= paging.total).ok_or_else(full)?;

        let idle = self.state().slots.reuse(device, len, size);
        let slot = match idle {
            Some(slot) => slot,
            None => {
                memory.obstacle().map_or(Ok(()), |why| Err(instead(why)))?;
                let budget = self.guarding.budget.unwrap_or(paging.total / SHARE);
                if !self.book(attached, len - size, budget) {
                    return Err(instead("guard_mb is used up"));
                }
                let slot = self.map_slot(memory, device, len, paging.granule, size);
                if slot.is_err() {
                    self.state().slots.account(device).added -= len - size;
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
        Ok(buffer)
    }

    /// Takes `bytes` of the budget, for which idle slots make way.
    fn book(&self, attached: &Attached, bytes: u64, budget: u64) -> bool {
        let Some(most) = budget.checked_sub(bytes) else {
            return false;
        };
        let mut state = self.state();
        let unwanted = state.slots.trim(attached.id, most);
        let account = state.slots.account(attached.id);
        let fits = account.added <= most;
        account.budget = budget;
        account.added += if fits { bytes } else { 0 };
        drop(state);
        unmap(attached, unwanted);
        fits
    }

    fn map_slot(
        &self,
        memory: &dyn VirtualMemory,
        device: DeviceId,
        len: u64,
        granule: u64,
        used: u64,
    ) -> Result<Slot, &'static str> {
        let reserved = self.state().slots.reserved;
        let wide = GAPS
            .into_iter()
            .filter(|&(gap, limit)| gap > granule && reserved < limit);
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
        let slots = &mut self.state().slots;
        slots.reserved += block.len;
        slots.by_start.insert(start, slot);
        Ok(slot)
    }

    /// Takes back the slot of a released buffer. Returns whether the block is one. The caller must
    /// be inside the gate.
    pub(super) fn recycle(&self, attached: &Attached, block: Span) -> bool {
        let memory = attached.device.virtual_memory();
        let Some(memory) = memory.filter(|_| self.is_guarding()) else {
            return false;
        };
        let is_stalled = memory.is_stalled();
        let mut state = self.state();
        let Slots {
            by_start, accounts, ..
        } = &mut state.slots;
        let Some(slot) = by_start.get_mut(&block.start) else {
            return false;
        };
        let account = accounts.entry(slot.device).or_default();
        account.added += std::mem::take(&mut slot.used);
        let fate = if is_stalled {
            Fate::Abandoned
        } else {
            slot.fate
        };
        if fate == Fate::Reused {
            account
                .idle
                .entry(slot.mapped.len)
                .or_default()
                .push(block.start);
        }
        let budget = account.budget;
        let spent = (fate == Fate::Unmapped).then(|| state.slots.remove(block.start));
        let mut unwanted = state.slots.trim(attached.id, budget);
        unwanted.extend(spent.flatten());
        drop(state);
        unmap(attached, unwanted);
        true
    }

    /// Stands in for the real free of a guarded buffer that is not held.
    pub(super) fn free_slot(&self, record: &Buffer, may_be_in_use: bool) {
        if may_be_in_use {
            self.state().slots.destine(record.block, Fate::Abandoned);
        }
        if let Some(attached) = self.attached(record.device).filter(|it| self.is_usable(it)) {
            attached.enter(|| self.recycle(&attached, record.block));
        }
    }

    /// Gives the memory of all idle slots back to the drivers.
    pub(super) fn unmap_idle_slots(&self) {
        let devices: Vec<_> = self.state().slots.accounts.keys().copied().collect();
        let attached = devices.into_iter().filter_map(|it| self.attached(it));
        for attached in attached.filter(|it| self.is_usable(it)) {
            attached.enter(|| {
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
