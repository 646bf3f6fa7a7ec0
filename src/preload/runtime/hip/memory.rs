//! Allocating and freeing, but for [`ordered`] memory.

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use devsan_shadow::{Family, Heap, Memory, Origin, Region};

use super::abi::*;
use super::device::{self, Kind};
use super::status::{answer, answer_after, quietly};
use super::{HIP, context, ordered};
use crate::checker::{Call, Code, Free, Request, Timing, output};
use crate::process::hook::hooks;
use crate::process::{checker, reentry};
use crate::sys::Out;

pub const DEVICE: Family = Family(&"hipFree");
const HOST: Family = Family(&"hipHostFree");

hooks! { pub static HOOKS in HIP, exported = true;
    @Allocating fn hipMalloc(out: Out<Pointer>, size: u64) -> Status = |call, pass, next| {
        let Ok(device) = device::attach_current(Kind::Device) else { return pass() };
        serve(call, Request { class: Some(NonZeroU32::MIN), guardable: true, ..Request::new(device, Memory::Device, DEVICE, size) }, out, next)
    };
    @Allocating fn hipExtMallocWithFlags(out: Out<Pointer>, size: u64, flags: u32) -> Status = |call, pass, next| {
        // That is a signal's value, not memory.
        if flags == MALLOC_SIGNAL_MEMORY {
            return pass();
        }
        allocate(call, ON_DEVICE, out, size, |out, size| next(out, size, flags))
    };
    @Allocating fn hipMallocManaged(out: Out<Pointer>, size: u64, flags: u32) -> Status =
        |call, _, next| allocate(call, MANAGED, out, size, |out, size| next(out, size, flags));
    @Allocating fn hipHostMalloc(out: Out<Pointer>, size: u64, flags: u32) -> Status =
        |call, _, next| allocate(call, PINNED, out, size, |out, size| next(out, size, flags));
    @Allocating fn hipMallocHost | hipMemAllocHost(out: Out<Pointer>, size: u64) -> Status =
        |call, _, next| allocate(call, PINNED, out, size, next);
    @Allocating fn hipHostAlloc(out: Out<Pointer>, size: u64, flags: u32) -> Status = |call, _, next| {
        // Some versions give device memory here, so the host must not count on reaching it.
        allocate(call, Sort(Kind::Host, Memory::Shared, HOST), out, size, |out, size| next(out, size, flags))
    };

    @Allocating fn hipMallocPitch(out: Out<Pointer>, pitch: Out<u64>, width: u64, height: u64) -> Status =
        |call, pass, _| allocate_pitched(call, out, pitch, [width, height, 1], pass);
    @Allocating fn hipMemAllocPitch(out: Out<Pointer>, pitch: Out<u64>, width: u64, height: u64, element: u32)
        -> Status = |call, pass, _| match element {
            4 | 8 | 16 => allocate_pitched(call, out, pitch, [width, height, 1], pass),
            _ => pass(),
        };
    @Allocating fn hipMalloc3D(out: Out<Pitched>, extent: Triple) -> Status = |call, pass, _| {
        let (mut address, mut pitch, [width, height, _]) = (0, 0, extent.0);
        if out.is_null() {
            return pass();
        }
        let status = allocate_pitched(call, Out::to(&mut address), Out::to(&mut pitch), extent.0, pass);
        if pitch != 0 {
            out.set(Pitched { address, pitch, width, height });
        }
        status
    };

    @Freeing fn hipFree(address: Pointer) -> Status =
        |call, _, next| free(call, address, &[DEVICE, ordered::FAMILY], next);
    @Freeing fn hipHostFree | hipFreeHost(address: Pointer) -> Status =
        |call, _, next| free(call, address, &[HOST], next);

    // These need memory that the quarantine may hold.
    fn hipMallocArray(out: Pointer, format: Pointer, width: u64, height: u64, flags: u32)
        -> Status = |_, pass, _| with_memory(pass);
    fn hipMalloc3DArray(out: Pointer, format: Pointer, extent: Triple, flags: u32) -> Status =
        |_, pass, _| with_memory(pass);
    fn hipArrayCreate | hipArray3DCreate(out: Pointer, description: Pointer) -> Status =
        |_, pass, _| with_memory(pass);
    fn hipMallocMipmappedArray(out: Pointer, format: Pointer, extent: Triple, levels: u32, flags: u32) -> Status =
        |_, pass, _| with_memory(pass);
    fn hipMipmappedArrayCreate(out: Pointer, description: Pointer, levels: u32) -> Status =
        |_, pass, _| with_memory(pass);
}

/// Makes a call again if it runs out of memory that the quarantine holds.
pub fn with_memory(real: impl Fn() -> Status) -> Status {
    answer_after(|| checker().with_memory(real))
}

/// Which call made a buffer, and so what it is.
#[derive(Clone, Copy)]
struct Sort(Kind, Memory, Family);

const ON_DEVICE: Sort = Sort(Kind::Device, Memory::Device, DEVICE);
const MANAGED: Sort = Sort(Kind::Host, Memory::Shared, DEVICE);
const PINNED: Sort = Sort(Kind::Host, Memory::Host, HOST);

fn allocate(
    call: &Call,
    Sort(kind, memory, family): Sort,
    out: Out<Pointer>,
    size: u64,
    real: impl Fn(Out<Pointer>, u64) -> Status,
) -> Status {
    match device::attach_current(kind) {
        Ok(device) => serve(call, Request::new(device, memory, family, size), out, real),
        Err(_) => real(out, size),
    }
}

