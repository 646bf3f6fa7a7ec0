//! Frees under unfinished work. The map names the suspects, and the runtime has the last word.

use std::sync::atomic::Ordering::Relaxed;

use devsan_shadow::{Buffer, BufferRef, Finding, Marker, Operation, Problem, Role, Unfinished};

use crate::checker::{Call, Checker, Progress, Stream};

/// Whether this is a stream-ordered allocation, which only a free in another stream can overtake.
pub(in crate::checker) fn is_allocation(work: &Operation) -> bool {
    matches!(work.buffers[..], [(Role::Range, _)])
}

impl Checker {
    /// Returns whether the buffer, which was live as `record`, is in use by work that `counts`.
    pub(in crate::checker) fn report_if_in_flight(
        &self,
        call: &Call,
        buffer: BufferRef,
        record: &Buffer,
        counts: impl Fn(&Operation) -> bool,
    ) -> bool {
        let mut unfinished = self.state().shadow.unfinished(buffer);
        unfinished.retain(|work| counts(&work.operation));
        if unfinished.is_empty() {
            return false;
        }
        let is_in_flight = self.report_unfinished(call, buffer, record, unfinished);
        if !is_in_flight {
            self.state().shadow.mark_complete(buffer);
        }
        is_in_flight
    }

    /// Reports a free in `stream` if work may use the buffer that the stream does not wait for.
    pub(in crate::checker) fn report_if_unordered(
        &self,
        call: &Call,
        buffer: BufferRef,
        record: &Buffer,
        stream: &dyn Stream,
    ) -> bool {
        let (lane, common) = (stream.lane(), stream.common_lane());
        let unordered = self.state().shadow.unordered(buffer, lane, common);
        self.report_unfinished(call, buffer, record, unordered)
    }

    fn report_unfinished(
        &self,
        call: &Call,
        buffer: BufferRef,
        record: &Buffer,
        mut unfinished: Vec<Unfinished>,
    ) -> bool {
        unfinished.retain(|work| {
            self.place_of(work.device)
                .is_some_and(|place| self.is_trusted(place))
        });
        let confirmed = unfinished
            .iter()
            .position(|work| self.is_confirmed(buffer, work));
        let is_required = self.require_wait.load(Relaxed);
        let unwaited = || {
            unfinished
                .iter()
                .position(|work| is_required && work.unwaited)
        };
        let Some(guilty) = confirmed.or_else(unwaited) else {
            return false;
        };
        // A handler for Ctrl-C that cleans up and exits has no way to finish the wait.
        if !call.caller.is_interrupting_a_wait() {
            let problem = Problem::FreeInFlight {
                pending: unfinished.swap_remove(guilty).operation,
                confirmed: confirmed.is_some(),
            };
            let (address, buffer) = (record.user.start, Some(record.describe()));
            self.report(
                call,
                Finding {
                    problem,
                    address,
                    site: None,
                    buffer,
                },
            );
        }
        true
    }

    /// Whether the runtime proves that `work`, which uses `buffer`, is unfinished.
    fn is_confirmed(&self, buffer: BufferRef, work: &Unfinished) -> bool {
        let is_ahead = |&&proof: &&Marker| {
            self.ask_about(work.device, proof, |device| device.is_surely_ahead(proof)) == Some(true)
        };
        let Some(proof) = work.proofs.iter().find(is_ahead) else {
            return false;
        };
        let is_reached = |end: &Marker| {
            end != proof && self.progress(work.device, *end) == Some(Progress::Reached)
        };
        if work.ends.iter().any(is_reached) {
            return false;
        }
        // Another thread may have given the lane more work meanwhile, which would explain the answer.
        let now = self.state().shadow.unfinished(buffer);
        now.iter().any(|other| other.proofs.contains(proof))
    }
}
