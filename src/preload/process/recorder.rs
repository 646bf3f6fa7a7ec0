//! Under `memory=1`, a thread that keeps the stored profile up to date.
//!
//! So a process can be asked what it holds without being disturbed, and one that is killed has said
//! so already. Neither takes a signal, any of which the program may be using.

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, thread};

use super::{checker, contained};
use crate::options;
use crate::report::sink::{self, Profiler};
use crate::sys::{self, Backoff};

/// How often the thread looks up, and the least time between two profiles.
const TICK: Duration = Duration::from_millis(20);
const LEAST_PAUSE: Duration = Duration::from_millis(100);
/// A pause is so many times as long as the last profile took, up to a limit.
const PAUSE_PER_WORK: u32 = 20;
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// The process that the thread is in. A forked child needs its own.
static RUNS_IN: AtomicU32 = AtomicU32::new(0);
/// Another thread is waiting for a profile.
static IS_URGENT: AtomicBool = AtomicBool::new(false);

/// Every allocation calls this.
#[inline]
pub(super) fn start() {
    if options::get().memory && sink::is_kept() {
        spawn_once(std::process::id());
    }
}

fn spawn_once(pid: u32) {
    if RUNS_IN.swap(pid, Relaxed) == pid {
        return;
    }
    if let Err(why) = sys::spawn("devsan-memory", run) {
        RUNS_IN.store(0, Relaxed);
        sink::warn(format_args!("memory is recorded only at exit: {why}"));
    }
}

fn run() {
    let mut profiler = Profiler::default();
    let (started, mut next, mut stored) = (Instant::now(), Duration::ZERO, (0, Duration::ZERO));
    while !is_last_thread() {
        thread::sleep(TICK);
        let (now, is_urgent) = (started.elapsed(), IS_URGENT.load(Relaxed));
        if !is_urgent && (now < next || checker().is_exiting()) {
            continue;
        }
        contained(|| {
            let version = checker().usage_version();
            // With no change, growth still fades as time passes.
            if (version != stored.0 || now > stored.1 + stored.1 / 8)
                && let Some(usage) = checker().usage()
            {
                profiler.record(usage, false);
                stored = (version, now);
                let work = started.elapsed() - now;
                next = now + work + (work * PAUSE_PER_WORK).clamp(LEAST_PAUSE, LONGEST_PAUSE);
            }
        });
        IS_URGENT.fetch_and(!is_urgent, Relaxed);
    }
}

/// A process whose `main` has called `pthread_exit` ends with its last thread, so ours must not linger.
fn is_last_thread() -> bool {
    /// The folder's own two, and one each for the dead first thread and for this one.
    const LINKS: u64 = 4;
    let is_first_dead = fs::read_link("/proc/self/exe").is_err();
    is_first_dead && fs::metadata("/proc/self/task").is_ok_and(|tasks| tasks.nlink() == LINKS)
}

/// The closing profile.
pub(super) fn finish() {
    if let Some(usage) = checker().usage() {
        Profiler::default().record(usage, true);
    }
}

/// Has the thread store one more profile, for a caller that may be a signal handler.
pub(super) fn flush() {
    if RUNS_IN.load(Relaxed) == std::process::id() {
        IS_URGENT.store(true, Relaxed);
        let mut backoff = Backoff::default();
        while IS_URGENT.load(Relaxed) && backoff.elapsed() < LONGEST_PAUSE {
            backoff.pause();
        }
    }
}
