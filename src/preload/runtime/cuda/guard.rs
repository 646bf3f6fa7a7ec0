//! CUDA's side of [`VirtualMemory`]. None of these calls needs a context, or waits.

use std::sync::OnceLock;

use devsan_shadow::Span;

use super::abi::*;
use super::driver::attribute;
use super::virtual_memory::{cuMemAddressFree, cuMemAddressReserve};
use crate::checker::{Paging, VirtualMemory, output};
use crate::report::sink;
use crate::runtime::cuda_like::{Dialect, guard};

pub struct Mapper {
    pub ordinal: Ordinal,
    paging: OnceLock<Option<Paging>>,
}

impl Mapper {
    pub fn new(ordinal: Ordinal) -> Self {
        Self {
            ordinal,
            paging: OnceLock::new(),
        }
    }
}

/// Drivers before CUDA 12.3 do not say.
fn is_under_mps(ordinal: Ordinal) -> bool {
    let is_configured = || std::env::var_os("CUDA_MPS_PIPE_DIRECTORY").is_some();
    attribute(ordinal, DEVICE_ATTRIBUTE_MPS_ENABLED)
        .map_or_else(is_configured, |is_enabled| is_enabled == 1)
}

impl VirtualMemory for Mapper {
    fn paging(&self, _size: u64) -> Option<Paging> {
        *self.paging.get_or_init(|| {
            if is_under_mps(self.ordinal) {
                sink::warn("this GPU is shared through MPS, so a fault at a guard page ends its other clients too");
            }
            guard::paging::<Status>(self.ordinal)
        })
    }

    fn obstacle(&self) -> Option<&'static str> {
        None
    }

    fn reserve(&self, len: u64) -> Option<u64> {
        Status::apart_from_captures(|| {
            // SAFETY: the driver picks the addresses.
            output(|out| unsafe { cuMemAddressReserve(out, len, 0, 0, 0) })
        })
        .ok()
    }

    fn unreserve(&self, reservation: Span) {
        // SAFETY: the reservation is devsan's, and has no mapping.
        Status::apart_from_captures(|| unsafe {
            cuMemAddressFree(reservation.start, reservation.len)
        });
    }

    fn map(&self, span: Span) -> Option<u64> {
        // SAFETY: the span is in a new reservation of devsan's.
        Status::apart_from_captures(|| unsafe {
            guard::map::<Status>(self.ordinal, span, || Ok(()))
        })
        .ok()
    }

    fn unmap(&self, span: Span, handle: u64) {
        // SAFETY: both are from `map`, and nothing uses them.
        Status::apart_from_captures(|| unsafe { guard::unmap::<Status>(span, handle) });
    }

    fn is_stalled(&self) -> bool {
        false
    }
}
