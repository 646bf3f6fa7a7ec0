//! Reserved addresses, and the memory that is mapped into them.

use devsan_shadow::{Family, Origin, Span};

use super::abi::*;
use super::guarded::Guarded;
use super::{API, ROCR, memory, session, unless_from_hip};
use crate::checker::{Call, Code, NOWHERE};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::Out;

const RESERVED: Family = Family(&"hsa_amd_vmem_address_free");
const MAPPED: Family = Family(&"hsa_amd_vmem_unmap");
const PHYSICAL: Family = Family(&"hsa_amd_vmem_handle_release");

hooks! { pub static HOOKS in ROCR, exported = true;
    fn hsa_amd_vmem_address_reserve(out: Out<Pointer>, size: u64, wanted: Pointer, flags: u64) -> Status =
        |call, pass, _| unless_from_hip(pass, || pass().on_success(|| reserved(call, Span::new(out.value(), size), flags)));
    fn hsa_amd_vmem_address_reserve_align(
        out: Out<Pointer>, size: u64, wanted: Pointer, align: u64, flags: u64,
    ) -> Status =
        |call, pass, _| unless_from_hip(pass, || pass().on_success(|| reserved(call, Span::new(out.value(), size), flags)));
    fn hsa_amd_vmem_address_free(address: Pointer, size: u64) -> Status =
        |call, pass, next| unless_from_hip(pass, || memory::free(call, address, RESERVED, |address| next(address, size)));

    fn hsa_amd_vmem_handle_create(pool: Handle, size: u64, kind: u32, flags: u64, out: Out<Handle>) -> Status = |call, pass, _| {
        let create = || checker().with_memory(pass);
        unless_from_hip(create, || create().on_success(|| if let Some(session) = session::current() {
            checker().adopt_object(call, session.host_device(), Origin::Physical, PHYSICAL, API.id(out.value()), size);
        }))
    };
    fn hsa_amd_vmem_retain_alloc_handle(out: Out<Handle>, address: Pointer) -> Status =
        |_, pass, next| match Guarded::at(address) {
            Some(_) => next(out, NOWHERE),
            None => pass().on_success(|| checker().retain_object(API.id(out.value()))),
        };
    fn hsa_amd_vmem_handle_release(physical: Handle) -> Status = |_, pass, _| {
        checker().release_object(API.id(physical));
        pass()
    };
    fn hsa_amd_vmem_map(address: Pointer, size: u64, offset: u64, physical: Handle, flags: u64) -> Status =
        |call, pass, _| unless_from_hip(pass, || {
            pass().on_success(|| memory::adopt(call, Origin::Mapped, MAPPED, Span::new(address, size)))
        });
    fn hsa_amd_vmem_unmap(address: Pointer, size: u64) -> Status =
        |call, pass, _| unless_from_hip(pass, || checker().unmap(call, Span::new(address, size), pass));
}

fn reserved(call: &Call, span: Span, flags: u64) {
    memory::adopt(call, Origin::Reserved, RESERVED, span);
    // Such a range is the host's own memory, and needs no mapping.
    if flags & recent::AMD_VMEM_ADDRESS_NO_REGISTER != 0 {
        memory::adopt(call, Origin::Mapped, MAPPED, span);
    }
}
