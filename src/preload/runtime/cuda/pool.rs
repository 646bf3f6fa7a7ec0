//! Pools of stream-ordered memory.

use devsan_shadow::Span;

use super::DRIVER;
use super::abi::*;
use crate::checker::unless_refused;
use crate::process::checker;
use crate::process::hook::hooks;
use crate::runtime::cuda_like::pool;
use crate::sys::{In, Out};

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuMemPoolCreate(out: Out<Handle>, properties: In<PoolProperties>) -> Status = |_, pass, _| pool::create(out, properties, pass);
    fn cuMemPoolDestroy(handle: Handle) -> Status = |_, pass, _| pool::shrink(handle, pass);
    fn cuMemPoolTrimTo(handle: Handle, keep: u64) -> Status = |_, pass, _| pool::shrink(handle, pass);
    fn cuMemPoolGetAttribute(handle: Handle, name: u32, out: Out<u64>) -> Status = |_, pass, _| pool::get_attribute(handle, name, out, pass);
    fn cuMemPoolSetAttribute(handle: Handle, name: u32, value: Pointer) -> Status = |_, pass, _| pool::set_attribute(handle, name, pass);
    fn cuMemPoolExportPointer(out: Pointer, address: Pointer) -> Status =
        |call, pass, _| unless_refused(checker().range(call, Span::new(address, 1)), pass);
}
