//! Starting, in a new process or a forked one.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{contained, exit, heap, reentry, scope, started_checker};
use crate::report::sink;
use crate::sys::{self, lock, sanitizers};
use crate::{clients, options};

/// A linked library's constructors run before a preloaded one's, and may already use the GPU. So
/// this happens in our constructor or in the first hook, whichever comes first. A library that is
/// `late` was not preloaded, and none of its hooks can run before its constructor.
#[inline]
pub fn start(late: bool) {
    static STARTED: AtomicBool = AtomicBool::new(false);
    if !STARTED.load(Relaxed) && !STARTED.swap(true, Relaxed) {
        start_once(late);
    }
}

#[cold]
fn start_once(late: bool) {
    if options::get().help {
        let _ = std::io::stderr().write_all(options::help().as_bytes());
    }
    exit::register(late);
    // SAFETY: the handlers are functions of this library, which is never unloaded.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    options::anchor_paths();
    sink::start();
    clients::turn_pools_off();
}

unsafe extern "C" fn before_fork() {
    sanitizers::unobserved(|| lock::lock_all(reentry::is_in_devsan()));
}

unsafe extern "C" fn in_parent() {
    // SAFETY: `before_fork` has run.
    sanitizers::unobserved(|| unsafe { lock::unlock_all() });
}

unsafe extern "C" fn in_child() {
    let reset = || {
        // SAFETY: `before_fork` has run.
        unsafe { lock::unlock_all() };
        sys::forget_thread_id();
        exit::forked();
        scope::forked();
        heap::forked();
        if let Some(checker) = started_checker() {
            checker.forked();
        }
        sink::forked();
    };
    sys::reclaim_reserve();
    // A signal handler may have forked while its thread was inside `malloc`.
    sys::without_malloc(|| contained(reset));
}
