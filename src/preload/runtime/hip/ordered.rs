//! Stream-ordered memory: a stream and an event, as the checker uses them for that.

use std::sync::Arc;

use devsan_shadow::{Block, Family, Lane, Memory, Pattern, Piece, Span};

use super::abi::*;
use super::copy::{hipMemcpyAsync, hipMemsetD8Async, hipMemsetD32Async};
use super::device::{self, Kind};
use super::event::{hipEventDestroy, hipEventQuery, hipEventRecord, hipStreamWaitEvent};
use super::status::{answer, quietly};
use super::stream::{self, Stream};
use super::{HIP, memory, pool};
use crate::checker::{self, Call, Code, DeviceError, Fence, Free, Request, Timing, output};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::Out;
use crate::sys::library::imports;

pub const FAMILY: Family = Family(&"hipFreeAsync");

imports! { in HIP;
    fn hipEventCreateWithFlags(event: Out<Handle>, flags: u32) -> Status;
    fn hipDeviceGetMemPool(pool: Out<Handle>, ordinal: Ordinal) -> Status;
}

hooks! { pub static HOOKS in HIP, exported = true;
    fn hipMallocAsync(out: Out<Pointer>, size: u64, stream: Handle) -> Status =
        |call, _, next| allocate(call, (out, size), (None, stream), |out, size| next(out, size, stream));
    fn hipMallocFromPoolAsync(out: Out<Pointer>, size: u64, pool: Handle, stream: Handle) -> Status =
        |call, _, next| allocate(call, (out, size), (Some(pool), stream), |out, size| next(out, size, pool, stream));
    fn hipFreeAsync(address: Pointer, stream: Handle) -> Status =
        |call, _, next| free(call, address, stream, |base| next(base, stream));
}

fn allocate(
    call: &Call,
    (out, size): (Out<Pointer>, u64),
    (pool, handle): (Option<Handle>, Handle),
    real: impl Fn(Out<Pointer>, u64) -> Status,
) -> Status {
    // In a capture this only adds a node to the graph.
    let Some(stream) = Stream::running(call, handle) else {
        return real(out, size)
            .on_success(|| checker().note_untracked(Span::new(out.value(), size)));
    };
    let device = device::attach(stream.ordinal, Kind::Ordered);
    // SAFETY: it only fills in a handle.
    let current = || output(|out| unsafe { hipDeviceGetMemPool(out, stream.ordinal) }).ok();
    let request = Request {
        pool: pool.or_else(current).map(pool::id),
        stream: Some(&stream),
        ..Request::new(device, Memory::Device, FAMILY, size)
    };
    memory::serve(call, request, out, real)
}

fn free(
    call: &Call,
    address: Pointer,
    handle: Handle,
    real: impl FnOnce(Pointer) -> Status,
) -> Status {
    const ACCEPTS: &[Family] = &[FAMILY, memory::DEVICE];
    let (buffer, stream) = (
        checker().lookup(address).filter(|it| it.live),
        Stream::running(call, handle),
    );
    let (timing, hold) = match (buffer, &stream) {
        // For other memory, HIP falls back on its ordinary free, but spoils no capture with it.
        (Some(buffer), Some(_)) if buffer.family != FAMILY => {
            return answer(memory::apart_from_captures(|| {
                memory::free(call, address, ACCEPTS, real)
            }));
        }
        (_, Some(stream)) => (Timing::InOrder(stream), true),
        // What a graph allocates does not exist until it runs.
        (None, None) => return real(address),
        (Some(_), None) => (Timing::Deferred, false),
    };
    answer(checker().free(
        call,
        Free {
            timing,
            hold,
            ..Free::new(address, ACCEPTS)
        },
        real,
    ))
}

impl checker::Stream for Stream {
    fn lane(&self) -> Lane {
        self.lane
    }

    fn common_lane(&self) -> Option<Lane> {
        Some(Lane::new(self.lane.device, 0))
    }

    unsafe fn fill(&self, piece: Piece, pattern: Pattern) -> Result<(), DeviceError> {
        let stream = self.lane.handle;
        // SAFETY: the caller's promise.
        let enqueue = || unsafe {
            match piece {
                Piece::Byte { address, value } => {
                    hipMemsetD8Async(address, value.into(), 1, stream)
                }
                Piece::Words { address, count } => {
                    hipMemsetD32Async(address, pattern.0, count, stream)
                }
            }
        };
        Ok(quietly(enqueue).result()?)
    }

    unsafe fn save(&self, from: Span, to: Pointer) -> Result<(), DeviceError> {
        // SAFETY: the caller's promise.
        let enqueue = || unsafe {
            hipMemcpyAsync(
                to,
                from.start,
                from.len,
                MEMCPY_DEVICE_TO_HOST,
                self.lane.handle,
            )
        };
        Ok(quietly(enqueue).result()?)
    }

    fn pin(&self, len: u64) -> Result<Pointer, DeviceError> {
        // SAFETY: it only allocates.
        let pin = || output(|out| unsafe { memory::hipHostMalloc(out, len, 0) });
        Ok(memory::apart_from_captures(pin)?)
    }

    fn fence(&self) -> Result<Arc<dyn Fence>, DeviceError> {
        // SAFETY: the event is made here, and the stream is the call's.
        quietly(|| unsafe {
            let event = Event(output(|out| {
                hipEventCreateWithFlags(out, EVENT_DISABLE_TIMING)
            })?);
            hipEventRecord(event.0, self.lane.handle).result()?;
            Ok(Arc::new(event) as _)
        })
    }

    fn release(&self, block: Block) -> bool {
        // SAFETY: the block is devsan's to free.
        quietly(|| unsafe { hipFreeAsync(block.span.start, self.lane.handle) }).is_ok()
    }
}

/// devsan's own.
struct Event(Handle);

impl Fence for Event {
    fn is_reached(&self) -> bool {
        // Asking spoils a capture that has since begun on the event's stream.
        // SAFETY: the event lives as long as `self`.
        !stream::any_capture() && quietly(|| unsafe { hipEventQuery(self.0) }) != NOT_READY
    }

    fn hold_back(&self, lane: Lane) {
        if !stream::any_capture() {
            // SAFETY: the event lives as long as `self`, and the stream is the call's.
            quietly(|| unsafe { hipStreamWaitEvent(lane.handle, self.0, 0) });
        }
    }

    fn release_after(&self, block: Block) {
        memory::release(block);
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: nothing else has the event.
        quietly(|| unsafe { hipEventDestroy(self.0) });
    }
}
