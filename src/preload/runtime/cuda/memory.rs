//! Device, pitched, managed and pinned memory, and the frees that wait for the device.

use std::num::NonZeroU32;

use devsan_shadow::{Family, Memory};

use super::abi::*;
use super::context::{Context, watched};
use super::driver::*;
use super::{graph, ordered, stream};
use crate::checker::{self, Free, Request, Timing};
use crate::process::Call;
use crate::process::hook::hooks;
use crate::report::sink;

pub const DEVICE: Family = Family("cuMemFree");
const PINNED: Family = Family("cuMemFreeHost");

/// Of every allocation, and of the pitch of a pitched one.
pub const ALIGNMENT: u64 = 512;

/// Allocates in the current context. `real` takes the place for the address, and a size.
pub fn allocate<'a>(
    call: &Call,
    (place, size): (*mut Pointer, u64),
    request: impl FnOnce(&Context) -> Request<'a>,
    real: impl Fn(*mut Pointer, u64) -> Status,
) -> Status {
    let Some(context) = Context::current().filter(|_| !place.is_null()) else {
        let status = real(place, size);
        if status == SUCCESS {
            sink::warn(
                "buffers are not checked in a CUDA context whose creation devsan did not see",
            );
        }
        return status;
    };
    let request = Request {
        granted: ALIGNMENT,
        ..request(&context)
    };
    let address = checker::allocate(call, request, |size| get(|block| real(block, size)));
    // SAFETY: the program gave this place for the address.
    watched(
        call,
        address
            .map(|address| unsafe { place.write(address) })
            .into(),
    )
}

fn device(size: u64) -> impl FnOnce(&Context) -> Request<'static> {
    let class = Some(NonZeroU32::MIN);
    move |context| Request {
        class,
        ..Request::new(context.device, Memory::Device, DEVICE, size)
    }
}

fn pinned(size: u64, flags: u32) -> impl FnOnce(&Context) -> Request<'static> {
    let class = NonZeroU32::new(flags.saturating_add(2));
    move |context| Request {
        class,
        ..Request::new(context.device, Memory::Host, PINNED, size)
    }
}

/// Programs rely on a free to wait for the device, so one that stays in quarantine must wait too.
///
/// In the plain case, that is all that `cuCtxSynchronize` does. But it would spoil a capture, and
/// knows nothing of other contexts that can reach the memory: then the driver is made to do its
/// own waiting, for a token of the same family.
pub fn wait_as_a_free_would(context: &Context, family: Family) -> Status {
    // SAFETY: it takes no argument.
    let synchronize = || unsafe { stream::cuCtxSynchronize() };
    let free_token = || {
        // SAFETY: the pointer is to a local.
        let token = get(|token| unsafe {
            if family == PINNED {
                cuMemAllocHost_v2(token, 1)
            } else {
                cuMemAlloc_v2(token, 1)
            }
        });
        token.map_or_else(|status| status, |token| release(family, token))
    };
    let wait = || {
        let plain = Context::is_the_only_one().then(|| graph::unless_capturing(synchronize));
        plain.flatten().unwrap_or_else(free_token)
    };
    context.shared.enter(wait).unwrap_or(ERROR_NOT_SUPPORTED)
}

pub fn release(family: Family, block: Pointer) -> Status {
    // SAFETY: the block is devsan's to free.
    unsafe {
        if family == PINNED {
            cuMemFreeHost(block)
        } else {
            cuMemFree_v2(block)
        }
    }
}

/// Has the checker judge a free, and gives the status for the program.
pub fn free(call: &Call, request: Free, real: impl Fn(Pointer) -> Status) -> Status {
    // Memory from a graph's own allocations is unknown here, and to the driver's queries.
    if checker::lookup(request.address).is_none() && real(request.address) == SUCCESS {
        return SUCCESS;
    }
    let mut status = SUCCESS;
    let verdict = checker::free(call, request, |block| {
        status = real(block);
        // The buffer has ended with its context, and the program has done its part.
        if status.is_fatal() {
            Ok(())
        } else {
            status.result()
        }
    });
    watched(call, verdict.err().unwrap_or(status))
}

