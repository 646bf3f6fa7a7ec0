//! The lists and totals that follow from each block's phase. They change here and nowhere else: a
//! record is [unlisted](Shadow::unlist) before its phase changes, and [listed](Shadow::list) after.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use hashbrown::HashMap;

use super::cache::{BlockCache, CacheKey};
use super::quarantine::{self, Demand};
use crate::pending::Position;
use crate::{
    Backing, Buffer, BufferRef, Change, DeviceId, Footprint, Heap, Id, Memory, Origin, Phase,
    Place, PoolId, Shadow, StreamId, StreamPoint,
};

#[derive(Default)]
pub(crate) struct Lists {
    pub(super) arenas: Vec<Arena>,
    /// With the ends of that work.
    pub(super) awaiting_work: BTreeMap<BufferRef, Vec<Position>>,
    pub(super) last_polled: Option<BufferRef>,
    awaiting_release: BTreeSet<(DeviceId, BufferRef)>,
    /// The blocks of any phase that a stream has yet to finish with.
    busy: BTreeSet<(StreamPoint, BufferRef)>,
    /// Quarantined blocks whose streams have got to their frees. Some may have left since.
    unverified: Vec<BufferRef>,
    pools: HashMap<PoolId, PoolUsage>,
    /// How many allocations have failed and are about to try again.
    pub(super) shortages: usize,
}

/// An index into the arenas.
pub(crate) type ArenaId = u16;

/// What is held of one heap of one GPU, whose contexts share each budget.
pub(super) struct Arena {
    gpu: Id,
    heap: Heap,
    footprint: Footprint,
    /// Oldest first. It may still name blocks that have left from the middle.
    pub quarantine: VecDeque<BufferRef>,
    pub cache: BlockCache,
    pub totals: Totals,
    /// Set if the quarantine is elastic.
    pub demand: Option<Demand>,
    pub guard_budget: u64,
}

/// In bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Totals {
    live: u64,
    /// What redzones add to live buffers, with the driver's rounding.
    padding: u64,
    pub quarantined: u64,
    /// Slots are left out.
    pub cached: u64,
    /// What slots have mapped beyond their buffers. A cached one has no buffer.
    pub guard_overhead: u64,
    /// The part of that which is in quarantine.
    pub guard_quarantined: u64,
}

/// The figures of a runtime's pool, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PoolUsage {
    /// The program's live buffers. Not all of them need be in the pool's own blocks.
    pub used: u64,
    pub most_used: u64,
    /// The freed buffers whose blocks devsan holds.
    pub held: u64,
    /// The blocks that devsan has taken from the pool, live or held.
    pub taken: u64,
    /// The peaks of `taken` and `used`, since the program reset the peak of what the pool reserves.
    pub most_taken: u64,
    pub most_needed: u64,
}

/// Whether a record is being added to the totals, or taken off.
#[derive(Clone, Copy, PartialEq)]
enum Sign {
    Plus,
    Minus,
}

impl Sign {
    fn apply(self, total: &mut u64, bytes: u64) {
        *total = match self {
            Self::Plus => total.wrapping_add(bytes),
            Self::Minus => total.wrapping_sub(bytes),
        };
    }
}

impl Totals {
    #[inline]
    fn adjust(&mut self, record: &Buffer, footprint: Footprint, sign: Sign) {
        let (phase, len, size) = (record.phase(), record.footprint().len, record.user.len);
        match phase {
            Phase::Live => sign.apply(&mut self.live, len),
            Phase::Quarantined => sign.apply(&mut self.quarantined, quarantine::cost(record)),
            _ => {}
        }
        match (phase, record.is_guarded()) {
            (Phase::Cached, true) => sign.apply(&mut self.guard_overhead, len),
            (Phase::Cached, false) => sign.apply(&mut self.cached, quarantine::cost(record)),
            (Phase::AwaitingRelease, _) => {}
            (Phase::Quarantined, true) => {
                sign.apply(&mut self.guard_overhead, len - size);
                sign.apply(&mut self.guard_quarantined, len - size);
            }
            (_, true) => sign.apply(&mut self.guard_overhead, len - size),
            (_, false) if phase.is_live() && record.memory != Memory::Host => {
                sign.apply(&mut self.padding, footprint(len) - footprint(size))
            }
            (_, false) => {}
        }
    }
}

