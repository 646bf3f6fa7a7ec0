//! Asks the dynamic loader where a module lies.

use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;
use std::ops::Range;

use crate::sys::library::each_module_despite_locks;
use crate::sys::{define_hidden, linkage, weak};

const PAGE: usize = devsan_shadow::PAGE as usize;

/// The loader's own record of a module, good for as long as the module is loaded.
pub struct Mapping {
    pub range: Range<usize>,
    pub bias: usize,
    name: *const c_char,
    /// The address of its index of unwind tables, or 0.
    frame_index: usize,
}

/// glibc's `struct dl_find_object`.
#[repr(C)]
struct FoundObject {
    flags: u64,
    start: usize,
    end: usize,
    link_map: *const LinkMap,
    frame_index: usize,
    rest: [u64; 7],
}

/// The start of glibc's `struct link_map`.
#[repr(C)]
struct LinkMap {
    bias: usize,
    name: *const c_char,
}

weak!(FIND_OBJECT = "__real__dl_find_object": unsafe extern "C" fn(usize, *mut FoundObject) -> c_int);

/// From a module's first page to the end of its last segment.
fn range_of(headers: &[libc::Elf64_Phdr], bias: usize) -> Option<Range<usize>> {
    let mut segments = headers
        .iter()
        .filter(|header| header.p_type == libc::PT_LOAD);
    let first = segments.next()?;
    let last = segments.next_back().unwrap_or(first);
    let start = bias.wrapping_add(first.p_vaddr as usize) & !(PAGE - 1);
    Some(start..bias.wrapping_add((last.p_vaddr + last.p_memsz) as usize))
}

impl Mapping {
    pub fn at(address: usize) -> Option<Self> {
        let Some(find_object) = FIND_OBJECT else {
            return Self::search(address);
        };
        let mut found = MaybeUninit::uninit();
        let found = found.as_mut_ptr();
        // SAFETY: on success these fields are written, and the link map is the module's.
        let mut mapping = unsafe {
            (find_object(address, found) == 0).then(|| Self {
                range: (*found).start..(*found).end,
                bias: (*(*found).link_map).bias,
                name: (*(*found).link_map).name,
                frame_index: (*found).frame_index,
            })?
        };
        // Of an executable with a gap between its segments, glibc gives only the segment that has the address.
        if mapping.name().is_empty() {
            // SAFETY: the auxiliary vector describes the executable's program headers, which stay mapped.
            let headers = unsafe {
                let [first, count] =
                    [libc::AT_PHDR, libc::AT_PHNUM].map(|entry| libc::getauxval(entry) as usize);
                std::slice::from_raw_parts(first as *const _, count)
            };
            let whole = range_of(headers, mapping.bias).filter(|whole| whole.contains(&address));
            mapping.range = whole.unwrap_or(mapping.range);
        }
        Some(mapping)
    }

    /// The slow way, under the loader's lock, for a glibc before 2.35.
    pub fn search(address: usize) -> Option<Self> {
        let mut found = None;
        each_module_despite_locks(|name, info| {
            let (headers, bias) = (linkage::headers(info), info.dlpi_addr as usize);
            let frame_index = headers
                .iter()
                .find(|header| header.p_type == libc::PT_GNU_EH_FRAME)
                .map_or(0, |header| bias.wrapping_add(header.p_vaddr as usize));
            found = range_of(headers, bias)
                .filter(|range| range.contains(&address))
                .map(|range| Self {
                    range,
                    bias,
                    name: name.as_ptr(),
                    frame_index,
                });
            found.is_none()
        });
        found
    }

    pub fn name(&self) -> &CStr {
        // SAFETY: every loaded module has a name, if an empty one.
        unsafe { CStr::from_ptr(self.name) }
    }

    pub fn first_page(&self) -> &[u8] {
        // SAFETY: a module starts with a whole page that is readable and that nothing writes.
        unsafe { std::slice::from_raw_parts((self.range.start & !(PAGE - 1)) as *const u8, PAGE) }
    }
}

// The library has the C compiler's unwinder in it, which takes `_dl_find_object` for granted. The linker sends its calls here.
define_hidden!("__wrap__dl_find_object", "jmp {}", sym find_for_unwinder);

extern "C" fn find_for_unwinder(address: usize, found: &mut MaybeUninit<FoundObject>) -> c_int {
    let Some(Mapping {
        range, frame_index, ..
    }) = Mapping::at(address)
    else {
        return -1;
    };
    found.write(FoundObject {
        flags: 0,
        start: range.start,
        end: range.end,
        link_map: std::ptr::null(),
        frame_index,
        rest: [0; 7],
    });
    0
}
