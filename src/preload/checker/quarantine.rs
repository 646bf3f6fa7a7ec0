//! Holding freed blocks back from their drivers, and giving them up again.

use devsan_shadow::{Block, BufferRef, DeviceId};

use super::canaries::Reason;
use super::deferred::Evidence;
use super::ordered::{Behind, Order};
use super::slots::Fate;
use super::{Checker, Code, State};
use crate::sys::Backoff;

/// What other threads are doing with the memory that an allocation may need.
#[derive(Default)]
pub(super) struct Traffic {
    /// How many allocations have failed and are about to try again. Nothing is held meanwhile.
    short: usize,
    /// How many threads have taken blocks out of the quarantine, and not yet given them back.
    leaving: usize,
}

impl Traffic {
    pub fn is_short(&self) -> bool {
        self.short > 0
    }
}

/// One of the counts of [`Traffic`], raised for as long as this lives.
pub(super) struct Raised<'a>(&'a Checker, fn(&mut Traffic) -> &mut usize);

impl<'a> Raised<'a> {
    fn new(checker: &'a Checker, state: &mut State, count: fn(&mut Traffic) -> &mut usize) -> Self {
        *count(&mut state.traffic) += 1;
        Self(checker, count)
    }

    /// For the caller that is taking blocks out of the quarantine, under the same lock.
    pub fn leaving(checker: &'a Checker, state: &mut State) -> Self {
        Self::new(checker, state, |traffic| &mut traffic.leaving)
    }
}

impl Drop for Raised<'_> {
    fn drop(&mut self) {
        let state = &mut *self.0.state();
        let count = self.1(&mut state.traffic);
        // In a child that a signal handler forked meanwhile, the counts began anew.
        *count = count.saturating_sub(1);
    }
}

impl State {
    /// Puts a freed buffer in quarantine. Returns those that must leave.
    pub(super) fn displaced_by(&mut self, buffer: BufferRef) -> Vec<BufferRef> {
        match self.traffic.is_short() {
            true => vec![buffer],
            false => self.shadow.admit(buffer),
        }
    }

    /// Keeps those of the `verified` buffers that can serve again. Returns the others, and the spares
    /// that no longer fit.
    pub(super) fn keep_spares(
        &mut self,
        device: DeviceId,
        mut verified: Vec<BufferRef>,
        stream: u32,
    ) -> Vec<BufferRef> {
        let is_short = self.traffic.is_short();
        verified.retain(|&buffer| is_short || !self.shadow.keep_spare(buffer, stream));
        verified.extend(std::iter::from_fn(|| self.shadow.excess_spare(device)));
        verified
    }
}

impl Checker {
    /// Makes a call that needs device memory. If there was none, it is made again with nothing held
    /// back, by this thread or any other.
    pub fn retrying<T, E: Code>(&self, mut real: impl FnMut() -> Result<T, E>) -> Result<T, E> {
        match real() {
            Err(error) if error.is_out_of_memory() => {}
            result => return result,
        }
        let _short = Raised::new(self, &mut self.state(), |traffic| &mut traffic.short);
        self.reclaim_loans();
        if self.drain(None) {
            self.warn(
                "the device was full, so some freed buffers went back to the driver before the work \
                 on them was seen to end; what that work writes is not checked",
            );
        }
        let mut backoff = Backoff::default();
        while self.state().traffic.leaving > 0 {
            backoff.pause();
        }
        self.unmap_idle_slots(true);
        real().inspect(|_| self.state().shadow.note_shortage())
    }

    /// The same for a call that has no result but its status.
    pub fn with_memory<E: Code>(&self, real: impl Fn() -> E) -> E {
        let result = self.retrying(|| real().result());
        E::of(result.inspect_err(|&error| self.failed(error, None)))
    }

    /// Poisons a freed buffer that no work uses, and puts it in quarantine. Always `true`.
    pub(super) fn hold(&self, buffer: BufferRef) -> bool {
        let is_due_now = self.state().shadow.poison(buffer);
        if is_due_now {
            self.write_canaries(&[buffer]);
        }
        self.admit(buffer);
        true
    }

    fn admit(&self, buffer: BufferRef) {
        let mut state = self.state();
        let Some(device) = state.shadow.get(buffer).map(|record| record.device) else {
            return;
        };
        let leaving = state.displaced_by(buffer);
        let excess = state.shadow.excess_spare(device);
        if leaving.is_empty() && excess.is_none() {
            return;
        }
        let _leaving = Raised::leaving(self, &mut state);
        drop(state);

        let leaving = self.verify_leaving(leaving);
        let unwanted = self.state().keep_spares(device, leaving, 0);
        for buffer in unwanted.into_iter().chain(excess) {
            self.release(buffer, None);
        }
    }

