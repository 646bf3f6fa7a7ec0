//! Borrowing the program's streams and events.
//!
//! devsan queries them, and gives streams work, in calls that do not name them. The thread that owns
//! one cannot know of that. If it destroyed the handle meanwhile, the driver would read freed memory,
//! and if it began a capture, devsan's call would spoil that or end up in the graph. So each use is
//! a *loan*, which those calls wait for.
//!
//! A loan begins under the lock in which the handle was found, or else it could come too late.

use std::time::Duration;

use devsan_shadow::{DeviceId, Lane, Marker};

use super::{Checker, Device, State, Stream, WORK_TIMEOUT};
use crate::sys::lock::Guard;
use crate::sys::{Backoff, remove_one};

/// A loan takes microseconds. One that takes this long is held up by the thread that wants it back: by a
/// full stream that only that thread can release, or by the loader's lock.
const RECALL_TIMEOUT: Duration = Duration::from_secs(10);

/// Each list has an entry for every call that is under way.
#[derive(Default)]
pub(super) struct Loans {
    lent: Vec<Marker>,
    /// The streams that may be beginning to capture.
    withheld: Vec<Marker>,
}

type List = fn(&mut Loans) -> &mut Vec<Marker>;

/// Keeps markers in a list. A panic must take them out too, or their owners would wait for ever.
struct Listed<'a> {
    checker: &'a Checker,
    list: List,
    markers: &'a [Marker],
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        let mut state = self.checker.state.lock_as_it_is();
        let list = (self.list)(&mut state.loans);
        for &marker in self.markers {
            // In a child that a signal handler forked meanwhile, the list began anew.
            remove_one(list, marker);
        }
    }
}

impl Checker {
    fn list<'a>(
        &'a self,
        mut state: Guard<State>,
        list: List,
        markers: &'a [Marker],
    ) -> Listed<'a> {
        list(&mut state.loans).extend(markers);
        Listed {
            checker: self,
            list,
            markers,
        }
    }

    /// Runs `work`, which must not wait for the program's, with a loan of `marker`. The marker must
    /// have been found in `state`, or be named by the current call.
    pub(super) fn borrow<T>(
        &self,
        state: Guard<State>,
        marker: Marker,
        work: impl FnOnce() -> T,
    ) -> Option<T> {
        let is_free = |state: &State| !state.loans.withheld.contains(&marker);
        let (was_free, markers) = (is_free(&state), [marker]);
        let _loan = self.list(state, |loans| &mut loans.lent, &markers);
        (was_free || Backoff::until(WORK_TIMEOUT, || is_free(&self.state()))).then(work)
    }

    /// [Borrows](Self::borrow) a default stream, which nobody can destroy.
    pub fn borrow_default<T>(&self, lane: Lane, work: impl FnOnce() -> T) -> Option<T> {
        self.borrow(self.state(), Marker::Idle(lane), work)
    }

    /// [Borrows](Self::borrow) the stream of a lane, unless this thread cannot give it work now.
    pub(super) fn borrow_stream<T>(
        &self,
        state: Guard<State>,
        lane: Lane,
        work: impl FnOnce(&dyn Stream) -> T,
    ) -> Option<T> {
        let attached = state.devices.get(&lane.device).cloned();
        self.borrow(state, Marker::Idle(lane), || {
            let attached = attached.filter(|_| !self.is_exiting())?;
            // The end of a device destroys its streams too.
            let _pass = attached.gate.enter()?;
            let (mut work, mut result) = (Some(work), None);
            attached.device.streams()?.lend(lane, &mut |stream| {
                result = work.take().map(|work| work(stream));
            });
            result
        })?
    }

    /// Asks a device about a marker that was found under an earlier lock. `None` if another thread has
    /// since reached or forgotten it, so that the caller has to look again.
    pub(super) fn ask_about<T: Default>(
        &self,
        device: DeviceId,
        marker: Marker,
        question: impl FnOnce(&dyn Device) -> T,
    ) -> Option<T> {
        let state = self.state();
        state.shadow.is_pending(marker).then(|| {
            self.borrow(state, marker, || self.ask(device, question))
                .flatten()
                .unwrap_or_default()
        })
    }

    /// The state, at a moment when no thread has a loan of these markers, or after [`RECALL_TIMEOUT`].
    #[inline]
    pub(super) fn recall(&self, markers: &[Marker]) -> Guard<'_, State> {
        let mut backoff = Backoff::default();
        loop {
            let state = self.state();
            let is_lent = state.loans.lent.iter().any(|lent| markers.contains(lent));
            if !is_lent || backoff.elapsed() > RECALL_TIMEOUT {
                return state;
            }
            drop(state);
            backoff.pause();
        }
    }

    /// Makes a call after which `lane` may be capturing. Any use of its [`common`](Stream::common_lane)
    /// lane could spoil that too.
    pub fn begin_capture<T>(
        &self,
        lane: Lane,
        common: Option<Lane>,
        real: impl FnOnce() -> T,
    ) -> T {
        let markers = [lane, common.unwrap_or(lane)].map(Marker::Idle);
        let _withheld = self.list(self.recall(&markers), |loans| &mut loans.withheld, &markers);
        real()
    }
}
