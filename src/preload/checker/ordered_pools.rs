//! The runtimes' pools of stream-ordered memory, whose limits and figures must not show padding or
//! the quarantine.

use devsan_shadow::{Buffer, BufferRef, Id};
use hashbrown::HashMap;

use super::canaries::Reason;
use super::deferred::Evidence;
use super::quarantine::Raised;
use super::{Checker, Stream};

#[derive(Clone, Copy, Default)]
pub struct PoolTraits {
    /// Its buffers are neither padded nor held: it has a limit, or other processes can import them.
    pub is_exact: bool,
    pub is_on_host: bool,
}

/// What a program can ask about the bytes of a pool.
#[derive(Clone, Copy)]
pub enum PoolFigure {
    Used,
    MostUsed,
}

#[derive(Default)]
struct Pool {
    traits: PoolTraits,
    /// The size of each block that the pool takes for used.
    blocks: HashMap<BufferRef, u64>,
    /// Their sum.
    taken: u64,
    /// The bytes of its live buffers, and their peak.
    used: u64,
    most_used: u64,
}

#[derive(Default)]
pub(super) struct Pools {
    by_handle: HashMap<Id, Pool>,
    homes: HashMap<BufferRef, Id>,
    pub has_exact_one: bool,
}

impl Pools {
    pub fn traits(&self, pool: Option<Id>) -> PoolTraits {
        pool.and_then(|it| self.by_handle.get(&it))
            .map(|it| it.traits)
            .unwrap_or_default()
    }

    pub fn allocated(&mut self, handle: Id, buffer: BufferRef, record: &Buffer) {
        self.homes.insert(buffer, handle);
        let pool = self.by_handle.entry(handle).or_default();
        pool.blocks.insert(buffer, record.block.len);
        pool.taken += record.block.len;
        pool.used += record.user.len;
        pool.most_used = pool.most_used.max(pool.used);
    }

    pub fn freed(&mut self, buffer: BufferRef, record: &Buffer) {
        if let Some(pool) = self
            .homes
            .get(&buffer)
            .and_then(|it| self.by_handle.get_mut(it))
        {
            pool.used -= record.user.len;
        }
    }

    pub fn released(&mut self, buffer: BufferRef) {
        if let Some(pool) = self
            .homes
            .remove(&buffer)
            .and_then(|it| self.by_handle.get_mut(&it))
        {
            pool.taken -= pool.blocks.remove(&buffer).unwrap_or(0);
        }
    }

    fn forget(&mut self, handle: Id) {
        for buffer in self
            .by_handle
            .remove(&handle)
            .unwrap_or_default()
            .blocks
            .keys()
        {
            self.homes.remove(buffer);
        }
    }
}

impl Checker {
    /// The program has made a pool. The handle may have been another's.
    pub fn note_pool(&self, handle: Id, traits: PoolTraits) {
        let pools = &mut self.state().pools;
        pools.forget(handle);
        pools.has_exact_one |= traits.is_exact;
        pools.by_handle.entry(handle).or_default().traits = traits;
    }

    pub fn pool_traits(&self, pool: Option<Id>) -> PoolTraits {
        self.state().pools.traits(pool)
    }

    /// The figure that the runtime would have given in place of `theirs`.
    pub fn pool_figure(&self, handle: Id, figure: PoolFigure, theirs: u64) -> u64 {
        match (self.state().pools.by_handle.get(&handle), figure) {
            (None, _) => theirs,
            (Some(pool), PoolFigure::Used) => theirs.saturating_sub(pool.taken - pool.used),
            (Some(pool), PoolFigure::MostUsed) => theirs.min(pool.most_used),
        }
    }

    pub fn reset_most_used(&self, handle: Id) {
        if let Some(pool) = self.state().pools.by_handle.get_mut(&handle) {
            pool.most_used = pool.used;
        }
    }

    /// Whether [`drain_pool`](Self::drain_pool) may have anything to do.
    pub fn has_blocks_of(&self, handle: Id) -> bool {
        self.state()
            .pools
            .by_handle
            .get(&handle)
            .is_some_and(|it| !it.blocks.is_empty())
    }

    /// Gives a pool back what the quarantine has of it, on a `stream` of devsan's if its device
    /// would wait. Nothing of the program's is waited for.
    pub fn drain_pool(&self, handle: Id, stream: Option<&dyn Stream>) {
        let state = self.state();
        let pool = state.pools.by_handle.get(&handle);
        let mut blocks: Vec<_> = pool
            .iter()
            .flat_map(|it| it.blocks.keys().copied())
            .collect();
        drop(state);
        blocks.sort_unstable();
        self.settle(&blocks, Evidence::AskFences);

        let mut state = self.state();
        blocks.retain(|&buffer| state.shadow.discharge(buffer));
        let _leaving = Raised::leaving(self, &mut state);
        drop(state);
        self.verify(&blocks, Reason::default());
        blocks
            .into_iter()
            .for_each(|buffer| self.release(buffer, stream));
    }
}
