//! Room on the stack. A thread or a coroutine may have just enough for its own calls, and reading
//! debug information or starting a driver's copy engine takes far more.

use std::cell::Cell;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::{
    AtomicPtr,
    Ordering::{AcqRel, Relaxed},
};

use corosensei::stack::{DefaultStack, Stack};

/// With less than this left, heavy work moves to a spare stack.
const PLENTY: usize = 256 << 10;
/// With less than this, a whole hook does, along with the call that it passes on.
const ENOUGH: usize = 64 << 10;
const SPARE_BYTES: usize = 2 << 20;

/// Spare stacks that no thread is using, and nulls.
static IDLE: [AtomicPtr<DefaultStack>; 16] = [const { AtomicPtr::new(null_mut()) }; _];

#[derive(Clone, Copy)]
struct Bounds {
    low: usize,
    high: usize,
}

thread_local! {
    /// Of the stack that the thread was born with, once that has been asked for.
    static OWN: Cell<Option<Bounds>> = const { Cell::new(None) };
    /// Of the spare stack in use.
    static SPARE: Cell<Option<Bounds>> = const { Cell::new(None) };
}

/// The stack that the thread was born with. Empty if unknown. The first time, it calls `malloc`.
pub fn own_stack() -> Range<usize> {
    let Bounds { low, high } = OWN.get().unwrap_or_else(ask_for_bounds);
    low..high
}

fn ask_for_bounds() -> Bounds {
    let mut attributes = std::mem::MaybeUninit::uninit();
    let (mut start, mut size) = (null_mut(), 0);
    // SAFETY: the attributes are used only once they are filled in, and then destroyed.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
            libc::pthread_attr_getstack(attributes.as_ptr(), &mut start, &mut size);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
    }
    let bounds = Bounds {
        low: start.addr(),
        high: start.addr() + size,
    };
    OWN.set(Some(bounds));
    bounds
}

/// `false` on a stack whose bounds are unknown, such as a coroutine's.
#[inline(always)]
fn has_left(bytes: usize) -> bool {
    let here = (&raw const bytes).addr();
    let has = |Bounds { low, high }| (low + bytes..high).contains(&here);
    OWN.get().is_some_and(has) || SPARE.get().is_some_and(has)
}

/// Runs `body` where it has plenty of stack.
#[inline]
pub fn with_large_stack<T>(body: impl FnOnce() -> T) -> T {
    run(has_left(PLENTY), body)
}

/// Runs `body` so that a thread with little stack needs no more of it than without devsan.
#[inline(always)]
pub fn with_stack_for_a_hook<T>(body: impl FnOnce() -> T) -> T {
    #[cold]
    fn has_enough_after_all() -> bool {
        with_large_stack(own_stack);
        has_left(ENOUGH)
    }
    run(
        has_left(ENOUGH) || OWN.get().is_none() && has_enough_after_all(),
        body,
    )
}

#[inline(always)]
fn run<T, F: FnOnce() -> T>(in_place: bool, body: F) -> T {
    /// Not inlined, so that the frame of `body` is never a part of the caller's.
    #[inline(never)]
    fn apart<T, F: FnOnce() -> T>(body: F) -> T {
        body()
    }
    if in_place {
        return apart(body);
    }
    let (mut body, mut result) = (Some(body), None);
    on_a_spare(&mut || result = body.take().map(apart));
    result.expect("it has run")
}

#[cold]
fn on_a_spare(body: &mut dyn FnMut()) {
    let mut taken = IDLE.iter().map(|slot| slot.swap(null_mut(), AcqRel));
    // SAFETY: it is a box that this thread has just taken out of `IDLE`.
    let idle = taken
        .find(|stack| !stack.is_null())
        .map(|stack| unsafe { Box::from_raw(stack) });
    let Some(mut spare) = idle.or_else(|| DefaultStack::new(SPARE_BYTES).ok().map(Box::new)) else {
        return body();
    };
    let before = SPARE.replace(Some(Bounds {
        low: spare.limit().get(),
        high: spare.base().get(),
    }));
    corosensei::on_stack(&mut *spare, body);
    SPARE.set(before);
    let spare = Box::into_raw(spare);
    let keeps = |slot: &AtomicPtr<_>| {
        slot.compare_exchange(null_mut(), spare, AcqRel, Relaxed)
            .is_ok()
    };
    if !IDLE.iter().any(keeps) {
        // SAFETY: it is the box above, which no other thread has seen.
        drop(unsafe { Box::from_raw(spare) });
    }
}
