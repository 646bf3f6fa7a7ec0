//! Stream-ordered memory: a stream and an event, as the checker uses them for that.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use devsan_shadow::{Block, Family, Lane, Memory, Pattern, Piece, Span};

use super::abi::*;
use super::context::{Context, Shared, watched, with_current};
use super::copy::{cuMemcpyDtoHAsync_v2, cuMemsetD8Async, cuMemsetD32Async};
use super::device::Gpu;
use super::driver::*;
use super::stream::{self, Stream};
use super::{DRIVER, capture, event, inspection, memory, pool, query, signal};
use crate::checker::{
    self, Call, Code, DeviceError, Fence, Free, Progress, Reader, Request, Room, Timing,
    by_copying, output, write_host,
};
use crate::clients;
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::Out;

pub const FAMILY: Family = Family(&"cuMemFreeAsync");

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuMemAllocAsync | cuMemAllocAsync_ptsz(out: Out<Pointer>, size: u64, stream: Handle) -> Status =
        |call, _, next| allocate(call, (out, size), (None, stream), |out, size| next(out, size, stream));

    fn cuMemAllocFromPoolAsync | cuMemAllocFromPoolAsync_ptsz(
        out: Out<Pointer>, size: u64, pool: Handle, stream: Handle,
    ) -> Status =
        |call, _, next| allocate(call, (out, size), (Some(pool), stream), |out, size| next(out, size, pool, stream));

    fn cuMemFreeAsync | cuMemFreeAsync_ptsz(address: Pointer, stream: Handle) -> Status =
    |call, _, next| match free(call, address, stream, |block| next(block, stream)) {
        // A framework's cache would not have told, and PyTorch aborts if the free of a tensor fails.
        status if status.is_fatal() && checker().stands_in_for_pools() && clients::bypasses_pool(call.site().stack) => SUCCESS,
        status => status,
    };
}

fn free(call: &Call, address: Pointer, stream: Handle, real: impl Fn(Pointer) -> Status) -> Status {
    let Some(mut running) = Running::of(call, stream) else {
        let capturing = capture::lending(Stream::named(call, stream));
        let is_lent = capturing.is_some_and(|it| checker().free_in_capture(call, address, it));
        return if is_lent {
            SUCCESS
        } else {
            watched(call, real(address))
        };
    };
    running.is_for_host = checker()
        .lookup(address)
        .is_some_and(|it| it.memory == Memory::Host);
    let request = Free {
        timing: Timing::InOrder(&running),
        ..Free::new(address, &[FAMILY, memory::DEVICE])
    };
    memory::free(call, request, real)
}

fn allocate(
    call: &Call,
    (out, size): (Out<Pointer>, u64),
    (pool, handle): (Option<Handle>, Handle),
    real: impl Fn(Out<Pointer>, u64) -> Status,
) -> Status {
    let untracked =
        || real(out, size).on_success(|| checker().note_untracked(Span::new(out.value(), size)));
    let stream = Stream::named(call, handle);
    let Some(context) = stream.context().filter(|_| !out.is_null()) else {
        return untracked();
    };
    // SAFETY: it only fills in a handle.
    let current = output(|out| unsafe { cuDeviceGetMemPool(out, context.ordinal) }).ok();
    let id = pool.or(current).map(pool::id);
    let traits = checker().pool_traits(id);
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

    let address = if stream.is_capturing() {
        let request = request(context.device);
        let is_plain = request.guardable && !traits.is_exact && size > 0;
        let Some(capturing) = capture::lending(stream).filter(|_| is_plain) else {
            return untracked();
        };
        // SAFETY: the context is current.
        let ordinary = |size| output(|block| unsafe { memory::cuMemAlloc_v2(block, size) });
        let lend = || {
            apart_from_captures(|| checker().lend_to_graph(call, (request, capturing), ordinary))
        };
        with_current(context.handle, lend).flatten()
    } else {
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
        checker().allocate(call, request, |size| output(|block| real(block, size)))
    };
    watched(call, Status::of(address.map(|address| out.set(address))))
}

