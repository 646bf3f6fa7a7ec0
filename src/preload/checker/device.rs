//! What the checker needs of a runtime, and the devices that it has been given.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use devsan_shadow::{
    Block, Damage, DeviceId, Footprint, Gate, Lane, Marker, Memory, Pattern, Place, Span,
};

use super::{Checker, Streams, VirtualMemory};
use crate::sys::lock::assert_none_held;
use crate::sys::{is_readable, with_large_stack};

/// Why device work was not done.
#[derive(Clone, Debug)]
pub enum DeviceError {
    /// The driver or its context is no more, and the program hears of that by itself.
    Gone,
    /// The GPU has faulted, for this reason. The program may never make a call that tells it so.
    Faulted(&'static str),
    /// The reason, for a warning. It should be the same text each time.
    Failed(String),
}

/// What a runtime says of a marker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Progress {
    Reached,
    /// The steps before it are unfinished.
    Ahead,
    /// It is not reached, but perhaps for the sake of other work than those steps.
    Delayed,
    #[default]
    Unknown,
}

impl Progress {
    pub fn of(is_reached: Option<bool>) -> Self {
        match is_reached {
            Some(true) => Self::Reached,
            Some(false) => Self::Ahead,
            None => Self::Unknown,
        }
    }
}

/// For which memory a driver has no way to take a block back but after every stream has finished.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReleaseWaits {
    Never,
    /// For pinned and managed memory.
    UnlessOnDevice,
    Always,
}

impl ReleaseWaits {
    pub(super) fn for_memory(self, memory: Memory) -> bool {
        self == Self::Always || (self == Self::UnlessOnDevice && memory != Memory::Device)
    }
}

/// What holds for a [`Device`] all its life.
#[derive(Clone, Copy)]
pub struct Capabilities {
    /// For messages.
    pub runtime: &'static str,
    /// Every kernel passes [`Checker::prepare`] before it starts.
    pub announces_launches: bool,
    pub release_waits: ReleaseWaits,
    pub footprint: Footprint,
    /// An export gives a descriptor of the block, which others may map with no call of the runtime.
    pub exports_descriptors: bool,
    /// `trace_faults` has an effect.
    pub traces_faults: bool,
}

/// One GPU, as seen through one context. Nearly nothing here has a default, so that each runtime has to
/// state what is true of it.
///
/// Any thread may call these at any time until [`Checker::shut_down`], inside the re-entry guard
/// and with no lock held. None may wait for work of the program's, which might be waiting for the
/// host, unless it is told that it may. Pinned host memory is never passed to `fill` or `read`.
pub trait Device: Send + Sync {
    fn capabilities(&self) -> Capabilities;

    /// Writes `pattern` to exactly these bytes, ahead of all that is submitted later.
    ///
    /// # Safety
    /// The spans must lie in blocks of this device that stay allocated, and that the program has no
    /// right to use there at this time.
    unsafe fn fill(&self, spans: &[Span], pattern: Pattern) -> Result<(), DeviceError>;

    /// Reads the spans into `bytes`, one after the other.
    ///
    /// # Safety
    /// The spans must lie in blocks of this device that stay allocated.
    unsafe fn read(&self, spans: &[Span], bytes: &mut [u8]) -> Result<(), DeviceError>;

    /// Whether every span holds the canary, if the device can tell without a `read`.
    ///
    /// # Safety
    /// The spans must lie in blocks of this device that stay allocated.
    unsafe fn surely_intact(&self, spans: &[Span]) -> bool;

    /// Gives blocks that no work is using back to the driver. Unless it `may_wait`, they are only
    /// those that [`Capabilities::release_waits`] allows. `false` if it can take none of them now.
    fn release(&self, blocks: &[Block], may_wait: bool) -> bool;

    /// The allocation that the driver itself sees at `address`, whoever made it.
    fn allocation_at(&self, address: u64) -> Option<Span>;

    /// The bytes of memory that the GPU has.
    fn total_memory(&self) -> Option<u64>;

    /// How many of those bytes are free. Only a device whose releases may wait need know.
    fn free_memory(&self) -> Option<u64>;

    /// The program cannot destroy `marker` meanwhile, as the checker has a [loan](super::loans) of it.
    fn progress(&self, marker: Marker) -> Progress;

    /// Whether a finding may rest on `marker` not having been reached.
    fn is_surely_ahead(&self, marker: Marker) -> bool;

    /// A few bytes of devsan's own that `fill` and `read` take. A device whose buffers migrate has them.
    fn scratch(&self) -> Option<Span>;

    /// For a lane whose `progress` is unknown, another way to ask whether it has done what it has
    /// now. Only the thread that has just submitted to it calls this.
    fn probe(&self, lane: Lane) -> Option<Box<dyn Fn() -> Progress>>;

    /// The reason, if the GPU has faulted and its runtime tells that only to those who ask.
    fn fault(&self) -> Option<&'static str>;

