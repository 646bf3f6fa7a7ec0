//! The program, as the checker asks about it.

use devsan_shadow::{ScopeId, Site, StackId, Time};

use super::{injection, reentry, scope, started_checker};
use crate::checker::{Call, Caller};
use crate::clients;
use crate::options::{self, Pools};
use crate::report::sink;
use crate::stack::{self, Registers};

/// A call that the program is making now, by another way than a hook.
pub fn call(name: &'static &'static str) -> Call<'static> {
    Call::new(
        name,
        &Program {
            entry: None,
            is_interrupting_a_wait: false,
        },
        now(),
    )
}

/// The checker's time, which tells the work that a wait covers from what came later.
#[inline]
pub fn now() -> Time {
    started_checker().map_or(0, |checker| checker.now())
}

pub(super) struct Program<'a> {
    /// Of the hook that it called.
    pub entry: Option<&'a Registers>,
    pub is_interrupting_a_wait: bool,
}

/// A test that is running keeps its interpreter alive.
fn python_stays() -> bool {
    scope::current().is_some()
}

impl Caller for Program<'_> {
    #[inline]
    fn stack(&self) -> StackId {
        // Findings are told apart by their stacks, so one frame is always kept.
        let depth = options::get().stack_depth.max(1);
        let stack = match self.entry {
            Some(entry) => stack::capture_from(entry, depth, python_stays),
            None => stack::capture(depth, python_stays),
        };
        if let Some(shortfall) = stack::take_shortfall() {
            sink::warn(shortfall);
        }
        stack
    }

    #[inline]
    fn python_stack(&self, native: StackId) -> Option<StackId> {
        stack::capture_python(native, options::get().stack_depth.max(1), python_stays)
    }

    #[inline]
    fn frameworks_frames(&self) -> Option<StackId> {
        /// Enough to get through CUDA's front end.
        const FEW: usize = 6;
        let options = options::get();
        // Only all the frames tell a forgotten array from a library's workspace.
        let entry = self.entry.filter(|_| {
            options.pools == Pools::Off && !options.array_leaks && stack::has_python()
        })?;
        Some(stack::capture_native(
            entry,
            FEW.min(options.stack_depth.max(1)),
        ))
        .filter(|&native| clients::is_pytorchs_allocator(native))
    }

    #[inline]
    fn scope(&self) -> Option<ScopeId> {
        scope::current()
    }

    fn is_interrupting_a_wait(&self) -> bool {
        self.is_interrupting_a_wait
    }

    fn wait(&self, pause: &mut dyn FnMut()) {
        reentry::waiting(pause);
    }

    fn fails_allocation(&self, site: Site) -> bool {
        injection::should_fail(site)
    }
}
