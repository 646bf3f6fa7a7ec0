//! Level Zero's side of the checker's [`Device`].

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use devsan_shadow::{Block, Culprit, DeviceId, Heap, Lane, Marker, PAGE, Pattern, SLAB, Span};
use parking_lot::Mutex;

use super::abi::{AccessProperties, DEVICE_LOST, Group, Handle, MemoryProperties, Status, Tagged};
use super::calls::calls;
use super::channel::Channel;
use super::context::zeDeviceGetStatus;
use super::event::Probe;
use super::guard::Mapper;
use super::memory::{DEFERRED, zeMemFree, zeMemFreeExt};
use super::objects::{self, Kind};
use super::status::LOST;
use super::{API, query, residency, tracer, unchecked};
use crate::checker::{
    Capabilities, Code, Device, DeviceError, Progress, ReleaseWaits, Streams, VirtualMemory,
};
use crate::sys::{In, Lock, Map, Out, map};

calls! { pub static CALLS, exported = true;
    // These are hooks only so that devsan can call them, by whichever route the program has.
    After fn zeDeviceGetMemoryProperties(gpu: Handle, count: Out<u32>, out: Out<Tagged<MemoryProperties>>) =
        |_, pass, _| pass();
    After fn zeDeviceGetMemoryAccessProperties(gpu: Handle, out: Out<Tagged<AccessProperties>>) = |_, pass, _| pass();
    After fn zeDeviceGetCommandQueueGroupProperties(gpu: Handle, count: Out<u32>, groups: Out<Tagged<Group>>) =
        |_, pass, _| pass();
}

/// The "GPU" of host memory, and of shared memory that was allocated for no device.
pub const HOST: Handle = 0;

struct Gpu {
    context: Handle,
    gpu: Handle,
    process: u32,
    /// Opened on first use. It is held through driver calls, so a forked child leaves it alone.
    channel: Mutex<Option<Channel>>,
    /// A transfer has timed out, and may still run.
    stalled: AtomicBool,
    mapper: Mapper,
}

/// By context.
static GPUS: Lock<Map<Handle, Vec<Arc<Gpu>>>> = Lock::new(map());
/// Spares allocations and frees a search of `GPUS`.
static EVER_STALLED: AtomicBool = AtomicBool::new(false);
/// A deferred free has put a block in quarantine that may still be in use when it leaves.
pub static RELEASE_DEFERRED: AtomicBool = AtomicBool::new(false);

/// Spares the commands of most programs the check of their buffers' contexts.
static SEVERAL_CONTEXTS: AtomicBool = AtomicBool::new(false);

#[inline]
pub fn has_several_contexts() -> bool {
    SEVERAL_CONTEXTS.load(Relaxed)
}

fn change_gpus<T>(change: impl FnOnce(&mut Map<Handle, Vec<Arc<Gpu>>>) -> T) -> T {
    let mut gpus = GPUS.lock();
    let result = change(&mut gpus);
    SEVERAL_CONTEXTS.store(gpus.len() > 1, Relaxed);
    result
}

pub fn attach(context: Handle, gpu: Handle) -> DeviceId {
    API.attach(Some(context), gpu, Heap::Main, || {
        unchecked::note_call();
        let (process, channel, stalled) =
            (std::process::id(), Mutex::new(None), AtomicBool::new(false));
        let made = Arc::new(Gpu {
            context,
            gpu,
            process,
            channel,
            stalled,
            mapper: Mapper::new(context, gpu),
        });
        change_gpus(|gpus| gpus.entry(context).or_default().push(made.clone()));
        made
    })
}

/// After the checker has let go of a context, and before the driver does.
pub fn close_all(context: Handle) {
    let closing = change_gpus(|gpus| gpus.remove(&context)).unwrap_or_default();
    for gpu in closing
        .iter()
        .filter(|gpu| gpu.process == std::process::id())
    {
        if let Some(channel) = gpu.channel.lock().take() {
            channel.close();
        }
    }
}

fn stalled_in(context: Handle) -> Vec<Arc<Gpu>> {
    if !EVER_STALLED.load(Relaxed) {
        return Vec::new();
    }
    let mut gpus = GPUS.lock().get(&context).cloned().unwrap_or_default();
    gpus.retain(|gpu| gpu.process == std::process::id() && gpu.stalled.load(Relaxed));
    gpus
}

/// Whether a transfer of devsan's may yet write to a block in quarantine.
pub fn is_stalled(context: Handle) -> bool {
    !stalled_in(context).is_empty()
}

/// Takes over the free of a block that a stalled transfer has yet to touch. Returns whether it did.
pub fn free_later(context: Handle, base: u64) -> bool {
    stalled_in(context).iter().any(|gpu| {
        let block = query::allocation_at(context, base);
        let mut channel = gpu.channel.lock();
        channel
            .as_mut()
            .zip(block)
            .is_some_and(|(channel, block)| channel.free_later(block))
    })
}

