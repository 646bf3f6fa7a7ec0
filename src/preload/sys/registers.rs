//! What the callers of a hook keep in their registers.

use std::ffi::{c_int, c_void};

type Each<'a> = &'a mut dyn FnMut(*mut c_void) -> bool;
type Visit = extern "C" fn(*mut c_void, &mut Each) -> c_int;

unsafe extern "C" {
    fn _Unwind_Backtrace(visit: Visit, each: *mut c_void) -> c_int;
    fn _Unwind_GetGR(frame: *mut c_void, register: c_int) -> u64;
    fn _Unwind_GetCFA(frame: *mut c_void) -> u64;
    fn _Unwind_GetIPInfo(frame: *mut c_void, is_interrupted: &mut c_int) -> usize;
    fn _Unwind_GetIP(frame: *mut c_void) -> usize;
}

/// `rbx`, `rbp` and `r12` to `r15`, as DWARF numbers them. A call leaves these as they were.
const PRESERVED: [c_int; 6] = [3, 6, 12, 13, 14, 15];

/// The values that the functions on this thread's stack keep across their calls.
pub fn preserved() -> Vec<u64> {
    let mut values = Vec::new();
    each_frame(&mut |frame| {
        // SAFETY: the unwinder has just given the frame, and knows these registers in every one.
        values.extend(PRESERVED.map(|it| unsafe { _Unwind_GetGR(frame, it) }));
        true
    });
    values
}

/// The stack pointer, and those values, of the innermost function whose code `is_wanted`.
pub fn of_innermost(is_wanted: impl Fn(usize) -> bool) -> Option<(u64, Vec<u64>)> {
    let mut found = None;
    // SAFETY: the unwinder gives each frame, and knows these registers in every one.
    each_frame(&mut |frame| unsafe {
        if _Unwind_GetIP(frame).checked_sub(1).is_some_and(&is_wanted) {
            let values = PRESERVED.map(|it| _Unwind_GetGR(frame, it));
            found = Some((_Unwind_GetCFA(frame), values.into()));
        }
        found.is_none()
    });
    found
}

/// Whether a signal has interrupted a function on this thread's stack.
pub fn is_in_signal_handler() -> bool {
    let mut is_interrupted = 0;
    each_frame(&mut |frame| {
        // SAFETY: the unwinder has just given the frame.
        unsafe { _Unwind_GetIPInfo(frame, &mut is_interrupted) };
        is_interrupted == 0
    });
    is_interrupted != 0
}

/// Innermost first, while `each` returns `true`.
fn each_frame(mut each: Each) {
    extern "C" fn visit(frame: *mut c_void, each: &mut Each) -> c_int {
        c_int::from(!each(frame))
    }
    // SAFETY: it only reads this thread's stack, and gives `visit` the closure.
    unsafe { _Unwind_Backtrace(visit, (&raw mut each).cast()) };
}
