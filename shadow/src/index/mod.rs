//! Which buffer an address is in, answered with no lock, no allocation and no shared write.
//!
//! Everything that readers see is an atomic, under one sequence lock: the writer makes the version
//! odd while it works, and a reader that saw it odd or changed reports [`Located::Unsure`].
//!
//! It is a path-compressed radix tree over all 64 bits. Mappings inside a reservation, and chunks inside
//! a pool, are further trees that are searched first.

mod arena;
mod trie;

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use self::arena::Arena;
use self::trie::{Editor, Link, Nodes, Range};
use crate::{BufferRef, Origin, Span};

/// Buffers of one tier never overlap. One of an earlier tier lies inside one of a later tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tier {
    Chunk,
    Mapping,
    Block,
    /// Apart from the others, and unknown to [`Index::locate`].
    Heap,
}

impl Tier {
    pub const INNERMOST_FIRST: [Self; 3] = [Self::Chunk, Self::Mapping, Self::Block];

    pub fn of(origin: Origin) -> Self {
        match origin {
            Origin::Chunk | Origin::Array => Self::Chunk,
            Origin::Mapped => Self::Mapping,
            Origin::Heap => Self::Heap,
            _ => Self::Block,
        }
    }
}

/// The quick answer to a range check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Located {
    /// Wholly inside this live buffer.
    Inside(BufferRef),
    /// Empty, or neither end is in any buffer: plain host memory, most often.
    Outside,
    /// Perhaps a bug, perhaps a writer at work. Ask [`Shadow::check`](crate::Shadow::check).
    Unsure,
}

/// Aligned so that a check waits for one cache line of it, never two.
#[derive(Default)]
#[repr(align(32))]
struct Entry {
    start: AtomicU64,
    len: AtomicU64,
    /// How many bytes at each end may not be used, or [`Entry::CLOSED`].
    front: AtomicU32,
    back: AtomicU32,
    generation: AtomicU32,
}

impl Entry {
    const CLOSED: u32 = u32::MAX;

    /// The addresses that belong to the buffer, padding included.
    #[inline]
    fn block(&self) -> Span {
        Span::new(self.start.load(Relaxed), self.len.load(Relaxed))
    }

    /// Whether `span`, which starts in the block, may be used.
    #[inline]
    fn admits(&self, span: Span) -> bool {
        let (block, front, back) = (
            self.block(),
            self.front.load(Relaxed),
            self.back.load(Relaxed),
        );
        let offset = span.start.wrapping_sub(block.start);
        let room = block.len.saturating_sub(offset).saturating_sub(back.into());
        front != Self::CLOSED && offset >= front.into() && span.len <= room
    }

    /// Padding too large to note closes the entry, which is slow but right.
    fn set(&self, block: Span, open: Option<Span>) {
        let padding = open.and_then(|open| {
            let front = u32::try_from(open.start - block.start).ok()?;
            Some((front, u32::try_from(block.end() - open.end()).ok()?))
        });
        let (front, back) = padding.unwrap_or((Self::CLOSED, 0));
        self.start.store(block.start, Relaxed);
        self.len.store(block.len, Relaxed);
        self.front.store(front, Relaxed);
        self.back.store(back, Relaxed);
    }
}

#[derive(Default)]
pub struct Index {
    version: AtomicU64,
    /// Every block there has ever been lies between these. The lowest address is inverted, so that
    /// both start at zero and only grow.
    bounds: [AtomicU64; 2],
    roots: [Link; 4],
    nodes: Nodes,
    entries: Arena<Entry>,
}

impl Index {
    /// No buffer is outside this range, which rules out most numbers that are not addresses.
    #[inline]
    pub fn bounds(&self) -> RangeInclusive<u64> {
        !self.bounds[0].load(Relaxed)..=self.bounds[1].load(Relaxed)
    }

    /// Changes whenever a buffer comes, goes or is freed.
    pub fn version(&self) -> u64 {
        self.version.load(Relaxed)
    }

    #[inline]
    pub fn locate(&self, span: Span) -> Located {
        if span.len == 0 {
            return Located::Outside;
        }
        let version = self.version.load(Acquire);
        let found = (self.find(Tier::Chunk, span.start))
            .or_else(|| self.find(Tier::Mapping, span.start))
            .or_else(|| self.find(Tier::Block, span.start));
        let located = match found {
            Some((buffer, entry)) if entry.admits(span) => Located::Inside(buffer),
            None if self.find(Tier::Block, span.last()).is_none() => Located::Outside,
            _ => Located::Unsure,
        };
        fence(Acquire);
        let settled = version.is_multiple_of(2) && self.version.load(Relaxed) == version;
        if settled { located } else { Located::Unsure }
    }

