//! A libFuzzer harness whose every input is a scope, with and without the checker.

use std::path::Path;
use std::process::Command;

use crate::hooks::numbers;
use crate::support::{Run, Stack, flag, repo, stack, tool};
use crate::{Target, best_of, row};

/// What `three-buffers.c` prints.
fn fuzz(stack: &Stack, harness: &Path, runs: u32, checked: bool) -> Vec<f64> {
    let mut command = stack.command(harness);
    command.env("RUNS", runs.to_string());
    command.args(["-seed=1", &format!("-runs={runs}")]);
    numbers(command, checked)
}

pub fn scopes() {
    const RUNS: u32 = 50_000;
    let Some((stack, clang)) = stack("ze-1.8").zip(tool("clang")) else {
        return;
    };
    let harness = Path::new(env!("CARGO_TARGET_TMPDIR")).join("three-buffers");
    let mut cc = Command::new(repo("fixtures/cc"));
    cc.env("CC", clang)
        .args(["ze-1.8", "-O1", "-fsanitize=fuzzer", "-I"]);
    cc.args([repo("src/api"), repo("fixtures/fuzz/c/three-buffers.c")]);
    cc.arg("-o").arg(&harness).run().assert_exit(0);

    let seconds = best_of(3, |checked| fuzz(stack, &harness, RUNS, checked == 1)[1]);
    let [plain, ours] = seconds.map(|seconds| f64::from(RUNS) / seconds);
    row(
        "fuzz inputs of three buffers on the simulated driver",
        &format!("plain {plain:.0}/s"),
        &format!("{ours:.0}/s"),
        (ours / plain, "× plain"),
        Target::AtLeast(0.5),
    );
    if !flag("LONG") {
        return;
    }
    let million = fuzz(stack, &harness, 1_000_000, true);
    row(
        "host heap after a million of them",
        &format!("after half {:.1} MB", million[2] / 1e6),
        &format!("{:.1} MB", million[3] / 1e6),
        (million[3] / million[2], "×"),
        Target::AtMost(1.05),
    );
}
