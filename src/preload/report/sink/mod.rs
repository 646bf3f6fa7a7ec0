//! The one place that suppresses, prints, stores and counts findings, and halts on them.
//!
//! Callers hold no lock. Symbols are looked up before ours is taken, and all output happens under
//! it, so reports never interleave and a process cannot exit between counting one and printing it.

mod case;
mod counters;
mod heir;
mod journal;
mod ledger;
mod memory;
mod output;
mod required;
mod resolve;

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use devsan_common::report::record::{
    Event, Finding, NO_DEVICE_MESSAGE, POOL_STAYED_ON, UNCHECKED_EXIT,
};
use devsan_common::report::suppressions::Suppressions;
use devsan_common::report::text::{LEAK_REMEDIES, inert};
use devsan_common::unchecked;
use devsan_shadow::{self as shadow, Described, Kind, Leak, Memory, Origin, ScopeId, Site};

use self::case::Case;
pub use self::counters::Counter;
pub use self::journal::{is_kept, unchecked};
use self::ledger::{Ledger, Occurrence};
pub use self::memory::{Occupancy, Profiler, Shortage, shortage};
pub use self::output::follow_stderr;
use super::{describe, kernels, symbolize};
use crate::clients::LeakOwner;
use crate::options::Pools;
use crate::sys::{self, Lock, with_large_stack};
use crate::{clients, options};

const TRACING: &str =
    "HINT: trace_faults=1 names the one kernel, its thread and its source line.\n";

const LINE_INFO: &str = "HINT: compile the kernel with -lineinfo, and the report names its line.\n";

static LEDGER: Lock<Option<Ledger>> = Lock::new(None);
/// What the ledger knows too, for an exit that cannot wait for its lock.
static FOUND: AtomicBool = AtomicBool::new(false);
/// Without rules, nothing depends on the other stacks of a finding.
static HAS_RULES: AtomicBool = AtomicBool::new(false);
static HAS_DEVICE: AtomicBool = AtomicBool::new(false);

fn with_ledger<T>(action: impl FnOnce(&mut Ledger) -> T) -> T {
    with_large_stack(|| action(LEDGER.lock().get_or_insert_default()))
}

/// Takes what it needs from the environment, and ends the process if its suppressions are bad.
pub fn start() {
    follow_stderr();
    journal::start();
    if options::get().require_device {
        required::start();
    }
    match options::get()
        .suppressions
        .as_deref()
        .map(Suppressions::load)
    {
        Some(Ok(rules)) => set_suppressions(rules),
        Some(Err(why)) => {
            output::print(|_| format!("devsan: {why}\n"));
            sys::die(options::USAGE_EXIT.into());
        }
        None => {}
    }
}

/// Replaces the rules, before there has been a finding to judge by them.
pub fn set_suppressions(rules: Suppressions) {
    HAS_RULES.store(!rules.rules().is_empty(), Relaxed);
    with_ledger(|ledger| ledger.suppressions = rules);
}

/// Reports a finding. Returns 1, or 0 if it is suppressed.
pub fn finding(finding: shadow::Finding, scope: Option<ScopeId>) -> usize {
    let (kind, stack, case) = (
        finding.kind(),
        describe::guilty_stack(&finding),
        case_of(&finding),
    );
    if kind == Kind::UninitializedRead && counters::totals().skipped_launches > 0 {
        limit(
            "reads of unwritten memory are not reported once the simulated GPU has skipped a launch",
        );
        return 0;
    }
    let counted = submit(case, scope, || {
        // Libraries such as MPI's copy in a context of their own, and know that their driver allows it.
        let is_on_purpose = match finding.problem {
            shadow::Problem::WrongContext { .. } => {
                clients::runtime_owns(&symbolize::names(stack), LeakOwner::Process)
            }
            shadow::Problem::UnwrittenCopy { .. } => {
                clients::moves_for_itself(&symbolize::names(stack))
            }
            _ => false,
        };
        (!is_on_purpose).then(|| resolve::finding(&finding))
    });
    let is_traceable = matches!(
        finding.problem,
        shadow::Problem::DeviceFault {
            is_traceable: true,
            ..
        }
    );
    if counted && is_traceable && !options::get().trace_faults {
        with_ledger(|ledger| ledger.hint(TRACING));
    }
    if counted
        && matches!(&finding.problem, shadow::Problem::BadAccess(access) if access.source.is_empty())
    {
        with_ledger(|ledger| ledger.hint(LINE_INFO));
    }
    halt_if_asked(usize::from(counted))
}

