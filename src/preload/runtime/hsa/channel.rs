//! What devsan keeps for its own copies on one GPU, and the search for a queue that moves.
//!
//! devsan shares ROCr's copy queues, where a copy that waits for a signal blocks all those behind it. After
//! such a copy, it uses a queue only once a probe has passed through it. Reads avoid the upload queue,
//! which on an MI200 may only copy from the host.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::abi::*;
use super::{copy, driver, event, memory, query};
use crate::checker::{Code, DeviceError, output};
use crate::sys::{In, Out};

/// The pinned memory that copies go through, for each GPU.
pub const STAGING: u64 = 256 << 10;
/// How many copies are under way at once. Each has a signal: without PCIe atomics, a signal cannot
/// count several.
pub const IN_FLIGHT: usize = 8;
/// How long a queue may take before it counts as blocked.
pub const TRANSFER_TIMEOUT: Duration = Duration::from_secs(2);
/// How long one queue is given before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(1);

/// Where pinned memory comes from.
#[derive(Clone, Copy)]
pub struct HostMemory {
    pub cpu: Handle,
    pub pool: Handle,
}

impl HostMemory {
    pub fn allocate(self, size: u64, for_gpus: &[Handle]) -> Result<Pointer, Status> {
        let mut address = 0;
        // SAFETY: the pool and the agents are this session's, and the list has that length.
        unsafe {
            memory::hsa_amd_memory_pool_allocate(self.pool, size, 0, Out::to(&mut address))
                .result()?;
            if !for_gpus.is_empty() {
                let (count, gpus) = (for_gpus.len() as u32, In::from_raw(for_gpus.as_ptr()));
                let allowed = query::hsa_amd_agents_allow_access(count, gpus, 0, address).result();
                allowed.inspect_err(|_| memory::release(address))?;
            }
        }
        Ok(address)
    }
}

/// A destination, a source and a size.
type Transfer = (Pointer, Pointer, u64);

pub fn blocked() -> DeviceError {
    DeviceError::Failed("every copy queue of a GPU was waiting for a signal".into())
}

/// The agents that a copy names choose its queue, wherever the memory is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Upload,
    Download,
    /// The queue of blocking copies, and of large ones within the GPU.
    Compute,
}

impl Route {
    pub const FOR_WRITES: &[Self] = &[Self::Upload, Self::Download, Self::Compute];
    /// On an MI200, a fault in the hardware confines the upload engine to copies from the host.
    pub const FOR_READS: &[Self] = &[Self::Download, Self::Compute];
}

/// What is known of one queue.
#[derive(Default)]
struct Survey {
    /// It was empty after this many gated copies.
    clear_at: u64,
    probe: Option<Probe>,
}

#[derive(Clone, Copy)]
struct Probe {
    signal: Handle,
    gated: u64,
    sent: Instant,
}

pub struct Channel {
    host: HostMemory,
    gpu: Handle,
    /// A block may be a mapping, which `hsa_memory_copy` cannot reach.
    has_mappings: bool,
    pub staging: Pointer,
    signals: Vec<Handle>,
    surveys: [Survey; 3],
    /// For probes to copy within. One that is held up may run at any later time.
    scratch: Option<Pointer>,
}

fn new_signal() -> Result<Handle, Status> {
    // SAFETY: with no consumers, the list of them is not read.
    output(|out| unsafe { driver::hsa_signal_create(1, 0, 0, out) })
}

fn destroy_signal(signal: Handle) {
    // SAFETY: it is devsan's own, and no copy names it any more.
    unsafe { event::hsa_signal_destroy(signal) };
}

/// Waits for so many ticks of ROCr's clock at most.
fn has_fired(signal: Handle, ticks: u64) -> bool {
    // SAFETY: the signal is devsan's own.
    unsafe {
        event::hsa_signal_wait_scacquire(signal, SIGNAL_CONDITION_LT, 1, ticks, WAIT_STATE_BLOCKED)
            < 1
    }
}

/// Starts a copy of any size in the compute queue. Unlike `hsa_memory_copy`, which takes a mapping
/// for the host's memory at that address, this does not ask whose the two sides are.
fn start_on_compute_queue(
    gpu: Handle,
    (dst, src, size): Transfer,
    done: Handle,
) -> Result<(), Status> {
    // SAFETY: the signal is devsan's own and idle, and the GPU can reach both sides. Within one
    // GPU, the engine is used only if it is forced.
    unsafe {
        driver::hsa_amd_memory_async_copy_on_engine(
            dst,
            gpu,
            src,
            gpu,
            size,
            0,
            0,
            done,
            AMD_SDMA_ENGINE_0,
            false,
        )
    }
    .result()
}

/// A blocking copy between any two places that the GPU can reach.
pub fn copy_now(gpu: Handle, copy: Transfer) -> Result<(), Status> {
    let done = new_signal()?;
    let started = start_on_compute_queue(gpu, copy, done);
    while started.is_ok() && !has_fired(done, u64::MAX) {}
    destroy_signal(done);
    started
}

/// From this size on, a copy within a GPU takes the compute queue.
fn compute_threshold() -> u64 {
    let chosen = std::env::var("HSA_FORCE_SDMA_SIZE")
        .ok()
        .and_then(|text| text.parse().ok());
    chosen.unwrap_or(0).max(1 << 20)
}

