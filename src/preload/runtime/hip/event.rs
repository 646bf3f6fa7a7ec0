//! Events as markers. One stands for its latest record alone.

use devsan_shadow::{Marker, Step};

use super::abi::*;
use super::stream::{enqueue, may_join_capture};
use super::{API, HIP};
use crate::checker::Code;
use crate::process::checker;
use crate::process::hook::hooks;

hooks! { pub static HOOKS in HIP, exported = true;
    fn hipEventRecord | hipEventRecord_spt(event: Handle, stream: Handle) -> Status =
        |call, pass, _| enqueue(call, stream, record(event), pass);
    fn hipEventRecordWithFlags(event: Handle, stream: Handle, flags: u32) -> Status =
        |call, pass, _| enqueue(call, stream, record(event), pass);
    fn hipStreamWaitEvent | hipStreamWaitEvent_spt(stream: Handle, event: Handle, flags: u32) -> Status =
        |call, pass, _| enqueue(call, stream, Step::Wait(marker(event)), || may_join_capture(call, stream, pass));
    @Wait fn hipEventSynchronize(event: Handle) -> Status =
        |call, pass, _| pass().on_success(|| checker().waited(call, marker(event)));
    fn hipEventQuery(event: Handle) -> Status =
        |call, pass, _| pass().on_success(|| checker().waited(call, marker(event)));
    /// It fails while either is ahead.
    fn hipEventElapsedTime(out: Pointer, start: Handle, stop: Handle) -> Status =
        |call, pass, _| pass().on_success(|| [start, stop].into_iter().for_each(|it| checker().waited(call, marker(it))));
    fn hipEventDestroy(event: Handle) -> Status = |_, pass, _| {
        checker().forget(marker(event));
        pass()
    };
}

/// The step that records `event`, which no longer stands for its earlier record.
pub fn record(event: Handle) -> Step {
    checker().forget(marker(event));
    Step::Signal(marker(event))
}

pub fn marker(event: Handle) -> Marker {
    Marker::Event(API.id(event))
}
