//! Level Zero's side of [`VirtualMemory`].

use std::sync::OnceLock;

use devsan_shadow::Span;

use super::abi::{self, Handle, MemoryProperties, PhysicalDesc, Status, Tagged};
use super::virtual_memory::*;
use super::{LOADER, device, hardware};
use crate::checker::{Code, Paging, VirtualMemory, output};
use crate::report::sink;
use crate::sys::library::imports;
use crate::sys::{In, Out};

imports! { in LOADER;
    fn zeVirtualMemQueryPageSize(context: Handle, gpu: Handle, size: u64, out: Out<u64>) -> Status;
}

/// That of the largest type of a kernel, which is all that the specification promises.
const PROMISED_ALIGNMENT: u64 = 128;

pub struct Mapper {
    context: Handle,
    gpu: Handle,
    total: OnceLock<Option<u64>>,
    has_distant_peer: OnceLock<bool>,
}

impl Mapper {
    pub fn new(context: Handle, gpu: Handle) -> Self {
        Self {
            context,
            gpu,
            total: OnceLock::new(),
            has_distant_peer: OnceLock::new(),
        }
    }

    pub fn total_memory(&self) -> Option<u64> {
        let empty = MemoryProperties {
            flags: 0,
            clock: 0,
            width: 0,
            size: 0,
            name: [0; 256],
        };
        let mut all = [Tagged::new(abi::MEMORY_PROPERTIES, empty); 8];
        // SAFETY: the handle is a GPU's, and there is room for so many.
        let status = unsafe {
            device::zeDeviceGetMemoryProperties(self.gpu, Out::to(&mut 8), Out::to_all(&mut all))
        };
        status
            .is_ok()
            .then(|| all.iter().map(|memory| memory.fields.size).sum())
    }

    fn warn_if_nothing_faults(&self) {
        if hardware::has_scratch_page(self.gpu) {
            sink::warn(
                "guard pages may catch nothing: most Intel GPUs before Xe2 do not fault at an \
                 unmapped address; NEOReadDebugKeys=1 DisableScratchPages=1 changes that, but not \
                 with the upstream i915 driver",
            );
        }
    }
}

impl VirtualMemory for Mapper {
    fn paging(&self, size: u64) -> Option<Paging> {
        let first_use = || {
            self.warn_if_nothing_faults();
            self.total_memory()
        };
        let total = (*self.total.get_or_init(first_use))?;
        let granule = |size| {
            // SAFETY: the context is running.
            output(|out| unsafe { zeVirtualMemQueryPageSize(self.context, self.gpu, size, out) })
                .ok()
        };
        // The granule grows with the mapping, which is larger than the buffer.
        let granule = granule(size.saturating_add(granule(size)?.saturating_mul(2)))?;
        granule.is_power_of_two().then_some(Paging {
            granule,
            align: PROMISED_ALIGNMENT,
            total,
        })
    }

    /// Intel's driver gives a mapping another address on another card, and never drops it there.
    fn obstacle(&self) -> Option<&'static str> {
        let has_distant_peer = self
            .has_distant_peer
            .get_or_init(|| hardware::has_peer_on_other_card(self.gpu));
        has_distant_peer.then_some("a GPU on another card would see them at other addresses")
    }

    fn reserve(&self, len: u64) -> Option<u64> {
        // SAFETY: the driver picks the addresses.
        output(|out| unsafe { zeVirtualMemReserve(self.context, 0, len, out) }).ok()
    }

    fn unreserve(&self, reservation: Span) {
        // SAFETY: the reservation is devsan's, and has no mapping.
        unsafe { zeVirtualMemFree(self.context, reservation.start, reservation.len) };
    }

    fn map(&self, span: Span) -> Option<u64> {
        let desc = Tagged::new(
            abi::PHYSICAL_DESC,
            PhysicalDesc {
                flags: 0,
                size: span.len,
            },
        );
        // SAFETY: the context is running, and the span is in a reservation of devsan's.
        unsafe {
            let handle =
                output(|out| zePhysicalMemCreate(self.context, self.gpu, In::to(&desc), out))
                    .ok()?;
            if !zeVirtualMemMap(
                self.context,
                span.start,
                span.len,
                handle,
                0,
                abi::READ_WRITE,
            )
            .is_ok()
            {
                // Intel's driver keeps its record of a mapping that it could not make resident.
                self.unmap(span, handle);
                return None;
            }
            Some(handle)
        }
    }

    fn unmap(&self, span: Span, handle: u64) {
        // SAFETY: both are from `map`, and nothing uses them.
        unsafe {
            zeVirtualMemUnmap(self.context, span.start, span.len);
            zePhysicalMemDestroy(self.context, handle);
        }
    }

    fn is_stalled(&self) -> bool {
        device::is_stalled(self.context)
    }
}
