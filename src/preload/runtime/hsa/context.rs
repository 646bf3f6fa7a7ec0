//! Starting and ending. ROCr counts references, and so must devsan: its last device work has to
//! come before the last `hsa_shut_down` begins.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::ReentrantMutex;

use super::abi::*;
use super::{ROCR, driver, session};
use crate::checker::{Call, Code};
use crate::process::hook::hooks;
use crate::process::{self, checker, contained};
use crate::report::sink;

/// Held across the real call, so that the count is ROCr's own. That makes it no leaf: like
/// ROCr's lock for the same purpose, it stays locked in a child forked at that moment.
static REFERENCES: ReentrantMutex<Cell<u32>> = ReentrantMutex::new(Cell::new(0));
static EVER_STARTED: AtomicBool = AtomicBool::new(false);

hooks! { pub static HOOKS in ROCR, exported = true, nested = true;
    fn hsa_init() -> Status = |_, pass, _| Status::of(init(pass));
    fn hsa_shut_down() -> Status = |call, pass, _| shut_down(call, pass);
}

fn init(real: impl FnOnce() -> Status) -> Result<(), Status> {
    let references = REFERENCES.lock();
    let is_first = references.get() == 0;
    // Somebody whom no hook has seen holds a reference, perhaps to the end.
    let unseen = is_first && driver::is_running();
    real().result()?;
    references.set(references.get() + 1 + u32::from(unseen));
    if unseen {
        warn_unseen();
    }
    if is_first {
        EVER_STARTED.store(true, Relaxed);
        session::begin();
        // SAFETY: the handler is a function of this library, which is never unloaded.
        unsafe { driver::hsa_amd_register_system_event_handler(on_event, std::ptr::null_mut()) };
    }
    Ok(())
}

fn shut_down(call: &Call, real: impl FnOnce() -> Status) -> Status {
    // Unwinding may take the loader's lock, which a constructor holds while it waits for ours.
    call.site();
    let references = REFERENCES.lock();
    if references.replace(references.get().saturating_sub(1)) == 1 {
        session::end(call);
    }
    real()
}

/// ROCr says that it is shutting down. That is news only if a reference was given up unseen.
pub(super) fn on_shutdown() {
    // A thread that holds the lock now is waiting for ROCr's, which this one holds.
    if let Some(references) = REFERENCES.try_lock() {
        references.set(0);
    }
    session::end(&process::call(&"hsa_shut_down"));
}

extern "C" fn on_event(event: &Event, _: *mut c_void) -> Status {
    contained(|| match event.kind {
        AMD_GPU_MEMORY_FAULT_EVENT => {
            fault(event.agent, Some(event.address), reason(event.reasons))
        }
        AMD_GPU_HW_EXCEPTION_EVENT => fault(event.agent, None, "a hardware exception"),
        recent::AMD_SYSTEM_SHUTDOWN_EVENT => on_shutdown(),
        _ => {}
    });
    // Success would claim the event as handled, and keep ROCr from aborting.
    STATUS_ERROR
}

fn fault(agent: Handle, address: Option<Pointer>, reason: &str) {
    if let Some(session) = session::current() {
        session.transfers.note_fault();
        checker().device_fault(None, session.device(agent), address, reason);
    }
}

fn reason(reasons: u32) -> &'static str {
    let known = [
        (AMD_MEMORY_FAULT_PAGE_NOT_PRESENT, "page not present"),
        (AMD_MEMORY_FAULT_READ_ONLY, "write to a read-only page"),
        (AMD_MEMORY_FAULT_NX, "page not executable"),
        (AMD_MEMORY_FAULT_HOST_ONLY, "page for the host alone"),
    ];
    let found = known.into_iter().find(|(bit, _)| reasons & bit != 0);
    found.map_or("a hardware error", |(_, text)| text)
}

pub(super) fn warn_unseen() {
    sink::warn(
        "HSA was started by a call that devsan cannot see, as from a library opened with \
         RTLD_DEEPBIND; what that library does is not checked",
    );
}

/// For ROCr 5.2, which does not call [`on_load`](super::tool::on_load).
pub fn warn_if_started_unseen() {
    if !EVER_STARTED.load(Relaxed) && driver::is_running() {
        warn_unseen();
    }
}
