//! HIP's side of [`VirtualMemory`], from HIP 6 on.

use std::sync::{Arc, OnceLock};

use devsan_shadow::Span;

use super::abi::*;
use super::memory::{apart_from_captures, hipMalloc};
use super::status::hipGetDeviceCount;
use super::virtual_memory::*;
use super::{HIP, context};
use crate::checker::{Code, Device, Paging, VirtualMemory, output};
use crate::runtime::hsa;
use crate::sys::Out;
use crate::sys::library::imports;

imports! { in HIP;
    fn hipDeviceTotalMem(bytes: Out<u64>, ordinal: Ordinal) -> Status;
    fn hipDeviceCanAccessPeer(can: Out<i32>, ordinal: Ordinal, peer: Ordinal) -> Status;
    fn hipMemGetAllocationGranularity(granule: Out<u64>, properties: &AllocationProperties, which: u32) -> Status;
    fn hipMemSetAccess(start: Pointer, size: u64, access: &Access, count: usize) -> Status;
}

/// That of `cudaMalloc`, which programs for both count on.
const PROMISED_ALIGNMENT: u64 = 256;

pub struct Mapper {
    ordinal: Ordinal,
    ready: OnceLock<Option<(Paging, Arc<dyn Device>)>>,
}

impl Mapper {
    pub fn new(ordinal: Ordinal) -> Self {
        Self {
            ordinal,
            ready: OnceLock::new(),
        }
    }

    /// The GPU as ROCr drives it, once it may have mappings. ROCr does not say whose those are.
    pub fn beneath(&self) -> Option<Arc<dyn Device>> {
        Some(self.ready.get()?.as_ref()?.1.clone())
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

    fn survey(&self) -> Result<(Paging, Arc<dyn Device>), Status> {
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
        Ok((paging, gpu.ok_or(NOT_SUPPORTED)?))
    }

    /// Opens a mapping to this GPU, and to every peer that the program could open a buffer to.
    fn open(&self, span: Span) -> Result<(), Status> {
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
}

impl VirtualMemory for Mapper {
    fn paging(&self, _size: u64) -> Option<Paging> {
        let ready = self.ready.get_or_init(|| self.calls(|| self.survey()));
        Some(ready.as_ref()?.0)
    }

    fn reserve(&self, len: u64) -> Option<u64> {
        // SAFETY: HIP picks the addresses.
        self.calls(|| output(|out| unsafe { hipMemAddressReserve(out, len, 0, 0, 0) }))
    }

    fn unreserve(&self, reservation: Span) {
        // SAFETY: the reservation is devsan's, and has no mapping.
        self.calls(|| unsafe { hipMemAddressFree(reservation.start, reservation.len) }.result());
    }

    fn map(&self, span: Span) -> Option<u64> {
        let properties = self.properties();
        // SAFETY: the properties outlive the call, and the span is in a reservation of devsan's.
        self.calls(|| unsafe {
            let handle =
                output(|out| hipMemCreate(out, span.len, &raw const properties as Pointer, 0))?;
            let mapped = hipMemMap(span.start, span.len, 0, handle, 0).result();
            mapped.inspect_err(|_| _ = hipMemRelease(handle))?;
            self.open(span).inspect_err(|_| self.unmap(span, handle))?;
            Ok(handle)
        })
    }

    fn unmap(&self, span: Span, handle: u64) {
        // SAFETY: both are from `map`, and nothing uses them.
        self.calls(|| unsafe {
            hipMemUnmap(span.start, span.len);
            hipMemRelease(handle).result()
        });
    }
}
