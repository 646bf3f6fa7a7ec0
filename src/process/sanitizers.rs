//! Getting along with the host's sanitizers, where the program was built with one.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use devsan_shadow::Span;

use super::dlsym;

type Annotate = extern "C" fn(file: *const c_char, line: c_int);

struct Found {
    /// Begin and end of ThreadSanitizer's "ignore this thread's accesses".
    ignore: Option<(Annotate, Annotate)>,
    asan: Option<Asan>,
    exit: Option<extern "C" fn(c_int) -> !>,
}

struct Asan {
    first_poisoned: extern "C" fn(start: u64, len: u64) -> u64,
    locate: extern "C" fn(u64, *mut c_char, usize, *mut u64, *mut u64) -> *const c_char,
    free_stack: extern "C" fn(u64, *mut u64, usize, *mut c_int) -> usize,
}

static FOUND: OnceLock<Found> = OnceLock::new();

/// # Safety
/// `F` must be the type of the function `name`.
unsafe fn function<F: Copy>(scope: *mut c_void, name: &CStr) -> Option<F> {
    // SAFETY: a function's address is its pointer, and the caller vouches for the type.
    dlsym::find(scope, name).map(|address| unsafe { std::mem::transmute_copy(&address) })
}

pub(super) fn detect() {
    let all = libc::RTLD_DEFAULT;
    // SAFETY: the types are those of the sanitizers' public headers, and of POSIX.
    FOUND.get_or_init(|| unsafe {
        Found {
            ignore: dlsym::find(all, c"__tsan_init").and_then(|_| {
                let begin = function(all, c"AnnotateIgnoreWritesBegin");
                begin.zip(function(all, c"AnnotateIgnoreWritesEnd"))
            }),
            asan: function(all, c"__asan_region_is_poisoned").and_then(|first_poisoned| {
                Some(Asan {
                    first_poisoned,
                    locate: function(all, c"__asan_locate_address")?,
                    free_stack: function(all, c"__asan_get_free_stack")?,
                })
            }),
            exit: function(libc::RTLD_NEXT, c"_exit"),
        }
    });
}

/// ThreadSanitizer sets its own exit code in `_exit`, so ours must lead there.
pub(super) fn next_exit() -> Option<extern "C" fn(c_int) -> !> {
    FOUND.get()?.exit
}

/// ThreadSanitizer sees devsan's `memcpy` and `free` calls but not its locks, and would report
/// races between them.
#[inline(always)]
pub(super) fn unobserved<T>(body: impl FnOnce() -> T) -> T {
    let ignore = FOUND.get().and_then(|found| found.ignore);
    ignore.inspect(|(begin, _)| begin(c"devsan".as_ptr(), 0));
    let result = body();
    ignore.inspect(|(_, end)| end(c"devsan".as_ptr(), 0));
    result
}

#[inline]
pub fn has_asan() -> bool {
    FOUND.get().is_some_and(|found| found.asan.is_some())
}

/// GCC's AddressSanitizer refuses to start behind a preload, unless it is told that this one does
/// not replace `malloc`. A program's own definition of this still wins.
#[cfg_attr(preload, unsafe(no_mangle))]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

/// A byte that AddressSanitizer would not let the host touch.
pub struct Poisoned {
    pub address: u64,
    /// It is in a block that was freed, rather than beside one.
    pub freed: bool,
}

pub fn first_poisoned(span: Span) -> Option<Poisoned> {
    /// A length that leaves the address space would hide where the poison starts.
    const LONGEST: u64 = 1 << 36;

    let asan = FOUND.get()?.asan.as_ref()?;
    let address = (asan.first_poisoned)(span.start, span.len.min(LONGEST));
    // It also calls every address that it has no shadow for poisoned, a device's among them.
    if address == 0 || !super::is_readable(address) {
        return None;
    }
    let (mut start, mut len) = (0, 0);
    let kind = (asan.locate)(address, null_mut(), 0, &mut start, &mut len);
    // SAFETY: the result is a string literal of the sanitizer's.
    let kind = (!kind.is_null()).then(|| unsafe { CStr::from_ptr(kind) })?;
    let freed = kind == c"heap"
        && Span::new(start, len).contains(address)
        && (asan.free_stack)(address, &mut 0, 1, &mut 0) > 0;
    [c"heap", c"stack", c"global"]
        .contains(&kind)
        .then_some(Poisoned { address, freed })
}