impl Channel {
    pub fn open(host: HostMemory, gpu: Handle) -> Result<Self, Status> {
        let staging = host.allocate(STAGING, &[gpu])?;
        let surveys = std::array::from_fn(|_| Survey::default());
        Ok(Self {
            host,
            gpu,
            has_mappings: driver::can_map(),
            staging,
            signals: Vec::new(),
            surveys,
            scratch: None,
        })
    }

    pub fn close(self) {
        memory::release(self.staging);
        self.signals.into_iter().for_each(destroy_signal);
        let probes = self
            .surveys
            .iter()
            .filter_map(|survey| Some(survey.probe?.signal));
        let (finished, held_up): (Vec<_>, Vec<_>) =
            probes.partition(|&signal| has_fired(signal, 0));
        finished.into_iter().for_each(destroy_signal);
        if held_up.is_empty()
            && let Some(scratch) = self.scratch
        {
            memory::release(scratch);
        }
    }

    pub fn staged(&mut self) -> &mut [u8] {
        // SAFETY: the channel owns this host memory, and `run` leaves no copy under way.
        unsafe { std::slice::from_raw_parts_mut(self.staging as *mut u8, STAGING as usize) }
    }

    /// Makes copies, and waits for them.
    pub fn run(
        &mut self,
        route: Route,
        mut copies: impl Iterator<Item = Transfer>,
        faulted: &AtomicBool,
    ) -> Result<(), DeviceError> {
        if route == Route::Compute && !self.has_mappings {
            // SAFETY: each side is the staging area, or a block that the checker keeps allocated.
            let copy = |(dst, src, size)| unsafe { copy::hsa_memory_copy(dst, src, size) }.result();
            return Ok(copies.try_for_each(copy)?);
        }
        let mut started = 0;
        let outcome: Result<(), Status> = copies.try_for_each(|copy| {
            if started == self.signals.len() {
                self.signals.push(new_signal()?);
            }
            self.start(route, copy, self.signals[started])?;
            started += 1;
            Ok(())
        });
        for &signal in &self.signals[..started] {
            while !has_fired(signal, 10_000_000) {
                if faulted.load(Relaxed) {
                    return Err(DeviceError::Gone);
                }
            }
        }
        Ok(outcome?)
    }

    fn start(
        &self,
        route: Route,
        copy @ (dst, src, size): Transfer,
        done: Handle,
    ) -> Result<(), Status> {
        // SAFETY: the signal is devsan's own and idle.
        unsafe { event::hsa_signal_store_relaxed(done, 1) };
        let (to, from) = match route {
            Route::Upload => (self.gpu, self.host.cpu),
            Route::Download => (self.host.cpu, self.gpu),
            Route::Compute if self.has_mappings => {
                return start_on_compute_queue(self.gpu, copy, done);
            }
            Route::Compute => (self.gpu, self.gpu),
        };
        // SAFETY: the signal is devsan's own, and the GPU can reach both sides.
        unsafe { driver::hsa_amd_memory_async_copy(dst, to, src, from, size, 0, 0, done) }.result()
    }

    /// The first of `routes` whose queue holds none of the program's first `gated` gated copies.
    pub fn clear_route(&mut self, routes: &[Route], gated: u64) -> Result<Route, DeviceError> {
        let started = Instant::now();
        loop {
            for (turn, &route) in (0..).zip(routes) {
                let may_probe = started.elapsed() >= HEAD_START * turn;
                if self.is_clear(route, gated) {
                    return Ok(route);
                } else if may_probe && self.surveys[route as usize].probe.is_none() {
                    self.send_probe(route, gated)?;
                }
            }
            let is_overdue = |survey: &Survey| {
                survey
                    .probe
                    .is_some_and(|probe| probe.sent.elapsed() > TRANSFER_TIMEOUT)
            };
            if routes
                .iter()
                .map(|&route| &self.surveys[route as usize])
                .all(is_overdue)
            {
                return Err(blocked());
            }
            std::thread::sleep(started.elapsed() / 8);
        }
    }

    fn is_clear(&mut self, route: Route, gated: u64) -> bool {
        let survey = &mut self.surveys[route as usize];
        if let Some(probe) = survey.probe.take_if(|probe| has_fired(probe.signal, 0)) {
            survey.clear_at = probe.gated;
            destroy_signal(probe.signal);
        }
        survey.clear_at == gated
    }

    fn send_probe(&mut self, route: Route, gated: u64) -> Result<(), Status> {
        let half = compute_threshold();
        let scratch = match self.scratch {
            Some(scratch) => scratch,
            None => *self
                .scratch
                .insert(self.host.allocate(2 * half, &[self.gpu])?),
        };
        let size = if route == Route::Compute { half } else { 4 };
        let (signal, sent) = (new_signal()?, Instant::now());
        let started = self.start(route, (scratch + half, scratch, size), signal);
        started.inspect_err(|_| destroy_signal(signal))?;
        self.surveys[route as usize].probe = Some(Probe {
            signal,
            gated,
            sent,
        });
        Ok(())
    }
}
