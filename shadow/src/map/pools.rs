//! The program's own sub-allocators, whose chunks are buffers inside a buffer.

use crate::index::Tier;
use crate::{
    Buffer, BufferRef, DeviceId, Family, Finding, FreeCall, Leak, Origin, Owner, Phase, ScopeId,
    Shadow, Site, Span,
};

const CHUNKS: Family = Family(&"devsan_pool_free");

pub(super) struct Pool {
    span: Span,
    /// What this pool hides while it lasts, if it was made of a chunk of another pool.
    chunk: Option<Buffer>,
    /// The pool that starts at the same address, and that this one lies in.
    outer: Option<Box<Pool>>,
}

impl Shadow {
    pub fn create_pool(&mut self, span: Span) {
        let chunk = self
            .index
            .find(Tier::Chunk, span.start)
            .map(|chunk| self[chunk].clone());
        let chunk = chunk.filter(|chunk| chunk.phase().is_live() && chunk.user.covers(span));
        self.clear(Tier::Chunk, span);
        // A pool outlives the test that happened to make it grow.
        if let Some(buffer) = self.block_at(span.start)
            && let Owner::Scope(_) = self[buffer].owner
        {
            self[buffer].owner = Owner::Process;
        }
        let outer = self
            .pools
            .remove(&span.start)
            .filter(|_| chunk.is_some())
            .map(Box::new);
        self.pools.insert(span.start, Pool { span, chunk, outer });
    }

    /// Returns the chunks that were still out, or `None` if no pool starts at `base`.
    pub fn destroy_pool(&mut self, base: u64) -> Option<Vec<Leak>> {
        let Pool { span, chunk, outer } = self.pools.remove(&base)?;
        let leaks = self.leaks_among(self.index.overlapping(Tier::Chunk, span));
        self.clear(Tier::Chunk, span);
        self.pools.extend(outer.map(|outer| (base, *outer)));
        chunk.and_then(|chunk| self.insert(chunk));
        Some(leaks)
    }

    /// `false` if `span` is in no pool.
    pub fn allocate_chunk(&mut self, span: Span, site: Site, scope: Option<ScopeId>) -> bool {
        if !self
            .pools
            .range(..=span.start)
            .rev()
            .any(|(_, pool)| pool.span.covers(span))
        {
            return false;
        }
        let mut chunk =
            Buffer::new(span, DeviceId::NONE, Origin::Chunk, CHUNKS, site).in_scope(scope);
        if let Some(parent) = self.block_at(span.start) {
            (chunk.device, chunk.memory) = (self[parent].device, self[parent].memory);
        }
        self.insert(chunk);
        true
    }

    pub fn free_chunk(
        &mut self,
        address: u64,
        site: Site,
        scope: Option<ScopeId>,
    ) -> Result<(), Box<Finding>> {
        let call = FreeCall {
            address,
            accepts: &[CHUNKS],
            context: None,
            site,
            scope,
        };
        let (chunk, _) = self.free_in(Tier::Chunk, call)?;
        self.release_at_once(chunk);
        Ok(())
    }

    /// Frees every chunk of the pool that starts at `base`, if one does.
    pub fn reset_pool(&mut self, base: u64, site: Site, scope: Option<ScopeId>) {
        let span = self.pools.get(&base).map(|pool| pool.span);
        for chunk in span.map_or_else(Vec::new, |span| self.index.overlapping(Tier::Chunk, span)) {
            if self.phase_of(chunk) == Some(Phase::Live) {
                self.begin_free(chunk, site, scope);
                self.release_at_once(chunk);
            }
        }
    }

    /// The chunk, live or freed, that starts at `address`.
    pub fn chunk_at(&self, address: u64) -> Option<&Buffer> {
        let record = &self[self.index.find(Tier::Chunk, address)?];
        Some(record).filter(|_| (record.origin, record.user.start) == (Origin::Chunk, address))
    }

    /// Gives the live chunk at the start of `span` that size, where it is.
    pub fn resize_chunk(&mut self, span: Span) {
        if let Some(chunk) = self
            .chunk_at(span.start)
            .filter(|chunk| chunk.phase().is_live())
        {
            self.insert(Buffer {
                user: span,
                block: span,
                ..chunk.clone()
            });
        }
    }

    /// The array that started at `address` has been freed. A pool that was made of it had hidden its record.
    pub fn drop_pools_of_array(&mut self, address: u64) {
        let mut hidden = self.pools.values().filter_map(|pool| pool.chunk.as_ref());
        let array =
            hidden.find(|chunk| (chunk.origin, chunk.user.start) == (Origin::Array, address));
        if let Some(block) = array.map(|array| array.block) {
            self.clear(Tier::Chunk, block);
            self.drop_pools_in(block);
        }
    }

    /// Whether `span` is all of a pool, or of a cache's slab.
    pub(super) fn is_pool(&self, span: Span) -> bool {
        let is_slab = |slab: BufferRef| self[slab].slab.is_some() && self[slab].user == span;
        self.pools
            .get(&span.start)
            .is_some_and(|pool| pool.span == span)
            || self.block_at(span.start).is_some_and(is_slab)
    }

    pub(super) fn starts_pool(&self, address: u64) -> bool {
        self.pools.contains_key(&address)
    }

    pub(super) fn has_live_chunks(&self, span: Span) -> bool {
        let chunks = self.index.overlapping(Tier::Chunk, span);
        chunks
            .into_iter()
            .any(|chunk| self[chunk].phase().is_live())
    }

    pub(super) fn drop_pools_in(&mut self, span: Span) {
        if !self.pools.is_empty() {
            self.pools
                .extract_if(span.start..=span.last(), |_, _| true)
                .for_each(drop);
        }
    }
}
