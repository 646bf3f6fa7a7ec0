//! Events as markers. One stands for its latest record alone.

use devsan_shadow::{Marker, Step};

use super::abi::*;
use super::stream::{Stream, enqueue};
use super::{API, DRIVER, capture, core_dump};
use crate::checker::{Call, Code, Progress};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::runtime::cuda_like::Dialect;

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuEventRecord | cuEventRecord_ptsz(event: Handle, stream: Handle) -> Status =
        |call, pass, _| record(call, event, stream, pass);
    fn cuEventRecordWithFlags | cuEventRecordWithFlags_ptsz(event: Handle, stream: Handle, flags: u32) -> Status =
        |call, pass, _| record(call, event, stream, pass);
    fn cuStreamWaitEvent | cuStreamWaitEvent_ptsz(stream: Handle, event: Handle, flags: u32) -> Status =
        |call, pass, _| enqueue(call, stream, Step::Wait(marker(event)), || {
            capture::may_join(Stream::named(call, stream), event, pass)
        });
    /// The event stands for all the streams of a context, and the host may wait for it.
    fn cuCtxRecordEvent | cuGreenCtxRecordEvent(context: Handle, event: Handle) -> Status = |call, pass, _| {
        checker().forget(marker(event));
        pass().on_success(|| checker().interject(call, API.id(0).0, Step::Notify))
    };
    fn cuCtxWaitEvent | cuGreenCtxWaitEvent(context: Handle, event: Handle) -> Status = |call, pass, _| {
        checker().lose_sight_of(marker(event));
        pass().on_success(|| checker().interject(call, API.id(0).0, Step::Hold))
    };
    @Wait fn cuEventSynchronize(event: Handle) -> Status = |call, pass, _| waited(call, event, pass());
    fn cuEventQuery(event: Handle) -> Status = |call, pass, _| waited(call, event, pass());
    fn cuEventDestroy | cuEventDestroy_v2(event: Handle) -> Status = |_, pass, _| {
        checker().forget(marker(event));
        capture::note_event(event, None);
        pass()
    };
}

pub fn marker(event: Handle) -> Marker {
    Marker::Event(API.id(event))
}

fn record(call: &Call, event: Handle, stream: Handle, real: impl FnOnce() -> Status) -> Status {
    checker().forget(marker(event));
    capture::note_event(event, Some(Stream::named(call, stream)));
    enqueue(call, stream, Step::Signal(marker(event)), real)
}

fn waited(call: &Call, event: Handle, status: Status) -> Status {
    // SAFETY: the program has just waited for the event.
    let status = core_dump::awaited(status, || unsafe { cuEventQuery(event) });
    status.on_success(|| checker().waited(call, marker(event)))
}

pub fn progress(event: Handle) -> Progress {
    // SAFETY: the event is devsan's own, or the checker has a loan of it.
    let ask = || unsafe { cuEventQuery(event) };
    core_dump::awaited(ask(), ask).progress()
}
