//! What the callers of a hook keep in their registers.

use std::ffi::{c_int, c_void};

type Visit = extern "C" fn(*mut c_void, &mut Vec<u64>) -> c_int;

unsafe extern "C" {
    fn _Unwind_Backtrace(visit: Visit, values: *mut c_void) -> c_int;
    fn _Unwind_GetGR(frame: *mut c_void, register: c_int) -> u64;
}

/// `rbx`, `rbp` and `r12` to `r15`, as DWARF numbers them. A call leaves these as they were.
const PRESERVED: [c_int; 6] = [3, 6, 12, 13, 14, 15];

/// The values that the functions on this thread's stack keep across their calls.
pub fn preserved() -> Vec<u64> {
    extern "C" fn visit(frame: *mut c_void, values: &mut Vec<u64>) -> c_int {
        // SAFETY: the unwinder has just given the frame, and knows these registers in every one.
        values.extend(PRESERVED.map(|it| unsafe { _Unwind_GetGR(frame, it) }));
        0
    }
    let mut values = Vec::new();
    // SAFETY: it only reads this thread's stack, and gives `visit` the values.
    unsafe { _Unwind_Backtrace(visit, (&raw mut values).cast()) };
    values
}
