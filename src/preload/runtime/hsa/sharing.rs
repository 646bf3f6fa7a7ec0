//! Host memory that is locked, and memory that is shared with other processes and other drivers.

use devsan_shadow::{Family, Memory, Origin, PAGE, Span};

use super::abi::*;
use super::guarded::Guarded;
use super::{ROCR, driver, memory, query, session, unless_from_hip};
use crate::checker::ipc::Layout;
use crate::checker::{Call, Code, Known, unless_refused};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::{In, Lock, Map, Out, map};

const LOCKED: Family = Family(&"hsa_amd_memory_unlock");
const ATTACHED: Family = Family(&"hsa_amd_ipc_memory_detach");
const INTEROP: Family = Family(&"hsa_amd_interop_unmap_buffer");

/// Locked memory: by its address for the host, its spans for agents.
static LOCKS: Lock<Map<Pointer, Vec<Span>>> = Lock::new(map());

hooks! { pub static HOOKS in ROCR, exported = true;
    fn hsa_amd_memory_lock(host: Pointer, size: u64, agents: Pointer, count: i32, out: Out<Pointer>) -> Status =
        |call, pass, next| unless_from_hip(pass, || {
            lock(call, Span::new(host, size), out, |it| next(it.start, it.len, agents, count, out))
        });
    fn hsa_amd_memory_lock_to_pool(
        host: Pointer, size: u64, agents: Pointer, count: i32, pool: Handle, flags: u32, out: Out<Pointer>,
    ) -> Status = |call, pass, next| unless_from_hip(pass, || {
        lock(call, Span::new(host, size), out, |it| next(it.start, it.len, agents, count, pool, flags, out))
    });
    fn hsa_amd_memory_unlock(host: Pointer) -> Status = |_, pass, next| unless_from_hip(pass, || {
        if Guarded::at(host).is_some() {
            return STATUS_SUCCESS;
        }
        // Of several locks at one address, there is no telling which ends. So no bound is kept.
        let ended = LOCKS.lock().remove(&host);
        ended.into_iter().flatten().for_each(|span| checker().unregister(span));
        next(host - padding_before(host)).on_success(|| _ = map_again(host))
    });

    fn hsa_amd_ipc_memory_create(address: Pointer, size: u64, out: Out<IpcHandle>) -> Status =
        |call, pass, next| unless_from_hip(pass, || {
            let span = Span::new(address, size);
            unless_refused(checker().pages(call, span), || export(span, out, |it| next(it.start, it.len, out)))
        });
    fn hsa_amd_ipc_memory_attach(
        handle: In<IpcHandle>, size: u64, count: u32, agents: Pointer, out: Out<Pointer>,
    ) -> Status = |call, pass, next| unless_from_hip(pass, || match handle.get() {
        Some(mut real) => {
            let layout = checker().resolve_handle(&mut real);
            import(call, layout, size, out, |size| next(In::to(&real), size, count, agents, out))
        }
        None => pass(),
    });
    fn hsa_amd_ipc_memory_detach(address: Pointer) -> Status =
        |call, pass, next| unless_from_hip(pass, || memory::free(call, address, ATTACHED, next));

    /// A dma-buf comes with an offset, which takes the padding into account by itself.
    fn hsa_amd_portable_export_dmabuf(address: Pointer, size: u64, fd: Pointer, offset: Pointer) -> Status =
        |call, pass, _| export_dmabuf(call, Span::new(address, size), pass);
    fn hsa_amd_portable_export_dmabuf_v2(
        address: Pointer, size: u64, fd: Pointer, offset: Pointer, flags: u64,
    ) -> Status = |call, pass, _| export_dmabuf(call, Span::new(address, size), pass);
    fn hsa_amd_interop_map_buffer(
        count: u32, agents: Pointer, fd: i32, flags: u32, size: Out<u64>, out: Out<Pointer>,
        metadata_size: Pointer, metadata: Pointer,
    ) -> Status = |call, pass, _| unless_from_hip(pass, || {
        pass().on_success(|| memory::adopt(call, Origin::Imported, INTEROP, Span::new(out.value(), size.value())))
    });
    fn hsa_amd_interop_unmap_buffer(address: Pointer) -> Status =
        |call, pass, next| unless_from_hip(pass, || memory::free(call, address, INTEROP, next));
}

