//! Tells the program's calls from those that a runtime, or devsan, makes beneath a hook.
//!
//! A flag alone cannot. While a runtime waits, a signal handler may make calls of its own, or jump
//! out and leave the flag set for ever. So the flag says where the runtime was called, and the
//! stack says whether the new call is really beneath that.

use std::cell::Cell;

use crate::stack::{self, Ancestry};
use crate::sys::lock;

/// Whose code a thread is running.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Program,
    Devsan,
    /// A hook, whose frame holds this address, has passed a call on.
    Runtime {
        frame: usize,
        only_waits: bool,
    },
}

thread_local! {
    // With no destructor, this works to the very end of a thread.
    static MODE: Cell<Mode> = const { Cell::new(Mode::Program) };
}

/// Whether the function that this is inlined into was called by devsan, or by a runtime that is
/// serving a hook.
#[inline(always)]
pub fn is_nested() -> bool {
    let here = 0u8;
    is_nested_at(std::ptr::from_ref(std::hint::black_box(&here)).addr())
}

/// The same for the function whose frame holds `here`.
#[inline(always)]
pub fn is_nested_at(here: usize) -> bool {
    match MODE.get() {
        Mode::Program => false,
        Mode::Devsan => true,
        Mode::Runtime { frame, .. } => is_beneath(frame, here),
    }
}

#[inline(never)]
fn is_beneath(frame: usize, here: usize) -> bool {
    let ancestry = crate::sys::without_cancellation(|| in_devsan(|| stack::ancestry(here, frame)));
    if ancestry == Ancestry::Gone {
        MODE.set(Mode::Program);
    }
    ancestry == Ancestry::Caller
}

/// Whether devsan's own code is running, or has been interrupted.
pub fn is_in_devsan() -> bool {
    MODE.get() == Mode::Devsan
}

/// Whether this thread is in no runtime, or only waiting in one.
pub fn can_call_drivers() -> bool {
    MODE.get() == Mode::Program || is_waiting()
}

#[inline]
pub fn is_waiting() -> bool {
    matches!(MODE.get(), Mode::Runtime { only_waits, .. } if only_waits)
}

/// Runs `body`, which must not unwind, with hooks passing calls straight on.
#[inline(always)]
pub fn in_devsan<T>(body: impl FnOnce() -> T) -> T {
    with(Mode::Devsan, body)
}

/// Makes a call of the program's, from within [`in_devsan`].
#[inline(always)]
pub fn in_runtime<T>(call: impl FnOnce() -> T) -> T {
    lock::assert_none_held();
    if is_in_devsan() {
        beneath_here(false, call)
    } else {
        call()
    }
}

/// Waits on the program's behalf. Nothing may be held meanwhile, as this may never return.
#[inline(always)]
pub fn waiting<T>(wait: impl FnOnce() -> T) -> T {
    lock::assert_none_held();
    beneath_here(true, wait)
}

/// Makes a call in which the runtime runs the program's own code, such as a callback.
#[inline]
pub fn with_callbacks<T>(call: impl FnOnce() -> T) -> T {
    with(Mode::Program, call)
}

#[inline(always)]
fn beneath_here<T>(only_waits: bool, call: impl FnOnce() -> T) -> T {
    let here = 0u8;
    let frame = std::ptr::from_ref(std::hint::black_box(&here)).addr();
    with(Mode::Runtime { frame, only_waits }, call)
}

/// There is no destructor in here, so that a jump or a cancellation may leave it.
#[inline(always)]
fn with<T>(mode: Mode, body: impl FnOnce() -> T) -> T {
    let before = MODE.replace(mode);
    let result = body();
    MODE.set(before);
    result
}
