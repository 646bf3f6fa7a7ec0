//! A mutex that a forked child finds unlocked, with its data whole.

use std::any::Any;
use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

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
        self.mutex.lock()
    }

    #[cold]
    fn enlist(&'static self) {
        let mut enlisted = ENLISTED.lock();
        if !self.enlisted.swap(true, Ordering::Release) {
            enlisted.push(self);
        }
    }
}

impl<T: Send> Hold for Lock<T> {
    fn hold(&'static self) -> Guard {
        // A signal handler may fork while the thread that it interrupted holds this very lock.
        if reentry::is_inside() {
            Box::new(self.mutex.try_lock_for(Duration::from_secs(5)))
        } else {
            Box::new(self.mutex.lock())
        }
    }
}

/// Before a fork.
pub(super) fn lock_all() {
    let enlisted = ENLISTED.lock();
    let mut guards: Vec<_> = enlisted.iter().map(|lock| lock.hold()).collect();
    guards.push(Box::new(enlisted));
    HELD.set(ManuallyDrop::new(guards));
}

/// After a fork, in parent and child.
pub(super) fn unlock_all() {
    drop(ManuallyDrop::into_inner(HELD.take()));
}
