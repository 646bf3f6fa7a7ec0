//! Signals, and what they prove.
//!
//! A signal is a number that a GPU counts down and that the host may change at will. So it proves
//! work unfinished in one case only: it still has the value that it had when the work was
//! submitted, and the host has not written to it since.

use std::sync::atomic::Ordering::Acquire;

use devsan_shadow::{Marker, Step};

use super::abi::*;
use super::{API, ROCR, launch, session};
use crate::checker::{Call, Code};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::{In, Lock, Map, Out, map};

#[derive(Clone, Copy)]
struct Watch {
    /// When the work was submitted.
    value: i64,
    /// How many pieces of that work count it down.
    completions: i64,
}

/// The signals that pending work names. A signal is taken out before it is destroyed.
static WATCHED: Lock<Map<Handle, Watch>> = Lock::new(map());

hooks! { pub static HOOKS in ROCR, exported = true;
    fn hsa_signal_destroy(signal: Handle) -> Status = |_, pass, _| change(signal, pass);
    fn hsa_signal_store_relaxed | hsa_signal_store_screlease | hsa_signal_store_release
        | hsa_signal_silent_store_relaxed | hsa_signal_silent_store_screlease
        (signal: Handle, value: i64) -> () =
        |call, pass, _| change(signal, || launch::ring(call, signal, value as u64, pass));
    fn hsa_signal_add_relaxed | hsa_signal_add_scacquire | hsa_signal_add_screlease
        | hsa_signal_add_scacq_screl | hsa_signal_add_acquire
        | hsa_signal_add_release | hsa_signal_add_acq_rel
        | hsa_signal_subtract_relaxed | hsa_signal_subtract_scacquire | hsa_signal_subtract_screlease
        | hsa_signal_subtract_scacq_screl | hsa_signal_subtract_acquire
        | hsa_signal_subtract_release | hsa_signal_subtract_acq_rel
        | hsa_signal_and_relaxed | hsa_signal_and_scacquire | hsa_signal_and_screlease
        | hsa_signal_and_scacq_screl | hsa_signal_and_acquire
        | hsa_signal_and_release | hsa_signal_and_acq_rel
        | hsa_signal_or_relaxed | hsa_signal_or_scacquire | hsa_signal_or_screlease
        | hsa_signal_or_scacq_screl | hsa_signal_or_acquire
        | hsa_signal_or_release | hsa_signal_or_acq_rel
        | hsa_signal_xor_relaxed | hsa_signal_xor_scacquire | hsa_signal_xor_screlease
        | hsa_signal_xor_scacq_screl | hsa_signal_xor_acquire
        | hsa_signal_xor_release | hsa_signal_xor_acq_rel
        (signal: Handle, operand: i64) -> () = |_, pass, _| change(signal, pass);
    fn hsa_signal_exchange_relaxed | hsa_signal_exchange_scacquire | hsa_signal_exchange_screlease
        | hsa_signal_exchange_scacq_screl | hsa_signal_exchange_acquire
        | hsa_signal_exchange_release | hsa_signal_exchange_acq_rel
        (signal: Handle, value: i64) -> i64 = |_, pass, _| change(signal, pass);
    fn hsa_signal_cas_relaxed | hsa_signal_cas_scacquire | hsa_signal_cas_screlease
        | hsa_signal_cas_scacq_screl | hsa_signal_cas_acquire
        | hsa_signal_cas_release | hsa_signal_cas_acq_rel
        (signal: Handle, expected: i64, value: i64) -> i64 = |_, pass, _| change(signal, pass);

    fn hsa_signal_load_relaxed | hsa_signal_load_scacquire | hsa_signal_load_acquire
        (signal: Handle) -> i64 = |call, pass, _| observe(call, signal, pass());
    @Wait fn hsa_signal_wait_relaxed | hsa_signal_wait_scacquire | hsa_signal_wait_acquire
        (signal: Handle, condition: u32, operand: i64, timeout: u64, hint: u32) -> i64 =
        |call, pass, _| observe(call, signal, pass());
    @Wait fn hsa_amd_signal_wait_any | hsa_amd_signal_wait_all(
        count: u32, signals: In<Handle>, conditions: Pointer, operands: Pointer, timeout: u64,
        hint: u32, values: Pointer,
    ) -> u32 = |call, pass, _| {
        let outcome = pass();
        // SAFETY: the program passed that many signals.
        unsafe { signals.array(count) }.iter().for_each(|&signal| observe_now(call, signal));
        outcome
    };
    @Wait fn hsa_signal_group_wait_any_relaxed | hsa_signal_group_wait_any_scacquire(
        group: Handle, conditions: Pointer, operands: Pointer, hint: u32, signal: Out<Handle>,
        value: Pointer,
    ) -> Status = |call, pass, _| pass().on_success(|| observe_now(call, signal.value()));
    /// The program will hear of the signal in a callback, where no hook sees it.
    fn hsa_amd_signal_async_handler(
        signal: Handle, condition: u32, operand: i64, handler: Pointer, data: Pointer,
    ) -> Status = |_, pass, _| {
        checker().lose_sight_of(marker(signal));
        pass()
    };
}

