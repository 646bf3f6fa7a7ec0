//! An agent, as the checker sees it.

use std::sync::Arc;

use devsan_shadow::{Block, Culprit, Lane, Marker, PAGE, Pattern, Span, footprint_in_slabs};

use super::abi::Handle;
use super::guard::Mapper;
use super::transfer::Transfers;
use super::{driver, event, launch, memory};
use crate::checker::{
    Capabilities, Device, DeviceError, Progress, ReleaseWaits, Streams, VirtualMemory,
};

pub struct Agent {
    pub handle: Handle,
    pub transfers: Arc<Transfers>,
    /// A GPU has one.
    pub mapper: Option<Arc<Mapper>>,
}

/// ROCr hands out whole pages of 2 MiB slabs.
pub fn footprint(len: u64) -> u64 {
    footprint_in_slabs(len, PAGE)
}

impl Device for Agent {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            runtime: "HSA",
            announces_launches: false,
            release_waits: ReleaseWaits::Never,
            footprint,
            exports_descriptors: false,
            traces_faults: false,
        }
    }

    unsafe fn fill(&self, spans: &[Span], pattern: Pattern) -> Result<(), DeviceError> {
        self.transfers.fill(self.handle, spans, pattern)
    }

    unsafe fn read(&self, spans: &[Span], bytes: &mut [u8]) -> Result<(), DeviceError> {
        self.transfers.read(self.handle, spans, bytes)
    }

    unsafe fn surely_intact(&self, _spans: &[Span]) -> bool {
        false
    }

    fn release(&self, blocks: &[Block], _may_wait: bool) -> bool {
        blocks
            .iter()
            .for_each(|block| memory::release(block.span.start));
        true
    }

    fn total_memory(&self) -> Option<u64> {
        self.mapper.as_ref()?.total_memory()
    }

    fn free_memory(&self) -> Option<u64> {
        None
    }

    fn streams(&self) -> Option<&dyn Streams> {
        None
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        Some(self.mapper.as_deref()?)
    }

    fn allocation_at(&self, address: u64) -> Option<Span> {
        driver::allocation_at(address)
    }

    fn progress(&self, marker: Marker) -> Progress {
        let signal = match marker {
            Marker::Event(signal) => Some(signal.1),
            Marker::Idle(lane) => launch::last_signal(lane),
            Marker::Fence(_) => None,
        };
        Progress::of(signal.and_then(event::has_moved))
    }

    fn is_surely_ahead(&self, marker: Marker) -> bool {
        self.progress(marker) == Progress::Ahead
    }

    fn scratch(&self) -> Option<Span> {
        None
    }

    fn probe(&self, _lane: Lane) -> Option<Box<dyn Fn() -> Progress>> {
        None
    }

    /// ROCr announces each fault by an event.
    fn fault(&self) -> Option<&'static str> {
        None
    }

    fn culprit(&self) -> Option<Culprit> {
        None
    }

    fn is_alive(&self) -> bool {
        true
    }
}
