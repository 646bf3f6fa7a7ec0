//! Where the memory went: the peak, a shortage, and a process that is asked or interrupted.

use serde_json::{Value, json};

use crate::cli::Shell;
use crate::support::{self, Run};

const PROGRAM: &str = "fixtures/clients/memory.c";
const MIB: u64 = 1 << 20;
const PEAK: u64 = 8 * MIB + 12 * (MIB + 1);

/// Runs a script in which `$memory` is the program.
fn run(shell: &Shell, script: &str) -> support::Outcome {
    let program = support::stack("ze-1.8").unwrap().compile(PROGRAM, &[]);
    shell.command(script).env("memory", program).run()
}

/// The one profile in the folder `found`.
fn profile(shell: &Shell) -> Value {
    let json = shell.run("$devsan report found --format json");
    let mut document: Value = serde_json::from_str(&json.assert_exit(0).stdout).unwrap();
    assert_eq!(document["skipped"], json!([]));
    document["processes"][0]["memory"].take()
}

/// Each `make_` function that has some of a figure on the first device, with its bytes.
fn makers(profile: &Value, figure: &str) -> Value {
    let sites = profile["devices"][0]["sites"].as_array().unwrap().iter();
    let maker = |site: &Value| {
        let stack = site["stack"].as_array().unwrap().iter();
        let frames = stack.map(|index| &profile["frames"][index.as_u64().unwrap() as usize]);
        let mut names = frames.filter_map(|frame| frame["function"].as_str());
        let name = names.find(|name| name.starts_with("make_")).unwrap();
        (name.to_owned(), site[figure]["bytes"].clone())
    };
    Value::Object(sites.map(maker).filter(|entry| entry.1 != 0).collect())
}

#[test]
fn the_figures_match_a_program_whose_peak_is_known() {
    for (stack, options) in [
        ("ze-1.8", ""),
        ("ze-1.8", "guard_pages=back host_heap=1"),
        ("rocr-6", ""),
        ("hip-6", ""),
        ("cuda", ""),
    ] {
        let (Some(shell), Some(stack)) = (Shell::new(), support::stack(stack)) else {
            continue;
        };
        let mut program = stack.portable(PROGRAM, &[]);
        program.arg("peak").current_dir(&shell.folder);
        let options = format!("memory=1 report_dir=found {options}");
        (program.checked(&options).run().assert_clean())
            .assert_says(&format!("peaked at 20.0 MiB in 13 buffers ({PEAK} bytes)"))
            .assert_says("12.0 MiB in 12 buffers: ")
            .assert_says("pinned host memory peaked at 4.9 KiB in 1 buffer (5000 bytes)");

        let profile = profile(&shell);
        let expected = json!({"make_weights": 8 * MIB, "make_activation": 12 * (MIB + 1)});
        assert_eq!(makers(&profile, "at_peak"), expected, "{}", stack.name);
        assert_eq!(makers(&profile, "held"), json!({}));
        let timeline = profile["devices"][0]["timeline"].as_array().unwrap();
        assert_eq!(
            timeline.iter().map(|point| point[1].as_u64()).max(),
            Some(Some(PEAK))
        );
        assert_eq!(timeline.last().unwrap()[2], 0);
        assert_eq!(shell.run("ls found | wc -l").stdout, "1\n");
    }
}

#[test]
fn a_place_counts_whole_however_many_stacks_lead_to_it() {
    let Some(shell) = Shell::new() else { return };
    run(
        &shell,
        "$devsan run --memory --skip-frames gpu_ze.h -- $memory spread",
    )
    .assert_clean()
    .assert_says(":\n      16.0 MiB in 4096 buffers: ");
}

#[test]
fn what_a_capture_has_freed_does_not_count() {
    let Some(stack) = support::stack("cuda") else {
        return;
    };
    let program = stack.compile("fixtures/clients/cuda/capture-peak.c", &[]);
    let mut command = stack.command(program);
    (command.checked("memory=1 pools=off quarantine_mb=5").run())
        .assert_clean()
        .assert_says("peaked at 2.0 MiB in 1 buffer ");
}

