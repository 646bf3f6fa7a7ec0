//! Calls that name memory and copy none. The driver would refuse a freed or an oversized range, but
//! it takes the quarantine and the padding for allocated.

use devsan_shadow::Span;

use super::DRIVER;
use super::abi::*;
use super::stream::enqueue;
use crate::checker::{Call, Code, Refused, unless_refused};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::In;

type List<'call> = In<'call, u64>;

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuMemAdvise(start: Pointer, size: u64, advice: u32, ordinal: i32) -> Status =
        |call, pass, _| unless_refused(pages(call, start, size), pass);
    fn cuMemAdvise_v2(start: Pointer, size: u64, advice: u32, location: u64) -> Status =
        |call, pass, _| unless_refused(pages(call, start, size), pass);
    fn cuMemRangeGetAttribute(out: Pointer, room: u64, name: u32, start: Pointer, size: u64) -> Status =
        |call, pass, _| unless_refused(pages(call, start, size), pass);
    fn cuMemRangeGetAttributes(outs: Pointer, rooms: Pointer, names: Pointer, count: u64, start: Pointer, size: u64) -> Status =
        |call, pass, _| unless_refused(pages(call, start, size), pass);

    fn cuMemPrefetchAsync | cuMemPrefetchAsync_ptsz(start: Pointer, size: u64, ordinal: i32, stream: Handle) -> Status =
        |call, pass, _| migrate(call, pages(call, start, size), stream, pass);
    fn cuMemPrefetchAsync_v2 | cuMemPrefetchAsync_v2_ptsz(
        start: Pointer, size: u64, location: u64, flags: u32, stream: Handle,
    ) -> Status = |call, pass, _| migrate(call, pages(call, start, size), stream, pass);
    fn cuMemPrefetchBatchAsync | cuMemPrefetchBatchAsync_ptsz
    | cuMemDiscardAndPrefetchBatchAsync | cuMemDiscardAndPrefetchBatchAsync_ptsz(
        starts: List, sizes: List, count: usize, locations: Pointer, indices: Pointer,
        location_count: usize, flags: u64, stream: Handle,
    ) -> Status =
        // SAFETY: the driver reads `count` of each. Likewise below.
        |call, pass, _| migrate(call, unsafe { all_pages(call, [starts, sizes], count) }, stream, pass);
    fn cuMemDiscardBatchAsync | cuMemDiscardBatchAsync_ptsz(
        starts: List, sizes: List, count: usize, flags: u64, stream: Handle,
    ) -> Status =
        // SAFETY: as above.
        |call, pass, _| migrate(call, unsafe { all_pages(call, [starts, sizes], count) }, stream, pass);
    fn cuMemMapArrayAsync | cuMemMapArrayAsync_ptsz(mappings: Pointer, count: u32, stream: Handle) -> Status =
        |call, pass, _| migrate(call, Ok(()), stream, pass);

    /// The driver lets a texture be larger than its buffer, and correct programs leave the rest unread.
    fn cuTexObjectCreate(out: Pointer, resource: In<Resource>, texture: Pointer, view: Pointer) -> Status = |call, pass, _| {
        match resource.get() {
            Some(Resource { kind: RESOURCE_TYPE_LINEAR | RESOURCE_TYPE_PITCH2D, address }) => unless_refused(pointer(call, address), pass),
            _ => pass(),
        }
    };
    fn cuTexRefSetAddress_v2(offset: Pointer, texture: Handle, start: Pointer, size: u64) -> Status =
        |call, pass, _| unless_refused(pointer(call, start), pass);
    fn cuTexRefSetAddress2D_v2 | cuTexRefSetAddress2D_v3(texture: Handle, shape: Pointer, start: Pointer, pitch: u64) -> Status =
        |call, pass, _| unless_refused(pointer(call, start), pass);

    /// A network card keeps the pages for as long as it has the file.
    fn cuMemGetHandleForAddressRange(out: Pointer, start: Pointer, size: u64, kind: u32, flags: u64) -> Status =
        |call, pass, _| unless_refused(pages(call, start, size), pass).on_success(|| checker().share(start));
}

fn pages(call: &Call, start: Pointer, size: u64) -> Result<(), Refused> {
    checker().pages(call, Span::new(start, size))
}

/// # Safety
/// Each list must have `count` elements.
unsafe fn all_pages(call: &Call, lists: [List; 2], count: usize) -> Result<(), Refused> {
    // SAFETY: the caller's promise.
    let [starts, sizes] = lists.map(|list| unsafe { list.array(count) });
    starts
        .iter()
        .zip(sizes)
        .try_for_each(|(&start, &size)| pages(call, start, size))
}

/// Texture references are often given the largest size there is, which the driver cuts down.
fn pointer(call: &Call, start: Pointer) -> Result<(), Refused> {
    checker().range(call, Span::new(start, 1))
}

fn migrate(
    call: &Call,
    checked: Result<(), Refused>,
    stream: Handle,
    real: impl FnOnce() -> Status,
) -> Status {
    unless_refused(checked, || enqueue(call, stream, call.other_work(), real))
}
