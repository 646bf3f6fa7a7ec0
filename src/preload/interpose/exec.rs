//! Notices a program that is started with an environment from which devsan has been cleared.
//!
//! The environment stays as it was given, since a program may depend on exactly what is in it. All
//! this may run between `vfork` and `exec`, so it takes no lock and changes no state.

use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use devsan_common::report::record::LAUNCHERS;

use crate::report::sink;

/// Strings, up to a null pointer.
pub type List = *const *const c_char;

/// A launcher above counts on checking what this process starts.
static IS_LAUNCHED: AtomicBool = AtomicBool::new(false);

pub fn start() {
    // SAFETY: it is the process's environment.
    IS_LAUNCHED.store(unsafe { hands_devsan_on(own()) }, Relaxed);
}

/// The environment that a program gets if it is given none.
pub fn own() -> List {
    // SAFETY: the C library's `exec` is about to read it in the same way.
    unsafe { libc::environ }.cast_const().cast()
}

/// # Safety
/// Each argument must be null, or as `execve` takes it.
pub unsafe fn starting(program: *const c_char, environment: List) {
    // SAFETY: the caller's promise.
    unsafe {
        if !IS_LAUNCHED.load(Relaxed) || program.is_null() || hands_devsan_on(environment) {
            return;
        }
        let path = CStr::from_ptr(program).to_bytes();
        // Shells and Python try each folder of `PATH` in turn.
        if !path.contains(&b'/') || libc::access(program, libc::X_OK) == 0 {
            sink::unchecked(path.rsplit(|&byte| byte == b'/').next().unwrap_or(path));
        }
    }
}

/// # Safety
/// `environment` must be null, or as `execve` takes it.
unsafe fn hands_devsan_on(environment: List) -> bool {
    let value = |name: &str| {
        // SAFETY: the caller's promise; nothing is read beyond the null pointer.
        let entries = (0..).map_while(|index| unsafe {
            let entry = environment.add(index).read();
            (!entry.is_null()).then(|| CStr::from_ptr(entry).to_bytes())
        });
        let mut values =
            entries.filter_map(|it| it.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
        values.next()
    };
    let is_ours = |list: &[u8]| list.windows(9).any(|part| part == b"libdevsan");
    !environment.is_null() && value(LAUNCHERS).is_some() && value("LD_PRELOAD").is_some_and(is_ours)
}
