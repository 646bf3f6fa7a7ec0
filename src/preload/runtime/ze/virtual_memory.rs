//! Address ranges that the program maps itself. They have bounds, and never redzones.

use devsan_shadow::{Family, Memory, Origin, Span};

use super::abi::{Handle, Opaque, Ptr, Status};
use super::calls::calls;
use super::{device, memory};
use crate::checker::{self, Foreign, Free};
use crate::process::Call;

const FAMILY: Family = Family("zeVirtualMemFree");

calls! { pub static CALLS, exported = true;
    After fn zeVirtualMemReserve(context: Handle, hint: u64, size: u64, out: Ptr<u64>) =
        |call, pass, _| pass().on_success(|| adopt(call, context, Origin::Reserved, Span::new(out.value(), size)));
    After fn zeVirtualMemMap(context: Handle, address: u64, size: u64, physical: Handle, offset: u64, access: u32) =
        |call, pass, _| pass().on_success(|| adopt(call, context, Origin::Mapped, Span::new(address, size)));
    After fn zeVirtualMemUnmap(context: Handle, address: u64, size: u64) =
        |call, pass, _| pass().on_success(|| checker::unmap(call, Span::new(address, size)));
    Before fn zeVirtualMemFree(context: Handle, address: u64, size: u64) =
        |call, pass, _| memory::free(call, context, Free::new(address, &[FAMILY]), |_| pass());

    After fn zePhysicalMemCreate(context: Handle, gpu: Handle, desc: Opaque, out: Opaque) =
        |_, pass, _| Status::from(checker::retrying(|| pass().result()));
}

fn adopt(call: &Call, context: Handle, origin: Origin, span: Span) {
    let device = device::attach(context, device::HOST);
    checker::adopt(
        call,
        Foreign {
            family: FAMILY,
            ..Foreign::new(device, Memory::Device, origin, span)
        },
    );
}
