//! Calls that take or give the base or the size of an allocation. The program sees its buffer.

use devsan_shadow::{Origin, Span};

use super::abi::*;
use super::context::Context;
use super::device::Gpu;
use super::driver::*;
use crate::checker::{self, Known};
use crate::process::hook::hooks;

/// An address that is in no allocation, for the driver to answer about in its own way.
const NOWHERE: Pointer = 1;

/// The block that the driver sees at `address`.
pub fn allocation_at(address: Pointer) -> Option<Span> {
    let mut size = 0;
    // SAFETY: the pointers are to locals.
    let start = get(|start| unsafe { cuMemGetAddressRange_v2(start, &mut size, address) });
    start.ok().map(|start| Span::new(start, size))
}

/// The GPU whose own memory holds `address`.
pub fn home_of(address: Pointer) -> Option<i32> {
    // SAFETY: the pointer is to a local, and both attributes take less than its 8 bytes.
    let ask = |name| get(|value| unsafe { cuPointerGetAttribute(value, name, address) }).ok();
    let is_on_device = ask(POINTER_ATTRIBUTE_MEMORY_TYPE)? == u64::from(MEMORYTYPE_DEVICE);
    ask(POINTER_ATTRIBUTE_DEVICE_ORDINAL)
        .filter(|_| is_on_device)
        .map(|ordinal| ordinal as i32)
}

/// A buffer that the driver sees otherwise than the program does.
fn disguised(address: Pointer) -> Option<Known> {
    let is_block = |it: &Known| matches!(it.origin, Origin::Allocated | Origin::Imported);
    checker::lookup(address).filter(|it| is_block(it) && (it.user != it.block || !it.live))
}

/// Asks about `address`, and corrects the `answers`: each is an attribute and its place.
fn ask(
    address: Pointer,
    answers: impl IntoIterator<Item = (u32, *mut u64)>,
    real: impl FnOnce(Pointer) -> Status,
) -> Status {
    let Some(Known { user, live, .. }) = disguised(address) else {
        return real(address);
    };
    if !live || !user.contains(address) {
        return real(NOWHERE);
    }
    let status = real(address);
    for (name, place) in answers
        .into_iter()
        .filter(|it| status == SUCCESS && !it.1.is_null())
    {
        let value = match name {
            POINTER_ATTRIBUTE_RANGE_START_ADDR => user.start,
            POINTER_ATTRIBUTE_RANGE_SIZE => user.len,
            _ => continue,
        };
        // SAFETY: the driver has just written 8 bytes there.
        unsafe { place.write_unaligned(value) };
    }
    status
}

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuMemGetAddressRange_v2(start: *mut Pointer, size: *mut u64, address: Pointer) -> Status = |_, _, next| {
        let answers = [(POINTER_ATTRIBUTE_RANGE_START_ADDR, start), (POINTER_ATTRIBUTE_RANGE_SIZE, size)];
        ask(address, answers, |address| next(start, size, address))
    };

    fn cuPointerGetAttribute(place: *mut u64, name: u32, address: Pointer) -> Status =
        |_, _, next| ask(address, [(name, place)], |address| next(place, name, address));

    fn cuPointerGetAttributes(count: u32, names: *const u32, places: *const *mut u64, address: Pointer) -> Status =
    |_, _, next| {
        // SAFETY: the program gives `count` of each.
        let answers = unsafe { array(names, count as usize).iter().zip(array(places, count as usize)) };
        let answers = answers.map(|(&name, &place)| (name, place));
        ask(address, answers, |address| next(count, names, places, address))
    };

    fn cuPointerSetAttribute(value: Pointer, name: u32, address: Pointer) -> Status = |_, pass, _| {
        checker::never_reuse(address);
        pass()
    };

    /// Managed memory is attached whole: by its base, with its size or none.
    fn cuStreamAttachMemAsync | cuStreamAttachMemAsync_ptsz(
        stream: Handle, start: Pointer, size: u64, flags: u32,
    ) -> Status = |_, pass, next| {
        let is_whole = |it: &Known| it.live && it.user.start == start && [0, it.user.len].contains(&size);
        disguised(start).filter(is_whole).map_or_else(pass, |it| next(stream, it.block.start, 0, flags))
    };

    /// What is in quarantine counts as free: an allocation that needs it gets it.
    fn cuMemGetInfo_v2(free: *mut u64, total: *mut u64) -> Status = |_, pass, _| {
        let status = pass();
        // SAFETY: the driver has just filled in those that are not null.
        let (free, total) = unsafe { (free.as_mut(), total.as_ref()) };
        if let (SUCCESS, Some(free), Some(context)) = (status, free, Context::current()) {
            let held = [context.device, Gpu::attach_itself(context.ordinal)].map(checker::held_bytes);
            *free = (*free + held.iter().sum::<u64>()).min(*total.unwrap_or(&u64::MAX));
        }
        status
    };
}
