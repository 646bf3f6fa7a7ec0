//! Copies and memsets. Each is first put in the driver's own most general form.

use devsan_shadow::{Memory, Region, Role, Uses};

use super::abi::*;
use super::driver::*;
use super::stream::Stream;
use crate::checker::{self, Refused};
use crate::process::Call;
use crate::process::hook::hooks;

/// The stream of a call that takes none.
const BLOCKING: Option<Handle> = None;

/// `None` for an array, which has no address.
#[inline]
fn region(copy: &Copy3d, side: &Side3d) -> Option<Region> {
    let plane = Region::planar(side.pointer()?, copy.width, copy.height, side.pitch);
    let volume = Region {
        slices: copy.depth,
        slice_pitch: side.pitch.wrapping_mul(side.height),
        ..plane
    };
    Some(volume.at(side.x, side.y, side.z))
}

#[inline]
pub fn check_copy(call: &Call, copy: &Copy3d) -> Result<Uses, Refused> {
    match (region(copy, &copy.dst), region(copy, &copy.src)) {
        (Some(dst), Some(src)) => checker::copy(call, dst, src),
        (Some(dst), None) => checker::access(call, [(Role::Destination, dst)]),
        (None, Some(src)) => checker::access(call, [(Role::Source, src)]),
        (None, None) => Ok(Uses::new()),
    }
}

#[inline]
pub fn check_memset(call: &Call, memset: &Memset) -> Result<Uses, Refused> {
    let width = memset.width.saturating_mul(memset.element_size.into());
    checker::fill(
        call,
        Region::planar(memset.dst, width, memset.height, memset.pitch),
    )
}

/// Makes the call unless it was refused. No call has a completion event that would have to fire.
#[inline]
fn enqueue(
    call: &Call,
    checked: Result<Uses, Refused>,
    stream: Handle,
    real: impl FnOnce() -> Status,
) -> Status {
    let Ok(uses) = checked else {
        return ERROR_INVALID_VALUE;
    };
    Stream::named(call, stream).enqueued(call, real(), Some(uses))
}

#[inline]
fn copy(
    call: &Call,
    copy: Copy3d,
    stream: Option<Handle>,
    real: impl FnOnce() -> Status,
) -> Status {
    let checked = check_copy(call, &copy);
    // Of the calls without a stream, only a copy to the host has finished when it returns.
    let is_host = |dst| checker::lookup(dst).is_none_or(|buffer| buffer.memory == Memory::Host);
    if stream == BLOCKING && checked.is_ok() && copy.dst.pointer().is_some_and(is_host) {
        return Stream::named(call, 0).waited(call, real());
    }
    enqueue(call, checked, stream.unwrap_or(0), real)
}

/// A copy that the program describes in a structure.
fn described<T>(
    call: &Call,
    structure: *const T,
    stream: Option<Handle>,
    real: impl FnOnce() -> Status,
) -> Status
where
    for<'a> &'a T: Into<Copy3d>,
{
    // SAFETY: the driver reads the same structure.
    match unsafe { structure.as_ref() } {
        Some(structure) => copy(call, structure.into(), stream, real),
        None => real(),
    }
}

/// One bad copy refuses the batch. Its index goes to `failed`, unless that is null.
fn batch(
    call: &Call,
    copies: impl Iterator<Item = Copy3d>,
    (failed, stream): (*mut usize, Handle),
    real: impl FnOnce() -> Status,
) -> Status {
    let checked = copies
        .enumerate()
        .try_fold(Uses::new(), |mut all, (index, copy)| {
            let blame = |_: &Refused| {
                // SAFETY: the program gave this place for the index.
                *unsafe { failed.as_mut() }.unwrap_or(&mut 0) = index;
            };
            all.extend(check_copy(call, &copy).inspect_err(blame)?);
            Ok(all)
        });
    enqueue(call, checked, stream, real)
}

type List = *const u64;

fn linear_batch(dsts: List, srcs: List, sizes: List, count: usize) -> impl Iterator<Item = Copy3d> {
    // SAFETY: the driver reads `count` of each.
    let [dsts, srcs, sizes] = [dsts, srcs, sizes].map(|list| unsafe { array(list, count) });
    dsts.iter()
        .zip(srcs)
        .zip(sizes)
        .map(|((&dst, &src), &size)| Copy3d::linear(dst, src, size))
}

