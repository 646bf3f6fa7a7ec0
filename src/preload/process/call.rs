//! The call that a hook is serving.

use std::cell::Cell;

use devsan_shadow::{Site, StackId};

use super::stack;

pub struct Call {
    pub name: &'static str,
    stack: Cell<Option<StackId>>,
    is_routine: Cell<bool>,
}

impl Call {
    #[inline]
    pub const fn new(name: &'static str) -> Self {
        Self {
            name,
            stack: Cell::new(None),
            is_routine: Cell::new(false),
        }
    }

    /// The stack is captured on first use, which must not be under a lock.
    #[inline(always)]
    pub fn site(&self) -> Site {
        let stack = match self.stack.get() {
            Some(stack) => stack,
            None => stack::capture(),
        };
        self.stack.set(Some(stack));
        Site {
            call: self.name,
            stack,
            thread: thread_id(),
        }
    }

    /// The work of this call is too frequent to be worth a stack. A finding in it still gets one.
    #[inline]
    pub fn make_routine(&self) {
        self.is_routine.set(true);
    }

    /// The site that is kept with the call's work, in case a later finding involves it.
    #[inline(always)]
    pub fn site_of_work(&self) -> Site {
        if self.is_routine.get() && self.stack.get().is_none() {
            return Site {
                call: self.name,
                stack: StackId::NONE,
                thread: thread_id(),
            };
        }
        self.site()
    }
}

thread_local! {
    static THREAD_ID: Cell<u32> = const { Cell::new(0) };
}

/// The kernel's number for this thread.
#[inline]
pub fn thread_id() -> u32 {
    if THREAD_ID.get() == 0 {
        // SAFETY: `gettid` takes no arguments and cannot fail.
        THREAD_ID.set(unsafe { libc::syscall(libc::SYS_gettid) } as u32);
    }
    THREAD_ID.get()
}

pub(super) fn forked() {
    THREAD_ID.set(0);
}