fn marker(signal: Handle) -> Marker {
    Marker::Event(API.id(signal))
}

/// # Safety
/// `signal` must not have been destroyed.
pub unsafe fn value_of(signal: Handle) -> i64 {
    // SAFETY: a handle is the address of this structure, in host memory.
    unsafe { (*(signal as *const Signal)).value.load(Acquire) }
}

/// The step of work, about to be submitted, that waits for `signal`.
///
/// # Safety
/// As for [`value_of`].
pub unsafe fn awaited(signal: Handle) -> Step {
    // What is known of the work that fires it still holds.
    if !WATCHED.lock().contains_key(&signal) {
        // SAFETY: the caller's promise.
        unsafe { watch(signal, 0) };
    }
    Step::Wait(marker(signal))
}

/// The step of work, about to be submitted, that counts `signal` down.
///
/// # Safety
/// As for [`value_of`].
pub unsafe fn completion(signal: Handle) -> Step {
    // SAFETY: the caller's promise.
    unsafe { watch(signal, 1) };
    Step::Signal(marker(signal))
}

/// # Safety
/// As for [`value_of`].
unsafe fn watch(signal: Handle, completions: i64) {
    // SAFETY: the caller's promise.
    let value = unsafe { value_of(signal) };
    if let Some(watch) = WATCHED
        .lock()
        .get_mut(&signal)
        .filter(|it| it.value == value)
    {
        watch.completions += completions;
        return;
    }
    // If it has moved, some earlier work is done, and there is no telling which. Another thread
    // may be asking about that work, so it is forgotten before the signal proves anything again.
    checker().forget(marker(signal));
    WATCHED.lock().insert(signal, Watch { value, completions });
}

/// The signal proves nothing any more.
pub fn unwatch(signal: Handle) {
    if WATCHED.lock().remove(&signal).is_some() {
        checker().forget(marker(signal));
    }
}

fn change<T>(signal: Handle, real: impl FnOnce() -> T) -> T {
    unwatch(signal);
    real()
}

impl Watch {
    fn has_moved(self, now: i64) -> bool {
        now != self.value || now <= 0
    }
}

/// What is known of a watched signal, and its value now.
fn look(signal: Handle) -> Option<(Watch, i64)> {
    let watched = WATCHED.lock();
    // SAFETY: it cannot be destroyed while it is in the locked table.
    Some((*watched.get(&signal)?, unsafe { value_of(signal) }))
}

/// Whether any of the work that a signal stands for may be done.
pub fn has_moved(signal: Handle) -> Option<bool> {
    look(signal).map(|(watch, now)| watch.has_moved(now))
}

/// The program has been told that `signal` has this value.
fn observe(call: &Call, signal: Handle, value: i64) -> i64 {
    let mut watched = WATCHED.lock();
    match watched.get(&signal).filter(|watch| watch.has_moved(value)) {
        None => {}
        Some(watch) if watch.value.saturating_sub(value) >= watch.completions => {
            watched.remove(&signal);
            drop(watched);
            checker().waited(call, marker(signal));
        }
        // Only the program may know which part of the work that is.
        Some(_) => {
            drop(watched);
            checker().lose_sight_of(marker(signal));
        }
    }
    value
}

fn observe_now(call: &Call, signal: Handle) {
    if let Some((_, now)) = look(signal) {
        observe(call, signal, now);
    }
}

/// Does for a refused copy what the GPU would have done at its end.
pub fn fire(signal: Handle) {
    if signal != 0 && session::current().is_some() {
        unwatch(signal);
        // SAFETY: the program gave the signal for just this.
        unsafe { hsa_signal_subtract_screlease(signal, 1) };
    }
}

pub fn forget_all() {
    WATCHED.lock().clear();
}
