//! The call that a hook is serving.

use std::cell::Cell;

use devsan_shadow::{Site, StackId};

use super::stack;

pub struct Call {
    pub name: &'static str,
    stack: Cell<Option<StackId>>,
}

impl Call {
    #[inline]
    pub const fn new(name: &'static str) -> Self {
        Self {
            name,
            stack: Cell::new(None),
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
