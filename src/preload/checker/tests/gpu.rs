//! A GPU made of vectors, whose calls a test can pause.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};

use devsan_shadow::{Block, Culprit, Heap, Lane, Marker, PAGE, Pattern, Span};

use super::streams::{FakeStream, Queues};
use crate::checker::{
    Capabilities, Code, Device, DeviceError, Fence, Paging, Progress, ReleaseWaits, Stream,
    Streams, VirtualMemory, split_for,
};
use crate::sys::lock::model;

/// No host memory is this high.
const BASE: u64 = 0xff00 << 48;
/// Reservations lie above every allocation.
const RESERVATIONS: u64 = BASE + (1 << 40);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Success,
    Invalid,
    Full,
}

impl Code for Status {
    const SUCCESS: Self = Self::Success;
    const INVALID_ARGUMENT: Self = Self::Invalid;
    const OUT_OF_MEMORY: Self = Self::Full;
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Operation {
    Fill,
    Read,
    Release,
}

/// One call, held up before it has any effect, until this is dropped.
pub struct Pause {
    arrived: Receiver<()>,
    _resume: Sender<()>,
}

impl Pause {
    pub fn wait_for_the_call(&self) {
        self.arrived.recv().unwrap();
    }
}

/// The other ends of the channels of a [`Pause`].
type Paused = (Sender<()>, Receiver<()>);

#[derive(Default)]
pub struct Gpu {
    pub capacity: u64,
    /// By start.
    blocks: Mutex<BTreeMap<u64, Vec<u8>>>,
    pauses: Mutex<HashMap<Operation, Paused>>,
    reserved: AtomicU64,
    pub streams: Queues,
    pub destroyed: Mutex<Vec<Marker>>,
    pub capturing: Mutex<Option<Lane>>,
    /// No lane gets anywhere while this is set.
    pub busy: AtomicBool,
    /// A free outside a stream waits for all streams, as `hipFree` does.
    pub frees_wait: bool,
    /// One query in so many of a fence that is ahead fails, unless this is 0.
    pub failing_queries: u64,
    queries: AtomicU64,
    /// How many fills and reads the checker has asked for.
    pub calls: AtomicUsize,
}

impl Gpu {
    pub fn new(capacity: u64) -> Self {
        Self {
            capacity,
            ..Self::default()
        }
    }

    pub fn pause_next(&self, operation: Operation) -> Pause {
        let ((arrive, arrived), (resume, resumed)) = (channel(), channel());
        self.pauses
            .lock()
            .unwrap()
            .insert(operation, (arrive, resumed));
        Pause {
            arrived,
            _resume: resume,
        }
    }

    fn begin(&self, operation: Operation) {
        model::step();
        let pause = self.pauses.lock().unwrap().remove(&operation);
        if let Some((arrive, resumed)) = pause {
            arrive.send(()).unwrap();
            resumed.recv().unwrap_err();
        }
    }

    fn is_capturing(&self, lane: Lane) -> bool {
        *self.capturing.lock().unwrap() == Some(lane)
    }

    /// Fails the test if a real driver could crash on this handle, or spoil a capture.
    pub fn use_handle(&self, marker: Marker) {
        model::step();
        let is_capturing = matches!(marker, Marker::Idle(lane) if self.is_capturing(lane));
        let is_destroyed = self.destroyed.lock().unwrap().contains(&marker);
        assert!(
            !is_capturing && !is_destroyed,
            "{marker:?} is not devsan's to use"
        );
    }

    /// The lowest address that fits, so blocks lie side by side and addresses come back at once.
    pub fn allocate(&self, len: u64) -> Result<u64, Status> {
        model::step();
        let (len, mut blocks) = (len.next_multiple_of(PAGE), self.blocks.lock().unwrap());
        let mut start = BASE;
        for (&next, bytes) in blocks.range(..RESERVATIONS) {
            if next - start >= len {
                break;
            }
            start = next + bytes.len() as u64;
        }
        if start + len > BASE + self.capacity || used(&blocks) + len > self.capacity {
            return Err(Status::Full);
        }
        blocks.insert(start, vec![0; len as usize]);
        Ok(start)
    }

    /// Fails the test unless a block starts at `base`, and no stream has yet to touch it.
    pub fn free(&self, base: u64) -> Status {
        model::step();
        let freed = self.blocks.lock().unwrap().remove(&base);
        let len = freed.expect("a block is released once").len() as u64;
        self.streams.assert_unused(Span::new(base, len));
        Status::Success
    }

    pub fn block_at(&self, address: u64) -> Option<Span> {
        let blocks = self.blocks.lock().unwrap();
        let (&base, bytes) = blocks.range(..=address).next_back()?;
        Some(Span::new(base, bytes.len() as u64)).filter(|block| block.contains(address))
    }

    pub fn block_count(&self) -> usize {
        self.blocks.lock().unwrap().len()
    }

    /// Fails the test unless the span lies in one block.
    pub fn touch(&self, span: Span, access: impl FnOnce(&mut [u8])) {
        let mut blocks = self.blocks.lock().unwrap();
        let (base, bytes) = blocks.range_mut(..=span.start).next_back().unwrap();
        access(&mut bytes[(span.start - base) as usize..][..span.len as usize]);
    }

