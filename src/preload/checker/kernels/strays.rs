//! Pointers that lead into no buffer, and those that a kernel has looked up for itself.
//!
//! Most Intel GPUs do not fault at an address with no memory, so only the kernel can tell that it has used one.

use devsan_instrument::{Pointer, Record};
use devsan_shadow::{Occupant, Role, Span, Target};

use super::CheckedLaunch;
use super::bounds::{Bound, NOT_NULL};
use crate::checker::{Checker, State};
use crate::sys;

/// Linux maps nothing below this.
pub(super) const NULL_PAGES: u64 = 64 << 10;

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
        match self.extent_of(shadow, argument, address) {
            Some(extent) => Bound::Buffer(Some(argument), extent),
            None if shadow.innermost(address).is_some()
                || kernels.reaches_host && address >= NULL_PAGES =>
            {
                Bound::None
            }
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
            return shadow
                .innermost(record.address)
                .is_none()
                .then_some(Bound::Stray(None, pointer));
        }
        let extent = shadow.extent_of(record.start, Role::Indirect, false)?;
        (extent.usable() == Span::new(record.start, record.size))
            .then_some(Bound::Buffer(None, extent))
    }

    /// What is wrong with an access through a stray pointer. It may have a bias, or lead to a variable of some module's.
    pub(super) fn target_of_stray(
        &self,
        launch: &CheckedLaunch,
        pointer: u64,
        address: u64,
    ) -> Option<Target> {
        let state = self.state();
        let (occupant, reaches_host) = (
            state.shadow.occupant(address, launch.displaced),
            state.kernels.reaches_host,
        );
        drop(state);
        (occupant == Occupant::Unknown).then_some(())?;
        if pointer < NULL_PAGES
            && address < NOT_NULL.start
            && !(reaches_host && sys::is_mapped(address))
        {
            return Some(Target::Null);
        }
        (!reaches_host && sys::is_readable(address) && self.allocation_at(address).is_none())
            .then_some(Target::Host)
    }
}