impl PoolUsage {
    fn adjust(&mut self, record: &Buffer, sign: Sign) {
        let total = if record.phase() == Phase::Live {
            &mut self.used
        } else {
            &mut self.held
        };
        sign.apply(total, record.user.len);
        if record.backing == Backing::Pool {
            sign.apply(&mut self.taken, record.block.len);
        }
        self.most_used = self.most_used.max(self.used);
        self.most_needed = self.most_needed.max(self.used);
        self.most_taken = self.most_taken.max(self.taken);
    }
}

impl Arena {
    fn new(gpu: Id, heap: Heap, footprint: Footprint, is_elastic: bool) -> Self {
        Self {
            gpu,
            heap,
            footprint,
            quarantine: VecDeque::new(),
            cache: BlockCache::default(),
            totals: Totals::default(),
            demand: is_elastic.then(Demand::default),
            guard_budget: 0,
        }
    }
}

impl Lists {
    pub(super) fn move_busy(
        &mut self,
        buffer: BufferRef,
        from: Option<StreamPoint>,
        to: Option<StreamPoint>,
    ) {
        from.map(|point| self.busy.remove(&(point, buffer)));
        to.map(|point| self.busy.insert((point, buffer)));
    }

    /// A block that is busy until `point`, or until an earlier point of that stream.
    pub(super) fn first_busy_up_to(&self, point: StreamPoint) -> Option<BufferRef> {
        let start = StreamPoint {
            sequence: 0,
            ..point
        };
        let &(first, buffer) = self.busy.range((start, BufferRef::FIRST)..).next()?;
        (first <= point).then_some(buffer)
    }
}

impl Shadow {
    /// The arena of a new device.
    pub(crate) fn arena_for(
        &mut self,
        Place { gpu, heap, .. }: Place,
        footprint: Footprint,
    ) -> ArenaId {
        let arenas = &mut self.lists.arenas;
        let known = arenas
            .iter()
            .position(|arena| (arena.gpu, arena.heap) == (gpu, heap));
        let index = known.unwrap_or_else(|| {
            arenas.push(Arena::new(
                gpu,
                heap,
                footprint,
                self.limits.is_elastic && heap == Heap::Ordered,
            ));
            arenas.len() - 1
        });
        index.try_into().expect("there are few GPUs")
    }

    #[inline]
    pub(super) fn arena(&self, id: ArenaId) -> &Arena {
        &self.lists.arenas[usize::from(id)]
    }

    pub(super) fn arena_id(&self, device: DeviceId) -> Option<ArenaId> {
        Some(self.devices.get(&device)?.arena)
    }

    /// Whether a block is one that this process has allocated, and still has.
    #[inline]
    pub(super) fn is_own_allocation(&self, record: &Buffer) -> bool {
        record.origin == Origin::Allocated
            && record.phase().is_allocated()
            && !self.is_inherited(record)
    }

    /// For a record that has just been put in the map.
    pub(crate) fn admit_record(&mut self, buffer: BufferRef) {
        self.lists
            .move_busy(buffer, None, self[buffer].busy_until());
        self.list(buffer);
    }

    /// For a record that is about to be dropped from the map.
    pub(crate) fn dismiss_record(&mut self, buffer: BufferRef) {
        self.unlist(buffer);
        self.lists
            .move_busy(buffer, self[buffer].busy_until(), None);
    }

    pub(super) fn list(&mut self, buffer: BufferRef) {
        self.update_lists(buffer, Sign::Plus);
    }

    pub(super) fn unlist(&mut self, buffer: BufferRef) {
        self.update_lists(buffer, Sign::Minus);
    }

