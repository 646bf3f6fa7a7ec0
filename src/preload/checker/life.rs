//! The ends of a context, a device and the process.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use devsan_shadow::{DeviceId, Finding, Problem};

use super::backlog::Backlog;
use super::device::attached;
use super::free::{drain_device, relinquish};
use super::verify::{Occasion, verify};
use super::{has_started, ipc, report, report_leaks, scope, state};
use crate::process::Call;
use crate::report::sink;

/// How much pending work the report of a fault lists.
const PENDING_SHOWN: usize = 8;

static EXITING: AtomicBool = AtomicBool::new(false);
static FAULTED: AtomicBool = AtomicBool::new(false);

/// Ends a context, or a runtime that has just one, before the real call. What is live in it has
/// leaked. From here on its devices are not called, and [`attach`](super::attach) makes new ones.
pub fn shut_down(call: &Call, context: u64) {
    sink::count_call();
    let mut devices = state().devices.clone();
    devices.retain(|attached| attached.context == context);
    if devices.is_empty() {
        return;
    }
    let site = call.site();
    for attached in &devices {
        verify_and_drain(
            Some(attached.id),
            Occasion {
                seen_at: Some(site),
                ..Occasion::default()
            },
        );
    }
    devices.retain(|attached| attached.gate.close());
    for attached in &devices {
        // Other threads may have freed more before the gate closed.
        let late = state().shadow.drain(Some(attached.id));
        late.into_iter()
            .filter_map(relinquish)
            .for_each(|block| attached.device.release(block));
    }
    let ids: Vec<_> = devices.iter().map(|attached| attached.id).collect();
    let leaks = {
        let mut state = state();
        state.devices.retain(|attached| !ids.contains(&attached.id));
        state.shadow.end_devices(&ids, site)
    };
    report_leaks(leaks, Some(site), scope::current());
}

fn verify_and_drain(device: Option<DeviceId>, occasion: Occasion) {
    drain_device(device);
    let rest = state().shadow.guarded(device);
    verify(&rest, occasion);
}

/// The last moment at which every driver works. After it, devsan does no device work of its own.
pub fn exiting() {
    if !is_exiting() {
        verify_and_drain(None, Occasion::default());
        EXITING.store(true, Relaxed);
    }
}

pub fn is_exiting() -> bool {
    EXITING.load(Relaxed)
}

/// The last moment of all.
pub fn finish() {
    if has_started() {
        EXITING.store(true, Relaxed);
        ipc::withdraw_all();
        let leaks = state().shadow.leaks();
        report_leaks(leaks, None, scope::current());
    }
}

pub fn forked() {
    scope::forked();
    if has_started() {
        ipc::forked();
        let state = &mut *state();
        state.shadow.forked();
        state.backlog = Backlog::default();
        for attached in &mut state.devices {
            // Never dropped: a device's destructor would call the parent's driver.
            std::mem::forget(std::mem::replace(attached, Arc::new(attached.for_child())));
        }
    }
}

/// The GPU faulted or was lost. Only the first call for a device reports; after it, devsan leaves
/// that device alone. `call` is the one that brought the news, if any did.
pub fn device_fault(call: Option<&Call>, device: DeviceId, address: Option<u64>, reason: &str) {
    if attached(device).is_some_and(|attached| attached.lost.swap(true, Relaxed)) {
        return;
    }
    FAULTED.store(true, Relaxed);
    let (buffer, pending) = {
        let shadow = &state().shadow;
        (
            address.and_then(|at| shadow.nearest(at)),
            shadow.pending(device, PENDING_SHOWN),
        )
    };
    let problem = Problem::DeviceFault {
        reason: reason.into(),
        located: address.is_some(),
        pending,
    };
    report(Finding {
        problem,
        address: address.unwrap_or(0),
        site: call.map(Call::site),
        buffer,
    });
}

pub(super) fn has_faulted() -> bool {
    FAULTED.load(Relaxed)
}
