//! Getting in front of the runtime without having been preloaded.
//!
//! The loader gives a name to the first module that defines it. That is not devsan if the Rust API
//! opened it, or if it was linked after the runtime or into a library. Then the addresses that the
//! loader wrote into other modules are replaced by the ones that a preload would have given.

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::report::sink;
use crate::runtime;
use crate::stack::module_at;
use crate::sys::library::{self, Library, each_module};
use crate::sys::linkage::Import;
use crate::sys::loaded::{Module, ever_loaded, own_bias, pin};

/// This library's own handle, if it has to rebind.
static OWN: OnceLock<usize> = OnceLock::new();
/// How many modules had ever been loaded when all of them were last rebound.
static REBOUND: AtomicU64 = AtomicU64::new(0);

/// Returns whether it is needed.
pub(super) fn start() -> bool {
    if is_displaced()
        && let Some(own) = pin(c"libdevsan.so")
    {
        OWN.get_or_init(|| own as usize);
    }
    is_needed()
}

pub(super) fn is_needed() -> bool {
    OWN.get().is_some()
}

/// Whether libc or a runtime comes before devsan. Another tool that does is left in its place.
fn is_displaced() -> bool {
    static WITH_DLSYM: [Library; 2] = [Library::new("libc"), Library::new("libdl")];
    let mut displaced = false;
    each_module(|name, info| {
        let mut rivals = runtime::ALL.iter().map(|it| it.library).chain(&WITH_DLSYM);
        displaced = rivals.any(|library| library.is_at(name));
        !displaced && info.dlpi_addr as usize != own_bias()
    });
    displaced
}

/// Rebinds the modules that are new. Nothing announces them, so this is called when they are
/// likely: at each `dlsym` and each scope.
pub fn refresh() {
    let Some(&own) = OWN.get() else { return };
    let loaded = ever_loaded();
    if loaded == REBOUND.load(Ordering::Acquire) {
        return;
    }
    for module in Module::all_pinned() {
        if module.handle as usize != own {
            // SAFETY: it is this library's handle.
            unsafe { rebind(&module, own as *mut c_void) };
        }
    }
    REBOUND.store(loaded, Ordering::Release);
}

/// # Safety
/// `own` must be this library's handle.
unsafe fn rebind(module: &Module, own: *mut c_void) {
    // SAFETY: the caller's promise, and each slot is one that the loader has filled in.
    unsafe {
        module.linkage.each_import(|import| {
            let Import {
                name,
                slot,
                is_data,
                ..
            } = import;
            // A pointer in a variable is the program's to change.
            if (!is_data || module.sealed.contains(&slot))
                && let Some(ours) = export(own, name)
                && !module.write(slot, ours)
            {
                sink::warn(format_args!(
                    "cannot catch {name:?} in {:?}; preload devsan to have it checked",
                    module.name
                ));
            }
        });
    }
}

/// The function that this library exports as `name`.
///
/// # Safety
/// `own` must be this library's handle.
unsafe fn export(own: *mut c_void, name: &CStr) -> Option<usize> {
    let prefixes = runtime::ALL.iter().map(|runtime| runtime.prefix);
    prefixes
        .chain(["devsan_", "dlsym", "_exit", "_Exit", "dup", "freopen"])
        .find(|prefix| name.to_bytes().starts_with(prefix.as_bytes()))?;
    // SAFETY: the caller's promise.
    let address = unsafe { library::find(own, name) }?.as_ptr() as usize;
    module_at(address)?.is_devsan().then_some(address)
}
