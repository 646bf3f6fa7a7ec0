//! Questions about memory, answered for the program's buffer rather than the block around it.

use devsan_shadow::Span;

use super::HIP;
use super::abi::*;
use super::device::{self, Kind};
use super::status::quietly;
use crate::checker::Code;
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::{In, Out};

hooks! { pub static HOOKS in HIP, exported = true;
    fn hipMemGetAddressRange(base: Out<Pointer>, size: Out<u64>, address: Pointer) -> Status =
        |_, _, next| checker().query(address, |at| next(base, size, at), |buffer| {
            base.set(buffer.start);
            size.set(buffer.len);
        });
    fn hipMemPtrGetInfo(address: Pointer, size: Out<u64>) -> Status =
        |_, _, next| checker().query(address, |at| next(at, size), |buffer| size.set(buffer.len));
    fn hipPointerGetAttribute(value: Out<()>, attribute: u32, address: Pointer) -> Status =
    |call, _, next| {
        // SAFETY: HIP has just written that attribute there.
        let correct = |buffer| unsafe { correct(attribute, value, buffer) };
        let status = checker().query(address, |at| next(value, attribute, at), correct);
        if status == Status::INVALID_ARGUMENT {
            checker().explain_refusal(call, address);
        }
        status
    };
    fn hipDrvPointerGetAttributes(count: u32, attributes: In<u32>, values: In<Out<()>>, address: Pointer) -> Status =
        |_, _, next| checker().query(address, |at| next(count, attributes, values, at), |buffer| {
            // SAFETY: HIP has just gone through `count` of each, and written each attribute.
            unsafe {
                for (&attribute, &value) in attributes.array(count).iter().zip(values.array(count)) {
                    correct(attribute, value, buffer);
                }
            }
        });
    fn hipPointerGetAttributes | hipHostGetFlags(out: Pointer, address: Pointer) -> Status =
        |_, _, next| checker().query(address, |at| next(out, at), drop);
    fn hipPointerSetAttribute(value: Pointer, attribute: u32, address: Pointer) -> Status =
    |_, _, next| {
        checker().never_reuse(address);
        checker().query(address, |at| next(value, attribute, at), drop)
    };
    fn hipHostGetDevicePointer(out: Pointer, address: Pointer, flags: u32) -> Status =
        |_, _, next| checker().query(address, |at| next(out, at, flags), drop);

    fn hipMemGetInfo(free: Out<u64>, total: Out<u64>) -> Status = |_, pass, _| {
        let Ok(device) = device::attach_current(Kind::Device) else { return pass() };
        pass().on_success(|| free.set(checker().free_memory(device, free.value(), total.get())))
    };
}

/// # Safety
/// `value` must hold that attribute.
unsafe fn correct(attribute: u32, value: Out<()>, buffer: Span) {
    // SAFETY: the caller's promise. HIP writes only 32 bits of the size.
    unsafe {
        match attribute {
            POINTER_ATTRIBUTE_RANGE_START_ADDR => value.cast().set(buffer.start),
            POINTER_ATTRIBUTE_RANGE_SIZE => value.cast().set(buffer.len as u32),
            // No later buffer may have it.
            POINTER_ATTRIBUTE_BUFFER_ID => checker().never_reuse(buffer.start),
            _ => {}
        }
    }
}

/// The block that HIP itself sees at `address`.
pub fn allocation_at(address: Pointer) -> Option<Span> {
    let Span { mut start, mut len } = Span::default();
    // SAFETY: any address may be asked about.
    let status = quietly(|| unsafe {
        hipMemGetAddressRange(Out::to(&mut start), Out::to(&mut len), address)
    });
    status.is_ok().then_some(Span::new(start, len))
}
