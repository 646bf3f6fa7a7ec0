//! Noticing that a program used Level Zero by a route that devsan was not on.

use std::ffi::{OsString, c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use libloading::os::unix::Library;

use super::LOADER;
use super::abi::Status;
use crate::process::dlsym::{self, Address};
use crate::process::{hook, reentry};
use crate::report::sink;

static ATTACHED: AtomicBool = AtomicBool::new(false);

/// Notes that a call has come through a hook.
pub fn attached(status: Status) -> Status {
    ATTACHED.store(true, Relaxed);
    status
}

/// The loader unloads its drivers in its own destructor, which runs after a preloaded library's.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = warn_if_unchecked;

/// A plugin that is closed may take the loader with it.
#[unsafe(no_mangle)]
unsafe extern "C" fn dlclose(handle: *mut c_void) -> c_int {
    warn_if_unchecked();
    let Some(next) = dlsym::find(libc::RTLD_NEXT, c"dlclose") else {
        return -1;
    };
    // SAFETY: this is the type of `dlclose`, and the handle is the caller's.
    unsafe {
        std::mem::transmute::<Address, unsafe extern "C" fn(*mut c_void) -> c_int>(next)(handle)
    }
}

extern "C" fn warn_if_unchecked() {
    if ATTACHED.load(Relaxed) || reentry::is_inside() {
        return;
    }
    hook::guarded(|| {
        if LOADER.path().is_some() && has_loaded_a_driver() {
            sink::warn(
                "Level Zero was started, but none of its calls reached devsan, so nothing was checked; \
                 for a plugin that is opened with RTLD_DEEPBIND, set ze_route=tracer",
            );
        }
    });
}

/// The loader does so in `zeInit`.
fn has_loaded_a_driver() -> bool {
    let chosen = std::env::var("ZE_ENABLE_ALT_DRIVERS");
    chosen
        .as_deref()
        .unwrap_or("libze_intel_gpu.so.1")
        .split(',')
        .any(|name| {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
            // SAFETY: with `RTLD_NOLOAD` nothing is loaded, so no initializer runs.
            unsafe { Library::open(Some(OsString::from(name).as_os_str()), flags) }.is_ok()
        })
}
