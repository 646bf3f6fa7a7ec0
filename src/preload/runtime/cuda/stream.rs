//! Streams as lanes, and the calls that wait for them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use devsan_shadow::{Home, Lane, Marker, Pattern, Span, Step};
use smallvec::smallvec;

use super::abi::*;
use super::context::{Context, with_current};
use super::driver::*;
use super::{DRIVER, capture, core_dump};
use crate::checker::{Call, Code, Progress, Steps, output};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::runtime::PoolStreams;
use crate::runtime::cuda_like::Dialect;
use crate::runtime::cuda_like::stream::RawStream;
use crate::sys::{Out, thread_id};

/// Whether the legacy stream may be busy only because it waits for another.
static HAS_BLOCKING_STREAMS: AtomicBool = AtomicBool::new(false);

/// A stream, by a handle that means the same to every variant of a call.
#[derive(Clone, Copy)]
pub struct Stream(pub Handle);

impl Stream {
    /// The null stream is the thread's own in the calls that end in `_ptsz` or `_ptds`.
    #[inline]
    pub fn named(call: &Call, handle: Handle) -> Self {
        let per_thread = call.name.ends_with("_ptsz") || call.name.ends_with("_ptds");
        Self(match handle {
            0 if per_thread => STREAM_PER_THREAD,
            0 => STREAM_LEGACY,
            _ => handle,
        })
    }

    /// `None` if it is another thread's own, or if a call on it could spoil a capture. That goes for the
    /// legacy stream too, while a blocking stream is being captured.
    pub fn of(lane: Lane) -> Option<Self> {
        let is_ours = [0, thread_id()].contains(&lane.thread);
        Some(Self(lane.handle))
            .filter(|stream| is_ours && stream.capture_status() == Ok(STREAM_CAPTURE_STATUS_NONE))
    }

    pub fn handle(self) -> Handle {
        self.0
    }

    /// Then nothing that is put on it runs, and it may be neither queried nor waited for.
    #[inline]
    pub fn is_capturing(self) -> bool {
        self.capture_status()
            .is_ok_and(|status| status != STREAM_CAPTURE_STATUS_NONE)
    }

    #[inline]
    fn capture_status(self) -> Result<u32, Status> {
        if !capture::may_be_capturing() {
            return Ok(STREAM_CAPTURE_STATUS_NONE);
        }
        // SAFETY: the program passes this stream to the driver too.
        output(|status| unsafe { cuStreamIsCapturing(self.0, status) })
    }

    #[inline]
    pub fn context(self) -> Option<Arc<Context>> {
        if self.0 <= STREAM_PER_THREAD {
            return Context::current();
        }
        // SAFETY: the program passes this stream to the driver too.
        Context::named(output(|context| unsafe { cuStreamGetCtx(self.0, context) }).ok()?)
    }

    /// Its context, unless it is being captured.
    #[inline]
    pub fn running_context(self) -> Option<Arc<Context>> {
        if self.is_capturing() {
            None
        } else {
            self.context()
        }
    }

    #[inline]
    pub fn lane_in(self, context: &Context) -> Lane {
        let mut lane = Lane::new(context.device, self.0);
        if self.0 == STREAM_PER_THREAD {
            allow_for_blocking_stream(0);
            lane.thread = thread_id();
        }
        lane
    }

    #[inline]
    pub fn lane(self) -> Option<Lane> {
        Some(self.lane_in(&*self.running_context()?))
    }

    /// Makes a call that puts steps on the stream.
    #[inline]
    pub fn submit(self, call: &Call, steps: Steps, real: impl FnOnce() -> Status) -> Status {
        checker().submit(call, self.lane(), steps, real)
    }

    /// Makes a call after which the stream may be capturing.
    pub fn begin_capture(self, real: impl FnOnce() -> Status) -> Status {
        match self.context() {
            Some(context) => {
                checker().begin_capture(self.lane_in(&context), common_lane(&context), real)
            }
            None => real(),
        }
    }

    /// Notes that the stream is idle, if `status` says so.
    pub fn waited(self, call: &Call, status: Status) -> Status {
        let status = core_dump::awaited_stream(status, self.0);
        if let Some(lane) = status.is_ok().then(|| self.lane()).flatten() {
            checker().waited(call, Marker::Idle(lane));
        }
        status
    }
}

