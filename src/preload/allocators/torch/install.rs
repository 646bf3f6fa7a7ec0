//! Finds PyTorch's cache by the names that its libraries export, and puts the wrappers in place.

use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{CACHE, Cache, Streams, wrappers};
use crate::sys::linkage::{Export, Import};
use crate::sys::loaded::Module;
use crate::{clients, options, runtime};

/// Each name is how a mangled one starts. Builds for ROCm use either of two.
mod names {
    pub const REPORT: &[&str] = &["_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"];
    /// A pointer to the allocator.
    pub const ALLOCATOR: &[&str] = &[
        "_ZN3c104cuda20CUDACachingAllocator9allocatorE",
        "_ZN3c103hip19HIPCachingAllocator9allocatorE",
        "_ZN3c103xpu19XPUCachingAllocator9allocatorE",
    ];
    /// What returns that pointer in older builds for Intel GPUs.
    pub const GET_ALLOCATOR: &[&str] = &["_ZN3c103xpu19XPUCachingAllocator3getEv"];
    pub const CURRENT_STREAM: &[&str] = &[
        "_ZN3c104cuda20getCurrentCUDAStreamEa",
        "_ZN3c103hip19getCurrentHIPStreamEa",
    ];
    pub const STREAM_HANDLE: &[&str] = &[
        "_ZNK3c104cuda10CUDAStream6streamEv",
        "_ZNK3c103hip9HIPStream6streamEv",
    ];
    pub const GRAPH_POOL: [&[&str]; 2] = [
        &["_ZN3c103xpu19XPUCachingAllocator19beginAllocateToPoolE"],
        &["_ZN3c103xpu19XPUCachingAllocator17endAllocateToPoolE"],
    ];
    /// The cache's class is hidden, and its slots move between versions. This one has the same base.
    pub const SIBLING: &[&str] =
        &["_ZTVN5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocatorE"];
    pub const SIBLINGS_RECORD_STREAM: &[&str] = &[
        "_ZN5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator12recordStreamERKN3c107DataPtrE",
    ];
}

/// After the two slots of the destructor.
const ALLOCATE_SLOT: usize = 2;
/// A virtual table has so many words before its first slot.
const TABLE_HEADER: usize = 2;
const WORD: usize = size_of::<usize>();

/// A library with a cache has been loaded, and its constructors may not have run yet.
static IS_DUE: AtomicBool = AtomicBool::new(false);

fn is_cache(module: &&Module) -> bool {
    let name = clients::file_name(&module.name);
    [&b"libc10_cuda"[..], b"libc10_hip", b"libc10_xpu"]
        .iter()
        .any(|start| name.starts_with(start))
}

fn is_one_of(names: &[&str], name: &CStr) -> bool {
    names
        .iter()
        .any(|start| name.to_bytes().starts_with(start.as_bytes()))
}

fn export<'a>(module: &'a Module, names: &[&str]) -> Option<Export<'a>> {
    module
        .exports()
        .find(|export| is_one_of(names, export.name))
}

/// # Safety
/// `F` must be the type of a function of these names.
unsafe fn function<F>(module: &Module, names: &[&str]) -> Option<F> {
    // SAFETY: the caller's promise.
    export(module, names).map(|export| unsafe { std::mem::transmute_copy(&export.address) })
}

/// Where `module` keeps the addresses of its imports of these names.
fn import_slots(module: &Module, names: &[&str]) -> Vec<usize> {
    let mut slots = Vec::new();
    let visit = |import: Import| slots.extend(is_one_of(names, import.name).then_some(import.slot));
    // SAFETY: the loader is at work in this thread, so the module stays mapped.
    unsafe { module.linkage.each_import(visit) };
    slots
}

/// `module` has been loaded, and its constructors have yet to run.
pub fn note_module(module: &Module) {
    if CACHE.get().is_some() {
        wrap_graph_pool(module);
    } else if is_cache(&module) && options::get().track_arrays {
        IS_DUE.store(clients::is_pool_on(&module.name.to_string_lossy()), Relaxed);
    }
}

