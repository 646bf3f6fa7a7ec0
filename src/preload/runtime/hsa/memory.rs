//! Allocating and freeing.

use devsan_shadow::{Family, Memory, Origin, Span};

use super::abi::*;
use super::guarded::Guarded;
use super::{ROCR, driver, session, unless_from_hip};
use crate::checker::{Call, Code, Free, Request, output};
use crate::process::hook::hooks;
use crate::process::{checker, reentry};
use crate::sys::Out;

/// Pools and regions are one allocator, and either free call takes the buffers of both.
pub const ALLOCATED: Family = Family(&"hsa_amd_memory_pool_free");

hooks! { pub static HOOKS in ROCR, exported = true;
    @Allocating fn hsa_amd_memory_pool_allocate(pool: Handle, size: u64, flags: u32, out: Out<Pointer>) -> Status =
        |call, pass, next| unless_from_hip(pass, || {
            allocate(call, pool, Some(flags), size, out, |size, out| next(pool, size, flags, out))
        });
    /// Unlike a pool's, this memory is open to all agents. So neither can serve for the other.
    @Allocating fn hsa_memory_allocate(region: Handle, size: u64, out: Out<Pointer>) -> Status =
        |call, pass, next| unless_from_hip(pass, || {
            allocate(call, region, None, size, out, |size, out| next(region, size, out))
        });
    @Freeing fn hsa_amd_memory_pool_free | hsa_memory_free(address: Pointer) -> Status =
        |call, pass, next| unless_from_hip(pass, || {
            if let Some(buffer) = Guarded::starting_at(address) {
                buffer.end();
            }
            free(call, address, ALLOCATED, next)
        });

    /// The callback must run before the free returns, so the free cannot be put off.
    fn hsa_amd_register_deallocation_callback(address: Pointer, callback: Pointer, data: Pointer) -> Status =
        |_, pass, next| unless_from_hip(pass, || match Guarded::at(address) {
            Some(buffer) => buffer.add_callback(address, callback, data),
            None => checker().query(address, |at| next(at, callback, data), drop).on_success(|| checker().share(address)),
        });
    fn hsa_amd_deregister_deallocation_callback(address: Pointer, callback: Pointer) -> Status =
        |_, pass, _| Guarded::at(address).map_or_else(pass, |buffer| buffer.remove_callback(address, callback));
}

/// Only a pool's allocation has `flags`.
fn allocate(
    call: &Call,
    handle: Handle,
    flags: Option<u32>,
    size: u64,
    out: Out<Pointer>,
    real: impl Fn(u64, Out<Pointer>) -> Status,
) -> Status {
    let known = session::current().and_then(|session| Some((session.pool(handle)?, session)));
    let Some((pool, session)) = known.filter(|_| !out.is_null()) else {
        return real(size, out);
    };
    let mut request = Request::new(session.device(pool.owner), pool.memory, ALLOCATED, size);
    // Host memory always comes zeroed, and programs have come to rely on that.
    request.class = (flags == Some(0) && pool.memory == Memory::Device).then_some(pool.number);
    request.guardable = checker().is_guarding()
        && flags.unwrap_or(0) == 0
        && session
            .mapper(pool.owner)
            .is_some_and(|mapper| mapper.serves(handle));
    let address = checker().allocate(call, request, |size| output(|out| real(size, out)));
    Status::of(address.map(|address| out.set(address)))
}

/// For every call that ends a buffer, each with its own family.
pub fn free(
    call: &Call,
    address: Pointer,
    family: Family,
    real: impl FnOnce(Pointer) -> Status,
) -> Status {
    match session::current() {
        // With a device attached, the checker can ask ROCr about a pointer that it does not know.
        Some(session) => drop(session.host_device()),
        None if driver::is_running() => return real(address),
        None => {}
    }
    // ROCr runs the program's deallocation callbacks in there.
    checker().free(call, Free::new(address, &[family]), |base| {
        reentry::with_callbacks(|| real(base))
    })
}

/// Gives back a block that the program does not have.
pub fn release(base: Pointer) {
    // SAFETY: the argument is not dereferenced.
    unsafe { hsa_amd_memory_pool_free(base) };
}

/// Records memory that ROCr has just made available, and that belongs to no one GPU.
pub fn adopt(call: &Call, origin: Origin, family: Family, span: Span) {
    if let Some(session) = session::current() {
        checker().adopt(call, session.host_device(), origin, family, span);
    }
}