    /// What a kernel does. It may run on from block to block.
    pub fn write(&self, start: u64, len: u64) {
        model::step();
        for (&base, bytes) in &mut *self.blocks.lock().unwrap() {
            let block = Span::new(base, bytes.len() as u64);
            if let Some(part) = block.intersection(Span::new(start, len)) {
                bytes[(part.start - base) as usize..][..part.len as usize].fill(42);
            }
        }
    }
}

fn used(blocks: &BTreeMap<u64, Vec<u8>>) -> u64 {
    blocks.values().map(|bytes| bytes.len() as u64).sum()
}

/// One heap of the GPU, as the checker sees it.
pub struct FakeDevice {
    pub gpu: Arc<Gpu>,
    pub heap: Heap,
}

impl FakeDevice {
    fn release_waits(&self) -> bool {
        self.gpu.frees_wait && self.heap == Heap::Main
    }
}

impl Device for FakeDevice {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            runtime: "fake",
            announces_launches: true,
            release_waits: if self.release_waits() {
                ReleaseWaits::Always
            } else {
                ReleaseWaits::Never
            },
            footprint: |len| len.next_multiple_of(PAGE),
            exports_descriptors: false,
            traces_faults: false,
        }
    }

    unsafe fn fill(&self, spans: &[Span], pattern: Pattern) -> Result<(), DeviceError> {
        let gpu = &self.gpu;
        gpu.calls.fetch_add(1, SeqCst);
        gpu.begin(Operation::Fill);
        for &span in spans {
            gpu.streams.assert_unused(span);
            gpu.touch(span, |bytes| pattern.write(span.start, bytes));
        }
        Ok(())
    }

    unsafe fn read(&self, spans: &[Span], bytes: &mut [u8]) -> Result<(), DeviceError> {
        let gpu = &self.gpu;
        gpu.calls.fetch_add(1, SeqCst);
        gpu.begin(Operation::Read);
        for (span, into) in split_for(spans.iter().copied(), bytes) {
            gpu.streams.assert_unused(span);
            gpu.touch(span, |bytes| into.copy_from_slice(bytes));
        }
        Ok(())
    }

    unsafe fn surely_intact(&self, _spans: &[Span]) -> bool {
        false
    }

    fn release(&self, blocks: &[Block], may_wait: bool) -> bool {
        let would_wait = self.release_waits() && !(may_wait && self.gpu.streams.are_idle());
        assert!(!would_wait, "devsan waits for the program's work");
        self.gpu.begin(Operation::Release);
        blocks
            .iter()
            .for_each(|block| _ = self.gpu.free(block.span.start));
        true
    }

    fn allocation_at(&self, address: u64) -> Option<Span> {
        self.gpu.block_at(address)
    }

    fn total_memory(&self) -> Option<u64> {
        Some(self.gpu.capacity)
    }

    fn free_memory(&self) -> Option<u64> {
        None
    }

    fn progress(&self, marker: Marker) -> Progress {
        self.gpu.use_handle(marker);
        let is_idle = match marker {
            Marker::Idle(lane) => self.gpu.streams.is_idle(lane.handle),
            _ => true,
        };
        Progress::of(Some(is_idle && !self.gpu.busy.load(SeqCst)))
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

    fn fault(&self) -> Option<&'static str> {
        None
    }

    fn culprit(&self) -> Option<Culprit> {
        None
    }

    fn is_alive(&self) -> bool {
        true
    }

    fn streams(&self) -> Option<&dyn Streams> {
        Some(self)
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        Some(&*self.gpu)
    }
}

impl Streams for FakeDevice {
    fn lend(&self, lane: Lane, work: &mut dyn FnMut(&dyn Stream)) {
        if !self.gpu.is_capturing(lane) {
            work(&FakeStream::new(&self.gpu, lane));
        }
    }

    fn progress(&self, _lane: Lane, fence: Fence) -> Progress {
        let Gpu {
            streams,
            queries,
            failing_queries,
            ..
        } = &*self.gpu;
        let is_reached = streams.has_reached(streams.position_of(fence));
        let fails =
            !is_reached && (queries.fetch_add(1, SeqCst) + 1).is_multiple_of(*failing_queries);
        Progress::of((!fails).then_some(is_reached))
    }
}

impl VirtualMemory for Gpu {
    fn paging(&self, _size: u64) -> Option<Paging> {
        Some(Paging {
            granule: 4 * PAGE,
            align: 256,
            total: self.capacity,
        })
    }

    fn obstacle(&self) -> Option<&'static str> {
        None
    }

    fn is_stalled(&self) -> bool {
        false
    }

    fn reserve(&self, len: u64) -> Option<u64> {
        Some(RESERVATIONS + self.reserved.fetch_add(len, SeqCst))
    }

    fn unreserve(&self, _reservation: Span) {}

    fn map(&self, span: Span) -> Option<u64> {
        let mut blocks = self.blocks.lock().unwrap();
        (used(&blocks) + span.len <= self.capacity).then(|| {
            blocks.insert(span.start, vec![0; span.len as usize]);
            span.start
        })
    }

    fn unmap(&self, span: Span, _handle: u64) {
        self.free(span.start);
    }
}
