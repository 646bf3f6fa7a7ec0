//! The bytes of a copy to the host that nothing has written, and which of those are only the padding of structures.

use std::ops::Range;

use crate::{BufferRef, Described, Pattern, Region, ScopeId, Site, Span};

const WORD: usize = 4;
const LARGEST_ELEMENT: usize = 4096;
/// In a longer row, random data has the pattern in some word too often for a lone word to prove anything.
const LONGEST_EXACT: usize = 4 << 20;

/// A copy from a device's memory to the host's. Its destination is examined once it has finished.
#[derive(Clone, Debug)]
pub struct Download {
    pub site: Site,
    pub scope: Option<ScopeId>,
    pub to: Region,
    pub from: Region,
    /// The pinned buffer that it writes, if any.
    pub destination: Option<BufferRef>,
    pub source: BufferRef,
    /// The source may have been freed by the time that the copy is known to have finished.
    pub described: Described,
}

/// The parts of a copy that nothing has written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unwritten {
    /// The first, if several are as long.
    pub longest: Span,
    pub parts: u64,
    pub bytes: u64,
}

impl Unwritten {
    /// Whether [`find`](Self::find) could find anything in bytes that these are a part of.
    pub fn may_be_in(start: u64, bytes: &[u8]) -> bool {
        bytes.len() < WORD
            || words(start, bytes).fold(false, |any, (_, is_unwritten)| any | is_unwritten)
    }

    /// Examines one row, whose `bytes` came from the device's memory at `start`.
    pub fn find(start: u64, bytes: &[u8]) -> Option<Self> {
        // A copy of one 16-bit value has no whole word. One byte alone would have the pattern too often.
        if (2..WORD).contains(&bytes.len()) {
            let (len, is_unwritten) = (
                bytes.len() as u64,
                (0..bytes.len()).all(|at| has_pattern((start, bytes), at)),
            );
            return is_unwritten.then_some(Self {
                longest: Span::new(start, len),
                parts: 1,
                bytes: len,
            });
        }
        let mut runs: Vec<Range<usize>> = Vec::new();
        for (at, _) in words(start, bytes).filter(|word| word.1) {
            match runs.last_mut() {
                Some(run) if run.end == at => run.end += WORD,
                _ => runs.push(at..at + WORD),
            }
        }
        runs.retain(|run| {
            run.len() > WORD
                || bytes.len() <= LONGEST_EXACT
                || run.start == 0
                || run.end == bytes.len()
        });
        let mut strides = (2 * WORD..=LARGEST_ELEMENT)
            .step_by(WORD)
            .filter(|&stride| bytes.len().is_multiple_of(stride));
        if runs.is_empty() || strides.any(|stride| is_padding(&runs, (start, bytes), stride)) {
            return None;
        }
        let part = |run: Range<usize>| {
            let bytes = run.len() as u64;
            Self {
                longest: Span::new(start + run.start as u64, bytes),
                parts: 1,
                bytes,
            }
        };
        runs.into_iter().map(part).reduce(Self::and)
    }

    pub fn and(self, later: Self) -> Self {
        Self {
            longest: if later.longest.len > self.longest.len {
                later.longest
            } else {
                self.longest
            },
            parts: self.parts + later.parts,
            bytes: self.bytes + later.bytes,
        }
    }
}

/// The offset of each aligned word, and whether it has the pattern.
fn words(start: u64, bytes: &[u8]) -> impl Iterator<Item = (usize, bool)> {
    let head = (start.wrapping_neg() as usize % WORD).min(bytes.len());
    let words = bytes[head..].as_chunks().0.iter().enumerate();
    words.map(move |(index, &word)| {
        (
            head + WORD * index,
            u32::from_le_bytes(word) == Pattern::UNWRITTEN.0,
        )
    })
}

fn has_pattern((start, bytes): (u64, &[u8]), at: usize) -> bool {
    bytes[at] == Pattern::UNWRITTEN.byte_at(start + at as u64)
}

/// The largest alignment that is believed of a member or of a structure's end. The larger the structure, the more likely is it that
/// it is really an array that lacks an element, or the row of a matrix that lacks some columns.
fn largest_alignment(stride: usize, is_alone: bool, is_end: bool) -> usize {
    match (is_alone, stride) {
        (false, ..=256) => 64,
        (false, _) | (true, ..=128) => 16,
        (true, ..=512) if !is_end => 8,
        (true, _) => 1,
    }
}

/// Whether the bytes could be structures of `stride` bytes, with `runs` in their padding. Padding is unwritten in most elements,
/// and is shorter than the alignment that it serves.
fn is_padding(runs: &[Range<usize>], row: (u64, &[u8]), stride: usize) -> bool {
    let count = row.1.len() / stride;
    let is_hole = |column: usize| {
        4 * (0..count)
            .filter(|index| has_pattern(row, index * stride + column))
            .count()
            >= 3 * count
    };
    // A short member may have the pattern's value by chance, so a word goes by its last byte.
    let mut columns = runs
        .iter()
        .flat_map(|run| run.clone().skip(WORD - 1).step_by(WORD))
        .map(|at| at % stride);
    if runs.iter().any(|run| run.len() >= stride) || !columns.clone().take(1).all(is_hole) {
        return false;
    }
    let holes = Vec::from_iter((0..stride).map(is_hole));
    // Only a member of eight bytes, or a larger alignment, leaves a whole word of padding.
    let has_wide_member = holes
        .as_chunks::<8>()
        .0
        .iter()
        .any(|member| !member.contains(&true));
    let mut padding = Vec::new();
    for run in holes.chunk_by(PartialEq::eq) {
        let end = padding.len() + run.len();
        let alignment = largest_alignment(stride, count == 1, end == stride)
            .min(1 << (end | stride).trailing_zeros());
        let is_padding = run[0]
            && !padding.is_empty()
            && run.len() < alignment
            && (alignment != 8 || has_wide_member);
        padding.extend(run.iter().map(|_| is_padding));
    }
    columns.all(|column| padding[column])
}
