//! devsan's own transfers: copies to and from a staging buffer, on a queue of its own.

use std::time::Duration;

use devsan_shadow::{Pattern, Span};

use super::abi::{self, Handle, HostDesc, Status, Tagged};
use super::engines::{Engine, Engines, TRANSFER_TIMEOUT};
use super::memory::{zeMemAllocHost, zeMemFree};
use crate::checker::{Code, output};
use crate::sys::In;

/// The staging buffer starts with a pattern. Fills copy from it, as copy engines differ in the
/// patterns and alignments that they can fill with.
const PATTERN_ROOM: u64 = 128 << 10;
const READ_ROOM: u64 = 892 << 10;
const SCRATCH_ROOM: u64 = 4 << 10;

pub struct Channel {
    context: Handle,
    engines: Engines,
    staging: u64,
    pattern: Option<Pattern>,
    /// A transfer that was submitted and has not been seen to end, and its device memory.
    outstanding: Option<(Engine, Vec<Span>)>,
    /// Blocks to free once it has.
    doomed: Vec<u64>,
}

impl Channel {
    pub fn open(context: Handle, gpu: Handle) -> Result<Self, Status> {
        let engines = Engines::open(context, gpu)?;
        let host = Tagged::new(abi::HOST_DESC, HostDesc { flags: 0 });
        let size = PATTERN_ROOM + READ_ROOM + SCRATCH_ROOM;
        // SAFETY: the context is running.
        match output(|out| unsafe { zeMemAllocHost(context, In::to(&host), size, 0, out) }) {
            Ok(staging) => Ok(Self {
                context,
                engines,
                staging,
                pattern: None,
                outstanding: None,
                doomed: Vec::new(),
            }),
            Err(status) => {
                engines.close();
                Err(status)
            }
        }
    }

    /// What a transfer is still using is left to the end of the context.
    pub fn close(mut self) {
        if self.settle(TRANSFER_TIMEOUT).is_ok() {
            self.engines.close();
            // SAFETY: the buffer is this channel's, and no work uses it.
            unsafe { zeMemFree(self.context, self.staging) };
        }
    }

    pub fn scratch(&self) -> Span {
        Span::new(self.staging + PATTERN_ROOM + READ_ROOM, SCRATCH_ROOM)
    }

    pub fn is_stalled(&self) -> bool {
        self.outstanding.is_some()
    }

    /// Returns whether the free of `block` has to wait, and is now the channel's job.
    pub fn free_later(&mut self, block: Span) -> bool {
        let mut spans = self.outstanding.iter().flat_map(|transfer| &transfer.1);
        let needed = spans.any(|span| span.intersection(block).is_some());
        self.doomed.extend(needed.then_some(block.start));
        needed
    }

    pub fn fill(&mut self, spans: &[Span], pattern: Pattern) -> Result<(), Status> {
        self.settle(Duration::ZERO)?;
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
        self.settle(Duration::ZERO)?;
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
        let engine = self.engines.pick()?;
        // SAFETY: the checker keeps the spans allocated during the call, and `free_later` after it.
        unsafe { engine.start(copies) }?;
        self.outstanding = Some((engine, spans.to_vec()));
        self.settle(TRANSFER_TIMEOUT)
    }

    /// Waits for the outstanding transfer, if there is one.
    fn settle(&mut self, timeout: Duration) -> Result<(), Status> {
        if let Some((engine, _)) = self.outstanding {
            engine.wait(timeout).result()?;
            self.outstanding = None;
            for block in self.doomed.drain(..) {
                // SAFETY: the block's free was handed over, and nothing uses it any more.
                unsafe { zeMemFree(self.context, block) };
            }
        }
        Ok(())
    }
}
