//! Stream-ordered memory, and a stream as the checker uses it for that.

use std::sync::Arc;

use devsan_shadow::{Block, Family, Lane, Memory, Pattern, Piece, Span};

use super::abi::*;
use super::context::{Context, with_current};
use super::device::Gpu;
use super::stream::{self, Stream};
use super::{API, DRIVER, async_check, capture, memory, query, signal};
use crate::checker::{
    self, Call, Code, DeviceError, Fence, Free, Reader, Request, ResultBuffer, Timing,
    check_by_copying, output, write_host,
};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::runtime::cuda_like::stream::{RawStream, new_fence};
use crate::runtime::cuda_like::{Dialect, pool};
use crate::sys::Out;

pub const FAMILY: Family = Family(&"cuMemFreeAsync");

hooks! { pub static HOOKS in DRIVER, exported = true;
    @Allocating fn cuMemAllocAsync | cuMemAllocAsync_ptsz(out: Out<Pointer>, size: u64, stream: Handle) -> Status =
        |call, _, next| allocate(call, out, size, None, stream, |out, size| next(out, size, stream));

    @Allocating fn cuMemAllocFromPoolAsync | cuMemAllocFromPoolAsync_ptsz(
        out: Out<Pointer>, size: u64, pool: Handle, stream: Handle,
    ) -> Status =
        |call, _, next| allocate(call, out, size, Some(pool), stream, |out, size| next(out, size, pool, stream));

    @Freeing fn cuMemFreeAsync | cuMemFreeAsync_ptsz(address: Pointer, stream: Handle) -> Status =
    |call, _, next| match free(call, address, stream, |block| next(block, stream)) {
        status if status.is_fatal() && checker().hides_failed_free(call, address) => SUCCESS,
        status => status,
    };
}

fn free(call: &Call, address: Pointer, stream: Handle, real: impl Fn(Pointer) -> Status) -> Status {
    call.abridge_for_array();
    let Some(mut running) = Running::of(call, stream) else {
        let capturing = capture::followed(Stream::named(call, stream));
        let is_kept =
            capturing.is_some_and(|stream| checker().free_in_capture(call, address, stream));
        return if is_kept { SUCCESS } else { real(address) };
    };
    running.is_for_host = checker()
        .lookup(address)
        .is_some_and(|known| known.memory == Memory::Host);
    let request = Free {
        timing: Timing::InOrder(&running),
        ..Free::new(address, &[FAMILY, memory::DEVICE])
    };
    memory::free(call, request, real)
}

fn allocate(
    call: &Call,
    out: Out<Pointer>,
    size: u64,
    pool: Option<Handle>,
    handle: Handle,
    real: impl Fn(Out<Pointer>, u64) -> Status,
) -> Status {
    call.abridge_for_array();
    let untracked =
        || real(out, size).on_success(|| checker().note_untracked(Span::new(out.value(), size)));
    let stream = Stream::named(call, handle);
    let Some(context) = stream.context().filter(|_| !out.is_null()) else {
        return untracked();
    };
    let (pool, current) = (
        pool.map(|pool| API.id(pool)),
        pool::current::<Status>(context.ordinal),
    );
    let id = pool.or(current);
    let traits = id
        .map(|pool| checker().pool_traits(pool))
        .unwrap_or_default();
    let is_here = pool.is_none() || pool == current || traits.gpu == Some(context.ordinal as u64);
    let memory = if traits.is_on_host {
        Memory::Host
    } else {
        Memory::Device
    };
    let request = |device| Request {
        pool: id,
        granted: memory::ALIGNMENT,
        guardable: is_here && !traits.is_on_host,
        ..Request::new(device, memory, FAMILY, size)
    };

    if stream.is_capturing() {
        // SAFETY: the context is current.
        let ordinary = |size| output(|block| unsafe { memory::cuMemAlloc_v2(block, size) });
        let serve = |stream| {
            let allocate =
                || checker().allocate_in_capture(call, request(context.device), stream, ordinary);
            with_current(context.handle, || Status::apart_from_captures(allocate))
                .unwrap_or_else(|status| Some(Err(status)))
        };
        // SAFETY: at this point of each run of the graph, the memory is new.
        let add_node = |span, pattern| unsafe { stream::fill(call, handle, span, pattern) };
        let span = || Span::new(out.value(), size);
        return match capture::followed(stream).and_then(serve) {
            Some(address) => Status::of(address.map(|address| out.set(address)))
                .on_success(|| checker().fill_in_capture(span(), add_node)),
            None => untracked().on_success(|| {
                checker()
                    .sought_pattern()
                    .filter(|_| !traits.is_on_host)
                    .inspect(|&pattern| add_node(span(), pattern));
            }),
        };
    }
    let request = request(Gpu::attach_itself(context.ordinal));
    let is_for_host = traits.is_on_host;
    let running = Running {
        stream,
        context,
        is_for_host,
    };
    let request = Request {
        stream: Some(&running),
        ..request
    };
    let address = checker().allocate(call, request, |size| output(|block| real(block, size)));
    Status::of(address.map(|address| out.set(address)))
}

