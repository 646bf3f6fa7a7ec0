//! Where the memory went: which records take memory, and whose.

use std::collections::BTreeMap;

use hashbrown::HashSet;

use crate::buffer::Slab;
use crate::index::Tier;
use crate::{
    Account, Buffer, BufferRef, Change, DeviceId, Location, Memory, Origin, Phase, SLAB, Shadow,
    Site, Span, Statement,
};

/// Tells the time, in any unit.
pub type Clock = Box<dyn Fn() -> u64 + Send>;

pub(crate) struct Books {
    clock: Clock,
    accounts: BTreeMap<Location, Account>,
    changes: u64,
}

/// What the books say at one time.
pub struct Usage {
    pub time: u64,
    pub statements: Vec<(Location, Statement)>,
}

/// The blocks in one location, counted from their records.
#[derive(Default)]
pub struct Inventory {
    /// Of the live buffers, with no history.
    pub live: Account,
    /// What their blocks take beyond them, with the driver's rounding.
    pub padding: u64,
    /// Freed blocks that the driver has not got back.
    pub quarantine: u64,
}

fn book(
    account: &mut Account,
    record: &Buffer,
    holder: Site,
    change: fn(u64) -> Change,
    time: u64,
) {
    match record.origin {
        Origin::Array => account.book_array(holder, change(record.user.len), time),
        _ => account.book(holder, change(record.user.len), time),
    }
}

impl Books {
    /// A child counts none of its parent's memory.
    pub(super) fn forked(&mut self) {
        self.accounts.clear();
    }
}

impl Shadow {
    /// Keeps accounts, from the first buffer on.
    pub fn keep_books(&mut self, clock: Clock) {
        debug_assert!(self.buffers.is_empty());
        self.books = Some(Box::new(Books {
            clock,
            accounts: BTreeMap::new(),
            changes: 0,
        }));
    }

    /// For a record that has just become live, or is about to stop being so.
    #[inline(never)]
    pub(crate) fn book_record(&mut self, record: &Buffer, change: fn(u64) -> Change) {
        let (location, holder) = (self.taken_by(record), self.holder_of(record));
        if let Some((location, books)) = location.zip(self.books.as_mut()) {
            let account = books.accounts.entry(location).or_default();
            book(account, record, holder, change, (books.clock)());
            books.changes += 1;
        }
    }

    /// Makes a change to a live slab that may give it, or its mappings, another holder.
    pub(super) fn rebook(&mut self, slab: BufferRef, change: impl FnOnce(&mut Self)) {
        let parts = self.mappings_in(self[slab].user).into_iter().chain([slab]);
        let parts: Vec<_> = parts.map(|part| self[part].clone()).collect();
        parts
            .iter()
            .for_each(|part| self.book_record(part, Change::Freed));
        change(self);
        parts
            .iter()
            .for_each(|part| self.book_record(part, Change::Allocated));
    }

    fn holder_of(&self, record: &Buffer) -> Site {
        let block = self
            .block_at(record.user.start)
            .and_then(|block| self.get(block));
        let is_in_cache = block.is_some_and(|block| block.slab == Some(Slab::Arrays));
        match record.origin {
            Origin::Allocated | Origin::Mapped if is_in_cache => Account::UNUSED,
            _ => record.allocated,
        }
    }

    /// `None` for a record of memory that is counted elsewhere, or is another's.
    fn taken_by(&self, record: &Buffer) -> Option<Location> {
        let location = self.location(record.device, record.memory);
        match record.origin {
            _ if self.is_inherited(record) => None,
            Origin::Allocated | Origin::Image => location,
            // And not the physical memory itself, whose handle programs often release at once.
            Origin::Mapped => location.and(Some(Location::Mapped)),
            Origin::Array => match self.index.find(Tier::Mapping, record.user.start) {
                Some(_) => Some(Location::Mapped),
                None => location,
            },
            _ => None,
        }
    }

    pub fn location(&self, device: DeviceId, memory: Memory) -> Option<Location> {
        let gpu = self.devices.get(&device)?.place.gpu;
        Some(match memory {
            Memory::Host => Location::Host,
            Memory::Device | Memory::Shared => Location::Gpu(gpu),
        })
    }

    /// A number that differs after each change in the books.
    pub fn usage_version(&self) -> u64 {
        self.books.as_ref().map_or(0, |books| books.changes)
    }

    /// `None` unless there is something in the books.
    pub fn usage(&self) -> Option<Usage> {
        let books = self
            .books
            .as_ref()
            .filter(|books| !books.accounts.is_empty())?;
        let (time, accounts) = ((books.clock)(), books.accounts.iter());
        let statements = accounts.map(|(&location, account)| (location, account.statement(time)));
        let statements = statements.collect();
        Some(Usage { time, statements })
    }

    /// The freed blocks that are `wanted`, and that their drivers have yet to get back. This looks at
    /// every record.
    pub fn withheld(&self, wanted: impl Fn(&Buffer) -> bool) -> Vec<BufferRef> {
        let is_withheld = |record: &Buffer| {
            let is_out = record.phase().is_held() || record.phase() == Phase::Releasing;
            is_out
                && record.origin == Origin::Allocated
                && !self.is_inherited(record)
                && wanted(record)
        };
        let records = self.buffers.iter().zip(0..);
        let found = records.filter(|(record, _)| record.as_ref().is_some_and(is_withheld));
        found.map(|(_, entry)| self.index.current(entry)).collect()
    }

    /// The memory that the GPU of `device` would get back if nothing were withheld. Its driver keeps a
    /// slab that a live buffer has a part of.
    pub fn reclaimable(&self, device: DeviceId) -> u64 {
        let gpu = self.devices.get(&device).map(|device| device.place.gpu);
        let held = gpu.into_iter().flat_map(|gpu| self.listed_on(gpu));
        let (mut mapped, mut slabs) = (0, HashSet::new());
        for record in held.filter(|record| record.memory == Memory::Device) {
            match record.is_guarded() {
                true => mapped += record.footprint().len,
                false => slabs.extend(record.block.start / SLAB..=record.block.last() / SLAB),
            }
        }
        let is_unused = |&slab: &u64| {
            let blocks = self
                .index
                .overlapping(Tier::Block, Span::new(slab * SLAB, SLAB));
            blocks.iter().all(|&block| !self[block].phase().is_live())
        };
        slabs.into_iter().filter(is_unused).count() as u64 * SLAB + mapped
    }

    /// It needs no books, but looks at every record.
    pub fn inventory(&self) -> BTreeMap<Location, Inventory> {
        let mut all = BTreeMap::<_, Inventory>::new();
        let records = self.buffers.iter().flatten().chain(self.objects.values());
        for record in records.filter(|record| record.phase().is_allocated()) {
            let Some(location) = self.taken_by(record) else {
                continue;
            };
            let (inventory, footprint) = (all.entry(location).or_default(), record.footprint().len);
            if record.phase().is_live() {
                book(
                    &mut inventory.live,
                    record,
                    self.holder_of(record),
                    Change::Allocated,
                    0,
                );
                inventory.padding += match self.devices.get(&record.device) {
                    _ if record.origin == Origin::Array => 0,
                    Some(device) if record.memory != Memory::Host && !record.is_guarded() => {
                        (device.footprint)(footprint) - (device.footprint)(record.user.len)
                    }
                    _ => footprint - record.user.len,
                };
            } else {
                inventory.quarantine += footprint;
            }
        }
        all
    }
}
