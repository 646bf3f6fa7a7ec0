//! Work that runs after its call has returned: submitted to a lane, or recorded in a list.

pub(super) mod access;
pub(super) mod graph;
pub(super) mod in_flight;
pub(super) mod launch;
pub(super) mod null;
mod wait;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use devsan_shadow::{
    Arrays, DeviceId, Finding, Id, Lane, Marker, Problem, Role, RuntimeId, ScopeId, Step, Time,
    Uses,
};
use smallvec::SmallVec;

use super::kernels::Logged;
use super::{Call, CheckedLaunch, Checker, Code, Counter, Progress, Refused, State};
use crate::options::CheckAt;
use crate::sys::Backoff;

/// How long devsan waits for work that the program would not have: it may be waiting for the host.
pub const WORK_TIMEOUT: Duration = Duration::from_secs(2);

pub type Steps = SmallVec<[Step; 3]>;

/// Steps that the runtime may be given now.
pub struct Submission<'a> {
    checker: &'a Checker,
    steps: Steps,
    /// The map counts them as a launch that is under way.
    is_under_way: bool,
    /// The checked kernels among them.
    checked: Option<Logged>,
}

impl Drop for Submission<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.is_under_way {
            self.checker.state().shadow.end_launch();
        }
    }
}

impl Submission<'_> {
    /// The steps have these launches of checked kernels among them.
    #[inline]
    pub fn with_checked(mut self, call: &Call, launches: Option<Arc<[CheckedLaunch]>>) -> Self {
        self.checked = launches.map(|launches| self.checker.announce(call, launches));
        self
    }

    /// The runtime has accepted them for `lane`.
    #[inline]
    pub fn accepted(self, call: &Call, lane: Lane) {
        let checker = self.checker;
        if self.note(call, lane.device, Some(lane)) {
            checker.await_launch(call, lane);
        }
    }

    /// Returns whether there is a launch among them to wait for.
    #[inline]
    fn note(mut self, call: &Call, device: DeviceId, lane: Option<Lane>) -> bool {
        let (checker, scope) = (self.checker, call.scope());
        let awaits = checker.check_at == CheckAt::Launch && self.steps.iter().any(Step::is_launch);
        // An event that follows the last launch covers them all, although a fence may still follow that.
        let after = self
            .steps
            .iter()
            .rev()
            .position(Step::is_launch)
            .unwrap_or(0);
        let mut state = checker.state();
        checker.note_steps(&mut state, device, lane, self.steps.drain(..), scope);
        if std::mem::take(&mut self.is_under_way) {
            state.shadow.end_launch();
        }
        let evidence = lane
            .zip(self.checked.take())
            .map(|(lane, entry)| checker.log_launches(&mut state, lane, (entry, after)));
        let overflowed = state.shadow.take_overflow();
        drop(state);
        if let Some(evidence) = evidence {
            checker.judge_launches(evidence);
        }
        if overflowed {
            checker.warn(
                "too many queues and copies are pending at once; a free under the oldest of them is \
                 not reported",
            );
        }
        awaits
    }
}

impl Checker {
    /// The time of the last step that was submitted.
    #[inline]
    pub fn now(&self) -> Time {
        self.now.load(Relaxed)
    }

