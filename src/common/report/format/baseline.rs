//! A suppression file that hides the bugs known today, and no others.

use std::collections::{HashMap, HashSet};
use std::io::{self, Write};

use devsan_shadow::Kind;

use crate::options::sensitivity;
use crate::report::fingerprint::{self, V2};
use crate::report::merge::Merged;
use crate::report::suppressions::{self, Rule, Suppressions};
use crate::report::text::{headline, inert};

/// A known leak may grow by this factor, as its size often follows a test's input.
const GROWTH: u64 = 10;

pub(super) fn write(merged: &Merged, out: &mut dyn Write) -> io::Result<()> {
    append(merged, HashSet::new(), out)
}

/// What became of the fingerprints that hid nothing.
pub struct Unused {
    pub dropped: usize,
    /// Other options than this run's found their bugs.
    pub out_of_reach: usize,
}

/// Writes the file `old` again after a run that used it: with rules for the bugs that it did not
/// hide and, if `prune`, without the fingerprints that it could have matched and did not.
pub fn refresh(
    old: &[u8],
    merged: &Merged,
    prune: bool,
    out: &mut dyn Write,
) -> io::Result<Unused> {
    let rules = Suppressions::parse(old).map_err(io::Error::other)?;
    let searches: HashSet<_> = merged.processes.iter().map(|run| &run.options).collect();
    let is_unused = |rule: &&Rule| {
        prune && rule.fingerprint().is_some() && !merged.suppressed.contains_key(&rule.to_string())
    };
    let is_stale = |rule: &&Rule| {
        is_unused(rule)
            && searches
                .iter()
                .any(|options| sensitivity::for_kind(options, rule.kind) == rule.found_with)
    };
    let (stale, kept): (Vec<_>, Vec<_>) = rules.rules().iter().partition(is_stale);
    let stale: HashSet<_> = stale.into_iter().map(|rule| rule.line).collect();
    for (text, line) in suppressions::lines(old).iter().zip(1..) {
        if !(stale.contains(&line) || (stale.contains(&(line + 1)) && is_headline(text))) {
            writeln!(out, "{text}")?;
        }
    }
    let unused = Unused {
        dropped: stale.len(),
        out_of_reach: kept.iter().copied().filter(is_unused).count(),
    };
    let taken = kept.into_iter().filter_map(Rule::fingerprint);
    append(merged, taken.map(Into::into).collect(), out).map(|()| unused)
}

/// Whether this is a comment that [`append`] puts above a rule.
fn is_headline(line: &str) -> bool {
    let word = line
        .strip_prefix("# ")
        .and_then(|rest| rest.split(' ').next());
    Kind::ALL.iter().any(|kind| word == Some(kind.name()))
}

/// No two rules get one name, or `--list-unused` could not tell them apart.
fn append(merged: &Merged, mut taken: HashSet<String>, out: &mut dyn Write) -> io::Result<()> {
    let repeated = repeated_leaks(merged);
    for bug in &merged.bugs {
        for finding in [&bug.finding].into_iter().chain(bug.other_buffers.values()) {
            let v2 = bug
                .finding
                .fingerprint_v2
                .as_ref()
                .map(|name| format!("{V2}{name}"));
            let mut name = v2
                .clone()
                .unwrap_or_else(|| bug.finding.fingerprint.clone());
            let family = name.split('-').next().unwrap_or_default().to_owned();
            for ordinal in 2_u64.. {
                if taken.insert(name.clone()) {
                    break;
                }
                name = format!("{family}-{ordinal}");
            }
            let mut rule = Rule::for_fingerprint(&finding.kind, &name);
            rule.buffer = fingerprint::buffer(finding).map(|(name, _)| name);
            rule.call.clone_from(&finding.call);
            rule.found_with =
                sensitivity::for_kind(&merged.processes[bug.witness].options, &finding.kind);
            if v2.is_some() {
                rule.any_test =
                    fingerprint::any_test(finding).filter(|name| !repeated.contains(name));
                rule.max_bytes = bug.most_leaked.map(|bytes| bytes.saturating_mul(GROWTH));
            }
            writeln!(out, "# {}\n{}", headline(finding), inert(&rule.to_string()))?;
        }
    }
    Ok(())
}

/// The [`fingerprint::any_test`] of each leak that one process had twice, and that so is no cache.
fn repeated_leaks(merged: &Merged) -> HashSet<String> {
    let mut seen: HashMap<String, (u64, HashSet<usize>)> = HashMap::new();
    for bug in &merged.bugs {
        if let Some(name) = fingerprint::any_test(&bug.finding) {
            let (count, processes) = seen.entry(name).or_default();
            *count = count.saturating_add(bug.count);
            processes.extend(&bug.processes);
        }
    }
    seen.retain(|_, (count, processes)| *count > processes.len() as u64);
    seen.into_keys().collect()
}
