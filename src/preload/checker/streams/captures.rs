//! Memory that a program allocates while a stream is being captured.
//!
//! The runtime would make that a node of the graph, with no redzones and no memory until the graph
//! runs. With the pools off, devsan gives the graph an ordinary buffer instead. A framework's cache
//! keeps such memory valid after its free, for the graph and for those captured later, and programs
//! count on that. So the buffer is [kept](Phase::KeptForGraph) until all the graphs have ended that
//! were captured between its allocation and its free.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use devsan_shadow::{BufferRef, Id, Phase, StreamId};
use hashbrown::HashMap;

use crate::checker::reclaim::Leeway;
use crate::checker::{Call, Checker, Code, Request, State, Timing};

/// A stream that is being captured.
#[derive(Clone, Copy)]
pub struct Capturing {
    /// The runtime's name for the capture, which no other has had.
    pub capture: Id,
    pub stream: u64,
}

/// Counts captures in the order in which they began.
type Number = u64;

struct Capture {
    number: Number,
    /// The identity of each of its streams, and the bytes that the stream has freed and may have again.
    streams: HashMap<u64, (StreamId, u64)>,
}

#[derive(Default)]
pub(in crate::checker) struct Captures {
    /// Those whose graphs may still run.
    by_id: HashMap<Id, Capture>,
    numbers: BTreeSet<Number>,
    latest: Number,
    /// The captures that may use each buffer. The range has no end until the buffer is freed.
    allocations: HashMap<BufferRef, RangeInclusive<Number>>,
    /// Some buffers may have become due since they were last gone through.
    may_be_due: bool,
}

impl Captures {
    pub fn has_allocations(&self) -> bool {
        !self.allocations.is_empty()
    }
}

impl State {
    fn capture_stream(
        &mut self,
        Capturing { capture, stream }: Capturing,
    ) -> Option<&mut (StreamId, u64)> {
        let streams = &mut self.captures.by_id.get_mut(&capture)?.streams;
        Some(
            streams
                .entry(stream)
                .or_insert_with(|| (self.timelines.new_id(), 0)),
        )
    }

    /// The valid buffer that starts at `address`.
    fn buffer_starting_at(&self, address: u64) -> Option<BufferRef> {
        let starts_there = |&buffer: &BufferRef| {
            self.shadow[buffer].user.start == address && self.shadow[buffer].phase().is_live()
        };
        self.shadow.block_at(address).filter(starts_there)
    }

    /// A second free is no finding: each launch of the graph would have allocated the buffer anew.
    fn free_for_graph(&mut self, call: &Call, buffer: BufferRef, reuser: Option<Capturing>) {
        self.captures.may_be_due |= reuser.is_none();
        if self.shadow.phase_of(buffer) != Some(Phase::Live) {
            return;
        }
        let bytes = self.shadow[buffer].footprint().len;
        let reuser = reuser
            .and_then(|stream| self.capture_stream(stream))
            .map(|(id, freed)| {
                *freed += bytes;
                *id
            });
        self.shadow
            .keep_for_graph(buffer, call.site(), call.scope(), reuser);
        let latest = self.captures.latest;
        self.captures
            .allocations
            .entry(buffer)
            .and_modify(|users| *users = *users.start()..=latest);
    }
}

impl Checker {
    /// Whether devsan serves the allocations of captures, and so has to be told of their graphs.
    pub fn follows_captures(&self) -> bool {
        self.stands_in_for_pools
    }

    pub fn capture_began(&self, capture: Id) {
        let captures = &mut self.state().captures;
        captures.latest += 1;
        let (number, streams) = (captures.latest, HashMap::new());
        captures.by_id.insert(capture, Capture { number, streams });
        captures.numbers.insert(number);
    }

    /// Nothing that was made of this capture can run any more. This calls no driver.
    pub fn graph_ended(&self, capture: Id) {
        let captures = &mut self.state().captures;
        if let Some(Capture { number, .. }) = captures.by_id.remove(&capture) {
            captures.numbers.remove(&number);
            captures.may_be_due = true;
        }
    }

    /// Allocates in a capture that [began](Self::capture_began), with `real` making an ordinary buffer.
    /// `None` if only a node of the graph can give what is asked for.
    pub fn allocate_in_capture<E: Code>(
        &self,
        call: &Call,
        request: Request,
        stream: Capturing,
        real: impl FnMut(u64) -> Result<u64, E>,
    ) -> Option<Result<u64, E>> {
        let is_exact = request
            .pool
            .is_some_and(|pool| self.pool_traits(pool).is_exact);
        let first = self.state().captures.by_id.get(&stream.capture)?.number;
        (request.guardable && !is_exact && request.size > 0).then_some(())?;
        self.free_graph_allocations();
        let reused = self.reuse_in_capture(call, &request, stream);
        Some(
            reused
                .map_or_else(|| self.allocate(call, request, real), Ok)
                .inspect(|&address| {
                    let state = &mut *self.state();
                    if let Some(buffer) = state.buffer_starting_at(address) {
                        let users = state
                            .captures
                            .allocations
                            .entry(buffer)
                            .or_insert(first..=first);
                        *users = *users.start()..=Number::MAX;
                    }
                }),
        )
    }

