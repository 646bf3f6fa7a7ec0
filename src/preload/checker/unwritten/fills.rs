//! What new memory starts out with.

use std::sync::atomic::Ordering::Relaxed;

use devsan_shadow::{Memory, Pattern, Region, Span};

use crate::checker::Checker;

impl Checker {
    /// The pattern for a new buffer, if the options ask for one.
    #[inline]
    pub(in crate::checker) fn fresh_pattern(&self) -> Option<Pattern> {
        let nans = self.nan_fill.load(Relaxed).then_some(Pattern::NAN);
        self.sought_pattern().or(nans)
    }

    /// The one that is looked for, if any.
    pub fn sought_pattern(&self) -> Option<Pattern> {
        self.detect_uninitialized.then_some(Pattern::UNWRITTEN)
    }

    /// `rows` are what the program has asked for of a pitched buffer that it has yet to be given. The rest is not its to write.
    pub fn fill_between_rows(&self, rows: Region) {
        if !self.detect_uninitialized || rows.width >= rows.row_pitch {
            return;
        }
        let gaps = Vec::from_iter(
            Region {
                width: rows.row_pitch - rows.width,
                ..rows.at(rows.width, 0, 0)
            }
            .each_row(),
        );
        // SAFETY: the block is allocated, and the program has yet to be given it.
        unsafe { self.fill_at_once(rows.start, &gaps, Pattern::NAN) };
    }

    /// Fills `spans` of the device's block at `address`, ahead of all later work.
    ///
    /// # Safety
    /// The block must stay allocated, and neither the program nor its work may be using the spans.
    pub(super) unsafe fn fill_at_once(&self, address: u64, spans: &[Span], pattern: Pattern) {
        let state = self.state();
        let attached = state
            .shadow
            .block_at(address)
            .and_then(|block| state.devices.get(&state.shadow[block].device).cloned());
        drop(state);
        if let Some(attached) =
            attached.filter(|attached| self.has_canaries(attached, Memory::Device))
        {
            // SAFETY: the caller's promise.
            attached.enter(|| unsafe { self.fill_on(&attached, Memory::Device, spans, pattern) });
        }
    }
}
