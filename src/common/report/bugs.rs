//! Makes one finding of a bug that many processes met.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::fingerprint::{self, Position};
use super::record::Finding;

#[derive(Default)]
pub struct Bug {
    /// The first one read. The second bug with one fingerprint has `-2` appended to it, and so on.
    pub finding: Finding,
    /// The same with each buffer that was allocated elsewhere, by its [`fingerprint::buffer`].
    pub other_buffers: BTreeMap<(String, Position), Finding>,
    /// What other checks made of it, by their fingerprints.
    pub(super) echoes: BTreeMap<Option<String>, Finding>,
    pub count: u64,
    /// For a leak, the most that one occurrence lost.
    pub most_leaked: Option<u64>,
    /// Indices into the merged processes; never empty.
    pub processes: BTreeSet<usize>,
    /// The process that `finding` is from.
    pub witness: usize,
    pub scopes: BTreeSet<String>,
}

#[derive(Default)]
pub(super) struct Findings {
    /// Findings that agree in fingerprint and position.
    pub sites: Vec<Bug>,
    /// By both versions of the fingerprint.
    families: BTreeMap<(String, String), Family>,
}

/// The sites with one fingerprint: the same calls, made from different lines or builds.
#[derive(Default)]
struct Family {
    sites: HashMap<Position, usize>,
    builds: BTreeMap<String, BTreeSet<Position>>,
}

impl Findings {
    /// Returns the index of its site.
    pub fn add(&mut self, mut finding: Finding, process: usize) -> usize {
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

    pub fn into_bugs(self) -> Vec<Bug> {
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
        bugs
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
    pub(super) fn meet(&mut self, other: Finding) {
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
            .for_each(|finding| self.meet(finding));
        self.count = self.count.saturating_add(other.count);
        self.most_leaked = self.most_leaked.max(other.most_leaked);
        self.echoes.extend(other.echoes);
        self.processes.extend(other.processes);
        self.scopes.extend(other.scopes);
        self
    }
}
