//! Reads report files, and adds up what they say.
//!
//! Files are read a line at a time. Memory follows the number of distinct findings.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use serde::Deserialize;

pub use super::bugs::Bug;
use super::bugs::Findings;
use super::memory::Profile;
use super::record::{Event, Finding, Process, Record, Totals, VERSION};
use super::suppressions::Suppressions;
use crate::options::sensitivity::Sensitivity;

/// Far above any record. It keeps a core dump in the folder from being read as one line.
const LONGEST_LINE: u64 = 64 << 20;

/// Everything that a set of report files says.
#[derive(Default)]
pub struct Merged {
    /// Errors first, then leaks from the largest down.
    pub bugs: Vec<Bug>,
    /// Those that rules for their fingerprints hid in each process.
    hidden: Vec<Bug>,
    pub processes: Vec<Run>,
    pub warnings: BTreeSet<String>,
    pub pools: BTreeSet<String>,
    /// One of them was on in spite of `pools=off`.
    pub has_unwanted_pool: bool,
    pub limits: BTreeSet<String>,
    /// The programs that were started with no devsan in their environment.
    pub unchecked: BTreeSet<String>,
    /// The programs that were still running when the launcher stopped waiting for them.
    pub still_running: Vec<String>,
    /// The runtimes whose GPUs were simulated.
    pub simulated: BTreeSet<String>,
    /// How many findings each rule hid.
    pub suppressed: BTreeMap<String, u64>,
    /// What could not be read, and why.
    pub skipped: Vec<String>,
}

/// What became of one process.
#[derive(Default)]
pub struct Run {
    pub process: Process,
    pub totals: Totals,
    /// If not, it was killed, crashed or still runs, and `totals` is a lower bound.
    pub ended: bool,
    pub leak_check: bool,
    pub options: Sensitivity,
    pub memory: Option<Box<Profile>>,
    /// What it said when it ran out of memory, if it did.
    pub shortage: Vec<String>,
    /// By the finding's id: its index in the merger's sites, and its count so far.
    findings: HashMap<usize, (usize, u64)>,
    suppressed: HashMap<String, u64>,
}

impl Merged {
    /// Each process has had all the rules to itself, so one rule may have hidden two bugs. This shares
    /// them out again, and brings back the bugs that get none. Returns those.
    pub fn share_rules(&mut self, mut rules: Suppressions) -> &[Bug] {
        let names: HashSet<_> = rules.rules().iter().map(ToString::to_string).collect();
        let mut again = Self {
            bugs: std::mem::take(&mut self.hidden),
            ..Self::default()
        };
        again.bugs.retain(|bug| {
            bug.finding
                .hidden_by
                .as_ref()
                .is_some_and(|rule| names.contains(rule))
        });
        again.suppress(&mut rules);
        for bug in &mut again.bugs {
            let count = bug
                .finding
                .hidden_by
                .take()
                .and_then(|rule| self.suppressed.get_mut(&rule));
            count
                .into_iter()
                .for_each(|count| *count = count.saturating_sub(bug.processes.len() as u64));
        }
        let shown = self.bugs.len();
        self.bugs.extend(again.bugs);
        &self.bugs[shown..]
    }

    /// Hides bugs after the fact.
    pub fn suppress(&mut self, rules: &mut Suppressions) {
        self.bugs.retain_mut(|bug| {
            let mut used = BTreeSet::new();
            let mut is_hidden = |finding: &Finding| {
                let rule = rules.claim_for(finding, bug.most_leaked, &bug.processes);
                rule.map(|rule| used.insert(rule.to_string())).is_some()
            };
            let is_first_hidden = is_hidden(&bug.finding)
                || !bug.echoes.is_empty() && bug.echoes.values().all(&mut is_hidden);
            bug.other_buffers.retain(|_, other| !is_hidden(other));
            for rule in used {
                let count = self.suppressed.entry(rule).or_default();
                *count = count.saturating_add(bug.processes.len() as u64);
            }
            let show = |(_, next)| bug.finding = bug.finding.with_buffer_of(next);
            !is_first_hidden || bug.other_buffers.pop_first().map(show).is_some()
        });
    }

    /// The processes that have a profile, from the highest peak down.
    pub fn profiles(&self) -> Vec<(&Run, &Profile)> {
        let runs = self.processes.iter();
        let mut all: Vec<_> = runs
            .filter_map(|run| Some((run, run.memory.as_deref()?)))
            .collect();
        all.sort_by_key(|(_, profile)| {
            Reverse(profile.devices.iter().map(|device| device.peak.bytes).max())
        });
        all
    }

    pub fn totals(&self) -> Totals {
        let totals = self.processes.iter().map(|run| run.totals);
        totals.fold(Totals::default(), |sum, next| {
            sum.combine(next, u64::saturating_add)
        })
    }
}

#[derive(Default)]
pub struct Merger {
    merged: Merged,
    by_token: HashMap<String, usize>,
    shown: Findings,
    hidden: Findings,
}

impl Merger {
    /// Adds a file. What is damaged or foreign is noted and skipped; only a newer format is an error.
    pub fn read_file(&mut self, path: &Path) -> io::Result<()> {
        let name = path.display().to_string();
        match File::open(path) {
            Ok(file) => return self.read(&name, BufReader::new(file)),
            Err(why) => self.skip(&name, why),
        }
        Ok(())
    }

    /// Adds a file whose records have also come another way, so that damage to it loses nothing.
    pub fn read_copy(&mut self, path: &Path) -> io::Result<()> {
        let skipped = self.merged.skipped.len();
        self.read_file(path)
            .map(|()| self.merged.skipped.truncate(skipped))
    }

