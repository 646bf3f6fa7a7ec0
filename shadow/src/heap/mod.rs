//! The blocks of the host's heap, noted by any thread at any time with no lock.
//!
//! A block's address picks its cell, as in a shadow memory. So a cell is written only by the thread
//! that owns the address, and the allocator's own ordering is all that it needs. Blocks are sorted
//! into levels by size. Each level has a cell for every granule of addresses, and its blocks are at
//! least a granule long, so two live ones never share a cell.
//!
//! A freed block keeps its cell until another takes it, even if newer blocks lie over it. That keeps
//! `malloc` to a few stores, and leaves it to [`Blocks::locate`] to weigh the records of an address.

mod mark;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use self::mark::Marking;
use crate::Span;

/// How many words a [`Store`] provides at a time.
pub const RUN: usize = 1 << 17;
/// The runs that are asked for have numbers below this.
pub const RUNS: u64 = (LEVELS.len() as u64 * LEVEL_WORDS) / RUN as u64;

/// The end of the addresses that Linux gives a process unasked.
const ADDRESSES: u64 = 1 << 47;
const LEVEL_WORDS: u64 = 1 << 44;

/// A sparse array of words that start as zeroes.
pub trait Store {
    /// `None` unless it has been made.
    fn run(&self, number: u64) -> Option<&[AtomicU64; RUN]>;

    /// `None` if there is no memory for it.
    fn make_run(&self, number: u64) -> Option<&[AtomicU64; RUN]>;

    /// Those that have been made.
    fn numbers(&self) -> Vec<u64>;
}

/// A call of the allocator, in [`Trace::BITS`] bits whose meaning is the caller's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Trace(pub u64);

impl Trace {
    pub const BITS: u32 = 54;
    const MASK: u64 = (1 << Self::BITS) - 1;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Maker {
    Program,
    /// A GPU runtime, beneath one of its calls.
    Runtime,
    /// The block is older than the records. Its size is the allocator's, and it may be free.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeapBlock {
    pub span: Span,
    pub maker: Maker,
    pub allocated: Trace,
    pub freed: Option<Trace>,
    /// Device work has been given it, so its free must be looked into.
    pub is_tracked: bool,
}

impl HeapBlock {
    #[inline]
    pub fn new(span: Span, maker: Maker, allocated: Trace) -> Self {
        Self {
            span,
            maker,
            allocated,
            freed: None,
            is_tracked: false,
        }
    }

    /// The block, and the bytes after it at which no other can start.
    fn extent(&self) -> Span {
        let Span { start, len } = self.span;
        let alignment = if len > 8 { 16 } else { 8 };
        let end = (start + len.max(1)).next_multiple_of(alignment);
        Span::new(start, end - start)
    }
}

/// What the records say of the bytes that a copy touches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InHeap {
    Unknown,
    Inside(HeapBlock),
    /// Some are in this live block, and some are not.
    Astride(HeapBlock),
    /// They start in this block, unless its memory has left the allocator since it was freed.
    Freed(HeapBlock),
}

/// A live block's cell has gone to another, or there was no memory for a cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LostTrack {
    MissedFree,
    NoRoom,
}

#[derive(Clone, Copy)]
struct Level {
    number: u64,
    /// The logarithm of its granule.
    shift: u32,
    /// Its blocks are shorter than this.
    limit: u64,
}

/// The first two are for small blocks, and have cells of two words. The second takes those at odd
/// multiples of 8, as an allocator may put two tiny blocks in one granule. Cells of the other levels
/// have two more words, for the start and the size.
const LEVELS: [Level; 7] = {
    const fn level(number: u64, shift: u32) -> Level {
        let limit = 64 << shift;
        Level {
            number,
            shift,
            limit,
        }
    }
    [
        level(0, 4),
        level(1, 4),
        level(2, 10),
        level(3, 16),
        level(4, 22),
        level(5, 28),
        level(6, 34),
    ]
};

// Above the traces, a cell's first word has the size of a small block, and its second these flags.
const LIVE: u64 = 1 << Trace::BITS;
const FREED: u64 = LIVE << 1;
const TRACKED: u64 = LIVE << 2;
const BY_RUNTIME: u64 = LIVE << 3;
const BY_UNKNOWN: u64 = LIVE << 4;

impl Level {
    #[inline(always)]
    fn small(start: u64) -> Self {
        Self {
            number: start >> 3 & 1,
            ..LEVELS[0]
        }
    }

