//! Memory that a program allocates while a stream is being captured.
//!
//! The runtime would make that a node of the graph, with no redzones and no memory until the graph
//! runs. With the pools off, devsan *lends* the graph an ordinary buffer instead. A framework's
//! cache keeps such memory valid after its free, for the graph and for those captured later, and
//! programs count on that. So a lent buffer stays live until all the graphs have ended that were
//! captured between its allocation and its free.

use std::collections::{BTreeMap, VecDeque};

use devsan_shadow::{BufferRef, FreeCall, Id, ScopeId, Site};
use hashbrown::HashMap;

use super::canaries::Reason;
use super::ordered::Behind;
use super::{Call, Checker, Code, Request, State, Timing};

/// A stream that is being captured.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Capturing {
    /// The runtime's name for the capture, which no other has had.
    pub capture: Id,
    pub stream: u64,
}

/// Counts captures in the order in which they began.
type Number = u64;

struct Loan {
    buffer: BufferRef,
    /// The capture that allocated it.
    first: Number,
    /// With the latest capture at that time.
    freed: Option<(Number, Site, Option<ScopeId>)>,
    /// If it was freed in a stream that runs.
    behind: Option<Behind>,
}

impl Loan {
    fn new(buffer: BufferRef, first: Number) -> Self {
        Self {
            buffer,
            first,
            freed: None,
            behind: None,
        }
    }
}

/// What one stream has freed in its capture, oldest first. Later nodes of that stream may have it.
#[derive(Default)]
struct Idle {
    by_size: HashMap<u64, VecDeque<u64>>,
    bytes: u64,
}

#[derive(Default)]
pub(super) struct Loans {
    /// The captures whose graphs may still run, both ways.
    numbers: HashMap<Id, Number>,
    graphs: BTreeMap<Number, HashMap<u64, Idle>>,
    latest: Number,
    by_address: HashMap<u64, Loan>,
    /// Some may have become due since they were last gone through.
    may_be_due: bool,
}

impl Loans {
    pub fn is_empty(&self) -> bool {
        self.by_address.is_empty()
    }

    fn idle(&mut self, Capturing { capture, stream }: Capturing) -> Option<&mut Idle> {
        let streams = self.graphs.get_mut(self.numbers.get(&capture)?)?;
        Some(streams.entry(stream).or_default())
    }
}

impl Checker {
    pub fn capture_began(&self, capture: Id) {
        let loans = &mut self.state().loans;
        loans.latest += 1;
        loans.numbers.insert(capture, loans.latest);
        loans.graphs.insert(loans.latest, HashMap::new());
    }

    /// Nothing that was made of this capture can run any more. This calls no driver.
    pub fn graph_ended(&self, capture: Id) {
        let loans = &mut self.state().loans;
        if let Some(number) = loans.numbers.remove(&capture) {
            loans.graphs.remove(&number);
            loans.may_be_due = true;
        }
    }

    /// As [`allocate`](Self::allocate), for a capture that [began](Self::capture_began).
    pub fn lend_to_graph<E: Code>(
        &self,
        call: &Call,
        (request, stream): (Request, Capturing),
        real: impl FnMut(u64) -> Result<u64, E>,
    ) -> Result<u64, E> {
        self.reclaim_loans();
        let address = match self.lend_again(stream, request.size) {
            Some(address) => address,
            None => self.allocate(call, request, real)?,
        };
        let _replaced;
        let (site, scope, state) = (call.site(), call.scope(), &mut *self.state());
        let first = state.loans.numbers.get(&stream.capture).copied();
        if let Some((buffer, first)) = state.shadow.block_at(address).zip(first) {
            state.shadow.rename(buffer, site, scope);
            if let Some(pool) = request.pool {
                state
                    .pools
                    .allocated(pool, buffer, &state.shadow[buffer], false);
            }
            let first = match state.loans.by_address.get(&address) {
                Some(earlier) if earlier.buffer == buffer => earlier.first,
                _ => first,
            };
            _replaced = state
                .loans
                .by_address
                .insert(address, Loan::new(buffer, first));
        }
        Ok(address)
    }

    /// A capture's buffers are distinct for as long as they fit in the quarantine.
    fn lend_again(&self, stream: Capturing, size: u64) -> Option<u64> {
        let state = &mut *self.state();
        let idle = state
            .loans
            .idle(stream)
            .filter(|it| it.bytes > self.quarantine)?;
        let address = idle.by_size.get_mut(&size)?.pop_front()?;
        idle.bytes -= state.shadow[state.shadow.block_at(address)?]
            .footprint()
            .len;
        Some(address)
    }

