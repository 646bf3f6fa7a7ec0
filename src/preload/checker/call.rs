//! The call that is being checked, who made it, and what it returns.

use std::cell::Cell;

use devsan_shadow::{Downloads, ScopeId, Site, StackId, Time};

use crate::sys::{Out, thread_id};

/// The program, on the thread that is making a call.
pub trait Caller {
    fn stack(&self) -> StackId;

    /// The frames of `native`, and then the Python lines that made the call. `None` if Python did not.
    fn python_stack(&self, _native: StackId) -> Option<StackId> {
        None
    }

    /// The first few native frames, if they show that a framework makes the call for one of its arrays.
    fn frameworks_frames(&self) -> Option<StackId> {
        None
    }

    fn scope(&self) -> Option<ScopeId>;

    /// Whether this is a signal handler, beneath which the thread is waiting for a device.
    fn is_interrupting_a_wait(&self) -> bool;

    /// Runs `pause` as a wait of the program's, which a signal handler may never return to.
    fn wait(&self, pause: &mut dyn FnMut()) {
        pause();
    }

    /// Whether this allocation is to fail, so that an error path runs. Asked once for each.
    fn fails_allocation(&self, site: Site) -> bool;
}

pub struct Call<'a> {
    pub name: &'static &'static str,
    pub(super) caller: &'a dyn Caller,
    /// If the call is a wait, it covers no work that was submitted after this.
    pub(super) began: Time,
    stack: Cell<Option<StackId>>,
    /// It has been refused for a finding that is not suppressed.
    pub(super) fails_the_run: Cell<bool>,
    /// Those of its copies that no step has taken along yet.
    pub(super) downloads: Cell<Downloads>,
}

impl<'a> Call<'a> {
    #[inline]
    pub const fn new(name: &'static &'static str, caller: &'a dyn Caller, began: Time) -> Self {
        Self {
            name,
            caller,
            began,
            stack: Cell::new(None),
            fails_the_run: Cell::new(false),
            downloads: Cell::new(None),
        }
    }

    /// For a call that is checked in two parts.
    pub fn since(self, began: Time) -> Self {
        Self { began, ..self }
    }

    /// For an earlier call that can only be judged in this one.
    pub(super) fn made_at(&self, site: Site) -> Self {
        Self {
            name: site.call,
            stack: Cell::new(Some(site.stack)),
            fails_the_run: Cell::new(false),
            downloads: Cell::new(None),
            ..*self
        }
    }

    /// The status for a call that has been refused, and whose events will fire all the same. An error may end the program, and
    /// hide its later bugs.
    pub fn refusal<E: Code>(&self) -> E {
        if self.fails_the_run.get() && crate::clients::stops_at_errors(self.site().stack) {
            E::SUCCESS
        } else {
            E::INVALID_ARGUMENT
        }
    }

    /// The stack is captured on first use, which must not be under a lock.
    #[inline(always)]
    pub fn site(&self) -> Site {
        let stack = self.stack.get().unwrap_or_else(|| self.caller.stack());
        self.stack.set(Some(stack));
        Site {
            call: self.name,
            stack,
            thread: thread_id(),
        }
    }

    /// If Python made the call, `native` stands for its native frames, which saves unwinding a framework's.
    #[inline]
    pub fn abridge(&self, native: StackId) {
        if self.stack.get().is_none() {
            self.stack.set(self.caller.python_stack(native));
        }
    }

    /// [Abridges](Self::abridge) the call if a framework makes it for one of its arrays.
    #[inline]
    pub fn abridge_for_array(&self) {
        if let Some(native) = self.caller.frameworks_frames() {
            self.abridge(native);
        }
    }

    #[inline]
    pub(super) fn scope(&self) -> Option<ScopeId> {
        self.caller.scope()
    }
}

/// A runtime's status code.
pub trait Code: Copy + PartialEq {
    const SUCCESS: Self;
    /// For a call that is refused.
    const INVALID_ARGUMENT: Self;
    /// For a free that is refused.
    const INVALID_FREE: Self = Self::INVALID_ARGUMENT;
    /// For an allocation that is made to fail.
    const OUT_OF_MEMORY: Self;

    fn is_out_of_memory(self) -> bool {
        self == Self::OUT_OF_MEMORY
    }

    /// Whether the driver or the context has ended, so that every call fails from now on.
    fn is_fatal(self) -> bool {
        false
    }

    #[inline]
    fn is_ok(self) -> bool {
        self == Self::SUCCESS
    }

    #[inline]
    fn result(self) -> Result<(), Self> {
        if self.is_ok() { Ok(()) } else { Err(self) }
    }

    #[inline]
    fn of(result: Result<(), Self>) -> Self {
        result.err().unwrap_or(Self::SUCCESS)
    }

    #[inline]
    fn on_success(self, consequence: impl FnOnce()) -> Self {
        if self.is_ok() {
            consequence();
        }
        self
    }
}

/// The value that `call` stores through its pointer.
#[inline]
pub fn output<T: Default, E: Code>(call: impl FnOnce(Out<T>) -> E) -> Result<T, E> {
    let mut value = T::default();
    call(Out::to(&mut value)).result().map(|()| value)
}
