//! HIP has no contexts to speak of: a thread has a current GPU, and a reset ends that GPU's memory.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::abi::*;
use super::device::{self, Kind};
use super::{API, HIP, memory};
use crate::checker::{Code, output};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::Out;
use crate::sys::library::imports;

imports! { in HIP;
    fn hipGetDevice(ordinal: Out<Ordinal>) -> Status;
    fn hipSetDevice(ordinal: Ordinal) -> Status;
    fn hipRuntimeGetVersion(version: Out<u32>) -> Status;
}

hooks! { pub static HOOKS in HIP, exported = true;
    fn hipDeviceReset() -> Status = |call, pass, _| {
        if let Ok(ordinal) = current() {
            // A reset waits for all streams as it destroys them, so their last writes count.
            let _ = memory::wait_as_a_free_would(call, ordinal);
            checker().shut_down(call, API.id(ordinal as u64));
            // With no device left, the checker could not ask HIP whether a stale address has a new owner.
            device::attach(ordinal, Kind::Lasting);
            memory::forget_pitch();
        }
        pass()
    };
}

/// 0 if HIP does not say.
pub fn major_version() -> u32 {
    static KNOWN: AtomicU32 = AtomicU32::new(0);
    if KNOWN.load(Relaxed) == 0 {
        // SAFETY: it only fills in an integer.
        let version = output(|version| unsafe { hipRuntimeGetVersion(version) });
        KNOWN.store(version.unwrap_or(0) / 10_000_000, Relaxed);
    }
    KNOWN.load(Relaxed)
}

pub fn current() -> Result<Ordinal, Status> {
    // SAFETY: it only reads a setting of this thread.
    output(|ordinal| unsafe { hipGetDevice(ordinal) })
}

/// Runs `calls` with another GPU as this thread's current one.
pub fn on<T>(ordinal: Ordinal, calls: impl FnOnce() -> Result<T, Status>) -> Result<T, Status> {
    let before = current()?;
    if before == ordinal {
        return calls();
    }
    // SAFETY: HIP checks the number.
    let select = |ordinal| unsafe { hipSetDevice(ordinal) };
    select(ordinal).result()?;
    let result = calls();
    select(before);
    result
}
