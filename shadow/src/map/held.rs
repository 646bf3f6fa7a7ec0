//! Freed blocks that are held in quarantine, and then reused or released.

use hashbrown::HashSet;

use crate::buffer::Canary;
use crate::index::Tier;
use crate::quarantine::{self, Budget, Demand, Quarantine, SpareKey};
use crate::{Buffer, BufferRef, DeviceId, Heap, Memory, Origin, Shadow, Span, State};

impl Shadow {
    /// Tells an elastic quarantine of a buffer that begins or ends.
    pub(super) fn note_demand(&mut self, buffer: BufferRef, change: fn(&mut Demand, u64)) {
        if !self.limits.is_elastic {
            return;
        }
        let record = &self[buffer];
        let (origin, bytes) = (record.origin, record.footprint().len);
        let place = self.devices.get(&record.device).map(|it| it.place);
        if let Some(place) =
            place.filter(|it| (it.heap, origin) == (Heap::Ordered, Origin::Allocated))
        {
            change(
                self.demands.entry((place.gpu, place.heap)).or_default(),
                bytes,
            );
        }
    }

    /// An allocation needed what was held, so elastic quarantines hold less from now on.
    pub fn note_shortage(&mut self) {
        self.demands.values_mut().for_each(Demand::note_shortage);
    }

    fn budget(&self, device: DeviceId, fixed: impl FnOnce(u64) -> Budget) -> Budget {
        let demand = || {
            let place = self.devices.get(&device)?.place;
            self.demands.get(&(place.gpu, place.heap))
        };
        match self.limits.is_elastic.then(demand).flatten() {
            Some(demand) => demand.budget(self.limits.quarantine),
            None => fixed(self.limits.quarantine),
        }
    }

    /// For all that is held of a heap.
    fn room(&self, device: DeviceId) -> u64 {
        self.budget(device, |total| Budget::fixed(total, true))
            .total
    }

    /// Whether the quarantine has room for such a buffer at all.
    pub fn fits_quarantine(&self, record: &Buffer) -> bool {
        quarantine::cost(record) <= self.room(record.device)
    }

    fn quarantine(&mut self, device: DeviceId) -> Option<&mut Quarantine> {
        let place = self.devices.get(&device)?.place;
        Some(self.quarantines.entry((place.gpu, place.heap)).or_default())
    }

    /// Puts a freed buffer in quarantine. Returns the buffers that must leave: the caller verifies
    /// each, then keeps it as a spare or releases it. One that can never fit leaves at once, and
    /// displaces nothing.
    pub fn admit(&mut self, buffer: BufferRef) -> Vec<BufferRef> {
        let Some(record) = self.get(buffer) else {
            return Vec::new();
        };
        if !self.fits_quarantine(record) {
            return vec![buffer];
        }
        let device = record.device;
        let budget = self.budget(device, |total| match record.is_guarded() {
            true => Budget::paged(total),
            false => Budget::fixed(total, record.class.is_some()),
        });
        self.readmit(buffer);
        self.quarantine(device)
            .map(|it| it.evict(budget))
            .unwrap_or_default()
    }

    /// Puts back a buffer that cannot leave yet, whatever the budget.
    pub fn readmit(&mut self, buffer: BufferRef) {
        let held = self.get(buffer).filter(|it| it.state == State::Held);
        if let Some((device, cost)) = held.map(|it| (it.device, quarantine::cost(it)))
            && let Some(quarantine) = self.quarantine(device)
        {
            quarantine.admit(buffer, cost);
        }
    }

    /// Takes a buffer out of quarantine, for the caller to verify and release. Returns whether it was there.
    pub fn discharge(&mut self, buffer: BufferRef) -> bool {
        let held = self.get(buffer).filter(|it| it.state == State::Held);
        held.map(|it| (it.device, it.user.len))
            .is_some_and(|(device, size)| {
                self.quarantine(device)
                    .is_some_and(|it| it.remove(buffer, size))
            })
    }

    /// Makes a buffer in quarantine the newest there. A spare is then verified once more.
    pub(super) fn requarantine(&mut self, buffer: BufferRef) {
        if self.discharge(buffer) {
            self.readmit(buffer);
        }
    }

