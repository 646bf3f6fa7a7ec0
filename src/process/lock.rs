//! A mutex that a forked child finds unlocked, with its data whole.

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::lock_api::RawMutex as _;
use parking_lot::{Mutex, MutexGuard, RawMutex};

use super::reentry;

/// The mutex for every static. `fork` takes all of them first, in no order, so each must be a
/// leaf: its holder takes no other lock, calls no driver, and neither unwinds nor lists modules.
pub struct Lock<T> {
    mutex: Mutex<T>,
    enlisted: AtomicBool,
}

static ENLISTED: Mutex<Vec<&'static RawMutex>> = Mutex::new(Vec::new());

impl<T> Lock<T> {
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
            // SAFETY: the raw mutex is only unlocked by `unlock_all`, after `lock_all` locked it.
            enlisted.push(unsafe { self.mutex.raw() });
        }
    }
}

/// A signal handler may fork while its thread holds a lock, so this gives up in the end.
fn take(raw: &RawMutex) -> bool {
    use parking_lot::lock_api::RawMutexTimed as _;
    if !reentry::is_inside() {
        raw.lock();
        return true;
    }
    raw.try_lock_for(std::time::Duration::from_secs(5))
}

pub(super) fn lock_all() {
    let mut enlisted = ENLISTED.lock();
    enlisted.retain(|raw| take(raw));
    std::mem::forget(enlisted);
}

/// # Safety
/// The calling thread, or the one that it was forked from, must have called [`lock_all`].
pub(super) unsafe fn unlock_all() {
    // SAFETY: `lock_all` left the list locked, and every mutex that is in it.
    unsafe {
        (*ENLISTED.data_ptr()).iter().for_each(|raw| raw.unlock());
        ENLISTED.force_unlock();
    }
}