    /// The reason and the address of a fault, where it knows more than its runtime's calls can tell. All the runtime's
    /// GPUs are lost by that one fault.
    fn details_of_fault(&self) -> Option<(String, Option<u64>)> {
        None
    }

    /// What the runtime knows of the kernel behind the fault that it has just told of.
    fn culprit(&self) -> Option<devsan_shadow::Culprit>;

    /// `false` once its memory has gone, which a runtime may only tell after the fact.
    fn is_alive(&self) -> bool;

    /// `None` if the runtime has no stream-ordered memory.
    fn streams(&self) -> Option<&dyn Streams>;

    /// `None` if its buffers cannot have guard pages.
    fn virtual_memory(&self) -> Option<&dyn VirtualMemory>;
}

pub(super) struct Attached {
    pub id: DeviceId,
    pub place: Place,
    /// To be entered for every use of `device`.
    pub gate: Gate,
    pub device: Arc<dyn Device>,
    pub capabilities: Capabilities,
    /// It is a forked child's copy, whose queues and threads stayed with the parent.
    pub inherited: bool,
    pub lost: AtomicBool,
    /// Whether a canary that was written to it read back.
    keeps_canaries: OnceLock<bool>,
    total_memory: OnceLock<Option<u64>>,
}

impl Attached {
    fn new(
        id: DeviceId,
        place: Place,
        device: Arc<dyn Device>,
        capabilities: Capabilities,
    ) -> Self {
        Self {
            id,
            place,
            gate: Gate::default(),
            device,
            capabilities,
            inherited: false,
            lost: AtomicBool::new(false),
            keeps_canaries: OnceLock::new(),
            total_memory: OnceLock::new(),
        }
    }

    /// The copy for a forked child. It has a new gate, as the threads inside the old one do not exist there.
    pub fn for_child(&self) -> Self {
        Self {
            inherited: true,
            total_memory: OnceLock::from(self.total_memory.get().copied().flatten()),
            ..Self::new(self.id, self.place, self.device.clone(), self.capabilities)
        }
    }

    pub fn total_memory(&self) -> Option<u64> {
        *self
            .total_memory
            .get_or_init(|| self.enter(|| self.device.total_memory())?)
    }

    /// Runs `work`, unless the device has been shut down. It will not be until `work` returns.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        assert_none_held();
        let _pass = self.gate.enter()?;
        Some(with_large_stack(work))
    }
}

impl Checker {
    /// The device at a place, made on first use. `make` should do no device work, as threads that
    /// race here keep only one result.
    pub fn attach(&self, place: Place, make: impl FnOnce() -> Arc<dyn Device>) -> DeviceId {
        if let Some(&id) = self.state().places.get(&place) {
            return id;
        }
        let device = make();
        self.sink.attached();
        let capabilities = device.capabilities();
        let state = &mut *self.state();
        state
            .usage
            .runtimes
            .insert(place.gpu.0, capabilities.runtime);
        *state.places.entry(place).or_insert_with(|| {
            let id = state.shadow.attach(place, capabilities.footprint);
            state.devices.insert(
                id,
                Arc::new(Attached::new(id, place, device.clone(), capabilities)),
            );
            id
        })
    }

    /// `None` once the device has been shut down.
    pub(super) fn attached(&self, id: DeviceId) -> Option<Arc<Attached>> {
        self.state().devices.get(&id).cloned()
    }

    pub fn place_of(&self, id: DeviceId) -> Option<Place> {
        Some(self.state().devices.get(&id)?.place)
    }

    /// Whether devsan may do work of its own on the device.
    pub(super) fn is_usable(&self, attached: &Attached) -> bool {
        !attached.inherited
            && !attached.lost.load(Relaxed)
            && !self.is_exiting()
            && !self.has_panicked()
    }

    /// Whether canaries can be written and read in this kind of memory now. Guard pages play no part.
    pub(super) fn has_canaries(&self, attached: &Attached, memory: Memory) -> bool {
        let works = memory == Memory::Host || attached.keeps_canaries.get() != Some(&false);
        works && self.is_usable(attached) && attached.device.is_alive()
    }

    /// The allocation that any running driver sees at `address`.
    pub(super) fn allocation_at(&self, address: u64) -> Option<Span> {
        let devices: Vec<_> = self.state().devices.values().cloned().collect();
        let mut own = devices.iter().filter(|attached| !attached.inherited);
        own.find_map(|attached| attached.enter(|| attached.device.allocation_at(address))?)
    }

    pub(super) fn ask<T>(
        &self,
        device: DeviceId,
        question: impl FnOnce(&dyn Device) -> T,
    ) -> Option<T> {
        let attached = self.attached(device).filter(|_| !self.is_exiting())?;
        attached.enter(|| question(&*attached.device))
    }

    /// `None` if the marker is [out of date](Self::ask_about).
    pub(super) fn progress(&self, device: DeviceId, marker: Marker) -> Option<Progress> {
        self.ask_about(device, marker, |device| device.progress(marker))
    }

