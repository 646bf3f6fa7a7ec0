//! A GPU made of vectors, whose calls a test can pause.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};

use devsan_shadow::{Block, Lane, Marker, PAGE, Pattern, Piece, Span};

use crate::checker::{Code, Device, DeviceError, Fence, Progress, Stream, split_for};
use crate::sys::lock::model;

/// No host memory is this high.
const BASE: u64 = 0xff00 << 48;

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
    capacity: u64,
    /// By start.
    blocks: Mutex<BTreeMap<u64, Vec<u8>>>,
    pauses: Mutex<HashMap<Operation, Paused>>,
    /// No lane gets anywhere while this is set.
    pub busy: AtomicBool,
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

    /// The lowest address that fits, so blocks lie side by side and addresses come back at once.
    pub fn allocate(&self, len: u64) -> Result<u64, Status> {
        model::step();
        let (len, mut blocks) = (len.next_multiple_of(PAGE), self.blocks.lock().unwrap());
        let mut start = BASE;
        for (&next, bytes) in &*blocks {
            if next - start >= len {
                break;
            }
            start = next + bytes.len() as u64;
        }
        if start + len > BASE + self.capacity {
            return Err(Status::Full);
        }
        blocks.insert(start, vec![0; len as usize]);
        Ok(start)
    }

    pub fn free(&self, base: u64) -> Status {
        model::step();
        let freed = self.blocks.lock().unwrap().remove(&base);
        freed.map_or(Status::Invalid, |_| Status::Success)
    }

    pub fn block_count(&self) -> usize {
        self.blocks.lock().unwrap().len()
    }

    /// Fails the test unless the span lies in one block.
    fn touch(&self, span: Span, access: impl FnOnce(&mut [u8])) {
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

impl Device for Gpu {
    fn runtime(&self) -> &'static str {
        "fake"
    }

    unsafe fn fill(&self, spans: &[Span], pattern: Pattern) -> Result<(), DeviceError> {
        self.calls.fetch_add(1, SeqCst);
        self.begin(Operation::Fill);
        for &span in spans {
            self.touch(span, |bytes| pattern.write(span.start, bytes));
        }
        Ok(())
    }

    unsafe fn read(&self, spans: &[Span], bytes: &mut [u8]) -> Result<(), DeviceError> {
        self.calls.fetch_add(1, SeqCst);
        self.begin(Operation::Read);
        for (span, into) in split_for(spans.iter().copied(), bytes) {
            self.touch(span, |bytes| into.copy_from_slice(bytes));
        }
        Ok(())
    }

    fn release(&self, block: Block) {
        self.begin(Operation::Release);
        assert_eq!(self.free(block.span.start), Status::Success);
    }

    fn allocation_at(&self, address: u64) -> Option<Span> {
        let blocks = self.blocks.lock().unwrap();
        let (&base, bytes) = blocks.range(..=address).next_back()?;
        Some(Span::new(base, bytes.len() as u64)).filter(|block| block.contains(address))
    }

    fn progress(&self, _: Marker) -> Progress {
        Progress::of(Some(!self.busy.load(SeqCst)))
    }

    fn announces_launches(&self) -> bool {
        true
    }
}

type Command = Box<dyn FnOnce(&Gpu) + Send>;

/// A stream that does nothing until it is [run](Self::run).
pub struct SlowStream {
    gpu: Arc<Gpu>,
    lane: Lane,
    commands: Mutex<VecDeque<Command>>,
    pinned: Mutex<Vec<Vec<u8>>>,
}

struct Flag(Arc<Gpu>, AtomicBool);

impl Fence for Flag {
    fn is_reached(&self) -> bool {
        self.1.load(SeqCst)
    }

    fn release_after(&self, block: Block) {
        self.0.release(block);
    }
}

impl SlowStream {
    pub fn new(gpu: Arc<Gpu>, lane: Lane) -> Self {
        Self {
            gpu,
            lane,
            commands: Mutex::default(),
            pinned: Mutex::default(),
        }
    }

    pub fn push(&self, command: impl FnOnce(&Gpu) + Send + 'static) {
        self.commands.lock().unwrap().push_back(Box::new(command));
    }

    pub fn run(&self) {
        let commands = std::mem::take(&mut *self.commands.lock().unwrap());
        commands.into_iter().for_each(|command| command(&self.gpu));
    }
}

impl Stream for SlowStream {
    fn lane(&self) -> Lane {
        self.lane
    }

    unsafe fn fill(&self, piece: Piece, pattern: Pattern) -> Result<(), DeviceError> {
        let span = match piece {
            Piece::Byte { address, .. } => Span::new(address, 1),
            Piece::Words { address, count } => Span::new(address, 4 * count),
        };
        self.push(move |gpu| gpu.touch(span, |bytes| pattern.write(span.start, bytes)));
        Ok(())
    }

    unsafe fn save(&self, from: Span, to: u64) -> Result<(), DeviceError> {
        // SAFETY: the caller's promise.
        let copy = move |bytes: &mut [u8]| unsafe {
            (to as *mut u8).copy_from(bytes.as_ptr(), bytes.len())
        };
        self.push(move |gpu| gpu.touch(from, copy));
        Ok(())
    }

    fn pin(&self, len: u64) -> Result<u64, DeviceError> {
        let mut pinned = self.pinned.lock().unwrap();
        Ok(pinned.push_mut(vec![0; len as usize]).as_mut_ptr() as u64)
    }

    fn fence(&self) -> Result<Arc<dyn Fence>, DeviceError> {
        let fence = Arc::new(Flag(self.gpu.clone(), false.into()));
        let flag = fence.clone();
        self.push(move |_| flag.1.store(true, SeqCst));
        Ok(fence)
    }

    fn release(&self, block: Block) -> bool {
        self.push(move |gpu| gpu.release(block));
        true
    }
}
