//! The ends of things (a scope, a context, the process) and what they leave behind.

use std::cmp::Reverse;

use hashbrown::HashMap;

use crate::{
    Block, Buffer, BufferRef, Described, DeviceId, Leak, Memory, Origin, Owner, Phase, Retired,
    ScopeId, Shadow, Site, Span,
};

impl Shadow {
    pub fn begin_scope(&mut self, scope: ScopeId) {
        self.scopes.insert(scope, HashMap::new());
    }

    /// Gives the buffers that belong to `scope` now to `heir`, or else to the process.
    pub fn hand_over(&mut self, scope: ScopeId, heir: Option<ScopeId>) {
        for buffer in self.members(scope) {
            if let Some(record) = self
                .get_mut(buffer)
                .filter(|record| record.owner == Owner::Scope(scope))
            {
                record.owner = Owner::of(heir);
                self.add_to_scope(heir, buffer);
            }
        }
        let objects = self.objects.values_mut();
        for record in objects.filter(|record| record.owner == Owner::Scope(scope)) {
            record.owner = Owner::of(heir);
        }
    }

    /// The live buffers that the host can read, and that may so hold pointers.
    pub fn host_readable(&self) -> Vec<Span> {
        let is_readable = |record: &&Buffer| {
            record.phase().is_live()
                && record.origin == Origin::Allocated
                && record.memory != Memory::Device
        };
        let records = self.buffers.iter().flatten().filter(is_readable);
        records.map(|record| record.user).collect()
    }

    /// The buffers and objects that `scope` would leak if it ended now.
    pub fn live_in(&self, scope: ScopeId) -> Vec<Described> {
        let members = self.members(scope);
        let buffers = members.into_iter().filter_map(|buffer| self.get(buffer));
        buffers
            .chain(self.objects.values())
            .filter(|record| record.owner == Owner::Scope(scope) && record.phase() == Phase::Live)
            .map(Buffer::describe)
            .collect()
    }

    /// The live buffer that `address` is in is meant to last. Returns whether there is one.
    pub fn ignore(&mut self, address: u64) -> bool {
        let is_it = |&found: &BufferRef| {
            self[found].phase().is_live() && self[found].user.contains(address)
        };
        let buffer = self.innermost(address).filter(is_it);
        buffer
            .map(|found| self[found].owner = Owner::Nobody)
            .is_some()
    }

    fn members(&self, scope: ScopeId) -> Vec<BufferRef> {
        let members = self.scopes.get(&scope).into_iter().flatten();
        let mut members: Vec<_> = members
            .map(|(&entry, &generation)| BufferRef { entry, generation })
            .collect();
        members.sort_unstable();
        members
    }

    /// Returns the buffers that the scope allocated, freed or gave to a kernel, and its leaks.
    pub fn end_scope(&mut self, scope: ScopeId) -> (Vec<BufferRef>, Vec<Leak>) {
        let members = self.members(scope);
        self.scopes.remove(&scope);
        let own = |buffer: &BufferRef| {
            self.get(*buffer)
                .is_some_and(|b| b.owner == Owner::Scope(scope))
        };
        let mut leaks = self.leaks_among(members.iter().copied().filter(own).collect());
        leaks.extend(grouped(
            self.leaked_objects(|record| record.owner == Owner::Scope(scope)),
        ));
        (members, leaks)
    }

    /// The devices of a context end together. Their live buffers are the leaks returned, and pointers to
    /// them are stale from now on. Also returns the blocks that only devsan can release: those that it
    /// held, and every slot.
    pub fn end_devices(&mut self, devices: &[DeviceId], site: Site) -> (Vec<Leak>, Vec<Block>) {
        let buffers: Vec<_> = devices
            .iter()
            .flat_map(|&device| self.own(Some(device)))
            .collect();
        let is_devsans = |record: &&Buffer| {
            record.phase().is_held() || (record.is_guarded() && record.phase().is_live())
        };
        let records = buffers.iter().map(|&buffer| &self[buffer]);
        let blocks = records.filter(is_devsans).map(Buffer::as_block).collect();
        let mut leaks = self.leaks_among(buffers.clone());
        leaks.extend(grouped(
            self.leaked_objects(|record| devices.contains(&record.device)),
        ));
        self.drop_objects_of(devices);
        for buffer in buffers {
            let Some(record) = self.get_mut(buffer) else {
                continue;
            };
            match record.origin {
                // The first two stay the program's to use; the rest end with what they lie in.
                Origin::Registered
                | Origin::Global
                | Origin::Chunk
                | Origin::Array
                | Origin::Mapped => _ = self.forget(buffer),
                _ => {
                    if record.phase().is_live() {
                        record.ended = Some(site);
                    }
                    self.end_with_context(buffer);
                }
            }
        }
        for device in devices {
            self.pending
                .idle(*device, self.pending.now(), &mut Retired::default());
            self.devices.remove(device);
        }
        (leaks, blocks)
    }

    /// All the leaks that have not been reported yet.
    pub fn leaks(&mut self) -> Vec<Leak> {
        [
            self.leaks_among(self.own(None)),
            grouped(self.leaked_objects(|_| true)),
        ]
        .concat()
    }

    /// No buffer is returned twice in its life.
    pub(super) fn leaks_among(&mut self, mut buffers: Vec<BufferRef>) -> Vec<Leak> {
        buffers.retain(|&buffer| self.is_leak(&self[buffer]));
        grouped(buffers.into_iter().map(|buffer| {
            self[buffer].owner = Owner::Nobody;
            self[buffer].describe()
        }))
    }

    fn is_leak(&self, record: &Buffer) -> bool {
        // A pool cannot be freed while a chunk is out: that chunk is the leak.
        let is_busy_pool = || !record.origin.is_pooled() && self.has_live_chunks(record.user);
        record.phase() == Phase::Live
            && record.owner != Owner::Nobody
            // Python does not promise to free its objects at exit.
            && (record.origin, record.owner) != (Origin::Array, Owner::Process)
            && !self.is_inherited(record)
            && !is_busy_pool()
    }
}

impl Leak {
    fn add(&mut self, span: Span) {
        self.bytes = self.bytes.saturating_add(span.len);
        self.count += 1;
        self.spans.push(span);
    }

    /// Notes which of its spans have been `reached` or, if `only_lost`, drops those. Returns whether
    /// any are left.
    pub fn judge(&mut self, reached: &[bool], only_lost: bool) -> bool {
        let (spans, mut reachable) = (std::mem::take(&mut self.spans), 0);
        (self.bytes, self.count) = (0, 0);
        for (span, &is_reached) in spans.into_iter().zip(reached) {
            if !(is_reached && only_lost) {
                reachable += u64::from(is_reached);
                self.add(span);
            }
        }
        self.reachable = Some(reachable);
        let first = self.spans.first();
        first.inspect(|&&span| self.first.span = span).is_some()
    }
}

/// By stack, largest first.
fn grouped(leaked: impl IntoIterator<Item = Described>) -> Vec<Leak> {
    let mut groups = HashMap::new();
    for first in leaked {
        let none_yet = Leak {
            first,
            bytes: 0,
            count: 0,
            spans: Vec::new(),
            reachable: None,
        };
        let group = groups.entry(first.allocated.stack).or_insert(none_yet);
        group.add(first.span);
    }
    let mut leaks: Vec<_> = groups.into_values().collect();
    leaks.sort_unstable_by_key(|leak| (Reverse(leak.bytes), leak.first.allocated.stack));
    leaks
}
