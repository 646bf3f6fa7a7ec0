//! The runtimes' pools of stream-ordered memory, whose limits and figures must not show padding or
//! the quarantine.

use std::num::NonZeroU32;

use devsan_shadow::{Buffer, BufferRef, ByBuffer, Id};
use hashbrown::HashMap;

use super::quarantine::Raised;
use super::{Checker, Stream};

#[derive(Clone, Copy, Default)]
pub struct PoolTraits {
    /// Its buffers are neither padded nor held: it has a limit, or other processes can import them.
    pub is_exact: bool,
    pub is_on_host: bool,
    /// The ordinal of the GPU that it is on, if that is known.
    pub gpu: Option<u64>,
}

/// What a program can ask about the bytes of a pool.
#[derive(Clone, Copy)]
pub enum PoolFigure {
    Used,
    MostUsed,
    Reserved,
    MostReserved,
}

struct Pool {
    traits: PoolTraits,
    /// Of its blocks, and of no other pool's.
    class: NonZeroU32,
    /// The bytes of devsan's blocks that the pool takes for used.
    taken: u64,
    /// The bytes of its live buffers, and their peak. Not all of them need be in its blocks.
    used: u64,
    most_used: u64,
}

/// A buffer's pool, and its parts of that pool's figures.
struct Home {
    pool: Id,
    taken: u64,
    used: u64,
}

#[derive(Default)]
pub(super) struct Pools {
    by_handle: HashMap<Id, Pool>,
    /// Of each buffer that is live or held.
    homes: ByBuffer<Home>,
    made: u32,
    pub has_exact_one: bool,
}

impl Pools {
    pub fn traits(&self, pool: Option<Id>) -> PoolTraits {
        pool.and_then(|it| self.by_handle.get(&it))
            .map(|it| it.traits)
            .unwrap_or_default()
    }

    fn pool(&mut self, handle: Id) -> &mut Pool {
        self.by_handle.entry(handle).or_insert_with(|| {
            self.made += 1;
            Pool {
                traits: PoolTraits::default(),
                class: NonZeroU32::MIN.saturating_add(self.made),
                taken: 0,
                used: 0,
                most_used: 0,
            }
        })
    }

    pub fn class(&mut self, handle: Id) -> NonZeroU32 {
        self.pool(handle).class
    }

    /// The program has asked a pool for this buffer, whose block may not be the pool's own.
    pub fn allocated(&mut self, handle: Id, buffer: BufferRef, record: &Buffer, is_its_own: bool) {
        let taken = if is_its_own { record.block.len } else { 0 };
        self.homes.insert(
            buffer,
            Home {
                pool: handle,
                taken,
                used: record.user.len,
            },
        );
        let pool = self.pool(handle);
        pool.taken += taken;
        pool.used += record.user.len;
        pool.most_used = pool.most_used.max(pool.used);
    }

    pub fn has(&self, buffer: BufferRef) -> bool {
        self.homes.get(buffer).is_some()
    }

    pub fn freed(&mut self, buffer: BufferRef) {
        if let Some(home) = self.homes.get_mut(buffer) {
            let (pool, used) = (home.pool, std::mem::take(&mut home.used));
            self.pool(pool).used -= used;
        }
    }

    /// It need not have been freed first.
    pub fn released(&mut self, buffer: BufferRef) {
        if let Some(Home { pool, taken, used }) = self.homes.remove(buffer) {
            let pool = self.pool(pool);
            pool.taken -= taken;
            pool.used -= used;
        }
    }

    fn blocks_of(&self, handle: Id) -> impl Iterator<Item = BufferRef> {
        let own = self
            .homes
            .iter()
            .filter(move |(_, home)| home.pool == handle);
        own.map(|(buffer, _)| buffer)
    }

    fn forget(&mut self, handle: Id) {
        if self.by_handle.remove(&handle).is_some() {
            for buffer in self.blocks_of(handle).collect::<Vec<_>>() {
                self.homes.remove(buffer);
            }
        }
    }
}

impl Checker {
    /// The program has made a pool. The handle may have been another's.
    pub fn note_pool(&self, handle: Id, traits: PoolTraits) {
        let pools = &mut self.state().pools;
        pools.forget(handle);
        pools.has_exact_one |= traits.is_exact;
        pools.pool(handle).traits = traits;
    }

    pub fn pool_traits(&self, pool: Option<Id>) -> PoolTraits {
        self.state().pools.traits(pool)
    }

    /// The figure that the runtime would have given in place of `theirs`.
    pub fn pool_figure(&self, handle: Id, figure: PoolFigure, theirs: u64) -> u64 {
        let state = self.state();
        let Some(pool) = state.pools.by_handle.get(&handle) else {
            return theirs;
        };
        match figure {
            PoolFigure::Used | PoolFigure::Reserved => {
                theirs.saturating_sub(pool.taken) + pool.used
            }
            PoolFigure::MostUsed => pool.most_used,
            PoolFigure::MostReserved => theirs.max(pool.most_used),
        }
    }

    pub fn reset_most_used(&self, handle: Id) {
        if let Some(pool) = self.state().pools.by_handle.get_mut(&handle) {
            pool.most_used = pool.used;
        }
    }

    /// Whether [`drain_pool`](Self::drain_pool) may have anything to do.
    pub fn has_blocks_of(&self, handle: Id) -> bool {
        self.state().pools.blocks_of(handle).next().is_some()
    }

    /// Whether the pool has no live buffer. It might then reserve nothing, but for devsan's blocks.
    pub fn is_pool_unused(&self, handle: Id) -> bool {
        let pools = &self.state().pools;
        pools.by_handle.get(&handle).is_some_and(|it| it.used == 0)
    }

    /// Gives a pool back what the quarantine has of it, on a `stream` of devsan's if its device
    /// would wait. Nothing of the program's is waited for, so blocks stay that it may be using.
    pub fn drain_pool(&self, handle: Id, stream: Option<&dyn Stream>) {
        self.reclaim_loans();
        let mut blocks: Vec<_> = self.state().pools.blocks_of(handle).collect();
        blocks.sort_unstable();

        let mut state = self.state();
        blocks.retain(|&buffer| state.shadow.discharge(buffer));
        let _leaving = Raised::leaving(self, &mut state);
        drop(state);
        let blocks = self.verify_leaving(blocks);
        let order = stream.map(|it| self.order(it));
        blocks.into_iter().for_each(|it| self.release(it, order));
        self.unmap_idle_slots(false);
    }
}
