//! The bytes of a copy to the host that nothing has written, and which of those are only the padding of structures.

use std::ops::Range;

use crate::{BufferRef, Described, Pattern, Region, ScopeId, Site, Span};

const WORD: usize = 4;
/// The largest structure that is thought to be copied alone. Any longer, it is more likely an array that lacks its last element.
const LARGEST_SINGLE: usize = 128;
const LARGEST_ELEMENT: usize = 4096;
const LARGEST_ALIGNMENT: usize = 64;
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
        words(start, bytes).fold(false, |any, (_, is_unwritten)| any | is_unwritten)
    }

    /// Examines one row, whose `bytes` came from the device's memory at `start`.
    pub fn find(start: u64, bytes: &[u8]) -> Option<Self> {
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
        let is_stride = |&stride: &usize| {
            bytes.len().is_multiple_of(stride) && (stride < bytes.len() || stride <= LARGEST_SINGLE)
        };
        let mut strides = (2 * WORD..=LARGEST_ELEMENT).step_by(WORD).filter(is_stride);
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

/// Whether the bytes could be structures of `stride` bytes, with `runs` in their padding. Padding is unwritten in every element,
/// and is shorter than the alignment that it serves.
fn is_padding(runs: &[Range<usize>], (start, bytes): (u64, &[u8]), stride: usize) -> bool {
    let is_hole = |column: usize| {
        (column..bytes.len())
            .step_by(stride)
            .all(|at| bytes[at] == Pattern::UNWRITTEN.byte_at(start + at as u64))
    };
    // A short member may have the pattern's value by chance, so a word goes by its last byte.
    let mut columns = runs
        .iter()
        .flat_map(|run| run.clone().skip(WORD - 1).step_by(WORD))
        .map(|at| at % stride);
    if !columns.clone().take(1).all(is_hole) {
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
        let alignment =
            LARGEST_ALIGNMENT.min(1 << ((padding.len() + run.len()) | stride).trailing_zeros());
        let is_padding = run[0]
            && !padding.is_empty()
            && run.len() < alignment
            && (alignment != 8 || has_wide_member);
        padding.extend(run.iter().map(|_| is_padding));
    }
    columns.all(|column| padding[column])
}