impl Gpu {
    fn transfer<T>(
        &self,
        work: impl FnOnce(&mut Channel) -> Result<T, Status>,
    ) -> Result<T, DeviceError> {
        if residency::would_take_from_host() {
            let why =
                "a transfer of devsan's would take a resident shared buffer away from the host";
            return Err(DeviceError::Failed(why.into()));
        }
        let mut slot = self.channel.lock();
        let channel = match slot.take() {
            Some(channel) => Ok(channel),
            None => Channel::open(self.context, self.gpu),
        };
        let done = channel.and_then(|channel| work(slot.insert(channel)));
        let stalled = slot.as_ref().is_some_and(Channel::is_stalled);
        self.stalled.store(stalled, Relaxed);
        drop(slot);
        EVER_STALLED.fetch_or(stalled, Relaxed);
        Ok(done?)
    }
}

/// Intel's driver pools small blocks, and gives larger ones pages of 64 KiB, or of 2 MiB.
fn footprint(len: u64) -> u64 {
    const GPU_PAGE: u64 = 64 << 10;
    let unit = match len {
        ..GPU_PAGE => PAGE,
        GPU_PAGE..SLAB => GPU_PAGE,
        SLAB.. => SLAB,
    };
    len.checked_next_multiple_of(unit).unwrap_or(len)
}

impl Device for Gpu {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            runtime: "Level Zero",
            // The tracing layer tells of a launch only after it.
            announces_launches: !tracer::is_chosen(),
            release_waits: ReleaseWaits::Never,
            footprint,
            exports_descriptors: true,
            traces_faults: false,
        }
    }

    unsafe fn fill(&self, spans: &[Span], pattern: Pattern) -> Result<(), DeviceError> {
        self.transfer(|channel| channel.fill(spans, pattern))
    }

    unsafe fn read(&self, spans: &[Span], bytes: &mut [u8]) -> Result<(), DeviceError> {
        self.transfer(|channel| channel.read(spans, bytes))
    }

    unsafe fn surely_intact(&self, _spans: &[Span]) -> bool {
        false
    }

    fn release(&self, blocks: &[Block], _may_wait: bool) -> bool {
        let (context, bases) = (self.context, blocks.iter().map(|block| block.span.start));
        for base in bases.filter(|&base| !free_later(context, base)) {
            // SAFETY: the checker hands over a block of this context, which is still running.
            unsafe {
                if !RELEASE_DEFERRED.load(Relaxed)
                    || !zeMemFreeExt(context, In::to(&DEFERRED), base).is_ok()
                {
                    zeMemFree(context, base);
                }
            }
        }
        true
    }

    fn total_memory(&self) -> Option<u64> {
        (self.gpu != HOST).then(|| self.mapper.total_memory())?
    }

    fn free_memory(&self) -> Option<u64> {
        None
    }

    fn allocation_at(&self, address: u64) -> Option<Span> {
        query::allocation_at(self.context, address)
    }

    fn progress(&self, marker: Marker) -> Progress {
        objects::progress(marker)
    }

    /// Recent GPUs write down how far a list has come only when somebody asks, and the driver answers
    /// before they have.
    fn is_surely_ahead(&self, marker: Marker) -> bool {
        const REPLY_TIME: Duration = Duration::from_micros(200);
        let is_ahead = || objects::progress(marker) == Progress::Ahead;
        let stays_ahead = || {
            // Not a sleep, after which short work would be over.
            let asked = Instant::now();
            while asked.elapsed() < REPLY_TIME {
                std::hint::spin_loop();
            }
            is_ahead()
        };
        is_ahead() && (matches!(marker, Marker::Event(_)) || stays_ahead())
    }

    fn scratch(&self) -> Option<Span> {
        self.transfer(|channel| Ok(channel.scratch())).ok()
    }

    /// Older runtimes cannot be asked whether an immediate list is idle.
    fn probe(&self, lane: Lane) -> Option<Box<dyn Fn() -> Progress>> {
        let list = objects::list(lane.handle).filter(|list| list.kind == Kind::Immediate)?;
        let probe = Probe::append(lane.handle, list)?;
        Some(Box::new(move || probe.query().progress()))
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        // With the tracing layer, the driver itself makes every allocation of the program's.
        (!tracer::is_chosen()).then_some(&self.mapper)
    }

    fn streams(&self) -> Option<&dyn Streams> {
        None
    }

    fn fault(&self) -> Option<&'static str> {
        // SAFETY: the handle of a device is good for as long as its driver.
        let is_lost = self.gpu != HOST && unsafe { zeDeviceGetStatus(self.gpu) }.0 == DEVICE_LOST;
        is_lost.then_some(LOST)
    }

    fn details_of_fault(&self) -> Option<(String, Option<u64>)> {
        crate::runtime::simulator::loss()
    }

    fn culprit(&self) -> Option<Culprit> {
        None
    }

    fn is_alive(&self) -> bool {
        true
    }
}
