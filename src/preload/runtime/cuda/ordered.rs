//! Stream-ordered memory: a stream and an event, as the checker uses them for that.

use std::sync::Arc;

use devsan_shadow::{Block, Family, Lane, Memory, Pattern, Piece, Span};

use super::abi::*;
use super::context::{Context, Shared};
use super::copy::{cuMemcpyDtoHAsync_v2, cuMemsetD8Async, cuMemsetD32Async};
use super::device::Gpu;
use super::driver::*;
use super::stream::{self, Stream};
use super::{DRIVER, event, memory, query};
use crate::checker::{
    self, Call, Code, DeviceError, Fence, Free, Progress, Request, Timing, output,
};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::{In, Out};

pub const FAMILY: Family = Family(&"cuMemFreeAsync");

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuMemAllocAsync | cuMemAllocAsync_ptsz(out: Out<Pointer>, size: u64, stream: Handle) -> Status =
        |call, _, next| allocate(call, out, size, stream, |out, size| next(out, size, stream));

    fn cuMemAllocFromPoolAsync | cuMemAllocFromPoolAsync_ptsz(
        out: Out<Pointer>, size: u64, pool: Handle, stream: Handle,
    ) -> Status = |call, _, next| allocate(call, out, size, stream, |out, size| next(out, size, pool, stream));

    fn cuMemFreeAsync | cuMemFreeAsync_ptsz(address: Pointer, stream: Handle) -> Status = |call, pass, next| {
        let Some(running) = Running::of(call, stream) else { return pass() };
        let request = Free { timing: Timing::InOrder(&running), ..Free::new(address, &[FAMILY, memory::DEVICE]) };
        memory::free(call, request, |block| next(block, stream))
    };

    fn cuMemPoolCreate(out: Pointer, properties: In<PoolProperties>) -> Status = |_, pass, _| {
        if properties.get().is_some_and(|pool| pool.handle_types != 0) {
            checker().note_exportable_pool();
        }
        pass()
    };
}

fn allocate(
    call: &Call,
    out: Out<Pointer>,
    size: u64,
    stream: Handle,
    real: impl Fn(Out<Pointer>, u64) -> Status,
) -> Status {
    let Some(running) = Running::of(call, stream) else {
        return real(out, size);
    };
    let device = Gpu::attach_itself(running.context.ordinal);
    let request = Request {
        stream: Some(&running),
        ..Request::new(device, Memory::Device, FAMILY, size)
    };
    memory::allocate(call, (out, size), |_| request, real)
}

/// A stream that the program has just named.
struct Running {
    stream: Stream,
    context: Arc<Context>,
}

impl Running {
    /// `None` in a capture, where an allocation or a free is a node of the graph.
    fn of(call: &Call, handle: Handle) -> Option<Self> {
        let stream = Stream::named(call, handle);
        Some(Self {
            stream,
            context: stream.running_context()?,
        })
    }

    fn enter<T>(&self, work: impl FnOnce() -> Result<T, Status>) -> Result<T, DeviceError> {
        Ok(self.context.shared.enter(work)??)
    }
}

impl checker::Stream for Running {
    fn lane(&self) -> Lane {
        self.stream.lane_in(&self.context)
    }

    fn reaches(&self, address: Pointer) -> Result<(), DeviceError> {
        let elsewhere =
            || DeviceError::Failed("their pool is not on the GPU of their stream".into());
        (query::home_of(address) == Some(self.context.ordinal))
            .then_some(())
            .ok_or_else(elsewhere)
    }

    unsafe fn fill(&self, piece: Piece, pattern: Pattern) -> Result<(), DeviceError> {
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
        // SAFETY: the caller's promise.
        Ok(
            unsafe { cuMemcpyDtoHAsync_v2(to, from.start, from.len, self.stream.handle()) }
                .result()?,
        )
    }

    fn pin(&self, len: u64) -> Result<Pointer, DeviceError> {
        // SAFETY: the context is current.
        self.enter(|| output(|out| unsafe { memory::cuMemAllocHost_v2(out, len) }))
    }

    fn fence(&self) -> Result<Arc<dyn Fence>, DeviceError> {
        // SAFETY: the context is current.
        let handle =
            self.enter(|| output(|out| unsafe { cuEventCreate(out, EVENT_DISABLE_TIMING) }))?;
        let event = Event {
            handle,
            context: self.context.shared.clone(),
        };
        // SAFETY: the event is new, and the stream is the call's.
        unsafe { event::cuEventRecord(handle, self.stream.handle()) }.result()?;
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
}

impl Fence for Event {
    fn is_reached(&self) -> bool {
        !matches!(
            self.context.enter(|| event::progress(self.handle)),
            Ok(Progress::Ahead)
        )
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
        // SAFETY: nothing else has the event.
        let _ = self
            .context
            .enter(|| unsafe { event::cuEventDestroy_v2(self.handle) });
    }
}
