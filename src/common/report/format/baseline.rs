//! A suppression file that hides the bugs known today, and no others.

use std::collections::HashSet;
use std::io::{self, Write};

use devsan_shadow::Kind;

use crate::report::fingerprint::V2;
use crate::report::merge::Merged;
use crate::report::suppressions::{self, ANY_KIND, FINGERPRINT, MAX_BYTES, Rule, Suppressions};
use crate::report::text::{headline, inert};

/// A known leak may grow by this factor, as its size often follows a test's input.
const GROWTH: u64 = 10;

pub(super) fn write(merged: &Merged, out: &mut dyn Write) -> io::Result<()> {
    append(merged, HashSet::new(), out)
}

/// Writes the file `old` again after a run that used it: with rules for the bugs that it did not
/// hide and, if `prune`, without the fingerprints that hid nothing. Returns how many those were.
pub fn refresh(old: &[u8], merged: &Merged, prune: bool, out: &mut dyn Write) -> io::Result<usize> {
    let rules = Suppressions::parse(old).map_err(io::Error::other)?;
    let is_stale = |rule: &&Rule| {
        prune && rule.fingerprint().is_some() && !merged.suppressed.contains_key(&rule.to_string())
    };
    let (stale, kept): (Vec<_>, Vec<_>) = rules.rules().iter().partition(is_stale);
    let stale: HashSet<_> = stale.into_iter().map(|rule| rule.line).collect();
    for (text, line) in suppressions::lines(old).iter().zip(1..) {
        if !(stale.contains(&line) || (stale.contains(&(line + 1)) && is_headline(text))) {
            writeln!(out, "{text}")?;
        }
    }
    let taken = kept.into_iter().filter_map(Rule::fingerprint);
    append(merged, taken.map(Into::into).collect(), out).map(|()| stale.len())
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
    for bug in &merged.bugs {
        let finding = &bug.finding;
        // A rule cannot name a kind that only a later release knows.
        let mut known = Kind::ALL.into_iter().map(Kind::name);
        let kind = known.find(|&kind| kind == finding.kind).unwrap_or(ANY_KIND);
        let (mut name, leaked) = match &finding.fingerprint_v2 {
            Some(name) => (format!("{V2}{name}"), bug.most_leaked),
            None => (finding.fingerprint.clone(), None),
        };
        let family = name.split('-').next().unwrap_or_default().to_owned();
        for ordinal in 2_u64.. {
            if taken.insert(name.clone()) {
                break;
            }
            name = format!("{family}-{ordinal}");
        }
        let limit = leaked.map(|bytes| format!(" {MAX_BYTES}{}", bytes.saturating_mul(GROWTH)));
        let rule = format!("{kind}:{FINGERPRINT}{name}{}", limit.unwrap_or_default());
        writeln!(out, "# {}\n{}", headline(finding), inert(&rule))?;
    }
    Ok(())
}
