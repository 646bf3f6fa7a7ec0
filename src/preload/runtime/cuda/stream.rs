//! Streams as lanes, events as markers, and the calls that wait for either.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use devsan_shadow::{Lane, Marker, Step, Uses};

use super::abi::*;
use super::context::{Context, watched};
use super::driver::*;
use super::graph;
use crate::checker;
use crate::options::{self, CheckAt};
use crate::process::hook::hooks;
use crate::process::{Call, thread_id};

/// Whether the legacy stream may be busy only because it waits for another.
static HAS_BLOCKING_STREAMS: AtomicBool = AtomicBool::new(false);

/// How many more times a piece of work is kept with its stack. A framework's stacks are deep and
/// varied, and one for each launch would make a training step a quarter slower.
pub struct StackRation(AtomicU32);

impl StackRation {
    pub const fn new(stacks: u32) -> Self {
        Self(AtomicU32::new(stacks))
    }

    /// Returns false if the call is routine. Whoever sets `check_at` is hunting a kernel, and gets
    /// every stack.
    #[inline]
    pub fn draw(&self, call: &Call) -> bool {
        let drawn = self
            .0
            .try_update(Relaxed, Relaxed, |left| left.checked_sub(1));
        let granted = drawn.is_ok() || options::get().check_at != CheckAt::Free;
        if !granted {
            call.make_routine();
        }
        granted
    }
}

/// A stream, by a handle that means the same to every variant of a call.
#[derive(Clone, Copy)]
pub struct Stream(Handle);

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

    pub fn handle(self) -> Handle {
        self.0
    }

    /// Then nothing that is put on it runs, and it may be neither queried nor waited for.
    #[inline]
    pub fn is_capturing(self) -> bool {
        // SAFETY: the program passes this stream to the driver too.
        let status = || get(|status| unsafe { cuStreamIsCapturing(self.0, status) });
        graph::may_be_capturing()
            && status().is_ok_and(|status| status != STREAM_CAPTURE_STATUS_NONE)
    }

    #[inline]
    pub fn context(self) -> Option<Arc<Context>> {
        if self.0 <= STREAM_PER_THREAD {
            return Context::current();
        }
        // SAFETY: the program passes this stream to the driver too.
        Context::named(get(|context| unsafe { cuStreamGetCtx(self.0, context) }).ok()?)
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

    /// Handles are aligned addresses, which leaves the low bits to the two default streams.
    #[inline]
    fn lane(self, context: Handle) -> Lane {
        Lane(match self.0 {
            STREAM_LEGACY => (context | STREAM_LEGACY) as u64,
            STREAM_PER_THREAD => {
                allow_for_blocking_stream(0);
                (context | STREAM_PER_THREAD) as u64 ^ u64::from(thread_id()) << 42
            }
            handle => handle as u64,
        })
    }

    /// Notes the steps that a call has put on the stream, if its `status` says that it has.
    #[inline]
    pub fn submitted(
        self,
        call: &Call,
        status: Status,
        steps: impl IntoIterator<Item = Step>,
    ) -> Status {
        if status == SUCCESS
            && let Some(context) = self.running_context()
        {
            checker::submit(call, context.device, self.lane(context.handle), steps);
        }
        watched(call, status)
    }

    /// The same for one piece of work. Even if it uses no buffer, it keeps the stream busy.
    #[inline]
    pub fn enqueued(self, call: &Call, status: Status, uses: Option<Uses>) -> Status {
        static STACKS: StackRation = StackRation::new(1024);
        STACKS.draw(call);
        self.submitted(
            call,
            status,
            [checker::work(call, uses.unwrap_or_default())],
        )
    }

    /// Notes that the stream is idle, if `status` says so.
    pub fn waited(self, call: &Call, status: Status) -> Status {
        if let Some(end) = (status == SUCCESS).then(|| self.end()).flatten() {
            checker::waited(call, end);
        }
        watched(call, status)
    }

    /// Makes a call after which the stream's state proves nothing about its earlier work: the
    /// host may learn of its progress unseen, or the stream is no more.
    fn forget(self, real: impl FnOnce() -> Status) -> Status {
        self.end().into_iter().for_each(checker::forget);
        real()
    }

    fn end(self) -> Option<Marker> {
        Some(Marker::Idle(self.lane(self.running_context()?.handle)))
    }
}

/// Asks the driver, in `context`.
pub fn reached(context: Handle, marker: Marker) -> Option<bool> {
    let lane = match marker {
        // SAFETY: an event is forgotten before it is destroyed.
        Marker::Event(event) => return unsafe { cuEventQuery(event as Handle) }.readiness(),
        Marker::Fence(_) => return None,
        Marker::Idle(lane) => lane,
    };
    let default = lane.0 as Handle & (STREAM_LEGACY | STREAM_PER_THREAD);
    let stream = Stream(if default == 0 {
        lane.0 as Handle
    } else {
        default
    });
    // Under `check_at=launch` this is a poll for a kernel that was just launched, not a proof.
    let is_ambiguous = default == STREAM_LEGACY
        && HAS_BLOCKING_STREAMS.load(Relaxed)
        && options::get().check_at != CheckAt::Launch;
    if stream.lane(context) != lane || is_ambiguous || stream.is_capturing() {
        return None;
    }
    // SAFETY: a stream is forgotten before it is destroyed.
    unsafe { cuStreamQuery(stream.0) }.readiness()
}

