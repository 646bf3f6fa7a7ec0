//! The annotations of a program's own sub-allocator. Null is neither a pool nor a chunk.

use devsan_shadow::{Origin, Span};

use crate::checker::{Call, Checker, Counter};

impl Checker {
    pub fn create_pool(&self, span: Span) {
        if span.start != 0 {
            self.state().shadow.create_pool(span);
        }
    }

    /// Chunks that are still out have leaked.
    pub fn destroy_pool(&self, call: &Call, base: u64) {
        let leaks = self.state().shadow.destroy_pool(base);
        match leaks {
            Some(leaks) if leaks.is_empty() => {}
            Some(leaks) => self.report_leaks(leaks, Some(call.site()), call.scope()),
            None if base == 0 => {}
            None => self.warn(format_args!(
                "{} was given an address that starts no pool; a pool also ends when its memory is freed",
                call.name
            )),
        }
    }

    pub fn allocate_chunk(&self, call: &Call, span: Span) {
        if span.start == 0 {
            return;
        }
        if span.len == 0 {
            return self.state().empty_chunks.add(span.start);
        }
        self.sink.count(Counter::Allocations);
        let (site, scope) = (call.site(), call.scope());
        if !self.state().shadow.allocate_chunk(span, site, scope) {
            self.warn(format_args!(
                "{} was given a chunk that is in no pool",
                call.name
            ));
        }
    }

    pub fn free_chunk(&self, call: &Call, address: u64) {
        if address == 0 || self.free_empty_chunk(address) {
            return;
        }
        let (site, scope) = (call.site(), call.scope());
        let freed = self.state().shadow.free_chunk(address, site, scope);
        if let Err(finding) = freed {
            self.report(call, *finding);
        }
    }

    /// Frees all the chunks of a pool, as an arena does.
    pub fn reset_pool(&self, call: &Call, base: u64) {
        let (site, scope) = (call.site(), call.scope());
        self.state().shadow.reset_pool(base, site, scope);
    }

    pub fn resize_chunk(&self, span: Span) {
        self.state().shadow.resize_chunk(span);
    }

    /// Whether a chunk starts at `address`, or did so last.
    pub fn knows_chunk(&self, address: u64) -> bool {
        let state = self.state();
        state.shadow.chunk_at(address).is_some() || state.empty_chunks.has(address)
    }

    /// Whether a chunk of no bytes accounts for this free.
    fn free_empty_chunk(&self, address: u64) -> bool {
        let crate::checker::State {
            shadow,
            empty_chunks,
            ..
        } = &mut *self.state();
        let starts_real_chunk = || {
            shadow
                .chunk_at(address)
                .is_some_and(|chunk| chunk.phase().is_live())
        };
        if empty_chunks.has(address) && starts_real_chunk() {
            // Nothing says which is meant. One of the two is still out, and from now on it passes
            // for the empty one.
            shadow.disown(Origin::Chunk, Span::new(address, 1));
            return true;
        }
        empty_chunks.take(address)
    }
}
