//! Copies and memsets. Each is first put in the driver's own most general form.

use devsan_shadow::{Memory, Region, Uses};

use super::DRIVER;
use super::abi::*;
use super::stream::{Stream, enqueue};
use crate::checker::{Call, Code, Sides};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::{In, Out};

/// The stream of a call that takes none.
const BLOCKING: Option<Handle> = None;

impl Copy3d {
    #[inline]
    pub fn sides(&self) -> Sides {
        let region = |side: &Side3d| {
            let plane = Region::planar(side.pointer()?, self.width, self.height, side.pitch);
            let slice_pitch = side.pitch.wrapping_mul(side.height);
            Some(
                Region {
                    slices: self.depth,
                    slice_pitch,
                    ..plane
                }
                .at(side.x, side.y, side.z),
            )
        };
        Sides {
            to: region(&self.dst),
            from: region(&self.src),
        }
    }
}

impl Memset {
    #[inline]
    pub fn sides(&self) -> Sides {
        let width = self.width.saturating_mul(self.element_size.into());
        Sides::writing(Region::planar(self.dst, width, self.height, self.pitch))
    }
}

/// Makes the call unless it is refused. No call has a completion event that would have to fire.
fn transfer(
    call: &Call,
    sides: Sides,
    stream: Option<Handle>,
    real: impl FnOnce() -> Status,
) -> Status {
    let Ok(uses) = checker().transfer(call, sides) else {
        return ERROR_INVALID_VALUE;
    };
    // Of the calls without a stream, only a copy to the host has finished when it returns.
    let is_host = |to: Region| {
        checker()
            .lookup(to.start)
            .is_none_or(|it| it.memory == Memory::Host)
    };
    if stream == BLOCKING && sides.to.is_some_and(is_host) {
        return Stream::named(call, 0)
            .waited(call, real())
            .on_success(|| checker().copied(call));
    }
    enqueue(call, stream.unwrap_or(0), call.work(uses), real)
}

fn copy(
    call: &Call,
    copy: Copy3d,
    stream: Option<Handle>,
    real: impl FnOnce() -> Status,
) -> Status {
    transfer(call, copy.sides(), stream, real)
}

fn memset(call: &Call, memset: Memset, stream: Handle, real: impl FnOnce() -> Status) -> Status {
    transfer(call, memset.sides(), Some(stream), real)
}

/// A copy that the program describes in a structure.
fn described(
    call: &Call,
    structure: In<impl Copy + Into<Copy3d>>,
    stream: Option<Handle>,
    real: impl FnOnce() -> Status,
) -> Status {
    match structure.get() {
        Some(structure) => copy(call, structure.into(), stream, real),
        None => real(),
    }
}

/// One bad copy refuses the batch. Its index goes to `failed`.
fn batch(
    call: &Call,
    copies: impl Iterator<Item = Copy3d>,
    (failed, stream): (Out<usize>, Handle),
    real: impl FnOnce() -> Status,
) -> Status {
    let mut all = Uses::new();
    for (index, copy) in copies.enumerate() {
        let Ok(uses) = checker().transfer(call, copy.sides()) else {
            failed.set(index);
            return ERROR_INVALID_VALUE;
        };
        all.extend(uses);
    }
    enqueue(call, stream, call.work(all), real)
}

type List<'call> = In<'call, u64>;

