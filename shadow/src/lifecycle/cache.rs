//! The one cache of blocks that can serve another allocation: a driver's, a pool's, slots, and those
//! that a capture has freed.

use std::collections::VecDeque;
use std::num::NonZeroU32;

use hashbrown::HashMap;

use super::lists::{Arena, ArenaId};
use crate::{Buffer, BufferRef, DeviceId, PAGE, Phase, Shadow, StreamId};

/// What must match for a block to serve.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CacheKey {
    pub device: DeviceId,
    /// See [`Buffer::class`].
    pub class: NonZeroU32,
    pub is_guarded: bool,
    /// The bytes of memory in the block.
    pub len: u64,
    /// The stream that has yet to finish with the block, and so is the only one that may have it.
    pub stream: Option<StreamId>,
}

impl CacheKey {
    pub(super) fn of(record: &Buffer) -> Option<Self> {
        Some(Self {
            device: record.device,
            class: record.class?,
            is_guarded: record.is_guarded(),
            len: record.footprint().len,
            stream: record.busy_until().map(|point| point.stream),
        })
    }

    /// A capture's stream may have any buffer of the right size that it has freed, however placed.
    pub(super) fn in_graph(device: DeviceId, reuser: StreamId) -> Self {
        Self {
            device,
            class: NonZeroU32::MAX,
            is_guarded: false,
            len: 0,
            stream: Some(reuser),
        }
    }
}

/// How closely a block must match.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fit {
    /// Its last buffer had the same size, so its redzones are in place.
    SameSize,
    SameLength,
    /// The shortest that is long enough. This looks at every key.
    LongEnough,
}

/// When a block came: after so many frees, and after so many other blocks.
type Turn = (u64, u64);

/// Whether a block is a slot, and the logarithm of its size. Blocks age among their like.
type Shelf = (bool, u32);

/// Blocks in the order of their arrival. Most leave from the front, and the others are found by their turns.
#[derive(Default)]
struct Fifo(VecDeque<(Turn, BufferRef)>);

impl Fifo {
    fn insert(&mut self, turn: Turn, buffer: BufferRef) {
        match self.0.back() {
            Some(newest) if newest.0 > turn => self.0.insert(
                self.0.partition_point(|other| other.0 < turn),
                (turn, buffer),
            ),
            _ => self.0.push_back((turn, buffer)),
        }
    }

    fn remove(&mut self, turn: Turn) {
        if self.0.pop_front_if(|oldest| oldest.0 == turn).is_none() {
            self.0
                .remove(self.0.partition_point(|other| other.0 < turn));
        }
    }
}

struct Entry {
    key: Option<CacheKey>,
    size: u64,
    shelf: Option<Shelf>,
    turn: Turn,
}

fn shelf_of(record: &Buffer) -> Option<Shelf> {
    // A slot cannot be unmapped in a stream's order, so giving up a busy one would gain nothing.
    let is_busy_slot = record.is_guarded() && record.busy_until().is_some();
    (record.phase() == Phase::Cached && !is_busy_slot)
        .then(|| (record.is_guarded(), record.user.len.max(PAGE).ilog2()))
}

#[derive(Default)]
struct Lists {
    /// And then by the size of the last buffer. Nothing in here is empty.
    by_key: HashMap<CacheKey, HashMap<u64, Fifo>>,
    /// The blocks that are given up when the cache is too full.
    by_age: HashMap<Shelf, Fifo>,
}

impl Lists {
    /// Moves a block from the lists that its `entry` names to those of `key` and `shelf`.
    fn file(
        &mut self,
        buffer: BufferRef,
        entry: &mut Entry,
        key: Option<CacheKey>,
        shelf: Option<Shelf>,
    ) {
        let Entry { size, turn, .. } = *entry;
        if entry.key != key {
            if let Some(old) = std::mem::replace(&mut entry.key, key) {
                let sizes = self.by_key.get_mut(&old).expect("it was filed");
                let blocks = sizes.get_mut(&size).expect("it was filed");
                blocks.remove(turn);
                if blocks.0.is_empty() && sizes.remove(&size).is_some() && sizes.is_empty() {
                    self.by_key.remove(&old);
                }
            }
            if let Some(key) = key {
                self.by_key
                    .entry(key)
                    .or_default()
                    .entry(size)
                    .or_default()
                    .insert(turn, buffer);
            }
        }
        if entry.shelf != shelf {
            if let Some(old) = std::mem::replace(&mut entry.shelf, shelf) {
                self.by_age
                    .get_mut(&old)
                    .expect("it was filed")
                    .remove(turn);
            }
            if let Some(shelf) = shelf {
                self.by_age.entry(shelf).or_default().insert(turn, buffer);
            }
        }
    }
}

#[derive(Default)]
pub(super) struct BlockCache {
    entries: HashMap<BufferRef, Entry>,
    lists: Lists,
    turns: Turn,
}

