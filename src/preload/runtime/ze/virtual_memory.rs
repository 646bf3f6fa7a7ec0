//! Address ranges that the program maps itself. They have bounds, and never redzones.

use devsan_shadow::{Family, Origin, Span};

use super::abi::{Desc, Handle, PhysicalDesc, Status};
use super::calls::calls;
use super::{API, device, memory};
use crate::checker::{Call, Code, Free};
use crate::process::checker;
use crate::sys::Out;

const FAMILY: Family = Family(&"zeVirtualMemFree");
const PHYSICAL: Family = Family(&"zePhysicalMemDestroy");

calls! { pub static CALLS, exported = true;
    After fn zeVirtualMemReserve(context: Handle, hint: u64, size: u64, out: Out<u64>) =
        |call, pass, _| pass().on_success(|| adopt(call, context, Origin::Reserved, Span::new(out.value(), size)));
    After fn zeVirtualMemMap(context: Handle, address: u64, size: u64, physical: Handle, offset: u64, access: u32) =
        |call, pass, _| pass().on_success(|| adopt(call, context, Origin::Mapped, Span::new(address, size)));
    After fn zeVirtualMemUnmap(context: Handle, address: u64, size: u64) =
        |call, pass, _| checker().unmap(call, Span::new(address, size), pass);
    Before fn zeVirtualMemFree(context: Handle, address: u64, size: u64) =
        |call, pass, _| memory::free(call, context, Free::new(address, &[FAMILY]), |_| pass());

    After fn zePhysicalMemCreate(context: Handle, gpu: Handle, desc: Desc<PhysicalDesc>, out: Out<Handle>) =
        |call, pass, _| checker().with_memory(pass).on_success(|| {
            let (device, size) = (device::attach(context, gpu), desc.fields().map_or(0, |it| it.size));
            checker().adopt_object(call, device, Origin::Physical, PHYSICAL, API.id(out.value()), size);
        });
    Before fn zePhysicalMemDestroy(context: Handle, physical: Handle) = |_, pass, _| {
        checker().release_object(API.id(physical));
        pass()
    };
}

fn adopt(call: &Call, context: Handle, origin: Origin, span: Span) {
    checker().adopt(
        call,
        device::attach(context, device::HOST),
        origin,
        FAMILY,
        span,
    );
}
