//! Command lists and queues: their lives, and what is submitted to them.

use std::sync::Arc;

use devsan_shadow::{Lane, Marker, Step};

use super::abi::{self, Desc, Handle, ListDesc, QueueDesc, Status};
use super::append::{zeCommandListAppendBarrier, zeCommandListAppendSignalEvent};
use super::calls::calls;
use super::objects::{self, Kind, List};
use super::{API, checked, context, device, graph, residency};
use crate::checker::{Call, CheckedLaunch, Code, Steps};
use crate::process::checker;
use crate::sys::{In, Out};

calls! { pub static CALLS, exported = true;
    After fn zeCommandListCreate(context: Handle, gpu: Handle, desc: Desc<ListDesc>, out: Out<Handle>) =
        |_, pass, _| pass().on_success(|| add(out.value(), Kind::Regular, (context, gpu), None));
    After fn zeCommandListCreateImmediate(context: Handle, gpu: Handle, desc: Desc<QueueDesc>, out: Out<Handle>) =
        |_, pass, _| pass().on_success(|| add(out.value(), Kind::Immediate, (context, gpu), desc.fields()));
    After fn zeCommandQueueCreate(context: Handle, gpu: Handle, desc: Desc<QueueDesc>, out: Out<Handle>) =
        |_, pass, _| pass().on_success(|| add(out.value(), Kind::Queue, (context, gpu), desc.fields()));
    After fn zeCommandListCreateCloneExp(original: Handle, out: Out<Handle>) = |_, pass, _| pass().on_success(|| {
        if let Some(list) = objects::list(original) {
            add(out.value(), Kind::Regular, (list.context, list.gpu), None);
            checker().record(API.id(out.value()), checker().recording(API.id(original)));
            checked::lists::copy(original, out.value());
        }
    });

    Before fn zeCommandListDestroy | zeCommandQueueDestroy(handle: Handle) = |_, pass, _| {
        checker().discard_recording(API.id(handle), false);
        if let Some(list) = objects::list(handle) {
            checker().forget(list.idle(handle));
        }
        objects::remove(handle);
        checked::lists::forget(handle);
        graph::destroy_stand_ins(handle);
        pass()
    };
    After fn zeCommandListReset(list: Handle) = |_, pass, _| {
        let _appending = objects::begin_append(list);
        pass().on_success(|| {
            checker().discard_recording(API.id(list), true);
            checked::lists::forget(list);
        })
    };

    Wait fn zeCommandQueueSynchronize | zeCommandListHostSynchronize(handle: Handle, timeout: u64) = |call, pass, _| {
        objects::list(handle).map_or_else(pass, |list| {
            let status = context::watch(call, pass(), |it| it.device == list.device);
            status.on_success(|| checker().waited(call, list.idle(handle)))
        })
    };

    /// A hook only so that devsan can call it, by whichever route the program has.
    After fn zeCommandListClose(list: Handle) = |_, pass, _| pass();
}

fn add(handle: Handle, kind: Kind, (context, gpu): (Handle, Handle), desc: Option<QueueDesc>) {
    let (ordinal, mode) = desc.map_or((0, 0), |desc| (desc.ordinal, desc.mode));
    let (device, synchronous) = (device::attach(context, gpu), mode == abi::SYNCHRONOUS);
    objects::add_list(
        handle,
        List {
            kind,
            synchronous,
            ordinal,
            context,
            gpu,
            device,
        },
    );
}

/// Makes a call that gives steps to a queue or an immediate list. `launches` are the checked ones among them.
pub fn submit(
    call: &Call,
    (handle, list): (Handle, List),
    mut steps: Steps,
    launches: Option<Arc<[CheckedLaunch]>>,
    real: impl FnOnce() -> Status,
) -> Status {
    if list.kind == Kind::Immediate && graph::is_capturing() {
        steps = graph::unknown(call, steps.iter().any(Step::is_launch));
    }
    for step in &steps {
        if let &Step::Signal(marker @ Marker::Event(event)) = step
            && objects::signaller(event.1).is_none_or(|it| it.counts)
        {
            checker().forget(marker);
        }
    }
    let submission =
        residency::with_migration(|| checker().prepare(steps)).with_checked(call, launches);
    let status = real();
    // The work that loses a device should be named in the report.
    if status.is_ok() || status.0 == abi::DEVICE_LOST {
        submission.accepted(call, Lane::new(list.device, handle));
    }
    context::watch(call, status, |it| it.device == list.device).on_success(|| {
        if list.synchronous {
            checker().waited_since(call, list.idle(handle), checker().now());
        }
    })
}

pub fn query_queue(queue: Handle) -> Status {
    // SAFETY: callers keep the queue alive, and a wait may be made from any thread.
    unsafe { zeCommandQueueSynchronize(queue, 0) }
}

pub fn query_list(list: Handle) -> Status {
    // SAFETY: as for a queue.
    unsafe { zeCommandListHostSynchronize(list, 0) }
}

/// Appends the waits and signals of refused steps, so that nothing hangs for want of them.
pub fn append_events(list: Handle, steps: &[Step]) {
    for step in steps {
        // SAFETY: the events are those that the program appended, and the list takes commands.
        unsafe {
            match *step {
                Step::Wait(Marker::Event(event)) => {
                    zeCommandListAppendBarrier(list, 0, 1, In::to(&event.1))
                }
                Step::Signal(Marker::Event(event)) => zeCommandListAppendSignalEvent(list, event.1),
                _ => continue,
            }
        };
    }
}
