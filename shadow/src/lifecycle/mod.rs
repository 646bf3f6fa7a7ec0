//! The life of a block, from its allocation to its release.
//!
//! ```text
//!                      AwaitingWork
//!                         ^    |                       .--> Cached ----> (a new buffer)
//!                         |    v                       |      |
//! Live ----------------> Freeing --> Quarantined --> Evicting |
//!  ^ \                   ^  |                          |      v
//!  |  '-> KeptForGraph --'  |                          '--> AwaitingRelease
//!  |                        v                                 |
//!  '------- refused --- Releasing <-------------------------->'
//!                           |
//!                           v
//!                        Released
//! ```
//!
//! Each public method here is an event. It moves blocks to their next [`Phase`], and returns the
//! device work that has become due as [`Actions`]. Whoever carries those out reports back with
//! further events. Which list a block is on, and what it counts towards, follows from its phase alone.

mod cache;
mod lists;
mod phase;
mod quarantine;

pub use self::cache::{CacheKey, Fit};
pub use self::lists::PoolUsage;
pub(crate) use self::lists::{ArenaId, Lists};
pub(crate) use self::phase::Life;
pub use self::phase::Phase;
use crate::buffer::Canary;
use crate::{
    Block, Buffer, BufferRef, DeviceId, Lane, Owner, ScopeId, Shadow, Site, StreamId, StreamPoint,
};

/// The device work that an event has made due, in the order in which to do it.
#[derive(Debug, Default)]
#[must_use]
pub struct Actions {
    /// Verify and poison these, and then [`hold`](Shadow::hold) each.
    pub finish_free: Vec<BufferRef>,
    /// Write the poison of these.
    pub poison: Vec<BufferRef>,
    /// Verify these, and then report each as [`evicted`](Shadow::evicted) or [`requeue`](Shadow::requeue) it.
    pub evict: Vec<BufferRef>,
    /// Release those of these that can be released now. The others stay listed.
    pub release: Vec<BufferRef>,
}

impl Actions {
    #[inline]
    pub fn is_empty(&self) -> bool {
        [&self.finish_free, &self.poison, &self.evict, &self.release]
            .iter()
            .all(|blocks| blocks.is_empty())
    }

    pub fn merge(&mut self, other: Self) {
        self.finish_free.extend(other.finish_free);
        self.poison.extend(other.poison);
        self.evict.extend(other.evict);
        self.release.extend(other.release);
    }
}

impl Shadow {
    /// A new buffer takes over the block of `old`, which [`find_cached`](Self::find_cached) has just
    /// given. If it lies where the old one did, its redzones are in place already.
    pub fn reuse(&mut self, old: BufferRef, mut new: Buffer) -> BufferRef {
        let record = &self[old];
        assert!(matches!(
            record.phase(),
            Phase::Cached | Phase::AwaitingRelease
        ));
        new.life = record.life.renewed();
        if (new.user, new.placement) == (record.user, record.placement) {
            (new.redzones, new.intact_in) = (record.redzones, record.intact_in);
        }
        self.replace(old, new)
    }

    pub(crate) fn begin_free(&mut self, buffer: BufferRef, site: Site, scope: Option<ScopeId>) {
        self.set_phase(buffer, Phase::Freeing);
        self.note_free(buffer, site, scope);
    }

    fn note_free(&mut self, buffer: BufferRef, site: Site, scope: Option<ScopeId>) {
        (self[buffer].ended, self[buffer].owner) = (Some(site), Owner::of(scope));
        self.add_to_scope(scope, buffer);
    }

    /// Frees a buffer that has no block of its own to hold, such as a chunk or a mapping.
    pub(crate) fn release_at_once(&mut self, buffer: BufferRef) {
        self.set_phase(buffer, Phase::Releasing);
        self.set_phase(buffer, Phase::Released);
    }

    /// The program has freed a live buffer that graphs may still use. Later nodes of the stream
    /// `reuser`, which is being captured, may [have it again](Self::reuse_in_graph).
    pub fn keep_for_graph(
        &mut self,
        buffer: BufferRef,
        site: Site,
        scope: Option<ScopeId>,
        reuser: Option<StreamId>,
    ) {
        self.set_phase(buffer, Phase::KeptForGraph);
        self.note_free(buffer, site, scope);
        if let Some(reuser) = reuser {
            self.list_for_graph(buffer, reuser);
        }
    }

    /// A kept buffer stands for a new allocation. It keeps its name, by which earlier nodes know it.
    pub fn reuse_in_graph(&mut self, buffer: BufferRef, site: Site, scope: Option<ScopeId>) {
        let record = &mut self[buffer];
        (record.allocated, record.ended, record.owner) = (site, None, Owner::of(scope));
        self.set_phase(buffer, Phase::Live);
        self.add_to_scope(scope, buffer);
    }

