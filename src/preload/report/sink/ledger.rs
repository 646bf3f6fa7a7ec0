//! What this process has reported so far.

use devsan_shadow::{Described, ScopeId, StackId};
use hashbrown::{HashMap, HashSet};

use super::case::{Case, Key};
use super::journal::{self, Journal};
use super::{counters, output, required, resolve};
use devsan_common::options::sensitivity::{self, Sensitivity};
use devsan_common::report::memory::Profile;
use devsan_common::report::record::{Event, Finding};
use devsan_common::report::suppressions::Suppressions;
use devsan_common::report::text::{DEBUG_INFO, dedup_token, headline};

/// Past these, devsan says so and prints no more. Findings are still stored, or a baseline would lack them.
const MOST_FINDINGS: usize = 10_000;
const MOST_MESSAGES: usize = 1_000;

/// The first repeats of a finding are each stored; later ones when their count doubles, and at exit.
const REPEATS_STORED: u64 = 64;

#[derive(Default)]
pub(super) struct Ledger {
    pub suppressions: Suppressions,
    /// Whose GPU is simulated.
    pub simulated: Option<String>,
    ids: HashMap<Key, usize>,
    /// What the rules made of each history of a bug.
    rulings: HashMap<(Key, u64), Ruling>,
    /// By their ids.
    printed: Vec<Printed>,
    /// The allocation stacks with which each bug has been stored.
    buffers: HashSet<(Key, StackId)>,
    /// The echoes that have been stored, each with the id of its finding.
    echoes: HashSet<(usize, Key)>,
    /// The bugs that each rule has hidden.
    suppressed: HashMap<String, HashSet<Key>>,
    /// Under `defer_leaks`, the scope that left a buffer, by its allocation stack and address.
    deferred: HashMap<(StackId, u64), String>,
    said: HashSet<String>,
    scopes: HashMap<ScopeId, Scope>,
    journal: Option<Journal>,
    /// As last stored.
    options: Sensitivity,
    stored_simulation: Option<String>,
    has_checked: bool,
    has_last_profile: bool,
    closed: bool,
}

#[derive(Clone, Copy)]
enum Ruling {
    /// Suppressed, or a runtime's own. A leak that is larger must be judged again.
    Hidden {
        leaked_bytes: Option<u64>,
    },
    Counted,
}

#[derive(Clone)]
struct Printed {
    headline: String,
    count: u64,
    most_leaked: Option<u64>,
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
    pub fn repeat(&mut self, case: Case, scope: Option<ScopeId>) -> Occurrence {
        let scope = scope.and_then(|scope| self.scopes.get(&scope));
        let ruling = self.rulings.get(&(case.key, case.history));
        match (ruling, self.ids.get(&case.key)) {
            (Some(&Ruling::Hidden { leaked_bytes }), _) if case.leaked_bytes <= leaked_bytes => {
                Occurrence::Hidden
            }
            (Some(Ruling::Counted), Some(&id))
                if case.leaked_bytes.is_none()
                    && scope.is_none_or(|scope| scope.keys.contains(&case.key)) =>
            {
                self.count(id, None, None);
                Occurrence::Counted
            }
            _ => Occurrence::News,
        }
    }

    /// Returns whether the finding counts.
    pub fn enter(&mut self, case: Case, scope: Option<ScopeId>, finding: Option<Finding>) -> bool {
        let Case {
            key,
            history,
            allocation,
            leaked_bytes,
        } = case;
        let is_fuzzed = scope.is_some() && crate::options::get().abort_on_error;
        let Some(mut finding) = finding.filter(|finding| !self.suppress(key, finding, is_fuzzed))
        else {
            self.rulings
                .insert((key, history), Ruling::Hidden { leaked_bytes });
            return false;
        };
        self.rulings.insert((key, history), Ruling::Counted);
        resolve::shorten_paths(finding.frames_mut());
        if let Some(scope) = scope.and_then(|scope| self.scopes.get_mut(&scope)) {
            let name = Some(scope.name.clone()).filter(|name| !name.is_empty());
            finding.scope = finding.scope.or(name);
            if scope.keys.insert(key) {
                scope.findings.push(finding.clone());
            }
        }
        let is_new_buffer = allocation.is_some_and(|stack| self.buffers.insert((key, stack)));
        // Another thread may have entered it while this one was looking up symbols.
        match self.ids.get(&key) {
            Some(&id) => {
                self.count(id, finding.scope.clone(), leaked_bytes);
                if is_new_buffer {
                    let finding = finding.into();
                    self.store(Event::OtherBuffer { id, finding });
                }
            }
            None => {
                let id = self.publish(finding);
                self.ids.insert(key, id);
            }
        }
        true
    }

    /// The id of the finding that `echo` is one of, the first time.
    pub fn new_echo(&mut self, first: Key, echo: Key) -> Option<usize> {
        self.ids
            .get(&first)
            .copied()
            .filter(|&id| self.echoes.insert((id, echo)))
    }

