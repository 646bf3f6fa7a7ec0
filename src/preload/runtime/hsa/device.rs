//! An agent, as the checker sees it.

use std::sync::Arc;

use devsan_shadow::{Block, Marker, Pattern, Span};

use super::abi::Handle;
use super::guard::Mapper;
use super::transfer::Transfers;
use super::{driver, event, launch, memory};
use crate::checker::{Device, DeviceError, Progress, VirtualMemory};

pub struct Agent {
    pub handle: Handle,
    pub transfers: Arc<Transfers>,
    /// A GPU has one.
    pub mapper: Option<Arc<Mapper>>,
}

impl Device for Agent {
    fn runtime(&self) -> &'static str {
        "HSA"
    }

    unsafe fn fill(&self, spans: &[Span], pattern: Pattern) -> Result<(), DeviceError> {
        self.transfers.fill(self.handle, spans, pattern)
    }

    unsafe fn read(&self, spans: &[Span], bytes: &mut [u8]) -> Result<(), DeviceError> {
        self.transfers.read(self.handle, spans, bytes)
    }

    fn release(&self, block: Block) {
        memory::release(block.span.start);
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
}
