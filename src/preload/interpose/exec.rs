//! Starting another program: devsan may have been cleared from its environment, and an `exec` ends
//! this one with no exit handler.
//!
//! The environment stays as it was given, since a program may depend on exactly what is in it. All
//! this may run between `vfork` and `exec`, where it takes no lock and changes no state.

use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use devsan_common::report::record::LAUNCHERS;

use crate::process::exit;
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

/// Comes before a child is started.
///
/// # Safety
/// Each argument must be null, or as `execve` takes it.
pub unsafe fn starting(program: *const c_char, environment: List) {
    // SAFETY: the caller's promise.
    unsafe {
        if IS_LAUNCHED.load(Relaxed) && !hands_devsan_on(environment) && may_start(program) {
            let path = CStr::from_ptr(program).to_bytes();
            sink::unchecked(path.rsplit(|&byte| byte == b'/').next().unwrap_or(path));
        }
    }
}

/// Comes before this process becomes `program`.
///
/// # Safety
/// Each argument must be null, or as `execve` takes it.
pub unsafe fn becoming(program: *const c_char, environment: List) {
    // SAFETY: the caller's promise.
    unsafe {
        if may_start(program) {
            exit::before_exec();
            starting(program, environment);
        }
    }
}

/// Shells and Python try each folder of `PATH` in turn.
///
/// # Safety
/// `program` must be null, or a C string.
unsafe fn may_start(program: *const c_char) -> bool {
    // SAFETY: the caller's promise.
    !program.is_null()
        && unsafe {
            !CStr::from_ptr(program).to_bytes().contains(&b'/')
                || libc::access(program, libc::X_OK) == 0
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
