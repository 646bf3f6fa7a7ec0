//! NVTX's memory annotations, of which a heap is a pool and a region is a chunk.
//!
//! NVTX lives in the program's own code. At the first annotation it looks for a tool, and has that fill
//! in a table of functions. The types are those of `nvToolsExtMem.h`.

use std::ffi::c_int;

use devsan_shadow::Span;

use super::checked;
use crate::process::checker;
use crate::sys::{In, Out};

const MEMORY_MODULE: u16 = 1;
/// The version of the module's types.
const COMPATIBILITY: u16 = 0x102;
const SUB_ALLOCATOR: u32 = 1;
const VIRTUAL_ADDRESS: u32 = 1;
/// The handle of a heap that devsan does not follow. Null is the heap of the whole process.
const IGNORED: u64 = u64::MAX;

type Domain = usize;

#[derive(Clone, Copy)]
#[repr(C)]
struct ModuleInfo<'a> {
    version_and_size: [u16; 2],
    module: u16,
    compatibility: u16,
    segment_count: usize,
    segments: In<'a, Segment<'a>>,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Segment<'a> {
    id: usize,
    slot_count: usize,
    slots: Out<'a, *const ()>,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Range {
    size: u64,
    start: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Heap<'a> {
    version_and_size: [u32; 2],
    usage: u32,
    kind: u32,
    range_size: usize,
    range: In<'a, Range>,
}

/// An array whose elements may be larger than `T`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Elements<'a, T> {
    count: usize,
    stride: usize,
    first: In<'a, T>,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct NewRegions<'a> {
    version_and_size: u32,
    kind: u32,
    heap: u64,
    ranges: Elements<'a, Range>,
    handles: Out<'a, u64>,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Regions<'a, T> {
    version_and_size: u32,
    kind: u32,
    elements: Elements<'a, T>,
}

impl<T: Copy> Elements<'_, T> {
    fn iter(self) -> impl Iterator<Item = T> {
        // SAFETY: the program gives so many elements, so far apart.
        (0..self.count)
            .filter_map(move |index| unsafe { self.first.byte_add(index * self.stride) }.get())
    }
}

impl Range {
    fn span(self) -> Span {
        Span::new(self.start, self.size)
    }
}

/// Returns 0 for another of NVTX's extensions, which then does nothing.
#[unsafe(no_mangle)]
#[allow(non_snake_case)]
extern "C" fn InitializeInjectionNvtxExtension(info: In<ModuleInfo>) -> c_int {
    let functions = [
        register_heap as *const (),
        unregister_heap as _,
        reset_heap as _,
        register_regions as _,
        resize_regions as _,
        unregister_regions as _,
    ];
    let is_known =
        |info: &ModuleInfo| (info.module, info.compatibility) == (MEMORY_MODULE, COMPATIBILITY);
    let segment = info
        .get()
        .filter(is_known)
        .and_then(|info| info.segments.get());
    let Some(segment) = segment.filter(|segment| segment.slot_count >= functions.len()) else {
        return 0;
    };
    for (index, function) in functions.into_iter().enumerate() {
        // SAFETY: the table has that many slots.
        unsafe { segment.slots.at(index) }.set(function);
    }
    1
}

/// A heap that only describes a layout is no pool, as a copy may well span its regions.
extern "C" fn register_heap(_: Domain, heap: In<Heap>) -> u64 {
    let heap = heap
        .get()
        .filter(|heap| (heap.usage, heap.kind) == (SUB_ALLOCATOR, VIRTUAL_ADDRESS));
    let Some(range) = heap
        .and_then(|heap| heap.range.get())
        .filter(|range| range.start != 0)
    else {
        return IGNORED;
    };
    checked(&"nvtxMemHeapRegister", |_| {
        checker().create_pool(range.span())
    });
    range.start
}

/// Regions need not be unregistered first, so they are no leaks.
extern "C" fn unregister_heap(_: Domain, heap: u64) {
    if heap != IGNORED {
        checked(&"nvtxMemHeapUnregister", |call| {
            checker().reset_pool(call, heap);
            checker().destroy_pool(call, heap);
        });
    }
}

extern "C" fn reset_heap(_: Domain, heap: u64) {
    checked(&"nvtxMemHeapReset", |call| checker().reset_pool(call, heap));
}

/// A region's handle is its address.
extern "C" fn register_regions(_: Domain, regions: In<NewRegions>) {
    let Some(regions) = regions
        .get()
        .filter(|regions| regions.kind == VIRTUAL_ADDRESS)
    else {
        return;
    };
    for (index, range) in regions.ranges.iter().enumerate() {
        // SAFETY: the program has room for a handle of each, or asks for none.
        unsafe { regions.handles.at(index) }.set(range.start);
        if ![0, IGNORED].contains(&regions.heap) {
            checked(&"nvtxMemRegionsRegister", |call| {
                checker().allocate_chunk(call, range.span())
            });
        }
    }
}

extern "C" fn resize_regions(_: Domain, regions: In<Regions<Range>>) {
    let regions = regions
        .get()
        .filter(|regions| regions.kind == VIRTUAL_ADDRESS);
    for range in regions
        .into_iter()
        .flat_map(|regions| regions.elements.iter())
    {
        checked(&"nvtxMemRegionsResize", |_| {
            checker().resize_chunk(range.span())
        });
    }
}

extern "C" fn unregister_regions(_: Domain, regions: In<Regions<u64>>) {
    for address in regions
        .get()
        .into_iter()
        .flat_map(|regions| regions.elements.iter())
    {
        checked(&"nvtxMemRegionsUnregister", |call| {
            // The region of a heap that is not followed has no record.
            if checker().knows_chunk(address) {
                checker().free_chunk(call, address);
            }
        });
    }
}
