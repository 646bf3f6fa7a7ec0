//! What the host has waited for, and what can no longer tell.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use devsan_shadow::{DeviceId, Marker, Place, Retired, RuntimeId, Shadow, Time, User, Work};

use super::WORK_TIMEOUT;
use crate::checker::canaries::Reason;
use crate::checker::reclaim::Leeway;
use crate::checker::{Call, Checker, Progress};
use crate::options::CheckAt;
use crate::sys::Backoff;

impl Checker {
    /// The host has seen `marker` reached, by a wait or a query that succeeded.
    pub fn waited(&self, call: &Call, marker: Marker) {
        self.waited_since(call, marker, call.began);
    }

    /// Notes a wait that began at another time than its call.
    pub fn waited_since(&self, call: &Call, marker: Marker, began: Time) {
        self.retire(call, |shadow, retired| {
            shadow.reached(marker, began, retired)
        });
    }

    /// The host has waited for all the work of a device.
    pub fn waited_for_device(&self, call: &Call, device: DeviceId) {
        // This also finds the streams that have been destroyed, which are no lanes any more.
        self.poll_all_streams();
        self.retire(call, |shadow, retired| {
            shadow.idle(device, call.began, retired)
        });
    }

    /// For a free that waits for the work on its buffer, and for no other. Returns `false` if that
    /// could not be done, and the runtime has to.
    pub fn wait_for_users(&self, call: &Call, address: u64) -> bool {
        let wait = |has_waited, user| Some(has_waited && self.wait_for(call, &user)?);
        loop {
            if let Some(has_waited) = self.users_of(address).into_iter().try_fold(true, wait) {
                return has_waited;
            }
        }
    }

    /// Whether the buffer at `address` was given to work that nobody has seen finish.
    pub fn has_pending_users(&self, address: u64) -> bool {
        !self.users_of(address).is_empty()
    }

    fn users_of(&self, address: u64) -> Vec<User> {
        let shadow = &mut self.state().shadow;
        let buffer = shadow
            .block_at(address)
            .filter(|&buffer| shadow[buffer].phase().is_live());
        buffer.map_or_else(Vec::new, |buffer| shadow.users(buffer))
    }

    /// Whether it could wait, or `None` if another thread has put the markers out of date.
    fn wait_for(&self, call: &Call, User { device, markers }: &User) -> Option<bool> {
        let mut backoff = Backoff::default();
        loop {
            let mut is_worth_it = false;
            for &(marker, is_exact) in markers {
                match self.progress(*device, marker)? {
                    Progress::Reached => {
                        self.waited(call, marker);
                        return Some(true);
                    }
                    Progress::Unknown => {}
                    Progress::Ahead | Progress::Delayed => {
                        is_worth_it |= is_exact || backoff.elapsed() < WORK_TIMEOUT
                    }
                }
            }
            if !is_worth_it {
                return Some(false);
            }
            call.caller.wait(&mut || backoff.pause());
        }
    }

    /// `marker` is being reset, reused or destroyed, so it says nothing more of earlier work. Its
    /// loans are [recalled](Self::recall) first.
    pub fn forget(&self, marker: Marker) {
        if self.stands_in_for_pools && matches!(marker, Marker::Idle(_)) {
            self.poison_freed_arrays();
        }
        let mut state = self.recall(&[marker]);
        state.shadow.forget_marker(marker);
        if let Marker::Idle(lane) = marker {
            state.timelines.end_stream(lane);
            state.dropped_arrays.remove(&lane);
            state.array_fills.forget_lane(lane);
            state.orphan_launches(lane);
        }
        self.publish_time(&state);
    }

    /// A context may be about to end, and its events with it. Those that no pending work records could be
    /// its own, although another context's stream has been told to wait for them.
    pub fn forget_unrecorded_events(&self, runtime: RuntimeId) {
        let events = self.state().shadow.unrecorded_events(runtime);
        events.into_iter().for_each(|event| self.forget(event));
    }

    /// The host will learn of `marker` where no hook sees it, as in a callback.
    pub fn lose_sight_of(&self, marker: Marker) {
        self.state().shadow.lose_sight_of(marker);
    }

    /// The program may submit work to this runtime, or wait for it, where no hook sees it. So a busy
    /// lane proves nothing any more, and a kernel may start at any time.
    pub fn distrust(&self, runtime: RuntimeId) {
        self.distrusted.fetch_or(1 << runtime.0, Relaxed);
    }

    pub(in crate::checker) fn is_trusted(&self, place: Place) -> bool {
        self.distrusted.load(Relaxed) & 1 << place.gpu.0.0 == 0
    }

    /// Drops finished work, and verifies what that makes due.
    fn retire(&self, call: &Call, finish: impl FnOnce(&mut Shadow, &mut Retired)) {
        // In a destructor, no later call may be able to read what these kernels wrote.
        let late_work = self.driver_still_works();
        let kernels = (self.check_at != CheckAt::Free || late_work.is_some()).then(Vec::new);
        let mut retired = Retired {
            kernels,
            ..Retired::default()
        };
        let mut state = self.state();
        finish(&mut state.shadow, &mut retired);
        let Retired {
            kernels,
            incomplete,
            frees,
            downloads,
            lanes,
        } = retired;
        let (actions, streams) = (
            state.shadow.work_finished(frees),
            state.timelines.due_after_wait(&lanes),
        );
        let kernels: Option<Arc<[Work]>> = kernels
            .filter(|kernels| incomplete || !kernels.is_empty())
            .map(Arc::from);
        state.retired_kernels.extend(kernels.clone());
        let evidence = self.finish_launches(&mut state, &lanes);
        drop(state);
        self.judge_launches(evidence);
        self.judge_scans();
        if !downloads.is_empty() {
            self.examine_downloads(&downloads);
        }

        streams
            .into_iter()
            .for_each(|stream| _ = self.poll_stream(stream));
        if let Some(kernels) = kernels {
            self.verify_after(call, &kernels, incomplete);
            self.state()
                .retired_kernels
                .retain(|other| !Arc::ptr_eq(other, &kernels));
        }
        self.reclaim(actions, Leeway::NONE);
        self.verify_finished_frees();
    }

    /// Verifies what kernels could have changed. If their list is `incomplete`, that is anything.
    fn verify_after(&self, call: &Call, kernels: &[Work], incomplete: bool) {
        let anywhere = incomplete
            || kernels
                .iter()
                .any(|work| work.kernel.is_some_and(|kernel| kernel.anywhere));
        let mut buffers: Vec<_> = if anywhere {
            let shadow = &self.state().shadow;
            shadow
                .own(None)
                .into_iter()
                .filter(|&buffer| shadow[buffer].phase().is_live())
                .collect()
        } else {
            kernels
                .iter()
                .flat_map(|work| &work.uses)
                .map(|used| used.buffer)
                .collect()
        };
        buffers.sort_unstable();
        buffers.dedup();
        self.poll_blocks(&buffers, None);
        self.verify(
            &buffers,
            Reason {
                has_suspects: !incomplete,
                ..Reason::asked_by(call)
            },
        );
    }
}
