//! Calls that take or give the base or the size of an allocation. The program sees its buffer.

use devsan_shadow::Span;

use super::DRIVER;
use super::abi::*;
use super::context::Context;
use crate::checker::{Call, Code, NOWHERE, View, output};
use crate::clients;
use crate::process::checker;
use crate::process::hook::hooks;
use crate::report::sink;
use crate::sys::{In, Out};

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuMemGetAddressRange_v2(start: Out<Pointer>, size: Out<u64>, address: Pointer) -> Status =
        |_, _, next| checker().query(address, |at| next(start, size, at), |buffer| {
            start.set(buffer.start);
            size.set(buffer.len);
        });

    fn cuPointerGetAttribute(out: Out<u64>, name: u32, address: Pointer) -> Status = |call, _, next| {
        let status = checker().query(address, |at| next(out, name, at), |buffer| correct(call, name, out, buffer));
        if status == ERROR_INVALID_VALUE {
            checker().explain_refusal(call, address);
        }
        status
    };

    fn cuMemHostGetFlags(out: Pointer, address: Pointer) -> Status =
        |_, _, next| checker().query(address, |at| next(out, at), drop);
    fn cuMemHostGetDevicePointer_v2(out: Out<Pointer>, address: Pointer, flags: u32) -> Status =
        |_, _, next| checker().query(address, |at| next(out, at, flags), drop);

    fn cuPointerGetAttributes(count: u32, names: In<u32>, outs: In<Out<u64>>, address: Pointer) -> Status =
        |call, _, next| checker().query(address, |at| next(count, names, outs, at), |buffer| {
            // SAFETY: the program gives `count` of each.
            let answers = unsafe { names.array(count).iter().zip(outs.array(count)) };
            answers.for_each(|(&name, &out)| correct(call, name, out, buffer));
        });

    /// Libraries tell by this whether the program has mapped a buffer itself.
    fn cuMemRetainAllocationHandle(out: Pointer, address: Pointer) -> Status =
        |_, pass, next| if is_guarded(address) { next(out, NOWHERE) } else { pass() };

    fn cuPointerSetAttribute(value: Pointer, name: u32, address: Pointer) -> Status = |_, pass, _| {
        checker().never_reuse(address);
        match pass() {
            // Its one setting is for RDMA, and mapped memory does not have it.
            ERROR_NOT_SUPPORTED if is_guarded(address) => {
                sink::warn("cuPointerSetAttribute fails on a buffer with guard pages; run this process with guard_pages=off");
                ERROR_NOT_SUPPORTED
            }
            status => status,
        }
    };

    /// Managed memory is attached whole: by its base, with its size or none.
    fn cuStreamAttachMemAsync | cuStreamAttachMemAsync_ptsz(
        stream: Handle, start: Pointer, size: u64, flags: u32,
    ) -> Status = |_, pass, next| match checker().view(start) {
        View::Buffer(known) if known.is_padded() && known.user.start == start && [0, known.user.len].contains(&size) => {
            next(stream, known.block.start, 0, flags)
        }
        _ => pass(),
    };

    fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) -> Status = |_, pass, _| pass().on_success(|| {
        if let Some(context) = Context::current() {
            free.set(checker().free_memory(context.device, free.value(), total.get()));
        }
    });
}

fn is_guarded(address: Pointer) -> bool {
    checker()
        .lookup(address)
        .is_some_and(|known| known.is_guarded)
}

/// Other attributes than these may take less than the 8 bytes of `out`.
fn correct(call: &Call, attribute: u32, out: Out<u64>, buffer: Span) {
    match attribute {
        POINTER_ATTRIBUTE_RANGE_START_ADDR => out.set(buffer.start),
        POINTER_ATTRIBUTE_RANGE_SIZE => out.set(buffer.len),
        // Mapped memory belongs to no context.
        POINTER_ATTRIBUTE_CONTEXT => {
            let guarded = checker()
                .lookup(buffer.start)
                .filter(|known| known.is_guarded);
            if let Some(context) = guarded.and_then(|known| Context::owning(known.device)) {
                out.set(context.handle);
            }
        }
        // NCCL takes a 0 for memory that the program has mapped, and fails when that has no handle.
        POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE
            if is_guarded(buffer.start) && clients::is_nccl(call.site().stack) =>
        {
            // SAFETY: the answer is a boolean, so it has at least this byte.
            unsafe { out.cast::<u8>() }.set(1);
        }
        // No later buffer may have it.
        POINTER_ATTRIBUTE_BUFFER_ID => checker().never_reuse(buffer.start),
        _ => {}
    }
}

/// The block that the driver sees at `address`.
pub fn allocation_at(address: Pointer) -> Option<Span> {
    let mut size = 0;
    // SAFETY: any address may be asked about.
    let start =
        output(|start| unsafe { cuMemGetAddressRange_v2(start, Out::to(&mut size), address) });
    start.ok().map(|start| Span::new(start, size))
}

/// The GPU whose own memory holds `address`.
pub fn home_of(address: Pointer) -> Option<i32> {
    // SAFETY: both attributes take less than the 8 bytes that they are given.
    let ask = |name| output(|value| unsafe { cuPointerGetAttribute(value, name, address) }).ok();
    let is_on_device = ask(POINTER_ATTRIBUTE_MEMORY_TYPE)? == u64::from(MEMORYTYPE_DEVICE);
    ask(POINTER_ATTRIBUTE_DEVICE_ORDINAL)
        .filter(|_| is_on_device)
        .map(|ordinal| ordinal as i32)
}