    /// Whether freed buffers are held at all. If not, their addresses come back at once.
    pub fn has_quarantine(&self) -> bool {
        self.limits.quarantine > 0
    }

    /// Keeps a buffer that has left the quarantine for reuse, if it is fit for that. The caller
    /// must then release the [`excess_spare`](Self::excess_spare)s. `stream` is as in [`SpareKey`].
    pub fn keep_spare(&mut self, buffer: BufferRef, stream: u32) -> bool {
        let fit = |it: &&Buffer| it.state == State::Held && self.fits_quarantine(it);
        let Some(&Buffer {
            device,
            class: Some(class),
            user,
            ..
        }) = self.get(buffer).filter(fit)
        else {
            return false;
        };
        let key = SpareKey {
            device,
            class,
            size: user.len,
            stream,
        };
        let cost = quarantine::cost(&self[buffer]);
        self.quarantine(device)
            .map(|it| it.keep_spare(key, buffer, cost))
            .is_some()
    }

    pub fn excess_spare(&mut self, device: DeviceId) -> Option<BufferRef> {
        let room = self.room(device);
        self.quarantine(device)?.excess_spare(room)
    }

    /// Hands over a spare's record, for the caller to [reuse](Buffer::reuse).
    pub fn take_spare(&mut self, key: SpareKey) -> Option<(BufferRef, Buffer)> {
        let place = self.devices.get(&key.device)?.place;
        let quarantine = self.quarantines.get_mut(&(place.gpu, place.heap))?;
        let is_free = |spare: BufferRef| {
            self.buffers[spare.entry as usize]
                .as_ref()
                .is_some_and(|it| !it.claimed)
        };
        let spare = quarantine.take_spare(key, is_free)?;
        let record = self.get_mut(spare)?;
        let copy = record.clone();
        // The old record stays until the new one takes its place, and nothing may read the block for it.
        (record.redzones, record.poison) = (Canary::Absent, Canary::Absent);
        Some((spare, copy))
    }

    /// Empties the quarantine of one device, or of all. The caller releases what comes out.
    pub fn drain(&mut self, device: Option<DeviceId>) -> Vec<BufferRef> {
        let Some(device) = device else {
            let all = std::mem::take(&mut self.quarantines);
            return all.values().flat_map(Quarantine::blocks).collect();
        };
        let mut held = self.own(Some(device));
        held.retain(|&buffer| self.discharge(buffer));
        held
    }

    /// The bytes held back from the heap of `device`.
    pub fn held_bytes(&self, device: DeviceId) -> u64 {
        let place = self.devices.get(&device).map(|it| it.place);
        place
            .and_then(|place| self.quarantines.get(&(place.gpu, place.heap)))
            .map_or(0, Quarantine::bytes)
    }

    /// The device memory that a driver would get back if the quarantines of `devices` were emptied.
    /// It hands that out by the `granule`, and keeps one that a live buffer has a part of.
    pub fn reclaimable(&self, devices: &[DeviceId], granule: u64) -> u64 {
        let places = devices
            .iter()
            .filter_map(|it| Some(self.devices.get(it)?.place));
        let quarantines = places.filter_map(|it| self.quarantines.get(&(it.gpu, it.heap)));
        let held = quarantines
            .flat_map(Quarantine::blocks)
            .filter_map(|it| self.get(it));
        let (guarded, blocks): (Vec<_>, Vec<_>) = held
            .filter(|it| it.memory == Memory::Device)
            .partition(|it| it.is_guarded());
        let mapped: u64 = guarded.iter().map(|it| it.footprint().len).sum();
        let granules: HashSet<_> = blocks
            .iter()
            .map(|it| it.block)
            .flat_map(|it| it.start / granule..=it.last() / granule)
            .collect();
        let is_unused = |&number: &u64| {
            let blocks = self
                .index
                .overlapping(Tier::Block, Span::new(number * granule, granule));
            blocks.iter().all(|&it| self[it].state != State::Live)
        };
        granules.into_iter().filter(is_unused).count() as u64 * granule + mapped
    }
}
