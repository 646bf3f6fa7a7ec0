//! Status codes, and the last error that HIP keeps for each thread.
//!
//! Up to HIP 6 every call overwrites that error, devsan's own calls too, and many programs read it
//! in place of a call's result. So it must end up as it would have without devsan.

use super::HIP;
use super::abi::*;
use crate::checker::{Code, DeviceError};
use crate::sys::Out;
use crate::sys::library::{Fallback, imports};

imports! { in HIP;
    fn hipGetLastError() -> Status;
    fn hipPeekAtLastError() -> Status;
    fn hipGetDeviceCount(count: Out<i32>) -> Status;
    fn hipMalloc(address: Out<Pointer>, size: u64) -> Status;
}

impl Fallback for Status {
    const FALLBACK: Self = NOT_SUPPORTED;
}

impl Code for Status {
    const SUCCESS: Self = SUCCESS;
    const INVALID_ARGUMENT: Self = INVALID_VALUE;
    const OUT_OF_MEMORY: Self = OUT_OF_MEMORY;
}

impl From<Status> for DeviceError {
    fn from(Status(code): Status) -> Self {
        Self::Failed(format!("HIP answered devsan's own work with error {code}"))
    }
}

/// What a hook returns, when an error may be devsan's and so unknown to HIP.
pub fn answer(status: Status) -> Status {
    if status != SUCCESS {
        set_last_error(status);
    }
    status
}

/// For calls of devsan's own that may fail, or that no call of the program's follows.
pub fn quietly<T>(calls: impl FnOnce() -> T) -> T {
    let before = last_error();
    let value = calls();
    set_last_error(before);
    value
}

fn last_error() -> Status {
    // SAFETY: the call has no arguments.
    unsafe { hipPeekAtLastError() }
}

/// HIP has no call for this, so it takes one that fails in the same way, or for an error that
/// devsan never makes, at least one that fails.
fn set_last_error(status: Status) {
    if last_error() != status {
        // SAFETY: HIP checks the null pointer, and cannot allocate so much.
        unsafe {
            match status {
                SUCCESS => hipGetLastError(),
                OUT_OF_MEMORY => hipMalloc(Out::to(&mut 0), 1 << 60),
                _ => hipGetDeviceCount(Out::NULL),
            }
        };
    }
}
