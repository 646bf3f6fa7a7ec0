//! Padding arithmetic: how large a block to ask for, and where in it the user's buffer lies.

/// The least alignment of a padded buffer.
pub const PAGE: u64 = 4096;

/// What goes around each buffer.
#[derive(Clone, Copy, Debug)]
pub struct Padding {
    /// The least number of bytes before the buffer. With none, it keeps the driver's address.
    pub front: u64,
    /// The least number of bytes after it.
    pub back: u64,
}

impl Padding {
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

    /// Where the buffer starts in a block at `base`.
    pub fn user_start(self, base: u64, align: u64) -> Option<u64> {
        match self.front {
            0 => Some(base),
            front => base
                .checked_add(front)?
                .checked_next_multiple_of(align.max(PAGE)),
        }
    }
}
