//! The questions that devsan asks of ROCr on its own behalf.

use std::ffi::c_void;

use devsan_shadow::Span;

use super::abi::*;
use super::{ROCR, memory, query};
use crate::checker::{Code, output};
use crate::sys::Out;
use crate::sys::library::imports;

imports! { in ROCR;
    fn hsa_system_get_info(attribute: u32, value: *mut u16) -> Status;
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
    fn hsa_amd_deregister_deallocation_callback(address: Pointer, callback: Pointer) -> Status;
    fn hsa_signal_create(value: i64, consumers: u32, agents: Pointer, signal: Out<Handle>) -> Status;
}

pub fn is_running() -> bool {
    // SAFETY: the attribute is 16 bits wide.
    unsafe { hsa_system_get_info(SYSTEM_INFO_VERSION_MAJOR, &mut 0) == STATUS_SUCCESS }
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
        // SAFETY: the attribute is 32 bits wide.
        let kind = output(|out: Out<u32>| unsafe {
            query::hsa_agent_get_info(agent, AGENT_INFO_DEVICE, out.cast())
        });
        (agent, kind.unwrap_or(u32::MAX))
    })
}

pub fn pools(agent: Handle) -> Vec<Handle> {
    // SAFETY: the visitor goes with its data.
    gathered(|data| unsafe { hsa_amd_agent_iterate_memory_pools(agent, gather, data) })
}

pub fn symbols(executable: Handle) -> Vec<Handle> {
    unsafe extern "C" fn visit(_executable: Handle, symbol: Handle, data: *mut c_void) -> Status {
        // SAFETY: the data is passed on as it came.
        unsafe { gather(symbol, data) }
    }
    // SAFETY: the visitor goes with its data.
    gathered(|data| unsafe { hsa_executable_iterate_symbols(executable, visit, data) })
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
        hsa_amd_deregister_deallocation_callback(address, callback);
        taken == STATUS_SUCCESS
    }
}
