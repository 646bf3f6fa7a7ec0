//! devsan's own copies to and from a GPU, which must never wait for the program.
//!
//! ROCr has three queues for the copies of a GPU. Each runs in order, so one copy that depends on
//! a signal holds back all that follows, perhaps until the very thread that is inside a hook sets
//! it. Any of the three can copy either way. So once the program has made such a copy, a queue is
//! used only after a harmless probe has come through it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use devsan_shadow::{Pattern, Span};
use hashbrown::hash_map::{Entry, HashMap};
use parking_lot::{Mutex, RwLock};

use super::abi::*;
use super::channel::{Channel, HostMemory, IN_FLIGHT, PATIENCE, Route, STAGING, blocked};
use crate::checker::Trouble;

impl From<Status> for Trouble {
    fn from(status: Status) -> Self {
        match status {
            STATUS_ERROR_NOT_INITIALIZED => Self::Gone,
            Status(code) => Self::Failed(format!("a copy failed with status {code:#x}")),
        }
    }
}

pub struct Transfers {
    host: HostMemory,
    /// By GPU.
    channels: Mutex<HashMap<Handle, Channel>>,
    /// Shared by the program's copies that can block a queue, to keep them from slipping in
    /// between a probe and the work that relies on it.
    admission: RwLock<()>,
    /// How many such copies there have been.
    gated: AtomicU64,
    faulted: AtomicBool,
}

impl Transfers {
    pub fn new(host: HostMemory) -> Self {
        let (channels, admission, gated, faulted) = Default::default();
        Self {
            host,
            channels,
            admission,
            gated,
            faulted,
        }
    }

    /// Makes one of the program's copies that waits for something.
    pub fn admit_gated<T>(&self, submit: impl FnOnce() -> T) -> T {
        let _admitted = self.admission.read();
        self.gated.fetch_add(1, Relaxed);
        submit()
    }

    /// A GPU has faulted, so what is under way may never end.
    pub fn give_up(&self) {
        self.faulted.store(true, Relaxed);
    }

    pub fn close(&self) {
        if !self.faulted.load(Relaxed) {
            self.channels
                .lock()
                .drain()
                .for_each(|(_, channel)| channel.close());
        }
    }

    pub fn fill(&self, gpu: Handle, spans: &[Span], pattern: Pattern) -> Result<(), Trouble> {
        self.with_channel(gpu, |channel, route| {
            // Each piece starts in the staging area where the pattern is in step with its address.
            let pieces: Vec<_> = pieces(spans, STAGING - 4).collect();
            let longest = pieces.iter().map(|piece| piece.len).max().unwrap_or(0);
            pattern.write(0, &mut channel.staged()[..longest as usize + 4]);
            pieces.chunks(IN_FLIGHT).try_for_each(|pieces| {
                let staging = channel.staging;
                let copy = |piece: &Span| (piece.start, staging + piece.start % 4, piece.len);
                channel.run(route, pieces.iter().map(copy), &self.faulted)
            })
        })
    }

    pub fn read(&self, gpu: Handle, spans: &[Span], mut bytes: &mut [u8]) -> Result<(), Trouble> {
        const SLOT: u64 = STAGING / IN_FLIGHT as u64;
        self.with_channel(gpu, |channel, route| {
            for pieces in pieces(spans, SLOT).collect::<Vec<_>>().chunks(IN_FLIGHT) {
                let slots = (channel.staging..).step_by(SLOT as usize);
                let copies = slots.zip(pieces).map(|(slot, it)| (slot, it.start, it.len));
                channel.run(route, copies, &self.faulted)?;
                for (slot, piece) in channel.staged().chunks(SLOT as usize).zip(pieces) {
                    let into = bytes.split_off_mut(..piece.len as usize);
                    into.expect("room for every span")
                        .copy_from_slice(&slot[..piece.len as usize]);
                }
            }
            Ok(())
        })
    }

    fn with_channel(
        &self,
        gpu: Handle,
        work: impl FnOnce(&mut Channel, Route) -> Result<(), Trouble>,
    ) -> Result<(), Trouble> {
        let mut channels = self.channels.lock();
        if self.faulted.load(Relaxed) {
            return Err(Trouble::Gone);
        }
        // A copy of the program's stays admitted for as long as its queue is full.
        let _alone = self.admission.try_write_for(PATIENCE).ok_or_else(blocked)?;
        let channel = match channels.entry(gpu) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(room) => room.insert(Channel::open(self.host, gpu)?),
        };
        let route = channel.clear_route(self.gated.load(Relaxed))?;
        work(channel, route)
    }
}

/// Cuts spans into pieces of at most `most` bytes.
fn pieces(spans: &[Span], most: u64) -> impl Iterator<Item = Span> {
    spans.iter().flat_map(move |span| {
        let piece = move |at| Span::new(span.start + at, most.min(span.len - at));
        (0..span.len).step_by(most as usize).map(piece)
    })
}
