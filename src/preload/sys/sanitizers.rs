//! Getting along with the host's sanitizers, where the program was built with one.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::null_mut;

use devsan_shadow::Span;

use super::weak;

weak!(TSAN = "__tsan_init": extern "C" fn());
weak!(IGNORE_BEGIN = "AnnotateIgnoreWritesBegin": extern "C" fn(*const c_char, c_int));
weak!(IGNORE_END = "AnnotateIgnoreWritesEnd": extern "C" fn(*const c_char, c_int));
weak!(FIRST_POISONED = "__asan_region_is_poisoned": extern "C" fn(u64, u64) -> u64);
weak!(LSAN = "__lsan_ignore_object": extern "C" fn(u64));
weak!(FREE_STACK = "__asan_get_free_stack": extern "C" fn(u64, &mut u64, usize, &mut c_int) -> usize);
weak!(FAKE_STACK = "__asan_get_current_fake_stack": extern "C" fn() -> u64);
weak!(FAKE_FRAME = "__asan_addr_is_in_fake_stack": extern "C" fn(u64, u64, &mut u64, &mut u64) -> u64);
weak!(LOCATE = "__asan_locate_address":
    extern "C" fn(u64, *mut c_char, usize, &mut u64, &mut u64) -> *const c_char);

/// ThreadSanitizer sees devsan's `memcpy` and `free` calls but not its locks, and would report
/// races between them.
#[inline(always)]
pub fn unobserved<T>(body: impl FnOnce() -> T) -> T {
    let ignore = TSAN.and_then(|_| IGNORE_BEGIN.zip(IGNORE_END));
    ignore.inspect(|(begin, _)| begin(c"devsan".as_ptr(), 0));
    let result = body();
    ignore.inspect(|(_, end)| end(c"devsan".as_ptr(), 0));
    result
}

#[inline]
pub fn has_asan() -> bool {
    FIRST_POISONED.is_some()
}

pub fn has_lsan() -> bool {
    LSAN.is_some()
}

/// Where AddressSanitizer keeps this thread's variables, to find their use after a return. 0 if nowhere.
pub fn fake_stack() -> u64 {
    FAKE_STACK.map_or(0, |ask| ask())
}

/// The frame of a call that is under way, if `address` is in one of that stack.
pub fn fake_frame(fake_stack: u64, address: u64) -> Option<Span> {
    let (mut start, mut end) = (0, 0);
    (FAKE_FRAME?(fake_stack, address, &mut start, &mut end) != 0)
        .then(|| Span::new(start, end - start))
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

    let address = FIRST_POISONED?(span.start, span.len.min(LONGEST));
    // It also calls every address that it has no shadow for poisoned, a device's among them.
    if address == 0 || !super::is_readable(address) {
        return None;
    }
    let (mut start, mut len) = (0, 0);
    let kind = LOCATE?(address, null_mut(), 0, &mut start, &mut len);
    // SAFETY: the result is a string literal of the sanitizer's.
    let kind = (!kind.is_null()).then(|| unsafe { CStr::from_ptr(kind) })?;
    let freed = kind == c"heap"
        && Span::new(start, len).contains(address)
        && FREE_STACK?(address, &mut 0, 1, &mut 0) > 0;
    [c"heap", c"stack", c"global"]
        .contains(&kind)
        .then_some(Poisoned { address, freed })
}
