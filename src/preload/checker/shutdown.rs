//! The ends of a context, a device and the process.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use devsan_shadow::{
    Backing, Buffer, DeviceId, Finding, Heap, Id, Leak, Place, Problem, RuntimeId, ScopeId, Site,
};

use super::canaries::Reason;
use super::device::Attached;
use super::reclaim::Leeway;
use super::{Call, Checker, Counter, ReleaseWaits};

/// How much pending work the report of a fault lists.
const PENDING_SHOWN: usize = 8;

#[derive(Default)]
pub(super) struct Shutdown {
    /// The process has begun to exit.
    ending: AtomicBool,
    /// Its last device work is done.
    exiting: AtomicBool,
    /// Frees have been refused or missed, so a live buffer is no leak.
    lost_frees: AtomicBool,
    panicked: AtomicBool,
}

impl Checker {
    /// Ends a context, or a runtime that has just one, before the real call. What is live in it has
    /// leaked. From here on its devices are not called, and [`attach`](Self::attach) makes new ones.
    pub fn shut_down(&self, call: &Call, context: Id) {
        self.sink.count(Counter::OtherCalls);
        let mut devices = self.devices_of(context);
        if devices.is_empty() {
            return;
        }
        for attached in &devices {
            self.verify_last(Some(attached.id), Reason::asked_by(call));
        }
        devices.retain(|attached| attached.gate.close());

        let (site, ids): (_, Vec<_>) = (
            call.site(),
            devices.iter().map(|attached| attached.id).collect(),
        );
        let mut state = self.state();
        for attached in &devices {
            state.devices.remove(&attached.id);
            state.places.remove(&attached.place);
            state.result_buffers.end_device(attached.id);
            for stream in state.timelines.end_device(attached.id) {
                state.shadow.stream_lost(stream);
            }
        }
        let (leaks, blocks) = state.shadow.end_devices(&ids, site);
        drop(state);
        for attached in devices.iter().filter(|attached| !attached.inherited) {
            let own: Vec<_> = blocks
                .iter()
                .copied()
                .filter(|block| block.device == attached.id)
                .collect();
            self.give_back(attached, &own, true);
        }
        self.report_leaks(leaks, Some(site), call.scope());
    }

    fn devices_of(&self, context: Id) -> Vec<Arc<Attached>> {
        let first = Place {
            context: Some(context),
            gpu: Id(RuntimeId(0), 0),
            heap: Heap::Main,
        };
        let state = self.state();
        let places = state
            .places
            .range(first..)
            .take_while(|entry| entry.0.context == first.context);
        places.map(|(_, id)| state.devices[id].clone()).collect()
    }

    /// Reads the canaries of a device that may be about to end.
    pub fn verify_device(&self, call: &Call, device: DeviceId) {
        let buffers = self.state().shadow.own(Some(device));
        self.catch_up(&buffers);
        self.verify(&buffers, Reason::asked_by(call));
    }

    /// Reads the canaries of one device, or of all, for the last time.
    fn verify_last(&self, device: Option<DeviceId>, reason: Reason) {
        let buffers = self.state().shadow.own(device);
        self.catch_up(&buffers);
        let is_live = |shadow: &devsan_shadow::Shadow, buffer| {
            shadow.phase_of(buffer).is_some_and(|phase| phase.is_live())
        };
        let state = self.state();
        let (live, freed): (Vec<_>, Vec<_>) = buffers
            .into_iter()
            .partition(|&buffer| is_live(&state.shadow, buffer));
        drop(state);
        self.verify(&freed, Reason::default());
        self.verify(
            &live,
            Reason {
                is_last: true,
                ..reason
            },
        );
    }

    /// Gives back the blocks that a driver takes with no wait and no further work, so that its own
    /// leak check does not list them. The others go with the process.
    fn release_at_exit(&self) {
        let mut state = self.state();
        let is_easy = |record: &Buffer| {
            let attached = state.devices.get(&record.device);
            let never_waits = attached
                .is_some_and(|attached| attached.capabilities.release_waits == ReleaseWaits::Never);
            never_waits && record.backing == Backing::Driver
        };
        let blocks = state.shadow.withheld(is_easy);
        let actions = state.shadow.flush(&blocks);
        drop(state);
        self.reclaim(actions, Leeway::FLUSH);
    }

    /// The last moment at which every driver works, unless the caller has interrupted one and so
    /// cannot call it. After this, devsan does no device work of its own.
    pub fn exiting(&self, can_call_drivers: bool) {
        if !self.shutdown.ending.swap(true, Relaxed) && can_call_drivers {
            self.release_at_exit();
            self.verify_last(None, Reason::default());
        }
        self.shutdown.exiting.store(true, Relaxed);
    }

