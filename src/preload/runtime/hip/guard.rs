//! HIP's side of [`VirtualMemory`], from HIP 6 on.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use devsan_shadow::Span;

use super::abi::*;
use super::event::{hipEventDestroy, hipEventQuery, hipEventRecord};
use super::memory::{apart_from_captures, hipMalloc};
use super::status::hipGetDeviceCount;
use super::virtual_memory::*;
use super::{HIP, context, stream};
use crate::checker::{Code, Device, Paging, VirtualMemory, output};
use crate::runtime::hsa::{self, gaps};
use crate::sys::Out;
use crate::sys::library::imports;

imports! { in HIP;
    fn hipEventCreate(event: Out<Handle>) -> Status;
    fn hipDeviceTotalMem(bytes: Out<u64>, ordinal: Ordinal) -> Status;
    fn hipDeviceCanAccessPeer(can: Out<i32>, ordinal: Ordinal, peer: Ordinal) -> Status;
    fn hipMemGetAllocationGranularity(granule: Out<u64>, properties: &AllocationProperties, which: u32) -> Status;
    fn hipMemSetAccess(start: Pointer, size: u64, access: &Access, count: usize) -> Status;
}

/// That of `cudaMalloc`, which programs for both count on.
const PROMISED_ALIGNMENT: u64 = 256;
/// How long the default stream may take before it counts as blocked.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
/// How long it is given after that, until it moves again.
const SECOND_CHANCE: Duration = Duration::from_millis(2);

pub struct Mapper {
    ordinal: Ordinal,
    ready: OnceLock<Option<Ready>>,
    was_blocked: AtomicBool,
}

struct Ready {
    paging: Paging,
    /// An ordinary buffer of this GPU. ROCr does not say whose a mapping is.
    sample: Pointer,
    beneath: Arc<dyn Device>,
}

impl Mapper {
    pub fn new(ordinal: Ordinal) -> Self {
        Self {
            ordinal,
            ready: OnceLock::new(),
            was_blocked: AtomicBool::new(false),
        }
    }

    fn ready(&self) -> Option<&Ready> {
        self.ready.get()?.as_ref()
    }

    /// The GPU as ROCr drives it, once it may have mappings.
    pub fn beneath(&self) -> Option<Arc<dyn Device>> {
        Some(self.ready()?.beneath.clone())
    }

    fn calls<T>(&self, calls: impl FnOnce() -> Result<T, Status>) -> Option<T> {
        apart_from_captures(|| context::on(self.ordinal, calls)).ok()
    }

    fn properties(&self) -> AllocationProperties {
        AllocationProperties {
            kind: ALLOCATION_PINNED,
            location_type: LOCATION_DEVICE,
            location: self.ordinal,
            ..AllocationProperties::default()
        }
    }

    fn survey(&self) -> Result<Ready, Status> {
        if context::major_version() < 6 {
            return Err(NOT_SUPPORTED);
        }
        // SAFETY: they only fill in integers. The sample is kept, as a free waits for every stream.
        let (granule, total, sample) = unsafe {
            (
                output(|out| {
                    hipMemGetAllocationGranularity(out, &self.properties(), GRANULARITY_MINIMUM)
                })?,
                output(|out| hipDeviceTotalMem(out, self.ordinal))?,
                output(|out| hipMalloc(out, 1))?,
            )
        };
        let gpu = hsa::device_at(sample).filter(|_| granule.is_power_of_two());
        let paging = Paging {
            granule,
            align: PROMISED_ALIGNMENT,
            total,
        };
        Ok(Ready {
            paging,
            sample,
            beneath: gpu.ok_or(NOT_SUPPORTED)?,
        })
    }

