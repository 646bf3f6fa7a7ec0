//! The one cache of blocks that can serve another allocation: a driver's, a pool's, slots, and those
//! that a capture has freed.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use hashbrown::HashMap;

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

/// Counts arrivals.
type Turn = u64;

/// Whether a block is a slot, and the logarithm of its size. Blocks age among their like.
type Shelf = (bool, u32);

struct Entry {
    key: Option<CacheKey>,
    size: u64,
    shelf: Option<Shelf>,
    turn: Turn,
}

#[derive(Default)]
pub(super) struct BlockCache {
    entries: HashMap<BufferRef, Entry>,
    /// By the size of the last buffer, and then oldest first. No bucket is empty.
    by_key: HashMap<CacheKey, BTreeMap<(u64, Turn), BufferRef>>,
    /// The blocks that are given up when the cache is too full.
    by_age: BTreeMap<(Shelf, Turn), BufferRef>,
    turns: Turn,
}

impl BlockCache {
    pub fn contains(&self, buffer: BufferRef) -> bool {
        self.entries.contains_key(&buffer)
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn insert(&mut self, buffer: BufferRef, record: &Buffer, key: Option<CacheKey>) {
        self.turns += 1;
        let (size, turn) = (record.user.len, self.turns);
        // A slot cannot be unmapped in a stream's order, so giving up a busy one would gain nothing.
        let is_busy_slot = record.is_guarded() && record.busy_until().is_some();
        let shelf = (record.phase() == Phase::Cached && !is_busy_slot)
            .then(|| (record.is_guarded(), size.max(PAGE).ilog2()));
        if let Some(key) = key {
            self.by_key
                .entry(key)
                .or_default()
                .insert((size, turn), buffer);
        }
        self.by_age
            .extend(shelf.map(|shelf| ((shelf, turn), buffer)));
        self.entries.insert(
            buffer,
            Entry {
                key,
                size,
                shelf,
                turn,
            },
        );
    }

    pub fn remove(&mut self, buffer: BufferRef) {
        let Some(Entry {
            key,
            size,
            shelf,
            turn,
        }) = self.entries.remove(&buffer)
        else {
            return;
        };
        if let Some(key) = key
            && let Some(bucket) = self.by_key.get_mut(&key)
        {
            bucket.remove(&(size, turn));
            if bucket.is_empty() {
                self.by_key.remove(&key);
            }
        }
        shelf.map(|shelf| self.by_age.remove(&(shelf, turn)));
    }

    fn find(
        &self,
        key: CacheKey,
        size: u64,
        fit: Fit,
        is_free: impl Fn(BufferRef) -> bool,
    ) -> Option<BufferRef> {
        let sizes = match fit {
            Fit::SameSize => (size, 0)..=(size, Turn::MAX),
            Fit::SameLength | Fit::LongEnough => (0, 0)..=(u64::MAX, Turn::MAX),
        };
        let is_longer = |other: &&CacheKey| {
            other.len >= key.len
                && CacheKey {
                    len: key.len,
                    ..**other
                } == key
        };
        let key = match fit {
            Fit::LongEnough => self
                .by_key
                .keys()
                .filter(is_longer)
                .min_by_key(|key| key.len)?,
            _ => &key,
        };
        let mut blocks = self.by_key.get(key)?.range(sizes).map(|(_, &block)| block);
        blocks.find(|&block| is_free(block))
    }

    /// The slot or other block that has taken most room for longest. Were it simply the oldest, a loop
    /// that needs a little more than the cache holds would never find a block.
    fn most_wasteful(&self, is_slot: bool) -> Option<BufferRef> {
        let oldest_from = |magnitude| {
            let mut shelves = self
                .by_age
                .range(((is_slot, magnitude), 0)..((is_slot, u32::MAX), 0));
            shelves
                .next()
                .map(|(&((_, magnitude), turn), &block)| (magnitude, turn, block))
        };
        let oldest = std::iter::successors(oldest_from(0), |&(magnitude, ..)| {
            oldest_from(magnitude + 1)
        });
        let waste =
            |&(magnitude, turn, _): &(u32, Turn, _)| u128::from(self.turns + 1 - turn) << magnitude;
        oldest.max_by_key(waste).map(|(.., block)| block)
    }
}

impl Shadow {
    /// A block for a buffer of `size` bytes, to [`reuse`](Self::reuse). One that no stream is using
    /// comes first, as it has been freed for longer.
    pub fn find_cached(&self, key: CacheKey, size: u64, fit: Fit) -> Option<BufferRef> {
        let cache = &self.arena(key.device)?.cache;
        // A block loses its class if it is found damaged while it is in the cache.
        let is_free = |block| !self[block].claimed && self[block].class.is_some();
        let find = |stream| cache.find(CacheKey { stream, ..key }, size, fit, is_free);
        find(None).or_else(|| find(Some(key.stream?)))
    }

    /// The oldest buffer of `size` bytes that was [kept](Self::keep_for_graph) for `reuser`.
    pub fn find_kept(&self, device: DeviceId, reuser: StreamId, size: u64) -> Option<BufferRef> {
        let key = CacheKey::in_graph(device, reuser);
        self.arena(device)?
            .cache
            .find(key, size, Fit::SameSize, |_| true)
    }

    pub(super) fn may_cache(&self, record: &Buffer) -> bool {
        let fits =
            self.may_quarantine(record) || (record.is_guarded() && self.lists.shortages == 0);
        fits && record.class.is_some()
    }

    /// A block that the cache has to give up, to stay within `quarantine_mb` or `guard_mb`.
    pub(super) fn excess_block(&self, device: DeviceId) -> Option<BufferRef> {
        let arena = self.arena(device)?;
        let is_full = arena.totals.quarantined + arena.totals.cached > self.room(device);
        let block = is_full.then(|| arena.cache.most_wasteful(false)).flatten();
        block.or_else(|| self.excess_slot(device, arena.guard_budget))
    }

    pub(super) fn excess_slot(&self, device: DeviceId, most: u64) -> Option<BufferRef> {
        let arena = self.arena(device)?;
        (arena.totals.guard_overhead > most).then(|| arena.cache.most_wasteful(true))?
    }
}
