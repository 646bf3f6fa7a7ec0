//! Stopping the other threads, so that no pointer moves during a search.
//!
//! Each gets a signal, tells its registers and waits in the handler. It may have been stopped with a
//! lock that the search needs, such as one of `malloc`'s. So it goes on by itself if the search stands still.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64};
use std::time::Duration;
use std::{mem, ptr};

use crate::sys::{self, Backoff, sanitizers};

/// Nothing uses it, and a process that gets one after its handler is gone ignores it.
pub(super) const SIGNAL: c_int = libc::SIGURG;
/// How long a thread has to answer.
pub(super) const PAUSE_TIMEOUT: Duration = Duration::from_secs(1);
/// A search stands still if it has had less than `LEAST_WORK` of a processor in `NAP_SECONDS`.
const NAP_SECONDS: i64 = 2;
const LEAST_WORK: Duration = Duration::from_millis(20);
/// For a search that spins on a lock.
const MOST_NAPS: usize = 30;
/// The stack pointer comes next.
const GENERAL_REGISTERS: usize = 15;

/// The process, while one of its threads has a [`Pause`]. It is no lock, which a fork could leave taken.
static OWNER: AtomicU32 = AtomicU32::new(0);
/// The clock of that thread's processor time.
static CLOCK: AtomicI32 = AtomicI32::new(0);
/// How many pauses have ended. Stopped threads wait for it to change.
static ENDED: AtomicU32 = AtomicU32::new(0);
/// The thread that is being asked, until it has answered.
static ASKED: AtomicU32 = AtomicU32::new(0);
/// The fields of [`Stopped`].
static ANSWER: [AtomicU64; GENERAL_REGISTERS + 2] = [const { AtomicU64::new(0) }; _];

pub(super) struct Stopped {
    pub registers: [u64; GENERAL_REGISTERS],
    pub stack_pointer: u64,
    pub fake_stack: u64,
}

/// Threads stay stopped while this lives. It has the action that the signal had before.
pub(super) struct Pause(libc::sigaction);

impl Pause {
    /// `None` if the program has a use of its own for the signal.
    pub fn begin() -> Option<Self> {
        let mut backoff = Backoff::default();
        while OWNER.swap(std::process::id(), Acquire) == std::process::id() {
            backoff.pause();
        }
        // SAFETY: zeroes are a valid action, and the handler has the type that its flags promise.
        unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(SIGNAL, ptr::null(), &mut action);
            if ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction) {
                OWNER.store(0, Release);
                return None;
            }
            let mut clock = 0;
            libc::pthread_getcpuclockid(libc::pthread_self(), &mut clock);
            CLOCK.store(clock, Relaxed);
            let before = Self(action);
            action.sa_sigaction = handle as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART | libc::SA_ONSTACK;
            libc::sigaction(SIGNAL, &action, ptr::null_mut());
            Some(before)
        }
    }

    /// `None` if the thread does not answer.
    pub fn stop(&self, thread: u32, has_ended: impl Fn() -> bool) -> Option<Stopped> {
        ASKED.store(thread, Release);
        // SAFETY: the signal has a handler.
        unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), thread, SIGNAL) };
        let mut backoff = Backoff::default();
        while ASKED.load(Acquire) != 0 {
            if backoff.elapsed() > PAUSE_TIMEOUT || has_ended() {
                ASKED.store(0, Relaxed);
                return None;
            }
            backoff.pause();
        }
        let [registers @ .., stack_pointer, fake_stack] =
            ANSWER.each_ref().map(|register| register.load(Relaxed));
        Some(Stopped {
            registers,
            stack_pointer,
            fake_stack,
        })
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        ENDED.fetch_add(1, Release);
        // SAFETY: the word is a static, and the action is the one that the signal had.
        unsafe {
            libc::syscall(libc::SYS_futex, &ENDED, libc::FUTEX_WAKE, c_int::MAX);
            libc::sigaction(SIGNAL, &self.0, ptr::null_mut());
        }
        OWNER.store(0, Release);
    }
}

extern "C" fn handle(_: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: neither has preconditions, and the kernel passes the interrupted context.
    let (thread, context) =
        unsafe { (libc::gettid() as u32, &*context.cast::<libc::ucontext_t>()) };
    if ASKED.load(Acquire) != thread {
        return;
    }
    sys::keeping_errno(|| {
        let (ended, registers) = (ENDED.load(Relaxed), &context.uc_mcontext.gregs);
        let values = registers[..=GENERAL_REGISTERS]
            .iter()
            .map(|register| register.cast_unsigned());
        for (slot, value) in ANSWER.iter().zip(values.chain([sanitizers::fake_stack()])) {
            slot.store(value, Relaxed);
        }
        if ASKED.compare_exchange(thread, 0, Release, Relaxed).is_ok() {
            wait_for_end(ended);
        }
    });
}

fn wait_for_end(ended: u32) {
    let nap = libc::timespec {
        tv_sec: NAP_SECONDS,
        tv_nsec: 0,
    };
    for _ in 0..MOST_NAPS {
        let before = time_of_search();
        // SAFETY: the word is a static, and the time outlives the call.
        unsafe { libc::syscall(libc::SYS_futex, &ENDED, libc::FUTEX_WAIT, ended, &nap) };
        if ENDED.load(Acquire) != ended || time_of_search() < before + LEAST_WORK {
            break;
        }
    }
}

fn time_of_search() -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the time outlives the call, which fails if the clock's thread has ended.
    unsafe { libc::clock_gettime(CLOCK.load(Relaxed), &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
