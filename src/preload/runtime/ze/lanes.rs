//! Command lists and queues: their lives, and running a recorded list.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use devsan_shadow::{Marker, Step};

use super::abi::{self, Desc, Handle, ListDesc, Opaque, Ptr, QueueDesc, Status};
use super::append::{zeCommandListAppendBarrier, zeCommandListAppendSignalEvent};
use super::calls::calls;
use super::events::{Probe, query_event};
use super::objects::{self, Kind, Lane, OBJECTS};
use super::{channel, context, device};
use crate::checker::{self, Code, Refused};
use crate::options::{self, CheckAt};
use crate::process::{Call, Lock};

calls! { pub static CALLS, exported = true;
    After fn zeCommandListCreate(context: Handle, gpu: Handle, desc: Desc<ListDesc>, out: Ptr<Handle>) =
        |_, pass, _| pass().on_success(|| add(out.value(), Kind::Regular, (context, gpu), Ptr::NULL));
    After fn zeCommandListCreateImmediate(context: Handle, gpu: Handle, desc: Desc<QueueDesc>, out: Ptr<Handle>) =
        |_, pass, _| pass().on_success(|| add(out.value(), Kind::Immediate, (context, gpu), desc));
    After fn zeCommandQueueCreate(context: Handle, gpu: Handle, desc: Desc<QueueDesc>, out: Ptr<Handle>) =
        |_, pass, _| pass().on_success(|| add(out.value(), Kind::Queue, (context, gpu), desc));
    After fn zeCommandListCreateCloneExp(list: Handle, out: Ptr<Handle>) = |_, pass, _| pass().on_success(|| {
        if let Some(lane) = objects::lane(list) {
            add(out.value(), Kind::Regular, (lane.context, lane.gpu), Ptr::NULL);
            checker::record(out.value(), checker::recording(list));
        }
    });

    Before fn zeCommandListDestroy | zeCommandQueueDestroy(lane: Handle) = |_, pass, _| {
        checker::discard_recording(lane, false);
        checker::forget(objects::idle(lane));
        objects::remove(lane);
        destroy_stand_ins(lane);
        pass()
    };
    After fn zeCommandListReset(list: Handle) =
        |_, pass, _| pass().on_success(|| checker::discard_recording(list, true));

    /// What such a list does is no longer what was recorded.
    After fn zeCommandListUpdateMutableCommandsExp(list: Handle, desc: Opaque) = |_, pass, _| mutated(list, pass());
    After fn zeCommandListUpdateMutableCommandSignalEventExp(list: Handle, command: u64, event: Handle) =
        |_, pass, _| mutated(list, pass());
    After fn zeCommandListUpdateMutableCommandWaitEventsExp(list: Handle, command: u64, count: u32, events: Opaque) =
        |_, pass, _| mutated(list, pass());
    After fn zeCommandListUpdateMutableCommandKernelsExp(list: Handle, count: u32, commands: Opaque, kernels: Opaque) =
        |_, pass, _| mutated(list, pass());

    After fn zeCommandListBeginGraphCaptureExt(list: Handle, more: Opaque) = |_, pass, _| capture_began(pass());
    After fn zeCommandListBeginCaptureIntoGraphExt(list: Handle, graph: Handle, more: Opaque) =
        |_, pass, _| capture_began(pass());
    After fn zeCommandListEndGraphCaptureExt(list: Handle, more: Opaque, out: Opaque) =
        |_, pass, _| capture_ended(pass());

    After fn zeCommandQueueExecuteCommandLists(queue: Handle, count: u32, lists: Ptr<Handle>, fence: Handle) =
        |call, pass, _| execute(call, queue, lists.each(count), fence, pass);
    After fn zeCommandQueueSynchronize | zeCommandListHostSynchronize(lane: Handle, timeout: u64) = |call, pass, _| {
        let suspect = objects::lane(lane).map(|lane| lane.device);
        context::watch(call, pass(), |it| Some(it.device) == suspect)
            .on_success(|| checker::waited(call, objects::idle(lane)))
    };

    /// A hook only so that devsan can call it, by whichever route the program has.
    After fn zeCommandListClose(list: Handle) = |_, pass, _| pass();
}

fn add(handle: Handle, kind: Kind, (context, gpu): (Handle, Handle), desc: Desc<QueueDesc>) {
    let (ordinal, mode) = desc
        .fields()
        .map_or((0, 0), |desc| (desc.ordinal, desc.mode));
    let (device, synchronous) = (device::attach(context, gpu), mode == abi::SYNCHRONOUS);
    OBJECTS.lock().lanes.insert(
        handle,
        Lane {
            kind,
            synchronous,
            ordinal,
            context,
            gpu,
            device,
        },
    );
}

fn mutated(list: Handle, status: Status) -> Status {
    checker::discard_recording(list, true);
    status
}

/// How many graphs are being captured. A capture spreads from list to list by events, so while
/// there is one, no command on an immediate list is sure to be running.
static CAPTURES: AtomicU32 = AtomicU32::new(0);

