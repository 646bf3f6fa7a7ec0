//! Status codes, and the last error that HIP keeps for each thread.
//!
//! Up to HIP 6 every call overwrites that error, devsan's own calls too, and many programs read it
//! in place of a call's result. So it must end up as it would have without devsan.

use super::HIP;
use super::abi::*;
use crate::checker::Code;
use crate::process::hook::Fallback;
use crate::process::library::imports;

imports! { in HIP;
    fn hipGetLastError() -> Status;
    fn hipPeekAtLastError() -> Status;
    fn hipGetDeviceCount(count: *mut i32) -> Status;
    fn hipMalloc(address: *mut Pointer, size: u64) -> Status;
}

impl Fallback for Status {
    const FALLBACK: Self = NOT_SUPPORTED;
}

impl Code for Status {
    const INVALID_ARGUMENT: Self = INVALID_VALUE;
    const OUT_OF_MEMORY: Self = OUT_OF_MEMORY;

    fn is_out_of_memory(self) -> bool {
        self == OUT_OF_MEMORY
    }
}

impl Status {
    pub fn result(self) -> Result<(), Self> {
        if self == SUCCESS { Ok(()) } else { Err(self) }
    }

    /// Runs `then` if the call succeeded.
    pub fn then(self, then: impl FnOnce()) -> Self {
        if self == SUCCESS {
            then();
        }
        self
    }
}

/// The value that `call` writes through its pointer.
pub fn output<T: Default>(call: impl FnOnce(*mut T) -> Status) -> Result<T, Status> {
    let mut value = T::default();
    call(&raw mut value).result().map(|()| value)
}

/// What a hook returns, when an error may be devsan's and so unknown to HIP.
pub fn answer(result: Result<(), Status>) -> Status {
    result
        .inspect_err(|&error| set_last_error(error))
        .err()
        .unwrap_or(SUCCESS)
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
                OUT_OF_MEMORY => hipMalloc(&mut 0, 1 << 60),
                _ => hipGetDeviceCount(std::ptr::null_mut()),
            }
        };
    }
}
