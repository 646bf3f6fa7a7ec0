//! The Rust API. The crate's root documents it, and makes it public.

pub(crate) mod finding;
mod link;
pub mod pool;
pub(crate) mod scope;

use std::ffi::{CStr, CString};
use std::fmt;

/// Whether the checker is in this process.
///
/// It is in a program that uses a [`Scope`](crate::Scope), [`assert_clean`](crate::assert_clean),
/// [`set_options`], [`check`] or [`fail_alloc`] anywhere, unless the library could not be unpacked,
/// and in any program under `devsan run`. Asking does not bring it in.
///
/// ```
/// assert!(devsan::is_active()); // Because of the next line.
/// devsan::assert_clean(|| ());
/// ```
#[must_use]
pub fn is_active() -> bool {
    link::present().is_some()
}

/// Sets options, written as in `DEVSAN_OPTIONS`, which still has the last word.
///
/// ```
/// devsan::set_options("redzone=65536 abort_on_error=1")?;
///
/// let error = devsan::set_options("red_zone=1").unwrap_err();
/// assert!(error.to_string().contains("the nearest is 'redzone'"));
/// # Ok::<(), devsan::OptionsError>(())
/// ```
///
/// # Errors
/// If the text is wrong, or it is too late for one of its options; nothing changes then. Options
/// that shape buffers and reports, such as `redzone` and `suppressions`, must be set before the
/// first GPU call, scope or pool. Setting an option to the value that it has is never too late.
///
/// # Panics
/// If the checker cannot be loaded.
#[inline]
#[track_caller]
pub fn set_options(options: &str) -> Result<(), OptionsError> {
    let checker = link::required();
    let options = CString::new(options).map_err(|_| OptionsError("the text has a NUL".into()))?;
    // SAFETY: the argument is a C string, and so is a result that is not null.
    unsafe {
        match (checker.set_options)(options.as_ptr()) {
            why if why.is_null() => Ok(()),
            why => Err(OptionsError(CStr::from_ptr(why).to_string_lossy().into())),
        }
    }
}

/// Why [`set_options`] changed nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OptionsError(String);

impl fmt::Display for OptionsError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for OptionsError {}

/// Reads every redzone of the process now, and returns the number of new findings. They are
/// charged to the current scope.
///
/// ```
/// // ... launch a kernel and wait for it ...
/// assert_eq!(devsan::check(), 0, "that kernel wrote outside a buffer");
/// ```
///
/// # Panics
/// If the checker cannot be loaded.
#[inline]
#[track_caller]
pub fn check() -> usize {
    (link::required().check)()
}

/// The buffer or chunk that `buffer` points into is meant to last, as a cache is: it is never a
/// leak. This does nothing unless the checker [is active](is_active), and does not bring it in.
///
/// ```
/// # let arena = [0_u8; 64];
/// # devsan::pool::create(&arena, 64);
/// # let allocate = |size| { devsan::pool::alloc(&arena, size); &raw const arena };
/// devsan::assert_clean(|| {
///     let table = allocate(64);
///     devsan::ignore(table);
/// });
/// ```
pub fn ignore<T>(buffer: *const T) {
    if let Some(checker) = link::present() {
        (checker.ignore)(buffer.cast());
    }
}

/// Makes the `nth` GPU allocation from now, counted from 1, fail as out of memory; 0 takes that
/// back. Only allocations of the current scope count, and the request ends with it.
///
/// ```
/// # fn load_model() {}
/// for nth in 1..=8 {
///     devsan::assert_clean(|| {
///         devsan::fail_alloc(nth);
///         load_model(); // It may fail, but must clean up.
///     });
/// }
/// ```
///
/// # Panics
/// If the checker cannot be loaded.
#[inline]
#[track_caller]
pub fn fail_alloc(nth: u64) {
    (link::required().fail_alloc)(nth);
}
