//! The ends of a context, a device and the process.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use devsan_shadow::{DeviceId, Finding, Heap, Id, Leak, Place, Problem, RuntimeId, ScopeId, Site};

use super::canaries::Reason;
use super::device::Attached;
use super::{Call, Checker, Counter, guard};

/// How much pending work the report of a fault lists.
const PENDING_SHOWN: usize = 8;

#[derive(Default)]
pub(super) struct Life {
    /// The process has begun to exit.
    ending: AtomicBool,
    /// Its last device work is done.
    exiting: AtomicBool,
    faulted: AtomicBool,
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
            self.verify_and_drain(Some(attached.id), Reason::asked_by(call));
        }
        devices.retain(|attached| attached.gate.close());
        for attached in &devices {
            // Other threads may have freed more before the gate closed.
            let late = self.state().shadow.drain(Some(attached.id));
            let blocks = late
                .into_iter()
                .filter_map(|buffer| self.relinquish(buffer));
            blocks
                .filter(|block| !self.recycle(attached, block.span, &None))
                .for_each(|block| attached.device.release(block));
        }

        let (site, ids): (_, Vec<_>) = (call.site(), devices.iter().map(|it| it.id).collect());
        let mut state = self.state();
        let (mut frees, mut fences) = (Vec::new(), Vec::new());
        for attached in &devices {
            state.devices.remove(&attached.id);
            state.places.remove(&attached.place);
            state.ordered.end(attached.id);
            frees.extend(state.deferred.take_all(Some(attached.id)));
            for buffer in state.shadow.own(Some(attached.id)) {
                fences.extend(state.ordered.fences.remove(buffer));
                state.pools.released(buffer);
            }
        }
        let leaks = state.shadow.end_devices(&ids, site);
        drop(state);
        drop((frees, fences));
        for attached in &devices {
            let (slots, _fences) = self.state().slots.end(attached.id);
            guard::unmap(attached, slots);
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
            .take_while(|it| it.0.context == first.context);
        places.map(|(_, id)| state.devices[id].clone()).collect()
    }

    /// Reads the canaries of a device that may be about to end.
    pub fn verify_device(&self, call: &Call, device: DeviceId) {
        self.settle_all(Some(device));
        let buffers = self.state().shadow.own(Some(device));
        self.verify(&buffers, Reason::asked_by(call));
    }

    fn verify_and_drain(&self, device: Option<DeviceId>, reason: Reason) {
        self.drain(device);
        let rest = self.state().shadow.own(device);
        self.verify(
            &rest,
            Reason {
                is_last: true,
                ..reason
            },
        );
    }

    /// The last moment at which every driver works, unless the caller has interrupted one and so
    /// cannot call it. After this, devsan does no device work of its own.
    pub fn exiting(&self, can_call_drivers: bool) {
        if !self.life.ending.swap(true, Relaxed) && can_call_drivers {
            self.verify_and_drain(None, Reason::default());
        }
        self.life.exiting.store(true, Relaxed);
    }

    pub fn is_ending(&self) -> bool {
        self.life.ending.load(Relaxed)
    }

    pub fn is_exiting(&self) -> bool {
        self.life.exiting.load(Relaxed)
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
        state.traffic = Default::default();
        state.retired_kernels.clear();
        state.usage.has_run_short = false;
        // None of these is dropped: that would remove the parent's files, or call its driver.
        forget((
            take(&mut state.exports),
            take(&mut state.deferred),
            take(&mut state.ordered.fences),
        ));
        for attached in state.devices.values_mut() {
            // With a new gate: threads that were inside the old one do not exist here.
            let copy = Attached::new(attached.id, attached.place, attached.device.clone(), true);
            forget(replace(attached, Arc::new(copy)));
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
            .is_some_and(|it| it.lost.swap(true, Relaxed))
        {
            return;
        }
        let culprit = attached.and_then(|it| it.device.culprit());
        self.life.faulted.store(true, Relaxed);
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
            .filter(|it| it.place.heap == Heap::Ordered);
        let is_beside = |it: &&Arc<Attached>| {
            ordered.is_some_and(|own| (it.place.gpu, it.place.heap) == (own.place.gpu, Heap::Main))
        };
        let context = devices
            .values()
            .filter(is_beside)
            .max_by_key(|it| it.lost.load(Relaxed));
        context.map_or(device, |it| it.id)
    }

    /// A kernel has given up on purpose. That is no finding, but its runtime refuses every free from now on.
    pub fn device_stopped(&self) {
        self.life.faulted.store(true, Relaxed);
    }

    pub(super) fn report_leaks(
        &self,
        mut leaks: Vec<Leak>,
        ended_by: Option<Site>,
        scope: Option<ScopeId>,
    ) {
        // After a fault, runtimes refuse the frees that would have come.
        if leaks.is_empty() || self.life.faulted.load(Relaxed) {
            return;
        }
        self.sort_out(&mut leaks, scope);
        if !leaks.is_empty() {
            self.sink.leaks(leaks, ended_by, scope);
        }
    }
}
