//! The arrays that a framework's cache hands out. devsan only watches, so no call here is refused.

use devsan_shadow::{Array, Buffer, BufferRef, Home, Lane, Owner, Site, Span};
use hashbrown::HashMap;

use crate::checker::{Call, Checker, Counter};

/// The arrays that were freed after another stream than their own had been given them, by their own.
///
/// A cache hands such memory only to that stream. A program may still make the stream wait before it
/// allocates for it again, as PyTorch's own warm-ups do, so the frees are judged at that allocation.
pub(in crate::checker) type Dropped = HashMap<Lane, Vec<DroppedArray>>;

pub(in crate::checker) struct DroppedArray {
    array: BufferRef,
    /// As it was while it lived.
    record: Buffer,
    free: Site,
}

impl Checker {
    /// `may_leak` makes it the current scope's leak if it outlives that.
    pub fn allocate_array(&self, call: &Call, array: Array, may_leak: bool) {
        let site = call.site();
        let owner = call
            .scope()
            .filter(|_| may_leak)
            .map_or(Owner::Nobody, Owner::Scope);
        let mut state = self.state();
        if let Home::Stream(home) = array.home
            && !state.dropped_arrays.is_empty()
            && let Some(dropped) = state.dropped_arrays.remove(&home)
        {
            drop(state);
            self.report_if_used_elsewhere(call, dropped, home);
            state = self.state();
        }
        let is_checked = state.shadow.allocate_array(array, site, owner);
        drop(state);
        if is_checked {
            self.sink.count(Counter::Allocations);
        }
    }

    /// The cache has handed `block` out for something that is no array, so no freed one is there.
    pub fn forget_arrays_in(&self, block: Span) {
        self.state().shadow.forget_arrays_in(block);
    }

    /// The program has told the cache that another stream uses the array at `address`.
    pub fn share_array(&self, address: u64) {
        let shadow = &mut self.state().shadow;
        if let Some(array) = shadow.array_at(address) {
            shadow.share_array(array);
        }
    }

    /// Must come before the cache can hand the memory out again.
    pub fn free_array(&self, call: &Call, address: u64) {
        let (site, scope) = (call.site(), call.scope());
        let state = &mut *self.state();
        let Some(array) = state.shadow.array_at(address) else {
            return state.shadow.drop_pools_of_array(address);
        };
        if let Some(home) = state.shadow.home_left_by(array) {
            let (record, free) = (state.shadow[array].clone(), site);
            state
                .dropped_arrays
                .entry(home)
                .or_default()
                .push(DroppedArray {
                    array,
                    record,
                    free,
                });
        }
        state.array_fills.forget_array(array);
        state.shadow.free_array(array, site, scope);
    }

    #[cold]
    fn report_if_used_elsewhere(&self, call: &Call, dropped: Vec<DroppedArray>, home: Lane) {
        self.borrow_stream(self.state(), home, |stream| {
            for DroppedArray {
                array,
                record,
                free,
            } in dropped
            {
                self.report_if_unordered(&call.made_at(free), array, &record, stream);
            }
        });
    }
}
