//! Names for findings that survive address randomization, rebuilds and moved lines.
//!
//! Suppression files hold these names, so what goes into them must never change.

use std::collections::BTreeSet;

use devsan_shadow::Kind;

use super::record::{Finding, Frame};

/// Enough to get past a project's own wrappers, and few enough that `stack_depth` and the way a
/// test was started rarely matter.
const FRAMES: usize = 8;

/// Version 1. Hashes the kind with the functions and file names of the user's innermost frames.
pub fn of(finding: &Finding) -> String {
    let is_users = |frame: &&Frame| !(frame.vendor && super::v1_vendors::contains(frame));
    let frames = finding.blamed_among(is_users).into_iter().take(FRAMES);
    let names = frames.flat_map(|frame| [function(frame), container(frame)]);
    hash([finding.kind.as_str()].into_iter().chain(names))
}

/// Begins a fingerprint of version 2, in rules and in text.
pub const V2: &str = "v2:";

/// Version 2. Hashes the kind, the suspect kernels, and all the user's frames out to the test or
/// `main`, so that callers differ beneath an allocator of any depth.
pub fn v2(finding: &Finding) -> String {
    let blamed = finding.blamed();
    let is_blamed = |frame: &&Frame| blamed.iter().any(|&other| std::ptr::eq(other, *frame));
    let stack = finding
        .stacks()
        .find(|stack| stack.iter().any(|frame| is_blamed(&frame)));
    let frames = stack.unwrap_or_default().iter();
    let frames = frames
        .take_while(|frame| !is_runner(frame))
        .filter(is_blamed);
    let calls = calls(frames);
    let is_suspect = |_: &&String| blames_kernels(&finding.kind);
    let kernels = finding.kernels.iter().filter(is_suspect);
    let kernels: BTreeSet<_> = kernels.map(String::as_str).collect();
    let head = [finding.kind.as_str()].into_iter().chain(kernels);
    hash(head.chain([V2]).chain(calls))
}

/// Names a leak by its exact size and the calls beneath its test. That is all which stays the same
/// when another test is the first to fill a cache. What is lost is no cache, and has no such name.
pub fn any_test(finding: &Finding) -> Option<String> {
    let size = finding.leaked_bytes.filter(|_| !finding.lost)?.to_string();
    let frames =
        beneath_test(&finding.stack).filter(|frames| frames.iter().any(|frame| frame.is_own()))?;
    Some(hash([&*size].into_iter().chain(calls(frames))))
}

/// Names the buffer of a bad call by where it was allocated, in whichever test. The position tells
/// apart the buffers of one build that share a name.
pub fn buffer(finding: &Finding) -> Option<(String, Position)> {
    let stack = &finding.notes.iter().find(|note| note.allocation)?.stack;
    let users = || stack.iter().filter(|frame| !frame.vendor);
    let frames = beneath_test(stack).unwrap_or_else(|| users().collect());
    Some((hash(calls(frames)), users().map(place).collect()))
}

fn calls<'a>(frames: impl IntoIterator<Item = &'a Frame>) -> impl Iterator<Item = &'a str> {
    let frames = frames
        .into_iter()
        .filter(|frame| function(frame) != "_start");
    let mut calls: Vec<_> = frames
        .map(|frame| [function(frame), container_but_program(frame)])
        .collect();
    // How deep a function recurses follows its input.
    calls.dedup();
    calls.into_iter().flatten()
}