fn case_of(finding: &shadow::Finding) -> Case {
    let (kind, stack, kernels) = (
        finding.kind(),
        describe::guilty_stack(finding),
        kernels::of(finding),
    );
    let case = match &finding.problem {
        // The line is the bug, wherever its kernel is launched.
        shadow::Problem::BadAccess(access) if resolve::has_users_line(&access.source) => {
            Case::in_kernel(kind, &access.kernel, &access.source)
        }
        _ => Case::new(kind, stack, &kernels).with_allocation(describe::allocation_stack(finding)),
    };
    if !HAS_RULES.load(Relaxed) {
        return case;
    }
    let stacks = describe::finding(finding)
        .into_iter()
        .map(|(_, stack)| stack);
    case.with_history((stacks.collect::<Vec<_>>(), &kernels))
}

/// Whether a rule may hide a kernel's bug by what its canaries show.
pub fn may_hide_echoes() -> bool {
    HAS_RULES.load(Relaxed) && with_ledger(|ledger| ledger.suppressions.may_name_echoes())
}

/// Whether a rule hides this finding, which is not reported either way.
pub fn hides(finding: &shadow::Finding) -> bool {
    HAS_RULES.load(Relaxed) && {
        let (key, resolved) = (
            case_of(finding).key,
            with_large_stack(|| resolve::finding(finding)),
        );
        with_ledger(|ledger| ledger.suppress(key, &resolved, false))
    }
}

/// Stores what another check has made of the bug in `first`, for the rules that a report may be read with.
pub fn echo(first: &shadow::Finding, echo: &shadow::Finding) {
    let (first, key) = (case_of(first).key, case_of(echo).key);
    if let Some(id) = is_kept()
        .then(|| with_ledger(|ledger| ledger.new_echo(first, key)))
        .flatten()
    {
        let mut finding = Box::new(with_large_stack(|| resolve::finding(echo)));
        resolve::shorten_paths(finding.frames_mut());
        with_ledger(|ledger| ledger.store(Event::Echo { id, finding }));
    }
}

/// Reports leaks, largest first. Returns how many are neither suppressed nor a runtime's own.
pub fn leaks(mut leaks: Vec<Leak>, ended_by: Option<Site>, scope: Option<ScopeId>) -> usize {
    leaks.sort_by_key(|leak| std::cmp::Reverse(leak.bytes));
    let counted = leaks.iter().filter(|leak| {
        let leak_owner = leak_owner(leak, scope);
        let stack = leak.first.allocated.stack;
        let ending = ended_by.filter(|_| HAS_RULES.load(Relaxed));
        let case =
            Case::leak(stack, leak.bytes).with_history((ending.map(|site| site.stack), leak_owner));
        submit(case, scope, || {
            (!clients::runtime_owns(&symbolize::names(stack), leak_owner)).then(|| Finding {
                scope: with_ledger(|ledger| ledger.left_by(&leak.first)),
                ..resolve::leak(leak, ended_by)
            })
        })
    });
    let count = counted.count();
    if count > 0 {
        with_ledger(|ledger| ledger.hint(LEAK_REMEDIES));
    }
    halt_if_asked(count)
}

