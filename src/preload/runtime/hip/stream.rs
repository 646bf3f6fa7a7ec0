//! Streams as lanes, and the calls that wait for them. Work that is captured into a graph is not
//! pending, and is left alone.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use devsan_shadow::{Home, Lane, Marker, Pattern, Span, Step};
use smallvec::smallvec;

use super::abi::*;
use super::device::{self, Kind};
use super::status::quietly;
use super::{HIP, context, event, range};
use crate::checker::{Call, Code, Fence, Progress, Steps, Stream as _, output};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::runtime::PoolStreams;
use crate::runtime::cuda_like::Dialect;
use crate::runtime::cuda_like::stream::RawStream;
use crate::sys::library::imports;
use crate::sys::{Lock, Out, remove_one, thread_exists, thread_id};

imports! { in HIP;
    fn hipStreamIsCapturing(stream: Handle, status: Out<u32>) -> Status;
    /// -1 for a stream that does not exist.
    fn hipGetStreamDeviceId(stream: Handle) -> u32;
}

hooks! { pub static HOOKS in HIP, exported = true;
    fn hipStreamBeginCapture | hipStreamBeginCapture_spt(stream: Handle, mode: u32) -> Status =
        |call, pass, _| begin_capture(call, stream, pass);
    fn hipStreamBeginCaptureToGraph(
        stream: Handle, graph: Handle, nodes: Pointer, edges: Pointer, count: u64, mode: u32,
    ) -> Status = |call, pass, _| begin_capture(call, stream, pass);
    fn hipStreamEndCapture | hipStreamEndCapture_spt(stream: Handle, graph: Pointer) -> Status =
        |call, pass, _| {
            let handle = resolve(call, stream);
            let was_capturing = is_capturing(handle);
            let status = pass();
            if was_capturing && !is_capturing(handle) {
                CAPTURES.fetch_sub(1, SeqCst);
            }
            status
        };

    @Wait fn hipStreamSynchronize | hipStreamSynchronize_spt(stream: Handle) -> Status =
        |call, pass, _| pass().on_success(|| waited(call, stream));
    fn hipStreamQuery | hipStreamQuery_spt(stream: Handle) -> Status =
        |call, pass, _| pass().on_success(|| waited(call, stream));
    @Wait fn hipDeviceSynchronize | hipCtxSynchronize() -> Status = |call, pass, _| pass().on_success(|| {
        if let Ok(device) = device::attach_current(Kind::Device) {
            checker().waited_for_device(call, device);
        }
    });
    fn hipStreamDestroy(stream: Handle) -> Status = |call, pass, _| {
        DESTROYING.lock().push(stream);
        if let Some(stream) = Stream::named(call, stream) {
            checker().forget(Marker::Idle(stream.lane));
        }
        let status = pass();
        remove_one(&mut DESTROYING.lock(), stream);
        status
    };

    fn hipStreamWaitValue32(stream: Handle, word: Pointer, value: u32, test: u32, mask: u32) -> Status =
        |call, pass, _| range::checked(call, word, 4, || enqueue(call, stream, Step::Hold, pass));
    fn hipStreamWaitValue64(stream: Handle, word: Pointer, value: u64, test: u32, mask: u64) -> Status =
        |call, pass, _| range::checked(call, word, 8, || enqueue(call, stream, Step::Hold, pass));
    fn hipWaitExternalSemaphoresAsync(list: Pointer, values: Pointer, count: u32, stream: Handle) -> Status =
        |call, pass, _| enqueue(call, stream, Step::Hold, pass);
    fn hipSignalExternalSemaphoresAsync(list: Pointer, values: Pointer, count: u32, stream: Handle) -> Status =
        |call, pass, _| enqueue(call, stream, Step::Notify, pass);
    fn hipGraphicsMapResources | hipGraphicsUnmapResources | hipMemMapArrayAsync(first: u64, second: u64, stream: Handle)
        -> Status = |call, pass, _| enqueue(call, stream, call.other_work(), pass);
    fn hipLaunchHostFunc | hipLaunchHostFunc_spt(stream: Handle, function: Pointer, data: Pointer) -> Status =
        |call, pass, _| enqueue(call, stream, Step::Notify, pass);
    fn hipStreamAddCallback | hipStreamAddCallback_spt(
        stream: Handle, function: Pointer, data: Pointer, flags: u32,
    ) -> Status = |call, pass, _| enqueue(call, stream, Step::Notify, pass);
}

/// Spares most programs a question about each stream. It is never too low, but stays too high once a
/// capture has been abandoned, so nothing but speed may depend on it.
static CAPTURES: AtomicUsize = AtomicUsize::new(0);
/// The streams that are in `hipStreamDestroy`, which forgets a stream before it waits for it.
static DESTROYING: Lock<Vec<Handle>> = Lock::new(Vec::new());

pub fn may_be_capturing() -> bool {
    CAPTURES.load(SeqCst) > 0
}

fn begin_capture(call: &Call, handle: Handle, real: impl FnOnce() -> Status) -> Status {
    // Once it is being captured, a stream can run no fill of devsan's.
    checker().poison_freed_arrays();
    CAPTURES.fetch_add(1, SeqCst);
    let status = may_join_capture(call, handle, real);
    if status != SUCCESS {
        CAPTURES.fetch_sub(1, SeqCst);
    }
    status
}

/// Makes a call after which a stream may be capturing, as a wait for a captured event is.
pub fn may_join_capture(call: &Call, handle: Handle, real: impl FnOnce() -> Status) -> Status {
    match may_be_capturing()
        .then(|| Stream::named(call, handle))
        .flatten()
    {
        Some(stream) => checker().begin_capture(stream.lane, stream.common_lane(), real),
        None => real(),
    }
}

