//! Suppression files: one `kind:pattern` a line, as in LeakSanitizer.

mod claims;
mod rule;

use std::collections::BTreeSet;
use std::path::Path;

use devsan_shadow::Kind;

use self::claims::{Claims, Sighting};
pub use self::rule::Rule;
use super::record::Finding;
use super::text::inert;

#[derive(Debug, Default)]
pub struct Suppressions {
    rules: Vec<Rule>,
    /// The indices of the rules that name no fingerprint.
    globs: Vec<usize>,
    claims: Claims,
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
                all.add(Rule::parse(text, line).map_err(|why| format!("{line}: {why}"))?);
            }
        }
        Ok(all)
    }

    fn add(&mut self, rule: Rule) {
        match rule.fingerprint() {
            Some(_) => self.claims.offer(self.rules.len(), &rule),
            None => self.globs.push(self.rules.len()),
        }
        self.rules.push(rule);
    }

    /// A copy in which no finding has taken a rule.
    pub fn unclaimed(&self) -> Self {
        let mut copy = Self::default();
        self.rules.iter().for_each(|rule| copy.add(rule.clone()));
        copy
    }

    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// Whether a rule may name a kernel's bug by what a redzone made of it.
    pub fn may_name_echoes(&self) -> bool {
        let kinds = [
            Kind::BufferOverflow,
            Kind::BufferUnderflow,
            Kind::UseAfterFree,
        ]
        .map(Kind::name);
        self.rules.iter().any(|rule| {
            rule.fingerprint().is_some() && rule.call.is_none() && kinds.contains(&rule.kind)
        })
    }

    /// The rule that hides a finding of this process, if one does.
    pub fn claim(&mut self, finding: &Finding) -> Option<&Rule> {
        self.claim_for(finding, finding.leaked_bytes, &[0].into())
    }

    /// The same in a fuzzer. Its inputs choose how much leaks, so no rule's limit applies.
    pub fn claim_fuzzed(&mut self, finding: &Finding) -> Option<&Rule> {
        self.claim_for(finding, None, &[0].into())
    }

    /// The same for a bug that these processes met, and that leaked at most so much.
    pub(super) fn claim_for(
        &mut self,
        finding: &Finding,
        leaked_bytes: Option<u64>,
        processes: &BTreeSet<usize>,
    ) -> Option<&Rule> {
        let mut globs = self.globs.iter().copied();
        let glob = globs.find(|&index| self.rules[index].matches(finding));
        let seen = Sighting {
            finding,
            leaked_bytes,
            processes,
        };
        let index = glob.or_else(|| self.claims.claim(&self.rules, &seen))?;
        Some(&self.rules[index])
    }

    /// Lines for the report of a finding that has rules for its fingerprint, and yet is not hidden.
    pub fn remarks(&self, finding: &Finding) -> Vec<String> {
        self.claims.remarks(&self.rules, finding)
    }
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

/// The patterns in the value of an option.
pub fn patterns(list: &str) -> impl Iterator<Item = &str> {
    list.split(',')
        .map(str::trim)
        .filter(|pattern| !pattern.is_empty())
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
