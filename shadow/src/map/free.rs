//! A buffer's way out: freed, held in quarantine, then reused or released.

use std::num::NonZeroU32;

use crate::index::Tier;
use crate::quarantine::{Entry, Key, Quarantine};
use crate::{
    BadFree, Buffer, BufferRef, DeviceId, Family, Finding, Memory, Origin, Problem, ScopeId,
    Shadow, Site, Span, State,
};

/// One free, as the program asked for it.
#[derive(Clone, Copy, Debug)]
pub struct FreeCall<'a> {
    pub address: u64,
    /// The families that this call may free.
    pub accepts: &'a [Family],
    /// The context that the call names, if the buffer must be of that context.
    pub context: Option<u64>,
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

    fn entry(&self, buffer: BufferRef) -> Entry {
        let key = Key {
            device: self.device,
            class: self.class,
            size: self.user.len,
        };
        Entry {
            buffer,
            block_len: self.block.len,
            key,
        }
    }
}

impl Shadow {
    /// Marks a buffer as freed, or says why it cannot be. It is then [`State::Held`] and the
    /// caller's to [`admit`](Self::admit) or [`release`](Self::release); only an import that is
    /// open more than once stays live.
    pub fn free(&mut self, call: FreeCall) -> Result<BufferRef, Box<Finding>> {
        self.free_in(Tier::Block, call)
    }

    pub(super) fn free_in(
        &mut self,
        tier: Tier,
        call: FreeCall,
    ) -> Result<BufferRef, Box<Finding>> {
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
        let record = &self[buffer];
        if let Some(problem) = self.objection(record, call) {
            return refuse(problem, Some(record.describe()));
        }
        if record.reopened > 0 {
            self[buffer].reopened -= 1;
        } else {
            self.end(buffer, call.site);
            self.note(call.scope, buffer);
        }
        Ok(buffer)
    }

    fn objection(&self, record: &Buffer, call: FreeCall) -> Option<Problem> {
        let context = self.devices.get(&record.device).map(|place| place.context);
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
        (record.state, record.ended, record.reported) = (State::Held, Some(site), false);
        let (origin, user) = (record.origin, record.user);
        match Tier::of(origin) {
            Tier::Chunk => return,
            Tier::Mapping => self.clear(Tier::Chunk, user),
            Tier::Block => self.clear(Tier::Mapping, user),
        }
        self.drop_pools_in(user);
    }

    /// Takes a free back, because the runtime refused it.
    pub fn revive(&mut self, record: &Buffer) {
        let (state, ended, poisoned, inspected) = (State::Live, None, 0, false);
        self.insert(Buffer {
            state,
            ended,
            poisoned,
            inspected,
            ..record.clone()
        });
    }

    /// The live mappings that lie wholly in `span`.
    pub fn mappings_in(&self, span: Span) -> Vec<(BufferRef, Buffer)> {
        let mappings = self.index.overlapping(Tier::Mapping, span).into_iter();
        mappings
            .map(|mapping| (mapping, self[mapping].clone()))
            .filter(|(_, record)| record.state == State::Live && span.covers(record.user))
            .collect()
    }

    /// Ends the mappings in `span`. One that is only partly in it is forgotten with its reservation,
    /// as what is left of either is no longer known.
    pub fn unmap(&mut self, span: Span, site: Site) {
        for mapping in self.index.overlapping(Tier::Mapping, span) {
            let Buffer { user, state, .. } = self[mapping];
            if state == State::Live && span.covers(user) {
                self.end(mapping, site);
                self.remember(mapping, State::Released);
            } else if state == State::Live {
                self.forget(mapping);
                self.disown(Origin::Reserved, user);
            }
        }
    }

    /// Whether the quarantine would take the buffer.
    pub fn can_hold(&self, buffer: BufferRef) -> bool {
        let record = &self[buffer];
        let fits = record.entry(buffer).cost() <= self.limits.quarantine;
        fits && record.holdable && !self.is_inherited(record)
    }

    fn quarantine(&mut self, device: DeviceId) -> Option<&mut Quarantine> {
        Some(
            self.quarantines
                .entry(self.devices.get(&device)?.gpu)
                .or_default(),
        )
    }

    /// Puts a freed buffer in quarantine. Returns the buffers that
    /// must leave: the caller verifies each, then keeps it as a spare or releases it.
    pub fn admit(&mut self, buffer: BufferRef) -> Vec<BufferRef> {
        let budget = self.limits.quarantine;
        let Some(record) = self.get(buffer) else {
            return Vec::new();
        };
        let entry = record.entry(buffer);
        self.quarantine(entry.key.device)
            .map(|q| q.admit(entry, budget))
            .unwrap_or_default()
    }

    /// Keeps a buffer that has left the quarantine for reuse, if it is fit for that. The caller
    /// must then release the [`excess_spare`](Self::excess_spare)s.
    pub fn keep_spare(&mut self, buffer: BufferRef) -> bool {
        let fit = |record: &&Buffer| {
            record.class.is_some() && record.state == State::Held && !record.inspected
        };
        let Some(record) = self.get(buffer).filter(fit) else {
            return false;
        };
        let entry = record.entry(buffer);
        self.can_hold(buffer)
            && self
                .quarantine(entry.key.device)
                .map(|q| q.keep_spare(entry))
                .is_some()
    }

    pub fn excess_spare(&mut self, device: DeviceId) -> Option<BufferRef> {
        let budget = self.limits.quarantine;
        self.quarantine(device)?.excess_spare(budget)
    }

    /// Hands over a spare's record, for the caller to make a new buffer of its block.
    pub fn take_spare(&mut self, device: DeviceId, class: NonZeroU32, size: u64) -> Option<Buffer> {
        let quarantine = self.quarantine(device)?;
        let spare = quarantine.take_spare(Key {
            device,
            class: Some(class),
            size,
        })?;
        let record = self.get(spare)?.clone();
        if record.inspected {
            self.quarantine(device)?.keep_spare(record.entry(spare));
            return None;
        }
        self.forget(spare);
        Some(record)
    }

    /// Empties the quarantine of one device, or of all. The caller releases what comes out.
    pub fn drain(&mut self, device: Option<DeviceId>) -> Vec<BufferRef> {
        let mut drained = Vec::new();
        let chosen = |of| device.is_none_or(|device| device == of);
        self.quarantines
            .values_mut()
            .for_each(|q| q.drain(&chosen, &mut drained));
        drained
    }

    /// The bytes held back from the GPU of `device`.
    pub fn held_bytes(&self, device: DeviceId) -> u64 {
        let place = self.devices.get(&device);
        place
            .and_then(|place| self.quarantines.get(&place.gpu))
            .map_or(0, Quarantine::bytes)
    }

    /// Whether another thread is still reading the block, so that it may not be released yet.
    pub fn is_inspected(&self, buffer: BufferRef) -> bool {
        self.get(buffer)
            .is_some_and(|record| record.inspected && !self.is_inherited(record))
    }

    /// Records that a held block goes back to the driver. This comes before the real free: after
    /// it, another thread may be given the address at any moment.
    pub fn release(&mut self, buffer: BufferRef) -> Option<Block> {
        let block = self
            .get(buffer)
            .filter(|record| record.state == State::Held)?
            .as_block();
        self.remember(buffer, State::Released);
        Some(block)
    }
}