    /// No graph can use these kept buffers any more, so their frees take effect.
    pub fn graphs_ended(&mut self, buffers: &[BufferRef]) -> Actions {
        let mut actions = Actions::default();
        for &buffer in buffers {
            self.set_phase(buffer, Phase::Freeing);
            if !self.await_work(buffer) {
                actions.finish_free.push(buffer);
            }
        }
        actions
    }

    /// Keeps a buffer that is being freed until the pending work that may use it has
    /// [finished](Self::work_finished). Returns `false`, and does nothing, if there is no such work.
    pub fn await_work(&mut self, buffer: BufferRef) -> bool {
        if !self.is_still(buffer, Phase::Freeing) {
            return false;
        }
        let ends = self.pending.await_uses(buffer);
        let is_used = !ends.is_empty();
        if is_used {
            self.set_phase(buffer, Phase::AwaitingWork);
            self.lists.awaiting_work.insert(buffer, ends);
        }
        is_used
    }

    /// Keeps a buffer that is being freed for work whose end nothing will tell of.
    pub fn await_unknown_work(&mut self, buffer: BufferRef) {
        if self.is_still(buffer, Phase::Freeing) {
            self.set_phase(buffer, Phase::AwaitingWork);
        }
    }

    /// The lanes that a buffer is waiting for, if a runtime can be asked about them all.
    pub fn awaited_lanes(&self, buffer: BufferRef) -> Option<Vec<Lane>> {
        let ends = self.lists.awaiting_work.get(&buffer)?;
        self.pending.awaited_lanes(buffer, ends)
    }

    /// Each buffer that is waiting for work, in turn.
    pub fn next_awaiting_work(&mut self) -> Option<BufferRef> {
        let Lists {
            awaiting_work,
            last_polled,
            ..
        } = &mut self.lists;
        let later = last_polled.and_then(|last| {
            awaiting_work
                .range(last..)
                .find(|(other, _)| **other > last)
        });
        *last_polled = later
            .or(awaiting_work.first_key_value())
            .map(|(&buffer, _)| buffer);
        *last_polled
    }

    /// No work uses these buffers any more. Those that have stopped waiting already are passed over.
    pub fn work_finished(&mut self, mut buffers: Vec<BufferRef>) -> Actions {
        buffers.retain(|&buffer| self.phase_of(buffer) == Some(Phase::AwaitingWork));
        for &buffer in &buffers {
            self.set_phase(buffer, Phase::Freeing);
            self.poison_before_any_launch(buffer);
        }
        Actions {
            finish_free: buffers,
            ..Actions::default()
        }
    }

    /// Puts a buffer that is being freed in quarantine, which may push others out. One that it has no
    /// room for leaves at once, and displaces nothing.
    pub fn hold(&mut self, buffer: BufferRef) -> Actions {
        let mut actions = Actions::default();
        if !self.is_still(buffer, Phase::Freeing) {
            return actions;
        }
        if !self.may_quarantine(&self[buffer]) {
            self.evict(buffer, &mut actions);
            return actions;
        }
        actions.poison.extend(self.poison(buffer).then_some(buffer));
        let (arena, budget) = (self[buffer].arena(), self.budget(&self[buffer]));
        self.make_room_in_queue(arena);
        self.set_phase(buffer, Phase::Quarantined);
        while let Some(oldest) = self.next_to_evict(arena, buffer, budget, actions.evict.len()) {
            self.evict(oldest, &mut actions);
        }
        self.trim_cache(arena, &mut actions);
        actions
    }

    fn evict(&mut self, buffer: BufferRef, actions: &mut Actions) {
        self.set_phase(buffer, Phase::Evicting);
        actions.evict.push(buffer);
    }

    /// Takes a block out of the quarantine or the cache, so that no other thread can release or reuse
    /// it until it is [requeued](Self::requeue). Returns whether it was there.
    pub fn dequeue(&mut self, buffer: BufferRef) -> bool {
        let phase = self.phase_of(buffer);
        let is_listed = matches!(phase, Some(Phase::Quarantined | Phase::Cached));
        if is_listed {
            // A name that stayed behind would make the block leave early once it is requeued.
            if phase == Some(Phase::Quarantined) {
                self.drop_from_queue(buffer);
            }
            self.set_phase(buffer, Phase::Evicting);
        }
        is_listed
    }

    /// Makes a block that cannot leave yet the newest in quarantine, whatever the budget.
    pub fn requeue(&mut self, buffer: BufferRef) {
        if self.is_still(buffer, Phase::Evicting) {
            self.set_phase(buffer, Phase::Quarantined);
        }
    }