#[test]
fn nothing_is_recorded_unless_asked() {
    let Some(shell) = Shell::new() else { return };
    let outcome = run(&shell, "$devsan run --report-dir found -- $memory peak");
    assert_eq!(outcome.assert_clean().stderr.lines().count(), 1);
    assert_eq!(profile(&shell), Value::Null);
}

#[test]
fn the_launcher_speaks_for_a_process_that_skips_its_exit_handlers() {
    let Some(shell) = Shell::new() else { return };
    run(&shell, "$devsan run --memory -- $memory peak _exit")
        .assert_clean()
        .assert_says(&format!("({PEAK} bytes)"))
        .assert_says("holds 0 B in 0 buffers");
}

#[test]
fn a_shortage_is_explained_once_and_fails_nothing() {
    for stack in ["ze-1.8", "rocr-6", "cuda"]
        .into_iter()
        .filter_map(support::stack)
    {
        let mut program = stack.portable(PROGRAM, &[]);
        program.env(stack.variable("GPU_VRAM_VARIABLE"), "64");
        let outcome = program.arg("probe").checked("padding_mb=64").run();
        (outcome.assert_clean())
            .assert_says("could not allocate 30.0 MiB at ")
            .assert_says("this process holds 38.0 MiB in 4 buffers\n      30.0 MiB in 3 buffers: ")
            .assert_says("make_weights")
            .assert_says("iB more, and its quarantine 0 B");
        assert_eq!(outcome.stderr.matches("out of memory").count(), 1);
    }
}

#[test]
fn an_injected_failure_is_no_shortage() {
    let Some(shell) = Shell::new() else { return };
    let outcome = run(&shell, "$devsan run --fail-alloc 1 -- $memory refused");
    let says = outcome.assert_exit(0).stderr.contains("this process holds");
    assert!(!says, "{outcome}");
}

#[test]
fn a_server_can_be_asked_and_interrupted() {
    let Some(shell) = Shell::new() else { return };
    // With job control, a job has a process group to itself, as under Ctrl-C.
    let script = "set -m; env --default-signal $devsan run --memory --report-dir found -- $memory serve > heard &
        until $devsan memory $! 2> /dev/null | tee asked | sed -n '/these grew/,$p' > grown &&
            grep -q make_session grown && ! grep -q make_weights grown; do sleep 0.1; done
        kill -USR1 $!; until test -s heard; do sleep 0.1; done
        kill -INT -- -$!; wait $! || true";
    run(&shell, script)
        .assert_says("as last recorded")
        .assert_says("8.0 MiB in 1 buffer: ")
        .assert_says("these grew in the last");
    assert!(shell.read("asked").contains("make_weights"));
    assert_eq!(shell.read("heard"), "heard\n");
    let profile = profile(&shell);
    assert_eq!(makers(&profile, "held")["make_weights"], 8 * MIB);
    let grown = makers(&profile, "growth");
    assert!(
        grown.as_object().unwrap().keys().eq(["make_session"]),
        "{grown}"
    );
}

#[test]
fn a_process_needs_no_launcher_to_be_asked() {
    let Some(shell) = Shell::new() else { return };
    let script =
        "LD_PRELOAD=$($devsan lib-path) DEVSAN_OPTIONS=memory=1:report_dir=found $memory serve &
        cd /; until $devsan memory $! | grep make_weights; do sleep 0.1; done; kill -KILL $!";
    run(&shell, script).assert_exit(0);
    assert_eq!(makers(&profile(&shell), "held")["make_weights"], 8 * MIB);
    (shell.run("$devsan memory $$; exit $?").assert_exit(2)).assert_says("devsan run --memory");
    (shell.run("$devsan memory 0").assert_exit(2)).assert_says("there is no process 0");
}

#[test]
fn the_closing_line_gives_the_share_of_buffers_beyond_the_padding_budget() {
    let Some(stack) = support::stack("rocr-6") else {
        return;
    };
    let program = stack.compile("fixtures/pass/padding-budget.c", &[]);
    let mut devsan = stack.devsan();
    devsan.env(stack.variable("GPU_VRAM_VARIABLE"), "256");
    let outcome = devsan
        .args(["run", "--padding-mb=28", "--"])
        .arg(program)
        .run();
    // Each buffer's redzones take 2 MiB, so 14 of the 112 have them.
    outcome
        .assert_exit(0)
        .assert_says("88% of the allocations had short redzones or none");
}
