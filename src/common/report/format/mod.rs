//! The forms that merged reports can take, one file each.

pub mod baseline;
mod html;
mod json;
mod junit;
mod sarif;
pub mod summary;

use std::io::{self, Write};

use super::merge::{Bug, Merged};
use super::text::{DEBUG_INFO, LEAK_REMEDIES, Style, counted};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// As the programs printed them, each bug once
    Text,
    /// One document with every bug, process and total
    Json,
    /// One page that needs no network, with pictures of the bugs and of memory
    Html,
    /// One failure per bug
    Junit,
    /// SARIF 2.1.0: one result per bug, at the user's source line
    Sarif,
    /// Rules that hide exactly these bugs
    Suppressions,
}

impl Format {
    pub fn write(self, merged: &Merged, style: Style, out: &mut dyn Write) -> io::Result<()> {
        match self {
            Self::Text => {
                for bug in &merged.bugs {
                    writeln!(out, "{}", bug_text(merged, bug, style))?;
                }
                if merged.bugs.iter().any(|it| it.finding.lacks_line()) {
                    out.write_all(DEBUG_INFO.as_bytes())?;
                }
                if merged.bugs.iter().any(|it| it.most_leaked.is_some()) {
                    out.write_all(LEAK_REMEDIES.as_bytes())?;
                }
                for run in merged.processes.iter().filter(|it| !it.shortage.is_empty()) {
                    let text = super::memory::shortage(run.process.pid, &run.shortage, style);
                    out.write_all(text.as_bytes())?;
                }
                for (run, profile) in merged.profiles() {
                    out.write_all(summary::profile(run, profile, style).as_bytes())?;
                }
                for warning in &merged.warnings {
                    writeln!(out, "devsan: warning: {}", super::text::inert(warning))?;
                }
                out.write_all(summary::closing(merged, style).as_bytes())
            }
            Self::Json => json::write(merged, out),
            Self::Html => html::write(merged, style, out),
            Self::Junit => junit::write(merged, style, out),
            Self::Sarif => sarif::write(merged, out),
            Self::Suppressions => baseline::write(merged, out),
        }
    }
}

/// The report of one bug, with how often and where it was seen.
fn bug_text(merged: &Merged, bug: &Bug, style: Style) -> String {
    style.finding(
        merged.processes[bug.witness].process.pid,
        &bug.finding,
        &remarks(merged, bug),
    )
}

/// How often and where a bug was seen, and its fingerprints.
fn remarks(merged: &Merged, bug: &Bug) -> [String; 2] {
    let seen = format!(
        "seen {} in {}: {}",
        counted(bug.count, "time"),
        counted(bug.processes.len() as u64, "process"),
        summary::some_of(bug.processes.iter().map(|&index| &merged.processes[index])),
    );
    let mut names = format!("fingerprint {}", bug.finding.fingerprint);
    if let Some(name) = &bug.finding.fingerprint_v2 {
        names += &format!(", {}{name}", super::fingerprint::V2);
    }
    [seen, names]
}

/// A JSON array whose items are made as they are written, so that no second copy of the bugs exists.
struct Streamed<I>(I);

impl<I: Iterator<Item: serde::Serialize> + Clone> serde::Serialize for Streamed<I> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

fn write_json(document: &impl serde::Serialize, out: &mut dyn Write) -> io::Result<()> {
    serde_json::to_writer_pretty(&mut *out, document)?;
    writeln!(out)
}
