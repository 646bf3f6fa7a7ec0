//! The one checker of this process, from start to exit, and the way into it for every hook.

mod caller;
pub mod exit;
pub mod heap;
pub mod hook;
pub mod injection;
mod recorder;
pub mod reentry;
pub mod scope;
mod start;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use devsan_shadow::{Finding, Leak, ScopeId, Site};

pub use self::caller::{call, now};
pub use self::start::start;
use crate::checker::{Checker, Config, Sink};
use crate::options;
use crate::report::sink::{self, Counter, Shortage};
use crate::sys::{self, sanitizers};

/// Null until the first GPU call, so that other processes pay nothing. It is no `OnceLock`, which
/// a fork could catch half-way.
static CHECKER: AtomicPtr<Checker> = AtomicPtr::new(std::ptr::null_mut());

#[inline]
pub fn checker() -> &'static Checker {
    #[cold]
    fn make() -> &'static Checker {
        let made = sys::with_large_stack(|| {
            let mut checker = Checker::new(Config::from(options::get()), Box::new(Reports));
            if options::get().knows_host_heap() {
                checker.know(&heap::ProgramHeap);
            }
            Box::new(checker)
        });
        let made: &'static Checker = Box::leak(made);
        made.survive_forks();
        // If another thread was quicker, this one is never used.
        let _ = CHECKER.compare_exchange(
            std::ptr::null_mut(),
            std::ptr::from_ref(made).cast_mut(),
            AcqRel,
            Acquire,
        );
        checker()
    }
    started_checker().unwrap_or_else(make)
}

/// The checker, if there has been a call to check.
#[inline]
pub fn started_checker() -> Option<&'static Checker> {
    // SAFETY: it is null, or a box that is never freed.
    unsafe { CHECKER.load(Acquire).as_ref() }
}

/// Runs devsan's own code on behalf of the program: started, inside the re-entry guard, safe from
/// cancellation, and with no panic getting out.
#[inline(always)]
pub fn contained<T>(body: impl FnOnce() -> T) -> Option<T> {
    #[cold]
    fn report_panic() {
        let _ = catch_unwind(|| {
            started_checker().inspect(|checker| checker.note_panic());
            sink::warn(
                "devsan has hit a bug of its own, so it checks only copies and frees from here on; please report it",
            )
        });
    }
    let caught = || {
        start(false);
        catch_unwind(AssertUnwindSafe(body))
            .map_err(|_| report_panic())
            .ok()
    };
    sys::without_cancellation(|| sanitizers::unobserved(|| reentry::in_devsan(caught)))
}

struct Reports;

impl Sink for Reports {
    fn finding(&self, finding: Finding, scope: Option<ScopeId>) -> usize {
        sink::finding(finding, scope)
    }

    fn may_hide_echoes(&self) -> bool {
        sink::may_hide_echoes()
    }

    fn hides(&self, finding: &Finding) -> bool {
        sink::hides(finding)
    }

    fn echo(&self, first: &Finding, echo: &Finding) {
        sink::echo(first, echo);
    }

    fn leaks(&self, leaks: Vec<Leak>, ended_by: Option<Site>, scope: Option<ScopeId>) {
        if options::get().detect_leaks {
            sink::leaks(leaks, ended_by, scope);
        }
    }

    fn excuses(&self, leak: &Leak, scope: Option<ScopeId>) -> bool {
        sink::excuses(leak, scope)
    }

    fn refused(&self, call: &str) {
        sink::refused(call);
    }

    fn shortage(&self, shortage: Shortage) {
        sink::shortage(shortage);
    }

    fn attached(&self) {
        sink::attached();
    }

    fn warn(&self, message: &str) {
        sink::warn(message);
    }

    fn limit(&self, message: &str) {
        sink::limit(message);
    }

    fn tell(&self, message: &str) {
        sink::tell(message);
    }

    fn note(&self, message: &str) {
        sink::note(message);
    }

    #[inline]
    fn count_many(&self, counter: Counter, count: u64) {
        sink::count_many(counter, count);
    }

    #[inline]
    fn count(&self, counter: Counter) {
        sink::count(counter);
        if matches!(counter, Counter::Allocations) {
            recorder::start();
        }
    }
}
