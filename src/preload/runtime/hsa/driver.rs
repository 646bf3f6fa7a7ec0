//! The questions that devsan asks of ROCr on its own behalf.

use std::ffi::c_void;

use devsan_shadow::Span;

use super::abi::*;
use super::{ROCR, memory, query};
use crate::checker::{Code, output};
use crate::sys::library::imports;
use crate::sys::{In, Out};

imports! { in ROCR;
    fn hsa_system_get_info(attribute: u32, value: *mut u16) -> Status;
    fn hsa_system_get_major_extension_table(extension: u16, version: u16, size: usize, table: Out<Loader>) -> Status;
    fn hsa_queue_load_write_index_relaxed(queue: In<Queue>) -> u64;
    fn hsa_iterate_agents(visit: Visitor, data: *mut c_void) -> Status;
    fn hsa_amd_agent_iterate_memory_pools(agent: Handle, visit: Visitor, data: *mut c_void) -> Status;
    fn hsa_executable_iterate_symbols(executable: Handle, visit: SymbolVisitor, data: *mut c_void) -> Status;
    fn hsa_executable_symbol_get_info(symbol: Handle, attribute: u32, value: *mut c_void) -> Status;
    fn hsa_amd_register_system_event_handler(handler: EventHandler, data: *mut c_void) -> Status;
    /// Its hook would check devsan's own copies, as it also runs beneath other hooks.
    fn hsa_amd_memory_async_copy(
        dst: Pointer, dst_agent: Handle, src: Pointer, src_agent: Handle, size: u64,
        count: u32, after: Pointer, done: Handle,
    ) -> Status;
    /// Likewise.
    fn hsa_amd_memory_async_copy_on_engine(
        dst: Pointer, dst_agent: Handle, src: Pointer, src_agent: Handle, size: u64,
        count: u32, after: Pointer, done: Handle, engine: u32, force: bool,
    ) -> Status;
    fn hsa_signal_create(value: i64, consumers: u32, agents: Pointer, signal: Out<Handle>) -> Status;
}

pub fn is_running() -> bool {
    // SAFETY: the attribute is 16 bits wide.
    unsafe { hsa_system_get_info(SYSTEM_INFO_VERSION_MAJOR, &mut 0) == STATUS_SUCCESS }
}

/// Whether ROCr, and the kernel driver beneath it, have the `hsa_amd_vmem` calls.
pub fn can_map() -> bool {
    let mut can = 0;
    // SAFETY: the attribute is a `bool`.
    unsafe { hsa_system_get_info(AMD_SYSTEM_INFO_VIRTUAL_MEM_API_SUPPORTED, &mut can) };
    can != 0
}

/// Gathers the handles that `iterate` gives to [`gather`], with the pointer that it is given.
fn gathered(iterate: impl FnOnce(*mut c_void) -> Status) -> Vec<Handle> {
    let mut handles = Vec::new();
    iterate((&raw mut handles).cast());
    handles
}

unsafe extern "C" fn gather(handle: Handle, handles: *mut c_void) -> Status {
    // SAFETY: this is the pointer that `gathered` made.
    unsafe { (*handles.cast::<Vec<Handle>>()).push(handle) };
    STATUS_SUCCESS
}

/// Each agent, with its type.
pub fn agents() -> impl Iterator<Item = (Handle, u32)> {
    // SAFETY: the visitor goes with its data.
    let agents = gathered(|data| unsafe { hsa_iterate_agents(gather, data) });
    agents.into_iter().map(|agent| {
        (
            agent,
            agent_number(agent, AGENT_INFO_DEVICE).unwrap_or(u32::MAX),
        )
    })
}

/// For an attribute that is 32 bits wide.
fn agent_number(agent: Handle, attribute: u32) -> Option<u32> {
    // SAFETY: callers name such an attribute.
    output(|out: Out<u32>| unsafe { query::hsa_agent_get_info(agent, attribute, out.cast()) }).ok()
}

/// Whether a GPU can use host memory that is not locked, as an APU can, and any GPU with XNACK on.
pub fn reaches_all_host_memory(gpu: Handle) -> bool {
    let mut has_xnack = 0;
    // SAFETY: the attribute is a `bool`.
    unsafe { hsa_system_get_info(AMD_SYSTEM_INFO_SVM_ACCESSIBLE_BY_DEFAULT, &mut has_xnack) };
    has_xnack != 0 || agent_number(gpu, AGENT_INFO_PROFILE) == Some(PROFILE_FULL)
}