    #[inline(always)]
    fn of(span: Span) -> Option<Self> {
        if span.len < LEVELS[0].limit {
            return Some(Self::small(span.start));
        }
        LEVELS[2..]
            .iter()
            .copied()
            .find(|level| span.len < level.limit)
    }

    #[inline(always)]
    fn is_small(self) -> bool {
        self.shift == LEVELS[0].shift
    }

    #[inline(always)]
    fn words(self) -> usize {
        if self.is_small() { 2 } else { 4 }
    }

    /// The run that has the cell of a granule, and where in it that is.
    #[inline(always)]
    fn place(self, granule: u64) -> (u64, usize) {
        let index = self.number * LEVEL_WORDS + granule * self.words() as u64;
        (index / RUN as u64, index as usize % RUN)
    }

    #[inline(always)]
    fn read(self, granule: u64, cell: &[AtomicU64]) -> Option<HeapBlock> {
        let flags = cell[1].load(Relaxed);
        if flags & (LIVE | FREED) == 0 {
            return None;
        }
        let first = cell[0].load(Relaxed);
        let span = match self.is_small() {
            true => Span::new(granule << 4 | self.number << 3, first >> Trace::BITS),
            false => Span::new(cell[2].load(Relaxed), cell[3].load(Relaxed)),
        };
        Some(HeapBlock {
            span,
            maker: match flags & (BY_RUNTIME | BY_UNKNOWN) {
                0 => Maker::Program,
                BY_RUNTIME => Maker::Runtime,
                _ => Maker::Unknown,
            },
            allocated: Trace(first & Trace::MASK),
            freed: (flags & FREED != 0).then_some(Trace(flags & Trace::MASK)),
            is_tracked: flags & TRACKED != 0,
        })
    }
}

/// The cell of a live block.
pub struct Entry<'a> {
    pub block: HeapBlock,
    flags: &'a AtomicU64,
}

impl Entry<'_> {
    /// Must come before the real free, after which another thread may be given the cell.
    #[inline(always)]
    pub fn end(self, freed: Trace) {
        let maker = self.flags.load(Relaxed) & BY_RUNTIME;
        self.flags.store(FREED | maker | freed.0, Relaxed);
    }

    pub fn erase(self) {
        self.flags.store(0, Relaxed);
    }

    pub fn track(self) {
        self.flags.fetch_or(TRACKED, Relaxed);
    }
}

pub struct Blocks<S>(pub S);

impl<S: Store> Blocks<S> {
    /// Notes a live block. One allocation may be noted twice, by a function and by one that it calls.
    #[inline(always)]
    pub fn insert(&self, block: HeapBlock) -> Result<(), LostTrack> {
        let HeapBlock { span, maker, .. } = block;
        let Some(level) = Level::of(span).filter(|_| span.start < ADDRESSES) else {
            return Ok(());
        };
        let granule = span.start >> level.shift;
        let (number, at) = level.place(granule);
        let run = self.0.make_run(number).ok_or(LostTrack::NoRoom)?;
        let cell = &run[at..at + level.words()];
        let is_missed = cell[1].load(Relaxed) & (LIVE | BY_UNKNOWN) == LIVE
            && level
                .read(granule, cell)
                .is_some_and(|other| other.span != span);
        if let [_, _, start, len] = cell {
            start.store(span.start, Relaxed);
            len.store(span.len, Relaxed);
        }
        let maker = match maker {
            Maker::Program => 0,
            Maker::Runtime => BY_RUNTIME,
            Maker::Unknown => BY_UNKNOWN,
        };
        let tracked = if block.is_tracked { TRACKED } else { 0 };
        cell[0].store(block.allocated.0 | span.len << Trace::BITS, Relaxed);
        cell[1].store(LIVE | maker | tracked, Relaxed);
        match is_missed {
            true => Err(LostTrack::MissedFree),
            false => Ok(()),
        }
    }

