//! Runs `frameworks.py` in the program's interpreter, for what no variable or symbol can reach.
//!
//! The moment is when the interpreter looks up the entry point of its first extension module, or
//! of CuPy's or Numba's first if the pools stay on. It
//! is running by then and holds its lock, and no framework can have got far. An audit hook would be
//! earlier, but one that is added before the interpreter starts makes `python -X dev` crash.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::options::{self, Pools};
use crate::stack;
use crate::sys::weak;

/// What its frames show as their file.
pub const FILE: &str = "<devsan>";
const SOURCE: &str = include_str!("frameworks.py");
/// `Py_file_input`.
const STATEMENTS: c_int = 257;

type Object = usize;

weak!(COMPILE = "Py_CompileString": unsafe extern "C" fn(*const u8, *const u8, c_int) -> Object);
weak!(RUN_AS_MODULE = "PyImport_ExecCodeModule": unsafe extern "C" fn(*const c_char, Object) -> Object);
weak!(PRINT_ERROR = "PyErr_Print": unsafe extern "C" fn());

static IS_DUE: AtomicBool = AtomicBool::new(false);
static HAS_BEEN_DUE: AtomicBool = AtomicBool::new(false);

pub(super) fn await_interpreter() {
    if !HAS_BEEN_DUE.swap(true, Relaxed) {
        IS_DUE.store(COMPILE.is_some(), Relaxed);
    }
}

/// A name that starts with `PyInit_` is being looked up.
pub fn extension_is_loading() {
    const NAME: &CStr = c"_devsan_frameworks";
    let (Some(compile), Some(run), Some(print_error)) = (COMPILE, RUN_AS_MODULE, PRINT_ERROR)
    else {
        return;
    };
    if IS_DUE.load(Relaxed) && stack::is_running_python() && IS_DUE.swap(false, Relaxed) {
        let options = options::get();
        let settings = [
            options.pools == Pools::Off,
            options.track_arrays,
            options.checks_kernels(),
        ];
        let source = format!("{SOURCE}start(*{:?})\0", settings.map(u8::from));
        // SAFETY: this thread holds the interpreter's lock, and the strings end in a NUL. The code
        // and the module are meant to last.
        unsafe {
            let code = compile(source.as_ptr(), format!("{FILE}\0").as_ptr(), STATEMENTS);
            if code == 0 || run(NAME.as_ptr(), code) == 0 {
                print_error();
            }
        }
    }
}
