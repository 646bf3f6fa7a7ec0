//! When the device is full: giving up what is withheld, so that the program gets all that it would have.

use std::collections::BTreeMap;
use std::time::Duration;

use devsan_shadow::{Buffer, BufferRef, BusyLane, DeviceId, Memory, Phase, Time};

use super::device::Attached;
use super::reclaim::Leeway;
use super::{Checker, Code, Progress, Request, WORK_TIMEOUT};
use crate::sys::Backoff;

/// How long a failing allocation waits for work that is running, if only the end of that work can
/// give it its memory. Work that may be waiting for the host gets [`WORK_TIMEOUT`].
const RUNNING_WORK_TIMEOUT: Duration = Duration::from_secs(30);

/// While this lives, nothing more is held.
struct ShortageGuard<'a> {
    checker: &'a Checker,
    was_relieved: bool,
}

impl Drop for ShortageGuard<'_> {
    fn drop(&mut self) {
        self.checker.state().shadow.end_shortage(self.was_relieved);
    }
}

/// Why blocks are still withheld, from the reason that passes soonest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Obstacle {
    /// Another thread is verifying or releasing them.
    Thread,
    RunningWork,
    /// Work that may be waiting for the host.
    StalledWork,
}

impl Obstacle {
    fn timeout(self) -> Duration {
        match self {
            Self::RunningWork => RUNNING_WORK_TIMEOUT,
            Self::Thread | Self::StalledWork => WORK_TIMEOUT,
        }
    }
}

impl Checker {
    /// Makes a call that needs device memory. If there was none, it is made again with nothing
    /// withheld, by this thread or any other.
    pub fn retrying<T, E: Code>(&self, mut real: impl FnMut() -> Result<T, E>) -> Result<T, E> {
        match real() {
            Err(error) if error.is_out_of_memory() => self.retry(None, real),
            result => result,
        }
    }

    /// [Retries](Self::retrying) a call that has no result but its status.
    pub fn with_memory<E: Code>(&self, real: impl Fn() -> E) -> E {
        let result = self.retrying(|| real().result());
        E::of(result.inspect_err(|&error| self.note_failure(error, None)))
    }

    /// Makes another `attempt` at a call that has run out of memory. `need` is its request, if known.
    #[cold]
    pub(super) fn retry<T, E: Code>(
        &self,
        need: Option<(&Attached, &Request)>,
        mut attempt: impl FnMut() -> Result<T, E>,
    ) -> Result<T, E> {
        let need = need.filter(|(_, request)| request.memory == Memory::Device);
        // Programs ask for absurd amounts to learn what fits. That must not cost them the quarantine.
        if need.is_some_and(|(attached, request)| {
            attached
                .total_memory()
                .is_some_and(|total| request.size > total)
        }) {
            return attempt();
        }
        self.state().shadow.begin_shortage();
        let mut guard = ShortageGuard {
            checker: self,
            was_relieved: false,
        };
        self.free_graph_allocations();
        // Pinned memory is no help to a device, and releasing it may mean a wait.
        let is_of_use = |record: &Buffer| need.is_none() || record.memory != Memory::Host;
        let (mut blocks, began) = (self.state().shadow.withheld(is_of_use), self.now());
        let obstacle = self.give_up_blocks(&mut blocks, began, Obstacle::Thread);
        let mut result = attempt();
        let is_full = result.as_ref().is_err_and(|error| error.is_out_of_memory());
        if is_full
            && obstacle.is_some()
            && need.is_none_or(|(attached, request)| self.could_serve(attached, request))
        {
            if self
                .give_up_blocks(&mut blocks, began, Obstacle::StalledWork)
                .is_some()
            {
                self.warn(
                    "the device was full, and freed buffers could not go back to the driver without \
                     waiting for unfinished work; if an allocation failed for that, set quarantine_mb=0",
                );
            }
            result = attempt();
        }
        guard.was_relieved = result.is_ok();
        result
    }

    /// Whether a request would fit if all that is withheld went back.
    fn could_serve(&self, attached: &Attached, request: &Request) -> bool {
        let free = attached.enter(|| attached.device.free_memory()).flatten();
        free.is_none_or(|free| self.free_memory(attached.id, free, None) >= request.size)
    }

