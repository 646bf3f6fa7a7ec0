//! The one place that suppresses, prints, stores and counts findings, and halts on them.
//!
//! Callers hold no lock. Symbols are looked up before ours is taken, and all output happens under
//! it, so reports never interleave and a process cannot exit between counting one and printing it.

mod counters;
mod journal;
mod ledger;
mod output;
mod required;
mod resolve;

use std::cell::Cell;
use std::fmt::Display;
use std::sync::Once;

use devsan_shadow::{self as shadow, Kind, Leak, ScopeId, Site, StackId};

use self::counters::Counter;
use self::ledger::{Ledger, Occurrence};
use super::{describe, symbolize};
use crate::process::{self, Lock};
use crate::{clients, options};
use devsan_common::report::record::{Event, Finding, NO_DEVICE_EXIT, NO_DEVICE_MESSAGE};
use devsan_common::report::suppressions::Suppressions;

static LEDGER: Lock<Option<Ledger>> = Lock::new(None);

thread_local! {
    /// This thread holds the lock, and a signal handler that calls `_exit` must not wait for it.
    static BUSY: Cell<bool> = const { Cell::new(false) };
}

fn with_ledger<T>(action: impl FnOnce(&mut Ledger) -> T) -> T {
    // A linked library's constructor may have a finding before ours has run.
    start();
    BUSY.set(true);
    let result = action(LEDGER.lock().get_or_insert_default());
    BUSY.set(false);
    result
}

/// Takes what it needs from the environment, and ends the process if its suppressions are bad.
pub fn start() {
    static STARTED: Once = Once::new();
    let mut error = None;
    STARTED.call_once(|| {
        output::start();
        journal::start();
        if options::get().require_device {
            required::start();
        }
        match options::get()
            .suppressions
            .as_deref()
            .map(Suppressions::load)
        {
            Some(Ok(rules)) => LEDGER.lock().get_or_insert_default().suppressions = rules,
            Some(Err(why)) => error = Some(why),
            None => {}
        }
    });
    if let Some(why) = error {
        output::print(|_| format!("devsan: {why}\n"));
        process::die(options::USAGE_EXIT.into());
    }
}

/// Replaces the rules, before there has been a finding to judge by them.
pub fn set_suppressions(rules: Suppressions) {
    with_ledger(|ledger| ledger.suppressions = rules);
}

/// Reports a finding. Returns 1, or 0 if it is suppressed.
pub fn finding(finding: shadow::Finding, scope: Option<ScopeId>) -> usize {
    let kind = finding.kind();
    let counted = submit((kind, describe::guilty_stack(&finding)), scope, || {
        Some(resolve::finding(
            kind,
            finding.address,
            describe::finding(&finding),
        ))
    });
    halt_if_asked(usize::from(counted))
}

/// Reports leaks, largest first. Returns how many are neither suppressed nor a runtime's own.
pub fn leaks(mut leaks: Vec<Leak>, ended_by: Option<Site>, scope: Option<ScopeId>) -> usize {
    leaks.sort_by_key(|leak| std::cmp::Reverse(leak.bytes));
    let counted = leaks.iter().filter(|leak| {
        let stack = leak.first.allocated.stack;
        submit((Kind::Leak, stack), scope, || {
            (!clients::runtime_owns(&symbolize::names(stack))).then(|| Finding {
                leaked_bytes: Some(leak.bytes),
                ..resolve::finding(
                    Kind::Leak,
                    leak.first.span.start,
                    describe::leak(leak, ended_by),
                )
            })
        })
    });
    halt_if_asked(counted.count())
}

/// Whether it counts. `resolve` is called only for news, and gives `None` for what is no bug.
fn submit(
    key: (Kind, StackId),
    scope: Option<ScopeId>,
    resolve: impl FnOnce() -> Option<Finding>,
) -> bool {
    match with_ledger(|ledger| ledger.repeat(key, scope)) {
        Occurrence::Hidden => false,
        Occurrence::Counted => true,
        Occurrence::News => {
            let finding = resolve();
            with_ledger(|ledger| ledger.enter(key, scope, finding))
        }
    }
}

fn halt_if_asked(findings: usize) -> usize {
    let options = options::get();
    if findings > 0 && (options.halt_on_error || options.abort_on_error) {
        with_ledger(|ledger| ledger.close(false));
        if options.abort_on_error {
            std::process::abort();
        }
        process::die(options.exitcode.into());
    }
    findings
}

/// Says, once, that a check cannot run and why.
pub fn warn(message: impl Display) {
    let message = message.to_string();
    with_ledger(|ledger| ledger.warn(message));
}

/// Says once what devsan itself is doing, if `verbosity` asks for that.
pub fn note(message: impl Display) {
    if options::get().verbosity > 0 {
        let message = message.to_string();
        with_ledger(|ledger| ledger.note(&message));
    }
}

#[inline]
pub fn count_allocation() {
    count(Counter::Allocations);
}

#[inline]
pub fn count_copy() {
    count(Counter::Copies);
}

/// Any other checked call.
#[inline]
pub fn count_call() {
    count(Counter::OtherCalls);
}

/// Totals are stored each time that one doubles, so a killed process accounts for half its work.
#[inline]
fn count(counter: Counter) {
    #[cold]
    fn store_totals() {
        with_ledger(Ledger::store_totals);
    }
    if counters::add(counter).is_power_of_two() {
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

/// A forked child answers for nothing that its parent did.
pub fn forked() {
    counters::reset();
    if let Some(ledger) = LEDGER.lock().as_mut() {
        ledger.forked();
    }
}

/// Closes the report, and returns the status with which the process should exit.
pub fn exit_status(status: i32, leaks_checked: bool) -> i32 {
    if BUSY.get() {
        return status;
    }
    let idle = counters::totals().is_zero();
    let mut found = false;
    if !idle || LEDGER.lock().is_some() {
        let pools = if idle {
            Vec::new()
        } else {
            clients::pools_left_on()
        };
        found = with_ledger(|ledger| {
            pools
                .into_iter()
                .for_each(|message| ledger.store(Event::Pool { message }));
            ledger.close(leaks_checked)
        });
    }
    let unchecked = required::is_unmet_below() && idle;
    if status & 0xff != 0 {
        status
    } else if found {
        options::get().exitcode.into()
    } else if unchecked {
        output::print(|_| format!("devsan: {NO_DEVICE_MESSAGE}\n"));
        NO_DEVICE_EXIT.into()
    } else {
        status
    }
}