    pub fn is_ending(&self) -> bool {
        self.shutdown.ending.load(Relaxed)
    }

    pub fn is_exiting(&self) -> bool {
        self.shutdown.exiting.load(Relaxed)
    }

    /// The last moment of all.
    pub fn finish(&self, call: &Call) {
        self.exiting(false);
        let (exports, leaks) = {
            let state = &mut *self.state();
            (std::mem::take(&mut state.exports), state.shadow.leaks())
        };
        drop(exports);
        self.report_leaks(leaks, None, call.scope());
    }

    /// In a new child, which has only the thread that forked.
    pub fn forked(&self) {
        use std::mem::{forget, replace, take};
        let state = &mut *self.state();
        state.shadow.forked();
        self.publish_time(state);
        state.timelines = Default::default();
        state.retired_kernels.clear();
        state.usage.has_run_short = false;
        // Dropping these would remove the parent's files, or call its driver.
        forget(take(&mut state.exports));
        for attached in state.devices.values_mut() {
            forget(replace(attached, Arc::new(attached.for_child())));
        }
    }

    /// The GPU faulted or was lost. Only the first call for a device reports; after it, devsan leaves
    /// that device alone. `call` is the one that brought the news, if any did.
    pub fn device_fault(
        &self,
        call: Option<&Call>,
        device: DeviceId,
        address: Option<u64>,
        reason: &str,
    ) {
        let device = self.context_behind(device);
        let attached = self.attached(device);
        if attached
            .as_ref()
            .is_some_and(|attached| attached.lost.swap(true, Relaxed))
        {
            return;
        }
        let is_traceable = attached
            .as_ref()
            .is_some_and(|attached| attached.capabilities.traces_faults);
        let culprit = attached.and_then(|attached| attached.device.culprit());
        // After a fault, runtimes refuse the frees that would have come.
        self.shutdown.lost_frees.store(true, Relaxed);
        let (buffer, pending, scope) = {
            let shadow = &self.state().shadow;
            (
                address.and_then(|at| shadow.nearest(at)),
                shadow.suspects_of_fault(device, culprit.as_ref(), PENDING_SHOWN),
                shadow.last_scope(),
            )
        };
        let problem = Problem::DeviceFault {
            reason: reason.into(),
            located: address.is_some(),
            pending,
            culprit: culprit.map(Box::new),
            is_traceable,
        };
        let finding = Finding {
            problem,
            address: address.unwrap_or(0),
            site: call.map(Call::site),
            buffer,
        };
        self.sink.finding(finding, call.map_or(scope, Call::scope));
    }

    /// The device to blame for a fault. Stream-ordered memory runs nothing, and outlives the context
    /// through which the news came.
    fn context_behind(&self, device: DeviceId) -> DeviceId {
        let devices = &self.state().devices;
        let ordered = devices
            .get(&device)
            .filter(|attached| attached.place.heap == Heap::Ordered);
        let is_beside = |other: &&Arc<Attached>| {
            ordered.is_some_and(|own| {
                (other.place.gpu, other.place.heap) == (own.place.gpu, Heap::Main)
            })
        };
        let context = devices
            .values()
            .filter(is_beside)
            .max_by_key(|attached| attached.lost.load(Relaxed));
        context.map_or(device, |attached| attached.id)
    }

    /// A kernel has given up on purpose. That is no finding, but its runtime refuses every free from now on.
    pub fn device_stopped(&self) {
        self.shutdown.lost_frees.store(true, Relaxed);
    }

    /// devsan has panicked, and may have missed a free or a wait, or left a canary half written or a
    /// block claimed. From now on it checks only copies and frees, and leaves the devices alone.
    pub fn note_panic(&self) {
        self.shutdown.panicked.store(true, Relaxed);
        self.shutdown.lost_frees.store(true, Relaxed);
        self.distrusted.store(u32::MAX, Relaxed);
    }

    pub(super) fn has_panicked(&self) -> bool {
        self.shutdown.panicked.load(Relaxed)
    }

    pub(super) fn report_leaks(
        &self,
        mut leaks: Vec<Leak>,
        ended_by: Option<Site>,
        scope: Option<ScopeId>,
    ) {
        if leaks.is_empty() || self.shutdown.lost_frees.load(Relaxed) {
            return;
        }
        self.sort_out(&mut leaks, scope);
        if !leaks.is_empty() {
            self.sink.leaks(leaks, ended_by, scope);
        }
    }
}
