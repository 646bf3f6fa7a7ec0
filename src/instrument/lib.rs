//! Adds bounds checks to a kernel: code in, and checked code with a table of its accesses out.
//!
//! A checked kernel takes one more parameter, an array of [`Word`]s that the host fills in for each launch.
//! It compares each access with the object that the address derives from. If the access leaves that, it
//! stores a [`Record`], and then carries the access out all the same.
//!
//! Given the pattern that new memory is filled with, it also records each load that finds that, and fills its own arrays with it.

#![forbid(unsafe_code)]

pub mod directory;
pub mod ptx;
mod record;
pub mod spirv;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fmt;
use std::hash::Hash;

pub use self::record::{Record, Violation};

#[derive(Clone, Debug, Default)]
pub struct Checked {
    pub form: Form,
    /// What its last parameter holds.
    pub table: Vec<Word>,
    pub pointers: Vec<Pointer>,
    pub checks: Vec<Check>,
    /// The accesses that go through a descriptor among the arguments, which the host has to check.
    pub described: Vec<(Argument, Site)>,
    /// The calls of each function.
    pub calls: BTreeMap<String, Vec<Place>>,
    pub coverage: Coverage,
    /// The original was built for a debugger. Optimizing this one would round its results otherwise.
    pub is_unoptimized: bool,
    /// Its language passes only pointers that lead into the array which they are in: no end, and none with a bias.
    pub has_plain_pointers: bool,
    /// It may leave the address of a variable in memory, where another kernel could find it.
    pub publishes_addresses: bool,
    /// Those of the parameters, by their index, where the code has them.
    pub names: BTreeMap<usize, String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Form {
    #[default]
    Ptx,
    Spirv,
}

/// A checked kernel, in a module that has just what it needs.
#[derive(Clone, Debug)]
pub struct Rewritten<Code> {
    pub code: Code,
    pub checked: Checked,
}

/// Eight bytes that the host passes to a checked kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Word {
    /// The address of room for [`Checked::records`] records.
    Records,
    /// The address of 32 bits that become 1 once a record is whole.
    Flag,
    /// Any number of 32 bits, which comes back as [`Record::launch`].
    Launch,
    /// The first address of the buffer behind one of [`Checked::pointers`], or 0 if it has none.
    Start(usize),
    /// The [`limit`] for that buffer, or [`UNBOUNDED`].
    Limit {
        pointer: usize,
        width: u64,
    },
    /// The size of that buffer, or [`UNBOUNDED`]. It is 0 for a pointer that leads to no memory of the device's.
    Size(usize),
    /// The size that the launch has given a local array, by the index of its parameter.
    SizeOfLocal(usize),
    /// The address of a [`directory`].
    Directory,
    /// The first address of one of the distinct buffers that the arguments point into, and its size. Both are 0 if
    /// there are not so many.
    StartOfNth(usize),
    SizeOfNth(usize),
    /// The address of a variable in the original module, which the two kernels must share.
    Variable(String),
}

/// The size of an unknown object. Every access passes.
pub const UNBOUNDED: u64 = u64::MAX;

/// The first offset at which `width` bytes do not fit in an object of `size` bytes.
pub const fn limit(size: u64, width: u64) -> u64 {
    size.saturating_sub(width - 1)
}

/// Eight bytes of a kernel's argument, which may be a structure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Argument {
    pub index: usize,
    pub offset: usize,
}

/// The arguments that went into an address. The code does not say which are pointers and which offsets, but
/// their values do: it has a buffer if one of the added is a pointer, and no other is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pointer {
    pub added: BTreeSet<Argument>,
    pub subtracted: BTreeSet<Argument>,
}

/// One comparison, for all the accesses at fixed distances from one address.
#[derive(Clone, Debug)]
pub struct Check {
    pub purpose: Purpose,
    pub object: Object,
    pub sites: Vec<Site>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Bounds,
    /// It has one site, and compares each element that the kernel computes with to the pattern of unwritten memory.
    Elements,
    /// The same for the bytes around a narrow value, or one that is only moved.
    Neighbourhood,
}

/// A value that is only moved may be a structure's padding, and one of 8 or 16 bits has the pattern too often by chance. Such a load
/// counts as unwritten only if so many aligned bytes around it all have the pattern, as far as they are in its object.
const NEIGHBOURHOOD: u64 = 16;