/// The default stream gives an error while a blocking stream is being captured.
fn capture_status(handle: Handle) -> Result<u32, Status> {
    if !may_be_capturing() {
        return Ok(STREAM_CAPTURE_STATUS_NONE);
    }
    // SAFETY: HIP checks the stream.
    quietly(|| output(|status| unsafe { hipStreamIsCapturing(handle, status) }))
}

fn is_capturing(handle: Handle) -> bool {
    handle != 0 && capture_status(handle).is_ok_and(|status| status != STREAM_CAPTURE_STATUS_NONE)
}

/// Whether this thread can query the stream of a lane, or give it work, and spoil no capture.
pub fn is_accessible(lane: Lane) -> bool {
    is_ours(lane) && capture_status(lane.handle) == Ok(STREAM_CAPTURE_STATUS_NONE)
}

/// Whether an event in the default stream would spoil no capture.
pub fn is_default_accessible() -> bool {
    capture_status(0).is_ok()
}

fn is_ours(lane: Lane) -> bool {
    [0, thread_id()].contains(&lane.thread)
}

/// All that can be said of the events in a lane, if HIP must not be given them. It looks at their stream,
/// which may have been freed, and takes their use for a part of its capture.
///
/// The checker has a loan of the lane, which holds up only a `hipStreamDestroy` that has yet to begin.
pub fn events_out_of_reach(lane: Lane) -> Option<Progress> {
    if DESTROYING.lock().contains(&lane.handle) {
        return Some(Progress::Unknown);
    }
    if !is_ours(lane) {
        // HIP finishes and frees a thread's own stream at the end of the thread.
        let has_ended = (!thread_exists(lane.thread)).then_some(Progress::Reached);
        return has_ended.or(may_be_capturing().then_some(Progress::Unknown));
    }
    // SAFETY: HIP checks the stream.
    if lane.handle > STREAM_PER_THREAD && unsafe { hipGetStreamDeviceId(lane.handle) } == u32::MAX {
        return Some(Progress::Reached);
    }
    is_capturing(lane.handle).then_some(Progress::Unknown)
}

/// The lane's GPU must be current.
pub fn fence_progress(lane: Lane, fence: Fence) -> Progress {
    // SAFETY: a fence lasts as long as its device.
    events_out_of_reach(lane).unwrap_or_else(|| unsafe { event::hipEventQuery(fence.0) }.progress())
}

/// The stream that a call names, if it is being captured.
pub fn captured(call: &Call, handle: Handle) -> Option<Handle> {
    Some(resolve(call, handle)).filter(|&handle| is_capturing(handle))
}

/// The handle that means the same in any call. In the `_spt` forms, the default is per thread.
fn resolve(call: &Call, handle: Handle) -> Handle {
    match handle {
        0 | STREAM_LEGACY if call.name.ends_with("_spt") => STREAM_PER_THREAD,
        STREAM_LEGACY => 0,
        _ => handle,
    }
}

#[derive(Clone, Copy)]
pub struct Stream {
    pub ordinal: Ordinal,
    pub lane: Lane,
}

impl Stream {
    /// `None` unless the stream exists.
    fn named(call: &Call, handle: Handle) -> Option<Self> {
        let handle = resolve(call, handle);
        let ordinal = match handle {
            0 | STREAM_PER_THREAD => context::current().ok()?,
            // SAFETY: HIP checks the stream.
            _ => Ordinal::try_from(unsafe { hipGetStreamDeviceId(handle) }).ok()?,
        };
        let thread = if handle == STREAM_PER_THREAD {
            thread_id()
        } else {
            0
        };
        let lane = Lane {
            device: device::attach(ordinal, Kind::Device),
            handle,
            thread,
        };
        Some(Self { ordinal, lane })
    }

    /// `None` unless it also runs what it is given.
    pub fn running(call: &Call, handle: Handle) -> Option<Self> {
        Self::named(call, handle).filter(|stream| !is_capturing(stream.lane.handle))
    }
}

pub const POOL_STREAMS: PoolStreams = PoolStreams {
    home,
    in_context: |_, work| work(),
    fill,
};

/// # Safety
/// As for [`PoolStreams::fill`].
pub unsafe fn fill(call: &Call, handle: Handle, span: Span, pattern: Pattern) {
    // SAFETY: the caller's promise.
    unsafe { RawStream::<Status>::new(resolve(call, handle)).fill_span(span, pattern) }
}

fn home(call: &Call, handle: Handle) -> Home {
    match quietly(|| Stream::named(call, handle)) {
        Some(stream) if is_capturing(stream.lane.handle) => Home::Graph,
        stream => stream.map_or(Home::Unknown, |stream| Home::Stream(stream.lane)),
    }
}

/// Makes a call that adds `step` to a stream.
pub fn enqueue(call: &Call, handle: Handle, step: Step, real: impl FnOnce() -> Status) -> Status {
    enqueue_steps(call, handle, smallvec![step], real)
}

pub fn enqueue_steps(
    call: &Call,
    handle: Handle,
    steps: Steps,
    real: impl FnOnce() -> Status,
) -> Status {
    let lane = Stream::running(call, handle).map(|stream| stream.lane);
    checker().submit(call, lane, steps, real)
}

/// The call has found a stream idle.
pub fn waited(call: &Call, handle: Handle) {
    if let Some(stream) = Stream::running(call, handle) {
        checker().waited(call, Marker::Idle(stream.lane));
    }
}

/// The lane's GPU must be current.
pub fn progress(lane: Lane) -> Progress {
    // SAFETY: the program has just named the stream, or the checker has a loan of it.
    let query = || unsafe { hipStreamQuery(lane.handle) }.progress();
    if is_accessible(lane) {
        query()
    } else {
        Progress::Unknown
    }
}