pub fn capture_began(status: Status) -> Status {
    status.on_success(|| _ = CAPTURES.fetch_add(1, Relaxed))
}

pub fn capture_ended(status: Status) -> Status {
    status.on_success(|| _ = CAPTURES.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1)))
}

thread_local! {
    /// An event at the end of the list that this thread is submitting to, or zero.
    static PROBE: Cell<(Handle, Handle)> = const { Cell::new((0, 0)) };
}

/// Notes steps that a queue or an immediate list was given, by a call that returned `status`.
pub fn submitted(
    call: &Call,
    handle: Handle,
    lane: Lane,
    status: Status,
    steps: impl IntoIterator<Item = Step>,
) {
    let captured = lane.kind == Kind::Immediate && CAPTURES.load(Relaxed) > 0;
    if captured || !(status.is_ok() || status.0 == abi::DEVICE_LOST) {
        return;
    }
    // `check_at=launch` waits for the list to be idle, which older runtimes cannot be asked.
    let blind = options::get().check_at == CheckAt::Launch
        && lane.kind == Kind::Immediate
        && query_list(handle).0 == abi::UNSUPPORTED_FEATURE;
    let probe = blind.then(|| Probe::append(handle, lane)).flatten();
    PROBE.set(probe.as_ref().map_or((0, 0), |probe| (handle, probe.event)));
    checker::submit(call, lane.device, devsan_shadow::Lane(handle), steps);
    PROBE.set((0, 0));
    if context::watch(call, status, |it| it.device == lane.device).is_ok() && lane.synchronous {
        checker::waited(call, objects::idle(handle));
    }
}

pub fn query_queue(queue: Handle) -> Status {
    // SAFETY: callers keep the queue alive, and a wait may be made from any thread.
    unsafe { zeCommandQueueSynchronize(queue, 0) }
}

pub fn query_list(list: Handle) -> Status {
    match PROBE.get() {
        (probed, event) if probed == list => query_event(event),
        // SAFETY: callers keep the list alive, and a wait may be made from any thread.
        _ => unsafe { zeCommandListHostSynchronize(list, 0) },
    }
}

/// Checks recorded lists that are about to run. Gives their steps, also when they must not.
pub fn replay(
    call: &Call,
    lists: impl Iterator<Item = Handle> + Clone,
) -> (Vec<Step>, Result<(), Refused>) {
    // Not `try_for_each`: every list's bugs are reported.
    let verdicts: Vec<_> = lists
        .clone()
        .map(|list| checker::check_replay(call, list))
        .collect();
    (
        lists.flat_map(checker::recording).collect(),
        verdicts.into_iter().collect(),
    )
}

fn execute(
    call: &Call,
    queue: Handle,
    lists: impl Iterator<Item = Handle> + Clone,
    fence: Handle,
    real: impl FnOnce() -> Status,
) -> Status {
    let (steps, verdict) = replay(call, lists);
    let Some(lane) = objects::lane(queue) else {
        return verdict.map_or(Status::INVALID_ARGUMENT, |()| real());
    };
    let fence = (fence != 0).then_some(fence);
    fence
        .map(Marker::Fence)
        .into_iter()
        .for_each(checker::forget);
    if verdict.is_err() && super::tracer::can_refuse() {
        _ = run_stand_in(queue, lane, &steps, fence.unwrap_or(0));
        return Status::INVALID_ARGUMENT;
    }
    let status = real();
    submitted(
        call,
        queue,
        lane,
        status,
        steps
            .into_iter()
            .chain(fence.map(|it| Step::Signal(Marker::Fence(it)))),
    );
    status
}

/// Appends the waits and signals of refused steps, so that nothing hangs for want of them.
pub fn append_events(list: Handle, steps: &[Step]) {
    for step in steps {
        // SAFETY: the events are those that the program appended, and the list takes commands.
        unsafe {
            match *step {
                Step::Wait(Marker::Event(mut event)) => {
                    zeCommandListAppendBarrier(list, 0, 1, Ptr::to(&mut event))
                }
                Step::Signal(Marker::Event(event)) => zeCommandListAppendSignalEvent(list, event),
                _ => continue,
            }
        };
    }
}

/// The lists that ran in place of refused ones, each with its queue.
static STAND_INS: Lock<Vec<(Handle, Handle)>> = Lock::new(Vec::new());

fn run_stand_in(queue: Handle, lane: Lane, steps: &[Step], fence: Handle) -> Result<(), Status> {
    if query_queue(queue).is_ok() {
        destroy_stand_ins(queue);
    }
    let mut list = channel::new_list(lane.context, lane.gpu, lane.ordinal)?;
    STAND_INS.lock().push((queue, list));
    append_events(list, steps);
    // SAFETY: the list is devsan's own, and the queue and the fence are those of the refused call.
    unsafe {
        zeCommandListClose(list).result()?;
        zeCommandQueueExecuteCommandLists(queue, 1, Ptr::to(&mut list), fence).result()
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
