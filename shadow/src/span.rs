//! Ranges of addresses. Drivers use all 64 bits, so nothing here computes an end that may wrap.

/// `len` bytes from `start`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Span {
    pub start: u64,
    pub len: u64,
}

impl Span {
    #[inline]
    pub const fn new(start: u64, len: u64) -> Self {
        Self { start, len }
    }

    /// One past the last byte, which for the top of the address space is 2⁶⁴.
    #[inline]
    pub const fn end(self) -> u128 {
        self.start as u128 + self.len as u128
    }

    /// The last byte of a span that is not empty, held at the top of the address space.
    #[inline]
    pub const fn last(self) -> u64 {
        self.start.saturating_add(self.len.saturating_sub(1))
    }

    #[inline]
    pub const fn contains(self, address: u64) -> bool {
        address >= self.start && address - self.start < self.len
    }

    #[inline]
    pub const fn covers(self, inner: Self) -> bool {
        inner.start >= self.start && inner.end() <= self.end()
    }

    /// The bytes that both spans hold.
    #[inline]
    pub fn intersection(self, other: Self) -> Option<Self> {
        let start = self.start.max(other.start);
        let len = self.end().min(other.end()).checked_sub(start.into())?;
        (len > 0).then_some(Self::new(start, len as u64))
    }

    /// Splits it into spans of at most `most`.
    pub fn pieces(self, most: u64) -> impl Iterator<Item = Self> {
        let piece = move |at| Self::new(self.start + at, most.min(self.len - at));
        (0..self.len).step_by(most as usize).map(piece)
    }

    /// How far `address` is from the nearest byte of this span.
    pub fn distance(self, address: u64) -> u64 {
        address.abs_diff(address.clamp(self.start, self.last()))
    }
}

/// The bytes that one side of a copy or fill touches: `slices` of `rows` of `width` bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub start: u64,
    pub width: u64,
    pub rows: u64,
    pub row_pitch: u64,
    pub slices: u64,
    pub slice_pitch: u64,
}

impl Region {
    /// How many rows of each region are compared before an overlap is given up on.
    const ROWS_COMPARED: usize = 1 << 20;

    #[inline]
    pub const fn linear(start: u64, len: u64) -> Self {
        Self::planar(start, len, 1, 0)
    }

    #[inline]
    pub const fn planar(start: u64, width: u64, rows: u64, row_pitch: u64) -> Self {
        Self {
            start,
            width,
            rows,
            row_pitch,
            slices: 1,
            slice_pitch: 0,
        }
    }

    /// The region of this shape that lies `x` bytes, `y` rows and `z` slices further on. It wraps as a GPU would.
    pub const fn at(self, x: u64, y: u64, z: u64) -> Self {
        let rows = y.wrapping_mul(self.row_pitch);
        let slices = z.wrapping_mul(self.slice_pitch);
        let start = self
            .start
            .wrapping_add(x)
            .wrapping_add(rows)
            .wrapping_add(slices);
        Self { start, ..self }
    }

    /// From the first byte touched to the last. The last row ends with its width, not its pitch.
    #[inline]
    pub const fn hull(self) -> Span {
        if self.width == 0 || self.rows == 0 || self.slices == 0 {
            return Span::new(self.start, 0);
        }
        let rows = (self.rows - 1).saturating_mul(self.row_pitch);
        let slices = (self.slices - 1).saturating_mul(self.slice_pitch);
        Span::new(
            self.start,
            self.width.saturating_add(rows).saturating_add(slices),
        )
    }

    /// Bytes that both regions touch. Rows that merely interleave share none, and a region copied
    /// onto itself counts as sharing none.
    pub fn overlap(self, other: Self) -> Option<Span> {
        self.hull().intersection(other.hull())?;
        let (ours, theirs) = (|| self.each_row(), || other.each_row());
        if ours().eq(theirs()) {
            return None;
        }
        let (mut ours, mut theirs) = (ours().peekable(), theirs().peekable());
        loop {
            let (&a, &b) = (ours.peek()?, theirs.peek()?);
            match a.intersection(b) {
                None if a.end() <= b.end() => ours.next(),
                None => theirs.next(),
                shared => return shared,
            };
        }
    }

    /// Up to a million of them.
    pub fn each_row(self) -> impl Iterator<Item = Span> {
        let slices = if self.hull().len == 0 { 0 } else { self.slices };
        (0..slices)
            .flat_map(move |z| (0..self.rows).map(move |y| self.at(0, y, z)))
            .map(|row| Span::new(row.start, row.width))
            .take(Self::ROWS_COMPARED)
    }
}
