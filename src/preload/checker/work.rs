//! Work that runs after its call has returned: launches, lists and waits.

use std::time::{Duration, Instant};

use devsan_shadow::{
    BufferRef, DeviceId, Finding, KernelId, Lane, Located, Marker, Problem, Role, Shadow, Span,
    State, Step, Use, Uses, Work,
};

use super::access::{has_new_owner, locate};
use super::device::with_device;

use super::verify::{Occasion, verify};
use super::{Refused, backlog, report, scope, state};
use crate::options::{self, CheckAt};
use crate::process::Call;
use crate::report::sink;

/// How long `check_at=launch` waits for a kernel, which may itself be waiting for the host.
const PATIENCE: Duration = Duration::from_secs(2);

/// A copy or a fill, as a step.
#[inline(always)]
pub fn work(call: &Call, uses: Uses) -> Step {
    Step::Work(Work {
        site: call.site_of_work(),
        kernel: None,
        anywhere: false,
        uses,
    })
}

/// Hooks should keep the result with the kernel's handle.
pub fn kernel(name: &str) -> KernelId {
    state().shadow.kernel(name)
}

/// Checks a launch before it is made, and returns it as a step. `arguments` are the words that may
/// be pointers; the kernel may reach `anywhere` if it has others. A stale argument is reported but
/// the launch goes ahead: its buffer is most likely in quarantine, where it does no harm.
pub fn launch(
    call: &Call,
    kernel: KernelId,
    arguments: impl IntoIterator<Item = (Role, u64)>,
    anywhere: bool,
) -> Step {
    sink::count_call();
    backlog::fill();
    let mut uses = Uses::new();
    for (role, address) in arguments {
        let buffer = match locate(Span::new(address, 1)) {
            Located::Inside(buffer) => Some(buffer),
            Located::Outside => None,
            Located::Unsure => check_argument(call, kernel, role, address),
        };
        uses.extend(buffer.map(|buffer| Use { buffer, role }));
    }
    Step::Work(Work {
        site: call.site_of_work(),
        kernel: Some(kernel),
        anywhere,
        uses,
    })
}

#[cold]
fn check_argument(call: &Call, kernel: KernelId, role: Role, address: u64) -> Option<BufferRef> {
    let checked = state().shadow.check_argument(address, role);
    let finding = match checked {
        Ok(buffer) => return buffer,
        Err(finding) if has_new_owner(&finding, true) => return None,
        Err(finding) => finding,
    };
    let kernel = {
        let shadow = &mut state().shadow;
        shadow.excuse_late_writes(address);
        Some(shadow.kernel_name(kernel))
    };
    let problem = Problem::StaleUse {
        role,
        len: None,
        kernel,
    };
    report(Finding {
        problem,
        site: Some(call.site()),
        ..*finding
    });
    None
}

/// Notes steps that the runtime has accepted for a lane.
pub fn submit(call: &Call, device: DeviceId, lane: Lane, steps: impl IntoIterator<Item = Step>) {
    let scope = scope::current();
    // Gathered first, as making a step may capture a stack.
    let steps: smallvec::SmallVec<[Step; 3]> = steps.into_iter().collect();
    let launches = steps
        .iter()
        .filter_map(Step::work)
        .any(|work| work.kernel.is_some());
    state().shadow.submit(device, lane, steps, scope);
    if launches && options::get().check_at == CheckAt::Launch {
        await_launch(call, device, lane);
    }
}

#[cold]
fn await_launch(call: &Call, device: DeviceId, lane: Lane) {
    let gates = state().shadow.gates(lane);
    let finished = with_device(device, |attached| {
        let reached = |marker| attached.device.reached(marker);
        if gates.into_iter().any(|gate| reached(gate) == Some(false)) {
            return false;
        }
        let started = Instant::now();
        loop {
            match reached(Marker::Idle(lane)) {
                Some(false) if started.elapsed() < PATIENCE => {
                    std::thread::sleep(started.elapsed() / 8);
                }
                answer => return answer == Some(true),
            }
        }
    });
    if finished == Some(true) {
        waited(call, Marker::Idle(lane));
    } else {
        sink::note("a launch could not be waited for; its buffers are read at the next wait");
    }
}

/// Adds steps to a list that runs later. They must be made already: this runs under the lock.
#[inline]
pub fn record(list: u64, steps: impl IntoIterator<Item = Step>) {
    state().shadow.record(list, steps);
}

/// The list is being reset, if `reused`, or else destroyed.
pub fn discard_recording(list: u64, reused: bool) {
    state().shadow.discard_recording(list, reused);
}

pub fn recording(list: u64) -> Vec<Step> {
    state().shadow.recording(list).to_vec()
}

/// Checks a list again before it runs; then [`submit`] its [`recording`]. A stale copy or fill
/// refuses the run. A stale kernel argument is only reported, as at a launch.
pub fn check_replay(call: &Call, list: u64) -> Result<(), Refused> {
    sink::count_call();
    let site = call.site();
    let (findings, launches) = {
        let shadow = &mut state().shadow;
        let findings = shadow.check_replay(list, site);
        findings
            .iter()
            .for_each(|finding| shadow.excuse_late_writes(finding.address));
        let mut works = shadow.recording(list).iter().filter_map(Step::work);
        (findings, works.any(|work| work.kernel.is_some()))
    };
    if launches {
        backlog::fill();
    }
    let is_copy = |finding: &Finding| {
        matches!(
            finding.problem,
            Problem::StaleReplay {
                role: Role::Source | Role::Destination,
                ..
            }
        )
    };
    let refused = findings.iter().any(is_copy);
    for finding in findings {
        report(finding);
    }
    if refused { Err(Refused) } else { Ok(()) }
}

/// Kernels that were not announced by [`launch`] or [`check_replay`] are about to run.
pub fn before_unknown_launch() {
    backlog::fill();
}

/// The host has seen `marker` reached, by a wait or a query that succeeded.
pub fn waited(call: &Call, marker: Marker) {
    retire(call, |shadow, done| shadow.reached(marker, done));
}

/// The host has waited for all the work of a device.
pub fn waited_for_device(call: &Call, device: DeviceId) {
    retire(call, |shadow, done| shadow.idle(device, done));
}

/// `marker` is being reset, reused or destroyed, so it says nothing more of earlier work.
pub fn forget(marker: Marker) {
    state().shadow.forget_marker(marker);
}

/// Drops finished work and, under `check_at`, verifies what its kernels could have changed.
fn retire(call: &Call, finish: impl FnOnce(&mut Shadow, &mut dyn FnMut(Work))) {
    let narrows = options::get().check_at != CheckAt::Free;
    let mut kernels = Vec::new();
    let mut state = state();
    finish(&mut state.shadow, &mut |work| {
        if narrows && work.kernel.is_some() {
            kernels.push(work);
        }
    });
    if kernels.is_empty() {
        return;
    }
    let mut buffers: Vec<_> = match kernels.iter().any(|work| work.anywhere) {
        true => live_guarded(&state.shadow),
        false => kernels
            .iter()
            .flat_map(|work| &work.uses)
            .map(|used| used.buffer)
            .collect(),
    };
    drop(state);
    buffers.sort_unstable();
    buffers.dedup();
    verify(
        &buffers,
        Occasion {
            seen_at: Some(call.site()),
            suspects: &kernels,
            scope: None,
        },
    );
}

fn live_guarded(shadow: &Shadow) -> Vec<BufferRef> {
    let mut buffers = shadow.guarded(None);
    buffers.retain(|&buffer| shadow[buffer].state == State::Live);
    buffers
}
