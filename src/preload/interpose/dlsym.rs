//! Most clients bind by `dlopen` and `dlsym`, which preloaded symbols never see. So `dlsym` is
//! hooked too.
//!
//! What `RTLD_NEXT` and `RTLD_DEFAULT` mean depends on the return address, so a wrapper would
//! change their meaning for everybody. The hook is a stub that picks a target and jumps to it.

use std::ffi::{CStr, CString, c_char, c_void};
use std::os::unix::ffi::OsStrExt;

use super::{by_caller, rebind};
use crate::process::hook::Hook;
use crate::process::{contained, reentry};
use crate::runtime::{self, Runtime, nvrtc};
use crate::stack::module_at;
use crate::sys::library::real_dlsym;
use crate::{clients, options};

/// # Safety
/// The arguments must be valid for the C library's `dlsym`.
#[unsafe(no_mangle)]
#[unsafe(naked)]
pub unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // Three pushes keep the arguments and align the stack for the call. The target gets the return
    // address as a third argument.
    std::arch::naked_asm!(
        "push rdi", "push rsi", "push rsi",
        "call {pick}",
        "pop rsi", "pop rsi", "pop rdi",
        "mov rdx, [rsp]",
        "jmp rax",
        pick = sym pick,
    )
}

/// Sanitizers get here while they start, before their `malloc` or `strlen` work. For names that
/// are not ours, this calls nothing but `dlvsym`.
unsafe extern "C" fn pick(handle: *mut c_void, name: *const c_char) -> *const () {
    if rebind::is_needed() && !reentry::is_nested() {
        contained(rebind::refresh);
    }
    // SAFETY: `dlsym` takes a C string.
    unsafe {
        match (runtime_of(name), hook_named(name)) {
            // Whoever asks for the next definition gets it: ours if it comes before us, else the runtime's.
            (_, Some(_)) if handle != libc::RTLD_NEXT => return redirect as _,
            (Some(runtime), None) if !reentry::is_nested() => {
                contained(|| runtime.note_lookup(CStr::from_ptr(name)));
            }
            _ if handle != libc::RTLD_NEXT
                && (starts_with(name, b"OnLoad\0") || starts_with(name, b"OnUnload\0")) =>
            {
                return by_caller::find_tool_function as _;
            }
            _ if ![libc::RTLD_NEXT, libc::RTLD_DEFAULT].contains(&handle)
                && starts_with(name, nvrtc::COMPILE.to_bytes_with_nul()) =>
            {
                return find_compiler as _;
            }
            _ if starts_with(name, b"PyInit_") => clients::python::extension_is_loading(),
            _ => {}
        }
    }
    real_dlsym() as _
}

/// # Safety
/// `name` must be a C string or null, and `prefix` have no NUL but at its end.
unsafe fn starts_with(name: *const c_char, prefix: &[u8]) -> bool {
    // SAFETY: by the caller's promise, this stops within `name`.
    !name.is_null() && (0..prefix.len()).all(|at| unsafe { *name.add(at) } as u8 == prefix[at])
}

/// # Safety
/// `name` must be a C string, or null.
unsafe fn runtime_of(name: *const c_char) -> Option<&'static Runtime> {
    // SAFETY: the caller's promise.
    runtime::ALL
        .into_iter()
        .find(|runtime| unsafe { starts_with(name, runtime.prefix.as_bytes()) })
}

/// # Safety
/// `name` must be a C string, or null.
unsafe fn hook_named(name: *const c_char) -> Option<&'static Hook> {
    // SAFETY: the caller's promise.
    unsafe {
        runtime_of(name)?
            .hooks()
            .find(|hook| starts_with(name, hook.name().to_bytes_with_nul()))
    }
}

/// `dlsym`, for the name of a hook.
unsafe extern "C" fn redirect(
    handle: *mut c_void,
    name: *const c_char,
    caller: usize,
) -> *mut c_void {
    // SAFETY: the caller passed a C string, and a handle that it vouches for.
    let (hook, ask) = unsafe { (hook_named(name), |handle| real_dlsym()(handle, name)) };
    let Some(hook) = hook else { return ask(handle) };
    let genuine = contained(|| hook.symbol.exported()).flatten();
    // CUDA's bindings look up every function, and its handles need no foresight.
    if hook.name() == c"zeMemGetIpcHandle" {
        contained(|| {
            let path = CString::new(module_at(caller)?.path.as_os_str().as_bytes()).ok()?;
            clients::sharing::note_import(&path, hook.name());
            Some(())
        });
    }
    // The program's own question goes last, so that `dlerror` answers for it.
    let found = ask(handle);
    match genuine {
        Some(genuine) if found == genuine.as_ptr() => hook.entry().as_ptr(),
        // Our export must not make a program believe in a runtime, or a function, that is absent.
        None if found == hook.entry().as_ptr() => ask(libc::RTLD_NEXT),
        _ => found,
    }
}

/// `dlsym`, for the function that compiles CUDA as the program runs.
unsafe extern "C" fn find_compiler(
    handle: *mut c_void,
    name: *const c_char,
    caller: usize,
) -> *mut c_void {
    let is_checked = contained(|| {
        let is_librarys = module_at(caller)
            .is_some_and(|module| clients::is_self_contained(&module.path.to_string_lossy()));
        options::get().checks_kernels() && !is_librarys
    });
    // SAFETY: the caller passed a C string, and a handle that it vouches for.
    let found = unsafe { real_dlsym()(handle, name) };
    if is_checked == Some(true) {
        nvrtc::with_line_information(found)
    } else {
        found
    }
}