/// # Safety
/// Each list must have `count` elements.
unsafe fn linear_batch<'call>(
    lists: [List<'call>; 3],
    count: usize,
) -> impl Iterator<Item = Copy3d> + 'call {
    // SAFETY: the caller's promise.
    let [dsts, srcs, sizes] = lists.map(|list| unsafe { list.array(count) });
    dsts.iter()
        .zip(srcs)
        .zip(sizes)
        .map(|((&dst, &src), &size)| Copy3d::linear(dst, src, size))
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

    fn cuMemcpyWithAttributesAsync | cuMemcpyWithAttributesAsync_ptsz(
        dst: Pointer, src: Pointer, size: u64, attributes: Pointer, stream: Handle,
    ) -> Status = |call, pass, _| copy(call, Copy3d::linear(dst, src, size), Some(stream), pass);

    fn cuMemcpy3DWithAttributesAsync | cuMemcpy3DWithAttributesAsync_ptsz(
        copy: In<BatchCopy3d>, flags: u64, stream: Handle,
    ) -> Status = |call, pass, _| batch(call, copy.get().iter().map(Copy3d::from), (Out::NULL, stream), pass);

    fn cuMemcpyAtoA_v2 | cuMemcpyAtoA_v2_ptds(dst: Handle, to: u64, src: Handle, from: u64, size: u64) -> Status =
        |call, pass, _| transfer(call, Sides::default(), BLOCKING, pass);

    /// How much it writes is known only afterwards.
    fn cuMemBatchDecompressAsync | cuMemBatchDecompressAsync_ptsz(
        jobs: In<Decompression>, count: usize, flags: u32, failed: Out<usize>, stream: Handle,
    ) -> Status = |call, pass, _| {
        let (mut all, step) = (Vec::new(), checker().launch_unknown(call, "(a decompression)"));
        // SAFETY: the driver reads `count` of them.
        for (index, job) in unsafe { jobs.array(count) }.iter().enumerate() {
            let sides = Sides::copy(Region::linear(job.dst, job.dst_size.min(1)), Region::linear(job.src, job.src_size));
            let Ok(uses) = checker().transfer(call, sides) else {
                failed.set(index);
                return ERROR_INVALID_VALUE;
            };
            all.extend(uses);
        }
        Stream::named(call, stream).submit(call, [step, call.work(all.into())].into_iter().collect(), pass)
    };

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
        plane: In<Copy2d>,
    ) -> Status = |call, pass, _| described(call, plane, BLOCKING, pass);

    fn cuMemcpy2DAsync_v2 | cuMemcpy2DAsync_v2_ptsz(plane: In<Copy2d>, stream: Handle) -> Status =
        |call, pass, _| described(call, plane, Some(stream), pass);

    fn cuMemcpy3D_v2 | cuMemcpy3D_v2_ptds | cuMemcpy3DPeer | cuMemcpy3DPeer_ptds(
        volume: In<Copy3d>,
    ) -> Status = |call, pass, _| described(call, volume, BLOCKING, pass);

    fn cuMemcpy3DAsync_v2 | cuMemcpy3DAsync_v2_ptsz | cuMemcpy3DPeerAsync | cuMemcpy3DPeerAsync_ptsz(
        volume: In<Copy3d>, stream: Handle,
    ) -> Status = |call, pass, _| described(call, volume, Some(stream), pass);

    fn cuMemcpyBatchAsync | cuMemcpyBatchAsync_ptsz(
        dsts: List, srcs: List, sizes: List, count: usize, attributes: Pointer, indices: Pointer,
        attribute_count: usize, failed: Out<usize>, stream: Handle,
    ) -> Status =
        // SAFETY: the driver reads `count` of each.
        |call, pass, _| batch(call, unsafe { linear_batch([dsts, srcs, sizes], count) }, (failed, stream), pass);

    fn cuMemcpyBatchAsync_v2 | cuMemcpyBatchAsync_v2_ptsz(
        dsts: List, srcs: List, sizes: List, count: usize, attributes: Pointer, indices: Pointer,
        attribute_count: usize, stream: Handle,
    ) -> Status =
        // SAFETY: the driver reads `count` of each.
        |call, pass, _| batch(call, unsafe { linear_batch([dsts, srcs, sizes], count) }, (Out::NULL, stream), pass);

    fn cuMemcpy3DBatchAsync | cuMemcpy3DBatchAsync_ptsz(
        count: usize, copies: In<BatchCopy3d>, failed: Out<usize>, flags: u64, stream: Handle,
    ) -> Status =
        // SAFETY: the driver reads `count` of them.
        |call, pass, _| batch(call, unsafe { copies.array(count) }.iter().map(Copy3d::from), (failed, stream), pass);

    fn cuMemcpy3DBatchAsync_v2 | cuMemcpy3DBatchAsync_v2_ptsz(
        count: usize, copies: In<BatchCopy3d>, flags: u64, stream: Handle,
    ) -> Status =
        // SAFETY: the driver reads `count` of them.
        |call, pass, _| batch(call, unsafe { copies.array(count) }.iter().map(Copy3d::from), (Out::NULL, stream), pass);
}
    u8: cuMemsetD8_v2 cuMemsetD8_v2_ptds, cuMemsetD8Async cuMemsetD8Async_ptsz,
        cuMemsetD2D8_v2 cuMemsetD2D8_v2_ptds, cuMemsetD2D8Async cuMemsetD2D8Async_ptsz;
    u16: cuMemsetD16_v2 cuMemsetD16_v2_ptds, cuMemsetD16Async cuMemsetD16Async_ptsz,
        cuMemsetD2D16_v2 cuMemsetD2D16_v2_ptds, cuMemsetD2D16Async cuMemsetD2D16Async_ptsz;
    u32: cuMemsetD32_v2 cuMemsetD32_v2_ptds, cuMemsetD32Async cuMemsetD32Async_ptsz,
        cuMemsetD2D32_v2 cuMemsetD2D32_v2_ptds, cuMemsetD2D32Async cuMemsetD2D32Async_ptsz;
}
