//! What this process has reported so far.

use devsan_shadow::{Kind, ScopeId, StackId};
use hashbrown::{HashMap, HashSet};

use super::journal::Journal;
use super::{counters, output, required, resolve};
use devsan_common::report::record::{Event, Finding};
use devsan_common::report::suppressions::Suppressions;
use devsan_common::report::text::{dedup_token, headline};

/// Past these, devsan says so, and goes on counting for the exit code and for scopes.
const MOST_FINDINGS: usize = 10_000;
const MOST_MESSAGES: usize = 1_000;

/// The first repeats of a finding are each stored; later ones when their count doubles, and at exit.
const REPEATS_STORED: u64 = 64;

/// The same kind at the same stack is one bug.
type Key = (Kind, StackId);

#[derive(Default)]
pub(super) struct Ledger {
    pub suppressions: Suppressions,
    verdicts: HashMap<Key, Verdict>,
    /// The headline and the count of each printed finding, by its id.
    printed: Vec<(String, u64)>,
    suppressed: HashMap<String, u64>,
    said: HashSet<String>,
    scopes: HashMap<ScopeId, Scope>,
    journal: Option<Journal>,
    has_checked: bool,
    closed: bool,
}

#[derive(Clone, Copy)]
enum Verdict {
    /// Suppressed, or a runtime's own.
    Hidden,
    Printed {
        id: usize,
    },
    OverCap,
}

struct Scope {
    name: String,
    keys: HashSet<Key>,
    findings: Vec<Finding>,
}

pub(super) enum Occurrence {
    Hidden,
    Counted,
    /// New to the process or to its scope. It is not counted until [`Ledger::enter`].
    News,
}

impl Ledger {
    /// Counts an occurrence if that takes no symbols.
    pub fn repeat(&mut self, key: Key, scope: Option<ScopeId>) -> Occurrence {
        let scope = scope.and_then(|scope| self.scopes.get(&scope));
        match self.verdicts.get(&key) {
            Some(Verdict::Hidden) => Occurrence::Hidden,
            Some(&verdict) if scope.is_none_or(|scope| scope.keys.contains(&key)) => {
                self.count(verdict, None);
                Occurrence::Counted
            }
            _ => Occurrence::News,
        }
    }

    /// Returns whether the finding counts.
    pub fn enter(&mut self, key: Key, scope: Option<ScopeId>, finding: Option<Finding>) -> bool {
        // Another thread may have entered it while this one was looking up symbols.
        let known = self.verdicts.get(&key).copied();
        let shown = finding.filter(|finding| match known {
            Some(verdict) => !matches!(verdict, Verdict::Hidden),
            None => !self.suppress(finding),
        });
        let Some(mut finding) = shown else {
            self.verdicts.entry(key).or_insert(Verdict::Hidden);
            return false;
        };
        resolve::shorten_paths(&mut finding);
        if let Some(scope) = scope.and_then(|scope| self.scopes.get_mut(&scope)) {
            finding.scope = Some(scope.name.clone()).filter(|name| !name.is_empty());
            if scope.keys.insert(key) {
                scope.findings.push(finding.clone());
            }
        }
        match known {
            Some(verdict) => self.count(verdict, finding.scope),
            None => {
                let verdict = self.publish(finding);
                self.verdicts.insert(key, verdict);
            }
        }
        true
    }

    fn suppress(&mut self, finding: &Finding) -> bool {
        let Some(rule) = self.suppressions.claim(finding).map(ToString::to_string) else {
            return false;
        };
        self.note(&format!("{rule} suppresses {}", headline(finding)));
        let count = self.suppressed.entry_ref(&rule).or_default();
        *count += 1;
        let event = Event::Suppressed {
            rule,
            count: *count,
        };
        self.store(event);
        true
    }

    fn publish(&mut self, finding: Finding) -> Verdict {
        let id = self.printed.len();
        if id == MOST_FINDINGS {
            self.warn(format!(
                "more than {MOST_FINDINGS} distinct findings; the rest are not shown"
            ));
            return Verdict::OverCap;
        }
        self.printed.push((headline(&finding), 1));
        // Stored first: printing may block on a pipe until the process is killed.
        self.store_totals();
        self.store(Event::Finding {
            id,
            finding: Box::new(finding.clone()),
        });
        let mut remarks = self.suppressions.remarks(&finding);
        let aborts = crate::options::get().abort_on_error;
        remarks.extend(aborts.then(|| dedup_token(&finding)));
        output::print(|style| style.finding(std::process::id(), &finding, &remarks));
        Verdict::Printed { id }
    }

    fn count(&mut self, verdict: Verdict, scope: Option<String>) {
        if let Verdict::Printed { id } = verdict {
            self.printed[id].1 += 1;
            let count = self.printed[id].1;
            if count <= REPEATS_STORED || count.is_power_of_two() {
                self.store(Event::Repeat { id, count, scope });
            }
        }
    }

    pub fn warn(&mut self, mut message: String) {
        if self.said.len() >= MOST_MESSAGES && !self.said.contains(&message) {
            message =
                format!("more than {MOST_MESSAGES} distinct warnings; the rest are not shown");
        }
        if self.said.insert(message.clone()) {
            output::print(|style| style.warning(std::process::id(), &message));
            self.store(Event::Warning { message });
        }
    }

    pub fn note(&mut self, message: &str) {
        let wanted = crate::options::get().verbosity > 0 && self.said.len() < MOST_MESSAGES;
        if wanted && self.said.insert(message.into()) {
            output::print(|style| style.note(std::process::id(), message));
        }
    }

    pub fn store(&mut self, event: Event) {
        self.journal.get_or_insert_with(Journal::new).write(event);
    }

    pub fn store_totals(&mut self) {
        let totals = counters::totals();
        if !totals.is_zero() {
            if !std::mem::replace(&mut self.has_checked, true) {
                required::satisfy();
            }
            self.store(Event::Totals(totals));
        }
    }

    pub fn open_scope(&mut self, id: ScopeId, name: &str) {
        self.scopes.insert(
            id,
            Scope {
                name: name.into(),
                keys: HashSet::new(),
                findings: Vec::new(),
            },
        );
    }

    pub fn close_scope(&mut self, id: ScopeId) -> Vec<Finding> {
        self.scopes
            .remove(&id)
            .map(|scope| scope.findings)
            .unwrap_or_default()
    }

    /// Keeps the rules, the open scopes and what has been said.
    pub fn forked(&mut self) {
        let Self {
            suppressions,
            said,
            mut scopes,
            ..
        } = std::mem::take(self);
        for scope in scopes.values_mut() {
            scope.keys.clear();
            scope.findings.clear();
        }
        *self = Self {
            suppressions,
            said,
            scopes,
            ..Self::default()
        };
    }

    /// Gives the final counts. Returns whether there was a finding.
    pub fn close(&mut self, leak_check: bool) -> bool {
        if !std::mem::replace(&mut self.closed, true) {
            for (id, (headline, count)) in self.printed.clone().into_iter().enumerate() {
                if count > 1 {
                    self.store(Event::Repeat {
                        id,
                        count,
                        scope: None,
                    });
                    let message = format!("{headline} occurred {count} times");
                    output::print(|style| style.note(std::process::id(), &message));
                }
            }
            self.store_totals();
            if self.journal.is_some() {
                self.store(Event::End { leak_check });
            }
        }
        !self.printed.is_empty()
    }
}
