//! Kernel launches. A program writes its packets straight into a queue, and the only call that it
//! makes is to ring the doorbell. So that is when they are read.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU8, Ordering::Acquire};

use devsan_shadow::{DeviceId, Lane, Marker, Memory, Role, Step};

use super::abi::*;
use super::{ROCR, executables, session, signals, unless_from_hip};
use crate::checker;
use crate::options::{self, CheckAt};
use crate::process::hook::hooks;
use crate::process::{Call, Lock};

struct Ring {
    device: DeviceId,
    packets: Pointer,
    size: u64,
    /// The index of the first packet that has not been read.
    next: u64,
    /// The completion signal of the last one that has, or 0.
    last_signal: Handle,
}

/// By doorbell, which also names the queue's lane.
static RINGS: Lock<BTreeMap<Handle, Ring>> = Lock::new(BTreeMap::new());

hooks! { pub static HOOKS in ROCR, exported = true;
    fn hsa_queue_create(
        agent: Handle, size: u32, kind: u32, callback: Pointer, data: Pointer,
        private_size: u32, group_size: u32, out: *mut *const Queue,
    ) -> Status = |call, pass, _| unless_from_hip(call, pass, || {
        checker::retrying(|| pass().ok())?;
        // SAFETY: ROCr has just put a queue there.
        follow(agent, unsafe { &**out });
        Ok(())
    });
    fn hsa_queue_destroy(queue: *const Queue) -> Status = |_, pass, _| {
        // SAFETY: it is null, or a queue until the real call.
        if let Some(queue) = unsafe { queue.as_ref() }.filter(|_| session::current().is_some()) {
            RINGS.lock().remove(&queue.doorbell);
            checker::forget(Marker::Idle(Lane(queue.doorbell)));
        }
        pass()
    };
}

fn follow(agent: Handle, queue: &Queue) {
    if let Some(session) = session::current() {
        let (device, packets, size) = (session.device(agent), queue.packets, queue.size.into());
        let ring = Ring {
            device,
            packets,
            size,
            next: 0,
            last_signal: 0,
        };
        RINGS.lock().insert(queue.doorbell, ring);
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
    let mut steps = Vec::new();
    packets
        .iter()
        .for_each(|packet| add_steps(call, packet, &mut steps));
    let submit = || checker::submit(call, device, Lane(doorbell), steps);
    if options::get().check_at == CheckAt::Launch {
        // This waits for the kernels.
        real();
        submit();
    } else {
        // A kernel may fault at once, and the report should name it.
        submit();
        real();
    }
}

impl Ring {
    /// The new packets. With several writers, one that is not finished yet, or that the GPU has
    /// already taken, is missed.
    fn read_through(&mut self, last: u64) -> Vec<Packet> {
        let end = last.saturating_add(1);
        let new = self.next.max(end.saturating_sub(self.size))..end;
        self.next = self.next.max(end);
        let packets: Vec<_> = new.filter_map(|index| self.read(index)).collect();
        self.last_signal = packets.last().map_or(0, |packet| packet.completion);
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

fn add_steps(call: &Call, packet: &Packet, steps: &mut Vec<Step>) {
    let is_signal = |handle: &Handle| *handle != 0;
    match (packet.kind, packet.words) {
        (PACKET_TYPE_KERNEL_DISPATCH, [.., object, arguments]) => {
            steps.push(launch(call, object, arguments))
        }
        (PACKET_TYPE_BARRIER_AND, awaited) => {
            steps.extend(awaited.into_iter().filter(is_signal).map(signals::awaited))
        }
        _ => {}
    }
    steps.extend(
        Some(packet.completion)
            .filter(is_signal)
            .map(signals::completion),
    );
}

/// HSA does not say which arguments are pointers. A word that looks like one ties the kernel to a
/// buffer for the sake of later reports, but is never a finding itself.
fn launch(call: &Call, object: u64, arguments: Pointer) -> Step {
    let kernel = executables::kernel(object);
    let name = kernel.map_or_else(|| checker::kernel("<unknown>"), |kernel| kernel.name);
    // Elsewhere, the host may not be able to read them.
    let readable = checker::lookup(arguments)
        .filter(|known| known.memory == Memory::Host && known.user.contains(arguments))
        .map_or(0, |known| known.user.last() - arguments + 1);
    let words = kernel
        .map_or(0, |kernel| kernel.argument_bytes)
        .min(readable) as usize
        / 8;
    // SAFETY: the words lie in host memory that is allocated.
    let word = |index| unsafe { (arguments as *const u64).add(index).read_unaligned() };
    checker::launch(
        call,
        name,
        (0..words).map(|index| (Role::Indirect, word(index))),
        true,
    )
}

pub fn last_signal(Lane(doorbell): Lane) -> Option<Handle> {
    Some(RINGS.lock().get(&doorbell)?.last_signal)
}

pub fn forget_all() {
    RINGS.lock().clear();
}