pub fn stream_of(lane: Lane) -> Option<impl checker::Stream> {
    let stream = Stream::of(lane)?;
    let context = stream
        .context()
        .filter(|context| context.device == lane.device)?;
    Some(Running {
        stream,
        context,
        is_for_host: false,
    })
}

/// A stream that the program has just named, or that is on loan.
struct Running {
    stream: Stream,
    context: Arc<Context>,
    /// The call is about a pool of host memory, which the GPU may have no access to.
    is_for_host: bool,
}

impl Running {
    /// `None` in a capture, where an allocation or a free is a node of the graph.
    fn of(call: &Call, handle: Handle) -> Option<Self> {
        let stream = Stream::named(call, handle);
        Some(Self {
            stream,
            context: stream.running_context()?,
            is_for_host: false,
        })
    }

    fn raw(&self) -> RawStream<Status> {
        // SAFETY: the program has just named the stream, or the checker has a loan of it.
        unsafe { RawStream::new(self.stream.handle()) }
    }

    fn enter<T>(&self, work: impl FnOnce() -> Result<T, Status>) -> Result<T, DeviceError> {
        Ok(self.context.shared.enter(work)??)
    }

    /// Has the host do `work` when the stream gets to it.
    fn on_host<F: FnOnce() + Send + 'static>(&self, work: F) -> Result<(), DeviceError> {
        unsafe extern "C" fn run<F: FnOnce()>(work: *mut F) {
            // SAFETY: it is the box from below, and the driver calls this once at most.
            unsafe { Box::from_raw(work)() }
        }
        let (function, work) = (run::<F> as *const (), Box::into_raw(Box::new(work)));
        // SAFETY: the stream is the call's, and the function makes no call to the driver.
        Ok(unsafe {
            signal::cuLaunchHostFunc(self.stream.handle(), function as Pointer, work as Pointer)
        }
        .result()?)
    }
}

impl checker::Stream for Running {
    fn lane(&self) -> Lane {
        self.stream.lane_in(&self.context)
    }

    fn common_lane(&self) -> Option<Lane> {
        stream::common_lane(&self.context)
    }

    fn reaches(&self, address: Pointer) -> Result<(), DeviceError> {
        let elsewhere =
            || DeviceError::Failed("their pool is not on the GPU of their stream".into());
        (self.is_for_host || query::home_of(address) == Some(self.context.ordinal))
            .then_some(())
            .ok_or_else(elsewhere)
    }

    unsafe fn fill(&self, piece: Piece, pattern: Pattern) -> Result<(), DeviceError> {
        if self.is_for_host {
            // SAFETY: the caller's promise.
            return self.on_host(move || _ = unsafe { write_host(&[piece.span()], pattern) });
        }
        // SAFETY: the caller's promise.
        unsafe { self.raw().fill(piece, pattern) }
    }

    unsafe fn save(&self, from: Span, to: Pointer) -> Result<(), DeviceError> {
        if self.is_for_host {
            // SAFETY: the caller's promise.
            return self.on_host(move || unsafe {
                (to as *mut u8).copy_from(from.start as _, from.len as _)
            });
        }
        // SAFETY: the caller's promise.
        unsafe { self.raw().save(from, to) }
    }

    unsafe fn check(&self, zones: &[Span], result: ResultBuffer) -> Result<Reader, DeviceError> {
        let (context, stream) = (&self.context.shared, self.stream.handle());
        // SAFETY: the caller's promise.
        unsafe {
            match context.channel().ok().filter(|_| !self.is_for_host) {
                Some(channel) => {
                    context.enter(|| async_check::launch(channel, stream, zones, result))?
                }
                None => check_by_copying(self, zones, result),
            }
        }
    }

    fn pin(&self, len: u64) -> Result<Pointer, DeviceError> {
        // SAFETY: the context is current.
        self.enter(|| output(|out| unsafe { memory::cuMemAllocHost_v2(out, len) }))
    }

    fn record_fence(&self, spare: Option<Fence>) -> Result<Fence, DeviceError> {
        self.raw()
            .record(spare.map_or_else(|| self.enter(new_fence), Ok)?)
    }

    fn wait_for_fence(&self, _lane: Lane, fence: Fence) {
        self.raw().wait_for(fence);
    }

    fn release(&self, block: Block) {
        // Another stream's capture would be spoiled by the free of a block from before it.
        Status::apart_from_captures(|| self.raw().release(block));
    }
}
