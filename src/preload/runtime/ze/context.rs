//! The start of the runtime, and contexts: their end, and the loss of their devices.

use super::abi::{self, Handle, Opaque, Ptr, Status};
use super::calls::calls;
use super::objects::{self, Lane};
use super::{device, kernels, unchecked};
use crate::checker;
use crate::process::Call;

calls! { pub static CALLS, exported = true;
    Before fn zeInit(flags: u32) = |_, pass, _| unchecked::attached(pass());
    Before fn zeInitDrivers(count: Opaque, drivers: Opaque, desc: Opaque) =
        |_, pass, _| unchecked::attached(pass());

    After fn zeContextCreate(driver: Handle, desc: Opaque, out: Ptr<Handle>) =
        |_, pass, _| pass().on_success(|| kernels::note_driver(driver));
    After fn zeContextCreateEx(driver: Handle, desc: Opaque, count: u32, gpus: Opaque, out: Ptr<Handle>) =
        |_, pass, _| pass().on_success(|| kernels::note_driver(driver));

    Before fn zeContextDestroy(context: Handle) = |call, pass, _| {
        checker::shut_down(call, context);
        device::close_all(context);
        objects::remove_context(context);
        pass()
    };

    After fn zeContextGetStatus(context: Handle) =
        |call, pass, _| watch(call, pass(), |lane| lane.context == context);

    After fn zeDeviceGetStatus(gpu: Handle) = |call, pass, _| watch(call, pass(), |lane| lane.gpu == gpu);

    After fn zeDeviceSynchronize(gpu: Handle) = |call, pass, _| {
        watch(call, pass(), |lane| lane.gpu == gpu).on_success(|| {
            for (handle, _) in objects::lanes_where(|lane| lane.gpu == gpu) {
                checker::waited(call, objects::idle(handle));
            }
        })
    };
}

/// Reports a lost device, if that is what `status` says. It is that of one of the `suspect` lanes.
#[inline]
pub fn watch(call: &Call, status: Status, suspect: impl Fn(&Lane) -> bool) -> Status {
    if status.0 == abi::DEVICE_LOST {
        report_loss(call, objects::lanes_where(suspect));
    }
    status
}

#[cold]
fn report_loss(call: &Call, mut suspects: Vec<(Handle, Lane)>) {
    // SAFETY: the handle of a device is good for as long as its driver.
    let is_lost = |(_, lane): &(Handle, Lane)| !unsafe { zeDeviceGetStatus(lane.gpu) }.is_ok();
    // Some drivers only tell of a hang in the wait that meets it.
    if suspects.iter().any(is_lost) {
        suspects.retain(is_lost);
    }
    for (_, lane) in suspects {
        device::lost(Some(call), lane.device);
    }
}
