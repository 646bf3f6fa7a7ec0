//! Allocations that are made to fail, so that error paths run.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use devsan_shadow::Site;

use crate::options;

/// Asked once for each allocation.
pub(super) fn should_fail(_site: Site) -> bool {
    static MADE: AtomicU64 = AtomicU64::new(0);
    options::get()
        .fail_alloc
        .is_some_and(|nth| MADE.fetch_add(1, Relaxed) + 1 == nth.get())
}
