//! Suppression files: one `kind:pattern` a line, as in LeakSanitizer.

use std::collections::HashMap;
use std::path::Path;

use devsan_shadow::Kind;

use super::fingerprint::{self, Position};
use super::record::{Finding, Frame};
use super::text::inert;
use crate::options::nearest;

/// Begins a pattern that names one bug.
pub const FINGERPRINT: &str = "fingerprint=";

pub const ANY_KIND: &str = "*";

#[derive(Debug, Default)]
pub struct Suppressions {
    rules: Vec<Rule>,
    /// Indices into `rules`, like those in `baseline`.
    globs: Vec<usize>,
    baseline: HashMap<String, Known>,
}

#[derive(Debug)]
pub struct Rule {
    pub line: usize,
    kind: &'static str,
    pattern: String,
}

/// The rules for one fingerprint. Each hides the findings of one source position, so a second
/// such bug in the same function is still reported.
#[derive(Debug, Default)]
struct Known {
    rules: Vec<usize>,
    /// The positions that have taken a rule, each also in words.
    claimed: Vec<(Position, String)>,
}

impl Suppressions {
    /// The error names the file and the line.
    pub fn load(path: &Path) -> Result<Self, String> {
        let name = path.display();
        let bytes =
            std::fs::read(path).map_err(|why| format!("cannot read suppressions {name}: {why}"))?;
        Self::parse(&bytes).map_err(|why| inert(&format!("{name}:{why}")))
    }

    /// The error begins with the line's number.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let mut all = Self::default();
        for (text, line) in decode(bytes)
            .replace("\r\n", "\n")
            .split(['\n', '\r'])
            .zip(1..)
        {
            let text = without_comment(trim(text));
            if !text.is_empty() {
                Rule::parse(text, line)
                    .and_then(|rule| all.add(rule))
                    .map_err(|why| format!("{line}: {why}"))?;
            }
        }
        Ok(all)
    }

    fn add(&mut self, mut rule: Rule) -> Result<(), String> {
        let index = self.rules.len();
        let key = rule.pattern.split_once('=');
        match key.filter(|(key, _)| trim(key).eq_ignore_ascii_case("fingerprint")) {
            None => self.globs.push(index),
            Some((_, name)) => {
                let name = trim(name).to_ascii_lowercase();
                let (hash, ordinal) = name.split_once('-').unwrap_or((&name, "1"));
                if !fingerprint::is_hash(hash) || ordinal.parse::<usize>().is_err() {
                    return Err(format!(
                        "'{name}' is no fingerprint; those have 16 hexadecimal digits"
                    ));
                }
                rule.pattern = format!("{FINGERPRINT}{name}");
                self.baseline
                    .entry(hash.into())
                    .or_default()
                    .rules
                    .push(index);
            }
        }
        self.rules.push(rule);
        Ok(())
    }

    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// The rule that hides `finding`, if one does.
    pub fn claim(&mut self, finding: &Finding) -> Option<&Rule> {
        let glob = self
            .globs
            .iter()
            .copied()
            .find(|&index| self.rules[index].matches(finding));
        let index = glob.or_else(|| {
            let known = self.baseline.get_mut(Self::hash_of(finding))?;
            let position = fingerprint::position(finding);
            let nth = known
                .claimed
                .iter()
                .position(|(claimed, _)| *claimed == position);
            let mut rules = known
                .rules
                .iter()
                .filter(|&&index| self.rules[index].covers(finding));
            let index = *rules.nth(nth.unwrap_or(known.claimed.len()))?;
            known
                .claimed
                .extend(nth.is_none().then(|| (position, call_chain(finding))));
            Some(index)
        })?;
        Some(&self.rules[index])
    }

    /// Lines for the report of a finding that is one more than its fingerprint has rules for.
    pub fn remarks(&self, finding: &Finding) -> Vec<String> {
        let known = self.baseline.get(Self::hash_of(finding));
        let others = known.iter().flat_map(|known| &known.claimed);
        let mut lines: Vec<_> = others.map(|(_, chain)| format!("    {chain}")).collect();
        if !lines.is_empty() {
            let allowed = lines.len();
            lines.insert(0, format!("The suppressions allow {allowed} with these functions. The new one may instead be:"));
        }
        lines
    }

    fn hash_of(finding: &Finding) -> &str {
        finding.fingerprint.split('-').next().unwrap_or_default()
    }
}

