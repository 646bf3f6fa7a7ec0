//! The lists and totals that follow from each block's phase. They change here and nowhere else: a
//! record is [unlisted](Shadow::unlist) before its phase changes, and [listed](Shadow::list) after.

use std::collections::BTreeSet;

use hashbrown::HashMap;

use super::cache::{BlockCache, CacheKey};
use super::quarantine::{self, Demand};
use super::queue::Queue;
use crate::{
    Backing, Buffer, BufferRef, Change, DeviceId, Footprint, Heap, Id, Lane, Memory, Origin, Phase,
    PoolId, Shadow, StreamId, StreamPoint,
};

#[derive(Default)]
pub(crate) struct Lists {
    /// By GPU, so that its contexts share each budget.
    pub(super) arenas: HashMap<(Id, Heap), Arena>,
    /// With the lanes of that work. `None` is one that cannot be asked about.
    pub(super) awaiting_work: Queue<Vec<Option<Lane>>>,
    awaiting_release: BTreeSet<(DeviceId, BufferRef)>,
    /// The blocks of any phase that a stream has yet to finish with.
    busy: BTreeSet<(StreamPoint, BufferRef)>,
    /// Quarantined blocks whose streams have got to their frees. Some may have left since.
    unverified: Vec<BufferRef>,
    pools: HashMap<PoolId, PoolUsage>,
    /// How many allocations have failed and are about to try again.
    pub(super) shortages: usize,
}

