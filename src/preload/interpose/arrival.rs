//! Looks at each module that the loader brings in, before its constructors run.
//!
//! The `_init` of every module calls `__gmon_start__`, if anyone defines that. `dlopen` cannot be
//! wrapped for the purpose, since it searches the `RUNPATH` of its caller.

use std::ffi::CStr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::allocators::{frees, torch};
use crate::sys::linkage::Import;
use crate::sys::loaded::{Module, ever_loaded};
use crate::{clients, runtime};

#[unsafe(no_mangle)]
extern "C" fn __gmon_start__() {
    look_at_new_modules();
}

/// This may come before devsan's own constructor. The loader is at work in this thread, so no module
/// is unmapped meanwhile.
pub(super) fn look_at_new_modules() {
    static SEEN: AtomicU64 = AtomicU64::new(0);
    // A library that needs no C library, such as ICU's data, starts before there is an environment. Options that
    // were read then would all be defaults.
    if SEEN.load(Relaxed) == 0 && !crate::sys::has_environment() {
        return;
    }
    let loaded = ever_loaded();
    let new = loaded.saturating_sub(SEEN.swap(loaded, Relaxed));
    if new > 0 {
        look_at_last(new as usize);
    }
    torch::watch_if_ready();
}

fn look_at_last(count: usize) {
    let all = Module::all();
    for module in all
        .iter()
        .rev()
        .take(count)
        .filter(|module| !module.is_devsan())
    {
        clients::note_module(&module.name, |name| {
            let mut is_imported = false;
            // SAFETY: the module is mapped.
            unsafe {
                module
                    .linkage
                    .each_import(|import| is_imported |= import.name == name)
            };
            is_imported
        });
        torch::note_module(module);
        let visit = |import: Import| {
            clients::sharing::note_import(&module.name, import.name);
            frees::note_import(module, &import, &all);
            if import.is_weak && is_only_a_hook(import.name, &all) {
                // SAFETY: null is what the loader would have stored without devsan.
                unsafe { module.write(import.slot, 0) };
            }
        };
        // SAFETY: the module is mapped.
        unsafe { module.linkage.each_import(visit) };
    }
}

/// Whether devsan alone defines this function of a runtime. A program that tests a weak reference to
/// one would take the runtime for present.
fn is_only_a_hook(name: &CStr, all: &[Module]) -> bool {
    let is_runtimes = runtime::ALL
        .iter()
        .any(|runtime| name.to_bytes().starts_with(runtime.prefix.as_bytes()));
    let defines = |module: &&Module| module.exports().any(|export| export.name == name);
    is_runtimes && all.iter().filter(defines).map(Module::is_devsan).eq([true])
}
