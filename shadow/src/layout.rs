//! Padding arithmetic: how large a block to ask for, and where in it the user's buffer lies.

use crate::{Placement, Span};

/// The least alignment of a padded buffer.
pub const PAGE: u64 = 4096;

/// NVIDIA's driver, ROCr and Intel's driver all take device memory in pieces of this size.
pub const SLAB: u64 = 2 << 20;

/// How much memory a driver takes for a block of some length. A block may be that long at no further cost.
pub type Footprint = fn(u64) -> u64;

/// The [`Footprint`] of a driver that rounds lengths up to `unit`, and packs blocks into slabs. What is
/// too short for another block of the same length counts as wasted.
pub fn footprint_in_slabs(len: u64, unit: u64) -> u64 {
    let len = len.max(1).checked_next_multiple_of(unit).unwrap_or(len);
    match SLAB / len {
        0 => len.checked_next_multiple_of(SLAB).unwrap_or(len),
        count => SLAB / count / unit * unit,
    }
}

/// What goes around each buffer.
#[derive(Clone, Copy, Debug)]
pub struct Padding {
    /// The least number of bytes before the buffer. With none, it keeps the driver's address.
    pub front: u64,
    /// The least number of bytes after it.
    pub back: u64,
}

impl Padding {
    pub const NONE: Self = Self { front: 0, back: 0 };

    /// The size of a block that holds `size` bytes aligned to `align`, wherever a driver that
    /// aligns blocks to `granted` puts it. `None` if there is no such number.
    pub fn block_size(self, size: u64, align: u64, granted: u64) -> Option<u64> {
        let rest = size
            .checked_add(self.back)?
            .checked_next_multiple_of(PAGE)?;
        if self.front == 0 {
            return Some(rest);
        }
        let align = align.max(PAGE);
        let granted = granted.clamp(1, align);
        let front = self.front.checked_next_multiple_of(granted)?;
        front.checked_add(align - granted)?.checked_add(rest)
    }

    /// The padding that costs nothing beside a buffer for which the driver takes `footprint` bytes
    /// anyway, and the size of its block.
    pub fn within(self, size: u64, footprint: u64) -> (Self, u64) {
        let padding = Self { front: 0, ..self };
        let wanted = padding.block_size(size, 0, PAGE).unwrap_or(size);
        (padding, wanted.min(footprint))
    }

    /// Where a buffer of `size` bytes goes in `block`. It starts the block if the driver has
    /// aligned that worse than it promised.
    pub fn place(self, block: Span, size: u64, align: u64) -> (Span, Placement) {
        let start = match self.front {
            0 => Some(block.start),
            front => (block.start.checked_add(front))
                .and_then(|start| start.checked_next_multiple_of(align.max(PAGE))),
        };
        let user = start
            .map(|start| Span::new(start, size))
            .filter(|&user| block.covers(user))
            .unwrap_or(Span::new(block.start, size));
        let before = user.start - block.start;
        let front = before.min(self.front.next_multiple_of(PAGE));
        let back = (block.len - before).min((size + self.back).next_multiple_of(PAGE)) - size;
        let back = if self.back == 0 { 0 } else { back };
        (user, placement(if back == 0 { 0 } else { front }, back))
    }

    /// The whole granules that hold a buffer between guard pages, and the redzone on its far side.
    pub fn mapped_size(self, size: u64, align: u64, granule: u64) -> Option<u64> {
        let aligned = size.checked_next_multiple_of(align)?;
        aligned
            .checked_add(self.back)?
            .checked_next_multiple_of(granule)
    }

    /// Puts a buffer as near to the end of `mapped` as `align` allows. What is left is a redzone.
    pub fn place_last(self, mapped: Span, size: u64, align: u64) -> (Span, Placement) {
        let before = mapped.len - size.next_multiple_of(align);
        let user = Span::new(mapped.start + before, size);
        (
            user,
            placement(before.min(self.back), mapped.len - before - size),
        )
    }

    /// Puts a buffer at the start of `mapped`.
    pub fn place_first(self, mapped: Span, size: u64) -> (Span, Placement) {
        let back = mapped.len.min((size + self.back).next_multiple_of(PAGE)) - size;
        (Span::new(mapped.start, size), placement(0, back))
    }
}

fn placement(front: u64, back: u64) -> Placement {
    let [front, back] = [front, back].map(|len| u32::try_from(len).unwrap_or(u32::MAX));
    Placement { front, back }
}