    pub fn suppress(&mut self, key: Key, finding: &Finding, is_fuzzed: bool) -> bool {
        let rule = if is_fuzzed {
            self.suppressions.claim_fuzzed(finding)
        } else {
            self.suppressions.claim(finding)
        };
        let Some((rule, is_its_own)) = rule.map(|rule| (rule.to_string(), rule.names(finding)))
        else {
            return false;
        };
        self.note(&format!("{rule} suppresses {}", headline(finding)));
        let hidden = self.suppressed.entry_ref(&rule).or_default();
        if hidden.insert(key) {
            let count = hidden.len() as u64;
            if is_its_own && !is_fuzzed && journal::is_kept() {
                let mut finding = Box::new(Finding {
                    hidden_by: Some(rule.clone()),
                    ..finding.clone()
                });
                resolve::shorten_paths(finding.frames_mut());
                self.store(Event::Hidden { finding });
            }
            self.store(Event::Suppressed { rule, count });
        }
        true
    }

    /// Returns the finding's id.
    fn publish(&mut self, finding: Finding) -> usize {
        let id = self.printed.len();
        self.printed.push(Printed {
            headline: headline(&finding),
            count: 1,
            most_leaked: finding.leaked_bytes,
        });
        // Stored first: printing may block on a pipe until the process is killed.
        self.store_totals();
        self.store(Event::Finding {
            id,
            finding: Box::new(finding.clone()),
        });
        if id >= MOST_FINDINGS {
            self.tell(&format!(
                "more than {MOST_FINDINGS} distinct findings; the rest are not shown"
            ));
            return id;
        }
        let mut remarks = self.suppressions.remarks(&finding);
        let aborts = crate::options::get().abort_on_error;
        remarks.extend(aborts.then(|| dedup_token(&finding)));
        output::print(|style| style.finding(std::process::id(), &finding, &remarks));
        if finding.lacks_line() {
            self.hint(DEBUG_INFO);
        }
        id
    }

    fn count(&mut self, id: usize, scope: Option<String>, leaked_bytes: Option<u64>) {
        let printed = &mut self.printed[id];
        printed.count += 1;
        printed.most_leaked = printed.most_leaked.max(leaked_bytes);
        let (count, leaked_bytes) = (printed.count, printed.most_leaked);
        if count <= REPEATS_STORED || count.is_power_of_two() {
            self.store(Event::Repeat {
                id,
                count,
                scope,
                leaked_bytes,
            });
        }
    }

    /// Ends the first report that this is of use to.
    pub fn hint(&mut self, text: &str) {
        if self.said.insert(text.into()) {
            output::print(|_| text.into());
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
        if crate::options::get().verbosity > 0 {
            self.tell(message);
        }
    }

    /// A note that is shown at any verbosity. Returns whether it is new.
    pub fn tell(&mut self, message: &str) -> bool {
        let is_new = self.said.len() < MOST_MESSAGES && self.said.insert(message.into());
        if is_new {
            output::print(|style| style.note(std::process::id(), message));
        }
        is_new
    }

    pub fn store(&mut self, event: Event) {
        self.journal.get_or_insert_with(Journal::new).write(event);
    }

    pub fn enter_profile(&mut self, profile: Profile) {
        if self.has_last_profile {
            return;
        }
        self.has_last_profile = profile.at_exit;
        let memory = Box::new(profile);
        let journal = self.journal.get_or_insert_with(Journal::new);
        if memory.at_exit {
            journal.write(Event::Memory {
                memory: memory.clone(),
            });
            journal.remove_latest();
            output::print(|style| memory.text(std::process::id(), style));
        } else if let Err(why) = journal.replace_latest(Event::Memory { memory }) {
            self.warn(format!("cannot store what the process holds: {why}"));
        }
    }

    pub fn store_totals(&mut self) {
        let totals = counters::totals();
        if !totals.is_zero() {
            if !std::mem::replace(&mut self.has_checked, true) {
                required::satisfy();
            }
            if self.simulated != self.stored_simulation {
                self.stored_simulation.clone_from(&self.simulated);
                self.simulated
                    .clone()
                    .into_iter()
                    .for_each(|gpu| self.store(Event::Simulated { gpu }));
            }
            let options = sensitivity::of(crate::options::get());
            if options != self.options {
                self.options.clone_from(&options);
                self.store(Event::Options { options });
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

    pub fn defer(&mut self, scope: ScopeId, buffers: &[Described]) {
        if let Some(scope) = self
            .scopes
            .get(&scope)
            .filter(|scope| !scope.name.is_empty())
        {
            let keys = buffers
                .iter()
                .map(|buffer| (buffer.allocated.stack, buffer.span.start));
            self.deferred
                .extend(keys.map(|key| (key, scope.name.clone())));
        }
    }

    pub fn left_by(&self, buffer: &Described) -> Option<String> {
        self.deferred
            .get(&(buffer.allocated.stack, buffer.span.start))
            .cloned()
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
            simulated,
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
            simulated,
            said,
            scopes,
            ..Self::default()
        };
    }

    /// Gives the final counts. Returns whether there was a finding.
    pub fn close(&mut self, leak_check: bool) -> bool {
        if !std::mem::replace(&mut self.closed, true) {
            for (id, printed) in self.printed.clone().into_iter().enumerate() {
                let Printed {
                    headline,
                    count,
                    most_leaked,
                } = printed;
                if count > 1 {
                    self.store(Event::Repeat {
                        id,
                        count,
                        scope: None,
                        leaked_bytes: most_leaked,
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
