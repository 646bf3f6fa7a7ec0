//! What devsan remembers of the program's lists, queues, events and fences.
//!
//! A list is never queried while another thread appends to it, because Intel's driver does not lock one
//! against the other.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use devsan_shadow::{DeviceId, Lane, Marker};

use super::abi::{Handle, Status};
use super::{API, checked, event, graph, stream};
use crate::checker::Progress;
use crate::process::checker;
use crate::sys::lock::Guard;
use crate::sys::{Backoff, Lock, Map, map, remove_one, thread_id};

/// An append that takes longer than this may be waiting for the thread that would wait for it.
const APPEND_TIME: Duration = Duration::from_millis(50);

/// A command list or a queue.
#[derive(Clone, Copy)]
pub struct List {
    pub kind: Kind,
    /// Its work has finished when the call that submits it returns.
    pub synchronous: bool,
    pub ordinal: u32,
    pub context: Handle,
    pub gpu: Handle,
    pub device: DeviceId,
}

impl List {
    pub fn idle(&self, handle: Handle) -> Marker {
        Marker::Idle(Lane::new(self.device, handle))
    }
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
pub struct Signaller {
    pub context: Handle,
    /// The pool of an event, or the queue of a fence.
    pub owner: Handle,
    /// Whether "not ready" proves that it has not been signalled. It does not if the host cannot
    /// see it, or if a device or another process may reset it.
    pub reliable: bool,
    /// It may be a counter, which stands for its latest signal and is reused with no reset.
    pub counts: bool,
}

struct Objects {
    lists: Map<Handle, List>,
    signallers: Map<Handle, Signaller>,
    /// Each of those, after its context.
    by_context: BTreeSet<(Handle, Handle)>,
    /// What devsan is asking the driver about right now, and in which process.
    in_use: Vec<(Handle, u32)>,
    /// The lists and queues that are being given work right now, and by which thread. Intel's driver
    /// tidies a list up when it is asked about it, with no lock against an append.
    appending: Vec<(Handle, u32)>,
}

static OBJECTS: Lock<Objects> = Lock::new(Objects {
    lists: map(),
    signallers: map(),
    by_context: BTreeSet::new(),
    in_use: Vec::new(),
    appending: Vec::new(),
});

/// Some of the regular lists, so that most appends need no lock to know that theirs is one.
static REGULAR: [AtomicU64; 256] = [const { AtomicU64::new(0) }; _];

#[inline]
fn hint(handle: Handle) -> &'static AtomicU64 {
    &REGULAR[(handle.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as usize]
}

#[inline]
pub fn is_surely_regular(list: Handle) -> bool {
    list != 0 && hint(list).load(Relaxed) == list
}

impl Objects {
    /// Returns whether it was a list.
    fn remove(&mut self, handle: Handle) -> bool {
        let _ = hint(handle).compare_exchange(handle, 0, Relaxed, Relaxed);
        let (list, signaller) = (self.lists.remove(&handle), self.signallers.remove(&handle));
        if let Some(context) = list.map(|it| it.context).or(signaller.map(|it| it.context)) {
            self.by_context.remove(&(context, handle));
        }
        list.is_some()
    }
}

pub fn add_list(handle: Handle, list: List) {
    let mut objects = OBJECTS.lock();
    objects.remove(handle);
    objects.lists.insert(handle, list);
    if list.kind == Kind::Regular {
        hint(handle).store(handle, Relaxed);
    }
    objects.by_context.insert((list.context, handle));
}

/// With none, the handle is of an object that nothing is known of.
pub fn set_signaller(handle: Handle, signaller: Option<Signaller>) {
    let mut objects = OBJECTS.lock();
    objects.remove(handle);
    if let Some(signaller) = signaller {
        objects.signallers.insert(handle, signaller);
        objects.by_context.insert((signaller.context, handle));
    }
}

#[inline]
pub fn list(handle: Handle) -> Option<List> {
    OBJECTS.lock().lists.get(&handle).copied()
}

pub fn lists_where(chosen: impl Fn(&List) -> bool) -> Vec<(Handle, List)> {
    let lists = &OBJECTS.lock().lists;
    lists
        .iter()
        .filter(|(_, list)| chosen(list))
        .map(|(&handle, &list)| (handle, list))
        .collect()
}

pub fn signaller(handle: Handle) -> Option<Signaller> {
    OBJECTS.lock().signallers.get(&handle).copied()
}

/// Before an object is destroyed. Afterwards no thread of devsan's is using it, or will.
pub fn remove(handle: Handle) {
    let mut objects = unused(handle);
    objects.remove(handle);
    objects.appending.retain(|it| it.0 != handle);
}

/// The objects, once no thread of devsan's is asking about this one.
#[inline]
fn unused(handle: Handle) -> Guard<'static, Objects> {
    let (mut objects, mut backoff) = (OBJECTS.lock(), Backoff::default());
    while !objects.in_use.is_empty() && objects.in_use.contains(&(handle, std::process::id())) {
        drop(objects);
        backoff.pause();
        objects = OBJECTS.lock();
    }
    objects
}