impl Rule {
    fn parse(text: &str, line: usize) -> Result<Self, String> {
        let (kind, pattern) = text.split_once(':').ok_or_else(|| {
            format!("expected kind:pattern, such as leak:make_weights, but found '{text}'")
        })?;
        let typed = trim(kind).to_lowercase().replace(['_', ' '], "-");
        let kinds = Kind::ALL.map(Kind::name);
        let kind = kinds
            .into_iter()
            .chain([ANY_KIND])
            .find(|&kind| kind == typed)
            .ok_or_else(|| {
                format!(
                    "unknown kind '{}'; the nearest is '{}'",
                    trim(kind),
                    nearest(&typed, kinds)
                )
            })?;
        match trim(pattern) {
            "" => Err(format!(
                "no pattern after '{kind}:'; '{kind}:*' hides every such finding"
            )),
            pattern => Ok(Self {
                line,
                kind,
                pattern: pattern.into(),
            }),
        }
    }

    fn covers(&self, finding: &Finding) -> bool {
        self.kind == ANY_KIND || self.kind == finding.kind
    }

    fn matches(&self, finding: &Finding) -> bool {
        let frames = finding.stacks().flatten();
        let mut names = frames
            .flat_map(|frame| [&frame.function, &frame.file, &frame.module])
            .flatten();
        self.covers(finding) && (self.pattern == "*" || names.any(|name| glob(&self.pattern, name)))
    }
}

/// The rule in its one clean spelling, by which report files name it.
impl std::fmt::Display for Rule {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}:{}", self.kind, self.pattern)
    }
}

/// `callee:LINE < caller:LINE`.
fn call_chain(finding: &Finding) -> String {
    let call = |frame: &Frame| {
        let line = frame
            .line
            .map(|line| format!(":{line}"))
            .unwrap_or_default();
        format!("{}{line}", frame.function.as_deref().unwrap_or("?"))
    };
    finding
        .blamed()
        .into_iter()
        .map(call)
        .collect::<Vec<_>>()
        .join(" < ")
}

/// A pattern matches anywhere in `text` unless `^` or `$` anchors it; `*` is any run of characters.
fn glob(pattern: &str, text: &str) -> bool {
    let (at_start, pattern) = pattern
        .strip_prefix('^')
        .map_or((false, pattern), |rest| (true, rest));
    let (at_end, pattern) = pattern
        .strip_suffix('$')
        .map_or((false, pattern), |rest| (true, rest));
    if at_start && at_end && !pattern.contains('*') {
        return pattern == text;
    }
    let mut parts = pattern.split('*');
    let first = at_start.then(|| parts.next()).flatten().unwrap_or_default();
    let last = at_end
        .then(|| parts.next_back())
        .flatten()
        .unwrap_or_default();
    let middle = text
        .strip_prefix(first)
        .and_then(|rest| rest.strip_suffix(last));
    middle
        .and_then(|middle| parts.try_fold(middle, |rest, part| Some(rest.split_once(part)?.1)))
        .is_some()
}

/// UTF-8, or the UTF-16 that some Windows programs save.
fn decode(bytes: &[u8]) -> String {
    let unit: fn([u8; 2]) -> u16 = match bytes {
        [0xff, 0xfe, ..] | [1..=0xff, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8_lossy(bytes).into_owned(),
    };
    let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(unit).collect();
    String::from_utf16_lossy(&units)
}

/// Also drops byte-order marks, which joined files have in the middle too, and DOS's end mark.
fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}' | '\x1a'))
}

/// A `#` within a word is no comment: C++ lambdas have one in their names.
fn without_comment(text: &str) -> &str {
    let mut marks = text.match_indices('#').map(|(at, _)| &text[..at]);
    let code = marks.find(|before| before.chars().next_back().is_none_or(char::is_whitespace));
    trim(code.unwrap_or(text))
}
