//! Calls that take or give a base or a size. ROCr knows the block; the program knows its buffer.

use std::mem::offset_of;

use devsan_shadow::{Origin, Span};

use super::abi::*;
use super::guarded::Guarded;
use super::{ROCR, event, session, unless_from_hip};
use crate::checker::{Code, Known, NOWHERE, unless_refused};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::{In, Out};

hooks! { pub static HOOKS in ROCR, exported = true;
    fn hsa_amd_agents_allow_access(count: u32, agents: In<Handle>, flags: Pointer, address: Pointer) -> Status =
        |_, pass, next| unless_from_hip(pass, || match Guarded::starting_at(address) {
            // SAFETY: the program passed that many agents.
            Some(buffer) => buffer.allow_access(unsafe { agents.array(count) }, flags),
            None => next(count, agents, flags, to_change(address)),
        });
    fn hsa_amd_pointer_info_set_userdata(address: Pointer, data: Pointer) -> Status =
        |_, pass, next| unless_from_hip(pass, || match Guarded::starting_at(address) {
            Some(buffer) => buffer.set_user_data(data),
            None => next(to_change(address), data),
        });
    fn hsa_amd_pointer_info(
        address: Pointer, info: Out<PointerInfo>, allocator: Pointer, count: Pointer, agents: Pointer,
    ) -> Status = |_, pass, next| unless_from_hip(pass, || {
        let (view, guarded) = (checker().view_rounded(address, described_len), Guarded::at(address));
        let ask = |at| next(guarded.as_ref().and_then(Guarded::sample).unwrap_or(at), info, allocator, count, agents);
        view.query(address, ask, |buffer| correct(info, buffer, guarded.as_ref().map(Guarded::user_data)))
    });
    fn hsa_amd_svm_attributes_set | hsa_amd_svm_attributes_get(
        address: Pointer, size: u64, attributes: Pointer, count: u64,
    ) -> Status = |call, pass, _| unless_from_hip(pass, || unless_refused(checker().pages(call, Span::new(address, size)), pass));
    fn hsa_amd_svm_prefetch_async(address: Pointer, size: u64, agent: Handle, count: u32, after: Pointer, done: Handle) -> Status =
        |call, pass, _| unless_from_hip(pass, || {
            unless_refused(checker().pages(call, Span::new(address, size)).inspect_err(|_| event::fire(done)), pass)
        });
    fn hsa_agent_get_info(agent: Handle, attribute: u32, value: Out<()>) -> Status = |_, pass, _| match attribute {
        AMD_AGENT_INFO_MEMORY_AVAIL => unless_from_hip(pass, || pass().on_success(|| {
            // SAFETY: this attribute is a count of bytes.
            let free = unsafe { value.cast::<u64>() };
            if let Some(session) = session::current() {
                free.set(checker().free_memory(session.device(agent), free.value(), None));
            }
        })),
        _ => pass(),
    };
}

/// ROCr's name for the buffer at `address`, in a call that changes it for good.
fn to_change(address: Pointer) -> Pointer {
    match checker().lookup(address) {
        Some(known) if !known.live => NOWHERE,
        Some(known) if address == known.user.start => {
            checker().never_reuse(address);
            known.block.start
        }
        _ => address,
    }
}

/// The length that ROCr would give for the buffer, were it not padded.
fn described_len(known: &Known) -> u64 {
    let session = session::current().filter(|_| known.origin == Origin::Allocated);
    known
        .user
        .len
        .next_multiple_of(session.map_or(1, |session| session.size_granule()))
}

fn correct(info: Out<PointerInfo>, buffer: Span, user_data: Option<Pointer>) {
    // SAFETY: the structure starts with its size, and ROCr has just filled in that much of it.
    let field = |offset| unsafe {
        let is_there = offset + size_of::<u64>() <= info.cast::<u32>().value() as usize;
        if is_there {
            info.cast::<u8>().at(offset).cast::<u64>()
        } else {
            Out::NULL
        }
    };
    field(offset_of!(PointerInfo, bytes)).set(buffer.len);
    let bases = [
        offset_of!(PointerInfo, agent_base),
        offset_of!(PointerInfo, host_base),
    ];
    let bases = bases
        .into_iter()
        .map(field)
        .filter(|base| base.value() != 0);
    bases.for_each(|base| base.set(buffer.start));
    if let Some(data) = user_data {
        field(offset_of!(PointerInfo, user_data)).set(data);
    }
}
