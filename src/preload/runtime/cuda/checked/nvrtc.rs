//! Code that is compiled as the program runs. A cubin has its PTX only if it has line information.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use crate::sys::In;

type Compile = unsafe extern "C" fn(*mut c_void, c_int, *const *const c_char) -> c_int;

pub const COMPILE: &CStr = c"nvrtcCompileProgram";

/// With any of these, the compiler adds line information by itself, or makes no cubin.
const RIVALS: [&CStr; 6] = [
    c"-lineinfo",
    c"--generate-line-info",
    c"-G",
    c"--device-debug",
    c"-dlto",
    c"--dlink-time-opt",
];

static REAL: OnceLock<usize> = OnceLock::new();

/// What to hand out for the function that `dlsym` has found. A second version of the compiler is left as it is.
pub fn with_line_information(found: *mut c_void) -> *mut c_void {
    let is_first = !found.is_null() && *REAL.get_or_init(|| found as usize) == found as usize;
    if is_first {
        compile as Compile as _
    } else {
        found
    }
}

unsafe extern "C" fn compile(
    program: *mut c_void,
    count: c_int,
    options: *const *const c_char,
) -> c_int {
    // SAFETY: this is handed out only once that is the compiler's function, which takes `count` strings.
    unsafe {
        let real = std::mem::transmute::<usize, Compile>(*REAL.wait());
        let given = In::from_raw(options).array(count);
        let is_rival =
            |&option: &*const c_char| option.is_null() || RIVALS.contains(&CStr::from_ptr(option));
        if given.len() != count as usize || given.iter().any(is_rival) {
            return real(program, count, options);
        }
        real(
            program,
            count + 1,
            [given, &[RIVALS[0].as_ptr()]].concat().as_ptr(),
        )
    }
}
