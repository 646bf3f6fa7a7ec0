//! Which leaked buffers the program still points to. Any word that lies in a block or a buffer counts
//! as a pointer to it, so chance can make a lost buffer look reachable, but not the reverse.

use super::{HeapBlock, Maker};
use crate::Span;

/// Spans that do not overlap, in order, each with whether it has been reached.
struct Targets(Vec<(Span, bool)>);

impl Targets {
    fn position(&self, address: u64) -> Option<usize> {
        if address < self.0.first()?.0.start || address > self.0.last()?.0.last() {
            return None;
        }
        let at = self.0.partition_point(|it| it.0.start <= address) - 1;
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
    readable: Vec<Span>,
    unread: Vec<Span>,
    missing: usize,
}

impl Marking {
    /// Each buffer comes with whether the host can read it. A runtime's blocks are left out, as it keeps
    /// records of every buffer, lost or not.
    pub fn new(mut blocks: Vec<HeapBlock>, buffers: &[(Span, bool)]) -> Self {
        blocks.sort_unstable_by_key(|it| it.span.start);
        // A block that is older than the records may have been free, and have been allocated over.
        blocks.dedup_by(|next, kept| {
            let overlaps = kept.span.contains(next.span.start);
            if overlaps && kept.maker == Maker::Unknown {
                *kept = *next;
            }
            overlaps
        });
        blocks.retain(|it| it.maker != Maker::Runtime);

        let mut targets: Vec<_> = buffers.iter().map(|it| (it.0, false)).collect();
        targets.sort_unstable_by_key(|it| it.0.start);
        // The handle of an image stands for its address, and its size for no addresses at all.
        for at in 1..targets.len() {
            let (next, span) = (targets[at].0.start, &mut targets[at - 1].0);
            span.len = span.len.min(next - span.start);
        }
        targets.retain(|it| it.0.len > 0);
        let mut readable: Vec<_> = buffers.iter().filter(|it| it.1).map(|it| it.0).collect();
        readable.sort_unstable_by_key(|it| it.start);
        Self {
            blocks: Targets(blocks.iter().map(|it| (it.span, false)).collect()),
            missing: targets.len(),
            buffers: Targets(targets),
            readable,
            unread: Vec::new(),
        }
    }

    /// Takes a word from a root, or from a span that [`unread`](Self::unread) gave.
    #[inline]
    pub fn visit(&mut self, word: u64) {
        self.unread.extend(self.blocks.reach(word));
        if let Some(buffer) = self.buffers.reach(word) {
            self.missing -= 1;
            let start = |it: &Span| it.start;
            let is_readable = self.readable.binary_search_by_key(&buffer.start, start);
            self.unread.extend(is_readable.ok().map(|_| buffer));
        }
    }

    /// What has been reached and has yet to be read, in order. Nothing once the search is over.
    pub fn unread(&mut self) -> Vec<Span> {
        let mut unread = std::mem::take(&mut self.unread);
        unread.retain(|_| self.missing > 0);
        unread.sort_unstable_by_key(|it| it.start);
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
