//! CUDA's side of [`Device`].

use std::sync::Arc;

use devsan_shadow::{Block, DeviceId, Marker, Pattern, Span};

use super::abi::*;
use super::context::{Context, Shared};
use super::driver::*;
use super::sweeper::Sweeper;
use super::{memory, ordered, query, stream};
use crate::checker::{self, Device, Trouble};

/// Sets the numbers that stand for GPUs apart from other runtimes' handles.
const NAMESPACE: u64 = 0xc0da << 48;

pub enum Gpu {
    /// The memory of one context.
    InContext(Arc<Shared>),
    /// Stream-ordered and virtual memory, which belongs to the GPU with this ordinal. It outlives
    /// every context, and any of them can reach it.
    Itself(i32),
}

impl Gpu {
    pub fn attach_context(context: &Arc<Shared>, ordinal: i32) -> DeviceId {
        let make = || Arc::new(Self::InContext(context.clone())) as _;
        checker::attach(context.handle() as u64, NAMESPACE | ordinal as u64, make)
    }

    /// It has a quarantine of its own: a stream-ordered free must not evict a block whose release
    /// waits for the device.
    pub fn attach_itself(ordinal: i32) -> DeviceId {
        let name = NAMESPACE | 1 << 32 | ordinal as u64;
        checker::attach(name, name, || Arc::new(Self::Itself(ordinal)))
    }

    /// Runs `work` in a context that can reach this memory, and apart from any capture.
    fn enter<T>(&self, work: impl FnOnce(&Shared) -> T) -> Result<T, Trouble> {
        let enter = |context: &Shared| context.enter(|| apart_from_captures(|| work(context)));
        match *self {
            Self::InContext(ref context) => enter(context),
            Self::Itself(ordinal) => enter(
                &Context::find(|it| it.ordinal == ordinal)
                    .ok_or(Trouble::Gone)?
                    .shared,
            ),
        }
    }

    fn sweep<T>(&self, work: impl FnOnce(&Sweeper) -> Result<T, Trouble>) -> Result<T, Trouble> {
        self.enter(|context| work(context.sweeper.as_ref().map_err(Trouble::clone)?))?
    }
}

impl Device for Gpu {
    fn runtime(&self) -> &'static str {
        "CUDA"
    }

    fn fill(&self, spans: &[Span], pattern: Pattern) -> Result<(), Trouble> {
        self.sweep(|sweeper| sweeper.fill(spans, pattern))
    }

    fn read(&self, spans: &[Span], mut bytes: &mut [u8]) -> Result<(), Trouble> {
        self.sweep(|sweeper| {
            spans.iter().try_for_each(|&span| {
                sweeper.read(
                    span,
                    bytes.split_off_mut(..span.len as usize).unwrap_or_default(),
                )
            })
        })
    }

    fn surely_intact(&self, spans: &[Span]) -> bool {
        self.sweep(|sweeper| sweeper.all_hold(spans, Pattern::CANARY))
            .unwrap_or(false)
    }

    fn release(&self, block: Block) {
        // If there is no context to do it in, the block has most likely ended with its own.
        let _ = self.enter(|_| match self {
            Self::InContext(_) => memory::release(block.family, block.span.start),
            Self::Itself(_) => ordered::release(block.span.start),
        });
    }

    fn can_touch(&self, block: Block) -> bool {
        match self {
            // Pinned memory is gone once its context is.
            Self::InContext(context) => context.is_alive(),
            Self::Itself(_) => ordered::is_settled(block.span.start),
        }
    }

    fn allocation_at(&self, address: Pointer) -> Option<Span> {
        self.enter(|_| query::allocation_at(address)).ok()?
    }

    fn reached(&self, marker: Marker) -> Option<bool> {
        self.enter(|context| stream::reached(context.handle(), marker))
            .ok()?
    }

    fn announces_launches(&self) -> bool {
        true
    }
}