#[inline]
fn allow_for_blocking_stream(flags: u32) {
    if flags & STREAM_NON_BLOCKING == 0 && !HAS_BLOCKING_STREAMS.load(Relaxed) {
        HAS_BLOCKING_STREAMS.store(true, Relaxed);
    }
}

fn record(call: &Call, event: Handle, stream: Handle, real: impl FnOnce() -> Status) -> Status {
    let marker = Marker::Event(event as u64);
    checker::forget(marker);
    Stream::named(call, stream).submitted(call, real(), [Step::Signal(marker)])
}

fn synchronized(
    call: &Call,
    status: Status,
    context: impl FnOnce() -> Option<Arc<Context>>,
) -> Status {
    if let Some(context) = (status == SUCCESS).then(context).flatten() {
        checker::waited_for_device(call, context.device);
    }
    watched(call, status)
}

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuStreamCreate(place: *mut Handle, flags: u32) -> Status = |_, pass, _| {
        allow_for_blocking_stream(flags);
        pass()
    };
    fn cuStreamCreateWithPriority(place: *mut Handle, flags: u32, priority: i32) -> Status = |_, pass, _| {
        allow_for_blocking_stream(flags);
        pass()
    };
    fn cuStreamDestroy | cuStreamDestroy_v2(stream: Handle) -> Status = |_, pass, _| {
        checker::forget(Marker::Idle(Lane(stream as u64)));
        pass()
    };

    fn cuCtxSynchronize() -> Status = |call, pass, _| synchronized(call, pass(), Context::current);
    fn cuCtxSynchronize_v2(context: Handle) -> Status = |call, pass, _| {
        synchronized(call, pass(), || if context == 0 { Context::current() } else { Context::named(context) })
    };
    fn cuStreamSynchronize | cuStreamSynchronize_ptsz | cuStreamQuery | cuStreamQuery_ptsz(stream: Handle) -> Status =
        |call, pass, _| Stream::named(call, stream).waited(call, pass());

    fn cuEventRecord | cuEventRecord_ptsz(event: Handle, stream: Handle) -> Status =
        |call, pass, _| record(call, event, stream, pass);
    fn cuEventRecordWithFlags | cuEventRecordWithFlags_ptsz(event: Handle, stream: Handle, flags: u32) -> Status =
        |call, pass, _| record(call, event, stream, pass);
    fn cuStreamWaitEvent | cuStreamWaitEvent_ptsz(stream: Handle, event: Handle, flags: u32) -> Status =
    |call, pass, _| {
        Stream::named(call, stream).submitted(call, pass(), [Step::Wait(Marker::Event(event as u64))])
    };
    fn cuEventSynchronize | cuEventQuery(event: Handle) -> Status = |call, pass, _| {
        let status = pass();
        if status == SUCCESS {
            checker::waited(call, Marker::Event(event as u64));
        }
        watched(call, status)
    };
    fn cuEventDestroy | cuEventDestroy_v2(event: Handle) -> Status = |_, pass, _| {
        checker::forget(Marker::Event(event as u64));
        pass()
    };

    fn cuLaunchHostFunc | cuLaunchHostFunc_ptsz(stream: Handle, function: Pointer, data: Pointer) -> Status =
        |call, pass, _| Stream::named(call, stream).forget(pass);
    fn cuStreamAddCallback | cuStreamAddCallback_ptsz(
        stream: Handle, function: Pointer, data: Pointer, flags: u32,
    ) -> Status = |call, pass, _| Stream::named(call, stream).forget(pass);
    fn cuStreamWaitValue32 | cuStreamWaitValue32_ptsz | cuStreamWriteValue32 | cuStreamWriteValue32_ptsz
    | cuStreamWaitValue32_v2 | cuStreamWaitValue32_v2_ptsz | cuStreamWriteValue32_v2 | cuStreamWriteValue32_v2_ptsz(
        stream: Handle, address: Pointer, value: u32, flags: u32,
    ) -> Status = |call, pass, _| Stream::named(call, stream).enqueued(call, pass(), None);
    fn cuStreamWaitValue64 | cuStreamWaitValue64_ptsz | cuStreamWriteValue64 | cuStreamWriteValue64_ptsz
    | cuStreamWaitValue64_v2 | cuStreamWaitValue64_v2_ptsz | cuStreamWriteValue64_v2 | cuStreamWriteValue64_v2_ptsz(
        stream: Handle, address: Pointer, value: u64, flags: u32,
    ) -> Status = |call, pass, _| Stream::named(call, stream).enqueued(call, pass(), None);
}
