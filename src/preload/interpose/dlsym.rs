//! Most clients bind by `dlopen` and `dlsym`, which preloaded symbols never see. So `dlsym` is
//! hooked too.
//!
//! What `RTLD_NEXT` and `RTLD_DEFAULT` mean depends on the return address, so a wrapper would
//! change their meaning for everybody. The hook is a stub that picks a target and jumps to it.

use std::ffi::{c_char, c_void};

use super::rebind;
use crate::process::hook::Hook;
use crate::process::{guarded, reentry};
use crate::runtime;
use crate::sys::library::{Dlsym, real_dlsym};

/// # Safety
/// As for `dlsym`.
#[unsafe(no_mangle)]
#[unsafe(naked)]
pub unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // Three pushes keep the arguments and align the stack for the call.
    std::arch::naked_asm!(
        "push rdi", "push rsi", "push rsi",
        "call {pick}",
        "pop rsi", "pop rsi", "pop rdi",
        "jmp rax",
        pick = sym pick,
    )
}

/// Sanitizers get here while they start, before their `malloc` or `strlen` work. For names that
/// are not ours, this calls nothing but `dlvsym`.
unsafe extern "C" fn pick(handle: *mut c_void, name: *const c_char) -> Dlsym {
    if rebind::is_needed() && !reentry::is_nested() {
        guarded(rebind::refresh);
    }
    // Whoever asks for the next definition gets it: ours if it comes before us, else the runtime's.
    // SAFETY: `dlsym` takes a C string.
    if handle != libc::RTLD_NEXT && unsafe { hook_named(name) }.is_some() {
        redirect
    } else {
        real_dlsym()
    }
}

/// # Safety
/// `name` must be a C string, or null.
unsafe fn hook_named(name: *const c_char) -> Option<&'static Hook> {
    let starts_with = |prefix: &[u8]| {
        // SAFETY: no prefix has a NUL but at its end, so this stops within `name`.
        (0..prefix.len()).all(|at| unsafe { *name.add(at) } as u8 == prefix[at])
    };
    for runtime in runtime::ALL {
        if !name.is_null() && starts_with(runtime.prefix.as_bytes()) {
            return runtime
                .hooks()
                .find(|hook| starts_with(hook.name().to_bytes_with_nul()));
        }
    }
    None
}

/// `dlsym`, for the name of a hook.
unsafe extern "C" fn redirect(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the caller passed a C string, and a handle that it vouches for.
    let (hook, ask) = unsafe { (hook_named(name), |handle| real_dlsym()(handle, name)) };
    let Some(hook) = hook else { return ask(handle) };
    let genuine = guarded(|| hook.symbol.exported()).flatten();
    // The program's own question goes last, so that `dlerror` answers for it.
    let found = ask(handle);
    match genuine {
        Some(genuine) if found == genuine.as_ptr() => hook.entry().as_ptr(),
        // Our export must not make a program believe in a runtime, or a function, that is absent.
        None if found == hook.entry().as_ptr() => ask(libc::RTLD_NEXT),
        _ => found,
    }
}
