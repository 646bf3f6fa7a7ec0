//! devsan's own transfers: copies to and from a staging buffer, on a queue of its own.
//!
//! Queues share the hardware's engines, so this one can end up behind a queue of the program's that
//! waits for the host. It takes the engine that programs use last, and never waits for long.

use devsan_shadow::{Pattern, Span};

use super::abi::{self, Group, Handle, HostDesc, ListDesc, QueueDesc, Status, Tagged};
use super::copy::zeCommandListAppendMemoryCopy;
use super::device::zeDeviceGetCommandQueueGroupProperties;
use super::graph::zeCommandQueueExecuteCommandLists;
use super::memory::{zeMemAllocHost, zeMemFree};
use super::stream::{
    zeCommandListClose, zeCommandListCreate, zeCommandListDestroy, zeCommandListReset,
    zeCommandQueueCreate, zeCommandQueueDestroy, zeCommandQueueSynchronize,
};
use crate::checker::{Code, output};
use crate::sys::{In, Out};

/// In nanoseconds.
const PATIENCE: u64 = 1_000_000_000;

/// The staging buffer starts with a pattern. Fills copy from it, as copy engines differ in the
/// patterns and alignments that they can fill with.
const PATTERN_ROOM: u64 = 128 << 10;
const READ_ROOM: u64 = 896 << 10;

/// Its handles are zero until they are made, and valid from then until [`close`](Self::close).
pub struct Channel {
    context: Handle,
    queue: Handle,
    list: Handle,
    staging: u64,
    pattern: Option<Pattern>,
    /// The device memory of a transfer that was submitted and has not been seen to end.
    outstanding: Vec<Span>,
    /// Blocks to free once it has.
    doomed: Vec<u64>,
}

impl Channel {
    pub fn open(context: Handle, gpu: Handle) -> Result<Self, Status> {
        let (ordinal, index) = last_engine(gpu)?;
        let queue = QueueDesc {
            ordinal,
            index,
            flags: 0,
            mode: abi::ASYNCHRONOUS,
            priority: 0,
        };
        let (queue, host) = (
            Tagged::new(abi::QUEUE_DESC, queue),
            Tagged::new(abi::HOST_DESC, HostDesc { flags: 0 }),
        );
        let mut it = Self {
            context,
            queue: 0,
            list: 0,
            staging: 0,
            pattern: None,
            outstanding: Vec::new(),
            doomed: Vec::new(),
        };
        // SAFETY: the context is running.
        let mut make = || unsafe {
            it.queue = output(|out| zeCommandQueueCreate(context, gpu, In::to(&queue), out))?;
            it.list = new_list(context, gpu, ordinal)?;
            it.staging = output(|out| {
                zeMemAllocHost(context, In::to(&host), PATTERN_ROOM + READ_ROOM, 0, out)
            })?;
            Ok(())
        };
        match make() {
            Ok(()) => Ok(it),
            Err(status) => {
                it.close();
                Err(status)
            }
        }
    }

    /// What a transfer is still using is left to the end of the context.
    pub fn close(mut self) {
        if self.settle(PATIENCE).is_err() {
            return;
        }
        // SAFETY: the handles are this channel's, and no work uses them.
        unsafe {
            if self.list != 0 {
                zeCommandListDestroy(self.list);
            }
            if self.queue != 0 {
                zeCommandQueueDestroy(self.queue);
            }
            if self.staging != 0 {
                zeMemFree(self.context, self.staging);
            }
        }
    }

    pub fn is_stalled(&self) -> bool {
        !self.outstanding.is_empty()
    }

    /// Returns whether the free of `block` has to wait, and is now the channel's job.
    pub fn free_later(&mut self, block: Span) -> bool {
        let needed = self
            .outstanding
            .iter()
            .any(|span| span.intersection(block).is_some());
        self.doomed.extend(needed.then_some(block.start));
        needed
    }

    pub fn fill(&mut self, spans: &[Span], pattern: Pattern) -> Result<(), Status> {
        self.settle(0)?;
        if self.pattern.replace(pattern) != Some(pattern) {
            pattern.write(0, self.staged(0, PATTERN_ROOM));
        }
        let staging = self.staging;
        let pieces = spans.iter().flat_map(|span| span.pieces(PATTERN_ROOM - 4));
        self.run(
            spans,
            pieces.map(|to| (to.start, staging + to.start % 4, to.len)),
        )
    }

