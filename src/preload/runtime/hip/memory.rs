//! Allocating and freeing, but for [`ordered`] memory.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use devsan_shadow::{Family, Memory, Origin};

use super::abi::*;
use super::device::{self, Heap};
use super::status::{answer, output};
use super::{HIP, ordered};
use crate::checker::{self, Free, Request, Timing};
use crate::process::Call;
use crate::process::hook::hooks;
use crate::process::library::imports;

pub const DEVICE: Family = Family("hipFree");
const HOST: Family = Family("hipHostFree");

imports! { in HIP;
    fn hipThreadExchangeStreamCaptureMode(mode: *mut u32) -> Status;
}

hooks! { pub static HOOKS in HIP, exported = true;
    fn hipMalloc(out: *mut Pointer, size: u64) -> Status =
        |call, pass, next| allocate(call, Kind::DEVICE, out, size, pass, next);
    fn hipExtMallocWithFlags(out: *mut Pointer, size: u64, flags: u32) -> Status = |call, pass, next| {
        // That is a signal's value, not memory.
        if flags == MALLOC_SIGNAL_MEMORY {
            return pass();
        }
        allocate(call, Kind::DEVICE, out, size, pass, |out, size| next(out, size, flags))
    };
    fn hipMallocManaged(out: *mut Pointer, size: u64, flags: u32) -> Status = |call, pass, next|
        allocate(call, Kind::MANAGED, out, size, pass, |out, size| next(out, size, flags));
    fn hipHostMalloc(out: *mut Pointer, size: u64, flags: u32) -> Status = |call, pass, next|
        allocate(call, Kind::PINNED, out, size, pass, |out, size| next(out, size, flags));
    fn hipMallocHost | hipMemAllocHost(out: *mut Pointer, size: u64) -> Status =
        |call, pass, next| allocate(call, Kind::PINNED, out, size, pass, next);
    fn hipHostAlloc(out: *mut Pointer, size: u64, flags: u32) -> Status = |call, pass, next| {
        // Some versions give device memory here, so the host must not count on reaching it.
        let kind = Kind { memory: Memory::Shared, ..Kind::PINNED };
        allocate(call, kind, out, size, pass, |out, size| next(out, size, flags))
    };

    fn hipMallocPitch(out: *mut Pointer, pitch: *mut u64, width: u64, height: u64) -> Status =
        |call, pass, _| allocate_pitched(call, out, pitch, [width, height, 1], pass);
    fn hipMemAllocPitch(out: *mut Pointer, pitch: *mut u64, width: u64, height: u64, element: u32)
        -> Status = |call, pass, _| match element {
            4 | 8 | 16 => allocate_pitched(call, out, pitch, [width, height, 1], pass),
            _ => pass(),
        };
    fn hipMalloc3D(out: *mut Pitched, extent: Triple) -> Status = |call, pass, _| {
        if out.is_null() {
            return pass();
        }
        // SAFETY: the program passed a structure to be filled in.
        let (address, pitch) = unsafe { (&raw mut (*out).address, &raw mut (*out).pitch) };
        allocate_pitched(call, address, pitch, extent.0, pass).then(|| {
            // SAFETY: as above.
            unsafe { ((*out).width, (*out).height) = (extent.0[0], extent.0[1]) };
        })
    };

    fn hipFree(address: Pointer) -> Status =
        |call, _, next| free(call, address, &[DEVICE, ordered::FAMILY], next);
    fn hipHostFree | hipFreeHost(address: Pointer) -> Status =
        |call, _, next| free(call, address, &[HOST], next);

    fn hipDeviceReset() -> Status = |call, pass, _| {
        if let Ok(ordinal) = device::current() {
            device::reset(call, ordinal);
        }
        pass()
    };

    // These need memory that the quarantine may hold.
    fn hipMallocArray(out: *mut Handle, format: Pointer, width: u64, height: u64, flags: u32)
        -> Status = |_, pass, _| retrying(pass);
    fn hipMalloc3DArray(out: *mut Handle, format: Pointer, extent: Triple, flags: u32) -> Status =
        |_, pass, _| retrying(pass);
    fn hipArrayCreate | hipArray3DCreate(out: *mut Handle, description: Pointer) -> Status =
        |_, pass, _| retrying(pass);
    fn hipMemCreate(out: *mut Handle, size: u64, properties: Pointer, flags: u64) -> Status =
        |_, pass, _| retrying(pass);
}

struct Kind {
    heap: Heap,
    memory: Memory,
    family: Family,
}

impl Kind {
    const DEVICE: Self = Self {
        heap: Heap::Device,
        memory: Memory::Device,
        family: DEVICE,
    };
    const MANAGED: Self = Self {
        heap: Heap::Host,
        memory: Memory::Shared,
        family: DEVICE,
    };
    const PINNED: Self = Self {
        heap: Heap::Host,
        memory: Memory::Host,
        family: HOST,
    };
}

