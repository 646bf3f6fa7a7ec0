//! The `hipMemcpy` and `hipMemset` families.

use devsan_shadow::Region;

use super::abi::*;
use super::shape::{AnyCopy3d, sides_3d};
use super::status::answer;
use super::{HIP, graph, module, stream};
use crate::checker::{Call, Code, Sides};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::In;

hooks! { pub static HOOKS in HIP, exported = true;
    fn hipMemcpy | hipMemcpy_spt(dst: Pointer, src: Pointer, size: u64, kind: u32) -> Status =
        |call, pass, _| run(call, Sides::linear(dst, src, size), None, pass);
    fn hipMemcpyAsync | hipMemcpyAsync_spt | hipMemcpyWithStream(
        dst: Pointer, src: Pointer, size: u64, kind: u32, stream: Handle,
    ) -> Status = |call, pass, _| run(call, Sides::linear(dst, src, size), Some(stream), pass);
    fn hipMemcpyHtoD | hipMemcpyDtoH | hipMemcpyDtoD(dst: Pointer, src: Pointer, size: u64) -> Status =
        |call, pass, _| run(call, Sides::linear(dst, src, size), None, pass);
    fn hipMemcpyHtoDAsync | hipMemcpyDtoHAsync | hipMemcpyDtoDAsync(
        dst: Pointer, src: Pointer, size: u64, stream: Handle,
    ) -> Status = |call, pass, _| run(call, Sides::linear(dst, src, size), Some(stream), pass);
    fn hipMemcpyPeer(dst: Pointer, to: Ordinal, src: Pointer, from: Ordinal, size: u64) -> Status =
        |call, pass, _| run(call, Sides::linear(dst, src, size), None, pass);
    fn hipMemcpyPeerAsync(
        dst: Pointer, to: Ordinal, src: Pointer, from: Ordinal, size: u64, stream: Handle,
    ) -> Status = |call, pass, _| run(call, Sides::linear(dst, src, size), Some(stream), pass);

    fn hipMemcpyToSymbol | hipMemcpyToSymbol_spt(
        symbol: Pointer, src: Pointer, size: u64, offset: u64, kind: u32,
    ) -> Status = |call, pass, _|
        run(call, Sides { to: variable(call, symbol, offset, size), from: Some(line(src, size)) }, None, pass);
    fn hipMemcpyToSymbolAsync | hipMemcpyToSymbolAsync_spt(
        symbol: Pointer, src: Pointer, size: u64, offset: u64, kind: u32, stream: Handle,
    ) -> Status = |call, pass, _|
        run(call, Sides { to: variable(call, symbol, offset, size), from: Some(line(src, size)) }, Some(stream), pass);
    fn hipMemcpyFromSymbol | hipMemcpyFromSymbol_spt(
        dst: Pointer, symbol: Pointer, size: u64, offset: u64, kind: u32,
    ) -> Status = |call, pass, _|
        run(call, Sides { to: Some(line(dst, size)), from: variable(call, symbol, offset, size) }, None, pass);
    fn hipMemcpyFromSymbolAsync | hipMemcpyFromSymbolAsync_spt(
        dst: Pointer, symbol: Pointer, size: u64, offset: u64, kind: u32, stream: Handle,
    ) -> Status = |call, pass, _|
        run(call, Sides { to: Some(line(dst, size)), from: variable(call, symbol, offset, size) }, Some(stream), pass);

    fn hipMemcpy2D | hipMemcpy2D_spt(
        dst: Pointer, dst_pitch: u64, src: Pointer, src_pitch: u64, width: u64, rows: u64, kind: u32,
    ) -> Status = |call, pass, _| {
        let sides = Sides::copy(plane(dst, dst_pitch, width, rows), plane(src, src_pitch, width, rows));
        run(call, sides, None, pass)
    };
    fn hipMemcpy2DAsync | hipMemcpy2DAsync_spt(
        dst: Pointer, dst_pitch: u64, src: Pointer, src_pitch: u64, width: u64, rows: u64, kind: u32,
        stream: Handle,
    ) -> Status = |call, pass, _| {
        let sides = Sides::copy(plane(dst, dst_pitch, width, rows), plane(src, src_pitch, width, rows));
        run(call, sides, Some(stream), pass)
    };
    fn hipMemcpyParam2D | hipDrvMemcpy2DUnaligned(copy: In<Copy2d>) -> Status =
        |call, pass, _| run(call, copy.get().map(Copy2d::sides).unwrap_or_default(), None, pass);
    fn hipMemcpyParam2DAsync(copy: In<Copy2d>, stream: Handle) -> Status =
        |call, pass, _| run(call, copy.get().map(Copy2d::sides).unwrap_or_default(), Some(stream), pass);
    fn hipMemcpy3D | hipMemcpy3D_spt(copy: In<PitchedCopy>) -> Status =
        |call, pass, _| run(call, copy.get().map(PitchedCopy::sides).unwrap_or_default(), None, pass);
    fn hipMemcpy3DAsync | hipMemcpy3DAsync_spt(copy: In<PitchedCopy>, stream: Handle) -> Status =
        |call, pass, _| run(call, copy.get().map(PitchedCopy::sides).unwrap_or_default(), Some(stream), pass);
    fn hipDrvMemcpy3D(copy: In<AnyCopy3d>) -> Status =
        |call, pass, _| run(call, sides_3d(copy).unwrap_or_default(), None, pass);
    fn hipDrvMemcpy3DAsync(copy: In<AnyCopy3d>, stream: Handle) -> Status =
        |call, pass, _| run(call, sides_3d(copy).unwrap_or_default(), Some(stream), pass);
    fn hipMemcpy3DPeer(copy: In<recent::PeerCopy>) -> Status =
        |call, pass, _| run(call, copy.get().map(|it| it.sides()).unwrap_or_default(), None, pass);
    fn hipMemcpy3DPeerAsync(copy: In<recent::PeerCopy>, stream: Handle) -> Status =
        |call, pass, _| run(call, copy.get().map(|it| it.sides()).unwrap_or_default(), Some(stream), pass);

    // Of a copy to or from an array, the other side is checked.
    fn hipMemcpyAtoA(dst: Handle, dst_offset: u64, src: Handle, src_offset: u64, size: u64) -> Status =
        |call, pass, _| run(call, Sides::default(), None, pass);
    fn hipMemcpy2DArrayToArray(
        dst: Handle, dst_x: u64, dst_y: u64, src: Handle, src_x: u64, src_y: u64, width: u64, rows: u64, kind: u32,
    ) -> Status = |call, pass, _| run(call, Sides::default(), None, pass);
    fn hipMemcpyHtoA | hipMemcpyDtoA(array: Handle, offset: u64, src: Pointer, size: u64) -> Status =
        |call, pass, _| run(call, Sides::reading(line(src, size)), None, pass);
    fn hipMemcpyAtoH | hipMemcpyAtoD(dst: Pointer, array: Handle, offset: u64, size: u64) -> Status =
        |call, pass, _| run(call, Sides::writing(line(dst, size)), None, pass);
    fn hipMemcpyHtoAAsync(array: Handle, offset: u64, src: Pointer, size: u64, stream: Handle)
        -> Status = |call, pass, _| run(call, Sides::reading(line(src, size)), Some(stream), pass);
    fn hipMemcpyAtoHAsync(dst: Pointer, array: Handle, offset: u64, size: u64, stream: Handle)
        -> Status = |call, pass, _| run(call, Sides::writing(line(dst, size)), Some(stream), pass);
    fn hipMemcpyToArray(array: Handle, x: u64, y: u64, src: Pointer, size: u64, kind: u32) -> Status =
        |call, pass, _| run(call, Sides::reading(line(src, size)), None, pass);
    fn hipMemcpyFromArray | hipMemcpyFromArray_spt(
        dst: Pointer, array: Handle, x: u64, y: u64, size: u64, kind: u32,
    ) -> Status = |call, pass, _| run(call, Sides::writing(line(dst, size)), None, pass);
    fn hipMemcpy2DToArray | hipMemcpy2DToArray_spt(
        array: Handle, x: u64, y: u64, src: Pointer, pitch: u64, width: u64, rows: u64, kind: u32,
    ) -> Status = |call, pass, _| run(call, Sides::reading(plane(src, pitch, width, rows)), None, pass);
    fn hipMemcpy2DToArrayAsync | hipMemcpy2DToArrayAsync_spt(
        array: Handle, x: u64, y: u64, src: Pointer, pitch: u64, width: u64, rows: u64, kind: u32,
        stream: Handle,
    ) -> Status = |call, pass, _| run(call, Sides::reading(plane(src, pitch, width, rows)), Some(stream), pass);
    fn hipMemcpy2DFromArray | hipMemcpy2DFromArray_spt(
        dst: Pointer, pitch: u64, array: Handle, x: u64, y: u64, width: u64, rows: u64, kind: u32,
    ) -> Status = |call, pass, _| run(call, Sides::writing(plane(dst, pitch, width, rows)), None, pass);
    fn hipMemcpy2DFromArrayAsync | hipMemcpy2DFromArrayAsync_spt(
        dst: Pointer, pitch: u64, array: Handle, x: u64, y: u64, width: u64, rows: u64, kind: u32,
        stream: Handle,
    ) -> Status = |call, pass, _| run(call, Sides::writing(plane(dst, pitch, width, rows)), Some(stream), pass);

    fn hipMemset | hipMemset_spt | hipMemsetD8(dst: Pointer, value: u32, size: u64) -> Status =
        |call, pass, _| run(call, elements(dst, size, 1), None, pass);
    fn hipMemsetD16(dst: Pointer, value: u32, count: u64) -> Status =
        |call, pass, _| run(call, elements(dst, count, 2), None, pass);
    fn hipMemsetD32(dst: Pointer, value: u32, count: u64) -> Status =
        |call, pass, _| run(call, elements(dst, count, 4), None, pass);
    fn hipMemsetAsync | hipMemsetAsync_spt | hipMemsetD8Async(
        dst: Pointer, value: u32, size: u64, stream: Handle,
    ) -> Status = |call, pass, _| run(call, elements(dst, size, 1), Some(stream), pass);
    fn hipMemsetD16Async(dst: Pointer, value: u32, count: u64, stream: Handle) -> Status =
        |call, pass, _| run(call, elements(dst, count, 2), Some(stream), pass);
    fn hipMemsetD32Async(dst: Pointer, value: u32, count: u64, stream: Handle) -> Status =
        |call, pass, _| run(call, elements(dst, count, 4), Some(stream), pass);
    /// A row of the `D2D` forms is taken to have `width` bytes, which is the least that it can have.
    fn hipMemset2D | hipMemset2D_spt | hipMemsetD2D8 | hipMemsetD2D16 | hipMemsetD2D32(
        dst: Pointer, pitch: u64, value: u32, width: u64, rows: u64,
    ) -> Status = |call, pass, _| run(call, Sides::writing(plane(dst, pitch, width, rows)), None, pass);
    fn hipMemset2DAsync | hipMemset2DAsync_spt | hipMemsetD2D8Async | hipMemsetD2D16Async | hipMemsetD2D32Async(
        dst: Pointer, pitch: u64, value: u32, width: u64, rows: u64, stream: Handle,
    ) -> Status = |call, pass, _| run(call, Sides::writing(plane(dst, pitch, width, rows)), Some(stream), pass);
    fn hipMemset3D | hipMemset3D_spt(dst: Pitched, value: u32, extent: Triple) -> Status =
        |call, pass, _| run(call, Sides::writing(dst.region(extent)), None, pass);
    fn hipMemset3DAsync | hipMemset3DAsync_spt(dst: Pitched, value: u32, extent: Triple, stream: Handle)
        -> Status = |call, pass, _| run(call, Sides::writing(dst.region(extent)), Some(stream), pass);

    fn hipStreamWriteValue32(stream: Handle, dst: Pointer, value: u32, flags: u32) -> Status =
        |call, pass, _| run(call, elements(dst, 1, 4), Some(stream), pass);
    fn hipStreamWriteValue64(stream: Handle, dst: Pointer, value: u64, flags: u32) -> Status =
        |call, pass, _| run(call, elements(dst, 1, 8), Some(stream), pass);
}

