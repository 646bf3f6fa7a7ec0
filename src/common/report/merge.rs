//! Reads report files, and makes one finding of a bug that many processes met.
//!
//! Files are read a line at a time. Memory follows the number of distinct findings.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use serde::Deserialize;

use super::fingerprint::{self, Position};
use super::memory::Profile;
use super::record::{Event, Finding, Process, Record, Totals, VERSION};
use super::suppressions::Suppressions;

/// Far above any record. It keeps a core dump in the folder from being read as one line.
const LONGEST_LINE: u64 = 64 << 20;

/// Everything that a set of report files says.
#[derive(Default)]
pub struct Merged {
    /// Errors first, then leaks from the largest down.
    pub bugs: Vec<Bug>,
    pub processes: Vec<Run>,
    pub warnings: BTreeSet<String>,
    pub pools: BTreeSet<String>,
    /// The programs that were started with no devsan in their environment.
    pub unchecked: BTreeSet<String>,
    /// Whose GPU was simulated. Only the launcher knows.
    pub simulated: Option<&'static str>,
    /// How many findings each rule hid.
    pub suppressed: BTreeMap<String, u64>,
    /// What could not be read, and why.
    pub skipped: Vec<String>,
}

#[derive(Default)]
pub struct Bug {
    /// The first one read. The second bug with one fingerprint has `-2` appended to it, and so on.
    pub finding: Finding,
    /// The same with each buffer that was allocated elsewhere, by its [`fingerprint::buffer`].
    pub other_buffers: BTreeMap<(String, Position), Finding>,
    pub count: u64,
    /// For a leak, the most that one occurrence lost.
    pub most_leaked: Option<u64>,
    /// Indices into [`Merged::processes`]; never empty.
    pub processes: BTreeSet<usize>,
    /// The process that `finding` is from.
    pub witness: usize,
    pub scopes: BTreeSet<String>,
}

/// What became of one process.
#[derive(Default)]
pub struct Run {
    pub process: Process,
    pub totals: Totals,
    /// If not, it was killed, crashed or still runs, and `totals` is a lower bound.
    pub ended: bool,
    pub leak_check: bool,
    pub memory: Option<Box<Profile>>,
    /// What it said when it ran out of memory, if it did.
    pub shortage: Vec<String>,
    /// By the finding's id: its index in [`Merger::sites`], and its count so far.
    findings: HashMap<usize, (usize, u64)>,
    suppressed: HashMap<String, u64>,
}

impl Merged {
    /// Hides bugs after the fact.
    pub fn suppress(&mut self, rules: &mut Suppressions) {
        self.bugs.retain_mut(|bug| {
            let mut used = BTreeSet::new();
            let mut is_hidden = |finding: &Finding| {
                let rule = rules.claim_for(finding, bug.most_leaked, &bug.processes);
                rule.map(|rule| used.insert(rule.to_string())).is_some()
            };
            let is_first_hidden = is_hidden(&bug.finding);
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
        all.sort_by_key(|(_, it)| Reverse(it.devices.iter().map(|it| it.peak.bytes).max()));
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
    /// Findings that agree in fingerprint and position.
    sites: Vec<Bug>,
    /// By both versions of the fingerprint.
    families: BTreeMap<(String, String), Family>,
}

/// The sites with one fingerprint: the same calls, made from different lines or builds.
#[derive(Default)]
struct Family {
    sites: HashMap<Position, usize>,
    builds: BTreeMap<String, BTreeSet<Position>>,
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
                let site = self.add_finding(*finding, index);
                self.merged.processes[index].findings.insert(id, (site, 1));
            }
            Event::Repeat {
                id,
                count,
                scope,
                leaked_bytes,
            } => {
                if let Some((site, known)) = run.findings.get_mut(&id) {
                    let site = &mut self.sites[*site];
                    raise(known, count, &mut site.count);
                    site.scopes.extend(scope);
                    site.most_leaked = site.most_leaked.max(leaked_bytes);
                }
            }
            Event::OtherBuffer { id, finding } => {
                if let Some(&(site, _)) = run.findings.get(&id) {
                    self.sites[site].meet(*finding);
                }
            }
            Event::Suppressed { rule, count } => {
                let total = self.merged.suppressed.entry(rule.clone()).or_default();
                raise(run.suppressed.entry(rule).or_default(), count, total);
            }
            Event::Warning { message } => _ = self.merged.warnings.insert(message),
            Event::Pool { message } => _ = self.merged.pools.insert(message),
            Event::Totals(totals) => run.totals = run.totals.combine(totals, u64::max),
            Event::Memory { memory } => {
                let both = run.memory.take().into_iter().chain([memory]);
                run.memory = both.max_by_key(|it| (it.at_exit, it.time));
            }
            Event::Shortage { lines } => run.shortage = lines,
            Event::End { leak_check } => (run.ended, run.leak_check) = (true, leak_check),
            Event::Unchecked | Event::Unknown => {}
        }
    }

