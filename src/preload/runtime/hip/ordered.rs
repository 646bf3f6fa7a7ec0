//! Stream-ordered memory, and a stream as the checker uses it for that.

use devsan_shadow::{Block, Family, Lane, Memory, Pattern, Piece, Span};

use super::abi::*;
use super::device::{self, Kind};
use super::status::answer;
use super::stream::{self, Stream};
use super::{API, HIP, context, memory};
use crate::checker::{
    self, Call, Code, DeviceError, Fence, Free, Reader, Request, ResultBuffer, Timing,
    check_by_copying, output,
};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::runtime::cuda_like::stream::{RawStream, new_fence};
use crate::runtime::cuda_like::{Dialect, pool};
use crate::sys::Out;

pub const FAMILY: Family = Family(&"hipFreeAsync");

hooks! { pub static HOOKS in HIP, exported = true;
    @Allocating fn hipMallocAsync(out: Out<Pointer>, size: u64, stream: Handle) -> Status =
        |call, _, next| allocate(call, out, size, None, stream, |out, size| next(out, size, stream));
    @Allocating fn hipMallocFromPoolAsync(out: Out<Pointer>, size: u64, pool: Handle, stream: Handle) -> Status =
        |call, _, next| allocate(call, out, size, Some(pool), stream, |out, size| next(out, size, pool, stream));
    @Freeing fn hipFreeAsync(address: Pointer, stream: Handle) -> Status =
        |call, _, next| free(call, address, stream, |base| next(base, stream));
}

fn allocate(
    call: &Call,
    out: Out<Pointer>,
    size: u64,
    pool: Option<Handle>,
    handle: Handle,
    real: impl Fn(Out<Pointer>, u64) -> Status,
) -> Status {
    // In a capture this only adds a node to the graph.
    let Some(stream) = Stream::running(call, handle) else {
        return real(out, size).on_success(|| {
            let span = Span::new(out.value(), size);
            checker().note_untracked(span);
            if let Some(pattern) = checker().sought_pattern() {
                // SAFETY: at this point of each run of the graph, the memory is new.
                unsafe { stream::fill(call, handle, span, pattern) };
            }
        });
    };
    let device = device::attach(stream.ordinal, Kind::Ordered);
    let request = Request {
        pool: pool
            .map(|pool| API.id(pool))
            .or_else(|| pool::current::<Status>(stream.ordinal)),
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
        checker().lookup(address).filter(|known| known.live),
        Stream::running(call, handle),
    );
    let (timing, hold) = match (buffer, &stream) {
        // For other memory, HIP falls back on its ordinary free, but spoils no capture with it.
        (Some(buffer), Some(_)) if buffer.family != FAMILY => {
            return answer(Status::apart_from_captures(|| {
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

impl Stream {
    fn raw(&self) -> RawStream<Status> {
        // SAFETY: the program has just named the stream, or the checker has a loan of it.
        unsafe { RawStream::new(self.lane.handle) }
    }
}

impl checker::Stream for Stream {
    fn lane(&self) -> Lane {
        self.lane
    }

    fn common_lane(&self) -> Option<Lane> {
        Some(Lane::new(self.lane.device, 0))
    }

    fn reaches(&self, _address: Pointer) -> Result<(), DeviceError> {
        Ok(())
    }

    unsafe fn fill(&self, piece: Piece, pattern: Pattern) -> Result<(), DeviceError> {
        // SAFETY: the caller's promise.
        unsafe { self.raw().fill(piece, pattern) }
    }

    unsafe fn save(&self, from: Span, to: Pointer) -> Result<(), DeviceError> {
        // SAFETY: the caller's promise.
        unsafe { self.raw().save(from, to) }
    }

    unsafe fn check(&self, zones: &[Span], result: ResultBuffer) -> Result<Reader, DeviceError> {
        // SAFETY: the caller's promise.
        unsafe { check_by_copying(self, zones, result) }
    }

    fn pin(&self, len: u64) -> Result<Pointer, DeviceError> {
        // SAFETY: it only allocates.
        let pin = || output(|out| unsafe { memory::hipHostMalloc(out, len, 0) });
        Ok(Status::apart_from_captures(pin)?)
    }

    fn record_fence(&self, spare: Option<Fence>) -> Result<Fence, DeviceError> {
        let create = || Status::quietly(|| context::on(self.ordinal, new_fence));
        self.raw().record(spare.map_or_else(create, Ok)?)
    }

    fn wait_for_fence(&self, lane: Lane, fence: Fence) {
        if Status::quietly(|| stream::events_out_of_reach(lane)).is_none() {
            self.raw().wait_for(fence);
        }
    }

    fn release(&self, block: Block) {
        Status::apart_from_captures(|| self.raw().release(block));
    }
}
