//! The end of a buffer: its free, and the release of its block.

use crate::index::Tier;
use crate::quarantine::Demand;
use crate::{
    BadFree, Buffer, BufferRef, Change, DeviceId, Family, Finding, Id, Memory, Owner, Problem,
    ScopeId, Shadow, Site, Span, State,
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
        self.note_demand(buffer, Demand::shrink);
        self.book(buffer, Change::Freed);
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