    fn add_finding(&mut self, mut finding: Finding, process: usize) -> usize {
        // A damaged one would make a suppression file that cannot be loaded.
        if !fingerprint::is_hash(&finding.fingerprint) {
            finding.fingerprint = fingerprint::of(&finding);
        }
        finding
            .fingerprint_v2
            .take_if(|name| !fingerprint::is_hash(name));
        let v2 = finding
            .fingerprint_v2
            .clone()
            .unwrap_or_else(|| fingerprint::v2(&finding));
        let position = fingerprint::position(&finding);
        let (scope, leaked) = (finding.scope.clone(), finding.leaked_bytes);
        let family = self
            .families
            .entry((finding.fingerprint.clone(), v2))
            .or_default();
        family
            .builds
            .entry(finding.build.clone())
            .or_default()
            .insert(position.clone());
        let index = *family.sites.entry(position).or_insert(self.sites.len());
        match self.sites.get_mut(index) {
            Some(site) => site.meet(finding),
            None => self.sites.push(Bug {
                finding,
                witness: process,
                ..Bug::default()
            }),
        }
        let site = &mut self.sites[index];
        site.count = site.count.saturating_add(1);
        site.most_leaked = site.most_leaked.max(leaked);
        site.processes.insert(process);
        site.scopes.extend(scope);
        index
    }

    pub fn finish(self) -> Merged {
        let mut sites: Vec<_> = self.sites.into_iter().map(Some).collect();
        let mut bugs = Vec::new();
        let mut seen = HashMap::new();
        let mut number = |name: &mut String| {
            let ordinal: &mut u64 = seen.entry(name.clone()).or_default();
            *ordinal += 1;
            if *ordinal > 1 {
                *name += &format!("-{ordinal}");
            }
        };
        // Ordinals go in source order.
        let mut families: Vec<_> = self.families.values().collect();
        families.sort_by_key(|family| family.sites.keys().min());
        for family in families {
            for members in family.bugs() {
                let members = members.into_iter().filter_map(|index| sites[index].take());
                bugs.extend(members.reduce(Bug::absorb).map(|mut bug| {
                    number(&mut bug.finding.fingerprint);
                    bug.finding.fingerprint_v2.iter_mut().for_each(&mut number);
                    bug
                }));
            }
        }
        bugs.sort_by_cached_key(|Bug { finding, .. }| {
            let place = finding.site().map(|frame| (frame.file.clone(), frame.line));
            (
                finding.leaked_bytes.map(Reverse),
                place,
                finding.fingerprint.clone(),
            )
        });
        Merged {
            bugs,
            ..self.merged
        }
    }
}

impl Family {
    /// Groups the sites into bugs. Two lines of one build are two bugs. A line that only another
    /// build has is taken for one of those, moved: the first for the first, and so on.
    fn bugs(&self) -> Vec<Vec<usize>> {
        let mut builds: Vec<_> = self.builds.values().collect();
        builds.sort_by_key(|positions| Reverse(positions.len()));
        let mut bugs: Vec<Vec<usize>> = Vec::new();
        let mut ordinals = HashMap::new();
        for positions in builds {
            let taken: HashSet<usize> = positions
                .iter()
                .filter_map(|position| ordinals.get(position).copied())
                .collect();
            let moved: Vec<_> = positions
                .iter()
                .filter(|new| !ordinals.contains_key(new))
                .collect();
            let free = (0..).filter(|ordinal| !taken.contains(ordinal));
            for (position, ordinal) in moved.into_iter().zip(free) {
                ordinals.insert(position, ordinal);
                bugs.resize_with(bugs.len().max(ordinal + 1), Vec::new);
                bugs[ordinal].push(self.sites[position]);
            }
        }
        bugs
    }
}

impl Bug {
    /// Keeps another occurrence if its buffer is new. Lines cannot be compared between builds.
    fn meet(&mut self, other: Finding) {
        let Some((first, new)) =
            fingerprint::buffer(&self.finding).zip(fingerprint::buffer(&other))
        else {
            return;
        };
        let has_name = |known: &(String, Position)| known.0 == new.0;
        let is_moved = other.build != self.finding.build
            && (has_name(&first) || self.other_buffers.keys().any(has_name));
        if new != first && !is_moved {
            let other = self.finding.with_buffer_of(other);
            self.other_buffers.entry(new).or_insert(other);
        }
    }

    fn absorb(mut self, other: Self) -> Self {
        self.meet(other.finding);
        other
            .other_buffers
            .into_values()
            .for_each(|it| self.meet(it));
        self.count = self.count.saturating_add(other.count);
        self.most_leaked = self.most_leaked.max(other.most_leaked);
        self.processes.extend(other.processes);
        self.scopes.extend(other.scopes);
        self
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
