//! Carries out the [`Actions`] of the life cycle. No other code releases a block.
//!
//! CUDA and HIP release some memory only after waiting for every stream, and a stream may be waiting
//! for the very thread that is here. So each caller states its [`Leeway`], and a block that cannot go
//! within it stays listed for a later call.

use devsan_shadow::{
    Actions, Backing, Block, Buffer, BufferRef, DeviceId, Job, Memory, Phase, StreamId,
};

use super::canaries::Reason;
use super::device::Attached;
use super::timeline::StreamRef;
use super::{Checker, Code, State};
use crate::sys::Backoff;

/// What the current call lets devsan do without a wait that the program would not have had.
#[derive(Clone, Copy)]
pub(super) struct Leeway<'a> {
    /// The call is ordered in this stream, which can touch this memory of this device.
    pub stream: Option<(StreamRef<'a>, DeviceId, Memory)>,
    /// This device has no unfinished work that the call would not have waited for anyway.
    pub idle: Option<DeviceId>,
    /// The blocks are wanted back. So none is cached, and a busy one is dealt with in its own stream.
    pub is_flush: bool,
}

impl<'a> Leeway<'a> {
    pub const NONE: Self = Self {
        stream: None,
        idle: None,
        is_flush: false,
    };

    pub const FLUSH: Self = Self {
        is_flush: true,
        ..Self::NONE
    };

    /// The stream in whose order to deal with a block, if there is one.
    fn stream_for(&self, record: &Buffer) -> Option<StreamId> {
        let user = record.busy_until().map(|point| point.stream);
        let own = self.stream.filter(|&(own, device, memory)| {
            (device, memory) == (record.device, record.memory)
                && user.is_none_or(|user| user == own.id)
        });
        let may_borrow = self.is_flush && record.memory == Memory::Device;
        own.map(|(own, ..)| own.id).or(user.filter(|_| may_borrow))
    }
}

/// Blocks of one device that go the same way: in the order of a stream, or else at once.
type Route = (DeviceId, Option<StreamId>);

impl Checker {
    /// Returns the number of findings.
    pub(super) fn reclaim(&self, mut actions: Actions, leeway: Leeway) -> usize {
        if actions.is_empty() {
            return 0;
        }
        let freed = std::mem::take(&mut actions.finish_free);
        let mut findings = self.verify(&freed, Reason::default());
        for &buffer in &freed {
            actions.merge(self.state().shadow.hold(buffer));
        }
        // A wait makes poison due for the next launch, but the host can write to pinned memory sooner.
        self.write_canaries(&freed);
        self.write_canaries(&actions.poison);
        if !actions.evict.is_empty() {
            findings += self.evict(&actions.evict, leeway, &mut actions.release);
        }
        if !actions.release.is_empty() {
            self.release(&actions.release, leeway);
        }
        findings
    }

    /// Verifies blocks that are leaving, and adds those that are not cached to `unwanted`.
    fn evict(&self, leaving: &[BufferRef], leeway: Leeway, unwanted: &mut Vec<BufferRef>) -> usize {
        let mut findings = self.poll_blocks(leaving, leeway.stream.map(|(stream, ..)| stream.id));
        let route = |state: &State, buffer, record: &Buffer| {
            let stream = leeway.stream_for(record).filter(|_| !self.is_ending())?;
            let has_canaries = !state.shadow.zones(record, Job::Read).is_empty();
            // A suspect's poison may be too large for the pinned memory that a check takes.
            (has_canaries && !record.is_suspect() && !state.shadow.is_claimed(buffer))
                .then_some(stream)
        };
        let (mut verified, mut on_host) = (Vec::new(), Vec::new());
        for ((device, stream), batch) in self.by_route(leaving, route) {
            let check = |stream: StreamRef| self.check_in_stream(device, stream, &batch);
            match stream.and_then(|id| self.with_stream(id, leeway, check)) {
                Some(true) => verified.extend(batch),
                _ => on_host.extend(batch),
            }
        }
        let mut state = self.state();
        let is_unreadable = |record: &Buffer| {
            record.busy_until().is_some() && !state.shadow.zones(record, Job::Read).is_empty()
        };
        let (early, ready): (Vec<_>, _) = (on_host.into_iter())
            .partition(|&buffer| state.shadow.get(buffer).is_some_and(is_unreadable));
        early
            .into_iter()
            .for_each(|buffer| state.shadow.requeue(buffer));
        drop(state);
        findings += self.verify(&ready, Reason::default());
        verified.extend(ready);
        unwanted.extend(
            self.state()
                .shadow
                .evicted(&verified, !leeway.is_flush)
                .release,
        );
        findings
    }

    /// Releases those of the blocks that can go now.
    fn release(&self, unwanted: &[BufferRef], leeway: Leeway) {
        let route = |_: &State, _, record: &Buffer| {
            leeway
                .stream_for(record)
                .filter(|_| record.backing == Backing::Pool)
        };
        for ((device, stream), batch) in self.by_route(unwanted, route) {
            let Some(attached) = self.attached(device) else {
                continue;
            };
            let Some(id) = stream else {
                attached
                    .enter(|| self.release_idle(&attached, &batch, leeway.idle == Some(device)));
                continue;
            };
            self.with_stream(id, leeway, |StreamRef { stream, id }| {
                let is_ordered =
                    |record: &Buffer| record.busy_until().is_none_or(|point| point.stream == id);
                let free = |blocks: &[Block]| {
                    blocks.iter().for_each(|&block| stream.release(block));
                    true
                };
                attached.enter(|| self.release_with(&batch, is_ordered, free))
            });
        }
    }

