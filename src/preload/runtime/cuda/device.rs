//! CUDA's side of [`Device`].

use std::sync::Arc;

use devsan_shadow::{Block, Culprit, DeviceId, Heap, Lane, Marker, Pattern, Span};

use super::abi::*;
use super::channel::Channel;
use super::context::{Context, Shared};
use super::guard::Mapper;
use super::{API, core_dump, event, memory, ordered, query, stream};
use crate::checker::{Device, DeviceError, Progress, Stream, VirtualMemory, split_for};

pub enum Gpu {
    /// The memory of one context.
    InContext(Arc<Shared>, Mapper),
    /// Stream-ordered and virtual memory, which belongs to the GPU with this ordinal. It outlives
    /// every context, and any of them can reach it.
    Itself(i32, Mapper),
}

impl Gpu {
    pub fn attach_context(context: &Arc<Shared>, ordinal: i32) -> DeviceId {
        let make = || Arc::new(Self::InContext(context.clone(), Mapper::new(ordinal))) as _;
        API.attach(
            Some(context.handle as u64),
            ordinal as u64,
            Heap::Main,
            make,
        )
    }

    pub fn attach_itself(ordinal: i32) -> DeviceId {
        API.attach(None, ordinal as u64, Heap::Ordered, || {
            Arc::new(Self::Itself(ordinal, Mapper::new(ordinal)))
        })
    }

    /// Runs `work` in a context that can reach this memory.
    fn enter<T>(&self, work: impl FnOnce(&Shared) -> T) -> Result<T, DeviceError> {
        let enter = |context: &Shared| context.enter(|| work(context));
        match *self {
            Self::InContext(ref context, _) => enter(context),
            Self::Itself(ordinal, _) => enter(
                &Context::find(|it| it.ordinal == ordinal)
                    .ok_or(DeviceError::Gone)?
                    .shared,
            ),
        }
    }

    fn with_channel<T>(
        &self,
        work: impl FnOnce(&Channel) -> Result<T, DeviceError>,
    ) -> Result<T, DeviceError> {
        self.enter(|context| work(context.channel()?))?
    }
}

impl Device for Gpu {
    fn runtime(&self) -> &'static str {
        "CUDA"
    }

    unsafe fn fill(&self, spans: &[Span], pattern: Pattern) -> Result<(), DeviceError> {
        self.with_channel(|channel| channel.fill(spans, pattern))
    }

    unsafe fn read(&self, spans: &[Span], bytes: &mut [u8]) -> Result<(), DeviceError> {
        let mut parts = split_for(spans.iter().copied(), bytes);
        self.with_channel(|channel| parts.try_for_each(|(span, into)| channel.read(span, into)))
    }

    unsafe fn surely_intact(&self, spans: &[Span]) -> bool {
        self.with_channel(|channel| channel.are_intact(spans))
            .unwrap_or(false)
    }

    fn release(&self, block: Block) {
        // If there is no context to do it in, the block has most likely ended with its own.
        let _ = self.enter(|_| memory::release(block.family, block.span.start));
    }

    fn allocation_at(&self, address: Pointer) -> Option<Span> {
        self.enter(|_| query::allocation_at(address)).ok()?
    }

    fn progress(&self, marker: Marker) -> Progress {
        let progress = self.enter(|_| match marker {
            Marker::Event(event) => event::progress(event.1 as Handle),
            Marker::Idle(lane) => stream::progress(lane),
            Marker::Fence(_) => Progress::Unknown,
        });
        progress.unwrap_or(Progress::Unknown)
    }

    fn stream(&self, lane: Lane) -> Option<Box<dyn Stream>> {
        ordered::stream_of(lane)
    }

    fn culprit(&self) -> Option<Culprit> {
        core_dump::culprit()
    }

    fn is_alive(&self) -> bool {
        match self {
            Self::InContext(context, _) => context.is_alive(),
            Self::Itself(..) => true,
        }
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        let (Self::InContext(_, mapper) | Self::Itself(_, mapper)) = self;
        Some(mapper)
    }

    fn announces_launches(&self) -> bool {
        true
    }
}
