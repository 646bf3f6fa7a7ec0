//! Events and fences: what the host has waited for, and which of them can be believed.

use devsan_shadow::Marker;

use super::abi::{self, Desc, EventDesc, Handle, Opaque, PoolDesc, Status, Tagged};
use super::append::zeCommandListAppendBarrier;
use super::calls::calls;
use super::objects::{self, List, Signaller};
use super::{API, context};
use crate::checker::{Call, Code};
use crate::process::checker;
use crate::sys::{In, Out};

calls! { pub static CALLS, exported = true;
    After fn zeEventPoolCreate(context: Handle, desc: Desc<PoolDesc>, count: u32, gpus: In<Handle>, out: Out<Handle>) =
        |_, pass, _| pass().on_success(|| {
            let flags = desc.fields().map_or(0, |desc| desc.flags & (abi::POOL_HOST_VISIBLE | abi::POOL_IPC));
            let counts = desc.extensions().next().is_some();
            let reliable = flags == abi::POOL_HOST_VISIBLE && !counts;
            objects::set_signaller(out.value(), Some(Signaller { context, owner: 0, reliable, counts }));
        });
    After fn zeEventCreate(pool: Handle, desc: Desc<EventDesc>, out: Out<Handle>) = |_, pass, _| pass().on_success(|| {
        objects::set_signaller(out.value(), objects::signaller(pool).map(|it| Signaller { owner: pool, ..it }));
    });
    After fn zeFenceCreate(queue: Handle, desc: Opaque, out: Out<Handle>) = |_, pass, _| pass().on_success(|| {
        let fence = |list: List| Signaller { context: list.context, owner: queue, reliable: true, counts: false };
        objects::set_signaller(out.value(), objects::list(queue).map(fence));
    });

    Before fn zeEventPoolDestroy(pool: Handle) = |_, pass, _| {
        objects::remove(pool);
        pass()
    };
    Before fn zeEventDestroy(event: Handle) = |_, pass, _| destroy(event, marker(event), pass);
    Before fn zeFenceDestroy(fence: Handle) = |_, pass, _| destroy(fence, fence_marker(fence), pass);
    Before fn zeEventHostReset(event: Handle) = |_, pass, _| reset(marker(event), pass);
    Before fn zeFenceReset(fence: Handle) = |_, pass, _| reset(fence_marker(fence), pass);

    Wait fn zeEventHostSynchronize(event: Handle, timeout: u64) = |call, pass, _| waited(call, event, marker(event), pass());
    After fn zeEventQueryStatus(event: Handle) = |call, pass, _| waited(call, event, marker(event), pass());
    Wait fn zeFenceHostSynchronize(fence: Handle, timeout: u64) = |call, pass, _| waited(call, fence, fence_marker(fence), pass());
    After fn zeFenceQueryStatus(fence: Handle) = |call, pass, _| waited(call, fence, fence_marker(fence), pass());

    /// Programs poll these in place of the event's status.
    After fn zeEventQueryKernelTimestamp(event: Handle, out: Opaque) = |call, pass, _| timed(call, event, pass());
    After fn zeEventQueryKernelTimestampsExt | zeEventQueryTimestampsExp(event: Handle, gpu: Handle, count: Opaque, out: Opaque) =
        |call, pass, _| timed(call, event, pass());

    /// A hook only so that devsan can call it, by whichever route the program has.
    After fn zeEventHostSignal(event: Handle) = |_, pass, _| pass();
}

pub fn marker(event: Handle) -> Marker {
    Marker::Event(API.id(event))
}

fn fence_marker(fence: Handle) -> Marker {
    Marker::Fence(API.id(fence))
}

/// A device is to reset the event, at a time that the host cannot know.
pub fn distrust(event: Handle) {
    objects::set_signaller(
        event,
        objects::signaller(event).map(|it| Signaller {
            reliable: false,
            ..it
        }),
    );
}

fn reset(marker: Marker, real: impl FnOnce() -> Status) -> Status {
    checker().forget(marker);
    real()
}

fn destroy(handle: Handle, marker: Marker, real: impl FnOnce() -> Status) -> Status {
    objects::remove(handle);
    reset(marker, real)
}

fn waited(call: &Call, handle: Handle, marker: Marker, status: Status) -> Status {
    if status.0 == abi::DEVICE_LOST {
        let context = objects::signaller(handle).map(|it| it.context);
        context::watch(call, status, |list| {
            context.is_none_or(|it| it == list.context)
        });
    }
    status.on_success(|| checker().waited(call, marker))
}

/// A call that only asks how many timestamps there are succeeds at any time.
fn timed(call: &Call, event: Handle, status: Status) -> Status {
    status.on_success(|| _ = waited(call, event, marker(event), query_event(event)))
}

pub fn query_event(event: Handle) -> Status {
    // SAFETY: callers keep the event alive, and a query may be made from any thread.
    unsafe { zeEventQueryStatus(event) }
}

pub fn query_fence(fence: Handle) -> Status {
    // SAFETY: as for an event.
    unsafe { zeFenceQueryStatus(fence) }
}

/// An event of devsan's own, signalled when a list has done what it had been given.
pub struct Probe {
    pool: Handle,
    event: Handle,
    appended: bool,
}

impl Probe {
    /// Only for the thread that is appending to `list`.
    pub fn append(list: Handle, List { context, gpu, .. }: List) -> Option<Self> {
        let pool = Tagged::new(
            abi::POOL_DESC,
            PoolDesc {
                flags: abi::POOL_HOST_VISIBLE,
                count: 1,
            },
        );
        let event = Tagged::new(
            abi::EVENT_DESC,
            EventDesc {
                index: 0,
                signal: abi::SCOPE_HOST,
                wait: 0,
            },
        );
        let mut it = Self {
            pool: 0,
            event: 0,
            appended: false,
        };
        // SAFETY: the list's context is running.
        it.appended = unsafe {
            zeEventPoolCreate(
                context,
                In::to(&pool),
                1,
                In::to(&gpu),
                Out::to(&mut it.pool),
            )
            .is_ok()
                && zeEventCreate(it.pool, In::to(&event), Out::to(&mut it.event)).is_ok()
                && zeCommandListAppendBarrier(list, it.event, 0, In::NULL).is_ok()
        };
        it.appended.then_some(it)
    }

    pub fn query(&self) -> Status {
        query_event(self.event)
    }
}

impl Drop for Probe {
    /// An event that has yet to be signalled is left to the end of its context.
    fn drop(&mut self) {
        if self.appended && !self.query().is_ok() {
            return;
        }
        // SAFETY: both are devsan's own, and no command will use them.
        unsafe {
            if self.event != 0 {
                zeEventDestroy(self.event);
            }
            if self.pool != 0 {
                zeEventPoolDestroy(self.pool);
            }
        }
    }
}
