//! Functions of the C library that devsan has to hear of. Each goes on to the next definition, which
//! may be a sanitizer's.

use std::ffi::{c_char, c_int, c_void};

use libc::{FILE, STDERR_FILENO};

use super::exec::{self, List};
use crate::process::exit;
use crate::report::sink;
use crate::sys::library::{self, Address, Cached};

macro_rules! interposed {
    ($($(#[doc = $doc:literal])* fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = |$next:ident| $body:expr;)*) => {
        #[allow(non_snake_case)]
        struct Next {
            $($name: Cached,)*
        }

        static NEXT: Next = Next { $($name: Cached::new(),)* };

        /// Looks them all up now, as some are called where that is not safe: in a signal handler,
        /// or after `vfork`.
        pub fn start() {
            $(next(&NEXT.$name, concat!(stringify!($name), "\0"));)*
        }

        $(
            $(#[doc = $doc])*
            #[unsafe(no_mangle)]
            #[allow(non_snake_case)]
            unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
                type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
                let address = next(&NEXT.$name, concat!(stringify!($name), "\0"));
                // SAFETY: this is the function's type, and the arguments are the caller's own.
                let $next = |$($argument),*| unsafe { std::mem::transmute::<Address, Function>(address)($($argument),*) };
                $body
            }
        )*
    };
}

/// `name` ends in a NUL.
pub(super) fn next(known: &Cached, name: &str) -> Address {
    let name = std::ffi::CStr::from_bytes_with_nul(name.as_bytes()).expect("one final NUL");
    // Where the C library comes before devsan, its definition is the first and not the next.
    // SAFETY: it is a pseudo-handle.
    let first = || unsafe { library::find(libc::RTLD_DEFAULT, name) };
    known
        .get(|| library::next(name).or_else(first))
        .expect("the C library has it")
}

/// A pointer that is only handed on.
type Any = *mut c_void;

macro_rules! after {
    ($notice:ident, $program:expr, $environment:expr, $start:expr) => {{
        // SAFETY: both are what the C library is about to be given.
        unsafe { exec::$notice($program, $environment) };
        $start
    }};
}

interposed! {
    /// Python's workers and death tests leave this way, and their findings must still fail them.
    fn _exit(status: c_int) -> ! = |next| next(exit::abruptly(status));
    fn _Exit(status: c_int) -> ! = |next| next(exit::abruptly(status));

    /// A plugin that is closed may take a runtime with it.
    fn dlclose(handle: *mut c_void) -> c_int = |next| {
        super::warn_of_unchecked_runtimes();
        next(handle)
    };

    fn execve(path: *const c_char, arguments: List, environment: List) -> c_int =
        |next| after!(becoming, path, environment, next(path, arguments, environment));
    fn execvpe(path: *const c_char, arguments: List, environment: List) -> c_int =
        |next| after!(becoming, path, environment, next(path, arguments, environment));
    fn execv(path: *const c_char, arguments: List) -> c_int =
        |next| after!(becoming, path, exec::own(), next(path, arguments));
    fn execvp(path: *const c_char, arguments: List) -> c_int =
        |next| after!(becoming, path, exec::own(), next(path, arguments));
    fn fexecve(file: c_int, arguments: List, environment: List) -> c_int =
        |next| after!(becoming, c"fexecve".as_ptr(), environment, next(file, arguments, environment));
    fn posix_spawn(id: Any, path: *const c_char, actions: Any, flags: Any, arguments: List, environment: List) -> c_int =
        |next| after!(starting, path, environment, next(id, path, actions, flags, arguments, environment));
    fn posix_spawnp(id: Any, path: *const c_char, actions: Any, flags: Any, arguments: List, environment: List) -> c_int =
        |next| after!(starting, path, environment, next(id, path, actions, flags, arguments, environment));
    fn system(command: *const c_char) -> c_int = |next| after!(starting, c"sh".as_ptr(), exec::own(), next(command));
    fn popen(command: *const c_char, mode: *const c_char) -> *mut FILE =
        |next| after!(starting, c"sh".as_ptr(), exec::own(), next(command, mode));

    fn dup(old: c_int) -> c_int = |next| duplicated(next(old));
    fn dup2(old: c_int, new: c_int) -> c_int = |next| duplicated(next(old, new));
    fn dup3(old: c_int, new: c_int, flags: c_int) -> c_int = |next| duplicated(next(old, new, flags));
    fn freopen(path: *const c_char, mode: *const c_char, stream: *mut FILE) -> *mut FILE =
        // SAFETY: it gives an open stream, or null.
        |next| unsafe { reopened(next(path, mode, stream)) };
    fn freopen64(path: *const c_char, mode: *const c_char, stream: *mut FILE) -> *mut FILE =
        // SAFETY: it gives an open stream, or null.
        |next| unsafe { reopened(next(path, mode, stream)) };
}

/// These calls are how a program redirects its standard error on purpose. A file that merely gets
/// the number from `open`, because standard error was closed, is not meant for reports.
fn duplicated(new: c_int) -> c_int {
    if new == STDERR_FILENO && exit::is_own_process() {
        sink::follow_stderr();
    }
    new
}

/// # Safety
/// `stream` must be open, or null.
unsafe fn reopened(stream: *mut FILE) -> *mut FILE {
    if !stream.is_null() {
        // SAFETY: the caller's promise.
        duplicated(unsafe { libc::fileno(stream) });
    }
    stream
}
