//! A planted panic, so that tests can prove that a bug in devsan changes no result of the program's.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// In a debug build, panics at the call that `DEVSAN_PANIC_AT` numbers, counted from 1.
#[inline]
pub fn pass() {
    static LEFT: LazyLock<AtomicU64> = LazyLock::new(|| {
        let number =
            std::env::var("DEVSAN_PANIC_AT").map_or(0, |number| number.parse().unwrap_or(0));
        AtomicU64::new(number)
    });
    if cfg!(debug_assertions)
        && LEFT.try_update(Relaxed, Relaxed, |left| left.checked_sub(1)) == Ok(1)
    {
        panic!("DEVSAN_PANIC_AT has been reached");
    }
}