fn volume_batch(copies: *const BatchCopy3d, count: usize) -> impl Iterator<Item = Copy3d> {
    // SAFETY: the driver reads `count` of them.
    unsafe { array(copies, count) }.iter().map(Copy3d::from)
}

fn to_array(src: Pointer, size: u64) -> Copy3d {
    Copy3d {
        dst: Side3d::array(),
        ..Copy3d::linear(0, src, size)
    }
}

fn from_array(dst: Pointer, size: u64) -> Copy3d {
    Copy3d {
        src: Side3d::array(),
        ..Copy3d::linear(dst, 0, size)
    }
}

#[inline]
fn memset(call: &Call, memset: Memset, stream: Handle, real: impl FnOnce() -> Status) -> Status {
    enqueue(call, check_memset(call, &memset), stream, real)
}

/// The hooks for copies, followed by the four memsets of each element type.
macro_rules! with_memsets {
    ({ $($copies:tt)* } $($type:ty: $($line:ident)+, $($line_async:ident)+, $($plane:ident)+, $($plane_async:ident)+;)*) => {
        hooks! { pub static HOOKS in DRIVER, exported = true;
            $($copies)*
            $(
                fn $($line)|+(dst: Pointer, value: $type, count: u64) -> Status =
                    |call, pass, _| memset(call, Memset::new(dst, 0, value, count, 1), 0, pass);
                fn $($line_async)|+(dst: Pointer, value: $type, count: u64, stream: Handle) -> Status =
                    |call, pass, _| memset(call, Memset::new(dst, 0, value, count, 1), stream, pass);
                fn $($plane)|+(dst: Pointer, pitch: u64, value: $type, width: u64, height: u64) -> Status =
                    |call, pass, _| memset(call, Memset::new(dst, pitch, value, width, height), 0, pass);
                fn $($plane_async)|+(
                    dst: Pointer, pitch: u64, value: $type, width: u64, height: u64, stream: Handle,
                ) -> Status =
                    |call, pass, _| memset(call, Memset::new(dst, pitch, value, width, height), stream, pass);
            )*
        }
    };
}

