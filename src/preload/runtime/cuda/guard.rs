//! CUDA's side of [`VirtualMemory`]. None of these calls needs a context.

use std::sync::OnceLock;

use devsan_shadow::Span;

use super::abi::*;
use super::driver::*;
use super::memory::cuMemCreate;
use super::virtual_memory::{cuMemAddressFree, cuMemAddressReserve, cuMemMap, cuMemUnmap};
use crate::checker::{Code, Paging, VirtualMemory, output};

/// What the documentation of `cudaMalloc` promises.
const PROMISED_ALIGNMENT: u64 = 256;

pub struct Mapper {
    ordinal: i32,
    paging: OnceLock<Option<Paging>>,
}

impl Mapper {
    pub fn new(ordinal: i32) -> Self {
        Self {
            ordinal,
            paging: OnceLock::new(),
        }
    }

    fn properties(&self) -> AllocationProperties {
        AllocationProperties {
            kind: MEM_ALLOCATION_TYPE_PINNED,
            location_type: MEM_LOCATION_TYPE_DEVICE,
            location: self.ordinal,
            ..AllocationProperties::default()
        }
    }

    /// Opens a mapping to this GPU, and to every peer that the program could open a buffer to.
    fn open(&self, span: Span) -> Status {
        let open_to = |location| {
            let access = Access {
                location_type: MEM_LOCATION_TYPE_DEVICE,
                location,
                flags: MEM_ACCESS_FLAGS_PROT_READWRITE,
            };
            // SAFETY: the span is a mapping of devsan's, and there is one description.
            unsafe { cuMemSetAccess(span.start, span.len, &access, 1) }
        };
        // SAFETY: it only fills in an integer.
        let count = output(|out| unsafe { cuDeviceGetCount(out) }).unwrap_or(0);
        // SAFETY: likewise.
        let reaches =
            |peer| output(|out| unsafe { cuDeviceCanAccessPeer(out, peer, self.ordinal) }) == Ok(1);
        let peers = (0..count).filter(|&peer| peer != self.ordinal && reaches(peer));
        Status::of(
            [self.ordinal]
                .into_iter()
                .chain(peers)
                .try_for_each(|it| open_to(it).result()),
        )
    }
}

impl VirtualMemory for Mapper {
    fn paging(&self, _size: u64) -> Option<Paging> {
        let ask = || {
            // SAFETY: it only fills in an integer.
            let granule = output(|out| unsafe {
                cuMemGetAllocationGranularity(
                    out,
                    &self.properties(),
                    MEM_ALLOC_GRANULARITY_MINIMUM,
                )
            });
            Some(Paging {
                granule: granule.ok().filter(|it| it.is_power_of_two())?,
                align: PROMISED_ALIGNMENT,
                // SAFETY: likewise.
                total: output(|out| unsafe { cuDeviceTotalMem_v2(out, self.ordinal) }).ok()?,
            })
        };
        *self.paging.get_or_init(ask)
    }

    fn reserve(&self, len: u64) -> Option<u64> {
        // SAFETY: the driver picks the addresses.
        apart_from_captures(|| output(|out| unsafe { cuMemAddressReserve(out, len, 0, 0, 0) })).ok()
    }

    fn unreserve(&self, reservation: Span) {
        // SAFETY: the reservation is devsan's, and has no mapping.
        apart_from_captures(|| unsafe { cuMemAddressFree(reservation.start, reservation.len) });
    }

    fn map(&self, span: Span) -> Option<u64> {
        let (properties, mut handle) = (self.properties(), 0);
        // SAFETY: the pointers are to locals, and the span is in a reservation of devsan's.
        apart_from_captures(|| unsafe {
            cuMemCreate(
                &raw mut handle as Pointer,
                span.len,
                &raw const properties as Pointer,
                0,
            )
            .result()
            .ok()?;
            if !cuMemMap(span.start, span.len, 0, handle, 0).is_ok() {
                cuMemRelease(handle);
                return None;
            }
            if !self.open(span).is_ok() {
                self.unmap(span, handle);
                return None;
            }
            Some(handle)
        })
    }

    fn unmap(&self, span: Span, handle: u64) {
        // SAFETY: both are from `map`, and nothing uses them.
        apart_from_captures(|| unsafe {
            cuMemUnmap(span.start, span.len);
            cuMemRelease(handle);
        });
    }
}
