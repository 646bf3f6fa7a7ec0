//! Memory that a program allocates while a stream is being captured.
//!
//! The runtime would make that a node of the graph, with no redzones and no memory until the graph
//! runs. With the pools off, devsan *lends* the graph an ordinary buffer instead. A framework's
//! cache keeps such memory valid after its free, for the graph and for those captured later, and
//! programs count on that. So a lent buffer stays live until all the graphs have ended that were
//! captured between its allocation and its free.

use std::collections::{BTreeMap, VecDeque};

use devsan_shadow::{BufferRef, FreeCall, Id, Owner, ScopeId, Site};
use hashbrown::HashMap;

use super::canaries::Reason;
use super::{Call, Checker, Code, Request};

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
        let (site, scope, state) = (call.site(), call.scope(), &mut *self.state());
        let first = state.loans.numbers.get(&stream.capture).copied();
        if let Some((buffer, first)) = state.shadow.block_at(address).zip(first) {
            state.shadow.rename(buffer, site, scope);
            if let Some(pool) = request.pool {
                state
                    .pools
                    .allocated(pool, buffer, &state.shadow[buffer], false);
            }
            let freed = None;
            let loan = Loan {
                buffer,
                first,
                freed,
            };
            state.loans.by_address.insert(address, loan);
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

    /// Notes the free of a lent buffer, which may be in a capture. Returns whether it is one.
    ///
    /// A second free is no finding: each launch of the graph would have allocated the buffer anew.
    pub fn take_back(&self, call: &Call, address: u64, stream: Option<Capturing>) -> bool {
        if !self.state().loans.by_address.contains_key(&address) {
            return false;
        }
        let (site, scope, state) = (call.site(), call.scope(), &mut *self.state());
        let loans = &mut state.loans;
        let Some(loan) = loans.by_address.get_mut(&address) else {
            return false;
        };
        let Some(record) = state
            .shadow
            .get_mut(loan.buffer)
            .filter(|it| it.ended.is_none())
        else {
            // It has ended with its context.
            loans.by_address.remove(&address);
            return false;
        };
        if loan.freed.replace((loans.latest, site, scope)).is_none() {
            record.owner = Owner::Nobody;
            state.pools.freed(loan.buffer, record);
            state.pools.released(loan.buffer);
            if let Some(idle) = stream.and_then(|it| loans.idle(it)) {
                idle.bytes += record.footprint().len;
                idle.by_size
                    .entry(record.user.len)
                    .or_default()
                    .push_back(address);
            }
        }
        loans.may_be_due |= stream.is_none();
        true
    }

    /// Frees the lent buffers that the program has freed, and that no graph can use any more.
    pub(super) fn reclaim_loans(&self) {
        let mut guard = self.state();
        let state = &mut *guard;
        let Loans {
            graphs,
            by_address,
            may_be_due,
            ..
        } = &mut state.loans;
        if !std::mem::take(may_be_due) {
            return;
        }
        let is_due = |_: &u64, loan: &mut Loan| {
            let last = loan.freed.map(|it| it.0);
            last.is_some_and(|last| graphs.range(loan.first..=last).next().is_none())
        };
        let free = |(address, loan): (u64, Loan)| {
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
        let freed: Vec<_> = by_address.extract_if(is_due).filter_map(free).collect();
        drop(guard);
        let (_, idle): (Vec<_>, Vec<_>) = freed.into_iter().partition(|&it| self.defer(it));
        self.verify(&idle, Reason::default());
        idle.into_iter().for_each(|it| _ = self.hold(it));
    }
}
