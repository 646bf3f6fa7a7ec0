//! Freed blocks that are held back from one heap's driver, oldest first.
//!
//! A block that leaves is verified and then released or, if its runtime allows, kept as a spare
//! for the next allocation just like it. Spares come out of the same budget.

use std::collections::VecDeque;
use std::num::NonZeroU32;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use crate::{BufferRef, DeviceId, PAGE};

/// Blocks leave in batches of up to this many, so that one read-back serves them all.
const BATCH: usize = 64;
/// Spares are searched in order.
const MOST_SPARES: usize = 512;

/// What must match for a spare to serve. With the same size, its redzones are already in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key {
    pub device: DeviceId,
    pub class: NonZeroU32,
    pub size: u64,
}

/// What a block takes of the budget.
pub(crate) fn cost(block_len: u64) -> u64 {
    block_len.max(PAGE)
}

type Turn = u64;

#[derive(Default)]
pub(crate) struct Quarantine {
    /// The cost of each block that is waiting, and its turn.
    waiting: HashMap<BufferRef, (u64, Turn)>,
    /// It may still name blocks that were [removed](Self::remove), or that have a later turn now.
    order: VecDeque<(BufferRef, Turn)>,
    turns: Turn,
    waiting_bytes: u64,
    spares: VecDeque<(Key, BufferRef, u64)>,
    spare_bytes: u64,
}

impl Quarantine {
    pub fn bytes(&self) -> u64 {
        self.waiting_bytes + self.spare_bytes
    }

    pub fn admit(&mut self, buffer: BufferRef, cost: u64) {
        self.turns += 1;
        let earlier = self.waiting.insert(buffer, (cost, self.turns));
        debug_assert!(earlier.is_none(), "a block is in quarantine once");
        self.order.push_back((buffer, self.turns));
        self.waiting_bytes += cost;
    }

    /// Takes out the blocks that must leave for the rest to fit in `budget`. The newest stays.
    pub fn evict(&mut self, budget: u64) -> Vec<BufferRef> {
        let mut leaving = Vec::new();
        if self.waiting_bytes > budget {
            let low_water = budget - budget / BATCH as u64;
            let level = |left: usize| if left < BATCH { low_water } else { budget };
            while self.waiting.len() > 1 && self.waiting_bytes > level(leaving.len()) {
                let (oldest, turn) = self.order.pop_front().expect("a waiting block");
                if let Entry::Occupied(entry) = self.waiting.entry(oldest)
                    && entry.get().1 == turn
                {
                    let (cost, _) = entry.remove();
                    self.waiting_bytes -= cost;
                    leaving.push(oldest);
                }
            }
        }
        leaving
    }

    /// Takes out one block, waiting or spare. Returns whether it was here.
    pub fn remove(&mut self, buffer: BufferRef) -> bool {
        let Some((cost, _)) = self.waiting.remove(&buffer) else {
            let position = self.spares.iter().position(|spare| spare.1 == buffer);
            return position.and_then(|at| self.remove_spare(at)).is_some();
        };
        self.waiting_bytes -= cost;
        if self.order.len() > 2 * self.waiting.len() {
            self.order
                .retain(|(buffer, turn)| self.waiting.get(buffer).is_some_and(|it| it.1 == *turn));
        }
        true
    }

    /// Every block, oldest first, and then the spares.
    pub fn blocks(&self) -> impl Iterator<Item = BufferRef> {
        let is_current =
            |(buffer, turn): &&(_, _)| self.waiting.get(buffer).is_some_and(|it| it.1 == *turn);
        let waiting = self.order.iter().filter(is_current).map(|it| it.0);
        waiting.chain(self.spares.iter().map(|spare| spare.1))
    }

    pub fn keep_spare(&mut self, key: Key, buffer: BufferRef, cost: u64) {
        self.spares.push_back((key, buffer, cost));
        self.spare_bytes += cost;
    }

    /// Takes out the next spare that no longer fits.
    pub fn excess_spare(&mut self, budget: u64) -> Option<BufferRef> {
        let over = self.bytes() > budget || self.spares.len() > MOST_SPARES;
        over.then(|| self.remove_spare(0))?
    }

    /// Takes out the oldest spare for `key` that `is_free`.
    pub fn take_spare(
        &mut self,
        key: Key,
        is_free: impl Fn(BufferRef) -> bool,
    ) -> Option<BufferRef> {
        let position = self
            .spares
            .iter()
            .position(|it| it.0 == key && is_free(it.1))?;
        self.remove_spare(position)
    }

    fn remove_spare(&mut self, position: usize) -> Option<BufferRef> {
        let (_, buffer, cost) = self.spares.remove(position)?;
        self.spare_bytes -= cost;
        Some(buffer)
    }
}
