//! Programs of many cases. With no argument one runs them all, and with the name of one it runs that with its bug.

use std::collections::BTreeSet;
use std::fs;

use super::{Outcome, repo};

pub fn cases_of(source: &str) -> Vec<String> {
    let text = fs::read_to_string(repo(source)).unwrap();
    Vec::from_iter(
        text.lines()
            .filter_map(|line| Some(line.strip_prefix("CASE(")?.split_once(')')?.0.into())),
    )
}

/// The kind and the place of each mark `//~ CASE... kind` that names `case`.
fn marked(source: &str, case: &str) -> Vec<(String, String)> {
    let (path, mut found) = (repo(source), Vec::new());
    for (number, line) in (1..).zip(fs::read_to_string(&path).unwrap().lines()) {
        let marks = line
            .split("//~ ")
            .skip(1)
            .filter_map(|mark| mark.trim_end().rsplit_once(' '));
        let own = marks.filter(|(cases, _)| cases.split(' ').any(|name| name == case));
        found.extend(own.map(|(_, kind)| (kind.into(), format!("{}:{number}", path.display()))));
    }
    found
}

impl Outcome {
    /// Every case has run, with no finding, no warning and no launch skipped.
    #[track_caller]
    pub fn assert_all_pass(&self, source: &str) -> &Self {
        let printed = Vec::from_iter(self.assert_clean().stdout.lines());
        assert!(
            cases_of(source)
                .iter()
                .all(|case| printed.contains(&&**case)),
            "{self}"
        );
        assert!(
            !self.stderr.contains("warning") && !self.stderr.contains("skipped"),
            "{self}"
        );
        self
    }

    /// The findings are just those that `sources` mark for this case, each at its line.
    #[track_caller]
    pub fn assert_finds_marked(&self, sources: &[&str], case: &str) -> &Self {
        let summaries = self
            .stderr
            .lines()
            .filter_map(|line| line.strip_prefix("SUMMARY: DevSanitizer: "));
        let found = summaries.map(|summary| {
            let (kind, place) = summary.split_once(' ').unwrap();
            (
                kind.into(),
                Vec::from_iter(place.split([':', ' ']).take(2)).join(":"),
            )
        });
        let marked = sources.iter().flat_map(|source| marked(source, case));
        assert_eq!(
            BTreeSet::from_iter(found),
            BTreeSet::from_iter(marked),
            "{case}\n{self}"
        );
        self.assert_exit(23)
    }
}