fn allocate(
    call: &Call,
    kind: Kind,
    out: *mut Pointer,
    size: u64,
    pass: impl Fn() -> Status,
    next: impl Fn(*mut Pointer, u64) -> Status,
) -> Status {
    match device::attach_current(kind.heap) {
        Ok(device) if !out.is_null() => serve(
            call,
            Request::new(device, kind.memory, kind.family, size),
            out,
            next,
        ),
        _ => pass(),
    }
}

/// `out` is the program's pointer for the result, and not null.
pub fn serve(
    call: &Call,
    request: Request,
    out: *mut Pointer,
    next: impl Fn(*mut Pointer, u64) -> Status,
) -> Status {
    let real = |size| {
        with_parked_memory(|| next(out, size))?;
        // SAFETY: HIP has just written there.
        Ok(unsafe { out.read_unaligned() })
    };
    // SAFETY: the program passed it for the result.
    let store = |address| unsafe { out.write_unaligned(address) };
    let result = checker::allocate(call, request, real);
    if result == Err(OUT_OF_MEMORY) {
        store(0);
    }
    answer(result.map(store))
}

fn retrying(real: impl Fn() -> Status) -> Status {
    answer(checker::retrying(|| with_parked_memory(&real)))
}

fn with_parked_memory(real: impl Fn() -> Status) -> Result<(), Status> {
    match real() {
        OUT_OF_MEMORY if ordered::give_back_now() => real().result(),
        status => status.result(),
    }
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
        // SAFETY: both pointers are to locals.
        let unit = output(|pitch| unsafe { hipMallocPitch(&mut 0, pitch, 1, 1) });
        PITCH_UNIT.store(unit.ok()?, Relaxed);
    }
    width.checked_next_multiple_of(PITCH_UNIT.load(Relaxed))
}

fn allocate_pitched(
    call: &Call,
    out: *mut Pointer,
    pitch_out: *mut u64,
    [width, height, depth]: [u64; 3],
    pass: impl Fn() -> Status,
) -> Status {
    let shape = pitch_for(width).and_then(|pitch| {
        let size = pitch.checked_mul(height)?.checked_mul(depth)?;
        (size > 0 && !pitch_out.is_null()).then_some((pitch, size))
    });
    let Some((pitch, size)) = shape else {
        return pass();
    };
    // SAFETY: `out` is the program's pointer for the result.
    let linear = |out, size| unsafe { hipMalloc(out, size) };
    allocate(call, Kind::DEVICE, out, size, pass, linear).then(|| {
        // SAFETY: the program passed it for the pitch.
        unsafe { pitch_out.write_unaligned(pitch) };
    })
}

/// A free that waits for all the streams of the buffer's GPU.
pub fn free(
    call: &Call,
    address: Pointer,
    accepts: &[Family],
    real: impl FnOnce(Pointer) -> Status,
) -> Status {
    let buffer = checker::lookup(address).filter(|it| it.live && it.origin == Origin::Allocated);
    let waited = match buffer.and_then(|it| device::ordinal_of(it.device)) {
        Some(_) if checker::is_exiting() => false,
        Some(ordinal) => wait_as_a_free_does(call, ordinal).is_ok(),
        // HIP has the last word on a pointer that devsan does not know.
        None => address != 0 && device::attach_current(Heap::Device).is_ok(),
    };
    // Failing that, the real free will wait, or say why it cannot.
    let request = Free {
        timing: Timing::Waited,
        hold: waited,
        ..Free::new(address, accepts)
    };
    let result = checker::free(call, request, |base| real(base).result());
    if result.is_ok() && buffer.is_some_and(|it| it.family == ordered::FAMILY) {
        ordered::give_back_now();
    }
    answer(result)
}

/// Frees a decoy, since a buffer that goes into quarantine is not really freed. Unlike
/// `hipDeviceSynchronize`, this spoils a stream capture only where the program's free would have.
pub fn wait_as_a_free_does(call: &Call, ordinal: Ordinal) -> Result<(), Status> {
    free_decoy(ordinal)?;
    checker::waited_for_device(call, device::attach(ordinal, Heap::Device));
    Ok(())
}

pub fn free_decoy(ordinal: Ordinal) -> Result<(), Status> {
    // SAFETY: what is freed was allocated here.
    device::on(ordinal, || unsafe {
        hipFree(output(|out| hipMalloc(out, 1))?).result()
    })
}

/// Frees a block of any kind that devsan holds, whatever captures are going on.
pub fn free_block(base: Pointer) {
    let mut mode = CAPTURE_MODE_RELAXED;
    // SAFETY: the block is devsan's to free, and the mode is a local.
    unsafe {
        hipThreadExchangeStreamCaptureMode(&mut mode);
        hipFree(base);
        hipThreadExchangeStreamCaptureMode(&mut mode);
    }
}
