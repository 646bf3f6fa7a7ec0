//! Whether a free is valid, and the ends of mappings.

use crate::index::Tier;
use crate::{
    Backing, BadFree, Buffer, BufferRef, DeviceId, Family, Finding, Id, Memory, Owner, Phase,
    Problem, ScopeId, Shadow, Site, Span,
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
    pub backing: Backing,
    pub device: DeviceId,
    pub memory: Memory,
    pub family: Family,
}

impl Buffer {
    pub fn as_block(&self) -> Block {
        Block {
            span: self.block,
            backing: self.backing,
            device: self.device,
            memory: self.memory,
            family: self.family,
        }
    }
}

impl Shadow {
    /// Begins the free of a buffer, or says why it cannot be freed. It is then [`Phase::Freeing`] and
    /// the caller's to move on; only an import that is open more than once stays live. Also returns the
    /// record as it was before.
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
            if record.phase() == Phase::Live {
                self[buffer].owner = Owner::Nobody;
            }
            return refuse(problem, Some(record.describe()));
        }
        if record.reopened > 0 {
            self[buffer].reopened -= 1;
        } else {
            self.begin_free(buffer, call.site, call.scope);
        }
        Ok((buffer, record))
    }

    /// What is wrong with a free that a client may never pass on. It may have a pool in any live buffer.
    pub fn vet_free(&mut self, address: u64, site: Site) -> Option<Box<Finding>> {
        let record = self
            .index
            .find(Tier::Block, address)
            .map(|buffer| &self[buffer]);
        if record.is_some_and(|record| record.phase().is_live() && record.user.contains(address)) {
            return None;
        }
        self.free(FreeCall {
            address,
            accepts: &[],
            context: None,
            site,
            scope: None,
        })
        .err()
    }

    pub fn is_being_freed(&self, address: u64) -> bool {
        let buffer = self.index.find(Tier::Block, address);
        buffer.is_some_and(|buffer| self[buffer].phase() == Phase::Freeing)
    }

    fn objection(&self, record: &Buffer, call: FreeCall) -> Option<Problem> {
        let context = self
            .devices
            .get(&record.device)
            .and_then(|record| record.place.context);
        Some(Problem::BadFree(if call.address != record.user.start {
            BadFree::Interior
        } else if !record.phase().is_live() {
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

    /// The live mappings that reach into `span`.
    pub fn mappings_in(&self, span: Span) -> Vec<BufferRef> {
        let mut mappings = self.index.overlapping(Tier::Mapping, span);
        mappings.retain(|&mapping| self[mapping].phase().is_live());
        mappings
    }

    /// Ends the part of a mapping that is in the unmapped `span`, unless the mapping has been
    /// replaced already. What lies on either side of it stays mapped.
    pub fn unmap(&mut self, mut mapping: BufferRef, span: Span, site: Site) {
        let live = self.get(mapping).filter(|record| record.phase().is_live());
        let Some((record, gone)) =
            live.and_then(|record| Some((record.clone(), record.user.intersection(span)?)))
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
        self.begin_free(mapping, site, None);
        self.release_at_once(mapping);
    }
}
