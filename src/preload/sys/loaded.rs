//! A loaded module, as something to change.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use libc::{Elf64_Phdr, RTLD_LAZY, RTLD_NOLOAD, dl_phdr_info};

use crate::sys::Lock;
use crate::sys::library::{Library, each_module};
use crate::sys::linkage::{self, Export, Linkage};

const PAGE: usize = devsan_shadow::PAGE as usize;

/// The start of `struct link_map`.
#[repr(C)]
struct LinkMap {
    bias: usize,
    name: *const c_char,
    dynamic: usize,
}

pub struct Module {
    /// Empty for the executable.
    pub name: CString,
    pub linkage: Linkage,
    pub handle: *mut c_void,
    segments: Vec<Elf64_Phdr>,
    /// The pages that the loader made read-only when it was done.
    pub sealed: Range<usize>,
}

/// Takes a reference to a module that is loaded. The executable has no name.
pub fn pin(name: &CStr) -> Option<*mut c_void> {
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

/// How many modules the process has ever loaded.
pub fn ever_loaded() -> u64 {
    let mut count = 0;
    each_module(|_, info| {
        count = info.dlpi_adds;
        false
    });
    count
}

/// Where this library is loaded.
pub fn own_bias() -> usize {
    unsafe extern "C" {
        /// The linker's name for this library's first byte.
        static __ehdr_start: u8;
    }
    (&raw const __ehdr_start).addr()
}

impl Module {
    /// In the order of loading. Nothing keeps them loaded.
    pub fn all() -> Vec<Self> {
        let mut modules = Vec::new();
        each_module(|name, info| {
            modules.extend(Self::new(name, info));
            true
        });
        modules
    }

    /// In the order of loading. Each stays loaded for as long as it lives.
    pub fn all_pinned() -> Vec<Self> {
        let mut modules = Self::all();
        // This waits for a module that another thread is still loading.
        modules.retain_mut(|module| {
            module.handle = pin(&module.name).unwrap_or_default();
            !module.handle.is_null() && module.is_current()
        });
        modules
    }

    fn new(name: &CStr, info: &dl_phdr_info) -> Option<Self> {
        let (headers, linkage) = (linkage::headers(info), Linkage::of(info)?);
        let of_kind = |kind| headers.iter().filter(move |it| it.p_type == kind);
        let relro = of_kind(libc::PT_GNU_RELRO).next();
        let relro = relro.map_or(0..0, |it| range(linkage, it));
        Some(Self {
            name: name.into(),
            linkage,
            handle: std::ptr::null_mut(),
            segments: of_kind(libc::PT_LOAD).copied().collect(),
            sealed: relro.start / PAGE * PAGE..relro.end / PAGE * PAGE,
        })
    }

    /// Whether it is still the module that goes by its name.
    fn is_current(&self) -> bool {
        let mut map: *const LinkMap = std::ptr::null();
        // SAFETY: the handle is pinned, and this request stores one pointer to its record.
        unsafe {
            libc::dlinfo(self.handle, libc::RTLD_DI_LINKMAP, (&raw mut map).cast()) == 0
                && ((*map).bias, (*map).dynamic) == (self.linkage.bias, self.linkage.dynamic)
        }
    }

    pub fn is_devsan(&self) -> bool {
        self.linkage.bias == own_bias()
    }

    pub fn is_at(&self, stem: &'static str) -> bool {
        Library::new(stem).is_at(&self.name)
    }

    pub fn exports(&self) -> impl Iterator<Item = Export<'_>> {
        // SAFETY: it is pinned, or else the loader is at work in this thread.
        unsafe { self.linkage.exports() }
    }

    /// Its writable segments, each with no more than `most_zeroed` of the bytes that start as zeroes.
    pub fn data(&self, most_zeroed: usize) -> impl Iterator<Item = Range<usize>> {
        let writable = self
            .segments
            .iter()
            .filter(|it| it.p_flags & libc::PF_W != 0);
        writable.map(move |segment| {
            let Range { start, end } = range(self.linkage, segment);
            start..end.min(start + segment.p_filesz as usize + most_zeroed)
        })
    }

    /// Stores a word, whatever the protection of its page. Returns whether that was allowed.
    ///
    /// # Safety
    /// The module must work as well with the new word as with the old.
    pub unsafe fn write(&self, slot: usize, value: usize) -> bool {
        /// Two threads may be at work on one page.
        static UNSEALING: Lock<()> = Lock::new(());

        let mut segments = self.segments.iter();
        let segment = segments.find(|it| range(self.linkage, it).contains(&slot));
        let Some(flags) = segment
            .filter(|_| slot.is_multiple_of(8))
            .map(|it| it.p_flags)
        else {
            return false;
        };
        let is_open = flags & libc::PF_W != 0 && !self.sealed.contains(&slot);
        let usual = match flags & libc::PF_X {
            0 => libc::PROT_READ,
            _ => libc::PROT_READ | libc::PROT_EXEC,
        };
        let _unsealing = UNSEALING.lock();
        // SAFETY: the slot is aligned and mapped, and its page gets back the protection it had.
        unsafe {
            let protect = |protection: c_int| {
                is_open || libc::mprotect((slot / PAGE * PAGE) as _, PAGE, protection) == 0
            };
            let slot = AtomicUsize::from_ptr(slot as *mut usize);
            if slot.load(Ordering::Relaxed) == value {
                return true;
            }
            protect(usual | libc::PROT_WRITE) && {
                slot.store(value, Ordering::Release);
                protect(usual)
            }
        }
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        if !self.handle.is_null() {
            // SAFETY: this gives back the reference that `pin` took.
            unsafe { libc::dlclose(self.handle) };
        }
    }
}

fn range(linkage: Linkage, segment: &Elf64_Phdr) -> Range<usize> {
    let start = linkage.bias.wrapping_add(segment.p_vaddr as usize);
    start..start + segment.p_memsz as usize
}
