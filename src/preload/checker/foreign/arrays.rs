//! The arrays that a framework's cache hands out. devsan only watches, so no call here is refused.

use devsan_shadow::{Array, BufferRef, Lane, Owner, Span};

use crate::checker::{Call, Checker, Counter};

impl Checker {
    /// `may_leak` makes it the current scope's leak if it outlives that.
    pub fn allocate_array(&self, call: &Call, array: Array, may_leak: bool) {
        let site = call.site();
        let owner = call
            .scope()
            .filter(|_| may_leak)
            .map_or(Owner::Nobody, Owner::Scope);
        if self.state().shadow.allocate_array(array, site, owner) {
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
        let mut state = self.state();
        let array = state.shadow.array_at(address);
        if let Some((array, home)) =
            array.and_then(|array| Some((array, state.shadow.home_left_by(array)?)))
        {
            drop(state);
            self.report_if_used_elsewhere(call, array, home);
            state = self.state();
        }
        state.shadow.free_array(address, site, scope);
    }

    #[cold]
    fn report_if_used_elsewhere(&self, call: &Call, array: BufferRef, home: Lane) {
        let stream = self
            .ask(home.device, |device| device.streams()?.borrow(home))
            .flatten();
        let record = self.state().shadow.get(array).cloned();
        if let Some((stream, record)) = stream.zip(record) {
            self.report_if_unordered(call, array, &record, &*stream);
        }
    }
}
