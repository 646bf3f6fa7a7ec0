//! Which finding has taken which fingerprint rule.
//!
//! A rule hides the findings of one source position, so a second such bug in the same function is
//! still reported.

use std::collections::{BTreeSet, HashMap};

use super::rule::{ANY_TEST, Rule};
use crate::report::fingerprint::{self, Position, V2};
use crate::report::record::{Finding, Frame};

/// A finding, with what the rules must know beyond it.
pub(super) struct Sighting<'a> {
    pub finding: &'a Finding,
    /// What `max_bytes` is compared with.
    pub leaked_bytes: Option<u64>,
    pub processes: &'a BTreeSet<usize>,
}

/// Rules are known by their indices.
#[derive(Debug, Default)]
pub(super) struct Claims {
    /// By a fingerprint without its ordinal, and by `any_test=HASH`.
    rules: HashMap<String, Vec<usize>>,
    by_rule: HashMap<usize, Vec<Claim>>,
}

#[derive(Debug)]
struct Claim {
    holder: Holder,
    processes: BTreeSet<usize>,
    /// The position in words.
    calls: String,
}

/// What tells apart the findings that one rule fits.
#[derive(Debug, PartialEq)]
struct Holder {
    position: Position,
    /// Where the buffer was allocated, if the rule asks.
    buffer: Option<Position>,
    /// Its own fingerprint, if it has the rule of another test that filled the same cache.
    guest: Option<String>,
}

impl Claim {
    /// Each process fills a cache once, but may do so in any test.
    fn admits(&self, other: &Holder, processes: &BTreeSet<usize>) -> bool {
        self.holder.guest != other.guest && self.processes.is_disjoint(processes)
    }
}

impl Claims {
    pub fn offer(&mut self, index: usize, rule: &Rule) {
        let cache = rule.any_test.iter().map(|hash| format!("{ANY_TEST}{hash}"));
        for name in rule.fingerprint().map(family).into_iter().chain(cache) {
            self.rules.entry(name).or_default().push(index);
        }
    }

    /// The rules for a finding, those of the newest fingerprint first. Those of another test
    /// serve only a finding that has none of its own, and come with its fingerprint.
    fn offers(&self, finding: &Finding) -> Vec<(Vec<usize>, Option<String>)> {
        let v2 = finding.fingerprint_v2.as_deref().map(family);
        let own = v2.iter().map(|name| format!("{V2}{name}"));
        let own = own.chain([family(&finding.fingerprint)]);
        let own: Vec<_> = own
            .filter_map(|name| Some((self.rules.get(&name)?.clone(), None)))
            .collect();
        if !own.is_empty() {
            return own;
        }
        let cache = fingerprint::any_test(finding).map(|hash| format!("{ANY_TEST}{hash}"));
        let rules = cache.and_then(|name| self.rules.get(&name));
        rules.map(|it| (it.clone(), v2)).into_iter().collect()
    }

    fn on(&self, rule: usize) -> impl Iterator<Item = &Claim> {
        self.by_rule.get(&rule).into_iter().flatten()
    }

    /// Takes the tightest free rule that fits, so that the order of findings does not matter.
    pub fn claim(&mut self, rules: &[Rule], seen: &Sighting) -> Option<usize> {
        let Sighting {
            finding, processes, ..
        } = *seen;
        let position = fingerprint::position_at_any_depth(finding);
        let buffer = fingerprint::buffer(finding);
        let fits = |&index: &usize| {
            let rule = &rules[index];
            let is_buffers = |hash: &String| buffer.as_ref().is_some_and(|it| it.0 == *hash);
            rule.covers(finding)
                && rule.allows_call_of(finding)
                && rule.has_room_for(seen.leaked_bytes)
                && rule.buffer.iter().all(is_buffers)
        };
        self.offers(finding)
            .into_iter()
            .find_map(|(offered, guest)| {
                let holder = |index: usize| Holder {
                    position: position.clone(),
                    buffer: rules[index]
                        .buffer
                        .as_ref()
                        .and(buffer.clone())
                        .map(|it| it.1),
                    guest: guest.clone(),
                };
                let fitting = || offered.iter().copied().filter(fits);
                let held =
                    fitting().find(|&index| self.on(index).any(|it| it.holder == holder(index)));
                if held.is_some() {
                    return held;
                }
                let is_free = |&index: &usize| {
                    self.on(index)
                        .all(|it| it.admits(&holder(index), processes))
                };
                let taken = fitting()
                    .filter(is_free)
                    .min_by_key(|&index| rules[index].looseness())?;
                // A leak that has outgrown one rule leaves it to another.
                for index in &offered {
                    if let Some(claims) = self.by_rule.get_mut(index) {
                        claims.retain(|it| it.holder != holder(*index));
                    }
                }
                self.by_rule.entry(taken).or_default().push(Claim {
                    holder: holder(taken),
                    processes: processes.clone(),
                    calls: call_chain(finding),
                });
                Some(taken)
            })
    }

    /// Why the rules for the finding's fingerprint do not hide it.
    pub fn remarks(&self, rules: &[Rule], finding: &Finding) -> Vec<String> {
        let Some((offered, _)) = self.offers(finding).into_iter().next() else {
            return Vec::new();
        };
        let own = call_chain(finding);
        let others = offered.iter().flat_map(|&index| self.on(index));
        let others: BTreeSet<_> = others
            .map(|it| &it.calls)
            .filter(|&it| *it != own)
            .collect();
        let mut lines: Vec<_> = others.iter().map(|calls| format!("    {calls}")).collect();
        if !lines.is_empty() {
            let allowed = lines.len();
            lines.insert(0, format!("The suppressions allow {allowed} with these functions. The new one may instead be:"));
        }
        let offered = || offered.iter().map(|&index| &rules[index]);
        let outgrown = offered().filter(|rule| !rule.has_room_for(finding.leaked_bytes));
        lines.extend(outgrown.map(|rule| format!("This leak has outgrown the rule {rule}")));
        let buffer = fingerprint::buffer(finding).map(|it| it.0);
        if offered().all(|rule| rule.buffer.is_some() && rule.buffer != buffer) {
            lines.push("The suppressions know this call, but with another buffer.".into());
        }
        if !offered().any(|rule| rule.allows_call_of(finding)) {
            lines.push("The suppressions know these callers, but with another call.".into());
        }
        lines
    }
}

fn family(name: &str) -> String {
    name.split('-').next().unwrap_or(name).into()
}

/// `callee:LINE < caller:LINE`.
fn call_chain(finding: &Finding) -> String {
    let call = |frame: &Frame| {
        let line = frame
            .line
            .map(|line| format!(":{line}"))
            .unwrap_or_default();
        let function = frame.function.as_deref().unwrap_or("?");
        format!("{}{line}", crate::report::fold::short_name(function))
    };
    let mut frames = finding.blamed();
    if frames.iter().any(|it| it.is_own()) {
        frames.retain(|it| it.is_own());
    }
    frames.into_iter().map(call).collect::<Vec<_>>().join(" < ")
}
