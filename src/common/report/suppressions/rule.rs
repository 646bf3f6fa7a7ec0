//! One line of a suppression file.

use std::fmt;

use devsan_shadow::Kind;

use super::{glob, trim};
use crate::options::nearest;
use crate::report::fingerprint::{self, V2};
use crate::report::record::{Finding, Frame};

const ANY_KIND: &str = "*";

/// Begins a pattern that names one bug.
const FINGERPRINT: &str = "fingerprint=";
/// Begins a pattern for the names of kernels.
const KERNEL: &str = "kernel=";
pub(super) const ANY_TEST: &str = "any_test=";

#[derive(Clone, Debug, Default)]
pub struct Rule {
    pub line: usize,
    pub kind: &'static str,
    pattern: String,
    /// See [`fingerprint::buffer`]. The same call with another buffer is not the known bug.
    pub buffer: Option<String>,
    /// See [`fingerprint::any_test`].
    pub any_test: Option<String>,
    /// A larger leak is not the one that was known.
    pub max_bytes: Option<u64>,
    /// See [`Finding::call`]. A fingerprint has only the callers.
    pub call: Option<String>,
    /// The [options](crate::options::sensitivity::for_kind) that found the bug. They decide only whether
    /// a refresh may drop the rule.
    pub found_with: Option<String>,
}

impl Rule {
    pub fn for_fingerprint(kind: &str, name: &str) -> Self {
        let mut known = Kind::ALL.into_iter().map(Kind::name);
        Self {
            // A rule cannot name a kind that only a later release knows.
            kind: known.find(|&name| name == kind).unwrap_or(ANY_KIND),
            pattern: format!("{FINGERPRINT}{name}"),
            ..Self::default()
        }
    }

    pub(super) fn parse(text: &str, line: usize) -> Result<Self, String> {
        let (kind, pattern) = text.split_once(':').ok_or_else(|| {
            format!("expected kind:pattern, such as leak:make_weights, but found '{text}'")
        })?;
        let typed = trim(kind).to_lowercase().replace(['_', ' '], "-");
        let kinds = Kind::ALL.map(Kind::name);
        let known = kinds
            .into_iter()
            .chain([ANY_KIND])
            .find(|&name| name == typed);
        let kind = known.ok_or_else(|| {
            let nearest = nearest(&typed, kinds);
            format!("unknown kind '{}'; the nearest is '{nearest}'", trim(kind))
        })?;
        let mut rule = Self {
            line,
            kind,
            ..Self::default()
        };
        let (key, value) = pattern.split_once('=').unwrap_or_default();
        match (&*trim(key).to_ascii_lowercase(), trim(value)) {
            ("fingerprint", value) => rule.parse_fingerprint(value)?,
            ("kernel", "") => return Err(format!("no pattern after '{KERNEL}'")),
            ("kernel", value) => rule.pattern = format!("{KERNEL}{value}"),
            _ => rule.pattern = trim(pattern).into(),
        }
        if rule.pattern.is_empty() {
            return Err(format!(
                "no pattern after '{kind}:'; '{kind}:*' hides every such finding"
            ));
        }
        Ok(rule)
    }

    /// `NAME`, and any `key=value` after it.
    fn parse_fingerprint(&mut self, text: &str) -> Result<(), String> {
        let text = text.split('=').map(trim).collect::<Vec<_>>().join("=");
        let mut words = text.split_whitespace();
        let name = &words.next().unwrap_or_default().to_ascii_lowercase();
        let (family, ordinal) = name.split_once('-').unwrap_or((name, "1"));
        let hash = family.strip_prefix(V2).unwrap_or(family);
        if !fingerprint::is_hash(hash) || ordinal.parse::<usize>().is_err() {
            return Err(format!(
                "'{name}' is no fingerprint; those have 16 hexadecimal digits"
            ));
        }
        self.pattern = format!("{FINGERPRINT}{name}");
        for word in words {
            let (key, spelled) = word.split_once('=').unwrap_or_default();
            let value = &spelled.to_ascii_lowercase();
            match (&*key.to_ascii_lowercase(), value.parse()) {
                ("call", _) if !value.is_empty() => self.call = Some(spelled.into()),
                ("found_with", _) if !value.is_empty() => self.found_with = Some(value.into()),
                ("max_bytes", Ok(bytes)) => self.max_bytes = Some(bytes),
                ("buffer", _) if fingerprint::is_hash(value) => self.buffer = Some(value.into()),
                ("any_test", _) if fingerprint::is_hash(value) => {
                    self.any_test = Some(value.into())
                }
                _ => {
                    return Err(format!(
                        "expected max_bytes=N, buffer=HASH, any_test=HASH, call=NAME or found_with=OPTIONS after the fingerprint, but found '{word}'"
                    ));
                }
            }
        }
        Ok(())
    }

    /// The fingerprint that the rule names, with its version and ordinal.
    pub fn fingerprint(&self) -> Option<&str> {
        self.pattern.strip_prefix(FINGERPRINT)
    }

    /// Whether the rule names the finding's own fingerprint, and not that of another test with its cache.
    pub fn names(&self, finding: &Finding) -> bool {
        let hash = self
            .fingerprint()
            .and_then(|name| name.trim_start_matches(V2).split('-').next());
        hash.is_some_and(|hash| {
            finding.fingerprint == hash || finding.fingerprint_v2.as_deref() == Some(hash)
        })
    }

    pub(super) fn covers(&self, finding: &Finding) -> bool {
        self.kind == ANY_KIND || self.kind == finding.kind
    }

    /// A finding that an earlier release stored names no call, and fits any.
    pub(super) fn allows_call_of(&self, finding: &Finding) -> bool {
        let calls = self.call.as_ref().zip(finding.call.as_ref());
        calls.is_none_or(|(known, made)| known.eq_ignore_ascii_case(made))
    }

    pub(super) fn has_room_for(&self, leaked_bytes: Option<u64>) -> bool {
        let sizes = leaked_bytes.zip(self.max_bytes);
        sizes.is_none_or(|(leaked, most)| leaked <= most)
    }

    /// Orders rules by how much they could hide.
    pub(super) fn looseness(&self) -> impl Ord + use<> {
        (
            self.buffer.is_none(),
            self.call.is_none(),
            self.max_bytes.unwrap_or(u64::MAX),
        )
    }

    /// For a rule that names no fingerprint.
    pub(super) fn matches(&self, finding: &Finding) -> bool {
        let mut names = finding.stacks().flatten().flat_map(Frame::names);
        self.covers(finding)
            && match self.pattern.strip_prefix(KERNEL) {
                Some(pattern) => finding.kernels.iter().any(|name| glob(pattern, name)),
                None => self.pattern == "*" || names.any(|name| glob(&self.pattern, name)),
            }
    }
}

/// The rule in its one clean spelling, by which report files name it.
impl fmt::Display for Rule {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.kind, self.pattern)?;
        let limit = self.max_bytes.map(|bytes| bytes.to_string());
        let extras = [
            ("call=", &self.call),
            ("buffer=", &self.buffer),
            (ANY_TEST, &self.any_test),
            ("max_bytes=", &limit),
            ("found_with=", &self.found_with),
        ];
        extras.into_iter().try_for_each(|(key, value)| {
            value
                .iter()
                .try_for_each(|value| write!(out, " {key}{value}"))
        })
    }
}