    /// Puts a record on the lists of its phase and adds it to every total, or does the reverse.
    #[inline(always)]
    fn update_lists(&mut self, buffer: BufferRef, sign: Sign) {
        if self.books.is_some() && self[buffer].phase() == Phase::Live {
            let change = if sign == Sign::Plus {
                Change::Allocated
            } else {
                Change::Freed
            };
            self.book_record(&self[buffer].clone(), change);
        }
        let record = self.buffers[buffer.entry as usize].as_ref();
        let Some(record) = record.filter(|record| self.is_own_allocation(record)) else {
            return;
        };
        let (lists, phase) = (&mut self.lists, record.phase());
        if let Some(pool) = record.pool.and_then(|pool| lists.pools.get_mut(&pool)) {
            pool.adjust(record, sign);
        }
        let arena = &mut lists.arenas[usize::from(record.arena())];
        arena.totals.adjust(record, arena.footprint, sign);
        match (phase, sign) {
            (Phase::Live, _) => arena
                .demand
                .iter_mut()
                .for_each(|demand| demand.set_live(arena.totals.live)),
            (Phase::Quarantined, Sign::Plus) => {
                arena.quarantine.push_back(buffer);
                arena.cache.tick();
            }
            (Phase::Quarantined, Sign::Minus) => {
                _ = arena.quarantine.pop_front_if(|oldest| *oldest == buffer)
            }
            // A block that is waiting for its release can still serve, which saves that release.
            (Phase::Cached | Phase::AwaitingRelease, Sign::Plus) => {
                arena.cache.insert(buffer, record, CacheKey::of(record))
            }
            (Phase::Cached | Phase::AwaitingRelease | Phase::KeptForGraph, Sign::Minus) => {
                arena.cache.remove(buffer)
            }
            _ => {}
        }
        match (phase, sign) {
            (Phase::AwaitingWork, Sign::Plus) => _ = lists.awaiting_work.insert(buffer, Vec::new()),
            (Phase::AwaitingWork, Sign::Minus) => _ = lists.awaiting_work.remove(&buffer),
            (Phase::AwaitingRelease, Sign::Plus) => {
                _ = lists.awaiting_release.insert((record.device, buffer))
            }
            (Phase::AwaitingRelease, Sign::Minus) => {
                _ = lists.awaiting_release.remove(&(record.device, buffer))
            }
            _ => {}
        }
    }

    pub(super) fn list_for_graph(&mut self, buffer: BufferRef, reuser: StreamId) {
        let record = self[buffer].clone();
        let key = CacheKey::in_graph(record.device, reuser);
        self.lists.arenas[usize::from(record.arena())]
            .cache
            .insert(buffer, &record, Some(key));
    }

    /// In a new child, whose parent keeps all that is held.
    pub(crate) fn clear_lists(&mut self) {
        let Lists { arenas, pools, .. } = std::mem::take(&mut self.lists);
        let emptied =
            |old: Arena| Arena::new(old.gpu, old.heap, old.footprint, old.demand.is_some());
        (self.lists.arenas, self.lists.pools) = (arenas.into_iter().map(emptied).collect(), pools);
    }

    pub(super) fn note_unverified(&mut self, buffer: BufferRef) {
        let mut unverified = std::mem::take(&mut self.lists.unverified);
        self.push_pruned(&mut unverified, buffer, |record| {
            record.phase() == Phase::Quarantined
        });
        self.lists.unverified = unverified;
    }

    /// The blocks in quarantine that have not been verified since their streams got to their frees.
    pub fn take_unverified(&mut self) -> Vec<BufferRef> {
        let mut unverified = std::mem::take(&mut self.lists.unverified);
        unverified.retain(|&buffer| self.phase_of(buffer) == Some(Phase::Quarantined));
        unverified
    }

    /// The blocks of a device that earlier calls could not release.
    pub fn awaiting_release(&self, device: DeviceId) -> impl Iterator<Item = BufferRef> {
        let blocks = self
            .lists
            .awaiting_release
            .range((device, BufferRef::FIRST)..);
        blocks.map_while(move |&(of, buffer)| (of == device).then_some(buffer))
    }

