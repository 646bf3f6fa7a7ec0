//! Events and fences: what the host has waited for, and which of them can be believed.

use devsan_shadow::Marker;

use super::abi::{self, Desc, EventDesc, Handle, Opaque, PoolDesc, Ptr, Status, Tagged};
use super::append::zeCommandListAppendBarrier;
use super::calls::calls;
use super::context;
use super::objects::{self, Flag, Lane, OBJECTS};
use crate::checker;
use crate::process::Call;

calls! { pub static CALLS, exported = true;
    After fn zeEventPoolCreate(context: Handle, desc: Desc<PoolDesc>, count: u32, gpus: Ptr<Handle>, out: Ptr<Handle>) =
        |_, pass, _| pass().on_success(|| {
            let flags = desc.fields().map_or(0, |desc| desc.flags & (abi::POOL_HOST_VISIBLE | abi::POOL_IPC));
            // An extension may make the events counters, which are reused with no reset.
            let reliable = flags == abi::POOL_HOST_VISIBLE && desc.extensions().next().is_none();
            add(out.value(), Some(Flag { context, owner: 0, reliable }));
        });
    After fn zeEventCreate(pool: Handle, desc: Desc<EventDesc>, out: Ptr<Handle>) = |_, pass, _| {
        pass().on_success(|| add(out.value(), objects::flag(pool).map(|it| Flag { owner: pool, ..it })))
    };
    After fn zeFenceCreate(queue: Handle, desc: Opaque, out: Ptr<Handle>) = |_, pass, _| pass().on_success(|| {
        let fence = |lane: Lane| Flag { context: lane.context, owner: queue, reliable: true };
        add(out.value(), objects::lane(queue).map(fence));
    });

    Before fn zeEventPoolDestroy(pool: Handle) = |_, pass, _| {
        objects::remove(pool);
        pass()
    };
    Before fn zeEventDestroy(event: Handle) = |_, pass, _| destroy(event, Marker::Event, pass);
    Before fn zeFenceDestroy(fence: Handle) = |_, pass, _| destroy(fence, Marker::Fence, pass);
    Before fn zeEventHostReset(event: Handle) = |_, pass, _| reset(Marker::Event(event), pass);
    Before fn zeFenceReset(fence: Handle) = |_, pass, _| reset(Marker::Fence(fence), pass);

    After fn zeEventHostSynchronize(event: Handle, timeout: u64) = |call, pass, _| waited(call, event, Marker::Event, pass());
    After fn zeEventQueryStatus(event: Handle) = |call, pass, _| waited(call, event, Marker::Event, pass());
    After fn zeFenceHostSynchronize(fence: Handle, timeout: u64) = |call, pass, _| waited(call, fence, Marker::Fence, pass());
    After fn zeFenceQueryStatus(fence: Handle) = |call, pass, _| waited(call, fence, Marker::Fence, pass());

    /// A hook only so that devsan can call it, by whichever route the program has.
    After fn zeEventHostSignal(event: Handle) = |_, pass, _| pass();
}

fn add(handle: Handle, flag: Option<Flag>) {
    let flags = &mut OBJECTS.lock().flags;
    match flag {
        Some(flag) => flags.insert(handle, flag),
        None => flags.remove(&handle),
    };
}

/// A device is to reset the event, at a time that the host cannot know.
pub fn distrust(event: Handle) {
    if let Some(flag) = OBJECTS.lock().flags.get_mut(&event) {
        flag.reliable = false;
    }
}

fn reset(marker: Marker, real: impl FnOnce() -> Status) -> Status {
    checker::forget(marker);
    real()
}

fn destroy(handle: Handle, marker: fn(Handle) -> Marker, real: impl FnOnce() -> Status) -> Status {
    objects::remove(handle);
    reset(marker(handle), real)
}

fn waited(call: &Call, handle: Handle, marker: fn(Handle) -> Marker, status: Status) -> Status {
    if status.0 == abi::DEVICE_LOST {
        let context = objects::flag(handle).map(|flag| flag.context);
        context::watch(call, status, |lane| {
            context.is_none_or(|it| it == lane.context)
        });
    }
    status.on_success(|| checker::waited(call, marker(handle)))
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
    pub event: Handle,
    appended: bool,
}

impl Probe {
    /// Only for the thread that is appending to `list`.
    pub fn append(
        list: Handle,
        Lane {
            context, mut gpu, ..
        }: Lane,
    ) -> Option<Self> {
        let mut pool = Tagged::new(
            abi::POOL_DESC,
            PoolDesc {
                flags: abi::POOL_HOST_VISIBLE,
                count: 1,
            },
        );
        let mut event = Tagged::new(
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
        // SAFETY: the list's context is running, and every pointer is to a local.
        it.appended = unsafe {
            zeEventPoolCreate(
                context,
                Ptr::to(&mut pool),
                1,
                Ptr::to(&mut gpu),
                Ptr::to(&mut it.pool),
            )
            .is_ok()
                && zeEventCreate(it.pool, Ptr::to(&mut event), Ptr::to(&mut it.event)).is_ok()
                && zeCommandListAppendBarrier(list, it.event, 0, Ptr::NULL).is_ok()
        };
        it.appended.then_some(it)
    }
}

impl Drop for Probe {
    /// An event that has yet to be signalled is left to the end of its context.
    fn drop(&mut self) {
        if self.appended && !query_event(self.event).is_ok() {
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
