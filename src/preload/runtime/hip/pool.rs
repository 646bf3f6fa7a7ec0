//! Pools of stream-ordered memory.

use super::HIP;
use super::abi::*;
use crate::process::hook::hooks;
use crate::runtime::cuda_like::pool;
use crate::sys::{In, Out};

hooks! { pub static HOOKS in HIP, exported = true;
    fn hipMemPoolCreate(out: Out<Handle>, properties: In<PoolProperties>) -> Status = |_, pass, _| pool::create(out, properties, pass);
    fn hipMemPoolDestroy(handle: Handle) -> Status = |_, pass, _| pool::shrink(handle, pass);
    fn hipMemPoolTrimTo(handle: Handle, keep: u64) -> Status = |_, pass, _| pool::shrink(handle, pass);
    fn hipMemPoolGetAttribute(handle: Handle, name: u32, out: Out<u64>) -> Status = |_, pass, _| pool::get_attribute(handle, name, out, pass);
    fn hipMemPoolSetAttribute(handle: Handle, name: u32, value: Pointer) -> Status = |_, pass, _| pool::set_attribute(handle, name, pass);
}
