//! Ending. Exit handlers run newest first, which gives devsan two moments:
//!
//! 1. [`before_driver_ends`], registered after a runtime has started: its driver still works.
//! 2. `on_exit`, registered before `main`: every destructor of the program and of its libraries
//!    has run, and only now is a live buffer a leak. No driver may be called.
//!
//! By the second, destructors may have freed memory that other threads still read, such as a loader's
//! dispatch table. So the closing report allocates from fresh pages, and not with `malloc`.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use super::{call, contained, recorder, reentry, started_checker};
use crate::report::sink::{self, Ending};
use crate::sys::{self, Backoff};

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    fn __cxa_at_quick_exit(handler: extern "C" fn(*mut c_void, c_int), dso: *mut c_void) -> c_int;
}

/// A child of `vfork` shares this memory, but is another process.
static PROCESS: AtomicU32 = AtomicU32::new(0);
static FINISHED: AtomicBool = AtomicBool::new(false);
/// The thread that is making the closing report, or 0.
static CLOSING: AtomicU32 = AtomicU32::new(0);
/// The library was loaded too late to register a handler that runs after all destructors.
static LATE: AtomicBool = AtomicBool::new(false);

pub(super) fn register(late: bool) {
    forked();
    LATE.store(late, Relaxed);
    // SAFETY: the handler is a function of this library, which is never unloaded.
    unsafe { __cxa_at_quick_exit(last_quick_handler, std::ptr::null_mut()) };
    if !late {
        register_last_handler();
    }
}

/// A handler that is registered among the destructors of libraries runs after all of them.
pub fn in_destructor() {
    if LATE.load(Relaxed) {
        register_last_handler();
    }
}

fn register_last_handler() {
    // SAFETY: the handler is a function of this library, which is never unloaded.
    unsafe { on_exit(last_handler, std::ptr::null_mut()) };
}

pub(super) fn forked() {
    PROCESS.store(std::process::id(), Relaxed);
    FINISHED.store(false, Relaxed);
    CLOSING.store(0, Relaxed);
}

/// Whether devsan's state is the caller's, which after `vfork` it is not.
pub fn is_own_process() -> bool {
    PROCESS.load(Relaxed) == std::process::id()
}

/// Has the checker's last device work done before the driver that was just started tears down.
pub fn before_driver_ends() {
    extern "C" fn handler() {
        // A signal handler that exits may have interrupted a call that holds the driver's locks.
        let can_call_drivers = reentry::can_call_drivers();
        if !reentry::is_in_devsan() {
            contained(|| super::checker().exiting(can_call_drivers));
        }
    }
    // SAFETY: the handler is a function of this library, which is never unloaded.
    unsafe { libc::atexit(handler) };
}

/// The status to end with.
fn finish(status: c_int, ending: Ending) -> c_int {
    if !is_own_process() || FINISHED.swap(true, Relaxed) {
        return status;
    }
    // A signal handler may have interrupted devsan itself, in the middle of anything.
    let ending = if reentry::is_in_devsan() {
        Ending::Interrupted
    } else {
        ending
    };
    let close = || {
        contained(|| {
            if let Some(checker) = started_checker().filter(|_| ending == Ending::Orderly) {
                checker.finish(&call(&"exit"));
                recorder::finish();
            }
            sink::exit_status(status, ending)
        })
    };
    if ending == Ending::Abrupt {
        recorder::flush();
    }
    // The status of a crash handler stands, and findings are stored already.
    if ending != Ending::Orderly && status & 0xff != 0 {
        return status;
    }
    // A signal handler may have interrupted `malloc`. And a runtime may have freed tables that other
    // threads still call it by, as Level Zero's loader does: they last until something reuses them.
    CLOSING.store(sys::thread_id(), Relaxed);
    let status = sys::without_malloc(close).unwrap_or(status);
    CLOSING.store(0, Relaxed);
    status
}

/// Holds a thread back while another makes the closing report. Without devsan the process would be
/// gone by now, and so may the runtime be.
#[inline]
pub fn wait_while_closing() {
    #[cold]
    fn wait() {
        /// The report may need a lock of the C library's that this thread has.
        const REPORT_TIMEOUT: Duration = Duration::from_secs(5);
        let mut backoff = Backoff::default();
        while ![0, sys::thread_id()].contains(&CLOSING.load(Relaxed))
            && backoff.elapsed() < REPORT_TIMEOUT
        {
            backoff.pause();
        }
    }
    if CLOSING.load(Relaxed) != 0 {
        wait();
    }
}

/// Has the checker's last device work done before an `_exit` or an `exec`.
fn before_abrupt_end() {
    /// The caller may hold a lock of the driver's, as in a callback, so another thread does the work.
    /// It is given up once it has got no further for this long.
    const TIMEOUT: Duration = Duration::from_secs(10);
    let may_work =
        |_: &_| is_own_process() && reentry::can_call_drivers() && !FINISHED.load(Relaxed);
    let Some(checker) = started_checker().filter(may_work) else {
        return;
    };
    contained(|| {
        // A signal handler may have interrupted `malloc`, which a new thread needs.
        if checker.has_usable_device() && !sys::registers::is_in_signal_handler() {
            let worker = sys::spawn("devsan-exit", || {
                _ = contained(|| checker.before_abrupt_end())
            });
            let finishes = |worker: std::thread::JoinHandle<()>| loop {
                let before = checker.batches_verified();
                let is_finished = Backoff::until(TIMEOUT, || worker.is_finished());
                if is_finished || checker.batches_verified() == before {
                    break is_finished;
                }
            };
            if !worker.is_ok_and(finishes) {
                sink::warn(
                    "the redzones of live buffers could not be read before the process ended",
                );
            }
        }
    });
}

pub fn before_exec() {
    before_abrupt_end();
    if is_own_process() {
        sink::before_exec();
    }
}

/// For `_exit`, which runs no destructor, so that nothing is a leak. Returns the status to end with.
pub fn abruptly(status: c_int) -> c_int {
    before_abrupt_end();
    finish(status, Ending::Abrupt)
}

/// A runtime is aborting, after a finding that is most likely its reason. The process ends as that finding asks.
pub fn in_place_of_abort() {
    // An abort must never become a pass.
    if crate::options::get().exitcode != 0 && is_own_process() {
        contained(|| {
            sink::tell(
                "the runtime ends the program at this error, so later bugs and leaks are not looked for",
            )
        });
        if let status @ 1.. = abruptly(0) {
            sys::die(status);
        }
    }
}

extern "C" fn last_handler(status: c_int, _: *mut c_void) {
    let ours = finish(status, Ending::Orderly);
    if ours != status {
        // SAFETY: glibc lets a handler call `exit` again: it runs the remaining handlers, flushes
        // the streams, and ends with the newer status.
        unsafe { libc::exit(ours) }
    }
}

/// glibc passes the status to these handlers too.
extern "C" fn last_quick_handler(_: *mut c_void, status: c_int) {
    let ours = abruptly(status);
    if ours != status {
        sys::end(ours)
    }
}
