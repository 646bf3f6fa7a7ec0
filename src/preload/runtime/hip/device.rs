//! HIP's side of [`Device`].
//!
//! Canaries are written and read through ROCr, beneath HIP. A stream of devsan's own would share
//! a hardware queue with the program's, and wait behind whatever blocks those.

use std::sync::Arc;

use devsan_shadow::{Block, Culprit, DeviceId, Heap, Lane, Marker, Pattern, Span};

use super::abi::*;
use super::guard::Mapper;
use super::status::hipGetDeviceCount;
use super::{API, context, memory, query, stream};
use crate::checker::{
    Capabilities, Device, DeviceError, Fence, Progress, ReleaseWaits, Stream, Streams,
    VirtualMemory, output, read_host, split_for, write_host,
};
use crate::runtime::cuda_like::stream::ReleaseStream;
use crate::runtime::cuda_like::{Dialect, guard};
use crate::runtime::hsa;
use crate::sys::{self, Out};

/// The kinds of memory that end, or are given back, in different ways. For each GPU, each is a
/// device to the checker.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Device,
    Ordered,
    /// Pinned, registered and managed memory, which outlives a reset if there are other GPUs.
    Host,
    /// Module variables, virtual mappings and imports.
    Lasting,
}

pub fn attach(ordinal: Ordinal, kind: Kind) -> DeviceId {
    // SAFETY: it only fills in an integer.
    let is_alone = || output(|count| unsafe { hipGetDeviceCount(count) }) == Ok(1);
    let (ends_at_reset, heap) = match kind {
        Kind::Device => (true, Heap::Main),
        Kind::Ordered => (true, Heap::Ordered),
        Kind::Host => (is_alone(), Heap::Host),
        Kind::Lasting => (false, Heap::Main),
    };
    let gpu = ordinal as u64;
    API.attach(ends_at_reset.then_some(gpu), gpu, heap, || {
        Arc::new(Gpu {
            ordinal,
            kind,
            mapper: Mapper::new(ordinal),
            release_stream: ReleaseStream::default(),
        })
    })
}

pub fn attach_current(kind: Kind) -> Result<DeviceId, Status> {
    Ok(attach(context::current()?, kind))
}

struct Gpu {
    ordinal: Ordinal,
    kind: Kind,
    mapper: Mapper,
    release_stream: ReleaseStream,
}

impl Gpu {
    /// The GPU that holds this span, as ROCr drives it.
    fn beneath(&self, span: Span) -> Result<Arc<dyn Device>, DeviceError> {
        let gpu = self.mapper.beneath().or_else(|| hsa::device_at(span.start));
        gpu.ok_or_else(|| DeviceError::Failed("ROCr does not know their memory".into()))
    }

    /// The spans in groups that are surely in one place. A pool may be on any GPU.
    fn groups<'a>(&self, spans: &'a [Span]) -> impl Iterator<Item = &'a [Span]> + Clone + use<'a> {
        spans.chunks(if self.kind == Kind::Device {
            usize::MAX
        } else {
            1
        })
    }

    /// Makes calls of devsan's own with this GPU current.
    fn enter<T>(&self, calls: impl FnOnce() -> T) -> Option<T> {
        Status::apart_from_captures(|| context::on(self.ordinal, || Ok(calls()))).ok()
    }

    /// Whether the CPU can read all these spans now, as it can when managed memory is on the host.
    fn is_on_host(&self, spans: &[Span]) -> bool {
        self.kind == Kind::Host && spans.iter().all(|span| sys::is_readable(span.start))
    }
}

impl Device for Gpu {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            runtime: "HIP",
            announces_launches: false,
            release_waits: if self.kind == Kind::Ordered {
                ReleaseWaits::Never
            } else {
                ReleaseWaits::Always
            },
            footprint: hsa::footprint,
            exports_descriptors: false,
            traces_faults: false,
        }
    }

    unsafe fn fill(&self, spans: &[Span], pattern: Pattern) -> Result<(), DeviceError> {
        // SAFETY: the caller's promise.
        unsafe {
            if self.is_on_host(spans) {
                return write_host(spans, pattern);
            }
            self.groups(spans)
                .try_for_each(|group| self.beneath(group[0])?.fill(group, pattern))
        }
    }

    unsafe fn read(&self, spans: &[Span], bytes: &mut [u8]) -> Result<(), DeviceError> {
        let groups = self.groups(spans);
        let totals = groups
            .clone()
            .map(|group| Span::new(0, group.iter().map(|span| span.len).sum()));
        // SAFETY: the caller's promise.
        unsafe {
            if self.is_on_host(spans) {
                return read_host(spans, bytes);
            }
            groups
                .zip(split_for(totals, bytes))
                .try_for_each(|(group, (_, into))| self.beneath(group[0])?.read(group, into))
        }
    }

    unsafe fn surely_intact(&self, _spans: &[Span]) -> bool {
        false
    }

    fn release(&self, blocks: &[Block], _may_wait: bool) -> bool {
        let released = self.enter(|| match self.kind {
            Kind::Ordered => self.release_stream.release::<Status>(blocks),
            _ => {
                for block in blocks {
                    // SAFETY: the blocks are devsan's to free.
                    unsafe { memory::hipFree(block.span.start) };
                }
                true
            }
        });
        released.unwrap_or(true)
    }

    fn total_memory(&self) -> Option<u64> {
        guard::total_memory::<Status>(self.ordinal)
    }

    fn free_memory(&self) -> Option<u64> {
        // SAFETY: it only fills in two integers.
        self.enter(|| output(|free| unsafe { query::hipMemGetInfo(free, Out::to(&mut 0)) }))?
            .ok()
    }

    fn streams(&self) -> Option<&dyn Streams> {
        Some(self)
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        (self.kind == Kind::Device).then_some(&self.mapper)
    }

    fn allocation_at(&self, address: u64) -> Option<Span> {
        // HIP 5 forgets its buffers at a reset, but leaves them with ROCr.
        query::allocation_at(address).or_else(|| hsa::device_at(address)?.allocation_at(address))
    }

    /// Only streams are asked: for an event, HIP would read its stream, which may have been destroyed.
    fn progress(&self, marker: Marker) -> Progress {
        let Marker::Idle(lane) = marker else {
            return Progress::Unknown;
        };
        self.enter(|| stream::progress(lane))
            .unwrap_or(Progress::Unknown)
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

impl Streams for Gpu {
    fn lend(&self, lane: Lane, work: &mut dyn FnMut(&dyn Stream)) {
        let ordinal = self.ordinal;
        if Status::quietly(context::current) == Ok(ordinal) && stream::is_accessible(lane) {
            work(&stream::Stream { ordinal, lane });
        }
    }

    fn progress(&self, lane: Lane, fence: Fence) -> Progress {
        self.enter(|| stream::fence_progress(lane, fence))
            .unwrap_or(Progress::Unknown)
    }
}
