//! Starting, in a new process or a forked one.
//!
//! A linked library's constructors run before a preloaded one's, and may already use the GPU. So
//! the start happens in our constructor or in the first hook, whichever comes first.

use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{call, die, exit, lock, reentry, sanitizers};
use crate::options::{self, Options};
use crate::report::sink;
use crate::{checker, runtime};

#[cfg(preload)]
ctor::declarative::ctor! {
    #[ctor(unsafe)]
    fn construct() {
        start();
    }
}

/// The options of this process. Bad ones end it.
#[inline]
pub fn options() -> &'static Options {
    static OPTIONS: OnceLock<Options> = OnceLock::new();
    OPTIONS.get_or_init(|| {
        Options::from_environment().unwrap_or_else(|error| {
            let _ = writeln!(std::io::stderr(), "devsan: {error}");
            die(options::USAGE_EXIT.into())
        })
    })
}

#[inline]
pub fn start() {
    static STARTED: AtomicBool = AtomicBool::new(false);
    if !STARTED.load(Relaxed) && !STARTED.swap(true, Relaxed) {
        reentry::inside(start_once);
    }
}

#[cold]
fn start_once() {
    if options().help {
        let _ = std::io::stderr().write_all(options::help().as_bytes());
    }
    sanitizers::detect();
    exit::register();
    // SAFETY: the handlers are functions of this library, which is never unloaded.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    sink::start();
    crate::clients::turn_pools_off();
    runtime::ALL.iter().for_each(|runtime| (runtime.start)());
}

extern "C" fn before_fork() {
    sanitizers::unobserved(lock::lock_all);
}

extern "C" fn in_parent() {
    sanitizers::unobserved(lock::unlock_all);
}

extern "C" fn in_child() {
    super::hook::guarded(|| {
        lock::unlock_all();
        call::forked();
        exit::forked();
        checker::forked();
        sink::forked();
    });
}