    pub(super) fn progress_of_lane(&self, lane: Lane) -> Option<Progress> {
        self.progress(lane.device, Marker::Idle(lane))
    }

    /// The first time, proves on `redzone` that what is filled reads back. Some drivers accept
    /// commands and run none, and would make every buffer look overrun.
    ///
    /// # Safety
    /// The redzone must lie in a block that stays allocated, and that the program has yet to be given.
    pub(super) unsafe fn passes_round_trip(&self, attached: &Attached, redzone: Span) -> bool {
        if let Some(&works) = attached.keeps_canaries.get() {
            return works;
        }
        let mut bytes = vec![0; redzone.len.min(64) as usize];
        let (spans, device) = (
            [Span::new(redzone.start, bytes.len() as u64)],
            &attached.device,
        );
        // SAFETY: the caller's promise.
        let trip = || unsafe {
            device
                .fill(&spans, Pattern::CANARY)
                .and_then(|()| device.read(&spans, &mut bytes))
        };
        if attached
            .enter(trip)
            .and_then(|trip| self.unless_failed(attached, trip))
            .is_none()
        {
            return false;
        }
        let works = Damage::find(redzone.start, &bytes).is_none();
        if attached.keeps_canaries.set(works).is_ok() && !works {
            self.warn(format_args!(
                "a canary written to a {} device did not read back, so writes to its redzones and \
                 freed buffers are not checked; all other checks go on",
                attached.capabilities.runtime
            ));
        }
        works
    }

    /// # Safety
    /// The spans must be devsan's to write, and the caller must be inside the gate.
    pub(super) unsafe fn fill_on(
        &self,
        attached: &Attached,
        memory: Memory,
        spans: &[Span],
        pattern: Pattern,
    ) -> bool {
        // SAFETY: the caller's promise, and the host can reach pinned memory.
        let done = unsafe {
            match memory {
                Memory::Host => write_host(spans, pattern),
                _ => attached.device.fill(spans, pattern),
            }
        };
        self.unless_failed(attached, done).is_some()
    }

    /// # Safety
    /// The spans must stay allocated, and the caller must be inside the gate.
    pub(super) unsafe fn read_on(
        &self,
        attached: &Attached,
        memory: Memory,
        spans: &[Span],
        bytes: &mut [u8],
    ) -> bool {
        // SAFETY: the caller's promise, and the host can reach pinned memory.
        let done = unsafe {
            match memory {
                Memory::Host => read_host(spans, bytes),
                _ => attached.device.read(spans, bytes),
            }
        };
        self.unless_failed(attached, done).is_some()
    }

    /// Says why devsan's own work on a device failed, if it did.
    pub(super) fn unless_failed<T>(
        &self,
        attached: &Attached,
        work: Result<T, DeviceError>,
    ) -> Option<T> {
        match &work {
            Ok(_) | Err(DeviceError::Gone) => {}
            Err(DeviceError::Faulted(reason)) => self.device_fault(None, attached.id, None, reason),
            Err(DeviceError::Failed(why)) => {
                let runtime = attached.capabilities.runtime;
                self.warn(format_args!(
                    "some redzones of {runtime} buffers are not checked: {why}"
                ));
            }
        }
        work.ok()
    }
}

/// The kind of memory to touch a block as. One that migrates is touched from the side that it is
/// on, so that it stays there: a system call cannot fetch it back from the device.
pub(super) fn whereabouts(block: Span, memory: Memory, migrates: bool) -> Memory {
    if migrates && is_readable(block.start) {
        Memory::Host
    } else {
        memory
    }
}

/// [`Device::fill`], for memory that the host can reach.
///
/// # Safety
/// The spans must be writable, and not in use.
pub unsafe fn write_host(spans: &[Span], pattern: Pattern) -> Result<(), DeviceError> {
    for &span in spans {
        // SAFETY: the caller's promise.
        let bytes = unsafe { std::slice::from_raw_parts_mut(span.start as _, span.len as _) };
        pattern.write(span.start, bytes);
    }
    Ok(())
}

/// [`Device::read`], for memory that the host can reach.
///
/// # Safety
/// The spans must be readable.
pub unsafe fn read_host(spans: &[Span], bytes: &mut [u8]) -> Result<(), DeviceError> {
    for (span, into) in split_for(spans.iter().copied(), bytes) {
        // SAFETY: the caller's promise.
        unsafe { std::ptr::copy_nonoverlapping(span.start as _, into.as_mut_ptr(), into.len()) };
    }
    Ok(())
}

/// Gives each span its part of the `bytes` of a [`Device::read`].
pub fn split_for(
    spans: impl Iterator<Item = Span>,
    mut bytes: &mut [u8],
) -> impl Iterator<Item = (Span, &mut [u8])> {
    spans.map(move |span| {
        (
            span,
            bytes
                .split_off_mut(..span.len as usize)
                .expect("room for every span"),
        )
    })
}
