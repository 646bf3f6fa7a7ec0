//! Reserved addresses, and the memory that is mapped into them.

use devsan_shadow::{Family, Origin, Span};

use super::abi::*;
use super::device::Gpu;
use super::{DRIVER, memory};
use crate::checker::{Call, Code, Free, Timing};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::Out;

const FAMILY: Family = Family(&"cuMemAddressFree");

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuMemAddressReserve(out: Out<Pointer>, size: u64, align: u64, hint: Pointer, flags: u64) -> Status =
        |call, pass, _| pass().on_success(|| adopt(call, Origin::Reserved, Span::new(out.value(), size)));
    fn cuMemAddressFree(start: Pointer, size: u64) -> Status = |call, _, next| {
        memory::free(call, Free { timing: Timing::Waited, ..Free::new(start, &[FAMILY]) }, |start| next(start, size))
    };
    fn cuMemMap(start: Pointer, size: u64, offset: u64, physical: u64, flags: u64) -> Status =
        |call, pass, _| pass().on_success(|| adopt(call, Origin::Mapped, Span::new(start, size)));
    fn cuMemUnmap(start: Pointer, size: u64) -> Status =
        |call, pass, _| checker().unmap(call, Span::new(start, size), pass);
}

/// Virtual memory needs no context, and one reservation may hold memory of any GPU.
fn adopt(call: &Call, origin: Origin, span: Span) {
    checker().adopt(call, Gpu::attach_itself(0), origin, FAMILY, span);
}
