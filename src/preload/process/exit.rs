//! Ending. Exit handlers run newest first, which gives devsan two moments:
//!
//! 1. [`at_exit_before_driver`], registered after a runtime has started: its driver still works.
//! 2. `on_exit`, registered before `main`: every destructor of the program and of its libraries
//!    has run, and only now is a live buffer a leak. No driver may be called.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::hook::guarded;
use super::{dlsym, rebind, reentry};
use crate::report::sink;
use crate::{checker, runtime};

unsafe extern "C" {
    static stdout: *mut libc::FILE;
    static stderr: *mut libc::FILE;
    fn ftrylockfile(stream: *mut libc::FILE) -> c_int;
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    fn __cxa_at_quick_exit(handler: extern "C" fn(*mut c_void, c_int), dso: *mut c_void) -> c_int;
}

/// The process that has yet to finish. A child of `vfork` shares this memory, but is not it.
static UNFINISHED: AtomicU32 = AtomicU32::new(0);

/// ThreadSanitizer sets its own exit code in `_exit`, so ours must lead there. It is looked up
/// early, as `_exit` may be called from a signal handler.
static NEXT_EXIT: OnceLock<Exit> = OnceLock::new();

type Exit = extern "C" fn(c_int) -> !;

pub(super) fn register() {
    forked();
    if let Some(next) = dlsym::find(libc::RTLD_NEXT, c"_exit") {
        // SAFETY: that is the type of `_exit`.
        NEXT_EXIT.get_or_init(|| unsafe { std::mem::transmute::<dlsym::Address, Exit>(next) });
    }
    // SAFETY: the handlers are functions of this library, which is never unloaded.
    unsafe {
        if !rebind::is_needed() {
            on_exit(last_handler, std::ptr::null_mut());
        }
        __cxa_at_quick_exit(last_quick_handler, std::ptr::null_mut());
    }
}

/// A library that was opened by the program is too late to register a handler that runs after the
/// destructors of other libraries. One that is registered among those destructors does.
#[used]
#[unsafe(link_section = ".fini_array")]
static REGISTER_LATE: extern "C" fn() = {
    extern "C" fn register_late() {
        if rebind::is_needed() {
            // SAFETY: the handler is a function of this library, which is never unloaded.
            unsafe { on_exit(last_handler, std::ptr::null_mut()) };
        }
    }
    register_late
};

pub(super) fn forked() {
    UNFINISHED.store(std::process::id(), Relaxed);
}

/// Has the checker's last device work done before the driver that was just started tears down.
pub fn at_exit_before_driver() {
    extern "C" fn handler() {
        if !reentry::is_inside() {
            guarded(checker::exiting);
        }
    }
    // SAFETY: the handler is a function of this library, which is never unloaded.
    unsafe { libc::atexit(handler) };
}

/// The status to end with. Without `orderly` no destructor has run, so nothing is a leak.
fn finish(status: c_int, orderly: bool) -> c_int {
    if UNFINISHED
        .compare_exchange(std::process::id(), 0, Relaxed, Relaxed)
        .is_err()
    {
        return status;
    }
    // A signal handler or a callback that exits may have interrupted the checker itself.
    let orderly = orderly && !reentry::is_inside();
    // So may a crash handler have interrupted `malloc`. Its status stands, and findings are stored.
    if !orderly && status & 0xff != 0 {
        return status;
    }
    guarded(|| {
        if orderly {
            runtime::ALL.iter().for_each(|runtime| (runtime.finish)());
            checker::finish();
        }
        sink::exit_status(status, orderly)
    })
    .unwrap_or(status)
}

extern "C" fn last_handler(status: c_int, _: *mut c_void) {
    let ours = finish(status, true);
    if ours != status {
        // SAFETY: glibc lets a handler call `exit` again: it runs the remaining handlers, flushes
        // the streams, and ends with the newer status.
        unsafe { libc::exit(ours) }
    }
}

/// glibc passes the status to these handlers too.
extern "C" fn last_quick_handler(_: *mut c_void, status: c_int) {
    let ours = finish(status, false);
    if ours != status {
        end(ours)
    }
}

/// Ends the process now, with the standard streams flushed but none of its handlers run.
pub fn die(status: c_int) -> ! {
    // Not `fflush(NULL)`, which waits for ever for a thread that is blocked reading a stream.
    // SAFETY: the streams are libc's own, and each is flushed under its lock.
    unsafe {
        for stream in [stdout, stderr] {
            if ftrylockfile(stream) == 0 {
                libc::fflush(stream);
            }
        }
    }
    end(status)
}

fn end(status: c_int) -> ! {
    loop {
        // SAFETY: the call takes one integer and does not return.
        unsafe { libc::syscall(libc::SYS_exit_group, status) };
    }
}

/// Python's workers and death tests leave this way, and their findings must still fail them.
#[unsafe(no_mangle)]
extern "C" fn _exit(status: c_int) -> ! {
    let status = finish(status, false);
    match NEXT_EXIT.get() {
        Some(next) => next(status),
        None => end(status),
    }
}

#[unsafe(no_mangle)]
#[allow(non_snake_case)]
extern "C" fn _Exit(status: c_int) -> ! {
    _exit(status)
}