pub const POOL_STREAMS: PoolStreams = PoolStreams {
    home,
    in_context,
    fill,
};

fn in_context(ordinal: i32, work: &mut dyn FnMut()) {
    let primary = Context::primary(ordinal).filter(|_| Context::current().is_none());
    if primary.is_none_or(|primary| with_current(primary.handle, &mut *work).is_err()) {
        work();
    }
}

/// # Safety
/// As for [`PoolStreams::fill`].
pub unsafe fn fill(call: &Call, handle: Handle, span: Span, pattern: Pattern) {
    // SAFETY: the caller's promise.
    unsafe { RawStream::<Status>::new(Stream::named(call, handle).0).fill_span(span, pattern) }
}

fn home(call: &Call, handle: Handle) -> Home {
    match Stream::named(call, handle) {
        stream if stream.is_capturing() => Home::Graph,
        stream => stream.context().map_or(Home::Unknown, |context| {
            Home::Stream(stream.lane_in(&context))
        }),
    }
}

/// Makes a call that puts one step on the stream that it names.
#[inline]
pub fn enqueue(call: &Call, stream: Handle, step: Step, real: impl FnOnce() -> Status) -> Status {
    Stream::named(call, stream).submit(call, smallvec![step], real)
}

/// Asks the driver. The lane's context must be current.
pub fn progress(lane: Lane) -> Progress {
    let Some(stream) = Stream::of(lane) else {
        return Progress::Unknown;
    };
    // SAFETY: the program has just named the stream, or the checker has a loan of it.
    match core_dump::awaited_stream(unsafe { cuStreamQuery(stream.0) }, stream.0).progress() {
        Progress::Ahead if stream.0 == STREAM_LEGACY && HAS_BLOCKING_STREAMS.load(Relaxed) => {
            Progress::Delayed
        }
        progress => progress,
    }
}

#[inline]
fn allow_for_blocking_stream(flags: u32) {
    if flags & STREAM_NON_BLOCKING == 0 && !HAS_BLOCKING_STREAMS.load(Relaxed) {
        HAS_BLOCKING_STREAMS.store(true, Relaxed);
    }
}

/// The legacy stream of a context, if any stream is ordered with it.
pub fn common_lane(context: &Context) -> Option<Lane> {
    HAS_BLOCKING_STREAMS
        .load(Relaxed)
        .then(|| Stream(STREAM_LEGACY).lane_in(context))
}

/// `handle` is the context that has been waited for, or null for the current one.
fn synchronized(call: &Call, status: Status, handle: Handle) -> Status {
    let context = || {
        if handle == 0 {
            Context::current()
        } else {
            Context::named(handle)
        }
    };
    let ask = |context: Arc<Context>| {
        // SAFETY: every context has this stream.
        with_current(context.handle, || unsafe { cuStreamQuery(STREAM_LEGACY) }).ok()
    };
    let status = core_dump::awaited(status, || context().and_then(ask).unwrap_or(status));
    if let Some(context) = status.is_ok().then(context).flatten() {
        checker().waited_for_device(call, context.device);
    }
    status
}

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuStreamCreate(out: Out<Handle>, flags: u32) -> Status = |_, pass, _| {
        allow_for_blocking_stream(flags);
        pass()
    };
    fn cuStreamCreateWithPriority(out: Out<Handle>, flags: u32, priority: i32) -> Status = |_, pass, _| {
        allow_for_blocking_stream(flags);
        pass()
    };
    fn cuStreamDestroy | cuStreamDestroy_v2(handle: Handle) -> Status = |call, pass, _| {
        let stream = Stream::named(call, handle);
        if let Some(context) = stream.context() {
            checker().forget(Marker::Idle(stream.lane_in(&context)));
        }
        pass()
    };

    @Wait fn cuCtxSynchronize() -> Status = |call, pass, _| synchronized(call, pass(), 0);
    @Wait fn cuCtxSynchronize_v2(context: Handle) -> Status = |call, pass, _| synchronized(call, pass(), context);
    @Wait fn cuStreamSynchronize | cuStreamSynchronize_ptsz(stream: Handle) -> Status =
        |call, pass, _| Stream::named(call, stream).waited(call, pass());
    fn cuStreamQuery | cuStreamQuery_ptsz(stream: Handle) -> Status =
        |call, pass, _| Stream::named(call, stream).waited(call, pass());
}
