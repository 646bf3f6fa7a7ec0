//! Maps disjoint ranges of addresses to entries.
//!
//! This is a radix tree of sixteen children, one cache line, a node. Two rules keep it shallow
//! and small. A cell that only one range reaches into names that range's entry and is not divided
//! further. And a node spans just the aligned stretch that its ranges need, so common leading
//! digits cost no level. A descent skips those digits unread: it yields the only entry that *may*
//! hold an address, and the caller compares.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::arena::{self, Arena};

const DIGIT: u32 = 4;
const CHILDREN: usize = 1 << DIGIT;
const LEVELS: u32 = u64::BITS / DIGIT;

/// The addresses `first..=last`.
#[derive(Clone, Copy, Debug)]
pub struct Range {
    pub first: u64,
    pub last: u64,
}

impl Range {
    fn clip(self, to: Self) -> Self {
        Self {
            first: self.first.max(to.first),
            last: self.last.min(to.last),
        }
    }

    const ALL: Self = Self {
        first: 0,
        last: u64::MAX,
    };
}

/// Empty, an entry, or a node together with the level of the digit that it divides by.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Cell(u32);

impl Cell {
    const EMPTY: Self = Self(0);
    const NODE: u32 = 1 << 31;
    const LEVEL_SHIFT: u32 = arena::CAPACITY.ilog2();

    fn of_slot(entry: u32) -> Self {
        Self(entry + 1)
    }

    fn of_node(node: u32, level: u32) -> Self {
        Self(Self::NODE | level << Self::LEVEL_SHIFT | node)
    }

    /// Of a cell that is no node.
    #[inline]
    fn entry(self) -> Option<u32> {
        self.0.checked_sub(1)
    }

    /// The node, and the shift that brings its digit down.
    #[inline]
    fn node(self) -> Option<(u32, u32)> {
        let level = (self.0 >> Self::LEVEL_SHIFT) % LEVELS;
        (self.0 & Self::NODE != 0).then_some((self.0 % arena::CAPACITY, level * DIGIT))
    }
}

#[derive(Default)]
pub struct Link(AtomicU32);

impl Link {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.get() == Cell::EMPTY
    }

    #[inline]
    fn get(&self) -> Cell {
        Cell(self.0.load(Relaxed))
    }

    fn set(&self, cell: Cell) {
        self.0.store(cell.0, Relaxed);
    }
}

#[derive(Default)]
#[repr(align(64))]
struct Node([Link; CHILDREN]);

#[inline]
fn digit(address: u64, shift: u32) -> usize {
    (address >> shift) as usize % CHILDREN
}

/// The nodes of any number of trees, each known by its root [`Link`].
#[derive(Default)]
pub struct Nodes(Arena<Node>);

impl Nodes {
    /// Beside a writer this may give any answer, but it does end.
    #[inline(always)]
    pub fn candidate(&self, root: &Link, address: u64) -> Option<u32> {
        let mut cell = root.get();
        for _ in 0..=LEVELS {
            let Some((node, shift)) = cell.node() else {
                return cell.entry();
            };
            cell = self.0.get(node)?.0[digit(address, shift)].get();
        }
        None
    }
}

/// What only the writer needs to know.
#[derive(Default)]
pub struct Editor {
    /// The first address of each node.
    bases: Vec<u64>,
    unused: Vec<u32>,
}

impl Editor {
    /// An insertion adds at most a node a level at each end of its range.
    pub fn has_room(&self) -> bool {
        self.bases.len() - self.unused.len() + 2 * LEVELS as usize <= arena::CAPACITY as usize
    }

    fn extent(&self, node: u32, shift: u32) -> Range {
        let first = self.bases[node as usize];
        Range {
            first,
            last: first | u64::MAX >> (u64::BITS - DIGIT - shift),
        }
    }

    /// The children of a node that `range` reaches into, each with the addresses it stands for.
    fn children(
        &self,
        (node, shift): (u32, u32),
        range: Range,
    ) -> impl Iterator<Item = (usize, Range)> + use<> {
        let extent = self.extent(node, shift);
        let Range { first, last } = range.clip(extent);
        (digit(first, shift)..=digit(last, shift))
            .filter(move |_| first <= last)
            .map(move |child| {
                let first = extent.first | (child as u64) << shift;
                (
                    child,
                    Range {
                        first,
                        last: first | ((1 << shift) - 1),
                    },
                )
            })
    }

    /// Calls `visit` with every entry that may reach into `range`, some more than once.
    pub fn visit(&self, nodes: &Nodes, link: &Link, range: Range, visit: &mut impl FnMut(u32)) {
        let cell = link.get();
        let Some(node) = cell.node() else {
            return cell.entry().into_iter().for_each(visit);
        };
        for (child, _) in self.children(node, range) {
            self.visit(nodes, &nodes.0.at(node.0).0[child], range, visit);
        }
    }

    /// Adds `entry`, whose range must be clear of all others.
    pub fn insert(
        &mut self,
        nodes: &Nodes,
        root: &Link,
        entry: u32,
        range: &impl Fn(u32) -> Range,
    ) {
        self.insert_in(nodes, root, Range::ALL, entry, range);
    }

    fn insert_in(
        &mut self,
        nodes: &Nodes,
        link: &Link,
        within: Range,
        entry: u32,
        range_of: &impl Fn(u32) -> Range,
    ) {
        let range = range_of(entry).clip(within);
        let old = link.get();
        let node = match (old.node(), old.entry()) {
            (None, None) => return link.set(Cell::of_slot(entry)),
            (None, Some(other)) => {
                let node = self.divide(link, range, range_of(other).clip(within));
                self.insert_in(nodes, link, within, other, range_of);
                node
            }
            (Some((node, shift)), _) => match self.extent(node, shift) {
                extent if extent.first <= range.first && range.last <= extent.last => (node, shift),
                extent => {
                    let (parent, shift) = self.divide(link, range, extent);
                    nodes.0.at(parent).0[digit(extent.first, shift)].set(old);
                    (parent, shift)
                }
            },
        };
        for (child, within) in self.children(node, range) {
            self.insert_in(nodes, &nodes.0.at(node.0).0[child], within, entry, range_of);
        }
    }

    /// Points `link` at a new, empty node: the smallest that spans both ranges.
    fn divide(&mut self, link: &Link, a: Range, b: Range) -> (u32, u32) {
        let (first, last) = (a.first.min(b.first), a.last.max(b.last));
        let level = (first ^ last).ilog2() / DIGIT;
        let shift = level * DIGIT;
        let node = self.unused.pop().unwrap_or_else(|| {
            self.bases.push(0);
            self.bases.len() as u32 - 1
        });
        self.bases[node as usize] = first >> shift >> DIGIT << DIGIT << shift;
        link.set(Cell::of_node(node, level));
        (node, shift)
    }

    /// Removes `entry`, and every node that is left with nothing to tell apart.
    pub fn remove(&mut self, nodes: &Nodes, link: &Link, entry: u32, range: Range) {
        let Some(node) = link.get().node() else {
            if link.get() == Cell::of_slot(entry) {
                link.set(Cell::EMPTY);
            }
            return;
        };
        let children = &nodes.0.at(node.0).0;
        for (child, _) in self.children(node, range) {
            self.remove(nodes, &children[child], entry, range);
        }
        let mut left = children
            .iter()
            .map(Link::get)
            .filter(|&cell| cell != Cell::EMPTY);
        let only = left.next().unwrap_or(Cell::EMPTY);
        if left.all(|cell| cell == only) {
            link.set(only);
            children.iter().for_each(|child| child.set(Cell::EMPTY));
            self.unused.push(node.0);
        }
    }
}