/// Whether [`leaks`] would take a leak for a runtime's own.
pub fn excuses(leak: &Leak, scope: Option<ScopeId>) -> bool {
    let stack = leak.first.allocated.stack;
    with_large_stack(|| clients::runtime_owns(&symbolize::names(stack), leak_owner(leak, scope)))
}

fn leak_owner(leak: &Leak, scope: Option<ScopeId>) -> LeakOwner {
    // Frameworks cache pinned memory whatever their settings, and use it for their own transfers.
    let counts_arrays = options::get().array_leaks && leak.first.memory != Memory::Host;
    match scope {
        None => LeakOwner::Process,
        Some(_) if leak.first.origin == Origin::Array => LeakOwner::ScopeOfPooledArray,
        Some(_) => LeakOwner::Scope { counts_arrays },
    }
}

/// Remembers that `scope` left these buffers, so that the report of their leak can name it.
pub fn defer(scope: ScopeId, buffers: &[Described]) {
    with_ledger(|ledger| ledger.defer(scope, buffers));
}

/// Whether it counts. `resolve` is called only for news, and gives `None` for what is no bug.
fn submit(case: Case, scope: Option<ScopeId>, resolve: impl FnOnce() -> Option<Finding>) -> bool {
    let counts = match with_ledger(|ledger| ledger.repeat(case, scope)) {
        Occurrence::Hidden => false,
        Occurrence::Counted => true,
        Occurrence::News => {
            let finding = with_large_stack(resolve);
            with_ledger(|ledger| ledger.enter(case, scope, finding))
        }
    };
    FOUND.fetch_or(counts, Relaxed);
    counts
}

fn halt_if_asked(findings: usize) -> usize {
    let options = options::get();
    if findings > 0 && (options.halt_on_error || options.abort_on_error) {
        with_ledger(|ledger| ledger.close(false));
        if options.abort_on_error {
            std::process::abort();
        }
        sys::die(options.exitcode.into());
    }
    findings
}

/// Says, once, that a check cannot run and why.
pub fn warn(message: impl Display) {
    let message = message.to_string();
    with_ledger(|ledger| ledger.warn(message));
}

/// Says once, and in the launcher's closing line, that a check is left out for the program's sake.
pub fn limit(message: impl Display) {
    let message = message.to_string();
    with_ledger(|ledger| {
        if ledger.tell(&message) {
            ledger.store(Event::Limit { message });
        }
    });
}

/// The GPU of this runtime is one of devsan's own.
pub fn simulated(gpu: &str) {
    with_ledger(|ledger| ledger.simulated = Some(gpu.into()));
}

/// A simulator says what it has left undone, in the form that it uses without devsan.
pub fn simulator_warns(message: String) {
    with_ledger(|ledger| {
        output::print(|_| format!("devsan: warning: {}\n", inert(&message)));
        ledger.store(Event::Warning { message });
    });
}

pub fn has_found() -> bool {
    FOUND.load(Relaxed)
}

/// Says once what the user may need to know, although all checks run.
pub fn tell(message: &str) {
    with_ledger(|ledger| ledger.tell(message));
}

/// Says once for each function that a call failed although its finding is suppressed.
pub fn refused(call: &str) {
    tell(&format!(
        "a suppressed finding in {call} still makes that call fail"
    ));
}

/// Says once what devsan itself is doing, if `verbosity` asks for that.
pub fn note(message: impl Display) {
    if options::get().verbosity > 0 {
        let message = message.to_string();
        with_ledger(|ledger| ledger.note(&message));
    }
}

/// There is a device, or a pool that stands for one. Calls count as checked from now on.
pub fn attached() {
    HAS_DEVICE.store(true, Relaxed);
}

#[inline]
pub fn count(counter: Counter) {
    // On a machine with no GPU, programs still call the runtime, if only to learn that.
    if !HAS_DEVICE.load(Relaxed) {
        match counter {
            Counter::Allocations => attached(),
            Counter::Copies | Counter::OtherCalls => return,
            _ => {}
        }
    }
    count_many(counter, 1);
}