    pub fn read(&mut self, spans: &[Span], mut bytes: &mut [u8]) -> Result<(), Status> {
        self.settle(0)?;
        let mut pieces = spans
            .iter()
            .flat_map(|span| span.pieces(READ_ROOM))
            .peekable();
        while pieces.peek().is_some() {
            let (mut copies, mut size) = (Vec::new(), 0);
            while let Some(from) = pieces.next_if(|from| size + from.len <= READ_ROOM) {
                copies.push((self.staging + PATTERN_ROOM + size, from.start, from.len));
                size += from.len;
            }
            // Or a driver that executes nothing could seem to have read what was here before.
            self.staged(PATTERN_ROOM, size).fill(0);
            self.run(spans, copies.into_iter())?;
            let into = bytes
                .split_off_mut(..size as usize)
                .expect("room for every span");
            into.copy_from_slice(self.staged(PATTERN_ROOM, size));
        }
        Ok(())
    }

    fn staged(&mut self, offset: u64, size: u64) -> &mut [u8] {
        // SAFETY: the range is in the staging buffer, which callers use only between transfers.
        unsafe { std::slice::from_raw_parts_mut((self.staging + offset) as *mut u8, size as usize) }
    }

    /// Each copy is a destination, a source and a size.
    fn run(
        &mut self,
        spans: &[Span],
        copies: impl Iterator<Item = (u64, u64, u64)>,
    ) -> Result<(), Status> {
        let list = self.list;
        // SAFETY: the list is idle, and the checker keeps the spans allocated during the call.
        unsafe {
            zeCommandListReset(list).result()?;
            for (to, from, size) in copies {
                zeCommandListAppendMemoryCopy(list, to, from, size, 0, 0, In::NULL).result()?;
            }
            zeCommandListClose(list).result()?;
            zeCommandQueueExecuteCommandLists(self.queue, 1, In::to(&list), 0).result()?;
        }
        self.outstanding.extend(spans);
        self.settle(PATIENCE)
    }

    /// Waits for the outstanding transfer, if there is one.
    fn settle(&mut self, timeout: u64) -> Result<(), Status> {
        if self.is_stalled() {
            // SAFETY: the queue is this channel's.
            unsafe { zeCommandQueueSynchronize(self.queue, timeout) }.result()?;
            self.outstanding.clear();
            for block in self.doomed.drain(..) {
                // SAFETY: the block's free was handed over, and nothing uses it any more.
                unsafe { zeMemFree(self.context, block) };
            }
        }
        Ok(())
    }
}

/// A regular list of devsan's own.
pub fn new_list(context: Handle, gpu: Handle, ordinal: u32) -> Result<Handle, Status> {
    let desc = Tagged::new(abi::LIST_DESC, ListDesc { ordinal, flags: 0 });
    // SAFETY: callers name a running context.
    output(|out| unsafe { zeCommandListCreate(context, gpu, In::to(&desc), out) })
}

/// The ordinal and index of the last engine that can copy. Copy engines come after compute ones.
fn last_engine(gpu: Handle) -> Result<(u32, u32), Status> {
    let blank = Tagged::new(
        abi::GROUP_PROPERTIES,
        Group {
            flags: 0,
            max_pattern: 0,
            engines: 0,
        },
    );
    let ask = |count: &mut u32, groups: Out<Tagged<Group>>| {
        // SAFETY: `groups` is null, or has room for `count`.
        unsafe { zeDeviceGetCommandQueueGroupProperties(gpu, Out::to(count), groups) }.result()
    };
    let mut count = 0;
    ask(&mut count, Out::NULL)?;
    let mut groups = vec![blank; count as usize];
    ask(&mut count, Out::to_all(&mut groups))?;
    let copies = |group: &Tagged<Group>| {
        group.fields.flags & (abi::GROUP_COMPUTES | abi::GROUP_COPIES) != 0
            && group.fields.engines > 0
    };
    let ordinal = groups
        .iter()
        .rposition(copies)
        .ok_or(Status(abi::UNSUPPORTED_FEATURE))?;
    Ok((ordinal as u32, groups[ordinal].fields.engines - 1))
}
