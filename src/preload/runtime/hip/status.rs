//! Status codes, and the last error that HIP keeps for each thread.
//!
//! Up to HIP 6 every call overwrites that error, and since then every call that fails. That goes for
//! devsan's own calls too, and many programs read it in place of a call's result. So it must end up
//! as it would have without devsan.

use std::cell::Cell;

use super::abi::*;
use super::{HIP, context};
use crate::checker::{Code, DeviceError, Refused};
use crate::process::hook::{Watched, hooks};
use crate::sys::Out;
use crate::sys::library::{Fallback, imports};

imports! { in HIP;
    fn hipGetDeviceCount(count: Out<i32>) -> Status;
}

hooks! { pub static HOOKS in HIP, exported = true;
    fn hipGetLastError() -> Status = |_, pass, _| take(pass());
    fn hipPeekAtLastError() -> Status = |_, pass, _| meaning(pass());
    /// Since HIP 7, this leaves the error that the other two give.
    fn hipExtGetLastError() -> Status = |_, pass, _| match pass() {
        STAND_IN if context::major_version() >= 7 => meaning(STAND_IN),
        status => take(status),
    };
}

/// What HIP is left with in place of an error that devsan cannot make it give.
const STAND_IN: Status = INVALID_DEVICE;

thread_local! {
    /// What [`STAND_IN`] stands for, if not for itself.
    static MEANT: Cell<Option<Status>> = const { Cell::new(None) };
}

fn meaning(status: Status) -> Status {
    if status != STAND_IN {
        MEANT.set(None);
    }
    MEANT.get().unwrap_or(status)
}

fn take(status: Status) -> Status {
    MEANT
        .take()
        .filter(|_| status == STAND_IN)
        .unwrap_or(status)
}

/// ROCr announces each fault by an event.
impl Watched for Status {}

impl Fallback for Status {
    const FALLBACK: Self = NOT_SUPPORTED;
    const DONE: Self = SUCCESS;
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

/// [Answers](answer) for `calls` that may succeed after an attempt that failed, which HIP 7 would remember.
pub fn answer_after(calls: impl FnOnce() -> Status) -> Status {
    let before = (context::major_version() >= 7).then(last_error);
    answer(calls()).on_success(|| before.into_iter().for_each(set_last_error))
}

/// Makes the call unless it has been refused.
pub fn unless_refused<T>(checked: Result<T, Refused>, real: impl FnOnce() -> Status) -> Status {
    checked.map_or_else(|_| answer(INVALID_VALUE), |_| real())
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
    meaning(unsafe { hipPeekAtLastError() })
}

/// HIP has no call for this, so it takes one that fails in the same way.
fn set_last_error(status: Status) {
    if last_error() != status {
        // SAFETY: HIP checks the null pointer and the number.
        unsafe {
            match status {
                SUCCESS => hipGetLastError(),
                INVALID_VALUE => hipGetDeviceCount(Out::NULL),
                _ => context::hipSetDevice(-1),
            }
        };
        MEANT.set(Some(status).filter(|status| ![SUCCESS, INVALID_VALUE].contains(status)));
    }
}
