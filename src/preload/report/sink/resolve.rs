//! Turns sentences and raw stacks into a finding that means the same outside this process.
//!
//! This reads debug information, so no lock may be held.

use std::os::unix::fs::MetadataExt;

use devsan_shadow::{Kind, StackId};

use crate::report::describe::Passage;
use crate::report::{kernels, symbolize};
use crate::{clients, options};
use devsan_common::report::fingerprint;
use devsan_common::report::record::{Finding, Frame, Note};
use devsan_common::report::suppressions::glob;

pub(super) fn finding(
    kind: Kind,
    address: u64,
    passages: Vec<Passage>,
    kernels: &[&str],
) -> Finding {
    let mut notes = passages.into_iter().map(|(message, stack)| Note {
        message,
        stack: frames(stack),
    });
    let Note { message, stack } = notes.next().unwrap_or_default();
    let notes = notes.collect();
    let mut finding = Finding {
        kind: kind.name().into(),
        address,
        message,
        stack,
        notes,
        kernels: kernels.iter().copied().map(kernels::demangled).collect(),
        ..Finding::default()
    };
    finding.fingerprint = fingerprint::of(&finding);
    finding.fingerprint_v2 = Some(fingerprint::v2(&finding));
    finding.build = build(&finding);
    finding
}

fn frames(stack: StackId) -> Vec<Frame> {
    let mut frames = symbolize::frames(stack);
    // The Rust API is compiled into the program, but is devsan's own.
    frames.retain(|frame| {
        let function = frame.function.as_deref().unwrap_or_default();
        !function
            .trim_start_matches('<')
            .starts_with("devsan::api::")
    });
    for frame in &mut frames {
        frame.vendor = clients::is_vendor_frame(frame);
        frame.wrapper = !frame.vendor && is_wrapper(frame);
    }
    frames
}

fn is_wrapper(frame: &Frame) -> bool {
    let patterns = options::get().skip_frames.split(',').map(str::trim);
    patterns
        .filter(|pattern| !pattern.is_empty())
        .any(|pattern| frame.names().any(|name| glob(pattern, name)))
}

/// Changes whenever one of the files that hold the user's frames does.
fn build(finding: &Finding) -> String {
    let paths = finding
        .blamed()
        .into_iter()
        .filter_map(|frame| frame.module.as_ref().or(frame.file.as_ref()));
    let mut paths: Vec<_> = paths.collect();
    paths.dedup();
    let files = paths
        .into_iter()
        .filter_map(|path| std::fs::metadata(path).ok());
    let stamps: Vec<_> = files
        .map(|file| format!("{} {} {}", file.len(), file.mtime(), file.mtime_nsec()))
        .collect();
    fingerprint::hash(stamps.iter().map(String::as_str))
}

/// Applies `strip_path_prefix`. It comes last, so that suppressions see whole paths.
pub(super) fn shorten_paths(finding: &mut Finding) {
    let prefix = &options::get().strip_path_prefix;
    let stacks = finding
        .notes
        .iter_mut()
        .map(|note| &mut note.stack)
        .chain([&mut finding.stack]);
    for path in stacks
        .flatten()
        .flat_map(|frame| [&mut frame.file, &mut frame.module])
        .flatten()
    {
        if let Some((_, rest)) = path.split_once(prefix) {
            *path = rest.trim_start_matches("./").into();
        }
    }
}