with_memsets! {{
    fn cuMemcpy | cuMemcpy_ptds | cuMemcpyHtoD_v2 | cuMemcpyHtoD_v2_ptds | cuMemcpyDtoH_v2
    | cuMemcpyDtoH_v2_ptds | cuMemcpyDtoD_v2 | cuMemcpyDtoD_v2_ptds(
        dst: Pointer, src: Pointer, size: u64,
    ) -> Status = |call, pass, _| copy(call, Copy3d::linear(dst, src, size), BLOCKING, pass);

    fn cuMemcpyAsync | cuMemcpyAsync_ptsz | cuMemcpyHtoDAsync_v2 | cuMemcpyHtoDAsync_v2_ptsz
    | cuMemcpyDtoHAsync_v2 | cuMemcpyDtoHAsync_v2_ptsz | cuMemcpyDtoDAsync_v2
    | cuMemcpyDtoDAsync_v2_ptsz(dst: Pointer, src: Pointer, size: u64, stream: Handle) -> Status =
        |call, pass, _| copy(call, Copy3d::linear(dst, src, size), Some(stream), pass);

    fn cuMemcpyPeer | cuMemcpyPeer_ptds(
        dst: Pointer, to: Handle, src: Pointer, from: Handle, size: u64,
    ) -> Status = |call, pass, _| copy(call, Copy3d::linear(dst, src, size), BLOCKING, pass);

    fn cuMemcpyPeerAsync | cuMemcpyPeerAsync_ptsz(
        dst: Pointer, to: Handle, src: Pointer, from: Handle, size: u64, stream: Handle,
    ) -> Status = |call, pass, _| copy(call, Copy3d::linear(dst, src, size), Some(stream), pass);

    fn cuMemcpyDtoA_v2 | cuMemcpyDtoA_v2_ptds | cuMemcpyHtoA_v2 | cuMemcpyHtoA_v2_ptds(
        dst: Handle, offset: u64, src: Pointer, size: u64,
    ) -> Status = |call, pass, _| copy(call, to_array(src, size), BLOCKING, pass);

    fn cuMemcpyHtoAAsync_v2 | cuMemcpyHtoAAsync_v2_ptsz(
        dst: Handle, offset: u64, src: Pointer, size: u64, stream: Handle,
    ) -> Status = |call, pass, _| copy(call, to_array(src, size), Some(stream), pass);

    fn cuMemcpyAtoD_v2 | cuMemcpyAtoD_v2_ptds | cuMemcpyAtoH_v2 | cuMemcpyAtoH_v2_ptds(
        dst: Pointer, src: Handle, offset: u64, size: u64,
    ) -> Status = |call, pass, _| copy(call, from_array(dst, size), BLOCKING, pass);

    fn cuMemcpyAtoHAsync_v2 | cuMemcpyAtoHAsync_v2_ptsz(
        dst: Pointer, src: Handle, offset: u64, size: u64, stream: Handle,
    ) -> Status = |call, pass, _| copy(call, from_array(dst, size), Some(stream), pass);

    fn cuMemcpy2D_v2 | cuMemcpy2D_v2_ptds | cuMemcpy2DUnaligned_v2 | cuMemcpy2DUnaligned_v2_ptds(
        plane: *const Copy2d,
    ) -> Status = |call, pass, _| described(call, plane, BLOCKING, pass);

    fn cuMemcpy2DAsync_v2 | cuMemcpy2DAsync_v2_ptsz(plane: *const Copy2d, stream: Handle) -> Status =
        |call, pass, _| described(call, plane, Some(stream), pass);

    fn cuMemcpy3D_v2 | cuMemcpy3D_v2_ptds | cuMemcpy3DPeer | cuMemcpy3DPeer_ptds(
        volume: *const Copy3d,
    ) -> Status = |call, pass, _| described(call, volume, BLOCKING, pass);

    fn cuMemcpy3DAsync_v2 | cuMemcpy3DAsync_v2_ptsz | cuMemcpy3DPeerAsync | cuMemcpy3DPeerAsync_ptsz(
        volume: *const Copy3d, stream: Handle,
    ) -> Status = |call, pass, _| described(call, volume, Some(stream), pass);

    fn cuMemcpyBatchAsync | cuMemcpyBatchAsync_ptsz(
        dsts: List, srcs: List, sizes: List, count: usize, attributes: Pointer, indices: Pointer,
        attribute_count: usize, failed: *mut usize, stream: Handle,
    ) -> Status =
        |call, pass, _| batch(call, linear_batch(dsts, srcs, sizes, count), (failed, stream), pass);

    fn cuMemcpyBatchAsync_v2 | cuMemcpyBatchAsync_v2_ptsz(
        dsts: List, srcs: List, sizes: List, count: usize, attributes: Pointer, indices: Pointer,
        attribute_count: usize, stream: Handle,
    ) -> Status =
        |call, pass, _| batch(call, linear_batch(dsts, srcs, sizes, count), (&mut 0, stream), pass);

    fn cuMemcpy3DBatchAsync | cuMemcpy3DBatchAsync_ptsz(
        count: usize, copies: *const BatchCopy3d, failed: *mut usize, flags: u64, stream: Handle,
    ) -> Status = |call, pass, _| batch(call, volume_batch(copies, count), (failed, stream), pass);

    fn cuMemcpy3DBatchAsync_v2 | cuMemcpy3DBatchAsync_v2_ptsz(
        count: usize, copies: *const BatchCopy3d, flags: u64, stream: Handle,
    ) -> Status = |call, pass, _| batch(call, volume_batch(copies, count), (&mut 0, stream), pass);
}
    u8: cuMemsetD8_v2 cuMemsetD8_v2_ptds, cuMemsetD8Async cuMemsetD8Async_ptsz,
        cuMemsetD2D8_v2 cuMemsetD2D8_v2_ptds, cuMemsetD2D8Async cuMemsetD2D8Async_ptsz;
    u16: cuMemsetD16_v2 cuMemsetD16_v2_ptds, cuMemsetD16Async cuMemsetD16Async_ptsz,
        cuMemsetD2D16_v2 cuMemsetD2D16_v2_ptds, cuMemsetD2D16Async cuMemsetD2D16Async_ptsz;
    u32: cuMemsetD32_v2 cuMemsetD32_v2_ptds, cuMemsetD32Async cuMemsetD32Async_ptsz,
        cuMemsetD2D32_v2 cuMemsetD2D32_v2_ptds, cuMemsetD2D32Async cuMemsetD2D32Async_ptsz;
}
