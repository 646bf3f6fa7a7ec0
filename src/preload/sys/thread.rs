//! The calling thread: its number, its cancellation, and how it waits for others.

use std::cell::Cell;
use std::ffi::c_int;
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, mem, ptr};

use super::lock;

thread_local! {
    static THREAD_ID: Cell<u32> = const { Cell::new(0) };
}

/// The kernel's number for this thread.
#[inline]
pub fn thread_id() -> u32 {
    if THREAD_ID.get() == 0 {
        // SAFETY: `gettid` takes no arguments and cannot fail.
        THREAD_ID.set(unsafe { libc::syscall(libc::SYS_gettid) } as u32);
    }
    THREAD_ID.get()
}

/// The thread that forks has another number in the child.
pub fn forget_thread_id() {
    THREAD_ID.set(0);
}

/// Whether this process has a thread with that number.
pub fn thread_exists(thread: u32) -> bool {
    // SAFETY: the signal 0 is not delivered.
    unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), thread, 0) == 0 }
}

unsafe extern "C-unwind" {
    fn pthread_setcancelstate(state: c_int, before: &mut c_int) -> c_int;
}

/// Puts off `pthread_cancel` until after `body`, which must not unwind. A cancelled thread is
/// unwound by force, and that aborts the process when it meets a `catch_unwind`.
#[inline(always)]
pub fn without_cancellation<T>(body: impl FnOnce() -> T) -> T {
    const DISABLE: c_int = 1;
    let mut before = 0;
    // SAFETY: it only swaps a setting of this thread.
    unsafe { pthread_setcancelstate(DISABLE, &mut before) };
    let result = body();
    // SAFETY: it only puts that setting back.
    unsafe { pthread_setcancelstate(before, &mut 0) };
    result
}

/// Starts a thread that takes none of the program's signals.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let builder = Builder::new().name(name.into());
    // SAFETY: zeroes are a valid set. The new thread inherits a full mask, and ours is put back.
    unsafe {
        let (mut all, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const all, &raw mut before);
        let started = builder.spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, ptr::null_mut());
        started
    }
}

/// Paces a loop that polls for what another thread or a device is doing.
#[derive(Default)]
pub struct Backoff(Option<Instant>);

impl Backoff {
    /// A sleep takes longer than this, however short it is asked to be.
    const SPIN: Duration = Duration::from_micros(200);

    /// Since the first pause.
    pub fn elapsed(&self) -> Duration {
        self.0.map_or(Duration::ZERO, |started| started.elapsed())
    }

    /// Polls until `is_done`. Returns `false` if the time runs out first.
    pub fn until(timeout: Duration, mut is_done: impl FnMut() -> bool) -> bool {
        let mut backoff = Self::default();
        while !is_done() {
            if backoff.elapsed() > timeout {
                return false;
            }
            backoff.pause();
        }
        true
    }

    pub fn pause(&mut self) {
        lock::assert_none_held();
        #[cfg(test)]
        if lock::model::is_running() {
            return loom::thread::yield_now();
        }
        match self.0.get_or_insert_with(Instant::now).elapsed() {
            waited if waited < Self::SPIN => std::thread::yield_now(),
            waited => std::thread::sleep((waited / 8).min(Duration::from_millis(10))),
        }
    }
}