/// Comes before the constructors of each module, and so after those of the libraries that it needs.
pub fn watch_if_ready() {
    if !IS_DUE.load(Relaxed) {
        return;
    }
    let all = Module::all();
    let Some(library) = all.iter().find(is_cache) else {
        return IS_DUE.store(false, Relaxed);
    };
    // An executable that links the library has the variable in use, as a copy.
    let in_use = |own: Export| {
        all.iter()
            .find_map(|module| module.exports().find(|export| export.name == own.name))
    };
    // SAFETY: the names say what each symbol is, and an allocator starts with its table's address.
    let table = unsafe {
        let variable = export(library, names::ALLOCATOR)
            .and_then(in_use)
            .map(|export| *(export.address as *const *const usize));
        let get = || {
            function::<extern "C" fn() -> *const usize>(library, names::GET_ALLOCATOR)
                .map(|get| get())
        };
        variable
            .or_else(get)
            .map(|allocator| allocator.as_ref().map_or(0, |&table| table))
    };
    IS_DUE.store(table == Some(0), Relaxed);
    if let Some(table @ 1..) = table {
        // SAFETY: it is the allocator's virtual table.
        unsafe { watch(library, table, &all) };
    }
}

/// Changes nothing unless it finds all that it needs.
///
/// # Safety
/// `table` must be the virtual table of the allocator in `library`.
unsafe fn watch(library: &Module, table: usize, all: &[Module]) -> Option<()> {
    let own_streams = match clients::file_name(&library.name) {
        name if name.starts_with(b"libc10_cuda") => Some(runtime::CUDA_STREAMS),
        name if name.starts_with(b"libc10_hip") => Some(runtime::HIP_STREAMS),
        _ => None,
    };
    let report_slots =
        Some(import_slots(library, names::REPORT)).filter(|slots| !slots.is_empty())?;
    let allocate_slot = table + ALLOCATE_SLOT * WORD;
    let record_stream_slot = record_stream_slot(all)
        .map(|slot| table + slot * WORD)
        .filter(|_| own_streams.is_some());

    // SAFETY: each name gives its function's type. Each slot holds a function, which its wrapper goes on to call.
    unsafe {
        let in_slot = |slot| *(slot as *const usize);
        let streams = match own_streams {
            Some(runtime) => Some(Streams {
                current: function(library, names::CURRENT_STREAM)?,
                handle: function(library, names::STREAM_HANDLE)?,
                runtime,
            }),
            None => None,
        };
        let [begin, end] = names::GRAPH_POOL.map(|names| function(library, names));
        let cache = Cache {
            path: library.name.to_string_lossy().into(),
            report: all
                .iter()
                .find_map(|module| function(module, names::REPORT))?,
            allocate: in_slot(allocate_slot),
            streams,
            record_stream: record_stream_slot.map(in_slot),
            graph_pool: begin.zip(end).map(Into::into),
        };
        CACHE.set(cache).ok()?;

        all.iter().for_each(wrap_graph_pool);
        // In this order, a wrapper that cannot be put in place leaves those that depend on it out.
        let reports = report_slots
            .into_iter()
            .map(|slot| (slot, wrappers::report as *const ()));
        let mut changes = reports
            .chain(record_stream_slot.map(|slot| (slot, wrappers::record_stream as _)))
            .chain([(allocate_slot, wrappers::allocate as _)]);
        changes.try_for_each(|(slot, wrapper)| library.write(slot, wrapper.addr()).then_some(()))
    }
}

fn record_stream_slot(all: &[Module]) -> Option<usize> {
    let mut libraries = all
        .iter()
        .filter(|module| clients::file_name(&module.name).starts_with(b"libtorch_"));
    libraries.find_map(|module| {
        let table = export(module, names::SIBLING)?;
        let function = export(module, names::SIBLINGS_RECORD_STREAM)?.address;
        // SAFETY: the symbol is an array of addresses, which the loader has filled in.
        let words =
            unsafe { std::slice::from_raw_parts(table.address as *const usize, table.size / WORD) };
        words
            .iter()
            .skip(TABLE_HEADER)
            .position(|&word| word == function)
    })
}

fn wrap_graph_pool(module: &Module) {
    if super::cache().graph_pool.is_none() {
        return;
    }
    let wrappers = [
        wrappers::begin_graph_pool as *const (),
        wrappers::end_graph_pool as _,
    ];
    for (names, wrapper) in names::GRAPH_POOL.into_iter().zip(wrappers) {
        for slot in import_slots(module, names) {
            // SAFETY: the wrapper goes on to call the function that the slot is for.
            unsafe { module.write(slot, wrapper.addr()) };
        }
    }
}
