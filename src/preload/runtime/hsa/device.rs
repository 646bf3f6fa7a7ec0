//! An agent, as the checker sees it.

use std::sync::Arc;

use devsan_shadow::{Block, Marker, Pattern, Span};

use super::abi::Handle;
use super::transfer::Transfers;
use super::{memory, queues, rocr, signals};
use crate::checker::{Device, Trouble};

pub struct Agent {
    pub handle: Handle,
    pub transfers: Arc<Transfers>,
}

impl Device for Agent {
    fn runtime(&self) -> &'static str {
        "HSA"
    }

    fn fill(&self, spans: &[Span], pattern: Pattern) -> Result<(), Trouble> {
        self.transfers.fill(self.handle, spans, pattern)
    }

    fn read(&self, spans: &[Span], bytes: &mut [u8]) -> Result<(), Trouble> {
        self.transfers.read(self.handle, spans, bytes)
    }

    fn release(&self, block: Block) {
        memory::release(block.span.start);
    }

    fn allocation_at(&self, address: u64) -> Option<Span> {
        rocr::allocation_at(address)
    }

    fn reached(&self, marker: Marker) -> Option<bool> {
        match marker {
            Marker::Event(signal) => signals::reached(signal),
            Marker::Idle(lane) => signals::reached(queues::last_signal(lane)?),
            Marker::Fence(_) => None,
        }
    }
}
