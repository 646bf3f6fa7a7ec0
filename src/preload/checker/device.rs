//! What the checker needs of a runtime, and the devices that it has been given.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};

use devsan_shadow::{Block, Damage, DeviceId, Gate, Marker, Memory, Pattern, Span};

use super::{is_exiting, state};
use crate::process::{self, Lock};
use crate::report::sink;

/// A runtime's status code.
pub trait Code: Copy {
    /// For a call that is refused.
    const INVALID_ARGUMENT: Self;
    /// For an allocation that is made to fail.
    const OUT_OF_MEMORY: Self;

    fn is_out_of_memory(self) -> bool;
}

/// Why device work was not done.
#[derive(Clone, Debug)]
pub enum Trouble {
    /// The driver or its context is no more, and the program hears of that by itself.
    Gone,
    /// The reason, for a warning. It should be the same text each time.
    Failed(String),
}

/// One GPU, as seen through one context.
///
/// Any thread may call these at any time until [`shut_down`](super::shut_down), inside the
/// re-entry guard and with no lock held. None may wait for work of the program's, which might be
/// waiting for the host. Pinned host memory is never passed to `fill` or `read`.
pub trait Device: Send + Sync {
    /// For messages.
    fn runtime(&self) -> &'static str;

    /// Writes `pattern` to exactly these bytes, ahead of all that is submitted later.
    fn fill(&self, spans: &[Span], pattern: Pattern) -> Result<(), Trouble>;

    /// Reads the spans into `bytes`, one after the other.
    fn read(&self, spans: &[Span], bytes: &mut [u8]) -> Result<(), Trouble>;

    /// Gives a block that was held in quarantine back to the driver.
    fn release(&self, block: Block);

    /// The allocation that the driver itself sees at `address`, whoever made it.
    fn allocation_at(&self, address: u64) -> Option<Span>;

    /// `Some(false)` only if the runtime confirms that `marker` lies ahead.
    fn reached(&self, marker: Marker) -> Option<bool>;

    /// Whether every span holds the canary, for a device that can tell without a `read`.
    fn surely_intact(&self, _spans: &[Span]) -> bool {
        false
    }

    /// `false` while `block` must be left alone: its canary is still on its way, say.
    fn can_touch(&self, _block: Block) -> bool {
        true
    }

    /// Whether every kernel is announced to the checker before it starts. Then canaries can wait
    /// for the next launch, and go in batches.
    fn announces_launches(&self) -> bool {
        false
    }
}

/// The result of the canary's round trip.
mod canary {
    pub const UNTESTED: u8 = 0;
    pub const WORKS: u8 = 1;
    pub const BROKEN: u8 = 2;
}

pub(super) struct Attached {
    pub id: DeviceId,
    pub context: u64,
    pub gpu: u64,
    /// To be entered for every use of `device`.
    pub gate: Gate,
    pub device: Arc<dyn Device>,
    /// It is a forked child's copy, whose queues and threads stayed with the parent.
    pub inherited: bool,
    pub lost: AtomicBool,
    canary: AtomicU8,
}

/// The device for a GPU in a context, made on first use. Both numbers are the runtime's own names,
/// and must differ from other runtimes': handles that are addresses do. `make` should do no device
/// work, as threads that race here keep only one result.
pub fn attach(context: u64, gpu: u64, make: impl FnOnce() -> Arc<dyn Device>) -> DeviceId {
    let find = |devices: &[Arc<Attached>]| {
        devices
            .iter()
            .find(|it| (it.context, it.gpu) == (context, gpu))
            .map(|it| it.id)
    };
    if let Some(id) = find(&state().devices) {
        return id;
    }
    let device = make();
    first_of_its_runtime(device.runtime());
    let mut state = state();
    find(&state.devices).unwrap_or_else(|| {
        let id = state.shadow.attach(context, gpu);
        state
            .devices
            .push(Arc::new(Attached::new(id, context, gpu, device.clone())));
        id
    })
}

fn first_of_its_runtime(runtime: &'static str) {
    static SEEN: Lock<Vec<&str>> = Lock::new(Vec::new());
    let mut seen = SEEN.lock();
    if !seen.contains(&runtime) {
        seen.push(runtime);
        drop(seen);
        process::at_exit_before_driver();
        sink::note(format_args!("checking {runtime}"));
    }
}

/// `None` once the device has been shut down.
pub(super) fn attached(id: DeviceId) -> Option<Arc<Attached>> {
    state().devices.iter().find(|it| it.id == id).cloned()
}

