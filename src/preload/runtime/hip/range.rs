//! Calls that name memory, and neither read nor write it. HIP would take padding and freed buffers
//! for allocated.

use devsan_shadow::Span;
use smallvec::smallvec;

use super::abi::recent::Location;
use super::abi::*;
use super::status::{quietly, unless_refused};
use super::stream::Stream;
use super::{HIP, context};
use crate::checker::Call;
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::In;

hooks! { pub static HOOKS in HIP, exported = true;
    fn hipMemPrefetchAsync(address: Pointer, size: u64, target: Ordinal, stream: Handle) -> Status =
        |call, pass, _| checked(call, address, size, || prefetch(call, target, stream, pass));
    fn hipMemPrefetchAsync_v2(address: Pointer, size: u64, target: Location, flags: u32, stream: Handle) -> Status =
        |call, pass, _| {
            let target = if target.kind == MEM_LOCATION_TYPE_DEVICE { target.id } else { -1 };
            checked(call, address, size, || prefetch(call, target, stream, pass))
        };
    fn hipMemAdvise(address: Pointer, size: u64, advice: u32, target: Ordinal) -> Status =
        |call, pass, _| checked(call, address, size, pass);
    fn hipMemAdvise_v2(address: Pointer, size: u64, advice: u32, target: Location) -> Status =
        |call, pass, _| checked(call, address, size, pass);
    fn hipMemRangeGetAttribute(value: Pointer, room: u64, attribute: u32, address: Pointer, size: u64) -> Status =
        |call, pass, _| unless_refused(checker().pages(call, Span::new(address, size)), pass);
    fn hipMemRangeGetAttributes(
        values: Pointer, rooms: Pointer, attributes: Pointer, count: u64, address: Pointer, size: u64,
    ) -> Status = |call, pass, _| unless_refused(checker().pages(call, Span::new(address, size)), pass);
    /// HIP wants no size, or that of the whole allocation.
    fn hipStreamAttachMemAsync(stream: Handle, address: Pointer, size: u64, flags: u32) -> Status = |call, _, next| {
        let whole = checker().lookup(address).filter(|known| known.user.len == size);
        checked(call, address, size.max(1), || next(stream, address, whole.map_or(size, |known| known.block.len), flags))
    };

    // A texture may be declared larger than what is fetched from it, so only its start is checked.
    fn hipCreateTextureObject | hipTexObjectCreate(out: Pointer, resource: In<Resource>, texture: Pointer, view: Pointer)
        -> Status = |call, pass, _| match resource.get() {
            Some(Resource { kind: RESOURCE_LINEAR | RESOURCE_PITCH_2D, address }) => checked(call, address, 1, pass),
            _ => pass(),
        };
    fn hipBindTexture(offset: Pointer, texture: Pointer, address: Pointer, format: Pointer, size: u64) -> Status =
        |call, pass, _| checked(call, address, size.min(1), pass);
    fn hipBindTexture2D(
        offset: Pointer, texture: Pointer, address: Pointer, format: Pointer, width: u64, height: u64, pitch: u64,
    ) -> Status = |call, pass, _| checked(call, address, 1, pass);
    fn hipTexRefSetAddress(offset: Pointer, texture: Pointer, address: Pointer, size: u64) -> Status =
        |call, pass, _| checked(call, address, size.min(1), pass);
    fn hipTexRefSetAddress2D(texture: Pointer, format: Pointer, address: Pointer, pitch: u64) -> Status =
        |call, pass, _| checked(call, address, 1, pass);
}

/// Makes the call unless the range is stale, or goes beyond its buffer.
pub fn checked(call: &Call, address: Pointer, size: u64, real: impl FnOnce() -> Status) -> Status {
    unless_refused(checker().range(call, Span::new(address, size)), real)
}

/// With no stream, it runs in the default stream of the GPU that it moves the memory to.
fn prefetch(call: &Call, target: Ordinal, handle: Handle, real: impl FnOnce() -> Status) -> Status {
    let find = || Stream::running(call, handle);
    let stream = match handle {
        0 | STREAM_LEGACY if target >= 0 => quietly(|| context::on(target, || Ok(find())))
            .ok()
            .flatten(),
        _ => find(),
    };
    checker().submit(
        call,
        stream.map(|stream| stream.lane),
        smallvec![call.other_work()],
        real,
    )
}
