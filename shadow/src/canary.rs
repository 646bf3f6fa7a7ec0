//! The patterns that devsan writes, and how it tells that something else wrote over them.

use crate::Span;

/// A 32-bit word repeated through memory. It is laid out by address, not from the start of a
/// span, so every aligned word of a filled span reads as that word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern(pub u32);

/// A part of a fill that a runtime's `memset` calls can express.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Piece {
    Byte { address: u64, value: u8 },
    Words { address: u64, count: u64 },
}

impl Piece {
    pub fn span(self) -> Span {
        match self {
            Self::Byte { address, .. } => Span::new(address, 1),
            Self::Words { address, count } => Span::new(address, 4 * count),
        }
    }
}

/// A stretch of canary that was overwritten, from its first changed byte to its last.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Damage {
    pub span: Span,
    /// What is there now, up to [`Damage::BYTES_KEPT`] bytes.
    pub bytes: Vec<u8>,
}

impl Pattern {
    /// For redzones and freed buffers. It is a signalling NaN as an `f32`, and as the `bf16` and
    /// the `f16` in its halves, so even adding zero changes it. No byte of it is a common value.
    pub const CANARY: Self = Self(0x7fa5_7d9b);
    /// A quiet NaN in every floating-point width.
    pub const NAN: Self = Self(u32::MAX);
    /// For memory that nothing has written. It is a NaN as an `f32`, as an `f64` of two such words, and as the `bf16` and the
    /// `f16` in its halves, but not one that arithmetic makes. Its first byte, where a structure has a lone `char`, is no common value.
    pub const UNWRITTEN: Self = Self(0x7ff5_7fa7);

    pub const fn byte_at(self, address: u64) -> u8 {
        self.0.to_le_bytes()[(address % 4) as usize]
    }

    /// Lays the pattern out in `bytes`, which stand for the memory at `start`.
    pub fn write(self, start: u64, bytes: &mut [u8]) {
        let mut done = bytes.len().min(4);
        (0..done).for_each(|at| bytes[at] = self.byte_at(start.wrapping_add(at as u64)));
        while done < bytes.len() {
            let more = done.min(bytes.len() - done);
            bytes.copy_within(..more, done);
            done += more;
        }
    }

    /// Splits the fill of `span` into aligned words and the odd bytes around them.
    pub fn pieces(self, span: Span) -> impl Iterator<Item = Piece> {
        let head = (span.start.wrapping_neg() % 4).min(span.len);
        let count = (span.len - head) / 4;
        let words = (count > 0).then(|| Piece::Words {
            address: span.start + head,
            count,
        });
        let bytes = (0..head)
            .chain(head + 4 * count..span.len)
            .map(move |offset| {
                let address = span.start + offset;
                Piece::Byte {
                    address,
                    value: self.byte_at(address),
                }
            });
        bytes.chain(words)
    }
}

impl Damage {
    pub const BYTES_KEPT: usize = 32;

    /// Compares `bytes`, which were read from `start`, with the canary.
    pub fn find(start: u64, bytes: &[u8]) -> Option<Self> {
        let changed = |(byte, offset): (&u8, u64)| {
            *byte != Pattern::CANARY.byte_at(start.wrapping_add(offset))
        };
        // Bytes repeat if they equal themselves a word further on, which is one `memcmp`.
        let (word, rest) = bytes.split_at(bytes.len().min(4));
        if !word.iter().zip(0..).any(changed) && *rest == bytes[..rest.len()] {
            return None;
        }
        let mut offsets = (0..bytes.len()).filter(|&at| changed((&bytes[at], at as u64)));
        let first = offsets.next()?;
        let written = &bytes[first..=offsets.next_back().unwrap_or(first)];
        Some(Self {
            span: Span::new(start + first as u64, written.len() as u64),
            bytes: written[..written.len().min(Self::BYTES_KEPT)].to_vec(),
        })
    }
}
