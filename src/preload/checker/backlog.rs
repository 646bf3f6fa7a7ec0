//! Device work that is saved up, so that one round trip serves many buffers, or none is needed.
//!
//! Copies are checked as they are made, so only a kernel or the host can write where they should
//! not. In device memory a canary can therefore wait for the next launch, and many buffers come
//! and go before there is one.

use std::mem::take;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use devsan_shadow::{BufferRef, Memory, ScopeId, Shadow, State};

use super::device::Attached;
use super::state;
use super::verify::{Occasion, arm, poison, verify};
use crate::options;

/// Up to this many frees, promptness is worth more than speed and nothing is saved up.
const PROMPT_FREES: u64 = 128;
const BATCH: usize = 64;

/// Spares a launch the lock when no canary is due.
static FILL_DUE: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
pub(super) struct Backlog {
    frees: u64,
    unverified: Vec<(Option<ScopeId>, BufferRef)>,
    unarmed: Vec<BufferRef>,
    unpoisoned: Vec<BufferRef>,
}

impl Backlog {
    /// The end of a scope verifies its buffers itself.
    pub fn end_scope(&mut self, scope: ScopeId) {
        self.unverified.retain(|&(of, _)| of != Some(scope));
    }
}

fn is_unreachable(shadow: &Shadow, attached: &Attached, memory: Memory) -> bool {
    memory == Memory::Device && attached.device.announces_launches() && !shadow.is_busy(attached.id)
}

/// Before the list grows, buffers that have gone back to their driver leave it.
fn put_off(list: &mut Vec<BufferRef>, buffer: BufferRef, shadow: &Shadow) {
    if list.len() == list.capacity() {
        let state_of = |&buffer: &BufferRef| shadow.get(buffer).map(|record| record.state);
        list.retain(|buffer| matches!(state_of(buffer), Some(State::Live | State::Held)));
        list.reserve(list.len());
    }
    list.push(buffer);
    FILL_DUE.store(true, Relaxed);
}

pub(super) fn may_arm_later(attached: &Attached, memory: Memory) -> bool {
    let state = state();
    state.backlog.frees > PROMPT_FREES && is_unreachable(&state.shadow, attached, memory)
}

pub(super) fn arm_later(buffer: BufferRef) {
    let super::State {
        shadow, backlog, ..
    } = &mut *state();
    put_off(&mut backlog.unarmed, buffer, shadow);
}

/// Verifies a buffer that is going into quarantine and, if it is `idle`, poisons it: now or later.
pub(super) fn freed(
    attached: &Attached,
    (buffer, memory): (BufferRef, Memory),
    idle: bool,
    scope: Option<ScopeId>,
) {
    let options = options::get();
    let halts = options.halt_on_error || options.abort_on_error;
    let (due, poison_now) = {
        let super::State {
            shadow, backlog, ..
        } = &mut *state();
        backlog.frees += 1;
        backlog.unverified.push((scope, buffer));
        let prompt = scope.is_none() && backlog.frees <= PROMPT_FREES;
        let armed = shadow.get(buffer).is_some_and(|record| record.armed);
        let can_wait = is_unreachable(shadow, attached, memory) && !prompt;
        let unarmed_yet = !armed && !backlog.unarmed.is_empty();
        if idle && (can_wait || unarmed_yet) {
            put_off(&mut backlog.unpoisoned, buffer, shadow);
        }
        let verify_now = prompt || (halts && scope.is_none()) || backlog.unverified.len() >= BATCH;
        let due = if verify_now {
            take(&mut backlog.unverified)
        } else {
            Vec::new()
        };
        (due, idle && !can_wait && armed)
    };
    for same_scope in due.chunk_by(|a, b| a.0 == b.0) {
        let buffers: Vec<_> = same_scope.iter().map(|&(_, buffer)| buffer).collect();
        let scope = same_scope[0].0;
        verify(
            &buffers,
            Occasion {
                scope,
                ..Occasion::default()
            },
        );
    }
    if poison_now {
        poison(&[buffer]);
    }
}

/// Writes the canaries that were put off, as a kernel could now reach them.
#[inline]
pub(super) fn fill() {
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
