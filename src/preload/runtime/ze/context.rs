//! The start of the runtime, and contexts: their end, and the loss of their devices.

use super::abi::{self, Handle, Opaque, Status};
use super::calls::calls;
use super::objects::{self, List};
use super::status::LOST;
use super::{API, LOADER, checked, device, driver, residency, tracer, unchecked};
use crate::checker::{Call, Code};
use crate::process::hook::hooks;
use crate::process::{self, checker};
use crate::stack::Module;
use crate::sys::Out;

calls! { pub static CALLS, exported = true;
    Before fn zeInit(flags: u32) = |_, pass, _| start(pass);
    Before fn zeInitDrivers(count: Opaque, drivers: Opaque, desc: Opaque) =
        |_, pass, _| start(pass);

    After fn zeDeviceGet(driver: Handle, count: Opaque, gpus: Opaque) = |_, pass, _| pass().on_success(|| driver::note(driver));
    After fn zeContextCreate(driver: Handle, desc: Opaque, out: Out<Handle>) =
        |_, pass, _| pass().on_success(|| driver::note(driver));
    After fn zeContextCreateEx(driver: Handle, desc: Opaque, count: u32, gpus: Opaque, out: Out<Handle>) =
        |_, pass, _| pass().on_success(|| driver::note(driver));

    Before fn zeContextDestroy(context: Handle) = |call, pass, _| {
        residency::with_migration(|| checker().shut_down(call, API.id(context)));
        checked::close(context);
        device::close_all(context);
        objects::remove_context(context);
        pass()
    };

    After fn zeContextGetStatus(context: Handle) =
        |call, pass, _| watch(call, pass(), |list| list.context == context);

    After fn zeDeviceGetStatus(gpu: Handle) = |call, pass, _| watch(call, pass(), |list| list.gpu == gpu);

    Wait fn zeDeviceSynchronize(gpu: Handle) = |call, pass, _| watch(call, pass(), |list| list.gpu == gpu).on_success(|| {
        let mut devices: Vec<_> = objects::lists_where(|list| list.gpu == gpu).iter().map(|entry| entry.1.device).collect();
        devices.sort_unstable();
        devices.dedup();
        devices.into_iter().for_each(|device| checker().waited_for_device(call, device));
    });
}

// A program that takes a default context makes none, and may get its devices by number.
hooks! { pub static DEFAULTS in LOADER, exported = true;
    fn zeDriverGetDefaultContext(driver: Handle) -> Handle = |_, pass, _| {
        driver::note(driver);
        pass()
    };
    fn zerGetDefaultContext() -> Handle = |_, pass, _| {
        driver::note_first();
        pass()
    };
}

/// A library's constructor may get here before devsan's own has run.
fn start(real: impl FnOnce() -> Status) -> Status {
    tracer::start();
    unchecked::note_call();
    real()
}

/// Reports a lost device, if that is what `status` says. It is that of one of the `suspect` lists.
#[inline]
pub fn watch(call: &Call, status: Status, suspect: impl Fn(&List) -> bool) -> Status {
    if status.0 == abi::DEVICE_LOST {
        report_loss(call, objects::lists_where(suspect));
    }
    status
}

/// `module` is calling `abort` beneath a wait. Where the kernel tells Intel's driver the address of a
/// fault, the driver prints that and aborts, and so the wait never returns its error.
pub fn driver_aborts(module: &Module) {
    let is_driver = driver::files()
        .iter()
        .any(|file| file.file_name() == module.path.file_name());
    if let Some((_, list)) = objects::lists_where(|_| is_driver).first() {
        let reason = "its driver aborted the process during a wait";
        checker().device_fault(Some(&process::call(&"abort")), list.device, None, reason);
    }
}

#[cold]
fn report_loss(call: &Call, mut suspects: Vec<(Handle, List)>) {
    // SAFETY: the handle of a device is good for as long as its driver.
    let is_lost = |(_, list): &(Handle, List)| !unsafe { zeDeviceGetStatus(list.gpu) }.is_ok();
    // Some drivers only tell of a hang in the wait that meets it.
    if suspects.iter().any(is_lost) {
        suspects.retain(is_lost);
    }
    for (_, list) in suspects {
        checker().device_fault(Some(call), list.device, None, LOST);
    }
}
