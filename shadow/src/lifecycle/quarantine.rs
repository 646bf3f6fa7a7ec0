//! How much freed memory is withheld from one heap's driver, and which block leaves next.
//!
//! The quarantine and the cache behind it share one budget.

use super::lists::{Arena, ArenaId};
use crate::{Buffer, BufferRef, PAGE, Phase, Shadow};

/// Blocks leave in batches of up to this many, so that one read-back serves them all.
const BATCH: usize = 64;
/// A process can have only so many mappings, and freed buffers must not take them all.
const LEAST_GUARDED: u64 = 64 << 10;

/// What a buffer's block takes of the budget.
pub(super) fn cost(buffer: &Buffer) -> u64 {
    let least = if buffer.is_guarded() {
        LEAST_GUARDED
    } else {
        PAGE
    };
    buffer.footprint().len.max(least)
}

/// In bytes.
#[derive(Clone, Copy)]
pub(super) struct Budget {
    /// Blocks leave when the quarantine holds more than this.
    high_water: u64,
    /// A batch ends when it holds no more than this.
    low_water: u64,
    /// For the quarantine and the cache together.
    pub total: u64,
}

impl Budget {
    /// A quarter of `total` is left for the cache if blocks can be reused.
    fn fixed(total: u64, has_cache: bool) -> Self {
        let high_water = if has_cache { total - total / 4 } else { total };
        Self {
            high_water,
            low_water: high_water - high_water / BATCH as u64,
            total,
        }
    }

    /// So few slots fit that a batch has to take a quarter. Cached ones count towards `guard_mb`.
    fn of_slots(total: u64) -> Self {
        Self {
            high_water: total,
            low_water: total - total / 4,
            total,
        }
    }
}

/// How much of a heap the program uses, for a budget that follows it.
#[derive(Default)]
pub(super) struct Demand {
    live: u64,
    peak: u64,
    /// The furthest that `live` has fallen from its peak: what a loop allocates and frees again.
    swing: u64,
    /// How often withheld blocks have filled the device.
    shortages: u32,
}

impl Demand {
    pub fn set_live(&mut self, bytes: u64) {
        (self.live, self.peak) = (bytes, self.peak.max(bytes));
        self.swing = self.swing.max(self.peak - bytes);
    }

    /// The quarantine always holds a quarter of the swing, or `least` bytes if that is more, and up to
    /// twice as much. The cache may fill the heap up to its peak, as a framework's would, and take as
    /// much again as the quarantine can for the sizes that the peak has no use for.
    fn budget(&self, least: u64) -> Budget {
        let low_water = least.max(self.swing.unbounded_shr(2 + self.shortages));
        Budget {
            high_water: 2 * low_water,
            low_water,
            total: self.peak - self.live + 4 * low_water,
        }
    }
}

impl Shadow {
    /// The budget of the quarantine that a block goes into.
    pub(super) fn budget(&self, record: &Buffer) -> Budget {
        let total = self.limits.quarantine;
        match &self.arena(record.arena()).demand {
            Some(demand) => demand.budget(total),
            None if record.is_guarded() => Budget::of_slots(total),
            None => Budget::fixed(total, record.class.is_some()),
        }
    }

    /// [`Budget::total`] of an arena.
    pub(super) fn room(&self, arena: ArenaId) -> u64 {
        let (least, demand) = (self.limits.quarantine, self.arena(arena).demand.as_ref());
        demand.map_or(least, |demand| demand.budget(least).total)
    }

    /// Whether a freed block would go into quarantine now.
    pub fn may_quarantine(&self, record: &Buffer) -> bool {
        self.lists.shortages == 0 && cost(record) <= self.room(record.arena())
    }

    /// Whether freed buffers are held at all. If not, their addresses come back at once.
    pub fn has_quarantine(&self) -> bool {
        self.limits.quarantine > 0
    }

    /// The block that must leave after `evicted` others, if any must. The `newest` always stays.
    pub(super) fn next_to_evict(
        &mut self,
        arena: ArenaId,
        newest: BufferRef,
        budget: Budget,
        evicted: usize,
    ) -> Option<BufferRef> {
        let level = match evicted {
            1..BATCH => budget.low_water,
            _ => budget.high_water,
        };
        loop {
            let Arena {
                quarantine,
                totals,
                guard_budget,
                ..
            } = self.arena(arena);
            let oldest = *quarantine.front()?;
            if self.phase_of(oldest) == Some(Phase::Quarantined) {
                // Freed buffers must not take the guard pages that live ones need.
                let is_full =
                    totals.quarantined > level || totals.guard_quarantined > guard_budget / 2;
                return (is_full && oldest != newest).then_some(oldest);
            }
            self.lists.arenas[usize::from(arena)].quarantine.pop_front();
        }
    }

    /// Before a queue has to grow, it loses the names of blocks that have left from the middle.
    pub(super) fn make_room_in_queue(&mut self, arena: ArenaId) {
        let queue = &mut self.lists.arenas[usize::from(arena)].quarantine;
        if queue.len() == queue.capacity() {
            let mut queue = std::mem::take(queue);
            queue.retain(|&buffer| self.phase_of(buffer) == Some(Phase::Quarantined));
            queue.reserve(queue.len() / 2);
            self.lists.arenas[usize::from(arena)].quarantine = queue;
        }
    }

    pub(super) fn drop_from_queue(&mut self, buffer: BufferRef) {
        let arena = usize::from(self[buffer].arena());
        let queue = &mut self.lists.arenas[arena].quarantine;
        let position = queue.iter().rposition(|&other| other == buffer);
        position.map(|position| queue.remove(position));
    }

    /// An allocation has failed and is about to try again, so nothing more is held until
    /// [`end_shortage`](Self::end_shortage).
    pub fn begin_shortage(&mut self) {
        self.lists.shortages += 1;
    }

    /// If withheld blocks `were_to_blame`, elastic quarantines hold less from now on.
    pub fn end_shortage(&mut self, were_to_blame: bool) {
        // In a child that a signal handler forked meanwhile, the count began anew.
        self.lists.shortages = self.lists.shortages.saturating_sub(1);
        for arena in self.lists.arenas.iter_mut().filter(|_| were_to_blame) {
            arena
                .demand
                .iter_mut()
                .for_each(|demand| demand.shortages += 1);
        }
    }
}