    /// Must come before a runtime is given these steps. It returns once every canary that they
    /// could reach is in place.
    #[inline]
    pub fn prepare(&self, steps: Steps) -> Submission<'_> {
        self.prepare_for(None, steps)
    }

    #[inline]
    fn prepare_for(&self, lane: Option<Lane>, steps: Steps) -> Submission<'_> {
        if let Some(lane) = lane.filter(|_| self.detect_uninitialized) {
            self.await_array_fills(lane, &steps);
        }
        let is_under_way = steps.iter().any(Step::needs_canaries);
        let submission = Submission {
            checker: self,
            steps,
            is_under_way,
            checked: None,
        };
        if is_under_way {
            let _proof = self.driver_still_works();
            let mut state = self.state();
            state.shadow.begin_launch();
            let barrier = state.shadow.launch_barrier();
            let needs_poison = state.unpoisoned.is_due_before(lane, &submission.steps);
            drop(state);
            self.pass_barrier(barrier);
            if needs_poison {
                self.poison_freed_arrays();
            }
        }
        submission
    }

    /// Makes a call that adds steps to a lane. With no lane, they are not known to run.
    #[inline]
    pub fn submit<E: Code>(
        &self,
        call: &Call,
        lane: Option<Lane>,
        steps: Steps,
        real: impl FnOnce() -> E,
    ) -> E {
        self.submit_checked(call, lane, steps, None, real)
    }

    /// [Submits](Self::submit) steps that have these `launches` of checked kernels among them.
    #[inline]
    pub fn submit_checked<E: Code>(
        &self,
        call: &Call,
        lane: Option<Lane>,
        steps: Steps,
        launches: Option<Arc<[CheckedLaunch]>>,
        real: impl FnOnce() -> E,
    ) -> E {
        let submission = self.prepare_for(lane, steps).with_checked(call, launches);
        let status = real();
        if let Some(lane) = lane.filter(|_| status.is_ok()) {
            submission.accepted(call, lane);
        }
        status
    }

    /// Adds a step to every lane of a runtime that has pending work.
    pub fn interject(&self, call: &Call, runtime: RuntimeId, step: Step) {
        let (scope, state) = (call.scope(), &mut *self.state());
        let mut lanes = state.shadow.lanes();
        lanes.retain(|lane| {
            state
                .devices
                .get(&lane.device)
                .is_some_and(|attached| attached.place.gpu.0 == runtime)
        });
        for lane in lanes {
            self.note_step(state, lane, step.clone(), scope);
        }
    }

    /// [Submits](Self::submit) steps that another thread, or a fault, may tell of before `real` returns.
    /// So they are noted first. With no lane, nothing but their markers orders them.
    pub fn submit_early<T>(
        &self,
        call: &Call,
        device: DeviceId,
        lane: Option<Lane>,
        steps: Steps,
        real: impl FnOnce() -> T,
    ) -> T {
        let awaits = self.prepare(steps).note(call, device, lane);
        let result = real();
        if let Some(lane) = lane.filter(|_| awaits) {
            self.await_launch(call, lane);
        }
        result
    }

    #[inline]
    pub(super) fn note_step(
        &self,
        state: &mut State,
        lane: Lane,
        step: Step,
        scope: Option<ScopeId>,
    ) {
        self.note_steps(state, lane.device, Some(lane), [step], scope);
    }

    #[inline]
    fn note_steps(
        &self,
        state: &mut State,
        device: DeviceId,
        lane: Option<Lane>,
        steps: impl IntoIterator<Item = Step>,
        scope: Option<ScopeId>,
    ) {
        state.shadow.submit(device, lane, steps, scope);
        self.publish_time(state);
    }

    #[inline]
    pub(super) fn publish_time(&self, state: &State) {
        self.now.store(state.shadow.now(), Relaxed);
    }

    #[cold]
    fn await_launch(&self, call: &Call, lane: Lane) {
        let (began, awaited) = (self.now(), self.state().shadow.awaited_markers(lane));
        let is_ahead = |marker| self.progress(lane.device, marker) == Some(Progress::Ahead);
        let is_held = awaited.is_none_or(|awaited| awaited.into_iter().any(is_ahead));
        let wait = |progress: &dyn Fn() -> Progress| {
            let mut backoff = Backoff::default();
            loop {
                match progress() {
                    Progress::Ahead | Progress::Delayed
                        if !is_held && backoff.elapsed() < WORK_TIMEOUT =>
                    {
                        backoff.pause()
                    }
                    last => return last,
                }
            }
        };
        let progress = self.attached(lane.device).and_then(|attached| {
            attached.enter(
                || match wait(&|| attached.device.progress(Marker::Idle(lane))) {
                    Progress::Unknown if !is_held => {
                        attached.device.probe(lane).map(|probe| wait(&*probe))
                    }
                    progress => Some(progress),
                },
            )?
        });
        if progress == Some(Progress::Reached) {
            self.waited_since(call, Marker::Idle(lane), began);
        } else {
            self.sink
                .note("a launch could not be waited for; its buffers are read at the next wait");
        }
    }

    /// Adds steps to a list that runs later. They must be made already: this runs under the lock.
    #[inline]
    pub fn record(&self, list: Id, steps: impl IntoIterator<Item = Step>) {
        self.state().shadow.record(list, steps);
    }

    /// Adds one copy or fill to a recording.
    #[inline(never)]
    pub fn record_transfer(&self, call: &Call, list: Id, uses: Uses) {
        let step = call.work(uses);
        self.state().shadow.record_one(list, step);
    }

    /// The list is being reset, if `reused`, or else destroyed.
    pub fn discard_recording(&self, list: Id, reused: bool) {
        self.state().shadow.discard_recording(list, reused);
    }

    pub fn recording(&self, list: Id) -> Steps {
        self.state().shadow.recording(list).into()
    }

    /// Checks a list again before it runs; then submit its [`recording`](Self::recording). A stale
    /// copy or fill refuses the run. A stale kernel argument is only reported, as at a launch.
    pub fn check_replay(&self, call: &Call, list: Id) -> Result<(), Refused> {
        // SYCL batches a queue's work in lists, and runs them when its arrays may be gone.
        self.check_recording(call, list, Arrays::MayChange)
    }

    fn check_recording(&self, call: &Call, list: Id, arrays: Arrays) -> Result<(), Refused> {
        self.sink.count(Counter::OtherCalls);
        let site = call.site();
        let (findings, suspects) = {
            let shadow = &mut self.state().shadow;
            let findings = shadow.check_replay(list, site, arrays);
            findings
                .iter()
                .for_each(|finding| shadow.note_misuse(finding.address));
            (findings, shadow.suspects_in(list))
        };
        suspects
            .into_iter()
            .for_each(|buffer| self.poison_whole(buffer));
        self.reject_replay(call, findings)
    }

    /// Reports the stale commands of a list, and refuses its run if a copy or a fill is among them.
    pub(super) fn reject_replay(&self, call: &Call, findings: Vec<Finding>) -> Result<(), Refused> {
        let is_copy = |finding: &Finding| {
            matches!(
                finding.problem,
                Problem::StaleReplay {
                    role: Role::Source | Role::Destination,
                    ..
                }
            )
        };
        let refused = findings.iter().any(is_copy);
        findings.into_iter().for_each(|finding| match refused {
            true => _ = self.refuse(call, finding),
            false => _ = self.report(call, finding),
        });
        if refused { Err(Refused) } else { Ok(()) }
    }
}