    fn release_idle(&self, attached: &Attached, batch: &[BufferRef], may_wait: bool) {
        let memory = attached.device.virtual_memory();
        let is_stalled = memory.is_some_and(|memory| memory.is_stalled());
        let can_go = |record: &Buffer| {
            let would_wait = attached
                .capabilities
                .release_waits
                .for_memory(record.memory);
            record.busy_until().is_none()
                && (may_wait || !would_wait)
                && !(record.is_guarded() && is_stalled)
        };
        self.release_with(batch, can_go, |blocks| {
            self.give_back(attached, blocks, may_wait)
        });
    }

    /// Has `free` release those of the blocks that are still awaiting that, and `can_go`. If it
    /// returns `false`, it has released only the slots.
    fn release_with(
        &self,
        batch: &[BufferRef],
        can_go: impl Fn(&Buffer) -> bool,
        free: impl FnOnce(&[Block]) -> bool,
    ) {
        let is_due = |record: &Buffer| record.phase() == Phase::AwaitingRelease && can_go(record);
        let begin = |&buffer: &BufferRef| Some((buffer, self.begin_release(buffer, is_due)?));
        let (mut buffers, blocks): (Vec<_>, Vec<_>) = batch.iter().filter_map(begin).unzip();
        if !free(&blocks) {
            let shadow = &mut self.state().shadow;
            let mut is_slot = blocks.iter().map(|block| block.backing.is_slot());
            for kept in buffers.extract_if(.., |_| is_slot.next() == Some(false)) {
                shadow.release_postponed(kept);
            }
        }
        self.finish_release(&buffers);
    }

    /// Gives blocks that no work is using back to where they came from. `false` if only the slots went.
    pub(super) fn give_back(&self, attached: &Attached, blocks: &[Block], may_wait: bool) -> bool {
        let (slots, others): (Vec<Block>, Vec<Block>) =
            blocks.iter().partition(|block| block.backing.is_slot());
        slots
            .into_iter()
            .for_each(|slot| self.unmap_slot(attached, slot));
        others.is_empty() || attached.device.release(&others, may_wait)
    }

    /// Makes the program's own call for a buffer that is being freed and is not to be held. `record`
    /// is the buffer as it was while it lived, and as it is again if the driver refuses.
    pub(super) fn release_by_program<E: Code>(
        &self,
        buffer: BufferRef,
        record: &Buffer,
        real: impl FnOnce(u64) -> E,
    ) -> E {
        if self.begin_release(buffer, |_| true).is_none() {
            // Another thread has just ended its context, and released it with that.
            return E::SUCCESS;
        }
        let status = real(record.block.start);
        // The program has done its part if the driver or the context is gone, as it may be at exit.
        if status.is_ok() || status.is_fatal() || self.is_exiting() {
            self.finish_release(&[buffer]);
        } else {
            self.state().shadow.free_refused(buffer, record.owner);
        }
        status
    }

    /// Waits for any thread that is reading the block.
    fn begin_release(&self, buffer: BufferRef, is_due: impl Fn(&Buffer) -> bool) -> Option<Block> {
        let mut backoff = Backoff::default();
        loop {
            let mut state = self.state();
            state.shadow.get(buffer).filter(|record| is_due(record))?;
            if !state.shadow.is_claimed(buffer) {
                return state.shadow.begin_release(buffer);
            }
            drop(state);
            if self.has_panicked() {
                return None;
            }
            backoff.pause();
        }
    }

    fn finish_release(&self, buffers: &[BufferRef]) {
        let mut state = self.state();
        let was_full = state.shadow.history_full();
        buffers
            .iter()
            .for_each(|&buffer| state.shadow.released(buffer));
        if state.shadow.history_full() && !was_full {
            drop(state);
            self.sink
                .note("the history is full: the buffers freed longest ago are forgotten");
        }
    }

    /// Groups blocks by their devices, and by the streams that `route` picks for them.
    fn by_route(
        &self,
        buffers: &[BufferRef],
        route: impl Fn(&State, BufferRef, &Buffer) -> Option<StreamId>,
    ) -> Vec<(Route, Vec<BufferRef>)> {
        let state = self.state();
        let routed = |&buffer: &BufferRef| {
            let record = state.shadow.get(buffer)?;
            Some(((record.device, route(&state, buffer, record)), buffer))
        };
        let mut routed: Vec<(Route, _)> = buffers.iter().filter_map(routed).collect();
        routed.sort_by_key(|&(route, _)| route);
        let groups = routed.chunk_by(|a, b| a.0 == b.0);
        groups
            .map(|group| {
                (
                    group[0].0,
                    group.iter().map(|&(_, buffer)| buffer).collect(),
                )
            })
            .collect()
    }

    /// Runs `work` with a stream, unless this thread cannot give that any work now.
    fn with_stream<T>(
        &self,
        id: StreamId,
        leeway: Leeway,
        work: impl FnOnce(StreamRef) -> T,
    ) -> Option<T> {
        match leeway.stream {
            Some((own, ..)) if own.id == id => Some(work(own)),
            _ => self.borrow_by_id(id, work),
        }
    }
}
