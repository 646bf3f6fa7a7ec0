//! Names for the runtimes' error codes.

use std::ffi::{CStr, c_char};
use std::ptr;

use libloading::Library;

use super::{Outcome, symbol};

/// Judges what `function` of `library` returned.
pub(super) fn check(library: &Library, function: &str, status: u32) -> Outcome {
    if status == 0 {
        return Ok(());
    }
    let name = match function {
        _ if function.starts_with("ze") => ze_name(status),
        _ if function.starts_with("hip") => hip_name(library, status),
        _ if function.starts_with("hsa") => ask(library, "hsa_status_string", status),
        _ => ask(library, "cuGetErrorName", status),
    };
    let name = name.as_deref().unwrap_or("an unknown error");
    Err(format!("{function} returned {name} ({status:#x})"))
}

fn hip_name(hip: &Library, status: u32) -> Option<String> {
    let get: extern "C" fn(u32) -> *const c_char = symbol(hip, "hipGetErrorName").ok()?;
    name_in(get(status))
}

/// HSA and CUDA hand the text back in the same way.
fn ask(library: &Library, function: &str, status: u32) -> Option<String> {
    let get: extern "C" fn(u32, &mut *const c_char) -> u32 = symbol(library, function).ok()?;
    let mut text = ptr::null();
    get(status, &mut text);
    name_in(text)
}

/// HSA puts a colon and a description after the name.
fn name_in(text: *const c_char) -> Option<String> {
    // SAFETY: a runtime's texts are static C strings.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })?;
    text.to_string_lossy().split(':').next().map(Into::into)
}

/// Level Zero has no call for this. These are the errors that the probe's calls can return.
fn ze_name(status: u32) -> Option<String> {
    let name = match status {
        0x7000_0001 => "DEVICE_LOST",
        0x7000_0002 => "OUT_OF_HOST_MEMORY",
        0x7000_0003 => "OUT_OF_DEVICE_MEMORY",
        0x7000_0004 => "MODULE_BUILD_FAILURE",
        0x7000_0006 => "DEVICE_REQUIRES_RESET",
        0x7000_0007 => "DEVICE_IN_LOW_POWER_STATE",
        0x7001_0000 => "INSUFFICIENT_PERMISSIONS",
        0x7001_0001 => "NOT_AVAILABLE",
        0x7002_0000 => "DEPENDENCY_UNAVAILABLE",
        0x7800_0001 => "UNINITIALIZED",
        0x7800_0002 => "UNSUPPORTED_VERSION",
        0x7800_0003 => "UNSUPPORTED_FEATURE",
        0x7800_0004 => "INVALID_ARGUMENT",
        0x7800_0005 => "INVALID_NULL_HANDLE",
        0x7800_0007 => "INVALID_NULL_POINTER",
        0x7800_0008 => "INVALID_SIZE",
        0x7800_0009 => "UNSUPPORTED_SIZE",
        0x7800_000c => "INVALID_ENUMERATION",
        0x7800_000f => "INVALID_NATIVE_BINARY",
        0x7800_0011 => "INVALID_KERNEL_NAME",
        0x7fff_fffe => "UNKNOWN",
        _ => return None,
    };
    Some(format!("ZE_RESULT_ERROR_{name}"))
}
