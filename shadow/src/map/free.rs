//! A buffer's way out: freed, held in quarantine, then reused or released.

use std::num::NonZeroU32;

use hashbrown::HashSet;

use crate::index::Tier;
use crate::quarantine::{self, Key, Quarantine};
use crate::{
    BadFree, Buffer, BufferRef, DeviceId, Family, Finding, Id, Memory, Owner, Problem, ScopeId,
    Shadow, Site, Span, State,
};

/// One free, as the program asked for it.
#[derive(Clone, Copy, Debug)]
pub struct FreeCall<'a> {
    pub address: u64,
    /// The families that this call may free.
    pub accepts: &'a [Family],
    /// The context that the call names, if the buffer must be of that context.
    pub context: Option<Id>,
    pub site: Site,
    pub scope: Option<ScopeId>,
}

/// An allocation, as the driver knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    pub span: Span,
    pub device: DeviceId,
    pub memory: Memory,
    pub family: Family,
}

impl Buffer {
    pub fn as_block(&self) -> Block {
        Block {
            span: self.block,
            device: self.device,
            memory: self.memory,
            family: self.family,
        }
    }
}

impl Shadow {
    /// Marks a buffer as freed, or says why it cannot be. It is then [`State::Held`] and the
    /// caller's to [`admit`](Self::admit) or [`release`](Self::release); only an import that is
    /// open more than once stays live. Also returns the record as it was before.
    pub fn free(&mut self, call: FreeCall) -> Result<(BufferRef, Buffer), Box<Finding>> {
        self.free_in(Tier::Block, call)
    }

    pub(super) fn free_in(
        &mut self,
        tier: Tier,
        call: FreeCall,
    ) -> Result<(BufferRef, Buffer), Box<Finding>> {
        let refuse = |problem, buffer| {
            Err(Box::new(Finding {
                problem,
                address: call.address,
                site: Some(call.site),
                buffer,
            }))
        };
        let Some(buffer) = self.index.find(tier, call.address) else {
            let history_full = self.history_full;
            return refuse(Problem::BadFree(BadFree::Foreign { history_full }), None);
        };
        let record = self[buffer].clone();
        if let Some(problem) = self.objection(&record, call) {
            // The program meant to free it. One mistake is one finding, so it is no leak as well.
            if record.state == State::Live {
                self[buffer].owner = Owner::Nobody;
            }
            return refuse(problem, Some(record.describe()));
        }
        if record.reopened > 0 {
            self[buffer].reopened -= 1;
        } else {
            self.end(buffer, call.site);
            self[buffer].owner = Owner::of(call.scope);
            self.note(call.scope, buffer);
        }
        Ok((buffer, record))
    }

    fn objection(&self, record: &Buffer, call: FreeCall) -> Option<Problem> {
        let context = self
            .devices
            .get(&record.device)
            .and_then(|it| it.place.context);
        Some(Problem::BadFree(if call.address != record.user.start {
            BadFree::Interior
        } else if record.state != State::Live {
            return Some(Problem::StaleFree);
        } else if !call.accepts.contains(&record.family) {
            BadFree::WrongFamily {
                expected: record.family,
            }
        } else if call
            .context
            .zip(context)
            .is_some_and(|(named, own)| named != own)
        {
            BadFree::OtherContext
        } else {
            return None;
        }))
    }

    /// Ends the life of a buffer, and of whatever lay inside it.
    pub(super) fn end(&mut self, buffer: BufferRef, site: Site) {
        self.index.close(buffer);
        let record = &mut self[buffer];
        debug_assert_eq!(record.state, State::Live);
        (record.state, record.ended) = (State::Held, Some(site));
        let (origin, user) = (record.origin, record.user);
        match Tier::of(origin) {
            Tier::Chunk | Tier::Heap => return,
            Tier::Mapping => self.clear(Tier::Chunk, user),
            Tier::Block => self.clear(Tier::Mapping, user),
        }
        self.drop_pools_in(user);
    }

    /// Takes a free back, because the runtime refused it. `record` is the buffer as it was before.
    pub fn revive(&mut self, record: Buffer) {
        debug_assert_eq!(record.state, State::Live);
        let (claimed, launched) = (false, false);
        if let Some(buffer) = self.insert(Buffer {
            claimed,
            launched,
            ..record
        }) {
            self.resume_arming(buffer);
        }
    }

