//! Signals, and what they prove.
//!
//! A signal is a number that a GPU counts down and that the host may change at will. So it proves
//! work unfinished in one case only: it still has the value that it had when the work was
//! submitted, and the host has not written to it since.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Acquire;

use devsan_shadow::{Marker, Step};

use super::abi::*;
use super::{ROCR, list, queues, session};
use crate::process::hook::hooks;
use crate::process::{Call, Lock};
use crate::{checker, options};

/// The signals that pending work names, each with its value at that time. A signal is taken out
/// before it is destroyed.
static WATCHED: Lock<BTreeMap<Handle, i64>> = Lock::new(BTreeMap::new());

hooks! { pub static HOOKS in ROCR, exported = true;
    fn hsa_signal_destroy(signal: Handle) -> Status = |_, pass, _| change(signal, pass);
    fn hsa_signal_store_relaxed | hsa_signal_store_screlease | hsa_signal_store_release
        | hsa_signal_silent_store_relaxed | hsa_signal_silent_store_screlease
        (signal: Handle, value: i64) -> () =
        |call, pass, _| change(signal, || queues::ring(call, signal, value as u64, pass));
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
    fn hsa_signal_wait_relaxed | hsa_signal_wait_scacquire | hsa_signal_wait_acquire
        (signal: Handle, condition: u32, operand: i64, timeout: u64, hint: u32) -> i64 =
        |call, pass, _| observe(call, signal, pass());
    fn hsa_amd_signal_wait_any | hsa_amd_signal_wait_all(
        count: u32, signals: *const Handle, conditions: Pointer, operands: Pointer, timeout: u64,
        hint: u32, values: Pointer,
    ) -> u32 = |call, pass, _| {
        let outcome = pass();
        // SAFETY: the program passed that many signals.
        unsafe { list(signals, count) }.iter().for_each(|&signal| observe_now(call, signal));
        outcome
    };
    fn hsa_signal_group_wait_any_relaxed | hsa_signal_group_wait_any_scacquire(
        group: Handle, conditions: Pointer, operands: Pointer, hint: u32, signal: *mut Handle,
        value: Pointer,
    ) -> Status = |call, pass, _| {
        // SAFETY: ROCr has just written the signal that ended the wait.
        Status::of(pass().ok().inspect(|()| observe_now(call, unsafe { *signal })))
    };
    /// The program will hear of the signal in a callback, where no hook sees it.
    fn hsa_amd_signal_async_handler(
        signal: Handle, condition: u32, operand: i64, handler: Pointer, data: Pointer,
    ) -> Status = |_, pass, _| {
        if options::get().require_wait {
            unwatch(signal);
        }
        pass()
    };
}

/// # Safety
/// `signal` must not have been destroyed.
pub unsafe fn value_of(signal: Handle) -> i64 {
    // SAFETY: a handle is the address of this structure, in host memory.
    unsafe { (*(signal as *const Signal)).value.load(Acquire) }
}

/// The step of work, about to be submitted, that waits for `signal`.
pub fn awaited(signal: Handle) -> Step {
    // What is known of the work that fires it still holds.
    if !WATCHED.lock().contains_key(&signal) {
        watch(signal);
    }
    Step::Wait(Marker::Event(signal))
}

/// The step of work, about to be submitted, that counts `signal` down.
pub fn completion(signal: Handle) -> Step {
    watch(signal);
    Step::Signal(Marker::Event(signal))
}

fn watch(signal: Handle) {
    // SAFETY: the program is handing the signal to a GPU, and ROCr too reads it unchecked.
    let value = unsafe { value_of(signal) };
    // If it has moved, some earlier work is done, and there is no telling which. Another thread
    // may be asking about that work, so it is forgotten before the signal proves anything again.
    if WATCHED.lock().get(&signal) != Some(&value) {
        checker::forget(Marker::Event(signal));
        WATCHED.lock().insert(signal, value);
    }
}

/// The signal proves nothing any more.
pub fn unwatch(signal: Handle) {
    if WATCHED.lock().remove(&signal).is_some() {
        checker::forget(Marker::Event(signal));
    }
}

fn change<T>(signal: Handle, real: impl FnOnce() -> T) -> T {
    unwatch(signal);
    real()
}

fn has_fired(before: i64, now: i64) -> bool {
    now != before || now <= 0
}

pub fn reached(signal: Handle) -> Option<bool> {
    let watched = WATCHED.lock();
    let before = *watched.get(&signal)?;
    // SAFETY: it cannot be destroyed while it is in the locked table.
    Some(has_fired(before, unsafe { value_of(signal) }))
}

/// The program has been told that `signal` has this value.
fn observe(call: &Call, signal: Handle, value: i64) -> i64 {
    let mut watched = WATCHED.lock();
    if watched
        .get(&signal)
        .is_some_and(|&before| has_fired(before, value))
    {
        watched.remove(&signal);
        drop(watched);
        checker::waited(call, Marker::Event(signal));
    }
    value
}

fn observe_now(call: &Call, signal: Handle) {
    if reached(signal) == Some(true) {
        observe(call, signal, 0);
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
