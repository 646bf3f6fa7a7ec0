//! Exports that mean something to devsan only when a runtime calls them, or that are variadic. Each is a
//! stub that looks at its call and then jumps, so it leaves neither a frame nor a changed register.

use std::ffi::{CStr, CString, c_char, c_void};
use std::os::unix::ffi::OsStrExt;

use super::exec;
use super::libc_functions::next;
use crate::clients;
use crate::process::{self, contained, exit, reentry};
use crate::report::sink;
use crate::runtime::{self, tool};
use crate::stack::module_at;
use crate::sys::library::{self, Address, Cached, Library, real_dlsym};

/// Each function picks the target from the return address, and may take the [`Arguments`] too.
macro_rules! stubs {
    ($($name:ident by $pick:path;)*) => {$(
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        #[allow(non_snake_case)]
        unsafe extern "C" fn $name() {
            // There is room for every register that can hold an argument, which also aligns the stack.
            std::arch::naked_asm!(
                ".cfi_startproc", "sub rsp, 184", ".cfi_adjust_cfa_offset 184",
                ".irp n, 0,1,2,3,4,5,6,7", r"movaps [rsp + 16 * \n], xmm\n", ".endr",
                "mov [rsp + 128], rdi", "mov [rsp + 136], rsi", "mov [rsp + 144], rdx", "mov [rsp + 152], rcx",
                "mov [rsp + 160], r8", "mov [rsp + 168], r9", "mov [rsp + 176], rax",
                "mov rdi, [rsp + 184]", "lea rsi, [rsp + 128]", "call {pick}", "mov r11, rax",
                ".irp n, 0,1,2,3,4,5,6,7", r"movaps xmm\n, [rsp + 16 * \n]", ".endr",
                "mov rdi, [rsp + 128]", "mov rsi, [rsp + 136]", "mov rdx, [rsp + 144]", "mov rcx, [rsp + 152]",
                "mov r8, [rsp + 160]", "mov r9, [rsp + 168]", "mov rax, [rsp + 176]",
                "add rsp, 184", ".cfi_adjust_cfa_offset -184", "jmp r11", ".cfi_endproc",
                pick = sym $pick,
            )
        }
    )*};
}

stubs! {
    abort by pick_abort;
    OnLoad by pick_on_load;
    OnUnload by pick_on_unload;
    execl by pick_execl;
    execlp by pick_execlp;
    execle by pick_execle;
}

/// A stub's saved registers, which its return address and the rest of its arguments follow.
#[repr(transparent)]
struct Arguments(*const *const c_char);

impl Arguments {
    /// # Safety
    /// The call must have had this argument, and only integers and pointers before it.
    unsafe fn nth(&self, index: usize) -> *const c_char {
        // SAFETY: the caller's promise. `rax` and the return address come after six registers.
        unsafe { self.0.add(if index < 6 { index } else { index + 2 }).read() }
    }
}

static EXECS: [(Cached, &str); 3] = [
    (Cached::new(), "execl\0"),
    (Cached::new(), "execlp\0"),
    (Cached::new(), "execle\0"),
];

/// Looks them up now, as they are called after `vfork`.
pub fn find_execs() -> [Address; 3] {
    EXECS.each_ref().map(|(known, name)| next(known, name))
}

extern "C" fn pick_execl(_: usize, arguments: Arguments) -> Address {
    // SAFETY: the first argument is the program.
    unsafe { exec::becoming(arguments.nth(0), exec::own()) };
    find_execs()[0]
}

extern "C" fn pick_execlp(caller: usize, arguments: Arguments) -> Address {
    pick_execl(caller, arguments);
    find_execs()[1]
}

extern "C" fn pick_execle(_: usize, arguments: Arguments) -> Address {
    // SAFETY: the program's arguments end with a null pointer, and its environment follows that.
    unsafe {
        let count = (1..)
            .take_while(|&index| !arguments.nth(index).is_null())
            .count();
        exec::becoming(arguments.nth(0), arguments.nth(count + 2).cast());
    }
    find_execs()[2]
}

