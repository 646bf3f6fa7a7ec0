//! All the buffers that there are, for a kernel to search for a pointer that it has loaded from memory.
//!
//! It is a power of two of entries in order of address, after one whose first word is half their number. The host
//! rewrites it under running kernels, so a search may go wrong, but never astray.

use crate::UNBOUNDED;

/// The start and the size of a block, and then those of the bytes in it that may be used.
pub type Entry = [u64; 4];

/// One in which every access passes.
pub const ANYTHING: [Entry; 2] = [[0; 4], [0, UNBOUNDED, 0, UNBOUNDED]];

/// The entries of a directory of these blocks, which must be in order.
pub fn of(blocks: &[Entry]) -> impl DoubleEndedIterator<Item = Entry> + ExactSizeIterator {
    // A search starts at an entry that is before all addresses.
    let count = (blocks.len() + 1).next_power_of_two();
    (0..count + 1).map(move |index| match index {
        0 => [count as u64 / 2, 0, 0, 0],
        1 => [0; 4],
        _ => blocks
            .get(index - 2)
            .copied()
            .unwrap_or([u64::MAX, 0, 0, 0]),
    })
}
