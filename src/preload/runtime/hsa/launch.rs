//! Kernel launches. A program writes its packets straight into a queue, and the only call that it
//! makes is to ring the doorbell. So that is when they are read.

use std::sync::atomic::{AtomicU8, Ordering::Acquire};

use devsan_shadow::{DeviceId, Lane, Marker, Memory, Step};

use super::abi::*;
use super::{ROCR, driver, event, module, session, unless_from_hip};
use crate::checker::{Call, Code, Steps};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::{In, Lock, Map, Out, map};

struct Ring {
    device: DeviceId,
    packets: Pointer,
    size: u64,
    /// The index of the first packet that has not been read.
    next: u64,
    /// The completion signal of the last one that has, or 0.
    last_signal: Handle,
    /// How many of the program's queues are this one.
    users: u32,
}

/// By doorbell, which also names the queue's lane.
static RINGS: Lock<Map<Handle, Ring>> = Lock::new(map());

hooks! { pub static HOOKS in ROCR, exported = true;
    fn hsa_queue_create(
        agent: Handle, size: u32, kind: u32, callback: Pointer, data: Pointer,
        private_size: u32, group_size: u32, out: Out<In<Queue>>,
    ) -> Status = |_, pass, _| create(agent, out, pass);
    /// Such queues share a few rings.
    fn hsa_amd_counted_queue_acquire(
        agent: Handle, kind: u32, priority: u32, callback: Pointer, data: Pointer, flags: u64, out: Out<In<Queue>>,
    ) -> Status = |_, pass, _| create(agent, out, pass);
    fn hsa_queue_inactivate(queue: In<Queue>) -> Status =
        |call, pass, _| pass().on_success(|| _ = stop(call, queue));
    fn hsa_queue_destroy(queue: In<Queue>) -> Status = |call, pass, _| {
        stop(call, queue);
        unfollow(queue);
        pass()
    };
    fn hsa_amd_counted_queue_release(queue: In<Queue>) -> Status = |_, pass, _| {
        unfollow(queue);
        pass()
    };
}

/// After a shutdown, the queue is gone already.
fn doorbell_of(queue: In<Queue>) -> Option<Handle> {
    Some(session::current().and_then(|_| queue.get())?.doorbell)
}

/// What is left in a stopped queue never runs, and its signals never move.
fn stop(call: &Call, queue: In<Queue>) -> Option<()> {
    let doorbell = doorbell_of(queue)?;
    let device = RINGS.lock().get(&doorbell)?.device;
    checker().waited(call, Marker::Idle(Lane::new(device, doorbell)));
    Some(())
}

fn create(agent: Handle, out: Out<In<Queue>>, real: impl Fn() -> Status + Copy) -> Status {
    unless_from_hip(real, || {
        checker()
            .with_memory(real)
            .on_success(|| _ = follow(agent, out))
    })
}

fn follow(agent: Handle, out: Out<In<Queue>>) -> Option<()> {
    let Queue {
        packets,
        size,
        doorbell,
        ..
    } = out.get()?.get()?;
    let device = session::current()?.device(agent);
    // SAFETY: the queue has just been made.
    let next = unsafe { driver::hsa_queue_load_write_index_relaxed(out.get()?) };
    let new = Ring {
        device,
        packets,
        size: size.into(),
        next,
        last_signal: 0,
        users: 0,
    };
    RINGS.lock().entry(doorbell).or_insert(new).users += 1;
    Some(())
}

fn unfollow(queue: In<Queue>) {
    let Some(doorbell) = doorbell_of(queue) else {
        return;
    };
    let mut rings = RINGS.lock();
    let Some(ring) = rings.get_mut(&doorbell) else {
        return;
    };
    ring.users -= 1;
    if let Ring {
        device, users: 0, ..
    } = *ring
    {
        rings.remove(&doorbell);
        drop(rings);
        checker().forget(Marker::Idle(Lane::new(device, doorbell)));
    }
}