    /// The live block that is known to have been allocated at `start`.
    #[inline(always)]
    pub fn entry(&self, start: u64) -> Option<Entry<'_>> {
        let small = self.entry_in(Level::small(start), start);
        small.filter(Self::is_seen).or_else(|| {
            let mut large = LEVELS[2..].iter();
            large.find_map(|&level| self.entry_in(level, start).filter(Self::is_seen))
        })
    }

    #[inline(always)]
    fn is_seen(entry: &Entry) -> bool {
        entry.block.maker != Maker::Unknown
    }

    /// Drops the record of a block from before the records began, if one starts here.
    pub fn erase_unseen(&self, start: u64) {
        let entries = LEVELS
            .iter()
            .filter_map(|&level| self.entry_in(level, start));
        entries
            .filter(|entry| !Self::is_seen(entry))
            .for_each(Entry::erase);
    }

    #[inline(always)]
    fn entry_in(&self, level: Level, start: u64) -> Option<Entry<'_>> {
        let granule = (start % ADDRESSES) >> level.shift;
        let (number, at) = level.place(granule);
        let cell = &self.0.run(number)?[at..at + level.words()];
        let block = level.read(granule, cell)?;
        let flags = &cell[1];
        (block.freed.is_none() && block.span.start == start).then_some(Entry { block, flags })
    }

    /// Judges an access that is not empty. It is never accused if any live block holds all of it.
    pub fn locate(&self, span: Span) -> InHeap {
        if let Some(entry) = (self.entry(span.start)).filter(|entry| entry.block.span.covers(span))
        {
            return InHeap::Inside(entry.block);
        }
        let mut around = self.reaching(Span::new(span.start, 1));
        // A block from before the records has been freed if another has been seen in its place.
        let older = around.extract_if(.., |other| other.maker == Maker::Unknown);
        if older.count() > 0 && around.is_empty() {
            return InHeap::Unknown;
        }
        // The one that starts nearest is the likeliest to be the newest.
        around.sort_by_key(|other| std::cmp::Reverse(other.span.start));
        let (freed, live): (Vec<&HeapBlock>, Vec<_>) =
            around.iter().partition(|other| other.freed.is_some());
        let holds_all = |other: &&&HeapBlock| other.span.covers(span);

        if let Some(&&block) = live.iter().find(holds_all) {
            return InHeap::Inside(block);
        }
        let own = |other: &&&HeapBlock| other.maker == Maker::Program;
        let fitting = freed.iter().filter(own).find(holds_all);
        match (live.first(), fitting) {
            // The runtime has reused some of the block while it prepared the copy.
            (Some(live), Some(&&freed)) if live.maker == Maker::Runtime => InHeap::Freed(freed),
            (Some(&&live), _) => InHeap::Astride(live),
            (None, _) => match fitting.or(freed.iter().find(own)).or(freed.first()) {
                Some(&&freed) if freed.span.contains(span.start) => InHeap::Freed(freed),
                _ => self.entered_by(span),
            },
        }
    }

    /// For an access that starts in no block.
    fn entered_by(&self, span: Span) -> InHeap {
        let mut blocks = self.reaching(Span::new(span.last(), 1)).into_iter();
        let is_entered = |other: &HeapBlock| {
            other.freed.is_none()
                && other.maker != Maker::Unknown
                && other.span.contains(span.last())
        };
        blocks
            .find(is_entered)
            .map_or(InHeap::Unknown, InHeap::Astride)
    }

    /// Whether a block that was seen to be allocated, and is live, reaches into a short `span`.
    pub fn has_live_block_in(&self, span: Span) -> bool {
        let mut blocks = self.reaching(span).into_iter();
        blocks.any(|other| other.freed.is_none() && other.maker != Maker::Unknown)
    }

    /// The records, live or not, whose extent reaches into a short `span`.
    fn reaching(&self, span: Span) -> Vec<HeapBlock> {
        let mut found = Vec::new();
        for level in LEVELS.into_iter().filter(|_| span.last() < ADDRESSES) {
            let first = span.start.saturating_sub(level.limit) >> level.shift;
            self.visit(level, first..(span.last() >> level.shift) + 1, |block| {
                found.extend(block.extent().intersection(span).map(|_| block));
            });
        }
        found
    }

    /// In no order.
    pub fn each_live(&self, mut visit: impl FnMut(HeapBlock)) {
        for number in self.0.numbers() {
            let index = number * RUN as u64;
            let level = LEVELS[(index / LEVEL_WORDS) as usize];
            let first = index % LEVEL_WORDS / level.words() as u64;
            let granules = first..first + (RUN / level.words()) as u64;
            self.visit(level, granules, |block| {
                if block.freed.is_none() {
                    visit(block);
                }
            });
        }
    }

    fn visit(
        &self,
        level: Level,
        mut granules: std::ops::Range<u64>,
        mut visit: impl FnMut(HeapBlock),
    ) {
        while !granules.is_empty() {
            let (number, at) = level.place(granules.start);
            let rest = self.0.run(number).map_or(&[][..], |run| &run[at..]);
            let cells = granules.clone().zip(rest.chunks_exact(level.words()));
            cells
                .filter_map(|(granule, cell)| level.read(granule, cell))
                .for_each(&mut visit);
            granules.start += ((RUN - at) / level.words()) as u64;
        }
    }
}
