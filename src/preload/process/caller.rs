//! The program, as the checker asks about it.

use devsan_shadow::{ScopeId, Site, StackId, Time};

use super::{injection, reentry, scope, started_checker};
use crate::checker::{Call, Caller};
use crate::report::sink;
use crate::{options, stack};

/// A call that the program is making now.
#[inline]
pub fn call(name: &'static str) -> Call<'static> {
    let program = match reentry::is_waiting() {
        true => &Program {
            is_interrupting_a_wait: true,
        },
        false => &Program {
            is_interrupting_a_wait: false,
        },
    };
    Call::new(name, program, now())
}

/// The checker's time, which tells the work that a wait covers from what came later.
#[inline]
pub fn now() -> Time {
    started_checker().map_or(0, |checker| checker.now())
}

struct Program {
    is_interrupting_a_wait: bool,
}

impl Caller for Program {
    #[inline]
    fn stack(&self) -> StackId {
        // Findings are told apart by their stacks, so one frame is always kept.
        let depth = options::get().stack_depth.max(1);
        // A test that is running keeps its interpreter alive.
        let stack = stack::capture(depth, || scope::current().is_some());
        if let Some(shortfall) = stack::take_shortfall() {
            sink::warn(shortfall);
        }
        stack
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
