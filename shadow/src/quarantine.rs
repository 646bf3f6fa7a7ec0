//! Freed blocks that are held back from one heap's driver, oldest first.
//!
//! A block that leaves is verified and then released or, if its runtime allows, kept as a spare
//! for the next allocation just like it. Spares come out of the same budget.

use std::collections::{BTreeMap, VecDeque};
use std::num::NonZeroU32;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use crate::{Buffer, BufferRef, DeviceId, PAGE};

/// Blocks leave in batches of up to this many, so that one read-back serves them all.
const BATCH: usize = 64;

/// What must match for a spare to serve. With the same size, its redzones are already in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SpareKey {
    pub device: DeviceId,
    pub class: NonZeroU32,
    pub size: u64,
    /// Stands for the stream that may have yet to finish with the block, or is 0.
    pub stream: u32,
}

/// A process can have only so many mappings, and freed buffers must not take them all.
const LEAST_GUARDED: u64 = 64 << 10;

/// What a buffer's block takes of the budget.
pub(crate) fn cost(buffer: &Buffer) -> u64 {
    let least = if buffer.is_guarded() {
        LEAST_GUARDED
    } else {
        PAGE
    };
    buffer.footprint().len.max(least)
}

/// In bytes.
#[derive(Clone, Copy)]
pub(crate) struct Budget {
    /// Blocks leave when more than this is waiting,
    waiting: u64,
    /// and a batch ends when no more than this is.
    low_water: u64,
    /// With the spares.
    pub total: u64,
}

impl Budget {
    pub fn fixed(total: u64, has_spares: bool) -> Self {
        let waiting = if has_spares { total - total / 4 } else { total };
        Self {
            waiting,
            low_water: waiting - waiting / BATCH as u64,
            total,
        }
    }

    /// For blocks with guard pages. So few of them fit that a batch has to take a quarter, which then
    /// are the spares.
    pub fn paged(total: u64) -> Self {
        Self {
            waiting: total,
            low_water: total - total / 4,
            total,
        }
    }
}

/// How much of a heap the program uses, for a budget that follows it.
#[derive(Default)]
pub(crate) struct Demand {
    live: u64,
    peak: u64,
    /// The furthest that `live` has fallen from its peak: what a loop allocates and frees again.
    swing: u64,
    /// How often what was held has filled the device.
    shortages: u32,
}

impl Demand {
    pub fn grow(&mut self, bytes: u64) {
        self.live += bytes;
        self.peak = self.peak.max(self.live);
    }

    pub fn shrink(&mut self, bytes: u64) {
        self.live = self.live.saturating_sub(bytes);
        self.swing = self.swing.max(self.peak - self.live);
    }

    pub fn note_shortage(&mut self) {
        self.shortages += 1;
    }

    /// A quarter of the swing always waits, or `least` bytes if that is more, and up to twice as much.
    /// Spares may fill the heap up to its peak, as the blocks in a framework's cache would, and take
    /// as much again as can wait for the sizes that the peak has no use for.
    pub fn budget(&self, least: u64) -> Budget {
        let share = self.swing.unbounded_shr(2 + self.shortages);
        let low_water = least.max(share);
        Budget {
            waiting: 2 * low_water,
            low_water,
            total: self.peak - self.live + 4 * low_water,
        }
    }
}

type Turn = u64;

/// Blocks in the order of their arrival. Any of them can be taken out.
struct Queue<T> {
    /// With the cost and the turn of each.
    members: HashMap<BufferRef, (T, u64, Turn)>,
    /// It may still name blocks that were taken out, or that have a later turn now.
    order: VecDeque<(BufferRef, Turn)>,
    bytes: u64,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self {
            members: HashMap::new(),
            order: VecDeque::new(),
            bytes: 0,
        }
    }
}

impl<T> Queue<T> {
    fn push(&mut self, buffer: BufferRef, member @ (_, cost, turn): (T, u64, Turn))
    where
        T: Copy,
    {
        let earlier = self.members.insert(buffer, member);
        debug_assert!(earlier.is_none(), "a block is in quarantine once");
        self.order.push_back((buffer, turn));
        self.bytes += cost;
    }

    fn pop(&mut self) -> Option<(BufferRef, T)> {
        loop {
            let (oldest, turn) = self.order.pop_front()?;
            if let Entry::Occupied(entry) = self.members.entry(oldest)
                && entry.get().2 == turn
            {
                let (value, cost, _) = entry.remove();
                self.bytes -= cost;
                return Some((oldest, value));
            }
        }
    }

    /// The turn of the oldest block.
    fn first_turn(&mut self) -> Option<Turn> {
        let is_stale =
            |(buffer, turn): &mut (_, _)| self.members.get(buffer).is_none_or(|it| it.2 != *turn);
        while self.order.pop_front_if(is_stale).is_some() {}
        self.order.front().map(|it| it.1)
    }