    /// Notes a free in a capture, and returns whether that is all there is to do. A cache would take
    /// back an older buffer too, so that becomes a loan.
    pub fn free_in_capture(&self, call: &Call, address: u64, stream: Capturing) -> bool {
        let mut state = self.state();
        let State {
            shadow,
            loans,
            pools,
            ..
        } = &mut *state;
        let is_older = |&it: &BufferRef| {
            (shadow[it].user.start, shadow[it].ended) == (address, None) && pools.has(it)
        };
        let older = shadow.block_at(address).filter(is_older);
        let older = older.filter(|_| !loans.by_address.contains_key(&address));
        let older = older.zip(loans.numbers.get(&stream.capture).copied());
        loans
            .by_address
            .extend(older.map(|(buffer, first)| (address, Loan::new(buffer, first))));
        drop(state);
        // Work from before the capture may still be using an older one.
        self.note_return(
            call,
            address,
            Some(stream).filter(|_| older.is_none()),
            None,
        )
    }

    /// The same for any other free. A stream-ordered one leaves the loans that are due to a later call,
    /// as giving them back waits for the device.
    pub(super) fn take_back(&self, call: &Call, address: u64, timing: Timing) -> bool {
        let is_lent = self.state().loans.by_address.contains_key(&address);
        let Timing::InOrder(stream) = timing else {
            let is_lent = is_lent && self.note_return(call, address, None, None);
            self.reclaim_loans();
            return is_lent;
        };
        let behind = || {
            let attached = self.attached(stream.lane().device)?;
            self.in_order(&attached, self.order(stream), true, || Ok(()))
        };
        is_lent && self.note_return(call, address, None, behind())
    }

    /// A second free is no finding: each launch of the graph would have allocated the buffer anew.
    fn note_return(
        &self,
        call: &Call,
        address: u64,
        reuser: Option<Capturing>,
        mut behind: Option<Behind>,
    ) -> bool {
        let _ended;
        let (site, scope, state) = (call.site(), call.scope(), &mut *self.state());
        let loans = &mut state.loans;
        let Some(loan) = loans.by_address.get_mut(&address) else {
            return false;
        };
        let Some(record) = state
            .shadow
            .get(loan.buffer)
            .filter(|it| it.ended.is_none())
        else {
            // It has ended with its context.
            _ended = loans.by_address.remove(&address);
            return false;
        };
        std::mem::swap(&mut loan.behind, &mut behind);
        if loan.freed.replace((loans.latest, site, scope)).is_none() {
            let (size, footprint) = (record.user.len, record.footprint().len);
            state.shadow.set_aside(loan.buffer);
            state.pools.freed(loan.buffer);
            if let Some(idle) = reuser.and_then(|it| loans.idle(it)) {
                idle.bytes += footprint;
                idle.by_size.entry(size).or_default().push_back(address);
            }
        }
        loans.may_be_due |= reuser.is_none();
        true
    }

    /// Frees the lent buffers that the program has freed, and that nothing can use any more.
    pub(super) fn reclaim_loans(&self) {
        let mut state = self.state();
        let Loans {
            graphs,
            by_address,
            may_be_due,
            ..
        } = &mut state.loans;
        if !std::mem::take(may_be_due) {
            return;
        }
        let is_due = |(_, loan): &(_, &Loan)| {
            let last = loan.freed.map(|it| it.0);
            last.is_some_and(|last| graphs.range(loan.first..=last).next().is_none())
        };
        let due = by_address.iter().filter(is_due);
        let due: Vec<_> = due
            .map(|(&address, loan)| (address, loan.behind.clone()))
            .collect();
        drop(state);

        let (passed, ahead): (Vec<_>, Vec<_>) = due
            .into_iter()
            .partition(|it| it.1.as_ref().is_none_or(|it| self.is_reached(it)));
        let mut state = self.state();
        state.loans.may_be_due |= !ahead.is_empty();
        let take = |it: &(u64, _)| state.loans.by_address.remove_entry(&it.0);
        let loans: Vec<_> = passed.iter().filter_map(take).collect();
        let free = |&(address, ref loan): &(u64, Loan)| {
            let ((_, site, scope), family) = (loan.freed?, state.shadow.get(loan.buffer)?.family);
            let call = FreeCall {
                address,
                accepts: &[family],
                context: None,
                site,
                scope,
            };
            Some(state.shadow.free(call).ok()?.0)
        };
        let freed: Vec<_> = loans.iter().filter_map(free).collect();
        drop(state);
        let (_, idle): (Vec<_>, Vec<_>) = freed.into_iter().partition(|&it| self.defer(it));
        self.verify(&idle, Reason::default());
        idle.into_iter().for_each(|it| _ = self.hold(it));
    }
}