pub fn serve(
    call: &Call,
    request: Request,
    out: Out<Pointer>,
    real: impl Fn(Out<Pointer>, u64) -> Status,
) -> Status {
    if out.is_null() {
        return real(out, request.size);
    }
    answer_after(|| {
        let result = checker().allocate(call, request, |size| {
            real(out, size).result().map(|()| out.value())
        });
        if result == Err(OUT_OF_MEMORY) {
            out.set(0);
        }
        Status::of(result.map(|address| out.set(address)))
    })
}

/// What HIP rounds rows up to, or 0 until it has been asked.
static PITCH_UNIT: AtomicU64 = AtomicU64::new(0);

pub fn forget_pitch() {
    PITCH_UNIT.store(0, Relaxed);
}

/// HIP chooses the pitch inside the call, but the padded size depends on it. So devsan allocates
/// one byte to see the rule, and keeps that, as freeing it would wait for every stream.
fn pitch_for(width: u64) -> Option<u64> {
    if PITCH_UNIT.load(Relaxed) == 0 {
        // SAFETY: it only allocates.
        let unit =
            quietly(|| output(|pitch| unsafe { hipMallocPitch(Out::to(&mut 0), pitch, 1, 1) }));
        PITCH_UNIT.store(unit.ok()?, Relaxed);
    }
    width.checked_next_multiple_of(PITCH_UNIT.load(Relaxed))
}

fn allocate_pitched(
    call: &Call,
    out: Out<Pointer>,
    pitch_out: Out<u64>,
    [width, height, depth]: [u64; 3],
    pass: impl Fn() -> Status,
) -> Status {
    let shape = pitch_for(width).and_then(|pitch| {
        let size = pitch.checked_mul(height)?.checked_mul(depth)?;
        (size > 0 && !out.is_null() && !pitch_out.is_null()).then_some((pitch, size))
    });
    let Some((pitch, size)) = shape else {
        return pass();
    };
    // HIP remembers the shape, and checks the fills of a graph against it.
    let shaped = |out: Out<Pointer>, size| {
        let extent = Triple(grown([width, height, depth], pitch, size));
        // SAFETY: it only allocates.
        let block = output(|block| unsafe { hipMalloc3D(block, extent) });
        Status::of(block.map(|block| out.set(block.address)))
    };
    allocate(call, ON_DEVICE, out, size, shaped).on_success(|| {
        pitch_out.set(pitch);
        checker().fill_between_rows(Region::planar(out.value(), width, height * depth, pitch));
    })
}

/// A shape that has at least `size` bytes. It gets more rows, unless they are few and so long that
/// one would waste much.
fn grown([width, height, depth]: [u64; 3], pitch: u64, size: u64) -> [u64; 3] {
    let row = pitch * depth;
    match size.div_ceil(row) {
        rows if rows == height || row <= 1 << 20 || pitch / height <= PITCH_UNIT.load(Relaxed) => {
            [width, rows, depth]
        }
        _ => [size.div_ceil(height * depth), height, depth],
    }
}

/// A free that waits for all the streams of the buffer's GPU.
pub fn free(
    call: &Call,
    address: Pointer,
    accepts: &[Family],
    real: impl FnOnce(Pointer) -> Status,
) -> Status {
    let buffer = checker()
        .lookup(address)
        .filter(|known| known.live && known.origin == Origin::Allocated);
    let waited = match buffer.and_then(|known| checker().place_of(known.device)) {
        // HIP may be gone, unless this destructor has just given it work.
        Some(_) if checker().is_exiting() && !checker().has_pending_users(address) => false,
        // Since HIP 7, a pool takes its memory back with no wait.
        Some(place) if place.heap == Heap::Ordered && context::major_version() >= 7 => false,
        Some(place) => wait_as_a_free_would(call, place.gpu.1 as Ordinal).is_ok(),
        // HIP has the last word on a pointer that devsan does not know.
        None => address != 0 && device::attach_current(Kind::Device).is_ok(),
    };
    // Failing that, the real free will wait, or say why it cannot.
    let request = Free {
        timing: Timing::Waited,
        hold: waited,
        ..Free::new(address, accepts)
    };
    answer(checker().free(call, request, real))
}

/// Ends an import or a reservation. HIP does not say whether that waits.
pub fn end_foreign(
    call: &Call,
    address: Pointer,
    family: Family,
    real: impl FnOnce(Pointer) -> Status,
) -> Status {
    // With a device attached, the checker can ask HIP about a pointer that it does not know.
    let _ = device::attach_current(Kind::Lasting);
    answer(checker().free(
        call,
        Free {
            timing: Timing::Deferred,
            ..Free::new(address, &[family])
        },
        real,
    ))
}

/// Frees a decoy, since a buffer that goes into quarantine is not really freed. Unlike
/// `hipDeviceSynchronize`, this spoils a stream capture only where the program's free would have.
pub fn wait_as_a_free_would(call: &Call, ordinal: Ordinal) -> Result<(), Status> {
    let wait = || context::on(ordinal, free_decoy);
    // Before HIP 7, the program's free would have cleared the last error too.
    if context::major_version() >= 7 {
        quietly(wait)
    } else {
        wait()
    }?;
    checker().waited_for_device(call, device::attach(ordinal, Kind::Device));
    Ok(())
}

fn free_decoy() -> Result<(), Status> {
    // SAFETY: it only allocates.
    let decoy = checker().retrying(|| output(|out| unsafe { hipMalloc(out, 1) }))?;
    // SAFETY: the decoy is devsan's own.
    reentry::waiting(|| unsafe { hipFree(decoy) }).result()
}
