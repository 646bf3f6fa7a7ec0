//! HIP's side of [`Device`].
//!
//! Canaries are written and read through ROCr, beneath HIP. A stream of devsan's own would share
//! a hardware queue with the program's, and wait behind whatever blocks those.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Once};

use devsan_shadow::{Block, DeviceId, Marker, Pattern, Span};

use super::abi::*;
use super::status::{output, quietly};
use super::{HIP, memory, ordered, query, stream};
use crate::checker::{self, Device, Trouble};
use crate::process::library::imports;
use crate::process::{self, Call, Lock};
use crate::runtime::hsa;

imports! { in HIP;
    fn hipGetDevice(ordinal: *mut Ordinal) -> Status;
    fn hipGetDeviceCount(count: *mut i32) -> Status;
    fn hipSetDevice(ordinal: Ordinal) -> Status;
}

/// The kinds of memory that end, or are given back, in different ways. For each GPU, each is a
/// device to the checker.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Heap {
    Device,
    /// Stream-ordered memory. Freeing it must not wait, as pushing other memory out of the
    /// quarantine does.
    Pool,
    /// Pinned, registered and managed memory, which outlives a reset if there are other GPUs.
    Host,
    /// Module variables, virtual mappings and imports.
    Lasting,
}

static ATTACHED: Lock<Vec<(DeviceId, Ordinal)>> = Lock::new(Vec::new());
static LEAVING: AtomicBool = AtomicBool::new(false);

/// A number that no other runtime uses: an address of ours, above which nothing is mapped.
pub fn context(ordinal: Ordinal) -> u64 {
    (&raw const ATTACHED).addr() as u64 ^ ((ordinal as u64 + 1) << 48)
}

pub fn current() -> Result<Ordinal, Status> {
    // SAFETY: the pointer is to a local.
    output(|ordinal| unsafe { hipGetDevice(ordinal) })
}

pub fn attach(ordinal: Ordinal, heap: Heap) -> DeviceId {
    // SAFETY: the pointer is to a local.
    let alone = || output(|count| unsafe { hipGetDeviceCount(count) }) == Ok(1);
    let context = match heap {
        Heap::Device | Heap::Pool => context(ordinal),
        Heap::Host if alone() => context(ordinal),
        Heap::Host | Heap::Lasting => (&raw const ATTACHED).addr() as u64,
    };
    let gpu = (heap as u64) << 32 | ordinal as u64;
    let id = checker::attach(context, gpu, || Arc::new(Gpu(heap)));

    static HANDLER: Once = Once::new();
    extern "C" fn leave() {
        LEAVING.store(true, Relaxed);
    }
    // SAFETY: the handler is a function of this library, which is never unloaded. Being newer, it
    // runs before the checker's.
    HANDLER.call_once(|| _ = unsafe { libc::atexit(leave) });
    let mut attached = ATTACHED.lock();
    if !attached.contains(&(id, ordinal)) {
        attached.push((id, ordinal));
    }
    id
}

pub fn attach_current(heap: Heap) -> Result<DeviceId, Status> {
    Ok(attach(current()?, heap))
}

pub fn ordinal_of(device: DeviceId) -> Option<Ordinal> {
    let attached = ATTACHED.lock();
    attached.iter().find(|it| it.0 == device).map(|it| it.1)
}

/// Runs `calls` with another GPU as this thread's current one.
pub fn on<T>(ordinal: Ordinal, calls: impl FnOnce() -> Result<T, Status>) -> Result<T, Status> {
    let before = current()?;
    if before == ordinal {
        return calls();
    }
    // SAFETY: HIP checks the number.
    let select = |ordinal| unsafe { hipSetDevice(ordinal) };
    select(ordinal).result()?;
    let result = calls();
    select(before);
    result
}

/// To be called before the real reset.
pub fn reset(call: &Call, ordinal: Ordinal) {
    // A reset waits for all streams as it destroys them, so their last writes count.
    let _ = memory::wait_as_a_free_does(call, ordinal);
    checker::shut_down(call, context(ordinal));
    // Some device has to say what becomes of the addresses.
    attach(ordinal, Heap::Lasting);
    ordered::give_back_now();
    memory::forget_pitch();
}

/// The GPU that holds these spans, as ROCr drives it.
fn beneath(spans: &[Span]) -> Result<Arc<dyn Device>, Trouble> {
    let gpu = spans.first().and_then(|span| hsa::device_at(span.start));
    gpu.ok_or_else(|| Trouble::Failed("ROCr does not know their memory".into()))
}

/// For spans of one block.
pub fn fill(spans: &[Span], pattern: Pattern) -> Result<(), Trouble> {
    beneath(spans)?.fill(spans, pattern)
}

struct Gpu(Heap);

impl Gpu {
    /// The spans in groups that are surely in one place. A pool may be on any GPU.
    fn groups<'a>(&self, spans: &'a [Span]) -> impl Iterator<Item = &'a [Span]> {
        spans.chunks(if self.0 == Heap::Device {
            usize::MAX
        } else {
            1
        })
    }

    fn is_on_host(&self, spans: &[Span]) -> bool {
        self.0 == Heap::Host && spans.iter().all(|span| process::is_readable(span.start))
    }
}

impl Device for Gpu {
    fn runtime(&self) -> &'static str {
        "HIP"
    }

    fn fill(&self, spans: &[Span], pattern: Pattern) -> Result<(), Trouble> {
        if self.is_on_host(spans) {
            // SAFETY: it is managed memory, which the checker keeps allocated for this call.
            unsafe { checker::fill_host(spans, pattern) };
            return Ok(());
        }
        self.groups(spans)
            .try_for_each(|group| fill(group, pattern))
    }

    fn read(&self, spans: &[Span], mut bytes: &mut [u8]) -> Result<(), Trouble> {
        if self.is_on_host(spans) {
            // SAFETY: as in `fill`.
            unsafe { checker::read_host(spans, bytes) };
            return Ok(());
        }
        self.groups(spans).try_for_each(|group| {
            let len = group.iter().map(|span| span.len as usize).sum();
            let into = bytes.split_off_mut(..len).expect("room for every span");
            beneath(group)?.read(group, into)
        })
    }

    fn release(&self, block: Block) {
        // A free waits for every stream, which a program that exits need not have done.
        if LEAVING.load(Relaxed) {
            return;
        }
        match block.family {
            ordered::FAMILY => ordered::park(block.span),
            _ => quietly(|| memory::free_block(block.span.start)),
        }
    }

    fn allocation_at(&self, address: u64) -> Option<Span> {
        // HIP 5 forgets its buffers at a reset, but leaves them with ROCr.
        query::allocation_at(address).or_else(|| hsa::device_at(address)?.allocation_at(address))
    }

    fn reached(&self, marker: Marker) -> Option<bool> {
        stream::reached(marker)
    }

    fn can_touch(&self, block: Block) -> bool {
        block.family != ordered::FAMILY || !ordered::is_busy(block.span.start)
    }
}
