//! Freed blocks that are held back from one GPU's driver, oldest first.
//!
//! A block that leaves is verified and then released or, if its runtime allows, kept as a spare
//! for the next allocation just like it. Spares come out of the same budget.

use std::collections::VecDeque;
use std::num::NonZeroU32;

use crate::{BufferRef, DeviceId, PAGE};

/// Blocks leave in batches of up to this many, so that one read-back serves them all.
const BATCH: usize = 64;
/// Spares are searched in order.
const MOST_SPARES: usize = 512;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub buffer: BufferRef,
    pub block_len: u64,
    pub key: Key,
}

/// What must match for a spare to serve. With the same size, its redzones are already in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key {
    pub device: DeviceId,
    pub class: Option<NonZeroU32>,
    pub size: u64,
}

impl Entry {
    pub fn cost(self) -> u64 {
        self.block_len.max(PAGE)
    }
}

#[derive(Default)]
struct Queue {
    entries: VecDeque<Entry>,
    bytes: u64,
}

impl Queue {
    fn push(&mut self, entry: Entry) {
        self.bytes += entry.cost();
        self.entries.push_back(entry);
    }

    fn remove(&mut self, position: usize) -> Option<BufferRef> {
        let entry = self.entries.remove(position)?;
        self.bytes -= entry.cost();
        Some(entry.buffer)
    }

    fn drain(&mut self, chosen: &impl Fn(DeviceId) -> bool, into: &mut Vec<BufferRef>) {
        for entry in std::mem::take(self).entries {
            if chosen(entry.key.device) {
                into.push(entry.buffer)
            } else {
                self.push(entry)
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct Quarantine {
    waiting: Queue,
    spares: Queue,
}

impl Quarantine {
    pub fn bytes(&self) -> u64 {
        self.waiting.bytes + self.spares.bytes
    }

    /// Takes in a block and returns those that must leave. One too big for the budget leaves at
    /// once, and displaces nothing.
    pub fn admit(&mut self, entry: Entry, budget: u64) -> Vec<BufferRef> {
        if entry.cost() > budget {
            return vec![entry.buffer];
        }
        self.waiting.push(entry);
        let share = if entry.key.class.is_some() {
            budget - budget / 4
        } else {
            budget
        };
        let mut leaving = Vec::new();
        if self.waiting.bytes > share {
            let low_water = share - share / BATCH as u64;
            while self.waiting.entries.len() > 1
                && self.waiting.bytes
                    > if leaving.len() < BATCH {
                        low_water
                    } else {
                        share
                    }
            {
                leaving.extend(self.waiting.remove(0));
            }
        }
        leaving
    }

    pub fn keep_spare(&mut self, entry: Entry) {
        self.spares.push(entry);
    }

    /// The next spare that no longer fits.
    pub fn excess_spare(&mut self, budget: u64) -> Option<BufferRef> {
        let over = self.bytes() > budget || self.spares.entries.len() > MOST_SPARES;
        over.then(|| self.spares.remove(0))?
    }

    pub fn take_spare(&mut self, key: Key) -> Option<BufferRef> {
        let position = self
            .spares
            .entries
            .iter()
            .position(|entry| entry.key == key)?;
        self.spares.remove(position)
    }

    /// Takes out every block of the chosen devices.
    pub fn drain(&mut self, chosen: &impl Fn(DeviceId) -> bool, into: &mut Vec<BufferRef>) {
        self.waiting.drain(chosen, into);
        self.spares.drain(chosen, into);
    }
}
