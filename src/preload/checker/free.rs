//! Freeing: validate, verify, poison, hold, and in the end release.

use std::sync::atomic::Ordering::Relaxed;

use devsan_shadow::{
    Block, Buffer, BufferRef, Described, DeviceId, Family, Finding, FreeCall, Problem, State,
};

use super::access::has_new_owner;
use super::device::{Attached, allocation_at, attached, with_device};
use super::verify::{Occasion, verify};
use super::{Code, backlog, ipc, is_exiting, never_reuse, report, scope, state};
use crate::options;
use crate::process::Call;
use crate::report::sink;

/// How a free stands to work that still uses the buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timing {
    /// It takes effect at once, so unfinished work is a bug.
    Eager,
    /// It waits by definition, and the hook has done that waiting.
    Waited,
    /// The runtime puts it off until the work is done, and `Device::release` must do likewise.
    Deferred,
}

#[derive(Clone, Copy, Debug)]
pub struct Free<'a> {
    pub address: u64,
    /// The families that this call may free.
    pub accepts: &'a [Family],
    /// The context that the call names, if the buffer must be of that context.
    pub context: Option<u64>,
    pub timing: Timing,
    /// `false` if the driver must have the block back before the call returns.
    pub hold: bool,
}

impl<'a> Free<'a> {
    pub fn new(address: u64, accepts: &'a [Family]) -> Self {
        Self {
            address,
            accepts,
            context: None,
            timing: Timing::Eager,
            hold: true,
        }
    }
}

/// `real` is the program's own free call, for another address. It is not made if the free is
/// refused, nor if the block goes into quarantine.
pub fn free<E: Code>(
    call: &Call,
    request: Free,
    real: impl FnOnce(u64) -> Result<(), E>,
) -> Result<(), E> {
    sink::count_call();
    let Free {
        address,
        accepts,
        context,
        timing,
        hold,
    } = request;
    if address == 0 || state().take_empty(address) {
        return real(address);
    }
    let (site, scope) = (call.site(), scope::current());
    let freed = {
        let shadow = &mut state().shadow;
        let freed = shadow.free(FreeCall {
            address,
            accepts,
            context,
            site,
            scope,
        });
        freed.map(|buffer| (buffer, shadow[buffer].clone(), shadow.can_hold(buffer)))
    };
    let (buffer, record, can_hold) = match freed {
        Ok(freed) => freed,
        Err(finding) if is_someone_elses(&finding) => return real(address),
        Err(finding) => {
            report(*finding);
            return Err(E::INVALID_ARGUMENT);
        }
    };
    if record.state == State::Live {
        return real(record.block.start);
    }
    ipc::withdraw(address);
    let idle = match timing {
        Timing::Eager => !report_if_in_flight(call, buffer, &record),
        Timing::Waited => true,
        Timing::Deferred => false,
    };

    let attached = attached(record.device);
    let open = attached
        .as_deref()
        .and_then(|it| Some((it, it.gate.enter()?)));
    if let Some((attached, _)) = open
        && hold
        && can_hold
        && !(attached.inherited || attached.lost.load(Relaxed) || is_exiting())
    {
        if !idle {
            never_reuse(address);
        }
        backlog::freed(attached, (buffer, record.memory), idle, scope);
        quarantine(attached, buffer);
        return Ok(());
    }
    verify(&[buffer], Occasion::default());
    relinquish(buffer);
    // At exit a driver may be gone and say so. The program has done its part.
    real(record.block.start).inspect_err(|_| {
        if !is_exiting() {
            state().shadow.revive(&record);
        }
    })
}

/// Memory may come from a call that no hook saw, so the driver has the last word on an address
/// that devsan does not hold.
fn is_someone_elses(finding: &Finding) -> bool {
    match finding.buffer {
        None => allocation_at(finding.address).is_some(),
        Some(_) => has_new_owner(finding, false),
    }
}

/// Returns whether the buffer is in use.
pub(super) fn report_if_in_flight(call: &Call, buffer: BufferRef, record: &Buffer) -> bool {
    let mut unfinished = state().shadow.unfinished(buffer);
    let confirmed = unfinished.iter().position(|work| {
        let ahead = |it: &Attached| {
            work.proofs
                .iter()
                .any(|&m| it.device.reached(m) == Some(false))
        };
        !is_exiting() && with_device(work.device, ahead) == Some(true)
    });
    let unwaited = (options::get().require_wait && !unfinished.is_empty()).then_some(0);
    let Some(guilty) = confirmed.or(unwaited) else {
        return false;
    };
    let pending = unfinished.swap_remove(guilty).operation;
    report(Finding {
        problem: Problem::FreeInFlight {
            pending,
            confirmed: confirmed.is_some(),
        },
        address: record.user.start,
        site: Some(call.site()),
        buffer: Some(Described {
            state: State::Live,
            ended: None,
            ..record.describe()
        }),
    });
    true
}

fn quarantine(attached: &Attached, buffer: BufferRef) {
    let leaving = state().shadow.admit(buffer);
    verify(&leaving, Occasion::default());
    for buffer in leaving {
        if !state().shadow.keep_spare(buffer) {
            release(buffer);
        }
    }
    let excess = || state().shadow.excess_spare(attached.id);
    std::iter::from_fn(excess).for_each(release);
}

/// Marks a held block as released, as soon as no other thread is reading it.
pub(super) fn relinquish(buffer: BufferRef) -> Option<Block> {
    loop {
        let mut state = state();
        if !state.shadow.is_inspected(buffer) {
            let (block, forgetful) = (state.shadow.release(buffer), state.shadow.history_full());
            drop(state);
            if forgetful && options::get().verbosity > 0 {
                sink::note("the history is full: the buffers freed longest ago are forgotten");
            }
            return block;
        }
        drop(state);
        std::thread::yield_now();
    }
}

fn release(buffer: BufferRef) {
    let Some(device) = state().shadow.get(buffer).map(|record| record.device) else {
        return;
    };
    with_device(device, |attached| {
        relinquish(buffer).map(|block| attached.device.release(block))
    });
}

/// Verifies and releases all that is in quarantine. Returns whether there was anything.
pub fn drain() -> bool {
    drain_device(None)
}

/// The same for one device, or with `None` for all.
pub fn drain_device(device: Option<DeviceId>) -> bool {
    let drained = state().shadow.drain(device);
    verify(&drained, Occasion::default());
    drained.iter().copied().for_each(release);
    !drained.is_empty()
}

/// The device memory in quarantine, which a query for free memory should count as free.
pub fn held_bytes(device: DeviceId) -> u64 {
    state().shadow.held_bytes(device)
}