    /// The live mappings that reach into `span`.
    pub fn mappings_in(&self, span: Span) -> Vec<BufferRef> {
        let mut mappings = self.index.overlapping(Tier::Mapping, span);
        mappings.retain(|&mapping| self[mapping].state == State::Live);
        mappings
    }

    /// Ends the part of a mapping that is in the unmapped `span`, unless the mapping has been
    /// replaced already. What lies on either side of it stays mapped.
    pub fn unmap(&mut self, mut mapping: BufferRef, span: Span, site: Site) {
        let live = self.get(mapping).filter(|it| it.state == State::Live);
        let Some((record, gone)) =
            live.and_then(|it| Some((it.clone(), it.user.intersection(span)?)))
        else {
            return;
        };
        if gone != record.user {
            self.forget(mapping);
            let before = Span::new(record.user.start, gone.start - record.user.start);
            let after = Span::new(
                gone.last().wrapping_add(1),
                record.user.last() - gone.last(),
            );
            let mut add = |user| {
                self.insert_beside(Buffer {
                    user,
                    block: user,
                    ..record.clone()
                })
            };
            let [_, _, Some(part)] = [before, after, gone].map(&mut add) else {
                return;
            };
            mapping = part;
        }
        self.end(mapping, site);
        self.remember(mapping, State::Released);
    }

    /// Whether the quarantine has room for such a buffer at all.
    pub fn fits_quarantine(&self, record: &Buffer) -> bool {
        quarantine::cost(record.footprint().len) <= self.limits.quarantine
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
        let (budget, device) = (self.limits.quarantine, record.device);
        let for_spares = if record.class.is_some() {
            budget / 4
        } else {
            0
        };
        self.readmit(buffer);
        self.quarantine(device)
            .map(|it| it.evict(budget - for_spares))
            .unwrap_or_default()
    }

    /// Puts back a buffer that cannot leave yet, whatever the budget.
    pub fn readmit(&mut self, buffer: BufferRef) {
        let held = self.get(buffer).filter(|it| it.state == State::Held);
        if let Some((device, block)) = held.map(|it| (it.device, it.footprint()))
            && let Some(quarantine) = self.quarantine(device)
        {
            quarantine.admit(buffer, quarantine::cost(block.len));
        }
    }

    /// Takes a buffer out of quarantine, for the caller to verify and release. Returns whether it was there.
    pub fn discharge(&mut self, buffer: BufferRef) -> bool {
        let device = self
            .get(buffer)
            .filter(|it| it.state == State::Held)
            .map(|it| it.device);
        device
            .and_then(|it| self.quarantine(it))
            .is_some_and(|it| it.remove(buffer))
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
    /// must then release the [`excess_spare`](Self::excess_spare)s.
    pub fn keep_spare(&mut self, buffer: BufferRef) -> bool {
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
        let key = Key {
            device,
            class,
            size: user.len,
        };
        let cost = quarantine::cost(self[buffer].footprint().len);
        self.quarantine(device)
            .map(|it| it.keep_spare(key, buffer, cost))
            .is_some()
    }

    pub fn excess_spare(&mut self, device: DeviceId) -> Option<BufferRef> {
        let budget = self.limits.quarantine;
        self.quarantine(device)?.excess_spare(budget)
    }

    /// Hands over a spare's record, for the caller to [reuse](Buffer::reuse).
    pub fn take_spare(&mut self, device: DeviceId, class: NonZeroU32, size: u64) -> Option<Buffer> {
        let place = self.devices.get(&device)?.place;
        let quarantine = self.quarantines.get_mut(&(place.gpu, place.heap))?;
        let is_free = |spare: BufferRef| {
            self.buffers[spare.slot as usize]
                .as_ref()
                .is_some_and(|it| !it.claimed)
        };
        let spare = quarantine.take_spare(
            Key {
                device,
                class,
                size,
            },
            is_free,
        )?;
        self.forget(spare)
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

    /// Records that a held block goes back to the driver. This comes before the real free: after
    /// it, another thread may be given the address at any moment. It must not be claimed.
    pub fn release(&mut self, buffer: BufferRef) -> Option<Block> {
        debug_assert!(!self.is_claimed(buffer));
        let block = self
            .get(buffer)
            .filter(|record| record.state == State::Held)?
            .as_block();
        self.remember(buffer, State::Released);
        Some(block)
    }
}
