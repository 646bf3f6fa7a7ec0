//! Pools of stream-ordered memory.

use devsan_shadow::Span;

use super::DRIVER;
use super::abi::*;
use super::context::Context;
use super::driver::cuDeviceGetMemPool;
use crate::checker::{Code, output, unless_refused};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::runtime::cuda_like::pool;
use crate::sys::library::imports;
use crate::sys::{In, Out};

imports! { in DRIVER;
    fn cuMemPoolSetAccess(pool: Handle, access: &Access, count: u64) -> Status;
}

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuMemPoolCreate(out: Out<Handle>, properties: In<PoolProperties>) -> Status = |_, pass, _| pool::create(out, properties, pass);
    fn cuMemPoolDestroy(handle: Handle) -> Status = |_, pass, _| pool::shrink(handle, pass);
    fn cuMemPoolTrimTo(handle: Handle, keep: u64) -> Status = |_, pass, _| pool::shrink(handle, pass);
    fn cuMemPoolGetAttribute(handle: Handle, name: u32, out: Out<u64>) -> Status = |_, pass, _| pool::get_attribute(handle, name, out, pass);
    fn cuMemPoolSetAttribute(handle: Handle, name: u32, value: Pointer) -> Status = |_, pass, _| pool::set_attribute(handle, name, pass);
    fn cuMemPoolExportPointer(out: Pointer, address: Pointer) -> Status =
        |call, pass, _| unless_refused(checker().range(call, Span::new(address, 1)), pass);

    fn cuCtxEnablePeerAccess(peer: Handle, flags: u32) -> Status = |_, pass, _| pass().on_success(|| {
        if checker().stands_in_for_pools() {
            open_pool_of(peer);
        }
    });
}

/// Peer access covers a framework's own pool, but not the stream-ordered memory that takes its place.
fn open_pool_of(peer: Handle) -> Option<Status> {
    let (owner, user) = (Context::named(peer)?.ordinal, Context::current()?.ordinal);
    let access = Access {
        location_type: MEM_LOCATION_TYPE_DEVICE,
        location: user,
        flags: MEM_ACCESS_FLAGS_PROT_READWRITE,
    };
    // SAFETY: both numbers are those of GPUs, and there is one description.
    unsafe {
        Some(cuMemPoolSetAccess(
            output(|pool| cuDeviceGetMemPool(pool, owner)).ok()?,
            &access,
            1,
        ))
    }
}
