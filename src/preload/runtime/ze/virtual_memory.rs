//! Address ranges that the program maps itself. They have bounds, and never redzones.

use devsan_shadow::{Family, Origin, Span};

use super::abi::{Handle, Opaque, Status};
use super::calls::calls;
use super::{device, memory};
use crate::checker::{Call, Code, Free};
use crate::process::checker;
use crate::sys::Out;

const FAMILY: Family = Family(&"zeVirtualMemFree");

calls! { pub static CALLS, exported = true;
    After fn zeVirtualMemReserve(context: Handle, hint: u64, size: u64, out: Out<u64>) =
        |call, pass, _| pass().on_success(|| adopt(call, context, Origin::Reserved, Span::new(out.value(), size)));
    After fn zeVirtualMemMap(context: Handle, address: u64, size: u64, physical: Handle, offset: u64, access: u32) =
        |call, pass, _| pass().on_success(|| adopt(call, context, Origin::Mapped, Span::new(address, size)));
    After fn zeVirtualMemUnmap(context: Handle, address: u64, size: u64) =
        |call, pass, _| checker().unmap(call, Span::new(address, size), pass);
    Before fn zeVirtualMemFree(context: Handle, address: u64, size: u64) =
        |call, pass, _| memory::free(call, context, Free::new(address, &[FAMILY]), |_| pass());

    After fn zePhysicalMemCreate(context: Handle, gpu: Handle, desc: Opaque, out: Opaque) =
        |_, pass, _| checker().with_memory(pass);
}

fn adopt(call: &Call, context: Handle, origin: Origin, span: Span) {
    checker().adopt(
        call,
        device::attach(context, device::HOST),
        (origin, FAMILY),
        span,
    );
}