    /// A capture's buffers are distinct for as long as they fit in the quarantine.
    fn reuse_in_capture(&self, call: &Call, request: &Request, stream: Capturing) -> Option<u64> {
        let (site, scope, state) = (call.site(), call.scope(), &mut *self.state());
        let (reuser, freed) = *state.capture_stream(stream)?;
        let buffer = state.shadow.find_kept(request.device, reuser, request.size);
        let buffer = buffer.filter(|_| freed > self.quarantine)?;
        state.capture_stream(stream)?.1 -= state.shadow[buffer].footprint().len;
        state.shadow.reuse_in_graph(buffer, site, scope);
        Some(state.shadow[buffer].user.start)
    }

    /// Notes a free in a capture, and returns whether that is all there is to do. A framework's cache
    /// would take back an older buffer of the pool too, so that is kept for the graph as well.
    pub fn free_in_capture(&self, call: &Call, address: u64, stream: Capturing) -> bool {
        call.site();
        let state = &mut *self.state();
        let number = state
            .captures
            .by_id
            .get(&stream.capture)
            .map(|capture| capture.number);
        let Some((buffer, number)) = state.buffer_starting_at(address).zip(number) else {
            return false;
        };
        let is_older = !state.captures.allocations.contains_key(&buffer);
        if is_older && state.shadow[buffer].pool.is_none() {
            return false;
        }
        state
            .captures
            .allocations
            .entry(buffer)
            .or_insert(number..=number);
        if self.detect_uninitialized {
            state.array_fills.leave_to_graph(state.shadow[buffer].user);
        }
        // Work from before the capture may still be using an older one.
        state.free_for_graph(call, buffer, Some(stream).filter(|_| !is_older));
        true
    }

    /// Notes a free outside any capture, and returns whether it was of a capture's buffer.
    pub(in crate::checker) fn free_graph_allocation(
        &self,
        call: &Call,
        address: u64,
        timing: Timing,
    ) -> bool {
        let mut state = self.state();
        let buffer = state.buffer_starting_at(address);
        let buffer = buffer.filter(|buffer| state.captures.allocations.contains_key(buffer));
        buffer.inspect(|&buffer| state.free_for_graph(call, buffer, None));
        match (timing, buffer) {
            (Timing::InOrder(stream), Some(buffer)) => {
                let (own, attached) = (
                    state.timelines.identify(stream),
                    state.devices.get(&stream.lane().device).cloned(),
                );
                // No other thread may take the buffer for due before it has its fence.
                let users = state.captures.allocations.remove(&buffer);
                drop(state);
                let recorded =
                    attached.and_then(|attached| self.enqueue_fenced(&attached, own, || Ok(())));
                let mut state = self.state();
                recorded
                    .into_iter()
                    .for_each(|recorded| state.add_fence(recorded, &[buffer], None));
                state
                    .captures
                    .allocations
                    .extend(users.map(|users| (buffer, users)));
                state.captures.may_be_due = true;
            }
            (Timing::InOrder(_), None) => {}
            _ => {
                drop(state);
                self.free_graph_allocations();
            }
        }
        buffer.is_some()
    }

    /// Lets the frees take effect of the kept buffers that nothing can use any more.
    pub(in crate::checker) fn free_graph_allocations(&self) {
        let mut state = self.state();
        let State {
            captures, shadow, ..
        } = &mut *state;
        if !std::mem::take(&mut captures.may_be_due) {
            return;
        }
        let Captures {
            allocations,
            numbers,
            ..
        } = captures;
        allocations.retain(|&buffer, _| shadow.phase_of(buffer).is_some_and(Phase::is_live));
        let is_due = |&buffer: &BufferRef, users: &mut RangeInclusive<Number>| {
            shadow[buffer].phase() == Phase::KeptForGraph
                && numbers.range(users.clone()).next().is_none()
        };
        let mut due: Vec<_> = allocations
            .iter_mut()
            .filter_map(|(buffer, users)| is_due(buffer, users).then_some(*buffer))
            .collect();
        drop(state);
        due.sort_unstable();
        self.poll_blocks(&due, None);

        let mut state = self.state();
        due.retain(|&buffer| state.shadow.phase_of(buffer) == Some(Phase::KeptForGraph));
        let busy = due
            .extract_if(.., |buffer| state.shadow[*buffer].busy_until().is_some())
            .count();
        state.captures.may_be_due |= busy > 0;
        due.retain(|buffer| state.captures.allocations.remove(buffer).is_some());
        let actions = state.shadow.graphs_ended(&due);
        drop(state);
        self.poll_work_in_turn();
        self.reclaim(actions, Leeway::NONE);
    }
}
