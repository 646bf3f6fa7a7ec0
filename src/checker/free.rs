//! Freeing: validate, verify, poison, hold, and in the end release.

use std::mem::take;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use devsan_shadow::{
    Block, Buffer, BufferRef, Described, DeviceId, Family, Finding, FreeCall, Memory, Problem,
    ScopeId, Shadow, State,
};

use super::access::has_new_owner;
use super::device::{Attached, allocation_at, attached, with_device};
use super::verify::{Occasion, arm, poison, verify};
use super::{Code, ipc, is_exiting, report, scope, state};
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

/// Device work that is due, saved up so that one round trip serves many.
#[derive(Default)]
pub(super) struct Backlog {
    frees: u64,
    pub unverified: Vec<(Option<ScopeId>, BufferRef)>,
    unpoisoned: Vec<BufferRef>,
    unarmed: Vec<BufferRef>,
}

/// Up to this many frees, promptness is worth more than speed and nothing is saved up.
const PROMPT_FREES: u64 = 1024;
const BATCH: usize = 64;

/// Spares a launch the lock when no canary is due.
static FILL_DUE: AtomicBool = AtomicBool::new(false);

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
        quarantine(attached, buffer, record.memory, idle, scope);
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

fn quarantine(
    attached: &Attached,
    buffer: BufferRef,
    memory: Memory,
    idle: bool,
    scope: Option<ScopeId>,
) {
    let options = options::get();
    let halts = (options.halt_on_error || options.abort_on_error) && scope.is_none();
    let (verify_now, poison_now) = {
        let super::State {
            shadow, backlog, ..
        } = &mut *state();
        backlog.frees += 1;
        backlog.unverified.push((scope, buffer));
        if idle {
            backlog.unpoisoned.push(buffer);
            FILL_DUE.store(true, Relaxed);
        } else if let Some(record) = shadow.get_mut(buffer) {
            record.class = None;
        }
        let prompt = backlog.frees <= PROMPT_FREES && scope.is_none();
        let unreachable = is_unreachable(shadow, attached, memory);
        (
            prompt || halts || backlog.unverified.len() >= BATCH,
            prompt || !unreachable || backlog.unpoisoned.len() >= BATCH,
        )
    };
    if verify_now {
        verify_backlog();
    }
    if poison_now {
        fill_backlog();
    }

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

pub(super) fn verify_backlog() {
    let due = take(&mut state().backlog.unverified);
    for same_scope in due.chunk_by(|a, b| a.0 == b.0) {
        let buffers: Vec<_> = same_scope.iter().map(|&(_, buffer)| buffer).collect();
        verify(
            &buffers,
            Occasion {
                scope: same_scope[0].0,
                ..Occasion::default()
            },
        );
    }
}

/// Writes the canaries that were put off, as a kernel could now reach them.
#[inline]
pub(super) fn fill_backlog() {
    if FILL_DUE.load(Relaxed) {
        let (unarmed, unpoisoned) = {
            let backlog = &mut state().backlog;
            FILL_DUE.store(false, Relaxed);
            (take(&mut backlog.unarmed), take(&mut backlog.unpoisoned))
        };
        arm(&unarmed);
        poison(&unpoisoned);
    }
}

/// Copies are checked as they are made, so only a kernel or the host can write where they should not.
fn is_unreachable(shadow: &Shadow, attached: &Attached, memory: Memory) -> bool {
    memory == Memory::Device && attached.device.announces_launches() && !shadow.is_busy(attached.id)
}

/// Whether a new buffer's canary can wait for the next launch. Many are freed before there is one.
pub(super) fn may_arm_later(attached: &Attached, memory: Memory) -> bool {
    let state = state();
    state.backlog.frees > PROMPT_FREES && is_unreachable(&state.shadow, attached, memory)
}

pub(super) fn arm_later(buffer: BufferRef) {
    let full = {
        let unarmed = &mut state().backlog.unarmed;
        unarmed.push(buffer);
        FILL_DUE.store(true, Relaxed);
        unarmed.len() >= BATCH
    };
    if full {
        fill_backlog();
    }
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