/// While this lives, no other thread of devsan's asks the driver about the list.
pub struct Appending(Handle, u32);

/// Comes before a call that changes a list or gives a queue work.
pub fn begin_append(handle: Handle) -> Option<(List, Appending)> {
    let (thread, mut objects) = (thread_id(), unused(handle));
    let list = *objects.lists.get(&handle)?;
    objects.appending.push((handle, thread));
    Some((list, Appending(handle, thread)))
}

impl Drop for Appending {
    fn drop(&mut self) {
        remove_one(&mut OBJECTS.lock().appending, (self.0, self.1));
    }
}

/// After the checker has let go of a context.
pub fn remove_context(context: Handle) {
    let mut objects = OBJECTS.lock();
    let own = objects
        .by_context
        .range((context, 0)..=(context, Handle::MAX));
    let mut handles: Vec<_> = own.map(|&(_, handle)| handle).collect();
    handles.retain(|&handle| objects.remove(handle));
    drop(objects);
    for list in handles {
        checker().discard_recording(API.id(list), false);
        graph::destroy_stand_ins(list);
        checked::lists::forget(list);
    }
}

/// Asks the driver, without waiting.
pub fn progress(marker: Marker) -> Progress {
    let handle = match marker {
        Marker::Event(id) | Marker::Fence(id) => id.1,
        Marker::Idle(lane) => lane.handle,
    };
    let (user, thread) = ((handle, std::process::id()), thread_id());
    let (mut objects, mut backoff) = (OBJECTS.lock(), Backoff::default());
    while objects
        .appending
        .iter()
        .any(|it| it.0 == handle && it.1 != thread)
    {
        drop(objects);
        if backoff.elapsed() > APPEND_TIME {
            return Progress::Unknown;
        }
        backoff.pause();
        objects = OBJECTS.lock();
    }
    let exists =
        |owner| objects.signallers.contains_key(&owner) || objects.lists.contains_key(&owner);
    let reliable = objects
        .signallers
        .get(&handle)
        .is_some_and(|it| it.reliable && exists(it.owner));
    let query: fn(Handle) -> Status = match (marker, objects.lists.get(&handle)) {
        (Marker::Idle(_), Some(list)) if list.kind == Kind::Queue => stream::query_queue,
        (Marker::Idle(_), Some(list)) if list.kind == Kind::Immediate => stream::query_list,
        (Marker::Event(_), _) if reliable => event::query_event,
        (Marker::Fence(_), _) if reliable => event::query_fence,
        _ => return Progress::Unknown,
    };
    objects.in_use.push(user);
    drop(objects);
    let status = query(handle);
    remove_one(&mut OBJECTS.lock().in_use, user);
    status.progress()
}
