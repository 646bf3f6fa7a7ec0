//! Pointers that lead into no buffer, and those that a kernel has looked up for itself.
//!
//! Most Intel GPUs do not fault at an address with no memory, so only the kernel can tell that it has used one.

use devsan_instrument::{Argument, Pointer, Record};
use devsan_shadow::{Described, Extent, Origin, Phase, Role, Span, Target};

use super::bounds::{Bound, NOT_NULL};
use super::{CheckedLaunch, Kernels};
use crate::checker::{Checker, State};
use crate::sys;

/// Linux maps nothing below this.
pub(super) const NULL_PAGES: u64 = 64 << 10;

/// What is wrong with an access through a stray pointer.
pub(super) enum Stray {
    /// It is in the padding of this buffer, or the buffer has been freed.
    Misused(Extent),
    Lost(Target),
}

impl CheckedLaunch {
    /// For a pointer that is just one argument.
    pub(super) fn bound_or_stray(
        &self,
        State {
            shadow, kernels, ..
        }: &State,
        pointer: &Pointer,
    ) -> Bound {
        let Some((argument, address)) = pointer
            .added
            .first()
            .and_then(|&argument| Some((argument, self.word(argument)?)))
        else {
            return Bound::None;
        };
        // The start of a freed buffer has been reported with the launch.
        let is_known = shadow
            .extent_around(address)
            .is_some_and(|Extent { described, .. }| {
                described.phase.is_allocated() || described.span.start == address
            });
        match self.extent_of(shadow, argument, address) {
            Some(extent) => Bound::Buffer(Some(argument), extent),
            None if is_known || kernels.reaches_host && address >= NULL_PAGES => Bound::None,
            None => Bound::Stray(Some(argument), address),
        }
    }
}

impl Checker {
    /// What the directory told a kernel. `None` unless the map bears that out, as the host may have been rewriting it.
    pub(super) fn listed_bound(&self, record: &Record, is_at_start: bool) -> Option<Bound> {
        let shadow = &self.state().shadow;
        if record.start == 0 {
            let pointer = if is_at_start { 0 } else { record.address };
            return Some(Bound::Stray(None, pointer));
        }
        let extent = shadow.extent_of(record.start, Role::Indirect, false)?;
        (extent.usable() == Span::new(record.start, record.size))
            .then_some(Bound::Buffer(None, extent))
    }

    /// `None` if a correct kernel could have touched `span` through a stray pointer, which may have a bias.
    pub(super) fn judge_stray(
        &self,
        launch: &CheckedLaunch,
        (argument, pointer): (Option<Argument>, u64),
        span: Span,
    ) -> Option<Stray> {
        let (state, address) = (self.state(), span.start);
        let (
            around,
            Kernels {
                reaches_host,
                has_unknown_addresses,
                ..
            },
        ) = (state.shadow.extent_around(address), &state.kernels);
        let (reaches_host, may_be_variable) = (*reaches_host, *has_unknown_addresses);
        // A buffer that has been freed since the launch was no bug then.
        let is_as_it_was = self.index.version() == launch.version;
        drop(state);
        if let Some(extent) = around {
            let Described { phase, origin, .. } = extent.described;
            let is_ours = phase.is_allocated()
                || self.allocation_at(address).is_none() && !sys::is_readable(address);
            let is_in_use = matches!(phase, Phase::Freeing | Phase::AwaitingWork);
            let is_bad = origin == Origin::Allocated && !is_in_use && !extent.usable().covers(span);
            return (is_bad && is_ours && is_as_it_was).then_some(Stray::Misused(extent));
        }
        if pointer < NULL_PAGES
            && address < NOT_NULL.start
            && !(reaches_host && sys::is_mapped(address))
        {
            return Some(Stray::Lost(Target::Null));
        }
        (!reaches_host && self.allocation_at(address).is_none()).then_some(())?;
        match sys::is_readable(address) {
            true => (argument.is_some() || !may_be_variable).then_some(Stray::Lost(Target::Host)),
            false => (is_as_it_was && !may_be_variable).then_some(Stray::Lost(Target::Nowhere)),
        }
    }
}
