//! Getting in front of the runtime without having been preloaded.
//!
//! The loader gives a name to the first module that defines it. That is not devsan if the Rust API
//! opened it, or if it was linked after the runtime or into a library. Then the addresses that the
//! loader wrote into other modules are replaced by the ones that a preload would have given.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use libc::{RTLD_LAZY, RTLD_NOLOAD, dl_phdr_info};

use crate::report::sink;
use crate::runtime;
use crate::stack::module_at;
use crate::sys::Lock;
use crate::sys::library::{self, Library, each_module};
use crate::sys::linkage::{self, Import, Linkage};

const PAGE: usize = 4096;

/// The start of `struct link_map`.
#[repr(C)]
struct LinkMap {
    bias: usize,
    name: *const c_char,
    dynamic: usize,
}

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
    unsafe extern "C" {
        /// The linker's name for this library's first byte.
        static __ehdr_start: u8;
    }
    static WITH_DLSYM: [Library; 2] = [Library::new("libc"), Library::new("libdl")];
    let mut displaced = false;
    each_module(|name, info| {
        let mut rivals = runtime::ALL.iter().map(|it| it.library).chain(&WITH_DLSYM);
        displaced = rivals.any(|library| library.is_at(name));
        !displaced && info.dlpi_addr as usize != &raw const __ehdr_start as usize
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
    for module in modules() {
        // This waits for a module that another thread is still loading, and then keeps it.
        let Some(handle) = pin(&module.name) else {
            continue;
        };
        if handle as usize != own && module.is(handle) {
            // SAFETY: the module is wholly loaded, and pinned.
            unsafe { module.rebind(own as *mut c_void) };
        }
        // SAFETY: this gives back the reference that `pin` took.
        unsafe { libc::dlclose(handle) };
    }
    REBOUND.store(loaded, Ordering::Release);
}

/// The executable has no name.
fn pin(name: &CStr) -> Option<*mut c_void> {
    let name = if name.is_empty() {
        std::ptr::null()
    } else {
        name.as_ptr()
    };
    // SAFETY: with `RTLD_NOLOAD` nothing is loaded. A miss leaves nothing for `dlerror`.
    unsafe {
        let handle = libc::dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
        if handle.is_null() {
            libc::dlerror();
        }
        (!handle.is_null()).then_some(handle)
    }
}

fn ever_loaded() -> u64 {
    let mut count = 0;
    each_module(|_, info| {
        count = info.dlpi_adds;
        false
    });
    count
}

fn modules() -> Vec<Module> {
    let mut modules = Vec::new();
    each_module(|name, info| {
        modules.extend(Module::new(name, info));
        true
    });
    modules
}

struct Module {
    name: CString,
    linkage: Linkage,
    writable: Vec<Range<usize>>,
    /// The pages of those that the loader made read-only when it was done.
    sealed: Range<usize>,
}

impl Module {
    fn new(name: &CStr, info: &dl_phdr_info) -> Option<Self> {
        let (headers, bias) = (linkage::headers(info), info.dlpi_addr as usize);
        let segments = |kind, flags| {
            let wanted =
                move |it: &&libc::Elf64_Phdr| it.p_type == kind && it.p_flags & flags == flags;
            headers.iter().filter(wanted).map(|it| {
                let start = bias + it.p_vaddr as usize;
                start..start + it.p_memsz as usize
            })
        };
        let relro = segments(libc::PT_GNU_RELRO, 0).next().unwrap_or_default();
        Some(Self {
            name: name.into(),
            linkage: Linkage::of(info)?,
            writable: segments(libc::PT_LOAD, libc::PF_W).collect(),
            sealed: relro.start / PAGE * PAGE..relro.end / PAGE * PAGE,
        })
    }

    /// Whether it is still the module that goes by its name.
    fn is(&self, handle: *mut c_void) -> bool {
        let mut map: *const LinkMap = std::ptr::null();
        // SAFETY: the handle is pinned, and this request stores one pointer to its record.
        unsafe {
            libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut map).cast()) == 0
                && ((*map).bias, (*map).dynamic) == (self.linkage.bias, self.linkage.dynamic)
        }
    }

    /// # Safety
    /// The module must be wholly loaded, and stay so. `own` must be this library's handle.
    unsafe fn rebind(&self, own: *mut c_void) {
        // SAFETY: the caller's promise, and each slot is one that the loader has filled in.
        unsafe {
            self.linkage.each_import(
                |Import {
                     name,
                     slot,
                     is_data,
                 }| {
                    // A pointer in a variable is the program's to change.
                    if (!is_data || self.sealed.contains(&slot))
                        && let Some(ours) = export(own, name)
                        && !self.write(slot, ours)
                    {
                        sink::warn(format_args!(
                            "cannot catch {name:?} in {:?}; preload devsan to have it checked",
                            self.name
                        ));
                    }
                },
            );
        }
    }

    /// # Safety
    /// `slot` must be where this module keeps the address of a function that `value` stands for.
    unsafe fn write(&self, slot: usize, value: usize) -> bool {
        /// Two threads may be at work on one page.
        static UNSEALING: Lock<()> = Lock::new(());

        if !slot.is_multiple_of(8) || !self.writable.iter().any(|it| it.contains(&slot)) {
            return false;
        }
        let _unsealing = UNSEALING.lock();
        // SAFETY: the slot is aligned and mapped, and its page gets back the protection it had.
        unsafe {
            let protect = |protection: c_int| {
                !self.sealed.contains(&slot)
                    || libc::mprotect((slot / PAGE * PAGE) as *mut c_void, PAGE, protection) == 0
            };
            let slot = AtomicUsize::from_ptr(slot as *mut usize);
            if slot.load(Ordering::Relaxed) == value {
                return true;
            }
            protect(libc::PROT_READ | libc::PROT_WRITE) && {
                slot.store(value, Ordering::Release);
                protect(libc::PROT_READ)
            }
        }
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