fn line(start: Pointer, size: u64) -> Region {
    Region::linear(start, size)
}

fn plane(start: Pointer, pitch: u64, width: u64, rows: u64) -> Region {
    Region::planar(start, width, rows, pitch)
}

fn elements(dst: Pointer, count: u64, size: u64) -> Sides {
    Sides::writing(line(dst, count.saturating_mul(size)))
}

fn variable(call: &Call, symbol: Pointer, offset: u64, size: u64) -> Option<Region> {
    Some(line(
        module::variable(call, symbol)?.wrapping_add(offset),
        size,
    ))
}

/// Checks a copy or a fill, and makes it. `stream` is `None` for the forms that take none.
fn run(call: &Call, sides: Sides, stream: Option<Handle>, real: impl FnOnce() -> Status) -> Status {
    let Ok(uses) = checker().transfer(call, sides) else {
        return answer(INVALID_VALUE);
    };
    // Between a buffer and plain host memory, such a copy is how many programs wait for a kernel.
    if stream.is_none() && sides.to.and(sides.from).is_some() && uses.len() == 1 {
        return real()
            .on_success(|| stream::waited(call, 0))
            .on_success(|| checker().copied(call));
    }
    let status = match stream {
        Some(stream) if *call.name != "hipMemcpyWithStream" => {
            stream::enqueue(call, stream, call.work(uses), real)
        }
        // A copy to the host has finished when these return.
        _ => stream::enqueue(
            call,
            stream.unwrap_or(0),
            call.work_of_blocking_copy(uses),
            real,
        )
        .on_success(|| checker().copied(call)),
    };
    if let Some(stream) = stream
        .and_then(|it| stream::captured(call, it))
        .filter(|_| status.is_ok())
    {
        graph::captured_copy(stream, sides);
    }
    status
}