/// Runs `work`, unless the device has been shut down. It will not be until `work` returns.
pub(super) fn with_device<T>(id: DeviceId, work: impl FnOnce(&Attached) -> T) -> Option<T> {
    let attached = attached(id)?;
    let _pass = attached.gate.enter()?;
    Some(work(&attached))
}

/// The allocation that any running driver sees at `address`.
pub(super) fn allocation_at(address: u64) -> Option<Span> {
    let devices = state().devices.clone();
    devices.iter().filter(|it| !it.inherited).find_map(|it| {
        let _pass = it.gate.enter()?;
        it.device.allocation_at(address)
    })
}

impl Attached {
    fn new(id: DeviceId, context: u64, gpu: u64, device: Arc<dyn Device>) -> Self {
        let (gate, lost, canary) = Default::default();
        Self {
            id,
            context,
            gpu,
            gate,
            device,
            inherited: false,
            lost,
            canary,
        }
    }

    /// With a new gate: threads that were inside the old one do not exist in the child.
    pub fn for_child(&self) -> Self {
        Self {
            inherited: true,
            ..Self::new(self.id, self.context, self.gpu, self.device.clone())
        }
    }

    /// Whether canaries can be written and read in this kind of memory now.
    pub fn can_guard(&self, memory: Memory) -> bool {
        let works = memory == Memory::Host || self.canary.load(Relaxed) != canary::BROKEN;
        works && !self.inherited && !self.lost.load(Relaxed) && !is_exiting()
    }

    /// The first time, proves on `redzone` that what is filled reads back. Some drivers accept
    /// commands and run none, and would make every buffer look overrun.
    pub fn passes_round_trip(&self, memory: Memory, redzone: Span) -> bool {
        if memory == Memory::Host || self.canary.load(Relaxed) != canary::UNTESTED {
            return self.can_guard(memory);
        }
        let mut bytes = vec![0; redzone.len.min(64) as usize];
        let span = Span::new(redzone.start, bytes.len() as u64);
        let device = &self.device;
        let trip = device
            .fill(&[span], Pattern::CANARY)
            .and_then(|()| device.read(&[span], &mut bytes));
        if !self.succeeded(trip) {
            return false;
        }
        let works = Damage::find(span.start, &bytes).is_none();
        self.canary
            .store(if works { canary::WORKS } else { canary::BROKEN }, Relaxed);
        if !works {
            sink::warn(format_args!(
                "a canary written to a {} device did not read back, so writes to its redzones and \
                 freed buffers are not checked; all other checks go on",
                device.runtime()
            ));
        }
        works
    }

    pub fn fill(&self, memory: Memory, spans: &[Span], pattern: Pattern) -> bool {
        if memory != Memory::Host {
            return self.succeeded(self.device.fill(spans, pattern));
        }
        // SAFETY: the spans are in pinned host memory that the caller keeps allocated, and that
        // the program has no right to use at this time.
        unsafe { fill_host(spans, pattern) };
        true
    }

    pub fn read(&self, memory: Memory, spans: &[Span], bytes: &mut [u8]) -> bool {
        if memory != Memory::Host {
            return self.succeeded(self.device.read(spans, bytes));
        }
        // SAFETY: the spans are in pinned host memory that the caller keeps allocated.
        unsafe { read_host(spans, bytes) };
        true
    }

    pub fn succeeded(&self, work: Result<(), Trouble>) -> bool {
        if let Err(Trouble::Failed(why)) = &work {
            let runtime = self.device.runtime();
            sink::warn(format_args!(
                "some redzones of {runtime} buffers are not checked: {why}"
            ));
        }
        work.is_ok()
    }
}

/// [`Device::fill`], for memory that the host can reach.
///
/// # Safety
/// The spans must be writable, and not in use.
pub unsafe fn fill_host(spans: &[Span], pattern: Pattern) {
    for &span in spans {
        // SAFETY: the caller's promise.
        let bytes = unsafe { std::slice::from_raw_parts_mut(span.start as _, span.len as _) };
        pattern.write(span.start, bytes);
    }
}

/// [`Device::read`], likewise.
///
/// # Safety
/// The spans must be readable.
pub unsafe fn read_host(spans: &[Span], mut bytes: &mut [u8]) {
    for span in spans {
        let into = bytes.split_off_mut(..span.len as usize);
        let into = into.expect("room for every span");
        // SAFETY: the caller's promise.
        unsafe { std::ptr::copy_nonoverlapping(span.start as _, into.as_mut_ptr(), into.len()) };
    }
}
