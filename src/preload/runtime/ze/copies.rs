//! Commands that copy or fill memory.

use devsan_shadow::{Region, Uses};

use super::abi::{self, Box3, Handle, Opaque, Ptr, Status};
use super::append::Task;
use super::calls::appends;
use crate::checker::{self, Refused};
use crate::process::Call;

appends! { pub static CALLS, exported = true;
    fn zeCommandListAppendMemoryCopy(to: u64, from: u64, size: u64) = |call| copy(call, to, from, size);
    fn zeCommandListAppendMemoryCopyWithParameters(to: u64, from: u64, size: u64, more: Opaque) =
        |call| copy(call, to, from, size);
    fn zeCommandListAppendMemoryCopyFromContext(to: u64, context: Handle, from: u64, size: u64) =
        |call| copy(call, to, from, size);
    fn zeCommandListAppendMemoryCopyRegion(
        to: u64, to_box: Ptr<Box3>, to_row: u32, to_slice: u32,
        from: u64, from_box: Ptr<Box3>, from_row: u32, from_slice: u32,
    ) = |call| match to_box.get().zip(from_box.get()) {
        Some((to_box, from_box)) => {
            let to = region(to, to_box, from_box, [to_row, to_slice]);
            checker::copy(call, to, region(from, from_box, from_box, [from_row, from_slice])).into()
        }
        None => Task::Nothing,
    };

    fn zeCommandListAppendMemoryFill(to: u64, pattern: Opaque, pattern_size: u64, size: u64) =
        |call| fill(call, to, size);
    fn zeCommandListAppendMemoryFillWithParameters(to: u64, pattern: Opaque, pattern_size: u64, size: u64, more: Opaque) =
        |call| fill(call, to, size);
    fn zeCommandListAppendWriteGlobalTimestamp(to: u64) = |call| fill(call, to, size_of::<u64>() as u64);
    fn zeCommandListAppendQueryKernelTimestamps(count: u32, events: Opaque, to: u64, offsets: Ptr<u64>) = |call| {
        let (first, size) = match offsets.each(count).min().zip(offsets.each(count).max()) {
            Some((first, last)) => (first, (last - first).saturating_add(abi::KERNEL_TIMESTAMP)),
            None => (0, u64::from(count) * abi::KERNEL_TIMESTAMP),
        };
        fill(call, to.wrapping_add(first), size)
    };

    fn zeCommandListImmediateAppendCommandListsExp(count: u32, lists: Ptr<Handle>) =
        |call| Task::replay(call, lists.each(count));
    fn zeCommandListImmediateAppendCommandListsWithParameters(count: u32, lists: Ptr<Handle>, more: Opaque) =
        |call| Task::replay(call, lists.each(count));

    // These move no memory, but later commands wait for them, and their events tell of earlier ones.
    fn zeCommandListAppendHostFunction(function: Opaque, data: Opaque, more: Opaque) = |_| Task::other();
    fn zeCommandListAppendSignalExternalSemaphoreExt | zeCommandListAppendWaitExternalSemaphoreExt(
        count: u32, semaphores: Opaque, parameters: Opaque,
    ) = |_| Task::other();
}

#[inline(always)]
pub fn copy(call: &Call, to: u64, from: u64, size: u64) -> Result<Uses, Refused> {
    checker::copy(call, Region::linear(to, size), Region::linear(from, size))
}

#[inline]
pub fn fill(call: &Call, to: u64, size: u64) -> Result<Uses, Refused> {
    checker::fill(call, Region::linear(to, size))
}

/// One side of a region copy. Drivers take the size from the source alone. A depth of zero makes
/// it a 2D copy, in which slices mean nothing.
fn region(start: u64, origin: Box3, size: Box3, [row, slice]: [u32; 2]) -> Region {
    let plane = Region::planar(start, size.width.into(), size.height.into(), row.into());
    let whole = match size.depth {
        0 => plane,
        depth => Region {
            slices: depth.into(),
            slice_pitch: slice.into(),
            ..plane
        },
    };
    whole.at(origin.x.into(), origin.y.into(), origin.z.into())
}
