//! Finding a runtime that the program has loaded. devsan never loads one itself.

use std::ffi::{CStr, OsStr, OsString, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering};

use libloading::os::unix as loader;

use super::dlsym::{self, Address};

/// An address that is looked up until it has been found.
pub(super) struct Cached(AtomicPtr<c_void>);

impl Cached {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(null_mut()))
    }

    #[inline]
    pub fn get(&self, find: impl FnOnce() -> Option<Address>) -> Option<Address> {
        NonNull::new(self.0.load(Ordering::Acquire)).or_else(|| find().inspect(|&at| self.set(at)))
    }

    pub fn set(&self, address: Address) {
        self.0.store(address.as_ptr(), Ordering::Release);
    }
}

pub struct Library {
    stem: &'static str,
    handle: Cached,
}

impl Library {
    /// `stem` is the file name up to `.so`. Wheels add a dash and a hash to it, which is fine.
    pub const fn new(stem: &'static str) -> Self {
        Self {
            stem,
            handle: Cached::new(),
        }
    }

    /// Where the library is, if it is loaded now.
    pub fn path(&self) -> Option<OsString> {
        let mut found = None;
        each_module(|name, _| {
            found = self
                .is_at(name)
                .then(|| OsStr::from_bytes(name.to_bytes()).into());
            found.is_none()
        });
        found
    }

    pub(super) fn is_at(&self, path: &CStr) -> bool {
        let name = path.to_bytes().rsplit(|&byte| byte == b'/').next();
        let rest = name.and_then(|name| name.strip_prefix(self.stem.as_bytes()));
        matches!(rest, Some([b'.' | b'-', ..]))
    }

    /// Pins the library: hooks keep pointers into it, and a program may `dlclose` it at any time.
    fn handle(&self) -> Option<Address> {
        self.handle.get(|| {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            // SAFETY: with `RTLD_NOLOAD` nothing is loaded, so no initializer runs.
            let library = unsafe { loader::Library::open(Some(self.path()?.as_os_str()), flags) };
            NonNull::new(library.ok()?.into_raw())
        })
    }
}

/// Visits modules in the order of loading, while `visit` returns `true`. It must not call the loader.
pub(super) fn each_module<F: FnMut(&CStr, &libc::dl_phdr_info) -> bool>(mut visit: F) {
    unsafe extern "C" fn call<F: FnMut(&CStr, &libc::dl_phdr_info) -> bool>(
        info: *mut libc::dl_phdr_info,
        _: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid record, with a name, and the closure given below.
        c_int::from(!unsafe { (*visit.cast::<F>())(CStr::from_ptr((*info).dlpi_name), &*info) })
    }
    // SAFETY: `call` is only called during this call, and takes its last argument as an `F`.
    unsafe { libc::dl_iterate_phdr(Some(call::<F>), (&raw mut visit).cast()) };
}

/// One of a library's functions.
pub struct Symbol {
    pub(super) library: &'static Library,
    pub(super) name: &'static CStr,
    pub(super) address: Cached,
}

impl Symbol {
    /// `name` ends in a NUL.
    pub const fn new(library: &'static Library, name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else {
            panic!("no final NUL")
        };
        Self {
            library,
            name,
            address: Cached::new(),
        }
    }

    #[inline]
    pub fn address(&self) -> Option<Address> {
        self.address.get(|| self.exported())
    }

    #[cold]
    pub(super) fn exported(&self) -> Option<Address> {
        dlsym::find(self.library.handle()?.as_ptr(), self.name)
    }
}

/// Declares functions of a runtime that devsan calls but does not hook. One that the runtime
/// lacks returns its type's [`Fallback`](super::hook::Fallback).
///
/// ```text
/// imports! { in LOADER;
///     fn zeEventQueryStatus(event: Handle) -> Status;
/// }
/// ```
macro_rules! imports {
    (in $library:path; $($(#[$attribute:meta])* fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> $result:ty;)*) => {$(
        $(#[$attribute])*
        #[allow(non_snake_case, clippy::too_many_arguments)]
        pub unsafe fn $name($($argument: $type),*) -> $result {
            use $crate::process::{dlsym::Address, hook::Fallback, library::Symbol};
            static SYMBOL: Symbol = Symbol::new(&$library, concat!(stringify!($name), "\0"));
            let Some(address) = SYMBOL.address() else { return <$result as Fallback>::FALLBACK };
            type Function = unsafe extern "C" fn($($type),*) -> $result;
            // SAFETY: the type is the one in the runtime's header; the caller vouches for the rest.
            unsafe { std::mem::transmute::<Address, Function>(address)($($argument),*) }
        }
    )*};
}
pub(crate) use imports;
