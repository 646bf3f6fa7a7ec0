//! Streams, events and waits. Work that is captured into a graph is not pending, and is left alone.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use devsan_shadow::{Lane, Marker, Step};

use super::HIP;
use super::abi::*;
use super::device::{self, Heap};
use super::status::{output, quietly};
use crate::checker;
use crate::process::hook::hooks;
use crate::process::library::imports;
use crate::process::{self, Call};

imports! { in HIP;
    fn hipStreamIsCapturing(stream: Handle, status: *mut u32) -> Status;
    /// -1 for a stream that does not exist.
    fn hipGetStreamDeviceId(stream: Handle) -> u32;
}

hooks! { pub static HOOKS in HIP, exported = true;
    fn hipStreamBeginCapture | hipStreamBeginCapture_spt(stream: Handle, mode: u32) -> Status =
        |_, pass, _| begin_capture(pass);
    fn hipStreamBeginCaptureToGraph(
        stream: Handle, graph: Handle, nodes: Pointer, edges: Pointer, count: u64, mode: u32,
    ) -> Status = |_, pass, _| begin_capture(pass);
    fn hipStreamEndCapture | hipStreamEndCapture_spt(stream: Handle, graph: *mut Handle) -> Status =
        |call, pass, _| {
            let handle = resolve(call, stream);
            let was_capturing = is_capturing(handle);
            let status = pass();
            if was_capturing && !is_capturing(handle) {
                CAPTURES.fetch_sub(1, SeqCst);
            }
            status
        };

    fn hipStreamSynchronize | hipStreamSynchronize_spt | hipStreamQuery | hipStreamQuery_spt(
        stream: Handle,
    ) -> Status = |call, pass, _| {
        let stream = Stream::running(call, stream);
        pass().then(|| stream.into_iter().for_each(|it| it.waited(call)))
    };
    fn hipStreamDestroy(stream: Handle) -> Status =
        |_, pass, _| pass().then(|| checker::forget(Marker::Idle(Lane(stream))));
    fn hipDeviceSynchronize | hipCtxSynchronize() -> Status = |call, pass, _| {
        let device = device::attach_current(Heap::Device);
        pass().then(|| device.into_iter().for_each(|it| checker::waited_for_device(call, it)))
    };

    fn hipStreamWaitValue32(stream: Handle, word: Pointer, value: u32, test: u32, mask: u32)
        -> Status = |call, pass, _| wait_for_value(call, stream, pass);
    fn hipStreamWaitValue64(stream: Handle, word: Pointer, value: u64, test: u32, mask: u64)
        -> Status = |call, pass, _| wait_for_value(call, stream, pass);

    fn hipEventRecord | hipEventRecord_spt(event: Handle, stream: Handle) -> Status =
        |call, pass, _| {
            let marker = Marker::Event(event);
            checker::forget(marker);
            enqueue(call, stream, Step::Signal(marker), pass)
        };
    fn hipStreamWaitEvent | hipStreamWaitEvent_spt(stream: Handle, event: Handle, flags: u32)
        -> Status = |call, pass, _| enqueue(call, stream, Step::Wait(Marker::Event(event)), pass);
    fn hipEventSynchronize | hipEventQuery(event: Handle) -> Status =
        |call, pass, _| pass().then(|| checker::waited(call, Marker::Event(event)));
    fn hipEventDestroy(event: Handle) -> Status = |_, pass, _| {
        checker::forget(Marker::Event(event));
        pass()
    };
}

static CAPTURES: AtomicUsize = AtomicUsize::new(0);

pub fn any_capture() -> bool {
    CAPTURES.load(SeqCst) > 0
}

fn begin_capture(real: impl FnOnce() -> Status) -> Status {
    CAPTURES.fetch_add(1, SeqCst);
    let status = real();
    if status != SUCCESS {
        CAPTURES.fetch_sub(1, SeqCst);
    }
    status
}

fn is_capturing(handle: Handle) -> bool {
    // SAFETY: HIP checks the stream, and the pointer is to a local.
    let ask = || output(|status| unsafe { hipStreamIsCapturing(handle, status) });
    handle != 0 && any_capture() && quietly(ask).is_ok_and(|it| it != CAPTURE_STATUS_NONE)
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
    lane: Lane,
}

impl Stream {
    /// `None` unless the stream exists and runs what it is given.
    pub fn running(call: &Call, handle: Handle) -> Option<Self> {
        let handle = resolve(call, handle);
        let ordinal = match handle {
            0 | STREAM_PER_THREAD => device::current().ok()?,
            // SAFETY: HIP checks the stream.
            _ => Ordinal::try_from(unsafe { hipGetStreamDeviceId(handle) }).ok()?,
        };
        let lane = Lane(lane_of(ordinal, handle));
        (!is_capturing(handle)).then_some(Self { ordinal, lane })
    }

    pub fn submit(self, call: &Call, step: Step) {
        checker::submit(
            call,
            device::attach(self.ordinal, Heap::Device),
            self.lane,
            [step],
        );
    }

    pub fn waited(self, call: &Call) {
        checker::waited(call, Marker::Idle(self.lane));
    }
}

/// The default streams have no address to be named by.
fn lane_of(ordinal: Ordinal, handle: Handle) -> u64 {
    match handle {
        0 => device::context(ordinal),
        STREAM_PER_THREAD => device::context(ordinal) + u64::from(process::thread_id()),
        _ => handle,
    }
}

/// Makes a call that adds `step` to a stream.
pub fn enqueue(call: &Call, handle: Handle, step: Step, real: impl FnOnce() -> Status) -> Status {
    let stream = Stream::running(call, handle);
    real().then(|| {
        stream
            .into_iter()
            .for_each(|it| it.submit(call, step.clone()))
    })
}

/// The host may be the one to write the value. Nothing short of an idle stream shows that it has.
fn wait_for_value(call: &Call, handle: Handle, real: impl FnOnce() -> Status) -> Status {
    match Stream::running(call, handle) {
        Some(it) => real().then(|| it.submit(call, Step::Wait(Marker::Idle(it.lane)))),
        None => real(),
    }
}

/// Only streams are asked: the program may destroy an event at any time, and HIP does not check.
pub fn reached(marker: Marker) -> Option<bool> {
    let Marker::Idle(Lane(lane)) = marker else {
        return None;
    };
    if any_capture() {
        return None;
    }
    let status = quietly(|| {
        let ordinal = device::current().ok()?;
        let mut defaults = [0, STREAM_PER_THREAD].into_iter();
        let handle = defaults
            .find(|&it| lane_of(ordinal, it) == lane)
            .unwrap_or(lane);
        // SAFETY: HIP checks the stream.
        Some(unsafe { hipStreamQuery(handle) })
    });
    match status? {
        SUCCESS => Some(true),
        NOT_READY => Some(false),
        _ => None,
    }
}
