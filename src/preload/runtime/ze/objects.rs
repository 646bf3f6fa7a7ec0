//! What devsan remembers of the program's lists, queues, events and fences.

use std::collections::BTreeMap;

use devsan_shadow::{DeviceId, Marker};

use super::abi::{self, Handle, Status};
use super::{events, lanes};
use crate::checker;
use crate::process::Lock;

/// A command list or a queue.
#[derive(Clone, Copy)]
pub struct Lane {
    pub kind: Kind,
    /// Its work has finished when the call that submits it returns.
    pub synchronous: bool,
    pub ordinal: u32,
    pub context: Handle,
    pub gpu: Handle,
    pub device: DeviceId,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A list that only records.
    Regular,
    Immediate,
    Queue,
}

/// An event, a fence, or a pool of events.
#[derive(Clone, Copy)]
pub struct Flag {
    pub context: Handle,
    /// The pool of an event, or the queue of a fence.
    pub owner: Handle,
    /// Whether "not ready" proves that it has not been signalled. It does not if the host cannot
    /// see it, or if a device or another process may reset it.
    pub reliable: bool,
}

pub struct Objects {
    pub lanes: BTreeMap<Handle, Lane>,
    pub flags: BTreeMap<Handle, Flag>,
    /// What devsan is asking the driver about right now, and in which process.
    in_use: Vec<(Handle, u32)>,
}

pub static OBJECTS: Lock<Objects> = Lock::new(Objects {
    lanes: BTreeMap::new(),
    flags: BTreeMap::new(),
    in_use: Vec::new(),
});

#[inline]
pub fn lane(handle: Handle) -> Option<Lane> {
    OBJECTS.lock().lanes.get(&handle).copied()
}

pub fn lanes_where(chosen: impl Fn(&Lane) -> bool) -> Vec<(Handle, Lane)> {
    let lanes = &OBJECTS.lock().lanes;
    lanes
        .iter()
        .filter(|(_, lane)| chosen(lane))
        .map(|(&handle, &lane)| (handle, lane))
        .collect()
}

pub fn flag(handle: Handle) -> Option<Flag> {
    OBJECTS.lock().flags.get(&handle).copied()
}

pub fn idle(lane: Handle) -> Marker {
    Marker::Idle(devsan_shadow::Lane(lane))
}

/// Before an object is destroyed. Afterwards no thread of devsan's is using it, or will.
pub fn remove(handle: Handle) {
    let mut objects = OBJECTS.lock();
    objects.lanes.remove(&handle);
    objects.flags.remove(&handle);
    while !objects.in_use.is_empty() && objects.in_use.contains(&(handle, std::process::id())) {
        drop(objects);
        std::thread::yield_now();
        objects = OBJECTS.lock();
    }
}

/// After the checker has let go of a context.
pub fn remove_context(context: Handle) {
    let mut objects = OBJECTS.lock();
    objects.flags.retain(|_, flag| flag.context != context);
    let lanes = objects
        .lanes
        .extract_if(.., |_, lane| lane.context == context);
    let lanes: Vec<_> = lanes.map(|(handle, _)| handle).collect();
    drop(objects);
    for lane in lanes {
        checker::discard_recording(lane, false);
        lanes::destroy_stand_ins(lane);
    }
}

/// Asks the driver, without waiting. `None` if the answer would prove nothing.
pub fn reached(marker: Marker) -> Option<bool> {
    let (Marker::Event(handle) | Marker::Fence(handle) | Marker::Idle(devsan_shadow::Lane(handle))) =
        marker;
    let user = (handle, std::process::id());
    let mut objects = OBJECTS.lock();
    let exists = |owner| objects.flags.contains_key(&owner) || objects.lanes.contains_key(&owner);
    let reliable = objects
        .flags
        .get(&handle)
        .is_some_and(|it| it.reliable && exists(it.owner));
    let query: fn(Handle) -> Status = match (marker, objects.lanes.get(&handle)) {
        (Marker::Idle(_), Some(lane)) if lane.kind == Kind::Queue => lanes::query_queue,
        (Marker::Idle(_), Some(lane)) if lane.kind == Kind::Immediate => lanes::query_list,
        (Marker::Event(_), _) if reliable => events::query_event,
        (Marker::Fence(_), _) if reliable => events::query_fence,
        _ => return None,
    };
    objects.in_use.push(user);
    drop(objects);
    let status = query(handle);
    let in_use = &mut OBJECTS.lock().in_use;
    in_use
        .iter()
        .position(|&it| it == user)
        .map(|at| in_use.swap_remove(at));
    (status.is_ok() || status.0 == abi::NOT_READY).then_some(status.is_ok())
}
