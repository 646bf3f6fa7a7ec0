//! Turns sentences and raw stacks into a finding that means the same outside this process.
//!
//! This reads debug information, so no lock may be held.

use std::os::unix::fs::MetadataExt;

use devsan_shadow::{self as shadow, Kind, Leak, Site, SourceLine, StackId};

use crate::report::describe::{self, Passage};
use crate::report::{kernels, layout, parameters, symbolize};
use crate::{clients, options};
use devsan_common::report::record::{Finding, Frame, Note};
use devsan_common::report::suppressions::{glob, patterns};
use devsan_common::report::{fingerprint, source};

/// Patterns of what calls tests, or lies between Python and native code. These frames are passed
/// over as wrappers are. They cannot be called a vendor's, as stored fingerprints include them.
const PLUMBING: [&str; 9] = [
    "^testing::Test",
    "^testing::UnitTest",
    "^testing::internal::",
    "ExceptionsInMethodIfSupported<",
    "^RUN_ALL_TESTS",
    "/_pytest/",
    "^<frozen ",
    "/libffi*.so",
    "/libtorch_python.so",
];

pub(super) fn finding(found: &shadow::Finding) -> Finding {
    let passages = describe::finding(found);
    let suspect = kernels::suspect(found);
    let note_of = |stack| passages.iter().skip(1).position(|it| it.1 == stack);
    let launch = suspect
        .map(|work| work.site.stack)
        .filter(|&it| it != passages[0].1);
    let launch = launch.and_then(note_of);
    let allocation = describe::allocation_stack(found).and_then(note_of);
    let mut finding = in_symbols(found.kind(), found.address, passages);
    finding.kernels = kernels::of(found)
        .into_iter()
        .map(kernels::demangled)
        .collect();
    finding.layout = layout::of(found);
    finding.call = misused_call(found).map(Into::into);
    finding.suspect = suspect.and_then(|work| work.kernel.as_deref().map(kernels::name));
    if let Some(note) = allocation {
        finding.notes[note].allocation = true;
    }
    if let Some(first) = launch
        && let [launch, rest @ ..] = &mut finding.notes[first..]
    {
        let operands = rest.iter_mut().take_while(|it| it.message.starts_with(' '));
        operands.chain([launch]).for_each(|note| note.leads = true);
    }
    if let shadow::Problem::DeviceFault {
        culprit: Some(culprit),
        ..
    } = &found.problem
    {
        // The first stored stack with a frame of the user's makes the fingerprint, which must not
        // depend on whether the kernel has line information.
        let is_named = finding.stack.iter().any(|frame| !frame.vendor);
        let place = if is_named || culprit.source.is_empty() {
            0
        } else {
            finding.notes.len()
        };
        finding.notes.insert(place, in_kernel(culprit));
    }
    if let shadow::Problem::BadAccess(access) = &found.problem {
        finding.stack = source_frames(&access.source);
        finding.suspect = Some(kernels::name(&access.kernel));
        if let Some(name) = access
            .argument_name
            .clone()
            .or_else(|| parameters::name(access))
        {
            finding.notes[0].message += &format!(" ({name})");
        }
    }
    // A compiler's stub for a launch has the name of its kernel, and the line of that kernel's first brace.
    let kernels = finding.kernels.clone();
    for frame in finding
        .frames_mut()
        .filter(|frame| frame.address.is_some() && !frame.vendor)
    {
        frame.wrapper |= frame
            .function
            .as_ref()
            .is_some_and(|name| kernels.contains(name));
    }
    complete(finding)
}

/// The call that notices a stray write or a fault is not to blame. Which variant of a function a program
/// gets depends on its toolkit and its flags.
fn misused_call(found: &shadow::Finding) -> Option<&'static str> {
    use shadow::Problem::{BadAccess, DeviceFault, Written};
    if let BadAccess(_) = found.problem {
        return Some("kernel");
    }
    let site = found
        .site
        .filter(|_| !matches!(found.problem, Written { .. } | DeviceFault { .. }))?;
    let suffixes = ["_ptds", "_ptsz", "_spt", "_v2", "_v3", "_v4"];
    Some(
        suffixes
            .into_iter()
            .fold(*site.call, |name, suffix| name.trim_end_matches(suffix)),
    )
}

