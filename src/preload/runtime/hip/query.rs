//! Questions about memory, answered for the program's buffer rather than the block around it.

use devsan_shadow::Span;

use super::abi::*;
use super::device::{self, Heap};
use super::status::quietly;
use super::{HIP, ordered};
use crate::checker;
use crate::process::hook::hooks;

hooks! { pub static HOOKS in HIP, exported = true;
    fn hipMemGetAddressRange(base: *mut Pointer, size: *mut u64, address: Pointer) -> Status =
        |_, _, next| ask(address, |at| next(base, size, at), |user| {
            // SAFETY: HIP has just written to those that are not null.
            unsafe { (replace(base, user.start), replace(size, user.len)) };
        });
    fn hipMemPtrGetInfo(address: Pointer, size: *mut u64) -> Status = |_, _, next|
        // SAFETY: HIP has just written there.
        ask(address, |at| next(at, size), |user| unsafe { replace(size, user.len) });
    fn hipPointerGetAttribute(value: *mut (), attribute: u32, address: Pointer) -> Status =
        |_, _, next| ask(address, |at| next(value, attribute, at), |user| {
            // SAFETY: HIP has just written that attribute there.
            unsafe { correct(attribute, value, user) };
        });
    fn hipDrvPointerGetAttributes(
        count: u32, attributes: *const u32, values: *const *mut (), address: Pointer,
    ) -> Status = |_, _, next| ask(address, |at| next(count, attributes, values, at), |user| {
        // SAFETY: HIP has just gone through both arrays.
        (0..count as usize).for_each(|i| unsafe { correct(*attributes.add(i), *values.add(i), user) });
    });
    fn hipPointerGetAttributes(out: Pointer, address: Pointer) -> Status =
        |_, _, next| ask(address, |at| next(out, at), |_| ());
    fn hipHostGetFlags(out: Pointer, address: Pointer) -> Status =
        |_, _, next| ask(address, |at| next(out, at), |_| ());
    fn hipHostGetDevicePointer(out: Pointer, address: Pointer, flags: u32) -> Status =
        |_, _, next| ask(address, |at| next(out, at, flags), |_| ());

    fn hipMemGetInfo(free: *mut u64, total: *mut u64) -> Status = |_, pass, _| {
        let heaps = [Heap::Device, Heap::Pool].map(device::attach_current);
        let held: u64 = heaps.into_iter().flatten().map(checker::held_bytes).sum();
        pass().then(|| {
            // SAFETY: HIP has just written to those that are not null.
            if let (Some(free), total) = unsafe { (free.as_mut(), total.as_ref()) } {
                *free = (*free + held + ordered::parked_bytes()).min(*total.unwrap_or(&u64::MAX));
            }
        })
    };
}

/// Puts a question about `address` to HIP. If that is in a padded buffer, `correct` gets the buffer.
fn ask(
    address: Pointer,
    real: impl FnOnce(Pointer) -> Status,
    correct: impl FnOnce(Span),
) -> Status {
    /// Stands in for redzones and quarantined buffers, of which the program must not hear.
    static NOT_A_BUFFER: u8 = 0;
    match checker::lookup(address) {
        Some(it) if it.live && it.user == it.block => real(address),
        Some(it) if it.live && it.user.contains(address) => real(address).then(|| correct(it.user)),
        Some(_) => real((&raw const NOT_A_BUFFER).addr() as u64),
        None => real(address),
    }
}

/// # Safety
/// `out` is null or can be written.
unsafe fn replace<T>(out: *mut T, value: T) {
    if !out.is_null() {
        // SAFETY: the caller's promise.
        unsafe { out.write_unaligned(value) };
    }
}

/// # Safety
/// `value` is null or holds that attribute.
unsafe fn correct(attribute: u32, value: *mut (), user: Span) {
    // SAFETY: the caller's promise. HIP writes only 32 bits of the size.
    unsafe {
        match attribute {
            ATTRIBUTE_RANGE_START => replace(value.cast(), user.start),
            ATTRIBUTE_RANGE_SIZE => replace(value.cast(), user.len as u32),
            _ => {}
        }
    }
}

/// The block that HIP itself sees at `address`.
pub fn allocation_at(address: Pointer) -> Option<Span> {
    let mut block = Span::default();
    // SAFETY: both pointers are to a local.
    let status =
        quietly(|| unsafe { hipMemGetAddressRange(&mut block.start, &mut block.len, address) });
    (status == SUCCESS).then_some(block)
}
