//! Starting, in a new process or a forked one.
//!
//! A linked library's constructors run before a preloaded one's, and may already use the GPU. So
//! the start happens in our constructor or in the first hook, whichever comes first.

use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};

use super::{Lock, call, die, exit, lock, rebind, reentry, sanitizers};
use crate::options::{self, Options};
use crate::report::sink;
use crate::{checker, runtime};

ctor::declarative::ctor! {
    #[ctor(unsafe)]
    fn construct() {
        start();
    }
}

/// The options that the program set last, if it has set any.
static CHANGED: AtomicPtr<Options> = AtomicPtr::new(std::ptr::null_mut());

/// The options of this process. Bad ones end it.
#[inline]
pub fn options() -> &'static Options {
    static OPTIONS: OnceLock<Options> = OnceLock::new();
    // SAFETY: only references that last for ever are stored there.
    if let Some(changed) = unsafe { CHANGED.load(Acquire).as_ref() } {
        return changed;
    }
    OPTIONS.get_or_init(|| {
        Options::from_environment().unwrap_or_else(|error| {
            let _ = writeln!(std::io::stderr(), "devsan: {error}");
            die(options::USAGE_EXIT.into())
        })
    })
}

/// Replaces the options by what `change`, which runs under a lock, makes of them.
pub fn change_options<E>(change: impl FnOnce(&Options) -> Result<Options, E>) -> Result<(), E> {
    /// Other threads may still be reading any of these.
    static EVER_SET: Lock<Vec<&'static Options>> = Lock::new(Vec::new());
    let mut ever_set = EVER_SET.lock();
    let new = change(options())?;
    let known = ever_set.iter().copied().find(|&old| *old == new);
    let new = known.unwrap_or_else(|| *ever_set.push_mut(Box::leak(Box::new(new))));
    CHANGED.store(std::ptr::from_ref(new).cast_mut(), Release);
    Ok(())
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

    rebind::start();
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
