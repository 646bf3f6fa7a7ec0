//! Reserved addresses, and the memory that is mapped into them. Neither is padded.

use devsan_shadow::{Family, Origin, Span};

use super::abi::*;
use super::{ROCR, memory, unless_from_hip};
use crate::checker;
use crate::process::Call;
use crate::process::hook::hooks;

const RESERVED: Family = Family("hsa_amd_vmem_address_free");
const MAPPED: Family = Family("hsa_amd_vmem_unmap");

hooks! { pub static HOOKS in ROCR, exported = true;
    fn hsa_amd_vmem_address_reserve(out: *mut Pointer, size: u64, wanted: Pointer, flags: u64) -> Status =
        |call, pass, _| unless_from_hip(call, pass, || reserve(call, out, size, flags, pass));
    fn hsa_amd_vmem_address_reserve_align(
        out: *mut Pointer, size: u64, wanted: Pointer, align: u64, flags: u64,
    ) -> Status = |call, pass, _| unless_from_hip(call, pass, || reserve(call, out, size, flags, pass));
    fn hsa_amd_vmem_address_free(address: Pointer, size: u64) -> Status =
        |call, pass, next| unless_from_hip(call, pass, || {
            memory::free(call, address, RESERVED, |address| next(address, size))
        });

    fn hsa_amd_vmem_handle_create(pool: Handle, size: u64, kind: u32, flags: u64, out: Pointer) -> Status =
        |_, pass, _| Status::of(checker::retrying(|| pass().ok()));
    fn hsa_amd_vmem_map(address: Pointer, size: u64, offset: u64, memory: Handle, flags: u64) -> Status =
        |call, pass, _| unless_from_hip(call, pass, || {
            pass().ok().inspect(|()| mapped(call, Span::new(address, size)))
        });
    fn hsa_amd_vmem_unmap(address: Pointer, size: u64) -> Status =
        |call, pass, _| unless_from_hip(call, pass, || unmap(call, Span::new(address, size), pass));
}

fn reserve(
    call: &Call,
    out: *mut Pointer,
    size: u64,
    flags: u64,
    real: impl FnOnce() -> Status,
) -> Result<(), Status> {
    real().ok()?;
    // SAFETY: ROCr has just written its result there.
    let span = Span::new(unsafe { *out }, size);
    memory::adopt(call, Origin::Reserved, RESERVED, span, span);
    // Such a range is the host's own memory, and needs no mapping.
    if flags & recent::AMD_VMEM_ADDRESS_NO_REGISTER != 0 {
        mapped(call, span);
    }
    Ok(())
}

fn mapped(call: &Call, span: Span) {
    memory::adopt(call, Origin::Mapped, MAPPED, span, span);
}

fn unmap(call: &Call, span: Span, real: impl FnOnce() -> Status) -> Result<(), Status> {
    // Noted first: afterwards another thread may map the range, and pending work may fault.
    checker::unmap(call, span);
    real().ok().inspect_err(|_| {
        if checker::lookup(span.start).is_some_and(|known| known.origin == Origin::Reserved) {
            mapped(call, span);
        }
    })
}
