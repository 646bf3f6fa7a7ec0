//! The shadow map proper. This file keeps the records; its neighbours each add one topic.

mod access;
mod arguments;
mod arrays;
mod canaries;
mod damage;
mod extents;
mod free;
mod host;
mod leaks;
mod objects;
mod pools;
mod replay;
mod usage;
mod work;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

pub(crate) use self::arrays::HomeId;
pub use self::arrays::{Array, Home};
pub use self::canaries::{Claim, Job, LaunchBarrier, Outcome, Zones};
pub use self::damage::{Corruption, StrayWrite};
pub use self::extents::{Extent, Occupant};
pub use self::free::{Block, FreeCall};
pub use self::replay::Arrays;
pub use self::work::Unfinished;
use crate::index::{Tier, Writer};
use crate::lifecycle::{ArenaId, Lists};
use crate::pending::Pending;
use crate::{
    Buffer, BufferRef, Described, DeviceId, Footprint, Id, Index, Origin, Phase, Place, ScopeId,
    Span,
};

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Bytes held back, for each heap of each GPU.
    pub quarantine: u64,
    /// Of stream-ordered memory, more is held as the program allocates and frees more.
    pub is_elastic: bool,
    /// Bytes that are poisoned at the start of a freed buffer.
    pub poison: u64,
    /// How many buffers are remembered after they went back to the driver.
    pub history: usize,
}

pub(crate) struct Device {
    pub place: Place,
    pub footprint: Footprint,
    pub arena: ArenaId,
    /// Of its buffers, so that the end of one context need not look at those of the others.
    entries: HashSet<u32>,
}

pub struct Shadow {
    pub(crate) limits: Limits,
    pub(crate) index: Writer,
    /// By entry of the index.
    pub(crate) buffers: Vec<Option<Buffer>>,
    pub(crate) devices: HashMap<DeviceId, Device>,
    devices_made: u32,
    pub(crate) lists: Lists,
    /// Records that only remain to explain stale pointers, oldest first.
    history: VecDeque<BufferRef>,
    history_full: bool,
    /// How many records have made way for others.
    displaced: u64,
    /// Memory that has a handle, and no address.
    objects: HashMap<Id, Buffer>,
    /// By start.
    pools: BTreeMap<u64, pools::Pool>,
    homes: arrays::Homes,
    /// The buffers that each open scope allocated, freed or gave to a kernel, as entry and
    /// generation. With one item for each entry, even an endless scope stays bounded.
    scopes: HashMap<ScopeId, HashMap<u32, u32>>,
    launches: canaries::Launches,
    pub(crate) pending: Pending,
    recordings: replay::Recordings,
    kernels: work::Names,
    /// The scope that submitted work last.
    last_scope: Option<ScopeId>,
    forks: u16,
    pub(crate) books: Option<Box<usage::Books>>,
}

