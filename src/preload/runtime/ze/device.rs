//! Level Zero's side of the checker's [`Device`].

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use devsan_shadow::{Block, DeviceId, Marker, Pattern, Span};
use parking_lot::Mutex;

use super::abi::{self, Desc, FreeDesc, Group, Handle, Ptr, Status, Tagged};
use super::calls::calls;
use super::channel::Channel;
use super::memory::{self, zeMemFree, zeMemFreeExt};
use super::{objects, unchecked};
use crate::checker::{self, Device, Trouble};
use crate::process::{Call, Lock};

calls! { pub static CALLS, exported = true;
    /// A hook only so that devsan can call it, by whichever route the program has.
    After fn zeDeviceGetCommandQueueGroupProperties(gpu: Handle, count: Ptr<u32>, groups: Desc<Group>) =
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
    /// A transfer has outlasted devsan's patience, and may still run.
    stalled: AtomicBool,
}

static GPUS: Lock<Vec<Arc<Gpu>>> = Lock::new(Vec::new());
/// Spares allocations and frees a search of `GPUS`.
static EVER_STALLED: AtomicBool = AtomicBool::new(false);
/// A deferred free has put a block in quarantine that may still be in use when it leaves.
pub static RELEASE_DEFERRED: AtomicBool = AtomicBool::new(false);

pub fn attach(context: Handle, gpu: Handle) -> DeviceId {
    // The checker's name for a GPU must differ from other runtimes'.
    let name = if gpu == HOST {
        (&raw const GPUS) as u64
    } else {
        gpu
    };
    checker::attach(context, name, || {
        unchecked::attached(Status::SUCCESS);
        let (process, (channel, stalled)) = (std::process::id(), Default::default());
        let made = Arc::new(Gpu {
            context,
            gpu,
            process,
            channel,
            stalled,
        });
        GPUS.lock().push(made.clone());
        made
    })
}

pub fn lost(call: Option<&Call>, device: DeviceId) {
    checker::device_fault(call, device, None, "the device was lost");
}

/// After the checker has let go of a context, and before the driver does.
pub fn close_all(context: Handle) {
    let closing: Vec<_> = GPUS
        .lock()
        .extract_if(.., |it| it.context == context)
        .collect();
    for gpu in closing.iter().filter(|it| it.process == std::process::id()) {
        if let Some(channel) = gpu.channel.lock().take() {
            channel.close();
        }
    }
}

fn stalled_in(context: Handle) -> Vec<Arc<Gpu>> {
    if !EVER_STALLED.load(Relaxed) {
        return Vec::new();
    }
    let process = std::process::id();
    let stalled =
        |it: &&Arc<Gpu>| (it.context, it.process) == (context, process) && it.stalled.load(Relaxed);
    GPUS.lock().iter().filter(stalled).cloned().collect()
}

/// Whether a transfer of devsan's may yet write to a block in quarantine.
pub fn is_stalled(context: Handle) -> bool {
    !stalled_in(context).is_empty()
}

/// Takes over the free of a block that a stalled transfer has yet to touch. Returns whether it did.
pub fn free_later(context: Handle, base: u64) -> bool {
    stalled_in(context).iter().any(|gpu| {
        let block = memory::allocation_at(context, base);
        let mut channel = gpu.channel.lock();
        channel
            .as_mut()
            .zip(block)
            .is_some_and(|(channel, block)| channel.free_later(block))
    })
}

impl Gpu {
    fn transfer(
        &self,
        work: impl FnOnce(&mut Channel) -> Result<(), Status>,
    ) -> Result<(), Trouble> {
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
        done.map_err(|status| match status.0 {
            abi::DEVICE_LOST => {
                // The program may never wait for the work that lost it.
                lost(None, attach(self.context, self.gpu));
                Trouble::Gone
            }
            abi::NOT_READY => Trouble::Failed("the engine that devsan copies on was busy".into()),
            code => Trouble::Failed(format!("the driver failed with code {code:#x}")),
        })
    }
}

impl Device for Gpu {
    fn runtime(&self) -> &'static str {
        "Level Zero"
    }

    fn fill(&self, spans: &[Span], pattern: Pattern) -> Result<(), Trouble> {
        self.transfer(|channel| channel.fill(spans, pattern))
    }

    fn read(&self, spans: &[Span], bytes: &mut [u8]) -> Result<(), Trouble> {
        self.transfer(|channel| channel.read(spans, bytes))
    }

    fn release(&self, block: Block) {
        let (context, base) = (self.context, block.span.start);
        if free_later(context, base) {
            return;
        }
        let mut defer = Tagged::new(
            abi::FREE_DESC,
            FreeDesc {
                policy: abi::DEFER_FREE,
            },
        );
        // SAFETY: the checker hands over a block of this context, which is still running.
        unsafe {
            if !RELEASE_DEFERRED.load(Relaxed)
                || !zeMemFreeExt(context, Ptr::to(&mut defer), base).is_ok()
            {
                zeMemFree(context, base);
            }
        }
    }

    fn allocation_at(&self, address: u64) -> Option<Span> {
        memory::allocation_at(self.context, address)
    }

    fn reached(&self, marker: Marker) -> Option<bool> {
        objects::reached(marker)
    }

    fn announces_launches(&self) -> bool {
        true
    }
}
