//! What a checked kernel says of a bad access, and what that means.

use crate::{Check, Checked, Object, Purpose, Site};

/// The bits of [`Record::thread`] that tell the threads of a block apart.
pub(crate) const THREAD_BITS: u32 = 10;

/// Threads race to store these, two fields at a time, so only such a pair is surely one thread's.
///
/// A check has two. The first is for an access that touches its object, which is the most telling of a run of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C, align(16))]
pub struct Record {
    /// The lowest that the check covers.
    pub address: u64,
    /// The number of the block in its grid, and below it that of the thread in its block.
    pub thread: u64,
    /// Of the object.
    pub start: u64,
    pub size: u64,
    pub launch: u32,
    /// One more than its place in [`Checked::checks`], so that zeroed memory holds no record.
    pub check: u32,
    /// The bytes that were touched, if only the running kernel could tell. Else 0.
    pub length: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Violation<'a> {
    pub object: &'a Object,
    pub site: &'a Site,
    /// From the start of the object.
    pub offset: i64,
    pub width: u64,
}

impl Record {
    /// The indices of the block and of the thread, in a launch of these dimensions. With no grid, the block has just its number.
    pub fn position(&self, grid: [u32; 3], block: [u32; 3]) -> [[u32; 3]; 2] {
        let grid = if grid == [0; 3] {
            [u32::MAX, 1, 1]
        } else {
            grid
        };
        let unfold = |mut number: u64, extents: [u32; 3]| {
            extents.map(|extent| {
                let extent = u64::from(extent.max(1));
                let index = number % extent;
                number /= extent;
                index as u32
            })
        };
        [
            unfold(self.thread >> THREAD_BITS, grid),
            unfold(self.thread % (1 << THREAD_BITS), block),
        ]
    }
}

impl Checked {
    /// How many records a launch needs room for.
    pub fn records(&self) -> usize {
        2 * self.checks.len()
    }

    fn check_of(&self, record: &Record) -> Option<&Check> {
        self.checks.get((record.check as usize).checked_sub(1)?)
    }

    /// The check that has found unwritten memory, if that is what the record says and the load is within its object.
    pub fn unwritten_read(&self, record: &Record) -> Option<&Check> {
        let is_inside = record.address.wrapping_sub(record.start)
            < crate::limit(record.size, record.length.max(1).into());
        self.check_of(record)
            .filter(|check| check.purpose != Purpose::Bounds && is_inside)
    }

    /// Those accesses of a record's check that leave their object.
    pub fn violations(&self, record: Record) -> impl Iterator<Item = Violation<'_>> {
        self.check_of(&record)
            .filter(|check| check.purpose == Purpose::Bounds)
            .into_iter()
            .flat_map(move |check| {
                check.sites.iter().filter_map(move |site| {
                    let offset = record
                        .address
                        .wrapping_add(site.offset)
                        .wrapping_sub(record.start);
                    let width = if record.length > 0 {
                        record.length.into()
                    } else {
                        site.width.max(1)
                    };
                    (offset >= crate::limit(record.size, width)).then_some(Violation {
                        object: &check.object,
                        site,
                        offset: offset as i64,
                        width,
                    })
                })
            })
    }
}
