//! Freeing: validate, verify, and then hold the block or give it back.

use devsan_shadow::{
    BadFree, Buffer, BufferRef, Described, Family, Finding, FreeCall, Id, Memory, Problem,
};

use super::canaries::Reason;
use super::reclaim::Leeway;
use super::work::in_flight::is_allocation;
use super::{Call, Checker, Code, Counter, Refused, Stream, ipc};
use crate::clients;

/// How a free stands to work that still uses the buffer.
#[derive(Clone, Copy)]
pub enum Timing<'a> {
    /// It takes effect at once, so unfinished work is a bug.
    Eager,
    /// It waits by definition, and the hook has done that waiting.
    Waited,
    /// The runtime puts it off until the work is done, and `Device::release` must do likewise.
    Deferred,
    /// It takes effect when this stream gets to it.
    InOrder(&'a dyn Stream),
}

#[derive(Clone, Copy)]
pub struct Free<'a> {
    pub address: u64,
    /// The families that this call may free.
    pub accepts: &'a [Family],
    /// The context that the call names, if the buffer must be of that context.
    pub context: Option<Id>,
    pub timing: Timing<'a>,
    /// `false` if the driver must have the block back before the call returns.
    pub hold: bool,
}

impl<'a> Free<'a> {
    pub fn new(address: u64, accepts: &'a [Family]) -> Self {
        Self {
            address,
            accepts,
            context: None,
            timing: Timing::Eager,
            hold: true,
        }
    }
}

impl Checker {
    /// `real` is the program's own free call, for another address. It is not made if the free is
    /// refused, nor if the block goes into quarantine.
    ///
    /// Unless the runtime puts the free off, the buffer has been verified when this returns. Else
    /// it has when the wait returns that covers the free.
    pub fn free<E: Code>(&self, call: &Call, request: Free, real: impl FnOnce(u64) -> E) -> E {
        let mut real = Some(real);
        self.free_with(call, request, &mut |base| {
            real.take().expect("made once")(base)
        })
    }

    fn free_with<E: Code>(&self, call: &Call, request: Free, real: &mut dyn FnMut(u64) -> E) -> E {
        self.sink.count(Counter::OtherCalls);
        let Free {
            address,
            accepts,
            context,
            timing,
            hold,
        } = request;
        if address == 0 {
            return real(address);
        }
        let (site, scope) = (call.site(), call.scope());
        let mut state = self.state();
        if state.empty_buffers.take(address) {
            drop(state);
            return real(address);
        }
        if state.captures.has_allocations() {
            drop(state);
            if self.free_graph_allocation(call, address, timing) {
                return E::SUCCESS;
            }
            state = self.state();
        }
        let freed = state.shadow.free(FreeCall {
            address,
            accepts,
            context,
            site,
            scope,
        });
        let (buffer, record) = match freed {
            Ok(freed) => freed,
            // The body of a hook runs again after a panic, and finds the free that it had begun.
            Err(_) if self.has_panicked() && state.shadow.is_being_freed(address) => {
                return E::SUCCESS;
            }
            Err(finding) => {
                drop(state);
                if self.is_someone_elses(&finding) {
                    return real(address);
                }
                // No data is lost with a free, so even one that is suppressed need not stop the program.
                if clients::stops_at_errors(site.stack) {
                    self.report(call, *finding);
                    return E::SUCCESS;
                }
                self.refuse(call, *finding);
                return E::INVALID_FREE;
            }
        };
        if state.shadow[buffer].phase().is_live() {
            drop(state);
            return real(record.block.start);
        }
        let attached = state
            .devices
            .get(&record.device)
            .filter(|attached| self.is_usable(attached))
            .cloned();
        let may_hold =
            hold && record.holdable && attached.is_some() && !state.shadow.is_inherited(&record);
        // No call of the program's can take a slot back.
        let keeps = may_hold && (record.is_guarded() || state.shadow.may_quarantine(&record));
        let exports = state.exports.withdraw(address);
        drop(state);
        ipc::unpublish(&exports);

        let is_kept = match timing {
            Timing::InOrder(stream) if self.report_if_unordered(call, buffer, &record, stream) => {
                may_hold && self.defer(buffer)
            }
            Timing::InOrder(stream) => attached.is_some_and(|attached| {
                self.free_in_order(call, &attached, buffer, &record, stream, keeps)
            }),
            Timing::Deferred if may_hold && self.defer(buffer) => true,
            // The wait was for the buffer's own GPU.
            Timing::Waited
                if may_hold && self.is_used_by_peer(buffer, &record) && self.defer(buffer) =>
            {
                true
            }
            _ => {
                let in_flight = matches!(timing, Timing::Eager)
                    && self.report_if_in_flight(call, buffer, &record, |work| !is_allocation(work));
                record
                    .busy_until()
                    .inspect(|&arming| _ = self.poll_point(arming));
                self.verify(
                    &[buffer],
                    Reason {
                        asker: scope,
                        ..Reason::default()
                    },
                );
                // Work that is known to be running gets to finish in memory that nothing else has.
                let is_deferred = in_flight && may_hold && self.defer(buffer);
                if keeps && !is_deferred {
                    self.hold(buffer, &record, matches!(timing, Timing::Waited));
                }
                keeps || is_deferred
            }
        };
        if is_kept {
            return E::SUCCESS;
        }
        if record.is_guarded() {
            self.state().shadow.await_unknown_work(buffer);
            return E::SUCCESS;
        }
        let status = self.release_by_program(buffer, &record, real);
        if !status.is_ok() {
            exports
                .into_iter()
                .for_each(|note| _ = self.publish(address, note));
        }
        status
    }

