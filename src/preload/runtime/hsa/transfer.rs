//! devsan's own copies to and from a GPU, which must never wait for the program.
//!
//! ROCr has three queues for the copies of a GPU. Each runs in order, so one copy that depends on
//! a signal holds back all that follows, perhaps until the very thread that is inside a hook sets
//! it. So once the program has made such a copy, a queue is used only after a harmless probe has
//! come through it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use devsan_shadow::{Pattern, Span};
use hashbrown::hash_map::{Entry, HashMap};
use parking_lot::{Mutex, RwLock};

use super::abi::*;
use super::channel::{Channel, HostMemory, IN_FLIGHT, Route, STAGING, TRANSFER_TIMEOUT, blocked};
use crate::checker::{DeviceError, split_for};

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
        Self {
            host,
            channels: Mutex::new(HashMap::new()),
            admission: RwLock::new(()),
            gated: AtomicU64::new(0),
            faulted: AtomicBool::new(false),
        }
    }

    /// Makes one of the program's copies that waits for something.
    pub fn admit_gated<T>(&self, submit: impl FnOnce() -> T) -> T {
        let _admitted = self.admission.read();
        self.gated.fetch_add(1, Relaxed);
        submit()
    }

    /// A GPU has faulted, so what is under way may never end.
    pub fn note_fault(&self) {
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

    pub fn fill(&self, gpu: Handle, spans: &[Span], pattern: Pattern) -> Result<(), DeviceError> {
        self.with_channel(gpu, Route::FOR_WRITES, |channel, route| {
            // Each piece starts in the staging area where the pattern is in step with its address.
            let pieces: Vec<_> = spans
                .iter()
                .flat_map(|span| span.pieces(STAGING - 4))
                .collect();
            let longest = pieces.iter().map(|piece| piece.len).max().unwrap_or(0);
            pattern.write(0, &mut channel.staged()[..longest as usize + 4]);
            pieces.chunks(IN_FLIGHT).try_for_each(|pieces| {
                let staging = channel.staging;
                let copy = |piece: &Span| (piece.start, staging + piece.start % 4, piece.len);
                channel.run(route, pieces.iter().map(copy), &self.faulted)
            })
        })
    }

    pub fn read(&self, gpu: Handle, spans: &[Span], bytes: &mut [u8]) -> Result<(), DeviceError> {
        const SLOT: u64 = STAGING / IN_FLIGHT as u64;
        let mut pieces: Vec<_> =
            split_for(spans.iter().flat_map(|span| span.pieces(SLOT)), bytes).collect();
        self.with_channel(gpu, Route::FOR_READS, |channel, route| {
            for pieces in pieces.chunks_mut(IN_FLIGHT) {
                let slots = (channel.staging..).step_by(SLOT as usize);
                let copies = slots
                    .zip(&*pieces)
                    .map(|(slot, (piece, _))| (slot, piece.start, piece.len));
                channel.run(route, copies, &self.faulted)?;
                for (slot, (_, into)) in channel.staged().chunks(SLOT as usize).zip(pieces) {
                    into.copy_from_slice(&slot[..into.len()]);
                }
            }
            Ok(())
        })
    }

    fn with_channel(
        &self,
        gpu: Handle,
        routes: &[Route],
        work: impl FnOnce(&mut Channel, Route) -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        let mut channels = self.channels.lock();
        if self.faulted.load(Relaxed) {
            return Err(DeviceError::Gone);
        }
        // A copy of the program's stays admitted for as long as its queue is full.
        let _alone = self
            .admission
            .try_write_for(TRANSFER_TIMEOUT)
            .ok_or_else(blocked)?;
        let channel = match channels.entry(gpu) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(room) => room.insert(Channel::open(self.host, gpu)?),
        };
        let route = channel.clear_route(routes, self.gated.load(Relaxed))?;
        work(channel, route)
    }
}
