//! Noticing that a program used Level Zero by a route that devsan was not on.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use libloading::os::unix::Library;

use super::{LOADER, driver};
use crate::report::sink;

static HAS_HAD_CALL: AtomicBool = AtomicBool::new(false);

/// Notes that a call has come through a hook.
pub fn note_call() {
    HAS_HAD_CALL.store(true, Relaxed);
}

pub fn warn() {
    if !HAS_HAD_CALL.load(Relaxed) && LOADER.path().is_some() && has_loaded_a_driver() {
        sink::warn(
            "Level Zero was started, but none of its calls reached devsan, so nothing was checked; \
             for a plugin that is opened with RTLD_DEEPBIND, set ze_route=tracer",
        );
    }
}

/// The loader does so in `zeInit`.
fn has_loaded_a_driver() -> bool {
    driver::files().iter().any(|file| {
        // SAFETY: with `RTLD_NOLOAD` nothing is loaded, so no initializer runs.
        unsafe { Library::open(Some(file.as_os_str()), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }
            .is_ok()
    })
}
