//! The arrays inside a framework's cache.
//!
//! A cache hands freed memory out again at once, so an array has no redzones and no quarantine. Its
//! record stays after its free, until another array takes any of its bytes.

use std::num::NonZeroU32;

use hashbrown::HashMap;

use crate::buffer::Slab;
use crate::index::Tier;
use crate::{
    Buffer, BufferRef, Family, Lane, Origin, Owner, Role, ScopeId, Shadow, Site, Span, Use,
};

const ARRAYS: Family = Family(&"its framework");

#[derive(Clone, Copy, Debug)]
pub struct Array {
    pub size: u64,
    /// What the cache has set aside for it, which starts with it.
    pub block: Span,
    pub home: Home,
}

/// The stream that an array was allocated for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    Stream(Lane),
    /// It is being captured, so the array belongs to a graph.
    Graph,
    Unknown,
}

/// A stream that arrays are allocated for. Unlike its handle, this is not used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HomeId(NonZeroU32);

#[derive(Default)]
pub(super) struct Homes {
    ids: HashMap<Lane, HomeId>,
    made: u32,
}

impl Homes {
    fn identify(&mut self, lane: Lane) -> HomeId {
        *self.ids.entry(lane).or_insert_with(|| {
            self.made = self.made.wrapping_add(1);
            HomeId(NonZeroU32::MIN.saturating_add(self.made))
        })
    }

    pub fn forget(&mut self, lane: Lane) {
        self.ids.remove(&lane);
    }
}

impl Shadow {
    /// Returns whether the array is checked. A graph's is not, nor one outside all known memory.
    pub fn allocate_array(&mut self, array: Array, site: Site, owner: Owner) -> bool {
        let Array { size, block, home } = array;
        let holds_it =
            |&slab: &BufferRef| self[slab].phase().is_live() && self[slab].user.covers(block);
        let Some(slab) = self.block_at(block.start).filter(holds_it) else {
            return false;
        };
        let purpose = match (home, self[slab].slab) {
            (Home::Graph, _) | (_, Some(Slab::Graphs)) => Slab::Graphs,
            _ => Slab::Arrays,
        };
        if self[slab].slab != Some(purpose) {
            self.dedicate(slab, purpose);
        }
        if purpose == Slab::Graphs {
            return false;
        }

        let user = Span::new(block.start, size);
        let mut record = Buffer::new(user, self[slab].device, Origin::Array, ARRAYS, site);
        (record.block, record.memory, record.owner) = (block, self[slab].memory, owner);
        if let Home::Stream(lane) = home {
            record.home = Some(self.homes.identify(lane));
        }
        let is_same_block =
            |&old: &BufferRef| (self[old].origin, self[old].block) == (Origin::Array, block);
        match self
            .index
            .find(Tier::Chunk, block.start)
            .filter(is_same_block)
        {
            Some(old) => _ = self.replace(old, record),
            None => _ = self.insert(record),
        }
        true
    }

    #[cold]
    fn dedicate(&mut self, slab: BufferRef, purpose: Slab) {
        if self[slab].slab.is_some() {
            self.clear(Tier::Chunk, self[slab].user);
        }
        self.rebook(slab, |shadow| shadow[slab].slab = Some(purpose));
    }

    /// The cache has handed `block` out for something that is no array.
    pub fn forget_arrays_in(&mut self, block: Span) {
        self.clear(Tier::Chunk, block);
    }

    /// The live array that starts at `address`.
    pub fn array_at(&self, address: u64) -> Option<BufferRef> {
        self.index.find(Tier::Chunk, address).filter(|&found| {
            let record = &self[found];
            (record.origin, record.user.start) == (Origin::Array, address)
                && record.phase().is_live()
        })
    }

    /// The cache will wait for other streams before it hands this array's memory out again.
    pub fn share_array(&mut self, array: BufferRef) {
        self[array].home = None;
    }

    /// The stream of an array, if work that the stream need not wait for may be using it.
    pub fn home_left_by(&self, array: BufferRef) -> Option<Lane> {
        let home = self[array].home.filter(|_| self[array].has_left_home)?;
        let (&lane, _) = self.homes.ids.iter().find(|&(_, &id)| id == home)?;
        Some(lane)
    }

    pub fn free_array(&mut self, array: BufferRef, site: Site, scope: Option<ScopeId>) {
        self.begin_free(array, site, scope);
        self.release_at_once(array);
    }

    /// Notes which arrays a stream other than their own is given.
    #[inline]
    pub(super) fn note_stream_of(&mut self, uses: &[Use], lane: Option<Lane>) {
        if self.homes.ids.is_empty() {
            return;
        }
        let here = lane.and_then(|lane| self.homes.ids.get(&lane).copied());
        for used in uses.iter().filter(|used| used.role != Role::Indirect) {
            if let Some(record) = self.get_mut(used.buffer) {
                record.has_left_home |= record.home != here;
            }
        }
    }
}
