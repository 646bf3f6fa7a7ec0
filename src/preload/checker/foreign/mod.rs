//! Memory that devsan did not allocate. It has bounds, and never redzones of this process's.

pub(super) mod arrays;
mod chunks;
pub(super) mod host;
pub mod ipc;

use std::sync::atomic::Ordering::Relaxed;

use devsan_shadow::{Buffer, DeviceId, Family, Id, Memory, Operation, Origin, Span};

use super::{Call, Checker, Code, Counter};

impl Checker {
    /// Records memory whose bounds are certain. `family` names the call that ends it. A copy inside
    /// a reservation must lie in mappings, so hooks that adopt the one adopt the other.
    pub fn adopt(&self, call: &Call, device: DeviceId, origin: Origin, family: Family, span: Span) {
        self.adopt_record(call, Buffer::new(span, device, origin, family, call.site()));
    }

    pub(super) fn adopt_record(&self, call: &Call, mut record: Buffer) {
        self.sink.count(match record.origin {
            Origin::Reserved => Counter::Allocations,
            _ => Counter::OtherCalls,
        });
        if record.origin == Origin::Registered {
            record.memory = Memory::Host;
            self.host.has_registered.store(true, Relaxed);
            self.state().aliases.remove(&record.user.start);
        }
        let record = record.in_scope(call.scope());
        if record.user.len > 0 {
            self.state().shadow.adopt(record);
        }
    }

    /// The runtime has given out `span` by a call that is not tracked, so no old buffer is there.
    pub fn note_untracked(&self, span: Span) {
        self.state().shadow.forget_history_in(span);
    }

    /// Records memory that has a handle and no address, until [`release_object`](Self::release_object).
    pub fn adopt_object(
        &self,
        call: &Call,
        device: DeviceId,
        origin: Origin,
        family: Family,
        handle: Id,
        size: u64,
    ) {
        self.sink.count(Counter::Allocations);
        let record = Buffer::new(
            Span::new(handle.1, size),
            device,
            origin,
            family,
            call.site(),
        );
        let record = record.in_scope(call.scope());
        self.state().shadow.add_object(handle, record);
    }

    pub fn retain_object(&self, handle: Id) {
        self.state().shadow.retain_object(handle);
    }

    /// Must come before the real call, after which another thread may be given the handle.
    pub fn release_object(&self, handle: Id) {
        self.state().shadow.release_object(handle);
    }

    /// Forgets the registered memory in `span`. The addresses stay valid.
    pub fn unregister(&self, span: Span) {
        let mut state = self.state();
        state.aliases.remove(&span.start);
        state.shadow.disown(Origin::Registered, span);
    }

    /// Records a variable of `module`, unless it is known already. `family` names the unloading.
    pub fn adopt_global(
        &self,
        call: &Call,
        device: DeviceId,
        module: Id,
        family: Family,
        span: Span,
    ) {
        if self.lookup(span.start).is_none() {
            self.state().globals.entry(module).or_default().push(span);
            self.adopt(call, device, Origin::Global, family, span);
        }
    }

    /// Forgets the variables of a module, whose addresses may be given out again.
    pub fn unload(&self, module: Id) {
        let state = &mut *self.state();
        for span in state.globals.remove(&module).into_iter().flatten() {
            state.shadow.disown(Origin::Global, span);
        }
    }

    /// Makes a call that unmaps `span`. It ends the mappings that were there before it: once it has
    /// returned, another thread may map the range again. One that fails changes nothing.
    pub fn unmap<E: Code>(&self, call: &Call, span: Span, real: impl FnOnce() -> E) -> E {
        let site = call.site();
        let mappings = self.state().shadow.mappings_in(span);
        real().on_success(|| {
            for mapping in mappings {
                let record = self.state().shadow.get(mapping).cloned();
                // An unmap need not wait for the work that uses the mapping.
                if let Some(record) = record.filter(|record| span.covers(record.user)) {
                    // A kernel may have been given its start to reach another mapping from.
                    let counts = |work: &Operation| {
                        work.kernel.is_none() || !self.state().shadow.has_mappings_beside(span)
                    };
                    self.report_if_in_flight(call, mapping, &record, counts);
                }
                self.state().shadow.unmap(mapping, span, site);
            }
        })
    }
}