    /// The blocks of a GPU that are in quarantine or past it.
    pub(crate) fn listed_on(&self, gpu: Id) -> impl Iterator<Item = &Buffer> {
        let arenas = self
            .lists
            .arenas
            .iter()
            .filter(move |arena| arena.gpu == gpu);
        let is_queued = |block: &BufferRef| self.phase_of(*block) == Some(Phase::Quarantined);
        let blocks = arenas.flat_map(move |arena| {
            arena
                .quarantine
                .iter()
                .copied()
                .filter(is_queued)
                .chain(arena.cache.blocks())
        });
        let records = blocks.map(|block| &self[block]);
        records.filter(|record| record.phase().is_held())
    }

    /// The bytes that redzones add to the live buffers of a GPU, with the driver's rounding.
    pub fn padding_on(&self, gpu: Id) -> u64 {
        let arenas = self.lists.arenas.iter().filter(|arena| arena.gpu == gpu);
        arenas.map(|arena| arena.totals.padding).sum()
    }

    /// The bytes that guard pages add to the heap of `device`. From now on, its cache keeps that
    /// within `budget` as far as it can.
    pub fn guard_overhead(&mut self, device: DeviceId, budget: u64) -> u64 {
        self.arena_id(device).map_or(0, |id| {
            let arena = &mut self.lists.arenas[usize::from(id)];
            arena.guard_budget = budget;
            arena.totals.guard_overhead
        })
    }

    pub fn add_pool(&mut self, pool: PoolId) {
        self.lists.pools.insert(pool, PoolUsage::default());
    }

    pub fn remove_pool(&mut self, pool: PoolId) {
        self.lists.pools.remove(&pool);
    }

    pub fn pool_usage(&mut self, pool: PoolId) -> Option<&mut PoolUsage> {
        self.lists.pools.get_mut(&pool)
    }

    /// For tests: panics unless each block is on exactly the lists of its phase, and every total is the
    /// sum of its blocks.
    pub fn assert_consistent(&self) {
        let lists = &self.lists;
        let (mut totals, mut listings) = (vec![Totals::default(); lists.arenas.len()], 0);
        let in_quarantine: BTreeSet<_> = lists
            .arenas
            .iter()
            .flat_map(|arena| &arena.quarantine)
            .collect();
        for buffer in self
            .own(None)
            .into_iter()
            .filter(|&buffer| self.is_own_allocation(&self[buffer]))
        {
            let (record, phase) = (&self[buffer], self[buffer].phase());
            let arena = self.arena(record.arena());
            let is_cached = arena.cache.contains(buffer);
            let found = [
                is_cached,
                lists.awaiting_work.contains_key(&buffer),
                lists.awaiting_release.contains(&(record.device, buffer)),
                record
                    .busy_until()
                    .is_some_and(|point| lists.busy.contains(&(point, buffer))),
            ];
            let expected = [
                matches!(phase, Phase::Cached | Phase::AwaitingRelease)
                    || (phase == Phase::KeptForGraph && is_cached),
                phase == Phase::AwaitingWork,
                phase == Phase::AwaitingRelease,
                record.busy_until().is_some(),
            ];
            assert_eq!(found, expected, "{record:x?}");
            assert!(
                phase != Phase::Quarantined || in_quarantine.contains(&buffer),
                "{record:x?}"
            );
            listings += found.into_iter().filter(|&is_listed| is_listed).count();
            totals[usize::from(record.arena())].adjust(record, arena.footprint, Sign::Plus);
        }
        let cached: usize = lists.arenas.iter().map(|arena| arena.cache.len()).sum();
        assert_eq!(
            listings,
            cached + lists.awaiting_work.len() + lists.awaiting_release.len() + lists.busy.len()
        );
        assert!(lists.arenas.iter().map(|arena| arena.totals).eq(totals));
    }
}
