//! Which leaked buffers the program still points to. Any word that lies in a block or a buffer counts
//! as a pointer to it, so chance can make a lost buffer look reachable, but not the reverse.

use std::cmp::Reverse;

use super::Maker;
use crate::Span;

/// Spans that do not overlap, in order, each with whether it has been reached.
struct Targets(Vec<(Span, bool)>);

impl Targets {
    fn of(spans: impl IntoIterator<Item = Span>) -> Self {
        Self(spans.into_iter().map(|span| (span, false)).collect())
    }

    fn position(&self, address: u64) -> Option<usize> {
        if address < self.0.first()?.0.start || address > self.0.last()?.0.last() {
            return None;
        }
        let at = self.0.partition_point(|target| target.0.start <= address) - 1;
        self.0[at].0.contains(address).then_some(at)
    }

    /// The span that `address` is the first to reach.
    fn reach(&mut self, address: u64) -> Option<Span> {
        let at = self.position(address)?;
        let (span, is_reached) = &mut self.0[at];
        (!std::mem::replace(is_reached, true)).then_some(*span)
    }
}

/// A search from roots, through heap blocks, to buffers. Its user reads the memory.
pub struct Marking {
    blocks: Targets,
    buffers: Targets,
    /// The buffers that the host can read, and that may so hold pointers in their turn.
    readable: Targets,
    unread: Vec<Span>,
    missing: usize,
}

impl Marking {
    /// Looks for `buffers`. A runtime's blocks are left out, as it keeps records of every buffer, lost
    /// or not.
    pub fn new(mut blocks: Vec<(Span, Maker)>, buffers: &[Span], readable: &[Span]) -> Self {
        blocks.sort_unstable_by_key(|block| block.0.start);
        // A block that is older than the records may have been free, and have been allocated over.
        blocks.dedup_by(|next, kept| {
            let overlaps = kept.0.contains(next.0.start);
            if overlaps && kept.1 == Maker::Unknown {
                *kept = *next;
            }
            overlaps
        });
        blocks.retain(|block| block.1 != Maker::Runtime);

        let mut buffers = buffers.to_vec();
        buffers.sort_unstable_by_key(|buffer| buffer.start);
        // The handle of an image stands for its address, and its size for no addresses at all.
        for at in 1..buffers.len() {
            let (next, span) = (buffers[at].start, &mut buffers[at - 1]);
            span.len = span.len.min(next - span.start);
        }
        buffers.retain(|buffer| buffer.len > 0);
        let mut readable = readable.to_vec();
        readable.sort_unstable_by_key(|span| (span.start, Reverse(span.len)));
        readable.dedup_by(|next, kept| kept.contains(next.start));
        Self {
            blocks: Targets::of(blocks.into_iter().map(|block| block.0)),
            missing: buffers.len(),
            buffers: Targets::of(buffers),
            readable: Targets::of(readable),
            unread: Vec::new(),
        }
    }

    /// Takes a word from a root, or from a span that [`unread`](Self::unread) gave.
    #[inline]
    pub fn visit(&mut self, word: u64) {
        self.unread.extend(self.blocks.reach(word));
        self.unread.extend(self.readable.reach(word));
        self.missing -= usize::from(self.buffers.reach(word).is_some());
    }

    /// What has been reached and has yet to be read, in order. Nothing once the search is over.
    pub fn unread(&mut self) -> Vec<Span> {
        let mut unread = std::mem::take(&mut self.unread);
        unread.retain(|_| self.missing > 0);
        unread.sort_unstable_by_key(|span| span.start);
        unread
    }

    pub fn has_reached_all(&self) -> bool {
        self.missing == 0
    }

    pub fn has_reached(&self, buffer: Span) -> bool {
        let at = self.buffers.position(buffer.start);
        at.is_some_and(|at| self.buffers.0[at].1)
    }
}
