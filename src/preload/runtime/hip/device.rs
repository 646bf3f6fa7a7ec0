//! HIP's side of [`Device`].
//!
//! Canaries are written and read through ROCr, beneath HIP. A stream of devsan's own would share
//! a hardware queue with the program's, and wait behind whatever blocks those.

use std::sync::Arc;

use devsan_shadow::{Block, DeviceId, Heap, Lane, Marker, Pattern, Span};

use super::abi::*;
use super::guard::Mapper;
use super::status::{hipGetDeviceCount, quietly};
use super::{API, context, memory, query, stream};
use crate::checker::{
    Device, DeviceError, Progress, Stream, VirtualMemory, output, read_host, split_for, write_host,
};
use crate::runtime::hsa;
use crate::sys;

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

    /// Managed memory may be.
    fn is_on_host(&self, spans: &[Span]) -> bool {
        self.kind == Kind::Host && spans.iter().all(|span| sys::is_readable(span.start))
    }
}

impl Device for Gpu {
    fn runtime(&self) -> &'static str {
        "HIP"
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

    fn release(&self, block: Block) {
        memory::release(block);
    }

    fn stream(&self, lane: Lane) -> Option<Box<dyn Stream>> {
        let ordinal = self.ordinal;
        let is_ours =
            context::current() == Ok(ordinal) && [0, sys::thread_id()].contains(&lane.thread);
        (is_ours && !stream::any_capture()).then(|| Box::new(stream::Stream { ordinal, lane }) as _)
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        (self.kind == Kind::Device).then_some(&self.mapper)
    }

    fn release_waits(&self) -> bool {
        true
    }

    fn allocation_at(&self, address: u64) -> Option<Span> {
        // HIP 5 forgets its buffers at a reset, but leaves them with ROCr.
        query::allocation_at(address).or_else(|| hsa::device_at(address)?.allocation_at(address))
    }

    /// Only streams are asked: the program may destroy an event at any time, and HIP does not check.
    fn progress(&self, marker: Marker) -> Progress {
        let Marker::Idle(lane) = marker else {
            return Progress::Unknown;
        };
        quietly(|| context::on(self.ordinal, || Ok(stream::progress(lane))))
            .unwrap_or(Progress::Unknown)
    }
}
