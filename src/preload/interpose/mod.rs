//! How the library gets into a process, and the functions of the C library that it stands in for.

mod arrival;
mod by_caller;
mod dlsym;
mod exec;
mod libc_functions;
mod malloc;
pub mod rebind;

use std::ffi::c_char;

use crate::process;
use crate::runtime;

ctor::declarative::ctor! {
    #[ctor(unsafe)]
    fn construct() {
        process::start(rebind::start());
        libc_functions::start();
        by_caller::start();
        by_caller::find_execs();
        exec::start();
        process::contained(|| {
            malloc::start();
            arrival::look_at_new_modules();
            rebind::refresh();
            runtime::ALL.iter().for_each(|runtime| (runtime.start)());
        });
    }
}

/// A preloaded library's destructor runs before those of the runtimes.
#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCT: extern "C" fn() = {
    extern "C" fn destruct() {
        warn_of_unchecked_runtimes();
        process::exit::in_destructor();
    }
    destruct
};

/// Comes before a runtime may be unloaded, and the signs that it was used go with it.
fn warn_of_unchecked_runtimes() {
    if !process::reentry::is_nested() {
        process::contained(|| {
            runtime::ALL
                .iter()
                .for_each(|runtime| (runtime.warn_if_unchecked)())
        });
    }
}

/// GCC's AddressSanitizer refuses to start behind a preload, unless it is told that this one does
/// not replace `malloc`. A program's own definition of this still wins.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}
