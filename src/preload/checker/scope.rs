//! Scopes: tests and fuzz inputs, each of which is charged for its own findings and no other's.

use devsan_shadow::{Described, ScopeId};

use super::canaries::Reason;
use super::{Call, Checker};

impl Checker {
    /// What earlier kernels did must be known before the new scope gives their buffers to its own.
    pub fn before_scope(&self) {
        let launched = self.state().shadow.launched();
        self.poll_blocks(&launched, None);
        self.verify(&launched, Reason::default());
    }

    pub fn begin_scope(&self, scope: ScopeId) {
        self.state().shadow.begin_scope(scope);
    }

    /// Gives the buffers of `scope` that are live now to `heir`, or else to the process.
    pub fn hand_over(&self, scope: ScopeId, heir: Option<ScopeId>) {
        self.state().shadow.hand_over(scope, heir);
    }

    /// Hands the live buffers of `scope` over to the process, and returns them.
    pub fn defer_leaks(&self, scope: ScopeId) -> Vec<Described> {
        let shadow = &mut self.state().shadow;
        let live = shadow.live_in(scope);
        shadow.hand_over(scope, None);
        live
    }

    /// The buffer that `address` is in is meant to last, and is never a leak.
    pub fn ignore(&self, call: &Call, address: u64) {
        if address != 0 && !self.state().shadow.ignore(address) {
            self.warn(format_args!(
                "{} was given an address that is in no live buffer",
                call.name
            ));
        }
    }

    /// Verifies the scope's buffers and reports its leaks.
    pub fn end_scope(&self, call: &Call, scope: ScopeId) {
        let is_busy = !self.state().shadow.lanes().is_empty();
        if is_busy {
            self.look_for_faults(Some(call), None);
            self.judge_all_launches();
        }
        let (buffers, leaks) = self.state().shadow.end_scope(scope);
        if !buffers.is_empty() || !leaks.is_empty() {
            let reason = Reason {
                asker: Some(scope),
                ..Reason::asked_by(call)
            };
            self.catch_up(&buffers);
            self.verify(&buffers, reason);
            self.report_leaks(leaks, reason.seen_at, Some(scope));
        }
        self.stop_awaiting_echoes(Some(scope));
    }
}
