//! Suppression files: one `kind:pattern` a line, as in LeakSanitizer.

use std::collections::HashMap;
use std::path::Path;

use devsan_shadow::Kind;

use super::fingerprint::{self, Position, V2};
use super::record::{Finding, Frame};
use super::text::inert;
use crate::options::nearest;

/// Begins a pattern that names one bug.
pub const FINGERPRINT: &str = "fingerprint=";

/// Follows the fingerprint of a leak, and precedes the most bytes that the rule hides.
pub const MAX_BYTES: &str = "max_bytes=";

/// Begins a pattern for the names of kernels.
const KERNEL: &str = "kernel=";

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
    /// A larger leak is not the one that was known.
    max_bytes: Option<u64>,
}

/// The rules for one fingerprint. Each hides the findings of one source position, so a second
/// such bug in the same function is still reported.
#[derive(Debug, Default)]
struct Known {
    rules: Vec<usize>,
    claims: Vec<Claim>,
}

/// A position that has taken a rule.
#[derive(Debug)]
struct Claim {
    position: Position,
    rule: usize,
    /// The position in words.
    calls: String,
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
        for (text, line) in lines(bytes).iter().zip(1..) {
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
        match key.map(|(key, value)| (trim(key).to_ascii_lowercase(), trim(value))) {
            Some((key, value)) if key == "fingerprint" => {
                let (name, max_bytes) = split_limit(&value.to_ascii_lowercase())?;
                let (family, ordinal) = name.split_once('-').unwrap_or((&name, "1"));
                let hash = family.strip_prefix(V2).unwrap_or(family);
                if !fingerprint::is_hash(hash) || ordinal.parse::<usize>().is_err() {
                    return Err(format!(
                        "'{name}' is no fingerprint; those have 16 hexadecimal digits"
                    ));
                }
                rule.pattern = format!("{FINGERPRINT}{name}");
                rule.max_bytes = max_bytes;
                let known = self.baseline.entry(family.into()).or_default();
                known.rules.push(index);
            }
            Some((key, "")) if key == "kernel" => {
                return Err(format!("no pattern after '{KERNEL}'"));
            }
            Some((key, value)) if key == "kernel" => {
                rule.pattern = format!("{KERNEL}{value}");
                self.globs.push(index);
            }
            _ => self.globs.push(index),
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
            families(finding)
                .find_map(|family| self.baseline.get_mut(&family)?.claim(&self.rules, finding))
        })?;
        Some(&self.rules[index])
    }

    /// Lines for the report of a finding that has rules for its fingerprint, and yet is not hidden.
    pub fn remarks(&self, finding: &Finding) -> Vec<String> {
        let Some(known) = families(finding).find_map(|family| self.baseline.get(&family)) else {
            return Vec::new();
        };
        let position = fingerprint::position(finding);
        let others = known
            .claims
            .iter()
            .filter(|claim| claim.position != position);
        let mut lines: Vec<_> = others.map(|claim| format!("    {}", claim.calls)).collect();
        if !lines.is_empty() {
            let allowed = lines.len();
            lines.insert(0, format!("The suppressions allow {allowed} with these functions. The new one may instead be:"));
        }
        let rules = known.rules.iter().map(|&index| &self.rules[index]);
        let outgrown = rules.filter(|rule| !rule.has_room_for(finding));
        lines.extend(outgrown.map(|rule| format!("This leak has outgrown the rule {rule}")));
        lines
    }
}

/// The keys of [`Suppressions::baseline`] for a finding, the newest version first.
fn families(finding: &Finding) -> impl Iterator<Item = String> {
    let names = [
        (V2, finding.fingerprint_v2.as_ref()),
        ("", Some(&finding.fingerprint)),
    ];
    names
        .into_iter()
        .filter_map(|(version, name)| Some(format!("{version}{}", name?.split('-').next()?)))
}

/// `NAME max_bytes=N` in its two parts.
fn split_limit(text: &str) -> Result<(String, Option<u64>), String> {
    let Some((name, limit)) = text.split_once(char::is_whitespace) else {
        return Ok((text.into(), None));
    };
    let pair = limit
        .split_once('=')
        .filter(|(key, _)| trim(key) == "max_bytes");
    match pair.and_then(|(_, bytes)| trim(bytes).parse().ok()) {
        Some(bytes) => Ok((name.into(), Some(bytes))),
        None => Err(format!(
            "expected {MAX_BYTES}N after the fingerprint, but found '{}'",
            trim(limit)
        )),
    }
}

impl Known {
    /// Takes the tightest free rule that fits, so that the order of findings does not matter.
    fn claim(&mut self, rules: &[Rule], finding: &Finding) -> Option<usize> {
        let position = fingerprint::position(finding);
        let is_free = |index| {
            let mut claims = self.claims.iter();
            claims.all(|claim| claim.rule != index || claim.position == position)
        };
        let fits =
            |&index: &usize| rules[index].covers(finding) && rules[index].has_room_for(finding);
        let own = self.claims.iter().find(|claim| claim.position == position);
        if let Some(rule) = own.map(|claim| claim.rule).filter(fits) {
            return Some(rule);
        }
        let free = self.rules.iter().copied().filter(|&index| is_free(index));
        let rule = free
            .filter(fits)
            .min_by_key(|&index| rules[index].max_bytes.unwrap_or(u64::MAX))?;
        self.claims.retain(|claim| claim.position != position);
        self.claims.push(Claim {
            position,
            rule,
            calls: call_chain(finding),
        });
        Some(rule)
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
                max_bytes: None,
            }),
        }
    }

    fn covers(&self, finding: &Finding) -> bool {
        self.kind == ANY_KIND || self.kind == finding.kind
    }

    fn has_room_for(&self, finding: &Finding) -> bool {
        let sizes = finding.leaked_bytes.zip(self.max_bytes);
        sizes.is_none_or(|(leaked, most)| leaked <= most)
    }

    /// The fingerprint that the rule names, with its version and ordinal.
    pub fn fingerprint(&self) -> Option<&str> {
        self.pattern.strip_prefix(FINGERPRINT)
    }

    fn matches(&self, finding: &Finding) -> bool {
        let mut names = finding.stacks().flatten().flat_map(Frame::names);
        self.covers(finding)
            && match self.pattern.strip_prefix(KERNEL) {
                Some(pattern) => finding.kernels.iter().any(|name| glob(pattern, name)),
                None => self.pattern == "*" || names.any(|name| glob(&self.pattern, name)),
            }
    }
}

/// The rule in its one clean spelling, by which report files name it.
impl std::fmt::Display for Rule {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}:{}", self.kind, self.pattern)?;
        let limit = |bytes| write!(out, " {MAX_BYTES}{bytes}");
        self.max_bytes.map_or(Ok(()), limit)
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
pub fn glob(pattern: &str, text: &str) -> bool {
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

/// The lines of a file, as rules number them.
pub fn lines(bytes: &[u8]) -> Vec<String> {
    let text = decode(bytes).replace("\r\n", "\n");
    text.split_terminator(['\n', '\r'])
        .map(Into::into)
        .collect()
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