/// Stores `index` in a signal that may be a doorbell.
pub fn ring(call: &Call, doorbell: Handle, index: u64, real: impl FnOnce()) {
    let news = RINGS
        .lock()
        .get_mut(&doorbell)
        .map(|ring| (ring.device, ring.read_through(index)));
    let Some((device, packets)) = news else {
        return real();
    };
    let mut steps = Steps::new();
    for packet in &packets {
        match packet {
            // SAFETY: the program is handing the packet to a GPU.
            Some(packet) => unsafe { add_steps(call, packet, &mut steps) },
            // It takes time all the same, and may have a signal that tells of the work before it.
            None => steps.push(Step::Notify),
        }
    }
    // A kernel may fault at once, and the report should name it.
    checker().submit_early(call, device, Some(Lane::new(device, doorbell)), steps, real);
}

impl Ring {
    /// The new packets. One is `None` if it is of another type or, with several writers, if it is not
    /// finished yet or the GPU has already taken it.
    fn read_through(&mut self, last: u64) -> Vec<Option<Packet>> {
        let end = last.saturating_add(1);
        let new = self.next.max(end.saturating_sub(self.size))..end;
        self.next = self.next.max(end);
        let packets: Vec<_> = new.map(|index| self.read(index)).collect();
        self.last_signal = packets
            .last()
            .copied()
            .flatten()
            .map_or(0, |packet| packet.completion);
        packets
    }

    fn read(&self, index: u64) -> Option<Packet> {
        let slot = (self.packets as *mut Packet).wrapping_add((index % self.size) as usize);
        // SAFETY: the slot is in the ring, which is host memory and lives as long as this record.
        // The type is written last, so it is read first, and again in case the slot was given up.
        unsafe {
            let kind = || AtomicU8::from_ptr(slot.cast()).load(Acquire);
            let (before, packet) = (kind(), slot.read_volatile());
            let known = [
                PACKET_TYPE_KERNEL_DISPATCH,
                PACKET_TYPE_BARRIER_AND,
                PACKET_TYPE_BARRIER_OR,
            ];
            (known.contains(&before) && kind() == before).then_some(packet)
        }
    }
}

/// # Safety
/// The signals that the packet names must exist.
unsafe fn add_steps(call: &Call, packet: &Packet, steps: &mut Steps) {
    // SAFETY: the caller's promise.
    let awaited = |signal| unsafe { event::awaited(signal) };
    match (packet.kind, packet.words) {
        (PACKET_TYPE_KERNEL_DISPATCH, [.., object, arguments]) => {
            steps.push(launch(call, object, arguments))
        }
        (PACKET_TYPE_BARRIER_AND, signals) => {
            steps.extend(signals.into_iter().filter(|&it| it != 0).map(awaited))
        }
        // Any one of its signals lets it go on, so none of them proves anything.
        _ => steps.push(Step::Hold),
    }
    // SAFETY: the caller's promise.
    steps.extend((packet.completion != 0).then(|| unsafe { event::completion(packet.completion) }));
}

fn launch(call: &Call, object: u64, arguments: Pointer) -> Step {
    let Some(signature) = module::signature(object) else {
        return checker().launch_unknown(call, "<unknown>");
    };
    // Elsewhere, the host may not be able to read them.
    let readable = checker()
        .lookup(arguments)
        .filter(|known| known.memory == Memory::Host && known.user.contains(arguments))
        .map_or(0, |known| known.user.last() - arguments + 1);
    // SAFETY: so many bytes there are host memory that is allocated.
    let block = unsafe { In::from_raw(arguments as *const u8).array(readable) };
    checker().launch(call, &signature, |param| {
        let rest = block.get(param.offset..).unwrap_or_default();
        &rest[..param.size.min(rest.len())]
    })
}

pub fn last_signal(lane: Lane) -> Option<Handle> {
    Some(RINGS.lock().get(&lane.handle)?.last_signal)
}

pub fn forget_all() {
    RINGS.lock().clear();
}