pub fn pools(agent: Handle) -> Vec<Handle> {
    // SAFETY: the visitor goes with its data.
    gathered(|data| unsafe { hsa_amd_agent_iterate_memory_pools(agent, gather, data) })
}

unsafe extern "C" fn gather_part(
    _executable: Handle,
    part: Handle,
    handles: *mut c_void,
) -> Status {
    // SAFETY: the pointer is passed on as it came.
    unsafe { gather(part, handles) }
}

pub fn symbols(executable: Handle) -> Vec<Handle> {
    // SAFETY: the visitor goes with its data.
    gathered(|data| unsafe { hsa_executable_iterate_symbols(executable, gather_part, data) })
}

/// The file of a `loaded` code object, or else of the last that the executable has loaded. It is
/// there for as long as the program keeps the reader that it came from.
pub fn code_object(executable: Handle, loaded: Option<Handle>) -> Option<Span> {
    // SAFETY: ROCr fills in no more of the table than there is, with functions of these types.
    unsafe {
        let table = output(|out| {
            hsa_system_get_major_extension_table(EXTENSION_AMD_LOADER, 1, size_of::<Loader>(), out)
        });
        let Loader {
            iterate, get_info, ..
        } = table.ok()?;
        let (iterate, get_info) = iterate.zip(get_info)?;
        let loaded =
            loaded.or_else(|| gathered(|data| iterate(executable, gather_part, data)).pop())?;
        let Span { mut start, mut len } = Span::default();
        get_info(
            loaded,
            VEN_AMD_LOADER_LOADED_CODE_OBJECT_INFO_CODE_OBJECT_STORAGE_MEMORY_BASE,
            &mut start,
        );
        get_info(
            loaded,
            VEN_AMD_LOADER_LOADED_CODE_OBJECT_INFO_CODE_OBJECT_STORAGE_MEMORY_SIZE,
            &mut len,
        );
        Some(Span::new(start, len))
    }
}

/// A number about a symbol: any attribute but its names.
pub fn symbol_number(symbol: Handle, attribute: u32) -> Option<u64> {
    let mut value = 0u64;
    // SAFETY: no number is wider than this, and narrower ones fill its low end.
    let status =
        unsafe { hsa_executable_symbol_get_info(symbol, attribute, (&raw mut value).cast()) };
    status.result().ok().map(|()| value)
}

pub fn symbol_name(symbol: Handle) -> Option<String> {
    let len = symbol_number(symbol, EXECUTABLE_SYMBOL_INFO_NAME_LENGTH)? as usize;
    let mut name = vec![0; len + 1];
    // SAFETY: there is room for the name, and for a NUL.
    unsafe {
        hsa_executable_symbol_get_info(
            symbol,
            EXECUTABLE_SYMBOL_INFO_NAME,
            name.as_mut_ptr().cast(),
        )
    };
    Some(String::from_utf8_lossy(&name[..len]).into())
}

/// What ROCr knows of the memory at `address`, if anything.
pub fn describe(address: Pointer) -> Option<PointerInfo> {
    let size = size_of::<PointerInfo>() as u32;
    let mut info = PointerInfo {
        size,
        ..PointerInfo::default()
    };
    // SAFETY: `info` says how large it is, and the list of agents is not asked for.
    unsafe { query::hsa_amd_pointer_info(address, Out::to(&mut info), 0, 0, 0) };
    (info.kind != EXT_POINTER_TYPE_UNKNOWN).then_some(info)
}

pub fn allocation_at(address: Pointer) -> Option<Span> {
    let info = describe(address)?;
    if info.kind == EXT_POINTER_TYPE_HSA && !is_allocated(address) {
        return None;
    }
    let views = [info.agent_base, info.host_base].map(|base| Span::new(base, info.bytes));
    views.into_iter().find(|view| view.contains(address))
}

/// ROCr 5 describes any address in a chunk that it has from the kernel, also a part that was freed
/// or is left from before a restart. But it takes a callback only for what is allocated.
fn is_allocated(address: Pointer) -> bool {
    extern "C" fn ignore(_: Pointer, _: Pointer) {}
    let callback = ignore as *const () as Pointer;
    // SAFETY: the callback is a function of this library, which is never unloaded.
    unsafe {
        let taken = memory::hsa_amd_register_deallocation_callback(address, callback, 0);
        memory::hsa_amd_deregister_deallocation_callback(address, callback);
        taken == STATUS_SUCCESS
    }
}