    /// Whether `address` is the first byte of a buffer that it has just been located inside.
    #[inline]
    pub fn starts_at(&self, buffer: BufferRef, address: u64) -> bool {
        let entry = self.entries.at(buffer.entry);
        address.wrapping_sub(entry.block().start) == entry.front.load(Relaxed).into()
    }

    #[inline(always)]
    fn find(&self, tier: Tier, address: u64) -> Option<(BufferRef, &Entry)> {
        let number = self.nodes.candidate(&self.roots[tier as usize], address)?;
        let entry = self.entries.get(number)?;
        let buffer = BufferRef {
            entry: number,
            generation: entry.generation.load(Relaxed),
        };
        entry.block().contains(address).then_some((buffer, entry))
    }

    fn range(&self, entry: u32) -> Range {
        range(self.entries.at(entry).block())
    }

    fn write(&self, change: impl FnOnce()) {
        let version = self.version.load(Relaxed);
        self.version.store(version + 1, Relaxed);
        fence(Release);
        change();
        self.version.store(version + 2, Release);
    }
}

fn range(span: Span) -> Range {
    Range {
        first: span.start,
        last: span.last(),
    }
}

/// The one handle that can change an [`Index`].
#[derive(Default)]
pub(crate) struct Writer {
    pub index: Arc<Index>,
    editor: Editor,
    entries_made: u32,
    unused_entries: Vec<u32>,
}

impl Writer {
    pub fn find(&self, tier: Tier, address: u64) -> Option<BufferRef> {
        self.index.find(tier, address).map(|(buffer, _)| buffer)
    }

    /// In order of address.
    pub fn overlapping(&self, tier: Tier, span: Span) -> Vec<BufferRef> {
        let (index, mut found) = (&*self.index, Vec::new());
        self.editor.visit(
            &index.nodes,
            &index.roots[tier as usize],
            range(span),
            &mut |entry| {
                let buffer = self.current(entry);
                let block = index.entries.at(entry).block();
                if found.last() != Some(&buffer) && block.intersection(span).is_some() {
                    found.push(buffer);
                }
            },
        );
        found
    }

    #[inline]
    pub fn is_empty(&self, tier: Tier) -> bool {
        self.index.roots[tier as usize].is_empty()
    }

    /// The buffer that is in `entry` now.
    #[inline]
    pub fn current(&self, entry: u32) -> BufferRef {
        BufferRef {
            entry,
            generation: self.index.entries.at(entry).generation.load(Relaxed),
        }
    }

    pub fn has_room(&self) -> bool {
        (self.entries_made < arena::CAPACITY || !self.unused_entries.is_empty())
            && self.editor.has_room()
    }

    /// There must be room, and `block` must be neither empty nor overlap another of its tier.
    pub fn insert(&mut self, tier: Tier, block: Span, open: Option<Span>) -> BufferRef {
        let entry = self.unused_entries.pop().unwrap_or_else(|| {
            self.entries_made += 1;
            self.entries_made - 1
        });
        let index = &*self.index;
        let bounds = index.bounds.iter().filter(|_| tier != Tier::Heap);
        for (bound, new) in bounds.zip([!block.start, block.last()]) {
            bound.store(bound.load(Relaxed).max(new), Relaxed);
        }
        index.write(|| {
            index.entries.at(entry).set(block, open);
            let root = &index.roots[tier as usize];
            self.editor
                .insert(&index.nodes, root, entry, &|entry| index.range(entry));
        });
        self.current(entry)
    }

    /// Gives the block of `old` to a new buffer.
    pub fn renew(&mut self, old: BufferRef, open: Span) -> BufferRef {
        let entry = self.index.entries.at(old.entry);
        self.index.write(|| {
            entry.set(entry.block(), Some(open));
            entry
                .generation
                .store(old.generation.wrapping_add(1), Relaxed);
        });
        self.current(old.entry)
    }

    /// Says which part of its block a buffer may use. With none, every check of it takes the slow path.
    pub fn set_open(&mut self, buffer: BufferRef, open: Option<Span>) {
        let entry = self.index.entries.at(buffer.entry);
        self.index.write(|| entry.set(entry.block(), open));
    }

    pub fn remove(&mut self, tier: Tier, BufferRef { entry, generation }: BufferRef) {
        let index = &*self.index;
        index.write(|| {
            self.editor.remove(
                &index.nodes,
                &index.roots[tier as usize],
                entry,
                index.range(entry),
            );
            index
                .entries
                .at(entry)
                .generation
                .store(generation.wrapping_add(1), Relaxed);
        });
        self.unused_entries.push(entry);
    }
}