/// How much of its block lies before `address`, if a buffer starts there.
fn padding_before(address: Pointer) -> u64 {
    let buffer = checker()
        .lookup(address)
        .filter(|it| it.user.start == address);
    buffer.map_or(0, |it| it.offset())
}

fn lock(call: &Call, span: Span, out: Out<Pointer>, real: impl FnOnce(Span) -> Status) -> Status {
    // Every GPU that could be named has it already, and ROCr would lock the host's memory.
    if Guarded::at(span.start).is_some() && !out.is_null() {
        return unless_refused(checker().pages(call, span), || STATUS_SUCCESS)
            .on_success(|| out.set(span.start));
    }
    // ROCr knows one of its own buffers by its base, and treats a lock on that apart.
    let padding = padding_before(span.start);
    let named = Span::new(span.start - padding, span.len.saturating_add(padding));
    unless_refused(checker().pages(call, span), || real(named)).on_success(|| {
        out.set(out.value() + padding);
        if session::current().is_some_and(|it| it.needs_locks) {
            let for_agents = Span::new(out.value(), span.len);
            memory::adopt(call, Origin::Registered, LOCKED, for_agents);
            checker().note_alias(for_agents.start, span.start);
            LOCKS.lock().entry(span.start).or_default().push(for_agents);
        }
    })
}

/// ROCr 5 accepts a lock on device memory, and its unlock takes the block from the GPU that owns it.
/// Reading the redzones would then fault.
fn map_again(address: Pointer) -> Option<Status> {
    let is_padded_on_device = |it: &Known| it.memory == Memory::Device && it.is_padded();
    let block = checker().lookup(address).filter(is_padded_on_device)?.block;
    let owner = driver::describe(block.start)?.owner;
    // SAFETY: the list has that one agent.
    Some(unsafe { query::hsa_amd_agents_allow_access(1, In::to(&owner), 0, block.start) })
}

fn export_dmabuf(call: &Call, span: Span, real: impl Fn() -> Status + Copy) -> Status {
    let export = || {
        if checker().refuses_export(span.start) {
            STATUS_ERROR_INVALID_ARGUMENT
        } else {
            real()
        }
    };
    let status = unless_from_hip(real, || unless_refused(checker().pages(call, span), export));
    status.on_success(|| checker().share(span.start))
}

pub fn forget_all() {
    LOCKS.lock().clear();
}

fn export(span: Span, out: Out<IpcHandle>, real: impl FnOnce(Span) -> Status) -> Status {
    if checker().refuses_export(span.start) {
        return STATUS_ERROR_INVALID_ARGUMENT;
    }
    let is_whole = |&Known { user, .. }: &Known| {
        span.start == user.start && [user.len, user.len.next_multiple_of(PAGE)].contains(&span.len)
    };
    match checker().lookup(span.start).filter(is_whole) {
        None => real(span),
        Some(known) => {
            let whole = if known.is_padded() { known.block } else { span };
            let status = real(whole);
            let Some(mut handle) = out.get().filter(|_| status.is_ok()) else {
                return status;
            };
            unless_refused(checker().export_handle(&known, &mut handle), || status)
                .on_success(|| out.set(handle))
        }
    }
}

fn import(
    call: &Call,
    padded: Option<Layout>,
    size: u64,
    out: Out<Pointer>,
    real: impl FnOnce(u64) -> Status,
) -> Status {
    real(padded.map_or(size, |layout| layout.block_len)).on_success(|| {
        let base = out.value();
        // ROCr may attach more than it was asked to.
        let attached = || {
            driver::allocation_at(base)
                .filter(|it| it.start == base)
                .map_or(size, |it| it.len)
        };
        let layout = padded.unwrap_or_else(|| Layout::unpadded(attached()));
        if let Some(session) = session::current() {
            out.set(base + checker().import(call, session.host_device(), ATTACHED, base, layout));
        }
    })
}