    /// What has been read of the process with this token.
    pub fn run(&self, token: &str) -> Option<&Run> {
        Some(&self.merged.processes[*self.by_token.get(token)?])
    }

    pub fn unfinished(&self) -> impl Iterator<Item = &Process> {
        let runs = self.merged.processes.iter().filter(|run| !run.ended);
        runs.map(|run| &run.process)
    }

    pub fn read(&mut self, name: &str, mut input: impl BufRead) -> io::Result<()> {
        let mut buffer = Vec::new();
        let mut ours = false;
        for number in 1_u64.. {
            buffer.clear();
            match input
                .by_ref()
                .take(LONGEST_LINE)
                .read_until(b'\n', &mut buffer)
            {
                // As a full disk leaves it.
                Ok(0) if number == 1 => self.skip(name, "empty"),
                Ok(0) => break,
                Ok(_) => {}
                Err(why) => {
                    self.skip(name, why);
                    break;
                }
            }
            let line = buffer
                .strip_prefix("\u{feff}".as_bytes())
                .unwrap_or(&buffer)
                .trim_ascii();
            if line.is_empty() {
                continue;
            }
            let record = serde_json::from_slice::<Record>(line).ok();
            let version = record
                .as_ref()
                .map(|record| record.devsan)
                .or_else(|| version_of(line));
            if let Some(version) = version.filter(|&version| version > VERSION) {
                return Err(io::Error::other(format!(
                    "{name}:{number}: report format {version} is newer than format {VERSION}, \
                     which this devsan reads; upgrade devsan"
                )));
            }
            ours |= version.is_some() || line.starts_with(br#"{"devsan":"#);
            match record {
                Some(record) => self.add(record),
                None if !ours => {
                    self.skip(name, "not a devsan report");
                    break;
                }
                None if buffer.ends_with(b"\n") => {
                    self.skip(&format!("{name}:{number}"), "damaged line")
                }
                None => self.skip(&format!("{name}:{number}"), "the last line is cut off"),
            }
        }
        Ok(())
    }

    pub fn skip(&mut self, what: &str, why: impl std::fmt::Display) {
        self.merged.skipped.push(format!("{what}: {why}"));
    }

    fn add(&mut self, Record { process, event, .. }: Record) {
        if let Event::Unchecked = event {
            self.merged.unchecked.insert(process.program);
            return;
        }
        let runs = &mut self.merged.processes;
        let index = *self
            .by_token
            .entry(process.token.clone())
            .or_insert_with(|| {
                runs.push(Run {
                    process,
                    ..Run::default()
                });
                runs.len() - 1
            });
        let run = &mut runs[index];
        match event {
            Event::Finding { id, .. } if run.findings.contains_key(&id) => {}
            Event::Finding { id, finding } => {
                let site = self.shown.add(*finding, index);
                self.merged.processes[index].findings.insert(id, (site, 1));
            }
            Event::Repeat {
                id,
                count,
                scope,
                leaked_bytes,
            } => {
                if let Some((site, known)) = run.findings.get_mut(&id) {
                    let site = &mut self.shown.sites[*site];
                    raise(known, count, &mut site.count);
                    site.scopes.extend(scope);
                    site.most_leaked = site.most_leaked.max(leaked_bytes);
                }
            }
            Event::OtherBuffer { id, finding } => {
                if let Some(&(site, _)) = run.findings.get(&id) {
                    self.shown.sites[site].meet(*finding);
                }
            }
            Event::Echo { id, finding } => {
                if let Some(&(site, _)) = run.findings.get(&id) {
                    self.shown.sites[site]
                        .echoes
                        .insert(finding.fingerprint_v2.clone(), *finding);
                }
            }
            Event::Suppressed { rule, count } => {
                let total = self.merged.suppressed.entry(rule.clone()).or_default();
                raise(run.suppressed.entry(rule).or_default(), count, total);
            }
            Event::Hidden { finding } => _ = self.hidden.add(*finding, index),
            Event::Options { options } => run.options = options,
            Event::Warning { message } => _ = self.merged.warnings.insert(message),
            Event::Simulated { gpu } => _ = self.merged.simulated.insert(gpu),
            Event::Limit { message } => _ = self.merged.limits.insert(message),
            Event::Pool {
                message,
                is_unwanted,
            } => {
                self.merged.pools.insert(message);
                self.merged.has_unwanted_pool |= is_unwanted;
            }
            Event::Totals(totals) => run.totals = run.totals.combine(totals, u64::max),
            Event::Memory { memory } => {
                let both = run.memory.take().into_iter().chain([memory]);
                run.memory = both.max_by_key(|profile| (profile.at_exit, profile.time));
            }
            Event::Shortage { lines } => run.shortage = lines,
            Event::End { leak_check } => (run.ended, run.leak_check) = (true, leak_check),
            Event::Unchecked | Event::Unknown => {}
        }
    }

    pub fn finish(self) -> Merged {
        Merged {
            bugs: self.shown.into_bugs(),
            hidden: self.hidden.into_bugs(),
            ..self.merged
        }
    }
}

/// Brings one process's running count up to `count`, and the `total` of all processes with it.
fn raise(known: &mut u64, count: u64, total: &mut u64) {
    *total = total.saturating_add(count.saturating_sub(*known));
    *known = count.max(*known);
}

/// The version of a line whose other fields mean nothing to us.
fn version_of(line: &[u8]) -> Option<u32> {
    #[derive(Deserialize)]
    struct Versioned {
        devsan: u32,
    }
    let object = line.starts_with(b"{").then_some(line)?;
    serde_json::from_slice::<Versioned>(object)
        .ok()
        .map(|line| line.devsan)
}