    /// Releases `blocks`, and waits a limited time for obstacles up to `worst`. Returns what is in the
    /// way of those that are left.
    fn give_up_blocks(
        &self,
        blocks: &mut Vec<BufferRef>,
        began: Time,
        worst: Obstacle,
    ) -> Option<Obstacle> {
        let mut backoff = Backoff::default();
        loop {
            self.catch_up(blocks);
            self.warn_if_awaited(blocks);
            let actions = self.state().shadow.flush(blocks);
            self.reclaim(actions, Leeway::FLUSH);
            let obstacles = self.release_where_idle(blocks, began);
            let timeouts = obstacles
                .iter()
                .filter(|&&obstacle| obstacle <= worst)
                .map(|obstacle| obstacle.timeout());
            if timeouts
                .max()
                .is_none_or(|timeout| backoff.elapsed() > timeout)
            {
                return obstacles.into_iter().max();
            }
            backoff.pause();
        }
    }

    fn warn_if_awaited(&self, blocks: &[BufferRef]) {
        let is_awaited =
            |record: &Buffer| record.phase() == Phase::AwaitingWork && !record.is_guarded();
        let state = self.state();
        if blocks
            .iter()
            .filter_map(|&block| state.shadow.get(block))
            .any(is_awaited)
        {
            drop(state);
            self.warn(
                "the device was full, so some freed buffers went back to the driver before the work \
                 on them was seen to end; what that work writes is not checked",
            );
        }
    }

    /// Releases the blocks of idle devices, and drops those that have gone or that no wait would free.
    /// Returns what is in the way of the others.
    fn release_where_idle(&self, blocks: &mut Vec<BufferRef>, began: Time) -> Vec<Obstacle> {
        let mut by_device = BTreeMap::<_, Vec<_>>::new();
        let state = self.state();
        for (block, record) in blocks
            .iter()
            .filter_map(|&block| Some((block, state.shadow.get(block)?)))
        {
            by_device.entry(record.device).or_default().push(block);
        }
        drop(state);
        let mut obstacles = Vec::new();
        blocks.clear();
        for (device, batch) in by_device {
            let busy = self.unfinished_work_on(device, began);
            if busy.is_none() {
                let actions = self.state().shadow.flush(&batch);
                self.reclaim(
                    actions,
                    Leeway {
                        idle: Some(device),
                        ..Leeway::FLUSH
                    },
                );
            }
            let state = self.state();
            for block in batch {
                obstacles.push(match state.shadow.phase_of(block) {
                    Some(Phase::Freeing | Phase::Evicting | Phase::Releasing) => Obstacle::Thread,
                    Some(Phase::Quarantined | Phase::Cached | Phase::AwaitingRelease) => {
                        busy.unwrap_or(Obstacle::StalledWork)
                    }
                    _ => continue,
                });
                blocks.push(block);
            }
        }
        obstacles
    }

    /// What a release on `device` would wait for. Work that other threads have submitted since `began`
    /// counts only if it may stall, or else they could keep this one waiting for ever.
    pub(super) fn unfinished_work_on(&self, device: DeviceId, began: Time) -> Option<Obstacle> {
        let lanes = self.state().shadow.lanes_beside(device, began);
        // A lane that another thread has just waited for or destroyed is worth another look.
        let progress = |lane| self.progress_of_lane(lane).unwrap_or(Progress::Delayed);
        let obstacle = |busy: BusyLane| match busy.lane.map(progress) {
            Some(Progress::Reached) => None,
            Some(Progress::Ahead | Progress::Delayed) if !busy.may_stall => {
                Some(Obstacle::RunningWork)
            }
            _ if busy.may_stall => Some(Obstacle::StalledWork),
            // Nothing will tell of the end of a destroyed stream's work, so it would block for ever.
            _ => None,
        };
        lanes.into_iter().filter_map(obstacle).max()
    }

    /// Corrects a driver's count of the free memory of the GPU that `device` is on. What is withheld
    /// counts as free, as an allocation that needs it gets it.
    pub fn free_memory(&self, device: DeviceId, free: u64, total: Option<u64>) -> u64 {
        (free + self.state().shadow.reclaimable(device)).min(total.unwrap_or(u64::MAX))
    }
}
