//! A mutex that a forked child finds unlocked, with its data whole.
//!
//! It is the standard library's, which is one futex word. Unlocking a contended `parking_lot` mutex
//! takes a lock in a global table, and in the child that may belong to a thread that is gone.

use std::cell::{Cell, UnsafeCell};
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::{Duration, Instant};

/// `fork` takes all of these first, in no order, so each must be a leaf: its holder takes no other
/// lock, calls no driver, waits for no thread, and neither unwinds nor lists modules. A debug
/// build asserts that.
pub struct Lock<T: 'static> {
    mutex: Mutex<T>,
    enlisted: AtomicBool,
    /// Kept here during a fork, which may happen in a signal handler and so must not allocate.
    forking: UnsafeCell<Option<MutexGuard<'static, T>>>,
}

// SAFETY: `forking` is used only by the thread that holds `ENLISTED`, which is also the thread that
// takes its guard and drops it. The rest is a mutex.
unsafe impl<T: Send> Sync for Lock<T> {}
// SAFETY: `forking` is empty in a lock that can still be moved.
unsafe impl<T: Send> Send for Lock<T> {}

pub struct Guard<'a, T>(MutexGuard<'a, T>);

static ENLISTED: Lock<Vec<&'static dyn Enlisted>> = Lock::new(Vec::new());

thread_local! {
    /// Counted in debug builds only.
    static HELD: Cell<u32> = const { Cell::new(0) };
}

/// For all that the holder of a leaf lock may not do.
#[inline]
#[track_caller]
pub fn assert_none_held() {
    debug_assert_eq!(HELD.get(), 0, "a leaf lock is held");
}

impl<T: Send> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self {
            mutex: Mutex::new(value),
            enlisted: AtomicBool::new(false),
            forking: UnsafeCell::new(None),
        }
    }

    #[inline]
    #[track_caller]
    pub fn lock(&'static self) -> Guard<'static, T> {
        self.enlist();
        self.lock_as_it_is()
    }

    /// Has every fork take this lock from now on.
    #[inline]
    pub fn enlist(&'static self) {
        #[cold]
        fn add(lock: &'static dyn Enlisted, is_enlisted: &AtomicBool) {
            let mut enlisted = ENLISTED.lock_as_it_is();
            if !is_enlisted.swap(true, Ordering::Release) {
                enlisted.push(lock);
            }
        }
        if !self.enlisted.load(Ordering::Acquire) {
            add(self, &self.enlisted);
        }
    }

    /// For a lock that is no static, and that its owner enlists if it is to survive a fork.
    #[inline]
    #[track_caller]
    pub fn lock_as_it_is(&self) -> Guard<'_, T> {
        assert_none_held();
        #[cfg(test)]
        model::step();
        Guard::new(self.wait(None).expect("no limit"))
    }

    /// For a signal handler, whose thread may be the one that the holder is waiting for.
    pub fn lock_within(&'static self, limit: Duration) -> Option<Guard<'static, T>> {
        self.wait(Some(limit)).map(Guard::new)
    }

    /// A hook that panicked has said so and checking goes on, so poison is ignored.
    #[inline]
    fn wait(&self, limit: Option<Duration>) -> Option<MutexGuard<'_, T>> {
        let Some(limit) = limit else {
            return Some(self.mutex.lock().unwrap_or_else(PoisonError::into_inner));
        };
        let started = Instant::now();
        loop {
            match self.mutex.try_lock() {
                Ok(guard) => return Some(guard),
                Err(TryLockError::Poisoned(poisoned)) => return Some(poisoned.into_inner()),
                Err(TryLockError::WouldBlock) if started.elapsed() > limit => return None,
                Err(TryLockError::WouldBlock) => std::thread::yield_now(),
            }
        }
    }
}

impl<'a, T> Guard<'a, T> {
    #[inline]
    fn new(guard: MutexGuard<'a, T>) -> Self {
        if cfg!(debug_assertions) {
            HELD.set(HELD.get() + 1);
        }
        Self(guard)
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if cfg!(debug_assertions) {
            HELD.set(HELD.get() - 1);
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

trait Enlisted: Sync {
    /// # Safety
    /// The caller must hold [`ENLISTED`].
    unsafe fn hold(&'static self, limit: Option<Duration>);

    /// # Safety
    /// Likewise.
    unsafe fn release(&self);
}

impl<T: Send> Enlisted for Lock<T> {
    unsafe fn hold(&'static self, limit: Option<Duration>) {
        // SAFETY: the caller's promise.
        unsafe { *self.forking.get() = self.wait(limit) };
    }

    unsafe fn release(&self) {
        // SAFETY: the caller's promise.
        unsafe { *self.forking.get() = None };
    }
}

/// Before a fork. A signal handler may fork while the thread that it `interrupted` holds one of the
/// locks, which is then done without.
pub fn lock_all(interrupted: bool) {
    let limit = interrupted.then_some(Duration::from_secs(5));
    let enlisted = ENLISTED.wait(None).expect("no limit");
    // SAFETY: this thread holds `ENLISTED`.
    unsafe {
        enlisted.iter().for_each(|lock| lock.hold(limit));
        *ENLISTED.forking.get() = Some(enlisted);
    }
}

/// After a fork, in parent and child.
///
/// # Safety
/// This thread must have called [`lock_all`].
pub unsafe fn unlock_all() {
    // SAFETY: so it holds `ENLISTED`, until the end of this block.
    unsafe {
        if let Some(enlisted) = (*ENLISTED.forking.get()).take() {
            enlisted.iter().for_each(|lock| lock.release());
        }
    }
}

/// Lets loom try every order in which the threads of a test can take their locks.
#[cfg(test)]
pub mod model {
    use std::cell::Cell;

    use loom::sync::atomic::{AtomicUsize, Ordering};

    thread_local! {
        /// Loom runs all the threads of a model on this one.
        static STEPS: Cell<Option<&'static AtomicUsize>> = const { Cell::new(None) };
    }

    pub fn is_running() -> bool {
        STEPS.get().is_some()
    }

    /// A point at which another thread may run. It conflicts with every other such point.
    pub fn step() {
        if let Some(steps) = STEPS.get() {
            steps.fetch_add(1, Ordering::SeqCst);
        }
    }

    /// Starts a thread of the model, with more stack than loom's default.
    pub fn spawn(body: impl FnOnce() + Send + 'static) -> loom::thread::JoinHandle<()> {
        loom::thread::Builder::new()
            .stack_size(1 << 17)
            .spawn(body)
            .unwrap()
    }

    pub fn check(body: fn()) {
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound = Some(2);
        builder.check(move || {
            STEPS.set(Some(Box::leak(Box::default())));
            spawn(body).join().unwrap();
            STEPS.set(None);
        });
    }
}