/// What is held of one heap of one GPU.
#[derive(Default)]
pub(super) struct Arena {
    pub quarantine: Queue<()>,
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

type Adjust = fn(u64, u64) -> u64;

impl Totals {
    fn adjust(&mut self, record: &Buffer, footprint: Footprint, adjust: Adjust) {
        let (phase, len, size) = (record.phase(), record.footprint().len, record.user.len);
        let count = |total: &mut u64, bytes| *total = adjust(*total, bytes);
        match phase {
            Phase::Live => count(&mut self.live, len),
            Phase::Quarantined => count(&mut self.quarantined, quarantine::cost(record)),
            _ => {}
        }
        match (phase, record.is_guarded()) {
            (Phase::Cached, true) => count(&mut self.guard_overhead, len),
            (Phase::Cached, false) => count(&mut self.cached, quarantine::cost(record)),
            (Phase::AwaitingRelease, _) => {}
            (_, true) => count(&mut self.guard_overhead, len - size),
            (_, false) if phase.is_live() && record.memory != Memory::Host => {
                count(&mut self.padding, footprint(len) - footprint(size))
            }
            (_, false) => {}
        }
    }
}

impl PoolUsage {
    fn adjust(&mut self, record: &Buffer, adjust: Adjust) {
        let total = if record.phase() == Phase::Live {
            &mut self.used
        } else {
            &mut self.held
        };
        *total = adjust(*total, record.user.len);
        if record.backing == Backing::Pool {
            self.taken = adjust(self.taken, record.block.len);
        }
        self.most_used = self.most_used.max(self.used);
        self.most_needed = self.most_needed.max(self.used);
        self.most_taken = self.most_taken.max(self.taken);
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
        self.busy.extend(to.map(|point| (point, buffer)));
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
    pub(super) fn arena(&self, device: DeviceId) -> Option<&Arena> {
        let place = self.devices.get(&device)?.place;
        self.lists.arenas.get(&(place.gpu, place.heap))
    }

    pub(super) fn arena_mut(&mut self, device: DeviceId) -> Option<&mut Arena> {
        let place = self.devices.get(&device)?.place;
        Some(
            self.lists
                .arenas
                .entry((place.gpu, place.heap))
                .or_default(),
        )
    }

    /// Whether a block is one that this process has allocated, and still has.
    pub(super) fn is_own_allocation(&self, buffer: BufferRef) -> bool {
        self.get(buffer).is_some_and(|record| {
            record.origin == Origin::Allocated
                && record.phase().is_allocated()
                && !self.is_inherited(record)
        })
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
        let Some((record, arena)) = self.count(buffer, u64::wrapping_add, Change::Allocated) else {
            return;
        };
        let (device, phase) = (record.device, record.phase());
        match phase {
            Phase::Quarantined => arena.quarantine.set(buffer, ()),
            // A block that is waiting for its release can still serve, which saves that release.
            Phase::Cached | Phase::AwaitingRelease => {
                arena.cache.insert(buffer, record, CacheKey::of(record))
            }
            _ => {}
        }
        match phase {
            Phase::AwaitingWork => self.lists.awaiting_work.set(buffer, Vec::new()),
            Phase::AwaitingRelease => _ = self.lists.awaiting_release.insert((device, buffer)),
            _ => {}
        }
    }

    pub(super) fn list_for_graph(&mut self, buffer: BufferRef, reuser: StreamId) {
        let record = self[buffer].clone();
        if let Some(arena) = self.arena_mut(record.device) {
            arena.cache.insert(
                buffer,
                &record,
                Some(CacheKey::in_graph(record.device, reuser)),
            );
        }
    }

    pub(super) fn unlist(&mut self, buffer: BufferRef) {
        let Some((record, arena)) = self.count(buffer, u64::wrapping_sub, Change::Freed) else {
            return;
        };
        let (device, phase) = (record.device, record.phase());
        match phase {
            Phase::Quarantined => _ = arena.quarantine.remove(buffer),
            Phase::KeptForGraph | Phase::Cached | Phase::AwaitingRelease => {
                arena.cache.remove(buffer)
            }
            _ => {}
        }
        match phase {
            Phase::AwaitingWork => _ = self.lists.awaiting_work.remove(buffer),
            Phase::AwaitingRelease => _ = self.lists.awaiting_release.remove(&(device, buffer)),
            _ => {}
        }
    }

    /// Adds a record to every total, or takes it off. Returns it with its arena, if it has one.
    fn count(
        &mut self,
        buffer: BufferRef,
        adjust: Adjust,
        change: fn(u64) -> Change,
    ) -> Option<(&Buffer, &mut Arena)> {
        if self[buffer].phase() == Phase::Live {
            self.book(buffer, change);
        }
        self.is_own_allocation(buffer).then_some(())?;
        let record = self.buffers[buffer.entry as usize].as_ref()?;
        let is_live = record.phase() == Phase::Live;
        if let Some(pool) = record.pool.and_then(|pool| self.lists.pools.get_mut(&pool)) {
            pool.adjust(record, adjust);
        }
        let device = self.devices.get(&record.device)?;
        let (gpu, heap) = (device.place.gpu, device.place.heap);
        let arena = self.lists.arenas.entry((gpu, heap)).or_default();
        arena.totals.adjust(record, device.footprint, adjust);
        if is_live && self.limits.is_elastic && heap == Heap::Ordered {
            arena
                .demand
                .get_or_insert_default()
                .set_live(arena.totals.live);
        }
        Some((record, arena))
    }

    /// In a new child, whose parent keeps all that is held.
    pub(crate) fn clear_lists(&mut self) {
        let pools = std::mem::take(&mut self.lists.pools);
        self.lists = Lists {
            pools,
            ..Lists::default()
        };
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

    /// The bytes that redzones add to the live buffers of a GPU, with the driver's rounding.
    pub fn padding_on(&self, gpu: Id) -> u64 {
        let arenas =
            [Heap::Main, Heap::Ordered, Heap::Host].map(|heap| self.lists.arenas.get(&(gpu, heap)));
        arenas
            .iter()
            .flatten()
            .map(|arena| arena.totals.padding)
            .sum()
    }

    /// The bytes that guard pages add to the heap of `device`. From now on, its cache keeps that
    /// within `budget` as far as it can.
    pub fn guard_overhead(&mut self, device: DeviceId, budget: u64) -> u64 {
        self.arena_mut(device).map_or(0, |arena| {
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
        let Lists {
            arenas,
            awaiting_work,
            awaiting_release,
            busy,
            ..
        } = &self.lists;
        let (mut totals, mut listings) = (HashMap::<_, Totals>::new(), 0);
        for buffer in self
            .own(None)
            .into_iter()
            .filter(|&buffer| self.is_own_allocation(buffer))
        {
            let (record, device) = (&self[buffer], &self.devices[&self[buffer].device]);
            let (phase, heap) = (record.phase(), (device.place.gpu, device.place.heap));
            let is_cached = arenas[&heap].cache.contains(buffer);
            let found = [
                arenas[&heap].quarantine.get(buffer).is_some(),
                is_cached,
                awaiting_work.get(buffer).is_some(),
                awaiting_release.contains(&(record.device, buffer)),
                record
                    .busy_until()
                    .is_some_and(|point| busy.contains(&(point, buffer))),
            ];
            let expected = [
                phase == Phase::Quarantined,
                matches!(phase, Phase::Cached | Phase::AwaitingRelease)
                    || (phase == Phase::KeptForGraph && is_cached),
                phase == Phase::AwaitingWork,
                phase == Phase::AwaitingRelease,
                record.busy_until().is_some(),
            ];
            assert_eq!(found, expected, "{record:x?}");
            listings += found.into_iter().filter(|&is_listed| is_listed).count();
            totals
                .entry(heap)
                .or_default()
                .adjust(record, device.footprint, u64::wrapping_add);
        }
        let in_arenas: usize = arenas
            .values()
            .map(|arena| arena.quarantine.len() + arena.cache.len())
            .sum();
        assert_eq!(
            listings,
            in_arenas + awaiting_work.len() + awaiting_release.len() + busy.len()
        );
        for (heap, arena) in arenas {
            assert_eq!(arena.totals, totals.get(heap).copied().unwrap_or_default());
        }
    }
}
