//! Stream-ordered memory. A block exists only once its stream gets to the allocation, and is in
//! use until a stream gets to the free; so an event follows each, and devsan keeps off till then.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use devsan_shadow::{Family, Memory, Pattern, Piece, Span};
use hashbrown::HashMap;

use super::abi::*;
use super::context::{Context, Shared};
use super::copy::{cuMemsetD8Async, cuMemsetD32Async};
use super::device::Gpu;
use super::driver::*;
use super::stream::{self, Stream};
use super::{memory, query};
use crate::checker::{self, Free, Request, Timing, Trouble};
use crate::process::hook::hooks;
use crate::process::{Call, Lock};

pub const FAMILY: Family = Family("cuMemFreeAsync");

/// The event behind the last step of each block.
static LAST_STEPS: Lock<Option<HashMap<Pointer, Arc<Event>>>> = Lock::new(None);

/// A pointer from such a pool may go to another process, which would get the start of its block.
static HAS_EXPORTABLE_POOL: AtomicBool = AtomicBool::new(false);

struct Event {
    handle: Handle,
    context: Arc<Shared>,
}

impl Event {
    fn is_pending(&self) -> bool {
        // SAFETY: the event lives as long as its context.
        let query = || apart_from_captures(|| unsafe { stream::cuEventQuery(self.handle) });
        matches!(self.context.enter(query), Ok(ERROR_NOT_READY))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and lives as long as its context.
        let _ = self
            .context
            .enter(|| unsafe { stream::cuEventDestroy_v2(self.handle) });
    }
}

/// Keeps devsan off a block until `stream` has come as far as it is now.
fn mark(block: Pointer, stream: Stream) -> Result<(), Trouble> {
    let context = stream.context().ok_or(Trouble::Gone)?.shared.clone();
    // SAFETY: the pointer is to a local.
    let create = || get(|event| unsafe { cuEventCreate(event, EVENT_DISABLE_TIMING) });
    let event = Event {
        handle: context.enter(create)??,
        context,
    };
    // SAFETY: the event is new, and the program has just used the stream.
    unsafe { stream::cuEventRecord(event.handle, stream.handle()) }.result()?;
    let _earlier = LAST_STEPS
        .lock()
        .get_or_insert_default()
        .insert(block, Arc::new(event));
    Ok(())
}

fn unmark(block: Pointer) -> Option<Arc<Event>> {
    LAST_STEPS.lock().as_mut()?.remove(&block)
}

pub fn is_settled(block: Pointer) -> bool {
    let event = LAST_STEPS
        .lock()
        .as_ref()
        .and_then(|steps| steps.get(&block).cloned());
    !event.is_some_and(|event| event.is_pending())
}

/// Frees a block by the program's own call.
pub fn forgetting(block: Pointer, free: impl FnOnce(Pointer) -> Status) -> Status {
    unmark(block);
    free(block)
}

/// Gives a block back to its pool without waiting for its last step.
pub fn release(block: Pointer) -> Status {
    let Some(event) = unmark(block).filter(|event| event.is_pending()) else {
        return memory::release(FAMILY, block);
    };
    let mut stream = 0;
    // SAFETY: the block is devsan's to free, and a stream that is destroyed finishes its work.
    let free = || unsafe {
        stream::cuStreamCreate(&mut stream, STREAM_NON_BLOCKING).result()?;
        let waits = stream::cuStreamWaitEvent(stream, event.handle, 0).result();
        let freed = waits.and_then(|()| cuMemFreeAsync(block, stream).result());
        freed.and(stream::cuStreamDestroy_v2(stream).result())
    };
    event
        .context
        .enter(free)
        .map_or(ERROR_NOT_SUPPORTED, Status::from)
}

fn fill_in_order(
    stream: Stream,
    ordinal: i32,
    spans: &[Span],
    pattern: Pattern,
) -> Result<(), Trouble> {
    let inside = spans[0].start;
    if query::home_of(inside) != Some(ordinal) {
        return Err(Trouble::Failed(
            "their pool is not on the GPU of their stream".into(),
        ));
    }
    for piece in spans.iter().flat_map(|&span| pattern.pieces(span)) {
        // SAFETY: the checker vouches for the spans, and the stream is the allocation's.
        let status = unsafe {
            match piece {
                Piece::Byte { address, value } => {
                    cuMemsetD8Async(address, value, 1, stream.handle())
                }
                Piece::Words { address, count } => {
                    cuMemsetD32Async(address, pattern.0, count, stream.handle())
                }
            }
        };
        status.result()?;
    }
    mark(
        query::allocation_at(inside).ok_or(Trouble::Gone)?.start,
        stream,
    )
}

fn allocate(
    call: &Call,
    place: *mut Pointer,
    size: u64,
    stream: Handle,
    real: impl Fn(*mut Pointer, u64) -> Status,
) -> Status {
    let stream = Stream::named(call, stream);
    // In a capture it is a node of the graph, which allocates anew at each launch.
    let Some(ordinal) = stream.running_context().map(|context| context.ordinal) else {
        return real(place, size);
    };
    let fill = |spans: &[Span], pattern| fill_in_order(stream, ordinal, spans, pattern);
    let request = |_: &Context| Request {
        pad: !HAS_EXPORTABLE_POOL.load(Relaxed),
        ordered_fill: Some(&fill),
        ..Request::new(Gpu::attach_itself(ordinal), Memory::Device, FAMILY, size)
    };
    stream.enqueued(
        call,
        memory::allocate(call, (place, size), request, real),
        None,
    )
}

fn free(call: &Call, address: Pointer, stream: Stream, real: impl Fn(Pointer) -> Status) -> Status {
    let buffer = checker::lookup(address).filter(|it| it.live && it.user.start == address);
    let hold = buffer.is_some_and(|it| it.family == FAMILY && mark(it.block.start, stream).is_ok());
    let request = Free {
        timing: Timing::Deferred,
        hold,
        ..Free::new(address, &[FAMILY, memory::DEVICE])
    };
    memory::free(call, request, |block| forgetting(block, &real))
}

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuMemAllocAsync | cuMemAllocAsync_ptsz(place: *mut Pointer, size: u64, stream: Handle) -> Status =
        |call, _, next| allocate(call, place, size, stream, |place, size| next(place, size, stream));

    fn cuMemAllocFromPoolAsync | cuMemAllocFromPoolAsync_ptsz(
        place: *mut Pointer, size: u64, pool: Handle, stream: Handle,
    ) -> Status =
        |call, _, next| allocate(call, place, size, stream, |place, size| next(place, size, pool, stream));

    fn cuMemFreeAsync | cuMemFreeAsync_ptsz(address: Pointer, stream: Handle) -> Status = |call, pass, next| {
        match Stream::named(call, stream) {
            named if named.is_capturing() => pass(),
            named => free(call, address, named, |block| next(block, stream)),
        }
    };

    fn cuMemPoolCreate(place: Pointer, properties: *const PoolProperties) -> Status = |_, pass, _| {
        // SAFETY: the program's structure starts with these fields.
        if unsafe { properties.as_ref() }.is_some_and(|pool| pool.handle_types != 0) {
            HAS_EXPORTABLE_POOL.store(true, Relaxed);
        }
        pass()
    };
}