    /// These blocks have been verified, or a stream has been told to do that. Those that may be
    /// cached are, and the rest are to be released.
    pub fn evicted(&mut self, buffers: &[BufferRef], may_cache: bool) -> Actions {
        let mut actions = Actions::default();
        for &buffer in buffers {
            if !self.is_still(buffer, Phase::Evicting) {
                continue;
            }
            let (arena, is_cacheable) = (self[buffer].arena(), self.may_cache(&self[buffer]));
            if may_cache && is_cacheable {
                self.set_phase(buffer, Phase::Cached);
                self.trim_cache(arena, &mut actions);
            } else {
                self.give_up(buffer, &mut actions);
            }
        }
        actions
    }

    fn give_up(&mut self, buffer: BufferRef, actions: &mut Actions) {
        self.set_phase(buffer, Phase::AwaitingRelease);
        actions.release.push(buffer);
    }

    /// Gives up those of these blocks that no thread has. One that is waiting for work goes too, as it
    /// would have without devsan, unless it is a slot: unmapping that would make the work fault.
    pub fn flush(&mut self, buffers: &[BufferRef]) -> Actions {
        let mut actions = Actions::default();
        for &buffer in buffers {
            match self.phase_of(buffer) {
                Some(Phase::AwaitingWork) if self[buffer].is_guarded() => {}
                Some(Phase::AwaitingWork | Phase::Quarantined | Phase::Cached) => {
                    self.evict(buffer, &mut actions)
                }
                Some(Phase::AwaitingRelease) => actions.release.push(buffer),
                _ => {}
            }
        }
        actions
    }

    /// Gives up cached slots until guard pages add no more than `most` bytes to the heap of `device`.
    pub fn trim_slots(&mut self, device: DeviceId, most: u64) -> Actions {
        let mut actions = Actions::default();
        while let Some(slot) = self
            .arena_id(device)
            .and_then(|arena| self.arena(arena).excess_slot(most))
        {
            self.give_up(slot, &mut actions);
        }
        actions
    }

    fn trim_cache(&mut self, arena: ArenaId, actions: &mut Actions) {
        while let Some(block) = self.excess_block(arena) {
            self.give_up(block, actions);
        }
    }

    /// Comes before the real free of a block, after which another thread may be given its address.
    /// No thread may have a claim on it.
    pub fn begin_release(&mut self, buffer: BufferRef) -> Option<Block> {
        let record = self.get(buffer).filter(|record| record.phase().is_held())?;
        assert!(
            !self.is_claimed(buffer),
            "a block is released under a claim"
        );
        let block = record.as_block();
        self.set_phase(buffer, Phase::Releasing);
        Some(block)
    }

    /// The driver has the block back.
    pub fn released(&mut self, buffer: BufferRef) {
        if self.is_still(buffer, Phase::Releasing) {
            self.set_phase(buffer, Phase::Released);
        }
    }

    /// The driver cannot take the block back just now.
    pub fn release_postponed(&mut self, buffer: BufferRef) {
        if self.is_still(buffer, Phase::Releasing) {
            self.set_phase(buffer, Phase::AwaitingRelease);
        }
    }

    /// The driver has refused the program's own free, so the buffer is live again, and `owner`'s.
    pub fn free_refused(&mut self, buffer: BufferRef, owner: Owner) {
        if self.is_still(buffer, Phase::Releasing) {
            (self[buffer].ended, self[buffer].owner) = (None, owner);
            self.set_phase(buffer, Phase::Live);
            self.resume_arming(buffer);
        }
    }

    /// A stream has been given work on a block, which it has finished at `point`.
    pub fn used_until(&mut self, buffer: BufferRef, point: StreamPoint) {
        if self
            .get(buffer)
            .is_some_and(|record| self.is_own_allocation(record))
        {
            self.set_busy_until(buffer, Some(point));
        }
    }

    /// A stream has reached `point`, and so all its earlier ones.
    pub fn reached_point(&mut self, point: StreamPoint) -> Actions {
        let mut actions = Actions::default();
        while let Some(buffer) = self.lists.first_busy_up_to(point) {
            self.set_busy_until(buffer, None);
            match self[buffer].phase() {
                Phase::Quarantined => self.note_unverified(buffer),
                Phase::AwaitingRelease => actions.release.push(buffer),
                _ => {}
            }
        }
        actions
    }

    /// A stream has ended with its context, perhaps before it wrote the canaries that it was given.
    /// Reading those would be a false alarm.
    pub fn stream_lost(&mut self, stream: StreamId) {
        let sequence = u64::MAX;
        while let Some(buffer) = self
            .lists
            .first_busy_up_to(StreamPoint { stream, sequence })
        {
            let record = &mut self[buffer];
            (record.redzones, record.poison) = (Canary::Absent, Canary::Absent);
            self.set_busy_until(buffer, None);
        }
    }
}
