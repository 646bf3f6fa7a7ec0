//! The ends of a context, a device and the process.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use devsan_shadow::{
    Backing, Buffer, DeviceId, Heap, Id, Leak, Phase, Place, RuntimeId, ScopeId, Site,
};

use super::canaries::Reason;
use super::device::Attached;
use super::reclaim::Leeway;
use super::{Call, Checker, Counter, ReleaseWaits, ipc};
use crate::sys::thread_id;

#[derive(Default)]
pub(super) struct Shutdown {
    /// The process has begun to exit.
    ending: AtomicBool,
    /// Its last device work is done.
    exiting: AtomicBool,
    /// The thread that may do device work all the same, or 0.
    late_worker: AtomicU32,
    /// Frees have been refused or missed, so a live buffer is no leak.
    lost_frees: AtomicBool,
    panicked: AtomicBool,
}

/// While this lives, its thread may do device work although the process is exiting.
pub(super) struct LateWork<'a>(&'a Shutdown);

impl Drop for LateWork<'_> {
    fn drop(&mut self) {
        self.0.late_worker.store(0, Relaxed);
    }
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
            self.forget_launches_on(attached.id);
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
        self.look_for_faults(None, device);
        self.judge_all_launches();
        self.stop_awaiting_echoes(None);
    }

    /// Whether [`before_abrupt_end`](Self::before_abrupt_end) has anything to do.
    pub fn has_usable_device(&self) -> bool {
        self.state()
            .devices
            .values()
            .any(|attached| self.is_usable(attached))
    }

    /// The process is about to end, or to become another program, and will run no exit handler.
    /// It may go on if that fails.
    pub fn before_abrupt_end(&self) {
        self.verify_last(None, Reason::default());
    }

    /// Gives back the blocks that a driver takes with no wait and no further work, so that its own
    /// leak check does not list them. The others go with the process, as does one that work is still
    /// using, which would fault.
    fn release_at_exit(&self) {
        let own = self.state().shadow.own(None);
        self.catch_up(&own);
        let mut state = self.state();
        let is_easy = |record: &Buffer| {
            let attached = state.devices.get(&record.device);
            let never_waits = attached
                .is_some_and(|attached| attached.capabilities.release_waits == ReleaseWaits::Never);
            never_waits
                && record.backing == Backing::Driver
                && record.phase() != Phase::AwaitingWork
        };
        let blocks = state.shadow.withheld(is_easy);
        let actions = state.shadow.flush(&blocks);
        drop(state);
        self.reclaim(actions, Leeway::FLUSH);
    }

    /// The last moment at which every driver works, unless the caller has interrupted one and so
    /// cannot call it. After this, devsan does device work only where a [driver still works](Self::driver_still_works).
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
            && self.shutdown.late_worker.load(Relaxed) != thread_id()
    }

    /// For a call that counts on its driver, as a launch does, or that the driver has just served.
    /// A destructor that makes one gets the device work that its checks need.
    #[inline]
    pub(super) fn driver_still_works(&self) -> Option<LateWork<'_>> {
        let is_first = || {
            self.shutdown
                .late_worker
                .compare_exchange(0, thread_id(), Relaxed, Relaxed)
                .is_ok()
        };
        (self.is_exiting() && is_first()).then(|| LateWork(&self.shutdown))
    }

    /// The last moment of all.
    pub fn finish(&self, call: &Call) {
        self.exiting(false);
        self.judge_all_launches();
        self.stop_awaiting_echoes(None);
        let (exports, leaks) = {
            let state = &mut *self.state();
            (state.exports.withdraw_all(), state.shadow.leaks())
        };
        ipc::unpublish(&exports);
        self.report_leaks(leaks, None, call.scope());
    }

    /// In a new child, which has only the thread that forked.
    pub fn forked(&self) {
        use std::mem::{forget, replace};
        let state = &mut *self.state();
        state.shadow.forked();
        self.publish_time(state);
        state.loans = Default::default();
        state.timelines = Default::default();
        state.retired_kernels.clear();
        // The mailboxes are the parent's to read.
        forget(std::mem::take(&mut state.kernels));
        state.usage.has_run_short = false;
        // The notes are the parent's to remove.
        state.exports.withdraw_all();
        // Dropping a device would call the parent's driver.
        for attached in state.devices.values_mut() {
            forget(replace(attached, Arc::new(attached.for_child())));
        }
    }

    pub(super) fn give_up_on_leaks(&self) {
        self.shutdown.lost_frees.store(true, Relaxed);
    }

    /// devsan has panicked, and may have missed a free or a wait, or left a canary half written or a
    /// block claimed. From now on it checks only copies and frees, and leaves the devices alone.
    pub fn note_panic(&self) {
        self.shutdown.panicked.store(true, Relaxed);
        self.give_up_on_leaks();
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