/// The user's frames that a test, or else `main`, has called. `None` if the stack has neither.
fn beneath_test(stack: &[Frame]) -> Option<Vec<&Frame>> {
    /// How Catch2 and doctest name the functions of tests.
    const GENERATED: [&str; 3] = [
        "CATCH2_INTERNAL_TEST_",
        "C_A_T_C_H_T_E_S_T_",
        "DOCTEST_ANON_FUNC_",
    ];
    /// Cargo calls a test through a closure that is named after it.
    fn name(frame: &Frame) -> &str {
        function(frame).split("::{").next().unwrap_or_default()
    }
    let is_main = |name: &str| ["main", "<module>"].contains(&name) || name.ends_with("::main");
    let runner = stack.iter().position(is_runner);
    let called = &stack[..runner.unwrap_or(stack.len())];
    // A stack ends where pytest called it.
    let is_python = |frame: &Frame| frame.is_own() && frame.address.is_none();
    let has_runner = runner.is_some() || stack.last().is_some_and(is_python);
    let mut own = called.iter().rev().filter(|frame| frame.is_own()).map(name);
    let generated = own
        .clone()
        .find(|name| GENERATED.iter().any(|prefix| name.starts_with(prefix)));
    let test = match (generated, own.next()?, own.next()) {
        (Some(test), ..) => test,
        (_, test, _) if test.starts_with("test_") => test,
        (_, main, Some(test)) if is_main(main) && test.starts_with("test_") => test,
        (_, outermost, _) => Some(outermost).filter(|outer| has_runner || is_main(outer))?,
    };
    let beneath = called.iter().take_while(|frame| name(frame) != test);
    Some(beneath.filter(|frame| !frame.vendor).collect())
}

/// Whether other kernels make it another bug. Which ones are unfinished is a matter of timing.
pub fn blames_kernels(kind: &str) -> bool {
    ![Kind::FreeInFlight, Kind::DeviceFault]
        .map(Kind::name)
        .contains(&kind)
}

/// Whether the frame calls tests. What lies beyond it tells only how the tests were started.
fn is_runner(frame: &Frame) -> bool {
    const FUNCTIONS: [&str; 3] = [
        "ExceptionsInMethodIfSupported<",
        "testing::Test::Run",
        "test::__rust_begin_short_backtrace",
    ];
    let file = frame.file.as_deref().unwrap_or_default();
    file.contains("/_pytest/") || FUNCTIONS.iter().any(|part| function(frame).contains(part))
}

/// An executable may be renamed, and Cargo renames it by itself.
fn container_but_program(frame: &Frame) -> &str {
    let name = container(frame);
    let is_library = name.rsplit('.').next() == Some("so");
    if frame.file.is_some() || is_library {
        name
    } else {
        ""
    }
}

/// Tells apart the findings of one build that share a fingerprint, and sorts them in source order.
pub type Position = Vec<(u64, u32)>;

pub fn position(finding: &Finding) -> Position {
    finding.blamed().into_iter().map(place).collect()
}

/// The position with each call once, since how deep a function recurses follows its input.
pub fn position_at_any_depth(finding: &Finding) -> Position {
    let (mut frames, mut seen) = (finding.blamed(), BTreeSet::new());
    frames.retain(|frame| seen.insert((function(frame), container(frame), place(frame))));
    frames.into_iter().map(place).collect()
}

fn place(frame: &Frame) -> (u64, u32) {
    let line = frame.line.map(u64::from).or(frame.offset);
    (line.unwrap_or(0), frame.column.unwrap_or(0))
}

/// 64-bit FNV-1a of the words, each ended by a zero byte. The standard library's hashes may change.
pub fn hash<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    let bytes = words.into_iter().flat_map(|word| word.bytes().chain([0]));
    let hash = bytes.fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    });
    format!("{hash:016x}")
}

/// Whether `text` is spelled as a [`hash`] is.
pub fn is_hash(text: &str) -> bool {
    text.len() == 16
        && text
            .bytes()
            .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// The function's name without what optimizers append to it.
fn function(frame: &Frame) -> &str {
    let name = frame.function.as_deref().unwrap_or_default();
    let suffixes = [
        " [clone ",
        ".constprop.",
        ".isra.",
        ".part.",
        ".cold",
        ".llvm.",
        ".lto_priv.",
    ];
    &name[..suffixes
        .iter()
        .filter_map(|suffix| name.find(suffix))
        .min()
        .unwrap_or(name.len())]
}

/// The source file or else the module, without its folder or a library's version.
fn container(frame: &Frame) -> &str {
    let path = frame
        .file
        .as_deref()
        .or(frame.module.as_deref())
        .unwrap_or_default();
    let name = path.rsplit('/').next().unwrap_or(path);
    name.find(".so.")
        .map_or(name, |end| &name[..end + ".so".len()])
}
