//! The fake GPU's streams, which run only when a test says so. They fail the test if anything
//! touches memory out of their order.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use devsan_shadow::{Block, Lane, Marker, Pattern, Piece, Span};

use super::SIZE;
use super::gpu::Gpu;
use crate::checker::{DeviceError, Fence, Reader, ResultBuffer, Stream, check_by_copying};

#[derive(Clone, Copy, Debug)]
pub enum Command {
    /// A block of a pool does not exist before this.
    Allocate(Span),
    Free(Span),
    Fill(Span, Pattern),
    Save(Span, u64),
    /// Writes `len` bytes, which may be one more than the buffer has.
    Kernel {
        buffer: u64,
        len: u64,
    },
    Wait(Position),
}

/// A stream, and how many commands it must have run.
pub type Position = (u64, usize);

impl Command {
    /// The memory that nothing else may touch meanwhile. A kernel's overflow is a bug, which devsan
    /// may look for at any time.
    fn span(self) -> Span {
        match self {
            Self::Allocate(span) | Self::Free(span) | Self::Fill(span, _) | Self::Save(span, _) => {
                span
            }
            Self::Kernel { buffer, len } => Span::new(buffer, len / SIZE * SIZE),
            Self::Wait(_) => Span::default(),
        }
    }
}

#[derive(Default)]
struct Queue {
    commands: VecDeque<Command>,
    done: usize,
}

#[derive(Default)]
pub struct Queues {
    /// What each fence was last recorded at.
    fences: Mutex<Vec<Position>>,
    queues: Mutex<BTreeMap<u64, Queue>>,
    pinned: Mutex<Vec<Vec<u8>>>,
}

impl Queues {
    pub fn position_of(&self, fence: Fence) -> Position {
        self.fences.lock().unwrap()[fence.0 as usize]
    }

    pub fn are_idle(&self) -> bool {
        self.queues
            .lock()
            .unwrap()
            .values()
            .all(|queue| queue.commands.is_empty())
    }

    pub fn end_of(&self, stream: u64) -> Position {
        let mut queues = self.queues.lock().unwrap();
        let queue = queues.entry(stream).or_default();
        (stream, queue.done + queue.commands.len())
    }

    pub fn has_reached(&self, (stream, count): Position) -> bool {
        self.queues.lock().unwrap()[&stream].done >= count
    }

    pub fn is_idle(&self, stream: u64) -> bool {
        self.has_reached(self.end_of(stream))
    }

    /// The queued commands that touch `span`, each with the position after it.
    fn users(&self, span: Span) -> Vec<(Position, Command)> {
        let mut users = Vec::new();
        for (&stream, queue) in &*self.queues.lock().unwrap() {
            let numbered = queue.commands.iter().zip(queue.done + 1..);
            let using = numbered.filter(|(command, _)| command.span().intersection(span).is_some());
            users.extend(using.map(|(&command, count)| ((stream, count), command)));
        }
        users
    }

    pub fn assert_unused(&self, span: Span) {
        let users = self.users(span);
        assert!(users.is_empty(), "{span:x?} is still used by {users:x?}");
    }
}

#[derive(Clone)]
pub struct FakeStream {
    gpu: Arc<Gpu>,
    lane: Lane,
}

impl FakeStream {
    pub fn new(gpu: &Arc<Gpu>, lane: Lane) -> Self {
        let gpu = gpu.clone();
        Self { gpu, lane }
    }

    /// Fails the test if another stream has yet to touch the same memory, and this one does not wait for that.
    pub fn push(&self, command: Command) {
        self.gpu.use_handle(Marker::Idle(self.lane));
        let (streams, handle) = (&self.gpu.streams, self.lane.handle);
        let users = streams.users(command.span());
        let mut queues = streams.queues.lock().unwrap();
        let commands = &mut queues.entry(handle).or_default().commands;
        for ((stream, count), earlier) in users {
            let covers = |wait: &Command| matches!(*wait, Command::Wait(end) if end.0 == stream && end.1 >= count);
            let is_ordered = stream == handle || commands.iter().any(covers);
            assert!(is_ordered, "{command:x?} races with {earlier:x?}");
        }
        commands.push_back(command);
    }

    pub fn free(&self, base: u64) {
        let block = self.gpu.block_at(base).expect("a block is released once");
        self.push(Command::Free(block));
    }

    /// Runs the next command, and first those that it waits for. Returns whether there was one.
    pub fn step(&self) -> bool {
        let (gpu, streams) = (&self.gpu, &self.gpu.streams);
        let next = {
            let mut queues = streams.queues.lock().unwrap();
            let queue = queues.entry(self.lane.handle).or_default();
            queue.commands.pop_front().inspect(|_| queue.done += 1)
        };
        match next {
            None => return false,
            Some(Command::Allocate(_)) => {}
            Some(Command::Free(block)) => _ = gpu.free(block.start),
            Some(Command::Fill(span, pattern)) => {
                gpu.touch(span, |bytes| pattern.write(span.start, bytes))
            }
            Some(Command::Save(from, to)) => gpu.touch(from, |bytes| {
                // SAFETY: the caller of `save` has promised that this is pinned memory, with room.
                unsafe { (to as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) }
            }),
            Some(Command::Kernel { buffer, len }) => {
                gpu.touch(Span::new(buffer, len), |bytes| bytes.fill(42))
            }
            Some(Command::Wait(end)) => {
                let other = Self::new(gpu, Lane::new(self.lane.device, end.0));
                while !streams.has_reached(end) && other.step() {}
            }
        }
        true
    }

    pub fn finish(&self) {
        while self.step() {}
    }
}

impl Stream for FakeStream {
    fn lane(&self) -> Lane {
        self.lane
    }

    fn common_lane(&self) -> Option<Lane> {
        None
    }

    fn reaches(&self, _address: u64) -> Result<(), DeviceError> {
        Ok(())
    }

    unsafe fn fill(&self, piece: Piece, pattern: Pattern) -> Result<(), DeviceError> {
        self.push(Command::Fill(piece.span(), pattern));
        Ok(())
    }

    unsafe fn save(&self, from: Span, to: u64) -> Result<(), DeviceError> {
        self.push(Command::Save(from, to));
        Ok(())
    }

    unsafe fn check(&self, zones: &[Span], result: ResultBuffer) -> Result<Reader, DeviceError> {
        // SAFETY: the caller's promise.
        unsafe { check_by_copying(self, zones, result) }
    }

    fn pin(&self, len: u64) -> Result<u64, DeviceError> {
        let mut pinned = self.gpu.streams.pinned.lock().unwrap();
        Ok(pinned.push_mut(vec![0; len as usize]).as_mut_ptr() as u64)
    }

    fn record_fence(&self, spare: Option<Fence>) -> Result<Fence, DeviceError> {
        let end = self.gpu.streams.end_of(self.lane.handle);
        let mut fences = self.gpu.streams.fences.lock().unwrap();
        match spare {
            Some(Fence(index)) => fences[index as usize] = end,
            None => fences.push(end),
        }
        Ok(spare.unwrap_or(Fence(fences.len() as u64 - 1)))
    }

    fn wait_for_fence(&self, _lane: Lane, fence: Fence) {
        self.push(Command::Wait(self.gpu.streams.position_of(fence)));
    }

    fn release(&self, block: Block) {
        self.free(block.span.start);
    }
}
