//! Stopping the other threads, so that no pointer moves during a search.
//!
//! Each gets a signal, tells its registers and waits in the handler. It may have been stopped with a
//! lock that the search needs, such as the loader's. So it goes on by itself if the search stands still,
//! and that search proves nothing.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};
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

/// A search wants no `realloc` to begin.
static IS_PAUSED: AtomicBool = AtomicBool::new(false);
/// How many threads are in `realloc`. What their blocks hold is nowhere that a search could find it.
static RESIZING: AtomicU32 = AtomicU32::new(0);
/// A thread has gone on, or has not stopped, during this pause.
static IS_BROKEN: AtomicBool = AtomicBool::new(false);
/// The clock of the searching thread's processor time.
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

/// Comes before a block leaves the records for the time of a `realloc`. It waits for a search.
#[inline]
pub(super) fn begin_resize() {
    #[cold]
    fn wait() {
        let ended = ENDED.load(SeqCst);
        end_resize();
        if IS_PAUSED.load(SeqCst) {
            sys::keeping_errno(|| wait_for_end(ended));
        }
        RESIZING.fetch_add(1, SeqCst);
    }
    RESIZING.fetch_add(1, SeqCst);
    while IS_PAUSED.load(SeqCst) && !IS_BROKEN.load(Relaxed) {
        wait();
    }
}

#[inline]
pub(super) fn end_resize() {
    // In a child that a signal handler forked meanwhile, the count began anew.
    RESIZING.update(SeqCst, Relaxed, |count| count.saturating_sub(1));
}

/// In a new child, which has none of the other threads.
pub fn forked() {
    IS_PAUSED.store(false, Relaxed);
    RESIZING.store(0, Relaxed);
}

/// Threads stay stopped while this lives. It has the action that the signal had before, unless the
/// program has a use of its own for the signal, and so no thread can be stopped.
pub(super) struct Pause(Option<libc::sigaction>);

impl Pause {
    /// The caller must be in [`sys::without_malloc`], as a stopped thread may have `malloc`'s lock. That
    /// also makes this the only pause.
    pub fn begin() -> Self {
        let mut clock = 0;
        // SAFETY: it only fills in an integer.
        unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &mut clock) };
        CLOCK.store(clock, Relaxed);
        IS_BROKEN.store(false, Relaxed);
        IS_PAUSED.store(true, SeqCst);
        if !Backoff::until(PAUSE_TIMEOUT, || RESIZING.load(SeqCst) == 0) {
            IS_BROKEN.store(true, Relaxed);
        }
        // SAFETY: zeroes are a valid action, and the handler has the type that its flags promise.
        unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(SIGNAL, ptr::null(), &mut action);
            if ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction) {
                return Self(None);
            }
            let before = Self(Some(action));
            action.sa_sigaction = handle as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART | libc::SA_ONSTACK;
            libc::sigaction(SIGNAL, &action, ptr::null_mut());
            before
        }
    }

    /// Whether every thread that it has stopped still is.
    pub fn has_held(&self) -> bool {
        !IS_BROKEN.load(SeqCst)
    }

    /// `None` if the thread does not answer.
    pub fn stop(&self, thread: u32, has_ended: impl Fn() -> bool) -> Option<Stopped> {
        self.0?;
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
        IS_PAUSED.store(false, SeqCst);
        ENDED.fetch_add(1, SeqCst);
        // SAFETY: the word is a static, and the action is the one that the signal had.
        unsafe {
            libc::syscall(libc::SYS_futex, &ENDED, libc::FUTEX_WAKE, c_int::MAX);
            self.0
                .map(|action| libc::sigaction(SIGNAL, &action, ptr::null_mut()));
        }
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
    let mut naps = 0;
    while naps < MOST_NAPS {
        let (before, began) = (time_of_search(), Instant::now());
        // SAFETY: the word is a static, and the time outlives the call.
        unsafe { libc::syscall(libc::SYS_futex, &ENDED, libc::FUTEX_WAIT, ended, &nap) };
        if ENDED.load(Acquire) != ended {
            return;
        }
        // A signal ends a nap early.
        if began.elapsed().as_secs() >= NAP_SECONDS.cast_unsigned() {
            naps += if time_of_search() < before + LEAST_WORK {
                MOST_NAPS
            } else {
                1
            };
        }
    }
    IS_BROKEN.store(true, SeqCst);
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