impl BlockCache {
    pub fn contains(&self, buffer: BufferRef) -> bool {
        self.entries.contains_key(&buffer)
    }

    pub fn blocks(&self) -> impl Iterator<Item = BufferRef> {
        self.entries.keys().copied()
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn insert(&mut self, buffer: BufferRef, record: &Buffer, key: Option<CacheKey>) {
        self.turns.1 += 1;
        let mut entry = Entry {
            key: None,
            size: record.user.len,
            shelf: None,
            turn: self.turns,
        };
        self.lists.file(buffer, &mut entry, key, shelf_of(record));
        self.entries.insert(buffer, entry);
    }

    /// The program has freed a buffer, which makes every block older.
    pub fn tick(&mut self) {
        self.turns.0 += 1;
    }

    /// Lists a block under the stream that it is busy in now, if it is here. It keeps its age.
    pub fn rekey(&mut self, buffer: BufferRef, record: &Buffer) {
        if let Some(entry) = self.entries.get_mut(&buffer) {
            self.lists
                .file(buffer, entry, CacheKey::of(record), shelf_of(record));
        }
    }

    pub fn remove(&mut self, buffer: BufferRef) {
        if let Some(mut entry) = self.entries.remove(&buffer) {
            self.lists.file(buffer, &mut entry, None, None);
        }
    }

    fn find(
        &self,
        key: CacheKey,
        size: u64,
        fit: Fit,
        is_free: impl Fn(BufferRef) -> bool,
    ) -> Option<BufferRef> {
        let is_longer = |other: &&CacheKey| {
            other.len >= key.len
                && CacheKey {
                    len: key.len,
                    ..**other
                } == key
        };
        let sizes = match fit {
            Fit::LongEnough => {
                &self.lists.by_key[self
                    .lists
                    .by_key
                    .keys()
                    .filter(is_longer)
                    .min_by_key(|key| key.len)?]
            }
            Fit::SameSize | Fit::SameLength => self.lists.by_key.get(&key)?,
        };
        let oldest = |blocks: &Fifo| {
            blocks
                .0
                .iter()
                .map(|&(_, block)| block)
                .find(|&block| is_free(block))
        };
        match fit {
            Fit::SameSize => oldest(sizes.get(&size)?),
            Fit::SameLength | Fit::LongEnough => sizes.values().find_map(oldest),
        }
    }

    /// The slot or other block that has taken most room for longest. Were it simply the oldest, a loop
    /// that needs a little more than the cache holds would never find a block.
    fn most_wasteful(&self, is_slot: bool) -> Option<BufferRef> {
        let waste = |(&(_, magnitude), blocks): (&Shelf, &Fifo)| {
            let &(turn, block) = blocks.0.front()?;
            Some((u128::from(self.turns.0 - turn.0) << magnitude, block))
        };
        let shelves = self
            .lists
            .by_age
            .iter()
            .filter(|(shelf, _)| shelf.0 == is_slot);
        shelves.filter_map(waste).max().map(|(_, block)| block)
    }
}

impl Shadow {
    /// A block for a buffer of `size` bytes, to [`reuse`](Self::reuse). One that no stream is using
    /// comes first, as it has been freed for longer.
    pub fn find_cached(&self, key: CacheKey, size: u64, fit: Fit) -> Option<BufferRef> {
        let cache = &self.arena(self.arena_id(key.device)?).cache;
        // A block loses its class if it is found damaged while it is in the cache.
        let is_free = |block| !self[block].claimed && self[block].class.is_some();
        let find = |stream| cache.find(CacheKey { stream, ..key }, size, fit, is_free);
        find(None).or_else(|| find(Some(key.stream?)))
    }

    /// The oldest buffer of `size` bytes that was [kept](Self::keep_for_graph) for `reuser`.
    pub fn find_kept(&self, device: DeviceId, reuser: StreamId, size: u64) -> Option<BufferRef> {
        let key = CacheKey::in_graph(device, reuser);
        self.arena(self.arena_id(device)?)
            .cache
            .find(key, size, Fit::SameSize, |_| true)
    }

    pub(super) fn may_cache(&self, record: &Buffer) -> bool {
        let fits =
            self.may_quarantine(record) || (record.is_guarded() && self.lists.shortages == 0);
        fits && record.class.is_some()
    }

    /// A block that the cache has to give up, to stay within `quarantine_mb` or `guard_mb`.
    pub(super) fn excess_block(&self, id: ArenaId) -> Option<BufferRef> {
        let arena = self.arena(id);
        let is_full = arena.totals.quarantined + arena.totals.cached > self.room(id);
        let block = is_full.then(|| arena.cache.most_wasteful(false)).flatten();
        block.or_else(|| arena.excess_slot(arena.guard_budget))
    }
}

impl Arena {
    pub(super) fn excess_slot(&self, most: u64) -> Option<BufferRef> {
        (self.totals.guard_overhead > most).then(|| self.cache.most_wasteful(true))?
    }
}