/// Looks `abort` up now, as it may be called in a signal handler.
pub fn start() -> Address {
    static ABORT: Cached = Cached::new();
    // SAFETY: the C library is never unloaded.
    let own = || unsafe {
        library::find(
            libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY),
            c"abort",
        )
    };
    ABORT
        .get(|| library::next(c"abort").or_else(own))
        .expect("the C library has it")
}

extern "C" fn pick_abort(caller: usize) -> Address {
    if reentry::is_waiting() {
        // The return address of a call that never returns may lie just past its function.
        contained(|| module_at(caller - 1).map(runtime::driver_aborts));
    }
    if sink::has_found()
        && !reentry::is_in_devsan()
        && contained(is_runtime_giving_up) == Some(true)
    {
        exit::in_place_of_abort();
    }
    start()
}

/// Whether the abort that this thread is making is SYCL's or OpenMP's answer to an error.
fn is_runtime_giving_up() -> bool {
    static CXX: Library = Library::new("libstdc++");
    /// `std::type_info`.
    #[repr(C)]
    struct TypeInfo(usize, *const c_char);
    // An exception that met `noexcept` has left its frames behind.
    // SAFETY: that is the function's type, and a type's name is a C string.
    let is_sycls =
        CXX.find(c"__cxa_current_exception_type")
            .is_some_and(|current| unsafe {
                let thrown = std::mem::transmute::<
                    Address,
                    extern "C" fn() -> Option<&'static TypeInfo>,
                >(current)();
                thrown.is_some_and(|thrown| {
                    CStr::from_ptr(thrown.1).to_bytes().starts_with(b"N4sycl")
                })
            });
    is_sycls || clients::stops_at_errors(process::call(&"abort").site().stack)
}

extern "C" fn pick_on_load(caller: usize) -> *const () {
    pick_tool_function(c"OnLoad", tool::on_load as _, caller)
}

extern "C" fn pick_on_unload(caller: usize) -> *const () {
    pick_tool_function(c"OnUnload", tool::on_unload as _, caller)
}

/// ROCr finds its tools' functions by these plain names, which a program may well have for its own.
fn pick_tool_function(name: &CStr, ours: *const (), caller: usize) -> *const () {
    extern "C" fn absent() -> usize {
        0
    }
    let pick = || match is_rocr(caller) {
        true => Some(ours),
        false => Some(programs_own(name, caller)?.as_ptr().cast_const().cast()),
    };
    contained(pick).flatten().unwrap_or(absent as _)
}

fn is_rocr(caller: usize) -> bool {
    module_at(caller).is_some_and(tool::is_rocr)
}

/// What the loader would have given the code at `caller` for `name`, were devsan not there.
fn programs_own(name: &CStr, caller: usize) -> Option<Address> {
    library::next(name).or_else(|| {
        let path = CString::new(module_at(caller)?.path.as_os_str().as_bytes()).ok()?;
        // SAFETY: nothing is loaded, and the caller's own module stays while it is running.
        unsafe {
            let module = Address::new(libc::dlopen(
                path.as_ptr(),
                libc::RTLD_LAZY | libc::RTLD_NOLOAD,
            ))?;
            let found = library::find(module.as_ptr(), name);
            libc::dlclose(module.as_ptr());
            found.filter(|&address| !is_ours(address.as_ptr()))
        }
    })
}

fn is_ours(address: *mut c_void) -> bool {
    module_at(address.addr()).is_some_and(|module| module.is_devsan())
}

/// `dlsym`, for the name of a tool's function.
///
/// # Safety
/// The arguments must be valid for `dlsym`.
pub unsafe extern "C" fn find_tool_function(
    handle: *mut c_void,
    name: *const c_char,
    caller: usize,
) -> *mut c_void {
    // SAFETY: the caller's promise.
    let (name, ask) = unsafe { (CStr::from_ptr(name), |handle| real_dlsym()(handle, name)) };
    let found = ask(handle);
    let hidden =
        contained(|| (is_ours(found) && !is_rocr(caller)).then(|| programs_own(name, caller)));
    match hidden.flatten() {
        Some(Some(own)) => own.as_ptr(),
        // This fails, so that `dlerror` has something to say.
        Some(None) => ask(libc::RTLD_NEXT),
        None => ask(handle),
    }
}
