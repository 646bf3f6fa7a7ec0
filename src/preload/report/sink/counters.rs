//! How much this process has checked. Counting is on every hook's path, so it shares nothing.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use devsan_common::report::record::Totals;

#[derive(Clone, Copy)]
pub enum Counter {
    Allocations,
    Copies,
    /// Frees, launches and the like.
    OtherCalls,
    /// Allocations that got guard pages.
    Guarded,
    /// Allocations that got less padding, as `padding_mb` was used up.
    OverBudget,
    /// Of the program's own kernels.
    CheckedLaunches,
    UncheckedLaunches,
    /// In the code of the checked kernels.
    CheckedAccesses,
    UncheckedAccesses,
    /// By a simulated GPU.
    SkippedLaunches,
}

const COUNTERS: usize = Counter::SkippedLaunches as usize + 1;

#[repr(align(128))]
struct Slot([AtomicU64; COUNTERS]);

/// This many threads get a slot to themselves, and need no atomic addition. Later ones share the rest.
const OWNED: usize = 192;
const SHARED: usize = 64;

static SLOTS: [Slot; OWNED + SHARED] = [const { Slot([const { AtomicU64::new(0) }; COUNTERS]) }; _];
static THREADS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static SLOT: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Returns the new count of this thread's slot.
#[inline]
pub(super) fn add(counter: Counter, more: u64) -> u64 {
    let slot = SLOT.get().unwrap_or_else(assign_slot);
    let count = &SLOTS[slot].0[counter as usize];
    if slot >= OWNED {
        return count.fetch_add(more, Relaxed) + more;
    }
    let new = count.load(Relaxed) + more;
    count.store(new, Relaxed);
    new
}

#[cold]
fn assign_slot() -> usize {
    let nth = THREADS.fetch_add(1, Relaxed);
    let slot = if nth < OWNED {
        nth
    } else {
        OWNED + nth % SHARED
    };
    SLOT.set(Some(slot));
    slot
}

fn in_use() -> impl Iterator<Item = &'static [AtomicU64; COUNTERS]> {
    SLOTS.iter().take(THREADS.load(Relaxed)).map(|slot| &slot.0)
}

pub(super) fn totals() -> Totals {
    let sum = |counter: Counter| {
        in_use()
            .map(|slot| slot[counter as usize].load(Relaxed))
            .sum()
    };
    Totals {
        allocations: sum(Counter::Allocations),
        copies: sum(Counter::Copies),
        other_calls: sum(Counter::OtherCalls),
        guarded: sum(Counter::Guarded),
        over_budget: sum(Counter::OverBudget),
        checked_launches: sum(Counter::CheckedLaunches),
        unchecked_launches: sum(Counter::UncheckedLaunches),
        checked_accesses: sum(Counter::CheckedAccesses),
        unchecked_accesses: sum(Counter::UncheckedAccesses),
        skipped_launches: sum(Counter::SkippedLaunches),
    }
}

/// For a forked child, which has one thread.
pub(super) fn reset() {
    in_use().flatten().for_each(|count| count.store(0, Relaxed));
}
