//! Commands that copy or fill memory.

use devsan_shadow::{Region, Step, Uses};

use super::abi::{self, Box3, Handle, Opaque, Status};
use super::append::{Append, Task};
use super::calls::{appends, calls};
use crate::checker::{Call, Refused, Sides};
use crate::process::checker;
use crate::sys::In;

appends! { pub static CALLS, exported = true;
    fn zeCommandListAppendMemoryCopy(to: u64, from: u64, size: u64) = |call| copy(call, to, from, size);
    fn zeCommandListAppendMemoryCopyWithParameters(to: u64, from: u64, size: u64, more: Opaque) =
        |call| copy(call, to, from, size);
    fn zeRTASBuilderCommandListAppendCopyExt(to: u64, from: u64, size: u64) = |call| copy(call, to, from, size);
    fn zeCommandListAppendMemoryCopyRegion(
        to: u64, to_box: In<Box3>, to_row: u32, to_slice: u32,
        from: u64, from_box: In<Box3>, from_row: u32, from_slice: u32,
    ) = |call| match to_box.get().zip(from_box.get()) {
        Some((to_box, from_box)) => {
            let to = region(to, to_box, from_box, [to_row, to_slice]);
            let from = region(from, from_box, from_box, [from_row, from_slice]);
            checker().transfer_in_place(call, Sides::copy(to, from)).into()
        }
        None => Task::Nothing,
    };

    fn zeCommandListAppendMemoryFill(to: u64, pattern: Opaque, pattern_size: u64, size: u64) =
        |call| fill(call, to, size);
    fn zeCommandListAppendMemoryFillWithParameters(to: u64, pattern: Opaque, pattern_size: u64, size: u64, more: Opaque) =
        |call| fill(call, to, size);
    fn zeCommandListAppendWriteGlobalTimestamp(to: u64) = |call| fill(call, to, size_of::<u64>() as u64);
    fn zeCommandListAppendQueryKernelTimestamps(count: u32, events: Opaque, to: u64, offsets: In<u64>) = |call| {
        // SAFETY: there is an offset for each event, or none.
        let offsets = unsafe { offsets.array(count) }.iter().copied();
        let (first, size) = match offsets.clone().min().zip(offsets.max()) {
            Some((first, last)) => (first, (last - first).saturating_add(abi::KERNEL_TIMESTAMP)),
            None => (0, u64::from(count) * abi::KERNEL_TIMESTAMP),
        };
        fill(call, to.wrapping_add(first), size)
    };

    fn zeCommandListImmediateAppendCommandListsExp(count: u32, lists: In<Handle>) =
        // SAFETY: the program passes so many lists.
        |call| Task::replay(call, unsafe { lists.array(count) });
    fn zeCommandListImmediateAppendCommandListsWithParameters(count: u32, lists: In<Handle>, more: Opaque) =
        // SAFETY: the program passes so many lists.
        |call| Task::replay(call, unsafe { lists.array(count) });

    fn zeCommandListAppendHostFunction(function: Opaque, data: Opaque, more: Opaque) = |_| Step::Notify;
    fn zeCommandListAppendSignalExternalSemaphoreExt(count: u32, semaphores: Opaque, parameters: Opaque) = |_| Step::Notify;
    fn zeCommandListAppendWaitExternalSemaphoreExt(count: u32, semaphores: Opaque, parameters: Opaque) = |_| Step::Hold;
}

calls! { pub static ACROSS_CONTEXTS, exported = true;
    Around fn zeCommandListAppendMemoryCopyFromContext(
        list: Handle, to: u64, context: Handle, from: u64, size: u64, signal: Handle, count: u32, waits: In<Handle>,
    ) = |call, _, _| {
        // SAFETY: the program passes so many events.
        let mut append = Append::new(list, copy(call, to, from, size), signal, unsafe { waits.array(count) });
        append.source_context = Some(context);
        append
    };
}

pub fn copy(call: &Call, to: u64, from: u64, size: u64) -> Result<Uses, Refused> {
    checker().copy(call, to, from, size)
}

pub fn fill(call: &Call, to: u64, size: u64) -> Result<Uses, Refused> {
    checker().transfer_in_place(call, Sides::writing(Region::linear(to, size)))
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