fn wait_and_free(call: &Call, mut request: Free, real: impl Fn(Pointer) -> Status) -> Status {
    let buffer = checker::lookup(request.address)
        .filter(|it| it.live && request.accepts.contains(&it.family));
    if let Some(buffer) = buffer
        && let Some(owner) = Context::find(|context| context.device == buffer.device)
    {
        match watched(call, wait_as_a_free_would(&owner, buffer.family)) {
            SUCCESS => checker::waited_for_device(call, owner.device),
            ERROR_STREAM_CAPTURE_UNSUPPORTED => return ERROR_STREAM_CAPTURE_UNSUPPORTED,
            // The real free waits by itself, or says why it cannot.
            _ => request.hold = false,
        }
        request.timing = Timing::Waited;
    }
    free(call, request, real)
}

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuMemAlloc_v2(place: *mut Pointer, size: u64) -> Status =
        |call, _, next| allocate(call, (place, size), device(size), next);

    /// The driver's own call cannot pad, and does no more than round up the width.
    fn cuMemAllocPitch_v2(place: *mut Pointer, pitch: *mut u64, width: u64, height: u64, element: u32) -> Status =
    |call, pass, _| {
        let row = width.checked_next_multiple_of(ALIGNMENT).unwrap_or(0);
        let size = row.checked_mul(height).unwrap_or(0);
        if size == 0 || pitch.is_null() || !matches!(element, 4 | 8 | 16) {
            return pass();
        }
        // SAFETY: the program gave this place for the pitch.
        unsafe { pitch.write(row) };
        // SAFETY: `allocate` passes on a valid place, or the program's own.
        allocate(call, (place, size), device(size), |place, size| unsafe { cuMemAlloc_v2(place, size) })
    };

    /// Its blocks are never reused: they keep the program's advice and the place of their pages.
    fn cuMemAllocManaged(place: *mut Pointer, size: u64, flags: u32) -> Status = |call, _, next| {
        let managed = |context: &Context| Request {
            // Until it is attached to a stream, not every device may touch other managed memory.
            pad: flags == MEM_ATTACH_GLOBAL,
            ..Request::new(context.device, Memory::Shared, DEVICE, size)
        };
        allocate(call, (place, size), managed, |place, size| next(place, size, flags))
    };

    fn cuMemAllocHost_v2(place: *mut Pointer, size: u64) -> Status =
        |call, _, next| allocate(call, (place, size), pinned(size, 0), next);

    fn cuMemHostAlloc(place: *mut Pointer, size: u64, flags: u32) -> Status = |call, _, next| {
        allocate(call, (place, size), pinned(size, flags), |place, size| next(place, size, flags))
    };

    fn cuMemFree_v2(address: Pointer) -> Status = |call, _, next| {
        let real = |block| ordered::forgetting(block, next);
        wait_and_free(call, Free::new(address, &[DEVICE, ordered::FAMILY]), real)
    };

    fn cuMemFreeHost(address: Pointer) -> Status =
        |call, _, next| wait_and_free(call, Free::new(address, &[PINNED]), next);

    fn cuMemCreate(place: Pointer, size: u64, properties: Pointer, flags: u64) -> Status =
        |_, pass, _| checker::retrying(|| pass().result()).into();
    fn cuArrayCreate_v2 | cuArray3DCreate_v2(place: Pointer, descriptor: Pointer) -> Status =
        |_, pass, _| checker::retrying(|| pass().result()).into();
    fn cuMipmappedArrayCreate(place: Pointer, descriptor: Pointer, levels: u32) -> Status =
        |_, pass, _| checker::retrying(|| pass().result()).into();
}
