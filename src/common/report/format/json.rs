//! One JSON document with everything.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use serde::Serialize;

use super::{Streamed, write_json};
use crate::report::memory::Profile;
use crate::report::merge::Merged;
use crate::report::record::{Finding, Frame, Process, Totals, VERSION};

#[derive(Serialize)]
struct Document<'a, F, P> {
    version: u32,
    findings: F,
    processes: P,
    #[serde(flatten)]
    totals: Totals,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    simulated: &'a BTreeSet<String>,
    warnings: &'a BTreeSet<String>,
    pools: &'a BTreeSet<String>,
    limits: &'a BTreeSet<String>,
    unchecked: &'a BTreeSet<String>,
    suppressed: &'a BTreeMap<String, u64>,
    skipped: &'a [String],
}

#[derive(Serialize)]
struct FindingEntry<'a> {
    #[serde(flatten)]
    finding: &'a Finding,
    location: Option<&'a Frame>,
    count: u64,
    processes: &'a BTreeSet<usize>,
    scopes: &'a BTreeSet<String>,
}

#[derive(Serialize)]
struct ProcessEntry<'a> {
    #[serde(flatten)]
    process: &'a Process,
    #[serde(flatten)]
    totals: Totals,
    leak_check: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    memory: Option<&'a Profile>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    shortage: &'a [String],
}

pub(super) fn write(merged: &Merged, out: &mut dyn Write) -> io::Result<()> {
    let findings = merged.bugs.iter().map(|bug| FindingEntry {
        finding: &bug.finding,
        location: bug.finding.site(),
        count: bug.count,
        processes: &bug.processes,
        scopes: &bug.scopes,
    });
    let processes = merged.processes.iter().map(|run| ProcessEntry {
        process: &run.process,
        totals: run.totals,
        leak_check: run.leak_check,
        memory: run.memory.as_deref(),
        shortage: &run.shortage,
    });
    let document = Document {
        version: VERSION,
        findings: Streamed(findings),
        processes: Streamed(processes),
        totals: merged.totals(),
        simulated: &merged.simulated,
        warnings: &merged.warnings,
        pools: &merged.pools,
        limits: &merged.limits,
        unchecked: &merged.unchecked,
        suppressed: &merged.suppressed,
        skipped: &merged.skipped,
    };
    write_json(&document, out)
}
