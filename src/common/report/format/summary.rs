//! The closing line: what was found, and how much was looked at.

use crate::report::memory::Profile;
use crate::report::merge::{Merged, Run};
use crate::report::record::Totals;
use crate::report::text::{GREEN, RED, Style, counted, headline};

/// How many processes or programs are named in one place.
const NAMED: usize = 8;

/// A line for each bug, as its report may have been lost with the standard error of its process.
pub fn list(merged: &Merged, style: Style) -> String {
    let mut out = String::new();
    for bug in &merged.bugs {
        let (what, count) = (headline(&bug.finding), counted(bug.count, "time"));
        style.line(&mut out, "", format_args!("devsan: {what} ({count})"));
    }
    out
}

/// The highest peaks. A process that was cut short has said nothing itself, so all is said for it.
pub fn peaks(merged: &Merged, style: Style) -> String {
    let (mut out, profiles) = (String::new(), merged.profiles());
    let (exited, cut_short): (Vec<_>, Vec<_>) =
        profiles.into_iter().partition(|profile| profile.1.at_exit);
    for (run, it) in cut_short.iter().take(NAMED) {
        out += &profile(run, it, style);
    }
    for (run, it) in exited.iter().take(NAMED) {
        for device in &it.devices {
            let (peak, name) = (device.peak_in_words(), name(run));
            style.line(&mut out, "", format_args!("devsan: {peak}, in {name}"));
        }
    }
    let left = exited.len().saturating_sub(NAMED) + cut_short.len().saturating_sub(NAMED);
    if left > 0 {
        let others = counted(left as u64, "more process");
        let line = format_args!("devsan: --html and --report-dir keep the peaks of {others}");
        style.line(&mut out, "", line);
    }
    out
}

pub fn profile(run: &Run, profile: &Profile, style: Style) -> String {
    let mut out = String::new();
    let when = if profile.at_exit {
        ""
    } else {
        ", as last recorded"
    };
    let line = format_args!("devsan: the memory of {}{when}:", name(run));
    style.line(&mut out, "", line);
    out + &profile.text(run.process.pid, style)
}

/// The closing line, after one that names the processes with no leak check, if there are any.
pub fn closing(merged: &Merged, style: Style) -> String {
    let mut out = String::new();
    let cut_short: Vec<_> = merged
        .processes
        .iter()
        .filter(|run| !run.leak_check)
        .collect();
    if !cut_short.is_empty() {
        let count = counted(cut_short.len() as u64, "process");
        let names = some_of(cut_short.into_iter());
        style.line(
            &mut out,
            "",
            format_args!("devsan: {count} ended with no leak check: {names}"),
        );
    }
    let is_doubtful = merged.processes.is_empty()
        || merged.has_unwanted_pool
        || skips(merged).is_some()
        || !merged.unchecked.is_empty()
        || !merged.skipped.is_empty()
        || !merged.still_running.is_empty();
    let color = match (merged.bugs.is_empty(), is_doubtful) {
        (false, _) => RED,
        (true, false) => GREEN,
        (true, true) => "",
    };
    style.line(&mut out, color, format_args!("devsan: {}", verdict(merged)));
    out
}

pub(super) fn verdict(merged: &Merged) -> String {
    let mut text = counted(merged.bugs.len() as u64, "finding");
    let suppressed = merged
        .suppressed
        .values()
        .fold(0, |sum, &count| count.saturating_add(sum));
    if suppressed > 0 {
        text += &format!(" ({suppressed} suppressed)");
    }
    let totals = merged.totals();
    text += &format!(
        "; checked {}{} and {} in {}",
        if merged.processes.iter().all(|run| run.ended) {
            ""
        } else {
            "at least "
        },
        counted(totals.allocations, "allocation"),
        counted(totals.copies, "copy"),
        counted(merged.processes.len() as u64, "process"),
    );
    let cut_short = merged.processes.iter().filter(|run| !run.leak_check);
    if let count @ 1.. = cut_short.count() {
        text += &format!("; no leak check in {count}");
    }
    if let count @ 1.. = merged.skipped.len() {
        text += &format!("; {} could not be read", counted(count as u64, "input"));
    }
    if !merged.unchecked.is_empty() {
        text += "; not checked, as the environment was cleared: ";
        text += &first_few(merged.unchecked.iter().cloned());
    }
    if !merged.still_running.is_empty() {
        text += "; still running, and not waited for beyond --linger: ";
        text += &first_few(merged.still_running.iter().cloned());
    }
    if totals.guarded > 0 {
        let share = totals.guarded.saturating_mul(100) / totals.allocations.max(totals.guarded);
        text += &format!("; {share}% of the allocations had guard pages");
    }
    if totals.over_budget > 0 {
        // Rounded up, so that a check which did not run never reads as 0%.
        let share = totals
            .over_budget
            .saturating_mul(100)
            .div_ceil(totals.allocations.max(totals.over_budget));
        text += &format!(
            "; {share}% of the allocations had short redzones or none, as padding_mb was used up"
        );
    }
    text += &kernels(totals);
    text += &simulation(merged);
    let gaps = merged.limits.iter().chain(&merged.pools);
    gaps.fold(text, |text, gap| text + "; " + gap)
}

/// How much of the program's own kernels was checked.
fn kernels(totals: Totals) -> String {
    let launches = totals
        .checked_launches
        .saturating_add(totals.unchecked_launches);
    let accesses = totals
        .checked_accesses
        .saturating_add(totals.unchecked_accesses);
    let share = totals
        .checked_accesses
        .saturating_mul(100)
        .checked_div(accesses)
        .unwrap_or(100);
    let all = counted(launches, "launch");
    match (totals.checked_launches, totals.unchecked_launches) {
        (0, 0) => String::new(),
        (0, _) => format!("; checked no access in {all} of its own kernels"),
        (_, 0) => format!("; checked {share}% of the accesses in {all} of its own kernels"),
        (some, _) => {
            format!("; checked {share}% of the accesses in {some} of {all} of its own kernels")
        }
    }
}

/// What a closing line adds if the GPU was not real.
pub fn simulation(merged: &Merged) -> String {
    if merged.simulated.is_empty() {
        return String::new();
    }
    let gpus = Vec::from_iter(merged.simulated.iter().map(String::as_str)).join(" and ");
    let skips = skips(merged).map(|skips| format!(", with {skips}"));
    format!(
        "; ran on a simulated {gpus} GPU{}",
        skips.unwrap_or_default()
    )
}

/// `3 launches skipped`, if any were.
pub(super) fn skips(merged: &Merged) -> Option<String> {
    let count = merged.totals().skipped_launches;
    (count > 0).then(|| format!("{} skipped", counted(count, "launch")))
}

/// Names the first few processes.
pub(super) fn some_of<'a>(runs: impl ExactSizeIterator<Item = &'a Run>) -> String {
    first_few(runs.map(name))
}

pub(super) fn name(Run { process, .. }: &Run) -> String {
    let rank = process.rank.map(|rank| format!("rank {rank}, "));
    format!(
        "{} ({}pid {} on {})",
        process.program,
        rank.unwrap_or_default(),
        process.pid,
        process.host
    )
}

fn first_few(names: impl ExactSizeIterator<Item = String>) -> String {
    let rest = names.len().checked_sub(NAMED).filter(|&rest| rest > 0);
    let rest = rest.map(|rest| format!("and {rest} more"));
    names.take(NAMED).chain(rest).collect::<Vec<_>>().join(", ")
}
