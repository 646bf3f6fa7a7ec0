//! Calls that take or give a base or a size. ROCr knows the block; the program knows its buffer.

use std::ffi::c_void;
use std::mem::offset_of;

use devsan_shadow::{Origin, Span};

use super::abi::*;
use super::{ROCR, session, unless_from_hip};
use crate::checker::{self, Known};
use crate::process::hook::hooks;

/// Asked about in place of an address that the program has no buffer at, so that the answer is
/// ROCr's own for unknown memory.
const NOWHERE: Pointer = 8;

hooks! { pub static HOOKS in ROCR, exported = true;
    fn hsa_amd_agents_allow_access(count: u32, agents: *const Handle, flags: Pointer, address: Pointer) -> Status =
        |call, pass, next| unless_from_hip(call, pass, || next(count, agents, flags, to_change(address)).ok());
    fn hsa_amd_pointer_info_set_userdata(address: Pointer, data: Pointer) -> Status =
        |call, pass, next| unless_from_hip(call, pass, || next(to_change(address), data).ok());
    fn hsa_amd_pointer_info(
        address: Pointer, info: *mut PointerInfo, allocator: *mut c_void, count: Pointer, agents: Pointer,
    ) -> Status = |call, pass, next| unless_from_hip(call, pass, || {
        pointer_info(address, info, |address| next(address, info, allocator, count, agents))
    });
    fn hsa_agent_get_info(agent: Handle, attribute: u32, value: *mut c_void) -> Status =
        |call, pass, _| match attribute {
            AMD_AGENT_INFO_MEMORY_AVAIL => unless_from_hip(call, pass, || free_memory(agent, value.cast(), pass)),
            _ => pass(),
        };
}

/// ROCr's name for the buffer at `address`, in a call that changes it for good.
fn to_change(address: Pointer) -> Pointer {
    match checker::lookup(address) {
        Some(known) if !known.live => NOWHERE,
        Some(known) if address == known.user.start => {
            checker::never_reuse(address);
            known.block.start
        }
        _ => address,
    }
}

/// The buffer as ROCr would describe it without its padding.
fn as_described(known: &Known) -> Span {
    let session = session::current().filter(|_| known.origin == Origin::Allocated);
    let granule = session.map_or(1, |session| session.size_granule());
    Span::new(known.user.start, known.user.len.next_multiple_of(granule))
}

fn pointer_info(
    address: Pointer,
    info: *mut PointerInfo,
    real: impl FnOnce(Pointer) -> Status,
) -> Result<(), Status> {
    let differs = |known: &Known| !known.live || known.user != known.block;
    let Some(known) = checker::lookup(address).filter(differs) else {
        return real(address).ok();
    };
    let buffer = as_described(&known);
    if !(known.live && buffer.contains(address)) {
        return real(NOWHERE).ok();
    }
    real(address).ok()?;
    // SAFETY: ROCr has just filled in as much of the structure as its first field says.
    unsafe {
        if (*info).size as usize >= offset_of!(PointerInfo, user_data) {
            (*info).bytes = buffer.len;
            for base in [&mut (*info).agent_base, &mut (*info).host_base] {
                if *base != 0 {
                    *base = buffer.start;
                }
            }
        }
    }
    Ok(())
}

fn free_memory(
    agent: Handle,
    bytes: *mut u64,
    real: impl FnOnce() -> Status,
) -> Result<(), Status> {
    real().ok()?;
    let held = session::current().map_or(0, |session| checker::held_bytes(session.device(agent)));
    // SAFETY: ROCr has just written this number.
    unsafe { bytes.write_unaligned(bytes.read_unaligned() + held) };
    Ok(())
}
