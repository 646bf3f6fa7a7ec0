//! Scopes: whom a buffer or a finding is charged to.
//!
//! A thread works for the scope that it opened last. One that has opened none works for the main
//! thread's, as a test's workers do. Runners that give each test a thread of its own thus keep
//! their tests apart.

use std::cell::Cell;
use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use devsan_shadow::ScopeId;

use super::checker;
use crate::checker::Call;
use crate::report::sink;
use crate::sys::{Lock, thread_id};

struct Open {
    last: u32,
    /// Each with the thread that opened it, oldest first.
    scopes: Vec<(ScopeId, u32)>,
}

static OPEN: Lock<Open> = Lock::new(Open {
    last: 0,
    scopes: Vec::new(),
});
static MAIN_THREAD: AtomicU32 = AtomicU32::new(0);
static MAIN_THREADS_SCOPE: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static OWN: Cell<Option<ScopeId>> = const { Cell::new(None) };
}

#[inline]
pub fn current() -> Option<ScopeId> {
    OWN.get()
        .or_else(|| NonZeroU32::new(MAIN_THREADS_SCOPE.load(Relaxed)).map(ScopeId))
}

impl Open {
    fn publish(&self) {
        if MAIN_THREAD.load(Relaxed) == 0 {
            MAIN_THREAD.store(std::process::id(), Relaxed);
        }
        let last_of = |thread| {
            self.scopes
                .iter()
                .rfind(|open| open.1 == thread)
                .map(|open| open.0)
        };
        let main = MAIN_THREAD.load(Relaxed);
        OWN.set(last_of(thread_id()).filter(|_| thread_id() != main));
        MAIN_THREADS_SCOPE.store(last_of(main).map_or(0, |scope| scope.0.get()), Relaxed);
    }
}

pub fn begin(name: &str) -> ScopeId {
    checker().before_scope();
    let scope = {
        let mut open = OPEN.lock();
        let scope = ScopeId(NonZeroU32::new(open.last.wrapping_add(1)).unwrap_or(NonZeroU32::MIN));
        open.last = scope.0.get();
        open.scopes.push((scope, thread_id()));
        open.publish();
        scope
    };
    checker().begin_scope(scope);
    sink::scope_begin(scope, name);
    scope
}

/// Verifies the scope's buffers and reports its leaks; `sink::scope_end` then has its findings.
/// `false` if the scope is not open.
pub fn end(call: &Call, scope: ScopeId) -> bool {
    {
        let mut open = OPEN.lock();
        let Some(at) = open.scopes.iter().rposition(|open| open.0 == scope) else {
            return false;
        };
        open.scopes.remove(at);
        open.publish();
    }
    if crate::options::get().defer_leaks {
        sink::defer(scope, &checker().defer_leaks(scope));
    }
    checker().end_scope(call, scope);
    true
}

/// The forking thread is the child's main thread, and its scope the only one that goes on.
pub(super) fn forked() {
    MAIN_THREAD.store(0, Relaxed);
    if let Some(scope) = current() {
        let mut open = OPEN.lock();
        open.scopes = vec![(scope, thread_id())];
        open.publish();
    }
}