impl Shadow {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            index: Writer::default(),
            buffers: Vec::new(),
            devices: HashMap::new(),
            devices_made: 0,
            lists: Lists::default(),
            history: VecDeque::new(),
            history_full: false,
            displaced: 0,
            objects: HashMap::new(),
            pools: BTreeMap::new(),
            homes: arrays::Homes::default(),
            scopes: HashMap::new(),
            launches: canaries::Launches::default(),
            pending: Pending::default(),
            recordings: replay::Recordings::default(),
            kernels: work::Names::default(),
            last_scope: None,
            forks: 0,
            books: None,
        }
    }

    pub fn index(&self) -> Arc<Index> {
        self.index.index.clone()
    }

    pub fn attach(&mut self, place: Place, footprint: Footprint) -> DeviceId {
        self.devices_made += 1;
        let (device, entries) = (DeviceId(self.devices_made), HashSet::new());
        let arena = self.arena_for(place, footprint);
        self.devices.insert(
            device,
            Device {
                place,
                footprint,
                arena,
                entries,
            },
        );
        device
    }

    /// Whether one more buffer can be inserted.
    pub fn has_room(&self) -> bool {
        self.index.has_room()
    }

    /// Whether a freed buffer has had to be forgotten.
    pub fn history_full(&self) -> bool {
        self.history_full
    }

    /// Records a new buffer, unless it is empty or the map is full. The runtime has the last word
    /// on who owns an address, so records in its way are dropped.
    pub fn insert(&mut self, buffer: Buffer) -> Option<BufferRef> {
        let is_same_block = |&old: &BufferRef| {
            let old = &self[old];
            (old.block, old.device, old.origin) == (buffer.block, buffer.device, Origin::Allocated)
                && (!old.phase().is_live() && buffer.origin == Origin::Allocated)
        };
        if let Some(old) = self.block_at(buffer.block.start).filter(is_same_block) {
            self.clear(Tier::Mapping, buffer.block);
            return Some(self.replace(old, buffer));
        }
        if buffer.user.len > 0 {
            self.clear(Tier::of(buffer.origin), buffer.block);
        }
        self.insert_beside(buffer)
    }

    /// Records a new buffer in the block of `old`, which is quick as it leaves the tree as it is.
    pub(crate) fn replace(&mut self, old: BufferRef, mut buffer: Buffer) -> BufferRef {
        self.prepare_to_forget(old);
        let new = self.index.renew(old, buffer.user);
        self.add_to_scope(buffer.owner.scope(), new);
        buffer.forks = self.forks;
        buffer.set_arena(self[new].arena());
        if let Some(record) = self.buffers[new.entry as usize].replace(buffer) {
            self.recordings.outlive(old, &record);
        }
        self.admit_record(new);
        new
    }

    /// Records a new buffer that nothing of its tier is in the way of. What lies inside it stays.
    fn insert_beside(&mut self, mut buffer: Buffer) -> Option<BufferRef> {
        if buffer.user.len == 0 || !self.has_room() {
            return None;
        }
        debug_assert!(buffer.block.covers(buffer.user) && !buffer.claimed);
        let tier = Tier::of(buffer.origin);
        let inserted = self.index.insert(tier, buffer.block, buffer.usable());
        self.add_to_scope(buffer.owner.scope(), inserted);
        if let Some(device) = self.devices.get_mut(&buffer.device) {
            device.entries.insert(inserted.entry);
            buffer.set_arena(device.arena);
        }
        buffer.forks = self.forks;
        let entry = inserted.entry as usize;
        if entry >= self.buffers.capacity() {
            // By a sixteenth: doubling would double what a buffer can cost.
            self.buffers.reserve_exact(entry / 16 + 64);
        }
        self.buffers
            .resize_with(self.buffers.len().max(entry + 1), || None);
        self.buffers[entry] = Some(buffer);
        self.admit_record(inserted);
        Some(inserted)
    }

    /// Records memory that devsan did not allocate, and that may well be known already.
    pub fn adopt(&mut self, buffer: Buffer) {
        let mut owners = self
            .index
            .overlapping(Tier::of(buffer.origin), buffer.block);
        owners.retain(|&old| self[old].phase().is_allocated());
        match (buffer.origin, &owners[..]) {
            (Origin::Reserved | Origin::Mapped, _) | (_, []) => drop(self.insert(buffer)),
            (origin, &[old]) if (self[old].origin, self[old].user) == (origin, buffer.user) => {
                self[old].reopened = self[old].reopened.saturating_add(1);
            }
            // Registrations that overlap have no one bound, so none is enforced.
            (_, _) => {
                owners.retain(|&old| self[old].origin == Origin::Registered);
                for old in owners {
                    self.forget(old);
                }
            }
        }
    }

    /// Drops the records of memory from `origin` that reach into `span`, leaving no history.
    pub fn disown(&mut self, origin: Origin, span: Span) {
        for buffer in self.index.overlapping(Tier::of(origin), span) {
            match &mut self[buffer] {
                record if record.origin != origin => {}
                record if record.reopened > 0 => record.reopened -= 1,
                _ => drop(self.forget(buffer)),
            }
        }
    }

    #[inline]
    pub fn get(&self, buffer: BufferRef) -> Option<&Buffer> {
        self.buffers[buffer.entry as usize]
            .as_ref()
            .filter(|_| self.is_current(buffer))
    }

    #[inline]
    pub fn get_mut(&mut self, buffer: BufferRef) -> Option<&mut Buffer> {
        let current = self.is_current(buffer);
        self.buffers[buffer.entry as usize]
            .as_mut()
            .filter(|_| current)
    }

    #[inline]
    pub fn phase_of(&self, buffer: BufferRef) -> Option<Phase> {
        self.get(buffer).map(Buffer::phase)
    }

    #[inline]
    fn is_current(&self, buffer: BufferRef) -> bool {
        self.index.current(buffer.entry) == buffer
    }

    /// The buffer whose block, as the driver knows it, holds `address`.
    pub fn block_at(&self, address: u64) -> Option<BufferRef> {
        self.index.find(Tier::Block, address)
    }

    /// The chunk, mapping or block that holds `address`.
    pub fn innermost(&self, address: u64) -> Option<BufferRef> {
        Tier::INNERMOST_FIRST
            .into_iter()
            .find_map(|tier| self.index.find(tier, address))
    }

    /// The buffer, live or not, that is closest to `address`.
    pub fn nearest(&self, address: u64) -> Option<Described> {
        let records = self
            .buffers
            .iter()
            .flatten()
            .filter(|record| record.origin != Origin::Heap);
        let closest = || records.min_by_key(|record| record.user.distance(address));
        self.innermost(address)
            .map(|buffer| &self[buffer])
            .or_else(closest)
            .map(Buffer::describe)
    }

    /// Whether `buffer` came down from the parent of a forked process.
    #[inline]
    pub fn is_inherited(&self, buffer: &Buffer) -> bool {
        buffer.forks != self.forks
    }

    /// In a new child: the buffers keep their bounds, but they, the work on them and the blocks in
    /// quarantine are the parent's to check.
    pub fn forked(&mut self) {
        self.forks = self.forks.wrapping_add(1);
        self.clear_lists();
        self.books.iter_mut().for_each(|books| books.forked());
        self.launches = canaries::Launches::default();
        self.pending = Pending::default();
    }

    /// This process's own buffers, of one device or of all.
    pub fn own(&self, device: Option<DeviceId>) -> Vec<BufferRef> {
        let mut entries: Vec<_> = match device.map(|device| self.devices.get(&device)) {
            Some(device) => device
                .iter()
                .flat_map(|device| &device.entries)
                .copied()
                .collect(),
            None => (0..self.buffers.len() as u32).collect(),
        };
        entries.retain(|&entry| {
            self.buffers[entry as usize]
                .as_ref()
                .is_some_and(|record| !self.is_inherited(record))
        });
        entries.sort_unstable();
        entries
            .into_iter()
            .map(|entry| self.index.current(entry))
            .collect()
    }

    /// Drops a record that is history, because its address has a new owner.
    pub fn forget_history(&mut self, buffer: BufferRef) {
        if matches!(self.phase_of(buffer), Some(Phase::Released | Phase::Ended)) {
            self.forget(buffer);
        }
    }

    /// Drops all the history that reaches into `span`, because that has a new owner.
    pub fn forget_history_in(&mut self, span: Span) {
        for buffer in self.index.overlapping(Tier::Block, span) {
            self.forget_history(buffer);
        }
    }

    /// Drops a record, if it is still there.
    fn forget(&mut self, buffer: BufferRef) -> Option<Buffer> {
        self.get(buffer)?;
        self.prepare_to_forget(buffer);
        let record = self.buffers[buffer.entry as usize].take()?;
        self.index.remove(Tier::of(record.origin), buffer);
        if let Some(device) = self.devices.get_mut(&record.device) {
            device.entries.remove(&buffer.entry);
        }
        self.recordings.outlive(buffer, &record);
        Some(record)
    }

    fn prepare_to_forget(&mut self, buffer: BufferRef) {
        // Its address has a new owner, so the free has succeeded, though its thread has yet to say so.
        if self[buffer].phase() == Phase::Releasing {
            self.forget_contents(buffer);
        }
        self.dismiss_record(buffer);
    }

    /// Drops the mappings, chunks and pools that lay inside a buffer whose free has taken effect.
    pub(crate) fn forget_contents(&mut self, buffer: BufferRef) {
        let Buffer { origin, user, .. } = self[buffer];
        match Tier::of(origin) {
            Tier::Chunk | Tier::Heap => return,
            Tier::Mapping => self.clear(Tier::Chunk, user),
            Tier::Block => self.clear(Tier::Mapping, user),
        }
        self.drop_pools_in(user);
    }

    /// Drops the records of `tier`, and of the tiers inside it, that reach into `span`.
    fn clear(&mut self, tier: Tier, span: Span) {
        for &tier in &Tier::INNERMOST_FIRST[..=tier as usize] {
            if self.index.is_empty(tier) {
                continue;
            }
            for old in self.index.overlapping(tier, span) {
                self.displaced += 1;
                self.forget(old);
            }
        }
    }

    /// This may drop the oldest record there.
    pub(crate) fn add_to_history(&mut self, buffer: BufferRef) {
        self.history.push_back(buffer);
        if self.history.len() > self.limits.history
            && let Some(oldest) = self.history.pop_front()
        {
            self.history_full |= self.is_current(oldest);
            self.forget(oldest);
        }
    }

    pub(crate) fn add_to_scope(&mut self, scope: Option<ScopeId>, buffer: BufferRef) {
        if let Some(members) = scope.and_then(|scope| self.scopes.get_mut(&scope)) {
            members.insert(buffer.entry, buffer.generation);
        }
    }
}

/// For a `BufferRef` obtained under the same borrow. An older one needs [`Shadow::get`].
impl std::ops::Index<BufferRef> for Shadow {
    type Output = Buffer;

    #[inline]
    fn index(&self, buffer: BufferRef) -> &Buffer {
        debug_assert!(self.is_current(buffer));
        self.buffers[buffer.entry as usize]
            .as_ref()
            .expect("a buffer just looked up")
    }
}

impl std::ops::IndexMut<BufferRef> for Shadow {
    #[inline]
    fn index_mut(&mut self, buffer: BufferRef) -> &mut Buffer {
        debug_assert!(self.is_current(buffer));
        self.buffers[buffer.entry as usize]
            .as_mut()
            .expect("a buffer just looked up")
    }
}
