//! The runtimes' pools of stream-ordered memory, whose limits and figures must not show padding or
//! the quarantine.

use std::num::NonZeroU32;

use devsan_shadow::{Buffer, Id, Phase, PoolId};
use hashbrown::HashMap;

use crate::checker::reclaim::Leeway;
use crate::checker::{Checker, State};

#[derive(Clone, Copy, Default)]
pub struct PoolTraits {
    /// Its buffers are neither padded nor held: it has a limit, or other processes can import them.
    pub is_exact: bool,
    pub is_on_host: bool,
    /// The ordinal of the GPU that it is on, if that is known.
    pub gpu: Option<u64>,
}

/// What a program can ask about the bytes of a pool.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PoolFigure {
    Used,
    MostUsed,
    Reserved,
    MostReserved,
}

#[derive(Default)]
pub(in crate::checker) struct Pools {
    by_handle: HashMap<Id, (PoolId, PoolTraits)>,
    made: u32,
    pub has_exact_one: bool,
}

impl State {
    /// A pool that no hook saw made, such as a GPU's default one, is an ordinary one.
    pub(in crate::checker) fn pool(&mut self, handle: Id) -> (PoolId, PoolTraits) {
        let known = self.pools.by_handle.get(&handle).copied();
        known.unwrap_or_else(|| {
            (
                self.add_pool(handle, PoolTraits::default()),
                PoolTraits::default(),
            )
        })
    }

    fn add_pool(&mut self, handle: Id, traits: PoolTraits) -> PoolId {
        let pool = PoolId(NonZeroU32::MIN.saturating_add(self.pools.made));
        self.pools.made += 1;
        self.pools.has_exact_one |= traits.is_exact;
        self.shadow.add_pool(pool);
        if let Some((earlier, _)) = self.pools.by_handle.insert(handle, (pool, traits)) {
            self.shadow.remove_pool(earlier);
        }
        pool
    }
}

impl Checker {
    /// The program has made a pool. The handle may have been another's.
    pub fn note_pool(&self, handle: Id, traits: PoolTraits) {
        self.state().add_pool(handle, traits);
    }

    pub fn pool_traits(&self, handle: Id) -> PoolTraits {
        self.state().pool(handle).1
    }

    /// The figure that the runtime would have given without devsan. `ask` gets the one that it gives
    /// now, and `threshold` is how much freed memory the pool keeps.
    pub fn pool_figure<E>(
        &self,
        handle: Id,
        figure: PoolFigure,
        threshold: u64,
        ask: impl FnOnce() -> Result<u64, E>,
    ) -> Result<u64, E> {
        let usage = || {
            let mut state = self.state();
            let (pool, _) = state.pool(handle);
            state.shadow.pool_usage(pool).copied().unwrap_or_default()
        };
        // Such a pool would reserve nothing, and only the runtime knows what it rounds devsan's blocks to.
        if figure == PoolFigure::Reserved && threshold == 0 && usage().used == 0 {
            self.flush_pool(handle);
        }
        let (theirs, usage) = (ask()?, usage());
        let unseen = theirs.saturating_sub(usage.taken);
        // The pool would have kept the freed buffers that devsan holds, but served later ones from them.
        let kept = usage
            .held
            .min(threshold)
            .min(usage.most_needed - usage.used);
        Ok(match figure {
            PoolFigure::Used => unseen + usage.used,
            PoolFigure::MostUsed => usage.most_used,
            PoolFigure::Reserved => unseen + usage.used + kept,
            PoolFigure::MostReserved => theirs.saturating_sub(usage.most_taken) + usage.most_needed,
        })
    }

    /// The program has reset a peak.
    pub fn reset_pool_figure(&self, handle: Id, figure: PoolFigure) {
        let mut state = self.state();
        let (pool, _) = state.pool(handle);
        match (state.shadow.pool_usage(pool), figure) {
            (Some(usage), PoolFigure::MostUsed) => usage.most_used = usage.used,
            (Some(usage), PoolFigure::MostReserved) => {
                (usage.most_taken, usage.most_needed) = (usage.taken, usage.used)
            }
            _ => {}
        }
    }

    /// Gives a pool back what is withheld of it, as the program is trimming or destroying it. Cached
    /// slots go too, since they may have stood in for its memory.
    pub fn flush_pool(&self, handle: Id) {
        self.free_graph_allocations();
        let mut state = self.state();
        let (pool, _) = state.pool(handle);
        let is_wanted = |record: &Buffer| match record.phase() {
            Phase::AwaitingWork => false,
            Phase::Cached if record.is_guarded() => true,
            _ => record.pool == Some(pool),
        };
        let blocks = state.shadow.withheld(is_wanted);
        let actions = state.shadow.flush(&blocks);
        drop(state);
        self.reclaim(actions, Leeway::FLUSH);
    }
}