pub fn stream_of(lane: Lane) -> Option<Box<dyn checker::Stream>> {
    let stream = Stream::of(lane)?;
    let context = stream.context().filter(|it| it.device == lane.device)?;
    Some(Box::new(Running {
        stream,
        context,
        is_for_host: false,
    }))
}

/// A stream that the program has just named.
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
        let stream = self.stream.handle();
        // SAFETY: the caller's promise.
        let status = unsafe {
            match piece {
                Piece::Byte { address, value } => cuMemsetD8Async(address, value, 1, stream),
                Piece::Words { address, count } => {
                    cuMemsetD32Async(address, pattern.0, count, stream)
                }
            }
        };
        Ok(status.result()?)
    }

    unsafe fn save(&self, from: Span, to: Pointer) -> Result<(), DeviceError> {
        if self.is_for_host {
            // SAFETY: the caller's promise.
            return self.on_host(move || unsafe {
                (to as *mut u8).copy_from(from.start as _, from.len as _)
            });
        }
        // SAFETY: the caller's promise.
        Ok(
            unsafe { cuMemcpyDtoHAsync_v2(to, from.start, from.len, self.stream.handle()) }
                .result()?,
        )
    }

    unsafe fn inspect(&self, zones: &[Span], room: Room) -> Result<Reader, DeviceError> {
        let (context, stream) = (&self.context.shared, self.stream.handle());
        // SAFETY: the caller's promise.
        unsafe {
            match context.channel().ok().filter(|_| !self.is_for_host) {
                Some(channel) => {
                    context.enter(|| inspection::launch(channel, stream, zones, room))?
                }
                None => by_copying(self, zones, room),
            }
        }
    }

    fn pin(&self, len: u64) -> Result<Pointer, DeviceError> {
        // SAFETY: the context is current.
        self.enter(|| output(|out| unsafe { memory::cuMemAllocHost_v2(out, len) }))
    }

    fn fence(&self) -> Result<Arc<dyn Fence>, DeviceError> {
        let context = self.context.shared.clone();
        let idle = context.idle_events.lock().pop();
        // SAFETY: the context is current.
        let create =
            || self.enter(|| output(|out| unsafe { cuEventCreate(out, EVENT_DISABLE_TIMING) }));
        let event = Event {
            handle: idle.map_or_else(create, Ok)?,
            context,
            was_reached: AtomicBool::new(false),
        };
        // SAFETY: nothing else has the event, and the stream is the call's.
        unsafe { event::cuEventRecord(event.handle, self.stream.handle()) }.result()?;
        Ok(Arc::new(event))
    }

    fn release(&self, block: Block) -> bool {
        // SAFETY: the block is devsan's to free.
        unsafe { cuMemFreeAsync(block.span.start, self.stream.handle()) }.is_ok()
    }
}

/// devsan's own. It lives as long as its context.
struct Event {
    handle: Handle,
    context: Arc<Shared>,
    was_reached: AtomicBool,
}

impl Fence for Event {
    fn is_reached(&self) -> bool {
        let progress = || self.context.enter(|| event::progress(self.handle));
        let is_reached =
            self.was_reached.load(Acquire) || !matches!(progress(), Ok(Progress::Ahead));
        self.was_reached.fetch_or(is_reached, Release);
        is_reached
    }

    fn hold_back(&self, lane: Lane) {
        // SAFETY: the event lives as long as `self`, and the stream is the call's.
        unsafe { event::cuStreamWaitEvent(lane.handle as Handle, self.handle, 0) };
    }

    fn release_after(&self, block: Block) {
        // SAFETY: the block is devsan's to free, and a stream that is destroyed finishes its work.
        let _ = self.context.enter(|| unsafe {
            let stream = output(|out| stream::cuStreamCreate(out, STREAM_NON_BLOCKING))?;
            event::cuStreamWaitEvent(stream, self.handle, 0)
                .on_success(|| _ = cuMemFreeAsync(block.span.start, stream));
            stream::cuStreamDestroy_v2(stream).result()
        });
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.context.idle_events.lock().push(self.handle);
    }
}
