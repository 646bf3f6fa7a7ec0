//! Allocating, freeing and locking.

use std::collections::BTreeSet;

use devsan_shadow::{Family, Memory, Origin, Span};

use super::abi::*;
use super::{ROCR, rocr, session, unless_from_hip};
use crate::checker::{self, Foreign, Free, Request};
use crate::process::hook::hooks;
use crate::process::{Call, Lock, reentry};

/// Pools and regions are one allocator, and either free call takes the buffers of both.
pub const ALLOCATED: Family = Family("hsa_amd_memory_pool_free");
const LOCKED: Family = Family("hsa_amd_memory_unlock");

/// Buffers whose free others can observe, so that it cannot be put off.
static WATCHED: Lock<BTreeSet<Pointer>> = Lock::new(BTreeSet::new());
/// Locked memory: its address for the host, and its span for agents.
static LOCKS: Lock<Vec<(Pointer, Span)>> = Lock::new(Vec::new());

hooks! { pub static HOOKS in ROCR, exported = true;
    fn hsa_amd_memory_pool_allocate(pool: Handle, size: u64, flags: u32, out: *mut Pointer) -> Status =
        |call, pass, next| unless_from_hip(call, pass, || {
            allocate(call, pool, size, flags, out, |size, out| next(pool, size, flags, out))
        });
    fn hsa_memory_allocate(region: Handle, size: u64, out: *mut Pointer) -> Status =
        |call, pass, next| unless_from_hip(call, pass, || {
            // Unlike a pool's, this memory is open to all agents: a flag of its own, so to speak.
            allocate(call, region, size, u32::MAX, out, |size, out| next(region, size, out))
        });
    fn hsa_amd_memory_pool_free | hsa_memory_free(address: Pointer) -> Status =
        |call, pass, next| unless_from_hip(call, pass, || free(call, address, ALLOCATED, next));

    fn hsa_amd_register_deallocation_callback(address: Pointer, callback: Pointer, data: Pointer) -> Status =
        |call, pass, _| unless_from_hip(call, pass, || pass().ok().inspect(|()| free_promptly(address)));

    fn hsa_amd_memory_lock(host: Pointer, size: u64, agents: Pointer, count: i32, out: *mut Pointer) -> Status =
        |call, pass, _| unless_from_hip(call, pass, || lock(call, Span::new(host, size), out, pass));
    fn hsa_amd_memory_lock_to_pool(
        host: Pointer, size: u64, agents: Pointer, count: i32, pool: Handle, flags: u32, out: *mut Pointer,
    ) -> Status =
        |call, pass, _| unless_from_hip(call, pass, || lock(call, Span::new(host, size), out, pass));
    fn hsa_amd_memory_unlock(host: Pointer) -> Status =
        |call, pass, _| unless_from_hip(call, pass, || unlock(host, pass));
}

fn allocate(
    call: &Call,
    pool: Handle,
    size: u64,
    flags: u32,
    out: *mut Pointer,
    real: impl Fn(u64, *mut Pointer) -> Status,
) -> Result<(), Status> {
    let known = session::current().and_then(|session| Some((session.pool(pool)?, session)));
    let Some((pool, session)) = known.filter(|_| !out.is_null()) else {
        return real(size, out).ok();
    };
    let mut request = Request::new(session.device(pool.owner), pool.memory, ALLOCATED, size);
    // Host memory always comes zeroed, and programs have come to rely on that.
    request.class = (flags == 0 && pool.memory == Memory::Device).then_some(pool.number);
    let address = checker::allocate(call, request, |size| {
        let mut base = 0;
        real(size, &mut base).ok().map(|()| base)
    })?;
    // SAFETY: the program passed this for the result.
    unsafe { out.write(address) };
    Ok(())
}

/// For every call that ends a buffer, each with its own family.
pub fn free(
    call: &Call,
    address: Pointer,
    family: Family,
    real: impl FnOnce(Pointer) -> Status,
) -> Result<(), Status> {
    match session::current() {
        // With a device attached, the checker can ask ROCr about a pointer that it does not know.
        Some(session) => drop(session.host_device()),
        None if rocr::is_running() => return real(address).ok(),
        None => {}
    }
    let accepts = [family];
    let mut request = Free::new(address, &accepts);
    request.hold = !(family == ALLOCATED && WATCHED.lock().remove(&address));
    // ROCr runs the program's deallocation callbacks in there.
    checker::free(call, request, |base| reentry::outside(|| real(base)).ok())
}

/// Keeps the buffer at `address` out of the quarantine.
pub fn free_promptly(address: Pointer) {
    if let Some(known) = checker::lookup(address).filter(|it| it.live && it.family == ALLOCATED) {
        WATCHED.lock().insert(known.user.start);
    }
}

/// Gives back a block that the program does not have.
pub fn release(base: Pointer) {
    // SAFETY: the argument is not dereferenced.
    unsafe { hsa_amd_memory_pool_free(base) };
}

/// Records memory that ROCr has just made available, and that this process has not padded.
pub fn adopt(call: &Call, origin: Origin, family: Family, user: Span, block: Span) {
    let Some(session) = session::current() else {
        return;
    };
    let memory = if origin == Origin::Registered {
        Memory::Host
    } else {
        Memory::Device
    };
    let mut foreign = Foreign::new(session.host_device(), memory, origin, user);
    (foreign.family, foreign.block) = (family, block);
    checker::adopt(call, foreign);
}

fn lock(
    call: &Call,
    host: Span,
    out: *mut Pointer,
    real: impl FnOnce() -> Status,
) -> Result<(), Status> {
    real().ok()?;
    // SAFETY: ROCr has just written its result there.
    let for_agents = Span::new(unsafe { *out }, host.len);
    adopt(call, Origin::Registered, LOCKED, for_agents, for_agents);
    LOCKS.lock().push((host.start, for_agents));
    Ok(())
}

fn unlock(host: Pointer, real: impl FnOnce() -> Status) -> Result<(), Status> {
    // Of several locks at one address, there is no telling which ends. So no bound is kept.
    let ended: Vec<_> = LOCKS.lock().extract_if(.., |lock| lock.0 == host).collect();
    for (_, for_agents) in ended {
        checker::disown(Origin::Registered, for_agents);
    }
    real().ok()
}

pub fn forget_all() {
    WATCHED.lock().clear();
    LOCKS.lock().clear();
}