    /// Verifies blocks that have left the quarantine, and returns them. Those go back in whose streams
    /// have yet to get to their frees.
    pub(super) fn verify_leaving(&self, mut leaving: Vec<BufferRef>) -> Vec<BufferRef> {
        self.settle(&leaving, Evidence::AskFences);
        let mut state = self.state();
        let State {
            deferred, shadow, ..
        } = &mut *state;
        for early in leaving.extract_if(.., |it| deferred.behind(*it).is_some()) {
            shadow.readmit(early);
        }
        drop(state);
        self.verify(&leaving, Reason::default());
        leaving
    }

    /// Verifies and releases all that is held of one device, or of all. Returns whether a buffer had
    /// to go whose free was put off for work that may still be running.
    pub fn drain(&self, device: Option<DeviceId>) -> bool {
        self.settle_all(device);
        let mut state = self.state();
        let unsettled = state.deferred.give_up(device);
        for &buffer in &unsettled {
            if let Some(block) = state.shadow.get(buffer).map(|it| it.block) {
                state.slots.destine(block, Fate::Abandoned);
            }
        }
        let mut drained = state.shadow.drain(device);
        drained.extend(&unsettled);
        let _leaving = Raised::leaving(self, &mut state);
        drop(state);
        let is_unread = !self.is_ending() && !self.inspect_early(&drained);
        self.verify(&drained, Reason::default());
        drained
            .into_iter()
            .for_each(|buffer| self.release(buffer, None));
        is_unread || !unsettled.is_empty()
    }

    /// `order` is the stream that the call is about, if it may not wait.
    pub(super) fn release(&self, buffer: BufferRef, order: Option<Order>) {
        let attached = {
            let state = self.state();
            state
                .shadow
                .get(buffer)
                .and_then(|record| state.devices.get(&record.device).cloned())
        };
        let Some(attached) = attached else { return };
        attached.enter(|| {
            let behind = self.unreached_fence(&attached, buffer);
            if let (Some(order), Some(behind)) = (order, &behind)
                && order.serial != behind.stream
            {
                // Neither this call nor its stream may wait for the other stream.
                return self.state().shadow.readmit(buffer);
            }
            let is_stuck = attached.device.release_waits() && self.is_ending();
            match (self.relinquish(buffer).filter(|_| !is_stuck), order, behind) {
                (None, ..) => {}
                (Some(block), _, behind) if self.recycle(&attached, block.span, &behind) => {}
                (Some(block), Some(order), _) if order.stream.release(block) => {}
                (Some(block), _, Some(behind)) => self.release_behind(block, &behind),
                (Some(block), _, None) => attached.device.release(block),
            }
        });
    }

    /// Gives back a block whose stream has yet to finish with it: in that stream, as the program
    /// did, unless it has ended or is capturing. Any other way can make a failing allocation wait.
    fn release_behind(&self, block: Block, behind: &Behind) {
        let stream = self.stream_numbered(behind.lane, behind.stream);
        if !stream.is_some_and(|it| it.release(block)) {
            behind.fence.release_after(block);
        }
    }

    /// Marks a held block as released, as soon as no other thread is reading it.
    pub(super) fn relinquish(&self, buffer: BufferRef) -> Option<Block> {
        let mut backoff = Backoff::default();
        let mut state = self.state();
        while state.shadow.is_claimed(buffer) {
            drop(state);
            backoff.pause();
            state = self.state();
        }
        let was_full = state.shadow.history_full();
        let (block, fence) = (
            state.shadow.release(buffer),
            state.ordered.fences.remove(buffer),
        );
        state.pools.released(buffer);
        let has_filled = state.shadow.history_full() && !was_full;
        drop(state);
        drop(fence);
        if has_filled {
            self.sink
                .note("the history is full: the buffers freed longest ago are forgotten");
        }
        block
    }

    /// Corrects a driver's count of free memory. What is in quarantine counts as free, as an
    /// allocation that needs it gets it.
    pub fn free_memory(&self, devices: &[DeviceId], free: u64, total: Option<u64>) -> u64 {
        /// Both NVIDIA's driver and ROCr take device memory by this much.
        const GRANULE: u64 = 2 << 20;
        let state = self.state();
        let held = state.shadow.reclaimable(devices, GRANULE);
        let idle: u64 = devices.iter().map(|&it| state.slots.idle_bytes(it)).sum();
        (free + held + idle).min(total.unwrap_or(u64::MAX))
    }
}
