//! Freeing: validate, verify, and then hold the block or give it back.

use devsan_shadow::{Family, Finding, FreeCall, Id};

use super::canaries::Reason;
use super::in_flight::is_allocation;
use super::{Call, Checker, Code, Counter, Stream};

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
        if !state.loans.is_empty() {
            drop(state);
            if self.take_back(call, address, timing) {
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
            Err(finding) => {
                drop(state);
                if self.is_someone_elses(&finding) {
                    return real(address);
                }
                self.refuse(call, *finding);
                return E::INVALID_ARGUMENT;
            }
        };
        if state.shadow[buffer].ended.is_none() {
            drop(state);
            return real(record.block.start);
        }
        state.pools.freed(buffer);
        let is_usable = state
            .devices
            .get(&record.device)
            .is_some_and(|it| self.is_usable(it));
        let may_hold = hold && record.holdable && is_usable && !state.shadow.is_inherited(&record);
        let may_quarantine =
            may_hold && state.shadow.fits_quarantine(&record) && !state.traffic.is_short();
        let exports = state.exports.withdraw(address);
        drop(state);
        drop(exports);

        let reason = Reason {
            asker: scope,
            ..Reason::default()
        };
        let held = match timing {
            Timing::InOrder(stream) if self.report_if_unordered(call, buffer, &record, stream) => {
                may_hold && self.defer(buffer)
            }
            Timing::InOrder(stream) => {
                self.free_in_order(call, buffer, &record, may_quarantine, stream)
            }
            Timing::Deferred if may_hold && self.defer(buffer) => true,
            _ => {
                let in_flight = matches!(timing, Timing::Eager)
                    && self.report_if_in_flight(call, buffer, &record, |it| !is_allocation(it));
                self.verify(&[buffer], reason);
                // Work that is known to be running gets to finish in memory that nothing else has.
                (in_flight && may_hold && self.defer(buffer))
                    || (may_quarantine && self.hold(buffer))
            }
        };
        if held {
            return E::SUCCESS;
        }
        let behind = record
            .is_guarded()
            .then(|| self.state().ordered.fences.get(buffer).cloned());
        self.relinquish(buffer);
        if let Some(behind) = behind {
            let is_unfenced = behind.is_none() && matches!(timing, Timing::InOrder(_));
            self.free_slot(&record, !may_hold || is_unfenced, behind);
            return E::SUCCESS;
        }
        let status = real(record.block.start);
        // At exit a driver may be gone and say so. The program has done its part.
        if !status.is_ok() && !self.is_exiting() {
            self.state().shadow.revive(record);
        }
        status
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
