//! Recorded work: regular lists that a queue runs, lists that are changed afterwards, and graphs.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use devsan_shadow::{Marker, Step};

use super::abi::{Desc, Handle, Opaque, Status};
use super::calls::calls;
use super::checked::lists::{self, Next};
use super::objects::{self, List};
use super::stream::{self, zeCommandListClose, zeCommandListDestroy};
use super::{API, engines, tracer};
use crate::checker::{Call, Code, Refused, Steps};
use crate::process::checker;
use crate::sys::{In, Lock, Out};

calls! { pub static CALLS, exported = true;
    After fn zeCommandQueueExecuteCommandLists(queue: Handle, count: u32, lists: In<Handle>, fence: Handle) =
        // SAFETY: the program passes so many lists.
        |call, pass, _| execute(call, queue, unsafe { lists.array(count) }, fence, pass);

    After fn zeCommandListGetNextCommandIdExp(list: Handle, desc: Opaque, out: Out<u64>) =
        |_, pass, _| pass().on_success(|| lists::expect(list, Next::Mutable(out.value())));
    After fn zeCommandListGetNextCommandIdWithKernelsExp(list: Handle, desc: Opaque, count: u32, kernels: Opaque, out: Out<u64>) =
        |_, pass, _| pass().on_success(|| lists::expect(list, if count == 0 { Next::Mutable(out.value()) } else { Next::Exchangeable }));
    After fn zeCommandListUpdateMutableCommandsExp(list: Handle, desc: Desc<()>) = |call, pass, _| {
        let status = pass();
        lists::update(list, desc, status.is_ok());
        mutated(call, list, status)
    };
    After fn zeCommandListUpdateMutableCommandSignalEventExp(list: Handle, command: u64, event: Handle) =
        |call, pass, _| mutated(call, list, pass());
    After fn zeCommandListUpdateMutableCommandWaitEventsExp(list: Handle, command: u64, count: u32, events: Opaque) =
        |call, pass, _| mutated(call, list, pass());
    After fn zeCommandListUpdateMutableCommandKernelsExp(list: Handle, count: u32, commands: Opaque, kernels: Opaque) =
        |call, pass, _| mutated(call, list, pass());

    After fn zeCommandListBeginGraphCaptureExt(list: Handle, more: Opaque) = |_, pass, _| capture_began(pass());
    After fn zeCommandListBeginCaptureIntoGraphExt(list: Handle, graph: Handle, more: Opaque) =
        |_, pass, _| capture_began(pass());
    After fn zeCommandListEndGraphCaptureExt(list: Handle, more: Opaque, out: Opaque) =
        |_, pass, _| capture_ended(pass());
}

/// Stands for commands that are not known, or not known to run. They may signal any event.
pub fn unknown(call: &Call, may_launch: bool) -> Steps {
    let launch = may_launch.then(|| checker().launch_unknown(call, "<unknown>"));
    launch.into_iter().chain([Step::Notify]).collect()
}

/// What such a list does is no longer what was recorded.
pub fn mutated(call: &Call, list: Handle, status: Status) -> Status {
    checker().discard_recording(API.id(list), true);
    checker().record(API.id(list), unknown(call, true));
    status
}

/// How many graphs are being captured. A capture spreads from list to list by events, so while
/// there is one, no command on an immediate list is sure to be running.
static CAPTURES: AtomicU32 = AtomicU32::new(0);

pub fn is_capturing() -> bool {
    CAPTURES.load(Relaxed) > 0
}

pub fn capture_began(status: Status) -> Status {
    status.on_success(|| _ = CAPTURES.fetch_add(1, Relaxed))
}

pub fn capture_ended(status: Status) -> Status {
    status.on_success(|| _ = CAPTURES.try_update(Relaxed, Relaxed, |count| count.checked_sub(1)))
}

/// Checks recorded lists that are about to run. Gives their steps, also when they must not.
pub fn replay(call: &Call, lists: &[Handle]) -> (Steps, Result<(), Refused>) {
    let (mut steps, mut verdict) = (Steps::new(), Ok(()));
    for list in lists.iter().map(|&list| API.id(list)) {
        verdict = checker().check_replay(call, list).and(verdict);
        steps.extend(checker().recording(list));
    }
    (steps, verdict)
}

fn execute(
    call: &Call,
    handle: Handle,
    lists: &[Handle],
    fence: Handle,
    real: impl FnOnce() -> Status,
) -> Status {
    let (mut steps, verdict) = replay(call, lists);
    let Some((queue, _appending)) = objects::begin_append(handle) else {
        return verdict.map_or(Status::INVALID_ARGUMENT, |()| {
            checker().submit(call, None, steps, real)
        });
    };
    if fence != 0 {
        checker().forget(Marker::Fence(API.id(fence)));
        steps.push(Step::Signal(Marker::Fence(API.id(fence))));
    }
    if verdict.is_err() && tracer::can_refuse() {
        _ = run_stand_in(handle, queue, &steps, fence);
        return call.refusal();
    }
    stream::submit(
        call,
        (handle, queue),
        steps,
        lists::prepare(call, lists),
        real,
    )
}

/// The lists that ran in place of refused ones, each with its queue.
static STAND_INS: Lock<Vec<(Handle, Handle)>> = Lock::new(Vec::new());

fn run_stand_in(handle: Handle, queue: List, steps: &[Step], fence: Handle) -> Result<(), Status> {
    if stream::query_queue(handle).is_ok() {
        destroy_stand_ins(handle);
    }
    let list = engines::new_list(queue.context, queue.gpu, queue.ordinal)?;
    STAND_INS.lock().push((handle, list));
    stream::append_events(list, steps);
    // SAFETY: the list is devsan's own, and the queue and the fence are those of the refused call.
    unsafe {
        zeCommandListClose(list).result()?;
        zeCommandQueueExecuteCommandLists(handle, 1, In::to(&list), fence).result()
    }
}

/// The queue must be idle, as it must be to be destroyed.
pub fn destroy_stand_ins(queue: Handle) {
    let finished: Vec<_> = STAND_INS
        .lock()
        .extract_if(.., |it| it.0 == queue)
        .collect();
    for (_, list) in finished {
        // SAFETY: the list is devsan's own, and has run.
        unsafe { zeCommandListDestroy(list) };
    }
}