    fn remove(&mut self, buffer: BufferRef) -> Option<T> {
        let (value, cost, _) = self.members.remove(&buffer)?;
        self.bytes -= cost;
        if self.order.len() > 2 * self.members.len() + BATCH {
            let members = &self.members;
            self.order
                .retain(|(buffer, turn)| members.get(buffer).is_some_and(|it| it.2 == *turn));
        }
        Some(value)
    }

    fn blocks(&self) -> impl Iterator<Item = BufferRef> {
        let is_current =
            |(buffer, turn): &&(_, _)| self.members.get(buffer).is_some_and(|it| it.2 == *turn);
        self.order.iter().filter(is_current).map(|it| it.0)
    }
}

#[derive(Default)]
pub(crate) struct Quarantine {
    waiting: Queue<()>,
    /// By the logarithm of the size in their key.
    spares: BTreeMap<u32, Queue<SpareKey>>,
    spare_bytes: u64,
    /// The same spares, oldest first. No list is empty.
    by_key: HashMap<SpareKey, VecDeque<BufferRef>>,
    turns: Turn,
}

impl Quarantine {
    pub fn bytes(&self) -> u64 {
        self.waiting.bytes + self.spare_bytes
    }

    pub fn admit(&mut self, buffer: BufferRef, cost: u64) {
        self.turns += 1;
        self.waiting.push(buffer, ((), cost, self.turns));
    }

    /// Takes out the blocks that must leave for the rest to fit in `budget`. The newest stays.
    pub fn evict(&mut self, budget: Budget) -> Vec<BufferRef> {
        let mut leaving = Vec::new();
        if self.waiting.bytes > budget.waiting {
            let level = |left: usize| match left {
                ..BATCH => budget.low_water,
                _ => budget.waiting,
            };
            while self.waiting.members.len() > 1 && self.waiting.bytes > level(leaving.len()) {
                leaving.extend(self.waiting.pop().map(|it| it.0));
            }
        }
        leaving
    }

    /// Takes out one block, waiting or spare, whose buffer had `size` bytes. Returns whether it was here.
    pub fn remove(&mut self, buffer: BufferRef, size: u64) -> bool {
        if self.waiting.remove(buffer).is_some() {
            return true;
        }
        let key = self.change_spares(size.ilog2(), |it| it.remove(buffer));
        key.and_then(|key| self.unlist(key, |it| it == buffer))
            .is_some()
    }

    /// Every block that waits, oldest first, and then the spares.
    pub fn blocks(&self) -> impl Iterator<Item = BufferRef> {
        let spares = self.spares.values().flat_map(Queue::blocks);
        self.waiting.blocks().chain(spares)
    }

    pub fn keep_spare(&mut self, key: SpareKey, buffer: BufferRef, cost: u64) {
        self.turns += 1;
        let member = (key, cost, self.turns);
        self.change_spares(key.size.ilog2(), |it| it.push(buffer, member));
        self.by_key.entry(key).or_default().push_back(buffer);
    }

    /// Takes out a spare if they no longer fit: the one that has taken most room for longest. Were it
    /// simply the oldest, a loop that needs a little more than there is would never find one.
    pub fn excess_spare(&mut self, room: u64) -> Option<BufferRef> {
        if self.bytes() <= room {
            return None;
        }
        let waste = |(&magnitude, spares): (&u32, &mut Queue<_>)| {
            let age = self.turns + 1 - spares.first_turn()?;
            Some((u128::from(age) << magnitude.max(PAGE.ilog2()), magnitude))
        };
        let (_, magnitude) = self.spares.iter_mut().filter_map(waste).max()?;
        let (oldest, key) = self.change_spares(magnitude, Queue::pop)?;
        self.unlist(key, |it| it == oldest)
    }

    /// Takes out the oldest spare for `key` that `is_free`.
    pub fn take_spare(
        &mut self,
        key: SpareKey,
        is_free: impl Fn(BufferRef) -> bool,
    ) -> Option<BufferRef> {
        let spare = self.unlist(key, is_free)?;
        self.change_spares(key.size.ilog2(), |it| it.remove(spare));
        Some(spare)
    }

    fn change_spares<R>(
        &mut self,
        magnitude: u32,
        change: impl FnOnce(&mut Queue<SpareKey>) -> R,
    ) -> R {
        let spares = self.spares.entry(magnitude).or_default();
        self.spare_bytes -= spares.bytes;
        let result = change(spares);
        self.spare_bytes += spares.bytes;
        result
    }

    fn unlist(&mut self, key: SpareKey, wanted: impl Fn(BufferRef) -> bool) -> Option<BufferRef> {
        let list = self.by_key.get_mut(&key)?;
        let spare = list.remove(list.iter().position(|&it| wanted(it))?);
        if list.is_empty() {
            self.by_key.remove(&key);
        }
        spare
    }
}
