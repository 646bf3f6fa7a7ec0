//! Faults of a GPU, whether a call tells of them or none does.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use devsan_shadow::{DeviceId, Finding, Heap, Problem, RuntimeId};

use super::device::Attached;
use super::{Call, Checker};

/// How much pending work the report of a fault lists.
const PENDING_SHOWN: usize = 8;

/// An index of 32 bits leads no farther from its buffer. One beyond that has nothing to do with the fault.
const FARTHEST_STRAY: u64 = 16 << 32;

impl Checker {
    /// Asks one device, or all, for a fault that no call has told of. `call` is the one that asks.
    pub(super) fn look_for_faults(&self, call: Option<&Call>, only: Option<DeviceId>) {
        let state = self.state();
        let devices: Vec<_> = match only {
            Some(device) => state.devices.get(&device).cloned().into_iter().collect(),
            None => state.devices.values().cloned().collect(),
        };
        drop(state);
        for attached in devices {
            let is_news = !self.state().lost_gpus.contains(&attached.place.gpu);
            if is_news
                && self.is_usable(&attached)
                && let Some(Some(reason)) = attached.enter(|| attached.device.fault())
            {
                self.device_fault(call, attached.id, None, reason);
            }
        }
    }

    /// A call says that a GPU of `runtime` is lost, and not which.
    pub fn some_device_lost(&self, call: &Call, runtime: RuntimeId, reason: &str) {
        self.look_for_faults(Some(call), None);
        let state = self.state();
        let is_reported = state.lost_gpus.iter().any(|gpu| gpu.0 == runtime);
        let mut places = state.places.iter().rev();
        let last = places
            .find(|(place, _)| place.gpu.0 == runtime)
            .map(|(_, &device)| device);
        drop(state);
        // Some drivers tell of a hang only in the call that meets it.
        if let Some(device) = last.filter(|_| !is_reported) {
            self.device_fault(Some(call), device, None, reason);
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
        let gpu = attached.as_ref().map(|attached| attached.place.gpu);
        let mut state = self.state();
        let has_lost_before = state
            .lost_gpus
            .iter()
            .any(|lost| gpu.is_some_and(|gpu| gpu.0 == lost.0));
        state.lost_gpus.extend(gpu);
        drop(state);
        let details = attached
            .as_ref()
            .and_then(|attached| attached.device.details_of_fault());
        if details.is_some() && has_lost_before {
            return;
        }
        let (reason, address) = details
            .as_ref()
            .map_or((reason, address), |(reason, address)| (reason, *address));
        let culprit = attached.and_then(|attached| attached.device.culprit());
        // After a fault, runtimes refuse the frees that would have come.
        self.give_up_on_leaks();
        let (buffer, pending, scope) = {
            let shadow = &self.state().shadow;
            (
                address.and_then(|at| {
                    shadow
                        .nearest(at)
                        .filter(|buffer| buffer.span.distance(at) < FARTHEST_STRAY)
                }),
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
        self.report_fault(finding, reason, call.map_or(scope, Call::scope));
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
        self.judge_all_launches();
        self.give_up_on_leaks();
    }
}
