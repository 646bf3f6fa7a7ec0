//! Memory that is shared with other processes and other drivers.

use devsan_shadow::{Family, Origin, PAGE, Span};

use super::abi::*;
use super::{ROCR, memory, rocr, unless_from_hip};
use crate::checker::{self, Known, ipc};
use crate::process::Call;
use crate::process::hook::hooks;

const ATTACHED: Family = Family("hsa_amd_ipc_memory_detach");
const INTEROP: Family = Family("hsa_amd_interop_unmap_buffer");

hooks! { pub static HOOKS in ROCR, exported = true;
    fn hsa_amd_ipc_memory_create(address: Pointer, size: u64, handle: *mut IpcHandle) -> Status =
        |call, pass, next| unless_from_hip(call, pass, || {
            export(Span::new(address, size), handle, |span| next(span.start, span.len, handle))
        });
    fn hsa_amd_ipc_memory_attach(
        handle: Option<&IpcHandle>, size: u64, count: u32, agents: Pointer, out: *mut Pointer,
    ) -> Status = |call, pass, next| unless_from_hip(call, pass, || match handle {
        Some(key) => import(call, key, size, out, |size| next(handle, size, count, agents, out)),
        None => pass().ok(),
    });
    fn hsa_amd_ipc_memory_detach(address: Pointer) -> Status =
        |call, pass, next| unless_from_hip(call, pass, || memory::free(call, address, ATTACHED, next));

    /// A dma-buf comes with an offset, which takes the padding into account by itself.
    fn hsa_amd_portable_export_dmabuf(address: Pointer, size: u64, fd: Pointer, offset: Pointer) -> Status =
        |_, pass, _| export_dmabuf(address, pass);
    fn hsa_amd_portable_export_dmabuf_v2(
        address: Pointer, size: u64, fd: Pointer, offset: Pointer, flags: u64,
    ) -> Status = |_, pass, _| export_dmabuf(address, pass);
    fn hsa_amd_interop_map_buffer(
        count: u32, agents: Pointer, fd: i32, flags: u32, size: *mut u64, out: *mut Pointer,
        metadata_size: Pointer, metadata: Pointer,
    ) -> Status = |call, pass, _| unless_from_hip(call, pass, || {
        pass().ok()?;
        // SAFETY: ROCr has just written both.
        let span = unsafe { Span::new(*out, *size) };
        memory::adopt(call, Origin::Imported, INTEROP, span, span);
        Ok(())
    });
    fn hsa_amd_interop_unmap_buffer(address: Pointer) -> Status =
        |call, pass, next| unless_from_hip(call, pass, || memory::free(call, address, INTEROP, next));
}

fn export(
    span: Span,
    handle: *mut IpcHandle,
    real: impl FnOnce(Span) -> Status,
) -> Result<(), Status> {
    let is_whole = |&Known { user, .. }: &Known| {
        span.start == user.start && [user.len, user.len.next_multiple_of(PAGE)].contains(&span.len)
    };
    let Some(known) = checker::lookup(span.start).filter(is_whole) else {
        return real(span).ok();
    };
    if !known.live {
        return Err(STATUS_ERROR_INVALID_ARGUMENT);
    }
    real(if known.user == known.block {
        span
    } else {
        known.block
    })
    .ok()?;
    memory::free_promptly(span.start);
    // SAFETY: ROCr has just written the handle.
    ipc::export(&known, unsafe { &*handle });
    Ok(())
}

fn import(
    call: &Call,
    handle: &IpcHandle,
    size: u64,
    out: *mut Pointer,
    real: impl FnOnce(u64) -> Status,
) -> Result<(), Status> {
    // Relative to a base that is not known yet.
    let padded = ipc::import(0, handle);
    real(padded.map_or(size, |(_, block)| block.len)).ok()?;
    // SAFETY: ROCr has just written its result there.
    let base = unsafe { &mut *out };
    let (user, block) = match padded {
        Some((user, block)) => (
            Span::new(*base + user.start, user.len),
            Span::new(*base, block.len),
        ),
        None => {
            // ROCr may attach more than it was asked to.
            let seen = rocr::allocation_at(*base).filter(|seen| seen.start == *base);
            let span = seen.unwrap_or(Span::new(*base, size));
            (span, span)
        }
    };
    memory::adopt(call, Origin::Imported, ATTACHED, user, block);
    *base = user.start;
    Ok(())
}

fn export_dmabuf(address: Pointer, real: impl FnOnce() -> Status) -> Status {
    Status::of(real().ok().inspect(|()| memory::free_promptly(address)))
}
