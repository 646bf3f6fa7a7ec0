//! What each thread keeps between captures.
//!
//! It hangs on a `pthread` key. A `thread_local!` with a destructor would take the loader's lock
//! on first use, and hang a library whose constructor waits for a thread that uses the GPU.

use std::cell::Cell;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use devsan_shadow::StackId;
use hashbrown::HashMap;

use super::memo::Memo;
use super::walk::{Reader, Registers, Walk};
use crate::sys::own_stack;

#[derive(Default)]
pub(super) struct Thread {
    /// The stack that the thread was born with. Empty if unknown.
    pub stack: Range<usize>,
    pub is_main: bool,
    pub memo: Memo,
    pub walk: Walk,
    /// Stacks with Python lines, by a hash of all that they have.
    pub with_lines: HashMap<u64, StackId>,
}

/// Lent out, which a signal handler may find, or already destroyed.
const UNAVAILABLE: *mut Thread = std::ptr::dangling_mut();

thread_local! {
    static CURRENT: Cell<*mut Thread> = const { Cell::new(null_mut()) };
}

impl Thread {
    /// Lends this thread's state, or a blank one if that is not to be had.
    #[inline]
    pub fn with<R>(f: impl FnOnce(&mut Self) -> R) -> R {
        let current = CURRENT.with(std::ptr::from_ref);
        // SAFETY: a thread-local without a destructor lasts as long as its thread.
        let current = unsafe { &*current };
        let found = current.replace(UNAVAILABLE);
        let thread = if found.is_null() || found == UNAVAILABLE {
            Self::create(found.is_null())
        } else {
            found
        };
        // SAFETY: a live box, which nothing else can reach until it is put back.
        let result = f(unsafe { &mut *thread });
        if found == UNAVAILABLE {
            // SAFETY: the blank one, made for this call alone.
            unsafe { destroy(thread.cast()) };
        } else {
            current.set(thread);
        }
        result
    }

    pub fn exists() -> bool {
        ![null_mut(), UNAVAILABLE].contains(&CURRENT.get())
    }

    /// For a walk from `start`. It knows the rest of this thread's stack to be readable.
    pub fn reader(&self, start: &Registers) -> Reader {
        let is_own = self.stack.contains(&start.sp);
        Reader {
            readable: if is_own {
                start.sp..self.stack.end
            } else {
                0..0
            },
        }
    }

    #[cold]
    fn create(to_keep: bool) -> *mut Self {
        let mut thread = Box::<Self>::default();
        if !to_keep {
            return Box::into_raw(thread);
        }
        thread.stack = own_stack();
        // SAFETY: neither call has preconditions.
        thread.is_main =
            unsafe { libc::syscall(libc::SYS_gettid) == libc::c_long::from(libc::getpid()) };
        let thread = Box::into_raw(thread);
        if let Some(key) = key() {
            // SAFETY: a valid key, whose destructor takes such a box.
            unsafe { libc::pthread_setspecific(key, thread.cast()) };
        }
        thread
    }
}

unsafe extern "C" fn destroy(thread: *mut c_void) {
    CURRENT.set(UNAVAILABLE);
    // SAFETY: from `Thread::create`, and no longer reachable.
    drop(unsafe { Box::from_raw(thread.cast::<Thread>()) });
}

fn key() -> Option<libc::pthread_key_t> {
    /// One more than the key.
    static KEY: AtomicU32 = AtomicU32::new(0);
    let mut key = 0;
    // SAFETY: `key` is writable, and is deleted only if no one else has seen it.
    unsafe {
        if KEY.load(Acquire) == 0
            && libc::pthread_key_create(&mut key, Some(destroy)) == 0
            && KEY.compare_exchange(0, key + 1, AcqRel, Acquire).is_err()
        {
            libc::pthread_key_delete(key);
        }
    }
    KEY.load(Acquire).checked_sub(1)
}
