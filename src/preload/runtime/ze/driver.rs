//! The drivers beneath the loader, and the questions that only they can answer.

use std::ffi::c_void;
use std::path::PathBuf;

use super::LOADER;
use super::abi::{self, Handle, KernelProperties, Status, Tagged};
use super::context::zeDeviceGet;
use super::extensions::zeDriverGetExtensionFunctionAddress;
use super::launch::zeKernelGetProperties;
use crate::checker::{Code, output};
use crate::sys::library::{Address, Cached, imports};
use crate::sys::{Lock, Out, Text};

imports! { in LOADER;
    fn zeDriverGet(count: &mut u32, drivers: Out<Handle>) -> Status;
    fn zelLoaderTranslateHandle(kind: u32, handle: Handle, out: Out<Handle>) -> Status;
}

/// Those that the program has used. A handle is good until the process ends.
static DRIVERS: Lock<Vec<Handle>> = Lock::new(Vec::new());

pub fn note(driver: Handle) {
    let mut drivers = DRIVERS.lock();
    if driver != 0 && !drivers.contains(&driver) {
        drivers.push(driver);
    }
}

/// The one that calls with no driver mean.
pub fn note_first() {
    // SAFETY: there is room for one.
    note(output(|out| unsafe { zeDriverGet(&mut 1, out) }).unwrap_or(0));
}

/// All the GPUs of the driver that has this one.
pub fn siblings(gpu: Handle) -> Vec<Handle> {
    let gpus_of = |driver| {
        let (mut gpus, mut count) = ([0; 64], 64u32);
        // SAFETY: the handle is a driver's, and there is room for so many.
        unsafe { zeDeviceGet(driver, &raw mut count as _, gpus.as_mut_ptr() as _) };
        gpus.into_iter()
            .take_while(|&gpu| gpu != 0)
            .collect::<Vec<_>>()
    };
    let drivers = DRIVERS.lock().clone();
    drivers
        .into_iter()
        .map(gpus_of)
        .find(|gpus| gpus.contains(&gpu))
        .unwrap_or_default()
}

/// The libraries that the loader opens for GPUs.
pub fn files() -> Vec<PathBuf> {
    let chosen = std::env::var("ZE_ENABLE_ALT_DRIVERS");
    chosen
        .as_deref()
        .unwrap_or("libze_intel_gpu.so.1")
        .split(',')
        .map(PathBuf::from)
        .collect()
}

/// With several drivers, older loaders wrap handles. A function from the driver takes the one inside.
pub fn inner_handle(kind: u32, handle: Handle) -> Option<Handle> {
    // SAFETY: callers give the kind of the handle.
    output(|out| unsafe { zelLoaderTranslateHandle(kind, handle, out) }).ok()
}

pub fn properties_of(kernel: Handle) -> Option<KernelProperties> {
    let mut properties = Tagged::new(abi::KERNEL_PROPERTIES, KernelProperties::default());
    // SAFETY: callers name a kernel that is being launched.
    let status = unsafe { zeKernelGetProperties(kernel, Out::to(&mut properties)) };
    status.is_ok().then_some(properties.fields)
}

/// The size of each parameter of a kernel, if a driver has Intel's extension for that.
pub fn argument_sizes(kernel: Handle) -> Option<Vec<u32>> {
    type SizeOf = unsafe extern "C" fn(Handle, u32, Out<u32>) -> Status;
    static SIZE_OF: Cached = Cached::new();
    let offered_by = |driver| {
        let name = Text::of(c"zexKernelGetArgumentSize");
        // SAFETY: the handle is a driver's.
        let address = output::<*mut c_void, _>(|out| unsafe {
            zeDriverGetExtensionFunctionAddress(driver, name, out)
        });
        Address::new(address.ok()?)
    };
    let address = SIZE_OF.get(|| {
        let drivers = DRIVERS.lock().clone();
        drivers.into_iter().find_map(offered_by)
    })?;
    let inner = inner_handle(abi::KERNEL_HANDLE, kernel)?;
    // SAFETY: the kernel is a launch's, and the extension has this type in Intel's header.
    unsafe {
        let size_of = std::mem::transmute::<Address, SizeOf>(address);
        let sizes = (0..properties_of(kernel)?.arguments)
            .map(|index| output(|out| size_of(inner, index, out)).ok());
        sizes.collect()
    }
}