fn in_kernel(culprit: &shadow::Culprit) -> Note {
    Note {
        message: describe::culprit(culprit),
        stack: source_frames(&culprit.source),
        leads: true,
        ..Note::default()
    }
}

fn source_frames(source: &[SourceLine]) -> Vec<Frame> {
    let frames = source.iter().map(
        |SourceLine {
             function,
             file,
             line,
         }| Frame {
            function: (!function.is_empty()).then(|| kernels::name(function)),
            file: Some(file.clone()),
            line: Some(*line),
            ..Frame::default()
        },
    );
    let mut frames = classified(frames.collect());
    for frame in &mut frames {
        frame.vendor = frame
            .file
            .as_deref()
            .is_some_and(clients::is_vendors_kernel_source);
    }
    frames
}

pub(super) fn has_users_line(source: &[SourceLine]) -> bool {
    source
        .iter()
        .any(|place| !clients::is_vendors_kernel_source(&place.file))
}

pub(super) fn leak(leak: &Leak, ended_by: Option<Site>) -> Finding {
    let passages = describe::leak(leak, ended_by);
    complete(Finding {
        leaked_bytes: Some(leak.bytes),
        lost: leak.reachable.is_some_and(|count| count < leak.count),
        ..in_symbols(Kind::Leak, leak.first.span.start, passages)
    })
}

fn in_symbols(kind: Kind, address: u64, passages: Vec<Passage>) -> Finding {
    let mut notes = passages.into_iter().map(|(message, stack)| Note {
        message,
        stack: frames(stack),
        ..Note::default()
    });
    let Note { message, stack, .. } = notes.next().unwrap_or_default();
    Finding {
        kind: kind.name().into(),
        address,
        message,
        stack,
        notes: notes.collect(),
        ..Finding::default()
    }
}

/// Adds what follows from the rest.
fn complete(mut finding: Finding) -> Finding {
    finding.fingerprint = fingerprint::of(&finding);
    finding.fingerprint_v2 = Some(fingerprint::v2(&finding));
    finding.build = build(&finding);
    let site = finding.site().map(std::ptr::from_ref);
    if let Some(site) = finding
        .frames_mut()
        .find(|it| Some(&raw const **it) == site)
    {
        let line = source::excerpt(site, 0).pop();
        site.source = line.map(|(_, text)| text.trim_start().into());
    }
    finding
}

fn frames(stack: StackId) -> Vec<Frame> {
    as_shown(symbolize::frames(stack))
}

pub(super) fn as_shown(mut frames: Vec<Frame>) -> Vec<Frame> {
    // The Rust API is compiled into the program, but is devsan's own.
    frames.retain(|frame| {
        let function = frame.function.as_deref().unwrap_or_default();
        !function
            .trim_start_matches('<')
            .starts_with("devsan::api::")
    });
    classified(frames)
}

fn classified(mut frames: Vec<Frame>) -> Vec<Frame> {
    for frame in &mut frames {
        frame.vendor = clients::is_vendor_frame(frame);
        frame.wrapper = !frame.vendor && is_wrapper(frame);
    }
    frames
}

fn is_wrapper(frame: &Frame) -> bool {
    let mut patterns = patterns(&options::get().skip_frames).chain(PLUMBING);
    let is_pythons_own = |path: &str| path.contains("/lib/python3") && !path.contains("-packages/");
    frame
        .module
        .iter()
        .chain(&frame.file)
        .take(1)
        .any(|path| is_pythons_own(path))
        || clients::is_wrapper_frame(frame)
        || patterns.any(|pattern| frame.names().any(|name| glob(pattern, name)))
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
pub(super) fn shorten_paths<'a>(frames: impl Iterator<Item = &'a mut Frame>) {
    let prefix = &options::get().strip_path_prefix;
    for path in frames
        .flat_map(|it| [&mut it.file, &mut it.module])
        .flatten()
    {
        if let Some((_, rest)) = path.split_once(prefix) {
            *path = rest.trim_start_matches("./").into();
        }
    }
}