/// Totals are stored each time that one doubles, so a killed process accounts for half its work.
#[inline]
pub fn count_many(counter: Counter, more: u64) {
    #[cold]
    fn store_totals() {
        with_ledger(Ledger::store_totals);
    }
    let count = counters::add(counter, more);
    if count.leading_zeros() < (count - more).leading_zeros() {
        store_totals();
    }
}

pub fn scope_begin(scope: ScopeId, name: &str) {
    with_ledger(|ledger| ledger.open_scope(scope, name));
}

/// The scope's findings: each kind and stack once, even if an earlier scope had it too.
pub fn scope_end(scope: ScopeId) -> Vec<Finding> {
    with_ledger(|ledger| ledger.close_scope(scope))
}

/// A forked child reports nothing that its parent did.
pub fn forked() {
    counters::reset();
    FOUND.store(false, Relaxed);
    if let Some(ledger) = LEDGER.lock().as_mut() {
        ledger.forked();
    }
}

/// The process is about to become another program, which is to fail in its place.
pub fn before_exec() {
    if FOUND.load(Relaxed) {
        heir::bequeath_finding();
    }
    if !counters::totals().is_zero() {
        required::satisfy_heir();
    }
}

/// How a process is ending.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// Its leaks have been reported.
    Orderly,
    /// No destructor has run. This may be a signal handler.
    Abrupt,
    /// In the middle of devsan's own code, so that none of its locks can be counted on.
    Interrupted,
}

/// Only for a process that checked nothing: runtimes such as SYCL's load these beside their own.
fn warn_of_other_apis() {
    let mut loaded = Vec::new();
    sys::library::each_module(|path, _| {
        loaded.extend(unchecked::api_of(path.to_bytes()));
        true
    });
    for api in loaded {
        warn(format_args!("this process {}", unchecked::remark(api)));
    }
}

/// Closes the report, and returns the status with which the process should exit.
pub fn exit_status(status: i32, ending: Ending) -> i32 {
    let idle = counters::totals().is_zero();
    if idle && ending == Ending::Orderly {
        with_large_stack(warn_of_other_apis);
    }
    let mut has_unwanted_pool = false;
    let is_checked = !idle && ending != Ending::Interrupted;
    let pools = with_large_stack(|| {
        if is_checked {
            clients::pools_left_on()
        } else {
            Vec::new()
        }
    });
    // The thread that holds the ledger may be waiting for a lock of the interrupted `malloc`.
    let ledger = match ending {
        Ending::Orderly => Some(LEDGER.lock()),
        Ending::Abrupt => LEDGER.lock_within(Duration::from_secs(1)),
        Ending::Interrupted => None,
    };
    let closed = ledger
        .filter(|ledger| !idle || ledger.is_some())
        .map(|mut ledger| {
            with_large_stack(|| {
                let ledger = ledger.get_or_insert_default();
                for message in pools {
                    has_unwanted_pool = options::get().pools == Pools::Off;
                    if has_unwanted_pool {
                        ledger.warn(format!("{POOL_STAYED_ON}: {message}"));
                    }
                    ledger.store(Event::Pool {
                        message,
                        is_unwanted: has_unwanted_pool,
                    });
                }
                ledger.close(ending == Ending::Orderly)
            })
        });
    let found = closed.unwrap_or(FOUND.load(Relaxed)) || heir::has_inherited_finding();
    let unmet = required::is_unmet_below() && idle;
    if status & 0xff != 0 {
        status
    } else if found {
        options::get().exitcode.into()
    } else if unmet {
        output::print(|_| format!("devsan: {NO_DEVICE_MESSAGE}\n"));
        UNCHECKED_EXIT.into()
    } else if has_unwanted_pool {
        UNCHECKED_EXIT.into()
    } else {
        status
    }
}
