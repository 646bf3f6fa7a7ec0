//! Reserved addresses, and the memory that is mapped into them.

use devsan_shadow::{Family, Origin, Span};

use super::abi::*;
use super::device::{self, Kind};
use super::{API, HIP, memory};
use crate::checker::{Call, Code, NOWHERE};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::Out;

const FAMILY: Family = Family(&"hipMemAddressFree");
const PHYSICAL: Family = Family(&"hipMemRelease");

hooks! { pub static HOOKS in HIP, exported = true;
    fn hipMemAddressReserve(out: Out<Pointer>, size: u64, align: u64, hint: Pointer, flags: u64) -> Status =
        |call, pass, _| pass().on_success(|| adopt(call, Origin::Reserved, Span::new(out.value(), size)));
    fn hipMemAddressFree(address: Pointer, size: u64) -> Status =
        |call, _, next| memory::end_foreign(call, address, FAMILY, |base| next(base, size));

    fn hipMemCreate(out: Out<Handle>, size: u64, properties: Pointer, flags: u64) -> Status =
        |call, pass, _| memory::with_memory(pass).on_success(|| if let Ok(device) = device::attach_current(Kind::Lasting) {
            checker().adopt_object(call, device, Origin::Physical, PHYSICAL, API.id(out.value()), size);
        });
    fn hipMemRetainAllocationHandle(out: Out<Handle>, address: Pointer) -> Status =
        |_, pass, next| match checker().lookup(address) {
            // Libraries tell by this whether the program has mapped a buffer itself.
            Some(known) if known.is_guarded => next(out, NOWHERE),
            _ => pass().on_success(|| checker().retain_object(API.id(out.value()))),
        };
    fn hipMemRelease(physical: Handle) -> Status = |_, pass, _| {
        checker().release_object(API.id(physical));
        pass()
    };
    fn hipMemMap(address: Pointer, size: u64, offset: u64, memory: Handle, flags: u64) -> Status =
        |call, pass, _| pass().on_success(|| adopt(call, Origin::Mapped, Span::new(address, size)));
    fn hipMemUnmap(address: Pointer, size: u64) -> Status =
        |call, pass, _| checker().unmap(call, Span::new(address, size), pass);
}

fn adopt(call: &Call, origin: Origin, span: Span) {
    if let Ok(device) = device::attach_current(Kind::Lasting) {
        checker().adopt(call, device, origin, FAMILY, span);
    }
}