    /// Checks a free that a client is about to look up in tables of its own. Its memory must all be a GPU runtime's.
    pub fn vet_free(&self, call: &Call, address: u64) -> Result<(), Refused> {
        let is_known_good = self
            .lookup(address)
            .is_some_and(|known| known.user.contains(address) && known.live);
        if address == 0 || is_known_good || !self.has_usable_device() {
            return Ok(());
        }
        let site = call.site();
        let finding = self.state().shadow.vet_free(address, site);
        finding
            .filter(|finding| !self.is_someone_elses(finding))
            .map_or(Ok(()), |finding| {
                self.report(call, *finding);
                Err(Refused)
            })
    }

    /// Checks a client's free, which is for some kinds of memory. `family` names the right one for each kind.
    pub fn check_kind_of_free(
        &self,
        call: &Call,
        address: u64,
        accepts: &[Memory],
        family: fn(Memory) -> Family,
    ) {
        let buffer = self.state().shadow.nearest(address);
        let is_misfreed = |buffer: &Described| {
            buffer.span.start == address
                && buffer.phase.is_live()
                && !accepts.contains(&buffer.memory)
        };
        if let Some(buffer) = buffer.filter(is_misfreed) {
            let problem = Problem::BadFree(BadFree::WrongFamily {
                expected: family(buffer.memory),
            });
            self.report(
                call,
                Finding {
                    problem,
                    address,
                    site: Some(call.site()),
                    buffer: Some(buffer),
                },
            );
        }
    }

    /// Puts a buffer in quarantine that no work is using. A free that `has_waited` for its device also
    /// releases the blocks that other calls could not.
    fn hold(&self, buffer: BufferRef, record: &Buffer, has_waited: bool) {
        let idle = has_waited.then_some(record.device);
        let mut state = self.state();
        let backlog: Vec<_> = idle
            .into_iter()
            .flat_map(|device| state.shadow.awaiting_release(device))
            .collect();
        let mut actions = state.shadow.hold(buffer);
        drop(state);
        actions.release.extend(backlog);
        self.reclaim(
            actions,
            Leeway {
                idle,
                ..Leeway::NONE
            },
        );
    }

    /// Whether another GPU than its own has been given the buffer, and not seen to finish.
    fn is_used_by_peer(&self, buffer: BufferRef, record: &Buffer) -> bool {
        let state = &mut *self.state();
        let gpu_of = |device| Some(state.devices.get(&device)?.place.gpu);
        let users = state.shadow.users(buffer);
        users
            .iter()
            .any(|user| gpu_of(user.device) != gpu_of(record.device))
    }

    /// Keeps a freed buffer until the pending work that may use it is done. `false` if there is none.
    fn defer(&self, buffer: BufferRef) -> bool {
        self.poll_work_in_turn();
        let shadow = &mut self.state().shadow;
        // Work that no hook saw may use it too, so its block must not serve another buffer.
        shadow
            .get_mut(buffer)
            .into_iter()
            .for_each(|record| record.class = None);
        shadow.await_work(buffer)
    }

    /// Whether the free at `address` would have ended in a client's pool, had that not been turned off.
    /// Such a free neither waits nor fails, and programs count on both.
    pub fn stands_in_for_pool(&self, call: &Call, address: u64) -> bool {
        let buffer = self
            .lookup(address)
            .map(|known| (known.memory, known.user.len));
        clients::would_have_pooled(call.site().stack, buffer)
    }

    /// Whether stream-ordered memory may be that of a framework whose pool is off.
    pub fn stands_in_for_pools(&self) -> bool {
        self.stands_in_for_pools
    }

    /// Whether a free is to succeed although the context has died. A framework's cache would not have
    /// told of that, and PyTorch aborts if the free of a tensor fails.
    pub fn hides_failed_free(&self, call: &Call, address: u64) -> bool {
        self.stands_in_for_pools && self.stands_in_for_pool(call, address)
    }

    /// Memory may come from a call that no hook saw, so the driver has the last word on an address
    /// that devsan does not hold.
    fn is_someone_elses(&self, finding: &Finding) -> bool {
        match finding.buffer {
            None => self.allocation_at(finding.address).is_some(),
            Some(_) => self.has_new_owner(finding, false),
        }
    }
}
