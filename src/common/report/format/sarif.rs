//! SARIF 2.1.0: one result per bug, at the user's source line.

use std::collections::BTreeSet;
use std::fmt::Write as _;
use std::io::{self, Write};
use std::path::{Component, Path, PathBuf};

use serde::Serialize;
use serde_json::{Value, json};

use super::{Streamed, summary, write_json};
use crate::report::merge::{Bug, Merged};
use crate::report::record::Frame;
use crate::report::text::{Style, inert};

#[derive(Serialize)]
struct Log<R> {
    #[serde(rename = "$schema")]
    schema: &'static str,
    version: &'static str,
    runs: [Run<R>; 1],
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Run<R> {
    tool: Value,
    original_uri_base_ids: Value,
    invocations: Value,
    results: R,
}

pub(super) fn write(merged: &Merged, out: &mut dyn Write) -> io::Result<()> {
    // Code scanning wants paths within the repository, which is where a CI job stands.
    let root = std::env::current_dir()?;
    let kinds: BTreeSet<_> = merged.bugs.iter().map(|bug| &bug.finding.kind).collect();
    let rule =
        |kind| json!({ "id": kind, "shortDescription": { "text": format!("GPU memory: {kind}") } });
    let rules: Vec<_> = kinds.into_iter().map(rule).collect();
    let level = summary::skips(merged).map_or("note", |_| "warning");
    let run = Run {
        tool: json!({ "driver": { "name": "devsan", "version": env!("CARGO_PKG_VERSION"), "rules": rules } }),
        original_uri_base_ids: json!({ "SRCROOT": { "uri": format!("file://{}", encode(&root.join(""))) } }),
        invocations: json!([{
            "executionSuccessful": true,
            "toolExecutionNotifications": [{ "level": level, "message": message(&summary::verdict(merged)) }],
        }]),
        results: Streamed(merged.bugs.iter().map(|bug| result(bug, &root))),
    };
    let schema = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json";
    write_json(
        &Log {
            schema,
            version: "2.1.0",
            runs: [run],
        },
        out,
    )
}

fn result(bug: &Bug, root: &Path) -> Value {
    let finding = &bug.finding;
    let blamed = finding.callers();
    let site = blamed
        .iter()
        .find(|frame| frame.file.is_some())
        .or(blamed.first());
    let mut stacks = Vec::new();
    let passages = finding.passages().into_iter();
    for (title, frames) in passages.filter(|(_, frames)| !frames.is_empty()) {
        let frames: Vec<_> = frames
            .iter()
            .map(|frame| json!({ "location": location(frame, root) }))
            .collect();
        let stack = json!({ "message": message(title), "frames": frames });
        // The schema wants them distinct.
        if !stacks.contains(&stack) {
            stacks.push(stack);
        }
    }
    let mut fingerprints = json!({ "devsan/v1": finding.fingerprint });
    if let Some(name) = &finding.fingerprint_v2 {
        fingerprints["devsan/v2"] = name.as_str().into();
    }
    let mut text = finding
        .message
        .trim_end_matches(" allocated from:")
        .to_owned();
    if let Some(kernel) = finding.suspect.as_ref().filter(|it| !text.contains(*it)) {
        text = format!("kernel {kernel}: {text}");
    }
    json!({
        "ruleId": finding.kind,
        "level": "error",
        "message": message(&Style::PLAIN.sentence(finding, &text)),
        "locations": site.map(|frame| location(frame, root)).as_slice(),
        "stacks": stacks,
        "occurrenceCount": bug.count,
        "partialFingerprints": fingerprints,
    })
}

/// In a SARIF message, square brackets would make a link and braces a placeholder.
fn message(text: &str) -> Value {
    let text = inert(text).replace('[', "\\[").replace(']', "\\]");
    json!({ "text": text.replace('{', "{{").replace('}', "}}") })
}

fn location(frame: &Frame, root: &Path) -> Value {
    let mut location = json!({});
    if let Some(path) = frame.file.as_ref().or(frame.module.as_ref()) {
        let mut physical = json!({ "artifactLocation": artifact(Path::new(path), root) });
        if let Some(line) = frame.line.filter(|&line| line > 0) {
            physical["region"] = json!({ "startLine": line });
            if let Some(column) = frame.column.filter(|&column| column > 0) {
                physical["region"]["startColumn"] = column.into();
            }
        }
        location["physicalLocation"] = physical;
    }
    if let Some(function) = &frame.function {
        location["logicalLocations"] =
            json!([{ "fullyQualifiedName": function, "kind": "function" }]);
    }
    location
}

fn artifact(path: &Path, root: &Path) -> Value {
    // Builds outside the source tree record paths such as `build/../src/model.c`.
    let mut direct = PathBuf::new();
    for component in root.join(path).components() {
        match component {
            Component::ParentDir => _ = direct.pop(),
            _ => direct.push(component),
        }
    }
    match direct.strip_prefix(root) {
        Ok(relative) => json!({ "uri": encode(relative), "uriBaseId": "SRCROOT" }),
        Err(_) => json!({ "uri": format!("file://{}", encode(&direct)) }),
    }
}

fn encode(path: &Path) -> String {
    let mut uri = String::new();
    for &byte in path.as_os_str().as_encoded_bytes() {
        if byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte) {
            uri.push(byte.into());
        } else {
            let _ = write!(uri, "%{byte:02X}");
        }
    }
    uri
}