/// What an address derives from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Object {
    /// One of [`Checked::pointers`].
    Buffer(usize),
    Variable(String),
    Shared(String),
    /// The shared memory that the launch has asked for.
    DynamicShared,
    Local,
    /// The buffer that the [`directory`] has for a pointer from memory.
    Listed {
        is_at_start: bool,
    },
    /// It differs from one access to the next.
    Varying,
}

/// One instruction's access.
#[derive(Clone, Debug)]
pub struct Site {
    /// From the lowest address of its check.
    pub offset: u64,
    /// The least, if its [record](Record::length) tells.
    pub width: u64,
    pub kind: AccessKind,
    pub doubts: Doubts,
    pub place: Place,
}

/// Where an instruction is.
#[derive(Clone, Debug)]
pub struct Place {
    /// The symbol of the function that has it.
    pub function: String,
    /// Its line in the original code, counted from 1.
    pub code_line: u32,
    /// Its own line, and then that of each call which it was inlined into. Empty if the code does not say.
    pub source: Vec<SourceLine>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AccessKind {
    Read,
    Write,
    Atomic,
}

/// The ways in which a correct program could have made an address that leaves its object.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Doubts {
    /// One of its offsets may be the distance to another buffer.
    pub may_be_distance: bool,
    /// A bit for each argument that has been added to it, and that the host may find to be such a distance. The last
    /// stands for all later ones too.
    pub added_arguments: u64,
    /// It has been rounded down, as for an atomic on the word around a byte.
    pub is_realigned: bool,
    /// One of its offsets is the distance between two arrays, so it has no bounds.
    pub(crate) spans_arrays: bool,
}

impl Doubts {
    fn or(self, other: Self) -> Self {
        Self {
            may_be_distance: self.may_be_distance | other.may_be_distance,
            added_arguments: self.added_arguments | other.added_arguments,
            is_realigned: self.is_realigned | other.is_realigned,
            spans_arrays: self.spans_arrays | other.spans_arrays,
        }
    }

    pub fn bit_of_argument(index: usize) -> u64 {
        1 << index.min(63)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceLine {
    /// Empty if the code does not say.
    pub function: String,
    pub file: String,
    pub line: u32,
}

/// Counts the accesses in the code, however often each runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Coverage {
    /// With those that are surely in bounds.
    pub checked: usize,
    /// With those through a pointer from memory, which are checked only if it leads into an argument's buffer.
    pub unchecked: usize,
}

/// Why a kernel has to run as it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Error {
    /// At this line, counted from 1.
    Unreadable(u32),
    NoSuchKernel,
    /// The text completes "it".
    Unsupported(String),
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unreadable(line) => write!(out, "line {line} of its code cannot be read"),
            Self::NoSuchKernel => write!(out, "its module's code does not have it"),
            Self::Unsupported(what) => write!(out, "it {what}"),
        }
    }
}

impl std::error::Error for Error {}

impl Checked {
    /// `place`, and then the calls that lead there, as far as each function has just one.
    pub fn stack<'a>(&'a self, place: &'a Place) -> impl Iterator<Item = &'a Place> {
        std::iter::successors(Some(place), |place| {
            match &self.calls.get(&place.function)?[..] {
                [only] => Some(only),
                _ => None,
            }
        })
    }

    /// Where `word` is in the table, to which it is added if need be.
    fn position_of(&mut self, word: Word) -> usize {
        intern(&mut self.table, word)
    }
}

fn intern<T: PartialEq>(items: &mut Vec<T>, item: T) -> usize {
    items
        .iter()
        .position(|other| *other == item)
        .unwrap_or_else(|| {
            items.push(item);
            items.len() - 1
        })
}

/// The `roots`, and all that `edges` lead to from them.
fn closure<T: Clone + Eq + Hash>(mut roots: Vec<T>, mut edges: HashMap<T, Vec<T>>) -> HashSet<T> {
    let mut found = HashSet::new();
    while let Some(next) = roots.pop() {
        roots.extend(edges.remove(&next).into_iter().flatten());
        found.insert(next);
    }
    found
}
