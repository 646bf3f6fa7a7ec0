//! Device, pitched, managed and pinned memory, and the frees that wait for the device.

use std::num::NonZeroU32;

use devsan_shadow::{Family, Memory, Region};

use super::abi::*;
use super::context::{Context, with_current};
use super::{DRIVER, capture, ordered, stream};
use crate::checker::{Call, Code, Free, Request, Timing, output};
use crate::process::hook::{Watched, hooks};
use crate::process::{checker, reentry};
use crate::report::sink;
use crate::sys::Out;

pub const DEVICE: Family = Family(&"cuMemFree");
const PINNED: Family = Family(&"cuMemFreeHost");

/// Of every allocation, and of the pitch of a pitched one.
pub const ALIGNMENT: u64 = 512;
const LARGE_PAGE: u64 = 2 << 20;

/// Allocates in the current context. `real` takes the place for the address, and a size.
pub fn allocate<'a>(
    call: &Call,
    out: Out<Pointer>,
    size: u64,
    request: impl FnOnce(&Context) -> Request<'a>,
    real: impl Fn(Out<Pointer>, u64) -> Status,
) -> Status {
    let Some(context) = Context::current().filter(|_| !out.is_null()) else {
        return real(out, size).on_success(|| {
            sink::warn(
                "buffers are not checked in a CUDA context whose creation devsan did not see",
            );
        });
    };
    let request = Request {
        granted: ALIGNMENT,
        ..request(&context)
    };
    let address = checker().allocate(call, request, |size| output(|block| real(block, size)));
    Status::of(address.map(|address| out.set(address)))
}

fn device(size: u64) -> impl FnOnce(&Context) -> Request<'static> {
    let class = Some(NonZeroU32::MIN);
    move |context| Request {
        class,
        guardable: true,
        // A caching allocator's segments are such buffers, and the driver starts them on a large page.
        align: if size > LARGE_PAGE && size.is_multiple_of(LARGE_PAGE) {
            LARGE_PAGE
        } else {
            0
        },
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
pub fn wait_as_a_free_would(call: &Call, context: &Context, family: Family) -> Status {
    // SAFETY: it takes no argument.
    let synchronize = || reentry::waiting(|| unsafe { stream::cuCtxSynchronize() });
    let free_token = || {
        let allocate = || {
            // SAFETY: a context is current.
            output(|token| unsafe {
                if family == PINNED {
                    cuMemAllocHost_v2(token, 1)
                } else {
                    cuMemAlloc_v2(token, 1)
                }
            })
        };
        checker().retrying(allocate).map_or_else(
            |status| status,
            |token| reentry::waiting(|| release(family, token)),
        )
    };
    let wait = || {
        let plain = Context::is_the_only_one().then(|| capture::unless_capturing(synchronize));
        super::core_dump::awaited_stream(plain.flatten().unwrap_or_else(free_token), STREAM_LEGACY)
    };
    let status = with_current(context.handle, wait).unwrap_or_else(|status| status);
    status.on_success(|| checker().waited_for_device(call, context.device))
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
    if checker().lookup(request.address).is_none() {
        let status = real(request.address);
        if status.is_ok() || status.is_stop() || status.fault().is_some() {
            return status;
        }
    }
    checker().free(call, request, real)
}

fn wait_and_free(call: &Call, mut request: Free, real: impl Fn(Pointer) -> Status) -> Status {
    let buffer = checker()
        .lookup(request.address)
        .filter(|buffer| buffer.live && request.accepts.contains(&buffer.family));
    if let Some(buffer) = buffer
        && let Some(owner) = Context::owning(buffer.device)
    {
        match wait_as_a_free_would(call, &owner, buffer.family).watched(call) {
            SUCCESS => {}
            ERROR_STREAM_CAPTURE_UNSUPPORTED => return ERROR_STREAM_CAPTURE_UNSUPPORTED,
            // There is no real free to tell the program what is wrong.
            status if buffer.is_guarded => {
                free(
                    call,
                    Free {
                        hold: false,
                        timing: Timing::Waited,
                        ..request
                    },
                    real,
                );
                return if status.is_fatal() { status } else { SUCCESS };
            }
            // The real free waits by itself, or says why it cannot.
            _ => request.hold = false,
        }
        request.timing = Timing::Waited;
    }
    free(call, request, real)
}

hooks! { pub static HOOKS in DRIVER, exported = true;
    @Allocating fn cuMemAlloc_v2(out: Out<Pointer>, size: u64) -> Status =
        |call, _, next| allocate(call, out, size, device(size), next);

    /// The driver's own call cannot pad, and does no more than round up the width.
    @Allocating fn cuMemAllocPitch_v2(out: Out<Pointer>, pitch: Out<u64>, width: u64, height: u64, element: u32) -> Status =
    |call, pass, _| {
        let row = width.checked_next_multiple_of(ALIGNMENT).unwrap_or(0);
        let size = row.checked_mul(height).unwrap_or(0);
        if size == 0 || pitch.is_null() || !matches!(element, 4 | 8 | 16) {
            return pass();
        }
        pitch.set(row);
        // SAFETY: a context is current.
        allocate(call, out, size, device(size), |out, size| unsafe { cuMemAlloc_v2(out, size) })
            .on_success(|| checker().fill_between_rows(Region::planar(out.value(), width, height, row)))
    };

    /// Its blocks are never reused: they keep the program's advice and the place of their pages.
    @Allocating fn cuMemAllocManaged(out: Out<Pointer>, size: u64, flags: u32) -> Status = |call, _, next| {
        let managed = |context: &Context| {
            context.allow_for_managed_memory();
            // Until it is attached to a stream, not every device may touch other managed memory.
            Request { pad: flags == MEM_ATTACH_GLOBAL, ..Request::new(context.device, Memory::Shared, DEVICE, size) }
        };
        allocate(call, out, size, managed, |out, size| next(out, size, flags))
    };

    @Allocating fn cuMemAllocHost_v2(out: Out<Pointer>, size: u64) -> Status =
        |call, _, next| allocate(call, out, size, pinned(size, 0), next);

    @Allocating fn cuMemHostAlloc(out: Out<Pointer>, size: u64, flags: u32) -> Status = |call, _, next| {
        allocate(call, out, size, pinned(size, flags), |out, size| next(out, size, flags))
    };

    @Freeing fn cuMemFree_v2(address: Pointer) -> Status =
        |call, _, next| wait_and_free(call, Free::new(address, &[DEVICE, ordered::FAMILY]), next);

    @Freeing fn cuMemFreeHost(address: Pointer) -> Status =
        |call, _, next| wait_and_free(call, Free::new(address, &[PINNED]), next);

    fn cuMemCreate(out: Out<Handle>, size: u64, properties: Pointer, flags: u64) -> Status =
        |_, pass, _| checker().with_memory(pass);
    fn cuArrayCreate_v2 | cuArray3DCreate_v2(out: Pointer, descriptor: Pointer) -> Status =
        |_, pass, _| checker().with_memory(pass);
    fn cuCtxSetLimit(limit: u32, value: u64) -> Status = |_, pass, _| checker().with_memory(pass);
    fn cuMipmappedArrayCreate(out: Pointer, descriptor: Pointer, levels: u32) -> Status =
        |_, pass, _| checker().with_memory(pass);
}