    /// Opens a mapping to all who could use an ordinary buffer: this GPU, its peers and perhaps the host.
    fn open(&self, span: Span) -> Result<(), Status> {
        self.ready()
            .and_then(|it| hsa::open_to_host(span, it.sample))
            .ok_or(NOT_SUPPORTED)?;
        // SAFETY: it only fills in an integer.
        let count = output(|out| unsafe { hipGetDeviceCount(out) })?;
        // SAFETY: likewise.
        let is_peer =
            |it| output(|out| unsafe { hipDeviceCanAccessPeer(out, it, self.ordinal) }) == Ok(1);
        let mut gpus = (0..count).filter(|&it| it == self.ordinal || is_peer(it));
        gpus.try_for_each(|location| {
            let access = Access {
                location_type: LOCATION_DEVICE,
                location,
                flags: ACCESS_READ_WRITE,
            };
            // SAFETY: the span is a mapping of devsan's, and there is one description.
            unsafe { hipMemSetAccess(span.start, span.len, &access, 1) }.result()
        })
    }

    fn back(&self, span: Span) -> Result<Handle, Status> {
        let properties = self.properties();
        // SAFETY: the properties outlive the call, and the span is a reservation of devsan's.
        unsafe {
            let handle =
                output(|out| hipMemCreate(out, span.len, &raw const properties as Pointer, 0))?;
            let opened = hipMemMap(span.start, span.len, 0, handle, 0)
                .result()
                .and_then(|()| {
                    self.open(span)
                        .inspect_err(|_| _ = hipMemUnmap(span.start, span.len))
                });
            opened.inspect_err(|_| _ = hipMemRelease(handle))?;
            Ok(handle)
        }
    }

    fn free_addresses(&self, span: Span) {
        // SAFETY: the reservation is devsan's, and has no mapping.
        self.calls(|| unsafe { hipMemAddressFree(span.start, span.len) }.result());
    }
}

/// Whether the default stream gets to its end in time.
fn default_stream_drains(timeout: Duration) -> Result<bool, Status> {
    let started = Instant::now();
    // SAFETY: the event is made and destroyed here.
    unsafe {
        let event = output(|out| hipEventCreate(out))?;
        hipEventRecord(event, 0);
        let is_busy = || hipEventQuery(event) == NOT_READY;
        while is_busy() && started.elapsed() < timeout {
            std::thread::sleep(started.elapsed() / 8);
        }
        let has_drained = !is_busy();
        hipEventDestroy(event);
        Ok(has_drained)
    }
}

impl VirtualMemory for Mapper {
    fn paging(&self, _size: u64) -> Option<Paging> {
        let ready = self.ready.get_or_init(|| self.calls(|| self.survey()));
        Some(ready.as_ref()?.paging)
    }

    /// HIP maps in the default stream and waits for it, perhaps behind work that this thread has
    /// yet to release.
    fn obstacle(&self) -> Option<&'static str> {
        let timeout = if self.was_blocked.load(Relaxed) {
            SECOND_CHANCE
        } else {
            DRAIN_TIMEOUT
        };
        // An event in the default stream would spoil a capture.
        let is_blocked =
            !stream::any_capture() && self.calls(|| default_stream_drains(timeout)) == Some(false);
        self.was_blocked.store(is_blocked, Relaxed);
        is_blocked.then_some("HIP maps memory in the default stream, which stayed busy")
    }

    fn reserve(&self, len: u64) -> Option<u64> {
        gaps::reserve(len)
    }

    fn unreserve(&self, reservation: Span) {
        gaps::unreserve(reservation);
    }

    fn map(&self, span: Span) -> Option<u64> {
        let take = || {
            self.calls(|| {
                // SAFETY: HIP takes the addresses only if they are free.
                output(|out| unsafe { hipMemAddressReserve(out, span.len, 0, span.start, 0) })
            })
        };
        gaps::hand_over(span, take, |other| self.free_addresses(other))?;
        self.calls(|| self.back(span).inspect_err(|_| self.free_addresses(span)))
    }

    fn unmap(&self, span: Span, handle: u64) {
        // SAFETY: both are from `map`, and nothing uses them.
        self.calls(|| unsafe {
            hipMemUnmap(span.start, span.len);
            hipMemRelease(handle).result()
        });
        self.free_addresses(span);
    }
}
