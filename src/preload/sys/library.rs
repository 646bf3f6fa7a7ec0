//! Finding a runtime that the program has loaded. devsan never loads one itself.

use std::ffi::{CStr, OsStr, OsString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering};

use libloading::os::unix as loader;

use super::lock;

pub type Address = NonNull<c_void>;
pub type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// The C library's `dlsym`, which devsan's own hides. This neither allocates nor locks.
pub fn real_dlsym() -> Dlsym {
    static REAL: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    let mut real = REAL.load(Ordering::Relaxed);
    if real.is_null() {
        // The old version is in every glibc, and asking for one that is absent would allocate.
        let (name, version) = (c"dlsym".as_ptr(), c"GLIBC_2.2.5".as_ptr());
        // SAFETY: both are C strings.
        real = unsafe { libc::dlvsym(libc::RTLD_NEXT, name, version) };
        if real.is_null() {
            // libc comes before us. Our `dlsym` has no version, and is not found.
            // SAFETY: both are C strings.
            real = unsafe { libc::dlvsym(libc::RTLD_DEFAULT, name, version) };
        }
        REAL.store(real, Ordering::Relaxed);
    }
    // SAFETY: this is glibc's `dlsym`, which has that type.
    unsafe { std::mem::transmute::<*mut c_void, Dlsym>(real) }
}

/// The real `dlsym`, for devsan's own use. A miss leaves nothing for the program's `dlerror`.
///
/// # Safety
/// `handle` must be a pseudo-handle, or that of a library that stays loaded.
pub unsafe fn find(handle: *mut c_void, name: &CStr) -> Option<Address> {
    lock::assert_none_held();
    // SAFETY: the caller's promise.
    let found = NonNull::new(unsafe { real_dlsym()(handle, name.as_ptr()) });
    if found.is_none() {
        // SAFETY: the message is not used.
        unsafe { libc::dlerror() };
    }
    found
}

/// The definition of `name` that comes after devsan's own.
pub fn next(name: &CStr) -> Option<Address> {
    // SAFETY: it is a pseudo-handle.
    unsafe { find(libc::RTLD_NEXT, name) }
}

/// The results that devsan gives in a runtime's place.
pub trait Fallback: Sized {
    /// For a function that the runtime does not have.
    const FALLBACK: Self;
    /// For a call that counts as made.
    const DONE: Self = Self::FALLBACK;
}

macro_rules! fallbacks {
    ($($type:ty = $value:expr),*) => {$(
        impl Fallback for $type {
            const FALLBACK: Self = $value;
        }
    )*};
}
fallbacks!(() = (), u32 = 0, u64 = 0, i64 = 0, *mut c_void = std::ptr::null_mut());

/// An address that is looked up until it has been found.
pub struct Cached(AtomicPtr<c_void>);

impl Cached {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(null_mut()))
    }

    #[inline]
    pub fn known(&self) -> Option<Address> {
        NonNull::new(self.0.load(Ordering::Acquire))
    }

    #[inline]
    pub fn get(&self, find: impl FnOnce() -> Option<Address>) -> Option<Address> {
        self.known().or_else(|| find().inspect(|&at| self.set(at)))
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

    pub fn is_at(&self, path: &CStr) -> bool {
        let name = path.to_bytes().rsplit(|&byte| byte == b'/').next();
        let rest = name.and_then(|name| name.strip_prefix(self.stem.as_bytes()));
        matches!(rest, Some([b'.' | b'-', ..]))
    }

    /// Its own definition of `name`, if it is loaded.
    pub fn find(&self, name: &CStr) -> Option<Address> {
        // SAFETY: the library is pinned.
        unsafe { find(self.handle()?.as_ptr(), name) }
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
pub fn each_module(visit: impl FnMut(&CStr, &libc::dl_phdr_info) -> bool) {
    lock::assert_none_held();
    each_module_despite_locks(visit);
}

/// For the unwinder, which a panic starts whatever locks are held.
pub fn each_module_despite_locks<F: FnMut(&CStr, &libc::dl_phdr_info) -> bool>(mut visit: F) {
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
    pub library: &'static Library,
    pub name: &'static str,
    pub c_name: &'static CStr,
    pub address: Cached,
}

impl Symbol {
    /// `name` ends in a NUL.
    pub const fn new(library: &'static Library, name: &'static str) -> Self {
        let Ok(c_name) = CStr::from_bytes_with_nul(name.as_bytes()) else {
            panic!("the name has no final NUL");
        };
        Self {
            library,
            name: name.split_at(name.len() - 1).0,
            c_name,
            address: Cached::new(),
        }
    }

    #[inline]
    pub fn address(&self) -> Option<Address> {
        self.address.get(|| self.exported())
    }

    #[cold]
    pub fn exported(&self) -> Option<Address> {
        self.library.find(self.c_name)
    }
}

/// Declares functions of a runtime that devsan calls but does not hook. One that the runtime
/// lacks returns its type's [`Fallback`].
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
            use $crate::sys::library::{Address, Fallback, Symbol};
            $crate::sys::lock::assert_none_held();
            static SYMBOL: Symbol = Symbol::new(&$library, concat!(stringify!($name), "\0"));
            let Some(address) = SYMBOL.address() else { return <$result as Fallback>::FALLBACK };
            type Function = unsafe extern "C" fn($($type),*) -> $result;
            // SAFETY: the type is the one in the runtime's header; the caller vouches for the rest.
            unsafe { std::mem::transmute::<Address, Function>(address)($($argument),*) }
        }
    )*};
}
pub(crate) use imports;
