//! CUDA's side of [`Device`].

use std::sync::Arc;

use devsan_shadow::{
    Block, Culprit, DeviceId, Footprint, Heap, Lane, Marker, Pattern, Span, footprint_in_slabs,
};

use super::abi::*;
use super::channel::Channel;
use super::context::{Context, Shared};
use super::guard::Mapper;
use super::memory::ALIGNMENT;
use super::{API, core_dump, driver, event, memory, ordered, query, stream};
use crate::checker::{
    Capabilities, Device, DeviceError, Fence, Progress, ReleaseWaits, Stream, Streams,
    VirtualMemory, output, split_for,
};
use crate::runtime::cuda_like::guard;
use crate::sys::Out;

pub enum Gpu {
    /// The memory of one context.
    InContext(Arc<Shared>, Mapper),
    /// Stream-ordered and virtual memory, which belongs to the GPU. It outlives every context, and
    /// any of them can reach it.
    Itself(Mapper),
}

impl Gpu {
    pub fn attach_context(context: &Arc<Shared>, ordinal: i32) -> DeviceId {
        let make = || Arc::new(Self::InContext(context.clone(), Mapper::new(ordinal))) as _;
        API.attach(Some(context.handle), ordinal as u64, Heap::Main, make)
    }

    pub fn attach_itself(ordinal: i32) -> DeviceId {
        API.attach(None, ordinal as u64, Heap::Ordered, || {
            Arc::new(Self::Itself(Mapper::new(ordinal)))
        })
    }

    fn mapper(&self) -> &Mapper {
        let (Self::InContext(_, mapper) | Self::Itself(mapper)) = self;
        mapper
    }

    /// Runs `work` in a context that can reach this memory.
    fn enter<T>(&self, work: impl FnOnce(&Shared) -> T) -> Result<T, DeviceError> {
        let enter = |context: &Shared| context.enter(|| work(context));
        match *self {
            Self::InContext(ref context, _) => enter(context),
            Self::Itself(Mapper { ordinal, .. }) => enter(
                &Context::find(|context| context.ordinal == ordinal)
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
    fn capabilities(&self) -> Capabilities {
        let has_pools = driver::attribute(
            self.mapper().ordinal,
            DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED,
        ) == Some(1);
        let (release_waits, footprint): (_, Footprint) = match self {
            Self::Itself(_) => (ReleaseWaits::Never, |len| {
                len.checked_next_multiple_of(ALIGNMENT).unwrap_or(len)
            }),
            Self::InContext(..) => (
                if has_pools {
                    ReleaseWaits::UnlessOnDevice
                } else {
                    ReleaseWaits::Always
                },
                |len| footprint_in_slabs(len, ALIGNMENT),
            ),
        };
        Capabilities {
            runtime: "CUDA",
            announces_launches: true,
            release_waits,
            footprint,
            exports_descriptors: false,
            traces_faults: true,
        }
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

    fn release(&self, blocks: &[Block], may_wait: bool) -> bool {
        let released = self.enter(|context| match self {
            Self::InContext(..) if !may_wait => context.release_stream.release::<Status>(blocks),
            // A pool takes its memory back with no wait.
            _ => {
                blocks
                    .iter()
                    .for_each(|block| _ = memory::release(block.family, block.span.start));
                true
            }
        });
        // If there is no context to do it in, the blocks have most likely ended with their own.
        released.unwrap_or(true)
    }

    fn total_memory(&self) -> Option<u64> {
        guard::total_memory::<Status>(self.mapper().ordinal)
    }

    fn free_memory(&self) -> Option<u64> {
        // SAFETY: it only fills in two integers.
        self.enter(|_| output(|free| unsafe { query::cuMemGetInfo_v2(free, Out::to(&mut 0)) }))
            .ok()?
            .ok()
    }

    fn allocation_at(&self, address: Pointer) -> Option<Span> {
        self.enter(|_| query::allocation_at(address)).ok()?
    }

    fn progress(&self, marker: Marker) -> Progress {
        let progress = self.enter(|_| match marker {
            Marker::Event(event) => event::progress(event.1),
            Marker::Idle(lane) => stream::progress(lane),
            Marker::Fence(_) => Progress::Unknown,
        });
        progress.unwrap_or(Progress::Unknown)
    }

    fn is_surely_ahead(&self, marker: Marker) -> bool {
        Device::progress(self, marker) == Progress::Ahead
    }

    fn scratch(&self) -> Option<Span> {
        None
    }

    fn probe(&self, _lane: Lane) -> Option<Box<dyn Fn() -> Progress>> {
        None
    }

    fn streams(&self) -> Option<&dyn Streams> {
        Some(self)
    }

    fn fault(&self) -> Option<&'static str> {
        let status = self.with_channel(|channel| Ok(channel.status())).ok()?;
        status
            .fault()
            .and(core_dump::usual_error().unwrap_or(status).fault())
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
        Some(self.mapper())
    }
}

impl Streams for Gpu {
    fn lend(&self, lane: Lane, work: &mut dyn FnMut(&dyn Stream)) {
        if let Self::InContext(context, _) = self
            && let Some(_alive) = context.keep_alive()
            && let Some(stream) = ordered::stream_of(lane)
        {
            work(&stream);
        }
    }

    fn progress(&self, _lane: Lane, fence: Fence) -> Progress {
        self.enter(|_| event::progress(fence.0))
            .unwrap_or(Progress::Unknown)
    }
}
