//! A mutex that a forked child finds unlocked, with its data whole.
//!
//! It is the standard library's, which is one futex word. Unlocking a contended `parking_lot` mutex
//! takes a lock in a global table, and in the child that may belong to a thread that is gone.

use std::any::Any;
use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::{Duration, Instant};

use super::reentry;

/// The mutex for every static. `fork` takes all of them first, in no order, so each must be a
/// leaf: its holder takes no other lock, calls no driver, and neither unwinds nor lists modules.
pub struct Lock<T> {
    mutex: Mutex<T>,
    enlisted: AtomicBool,
}

type Guard = Box<dyn Any>;

trait Hold: Sync {
    fn hold(&'static self) -> Guard;
}

static ENLISTED: Mutex<Vec<&'static dyn Hold>> = Mutex::new(Vec::new());

thread_local! {
    // With no destructor, this works to the very end of a thread.
    static HELD: Cell<ManuallyDrop<Vec<Guard>>> = const { Cell::new(ManuallyDrop::new(Vec::new())) };
}

impl<T: Send> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self {
            mutex: Mutex::new(value),
            enlisted: AtomicBool::new(false),
        }
    }

    #[inline]
    pub fn lock(&'static self) -> MutexGuard<'static, T> {
        if !self.enlisted.load(Ordering::Acquire) {
            self.enlist();
        }
        lock(&self.mutex)
    }

    #[cold]
    fn enlist(&'static self) {
        let mut enlisted = lock(&ENLISTED);
        if !self.enlisted.swap(true, Ordering::Release) {
            enlisted.push(self);
        }
    }
}

impl<T: Send> Hold for Lock<T> {
    fn hold(&'static self) -> Guard {
        // A signal handler may fork while the thread that it interrupted holds this very lock.
        if !reentry::is_inside() {
            return Box::new(lock(&self.mutex));
        }
        let started = Instant::now();
        loop {
            match self.mutex.try_lock() {
                Err(TryLockError::WouldBlock) if started.elapsed() < Duration::from_secs(5) => {
                    std::thread::yield_now()
                }
                outcome => return Box::new(outcome),
            }
        }
    }
}

/// A hook that panicked has said so, and checking goes on.
#[inline]
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Before a fork.
pub(super) fn lock_all() {
    let enlisted = lock(&ENLISTED);
    let mut guards: Vec<_> = enlisted.iter().map(|lock| lock.hold()).collect();
    guards.push(Box::new(enlisted));
    HELD.set(ManuallyDrop::new(guards));
}

/// After a fork, in parent and child.
pub(super) fn unlock_all() {
    drop(ManuallyDrop::into_inner(HELD.take()));
}
