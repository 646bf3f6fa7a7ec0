//! How the Rust API reaches the one checker of a process, `libdevsan.so`.

use std::ffi::{c_char, c_void};
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use crate::embed;

macro_rules! functions {
    ($($name:ident: $type:ty,)*) => {
        /// The functions of `devsan.h`. Those of pools never follow their pointers.
        pub(super) struct Checker {
            $(pub $name: $type,)*
        }

        impl Checker {
            fn find_in(library: &Library) -> Result<Self, libloading::Error> {
                // SAFETY: the types are the header's, and the library is never unloaded.
                unsafe {
                    Ok(Self { $($name: *library.get(concat!("devsan_", stringify!($name), "\0"))?,)* })
                }
            }
        }
    };
}

functions! {
    set_options: unsafe extern "C" fn(*const c_char) -> *const c_char,
    scope_begin: unsafe extern "C" fn(*const c_char) -> u64,
    scope_end: extern "C" fn(u64) -> usize,
    scope_hand_over: extern "C" fn(u64, u64),
    scope_records_: extern "C" fn() -> *const c_char,
    ignore: extern "C" fn(*const c_void),
    check: extern "C" fn() -> usize,
    fail_alloc: extern "C" fn(u64),
    pool_create: extern "C" fn(*const c_void, usize),
    pool_alloc: extern "C" fn(*const c_void, usize),
    pool_free: extern "C" fn(*const c_void),
    pool_destroy: extern "C" fn(*const c_void),
}

static LOADED: OnceLock<Result<Checker, String>> = OnceLock::new();

/// The checker, if something else has brought it into the process.
pub(super) fn present() -> Option<&'static Checker> {
    static FOUND: OnceLock<Option<Checker>> = OnceLock::new();
    match LOADED.get() {
        Some(loaded) => loaded.as_ref().ok(),
        None => FOUND.get_or_init(find).as_ref(),
    }
}

/// The checker. A program that has a call of this anywhere in it is checked from before `main`,
/// so that no address of a runtime's function is taken unseen.
///
/// That is why this and its callers are inlined: the constructor must end up in the caller's
/// crate. In this one it would also start the checker in the `devsan` command, and in programs
/// that only annotate pools.
#[inline(always)]
#[track_caller]
pub(super) fn required() -> &'static Checker {
    // SAFETY: this emits no instruction, only the address of a function that takes no arguments.
    unsafe {
        std::arch::asm!(
            ".pushsection .init_array, \"aw\", @init_array",
            ".balign 8",
            ".8byte {constructor}",
            ".popsection",
            constructor = sym constructor,
            options(nomem, nostack, preserves_flags),
        );
    }
    match loaded() {
        Ok(checker) => checker,
        Err(why) => panic!("devsan cannot check this process: {why}"),
    }
}

extern "C" fn constructor() {
    loaded();
}

fn loaded() -> &'static Result<Checker, String> {
    LOADED.get_or_init(|| find().map_or_else(open, Ok))
}

fn find() -> Option<Checker> {
    Checker::find_in(&Library::this()).ok()
}

fn open() -> Result<Checker, String> {
    let path = embed::library_path().map_err(|why| why.to_string())?;
    // SAFETY: this is the crate's own library, whose constructor may run at any time.
    let library = unsafe { Library::open(Some(path.as_os_str()), RTLD_NOW | RTLD_GLOBAL) };
    let checker = library.and_then(|library| Checker::find_in(&library));
    checker.map_err(|why| match std::error::Error::source(&why) {
        Some(cause) => format!("{why}: {cause}"),
        None => why.to_string(),
    })
}
