//! AMD's HSA runtime, ROCr.

mod abi;
mod batch;
mod channel;
mod copies;
mod device;
mod executables;
mod life;
mod memory;
mod queries;
mod queues;
mod rocr;
mod session;
mod sharing;
mod signals;
mod transfer;
mod virtual_memory;

use std::sync::Arc;

use self::abi::*;
use super::Runtime;
use crate::checker::{Code, Device};
use crate::process::hook::Fallback;
use crate::process::library::Library;
use crate::process::{Call, stack};

static ROCR: Library = Library::new("libhsa-runtime64");

pub static RUNTIME: Runtime = Runtime {
    prefix: "hsa_",
    hooks: &[
        life::HOOKS,
        memory::HOOKS,
        copies::HOOKS,
        copies::ASYNC_HOOKS,
        batch::HOOKS,
        queries::HOOKS,
        sharing::HOOKS,
        virtual_memory::HOOKS,
        executables::HOOKS,
        queues::HOOKS,
        signals::HOOKS,
    ],
    start: || (),
    finish: life::warn_if_started_unseen,
};

impl Fallback for Status {
    const FALLBACK: Self = STATUS_ERROR;
}

impl Code for Status {
    const INVALID_ARGUMENT: Self = STATUS_ERROR_INVALID_ARGUMENT;
    const OUT_OF_MEMORY: Self = STATUS_ERROR_OUT_OF_RESOURCES;

    fn is_out_of_memory(self) -> bool {
        self == Self::OUT_OF_MEMORY
    }
}

impl Status {
    fn ok(self) -> Result<(), Self> {
        if self == STATUS_SUCCESS {
            Ok(())
        } else {
            Err(self)
        }
    }

    fn of(result: Result<(), Self>) -> Self {
        result.err().unwrap_or(STATUS_SUCCESS)
    }
}

/// For a runtime on top of ROCr: the device that can fill and read the memory at `address`.
pub(super) fn device_at(address: Pointer) -> Option<Arc<dyn Device>> {
    Some(session::current()?.agent(rocr::describe(address)?.owner))
}

/// Checks a call, unless HIP made it. HIP's memory is checked at HIP's own functions; what it
/// asks of ROCr, from any of them and from its own threads, is about whole padded blocks.
fn unless_from_hip(
    call: &Call,
    pass: impl FnOnce() -> Status,
    check: impl FnOnce() -> Result<(), Status>,
) -> Status {
    let caller = stack::get(call.site().stack).and_then(|stack| stack.calls.first()?.module);
    match caller {
        Some(module) if module.file_name().starts_with("libamdhip64") => pass(),
        _ => Status::of(check()),
    }
}

/// An array argument, which may be null.
///
/// # Safety
/// If it is not, `start` must point to `len` values that outlive the result.
unsafe fn list<'a, T>(start: *const T, len: u32) -> &'a [T] {
    if start.is_null() {
        return &[];
    }
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(start, len as usize) }
}
