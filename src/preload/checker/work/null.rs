//! Null pointers in copies and fills. Most come from an allocation whose failure went unchecked.

use std::sync::atomic::Ordering::Relaxed;

use devsan_shadow::{Finding, PAGE, Problem, Region, Role, Site, Span};

use crate::checker::{Call, Checker, Refused, Sides, State};
use crate::sys;

/// After so many more allocations, a failed one is too old to explain a null pointer.
const RECENT: u32 = 16;
/// No runtime places memory that the host cannot read below this address.
pub(in crate::checker) const LOWEST_DEVICE_ADDRESS: u64 = 4 << 30;

#[derive(Clone, Copy)]
pub(in crate::checker) struct FailedAllocation {
    site: Site,
    size: u64,
    allocations_since: u32,
}

impl Checker {
    pub(in crate::checker) fn note_failed_allocation(&self, site: Site, size: u64) {
        let mut state = self.state();
        state.failed_allocation = Some(FailedAllocation {
            site,
            size,
            allocations_since: 0,
        });
        self.null_range
            .store(size.clamp(PAGE, LOWEST_DEVICE_ADDRESS), Relaxed);
    }

    /// Every allocation calls this.
    #[inline]
    pub(in crate::checker) fn age_failed_allocation(&self, state: &mut State) {
        let is_old = |failed: &mut FailedAllocation| {
            failed.allocations_since += 1;
            failed.allocations_since > RECENT
        };
        if state.failed_allocation.take_if(is_old).is_some() {
            self.null_range.store(PAGE, Relaxed);
        }
    }

    /// Whether a copy names no memory at all, as one does that tries whether its runtime rejects that. After a failed
    /// allocation it is more likely a bug.
    #[inline]
    pub(super) fn is_probe(&self, Sides { to, from }: Sides) -> bool {
        let is_null = |side: Option<Region>| side.is_some_and(|side| side.start == 0);
        is_null(to) && is_null(from) && self.state().failed_allocation.is_none()
    }

    /// Checks a side of a copy that is in no buffer.
    #[inline]
    pub(super) fn check_not_null(
        &self,
        call: &Call,
        span: Span,
        role: Role,
    ) -> Result<(), Refused> {
        if span.start >= self.null_range.load(Relaxed) || span.len == 0 {
            return Ok(());
        }
        self.check_low_address(call, span, role)
    }

    /// A suppressed call is passed on, since a test of a runtime expects that runtime's own error.
    #[cold]
    fn check_low_address(&self, call: &Call, span: Span, role: Role) -> Result<(), Refused> {
        // An executable that is not position-independent has its data down here.
        if sys::is_mapped(span.start) || self.allocation_at(span.start).is_some() {
            return Ok(());
        }
        let failed = self
            .state()
            .failed_allocation
            .map(|failed| (failed.site, failed.size));
        let finding = Finding {
            problem: Problem::NullPointer { role, span, failed },
            address: span.start,
            site: None,
            buffer: None,
        };
        if self.report(call, finding) {
            Err(Refused)
        } else {
            Ok(())
        }
    }
}
