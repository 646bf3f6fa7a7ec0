//! devsan under load and in trouble. `LONG=1` runs more rounds, and `SEED` other ones.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use crate::support::{self, Binding, Run, Stack};

fn stacks(names: &[&str]) -> impl Iterator<Item = &'static Stack> {
    names.iter().filter_map(|name| support::stack(name))
}

fn rounds(short: u64, long: u64) -> u64 {
    if support::flag("LONG") { long } else { short }
}

#[test]
fn random_calls_get_the_verdict_of_the_model() {
    let first = support::number("SEED", 1);
    for stack in stacks(&["ze-1.8", "rocr-6", "hip-6", "cuda"]) {
        for seed in first..first + rounds(1, 20) {
            judge_random_calls(stack, seed, "quarantine_mb=1024", &[]);
            judge_random_calls(stack, seed, "quarantine_mb=1", &["no-stale"]);
        }
    }
}

fn judge_random_calls(stack: &Stack, seed: u64, options: &str, mode: &[&str]) {
    let reports = tempfile::tempdir().unwrap();
    let mut command = stack.portable("fixtures/stress/random.c", &[]);
    command
        .args([seed, 64, rounds(60, 1000)].map(|number| number.to_string()))
        .args(mode);
    command
        .checked(options)
        .checked(&format!("report_dir={}", reports.path().display()));
    let outcome = command.run();
    outcome.assert_exit(23);

    let lines = outcome
        .stdout
        .lines()
        .map(|line| line.split_once(' ').unwrap());
    let mut owed: BTreeMap<_, u64> = lines.map(|(kind, n)| (kind, n.parse().unwrap())).collect();
    owed.retain(|_, count| *count > 0);

    let merged = support::devsan()
        .args(["report", "--format", "json"])
        .arg(reports.path())
        .run();
    let merged: serde_json::Value = serde_json::from_str(&merged.stdout).unwrap();
    let mut found = BTreeMap::new();
    for finding in merged["findings"].as_array().unwrap() {
        let amount = finding.get("leaked_bytes").unwrap_or(&finding["count"]);
        *found.entry(finding["kind"].as_str().unwrap()).or_default() += amount.as_u64().unwrap();
    }
    assert_eq!(found, owed, "{} with SEED={seed} and {options}", stack.name);
}

#[test]
fn restarts_race_with_other_clients() {
    const CLIENTS: u64 = 4;
    for stack in stacks(&["ze-1.8", "rocr-6", "cuda"]) {
        let folder = tempfile::tempdir().unwrap();
        let mut command = stack.command(support::compile("fixtures/stress/restart.c", &[]));
        command.arg((rounds(1000, 20_000) / CLIENTS).to_string());
        for client in 0..CLIENTS {
            let copy = folder.path().join(format!("libgpu{client}.so"));
            fs::copy(stack.libgpu(Binding::Dlsym), &copy).unwrap();
            command.arg(copy);
        }
        command.checked("").run().assert_finds(&["double-free"]);
    }
}

fn contention(stack: &Stack, mode: &str, rounds: u64) -> Command {
    let mut command = stack.portable("fixtures/stress/contention.c", &[]);
    command
        .args([mode, &rounds.to_string()])
        .checked("quarantine_mb=1");
    command
}

/// The program is wrong, and a real driver may crash on it. The simulated one only refuses.
#[test]
fn a_context_is_destroyed_under_its_users() {
    let Some(stack) = support::stack("ze-1.8") else {
        return;
    };
    let outcome = contention(stack, "shutdown", rounds(1000, 20_000)).run();
    // Handles and addresses are reused at once, so a late free may earn any finding about frees.
    assert!(!outcome.stderr.contains("panicked"), "{outcome}");
    outcome.assert_exit(if outcome.kinds().is_empty() { 0 } else { 23 });
}

#[test]
fn fork_under_contention() {
    for stack in stacks(&["ze-1.8", "rocr-6", "cuda"]) {
        contention(stack, "fork", rounds(300, 2000))
            .run()
            .assert_clean();
    }
}

#[test]
fn exit_while_other_threads_are_in_hooks() {
    for stack in stacks(&["ze-1.8", "rocr-6", "cuda"]) {
        for laps in 1..=rounds(10, 500) {
            contention(stack, "exit", 10 * laps)
                .checked("detect_leaks=0")
                .run()
                .assert_clean();
        }
    }
}

/// Level Zero's loader frees its tables in its destructor, and the other threads still call by them.
/// A report of leaks comes after that, and allocates enough to reuse any block of `malloc`'s.
#[test]
fn the_closing_report_does_not_harm_threads_that_still_run() {
    for stack in stacks(&["ze-1.8", "rocr-6", "cuda"]) {
        for _ in 0..rounds(3, 100) {
            contention(stack, "leak", 10).run().assert_finds(&["leak"]);
        }
    }
}

#[test]
fn a_signal_handler_exits_or_forks_while_its_thread_is_in_malloc() {
    let program = support::compile("fixtures/stress/signal-in-malloc.c", &["-pthread"]);
    for (action, runs) in [("exit", rounds(10, 200)), ("fork", 1)] {
        for _ in 0..runs {
            let mut command = support::devsan();
            command
                .args(["run", "--"])
                .arg(&program)
                .arg(action)
                .run()
                .assert_exit(0);
        }
    }
}

#[test]
fn the_runtime_is_closed_and_opened_again() {
    for stack in stacks(&["ze-1.8", "ze-1.33", "rocr-5", "rocr-6", "cuda"]) {
        let program = stack.compile("fixtures/stress/dlclose.c", Binding::Dlsym.flags());
        let outcome = stack.command(program).checked("").run();
        outcome
            .assert_finds(&["leak"])
            .assert_says("777 byte(s) in 1 buffer(s)");
        assert_eq!(outcome.reports().count(), 1, "{outcome}");
    }
}

#[test]
fn each_driver_call_fails_in_turn() {
    let Some(stack) = support::stack("ze-1.8") else {
        return;
    };
    let mut command = stack.portable("fixtures/stress/failing-driver.c", &[]);
    command.checked("quarantine_mb=1 check_at=sync");
    for call in 1.. {
        let outcome = command.env("SIM_FAIL_CALL", call.to_string()).run();
        if !outcome.stderr.contains(&format!("call {call} fails")) {
            outcome.assert_clean();
            assert!(call > 30, "the driver saw only {call} calls");
            break;
        }
        // 99: the call was one of the program's own, which gave up.
        assert!(
            [0, 99].contains(&outcome.code) && outcome.kinds().is_empty(),
            "{outcome}"
        );
        assert!(!outcome.stderr.contains("panicked"), "{outcome}");
    }
}

#[test]
fn threads_fill_the_device() {
    for stack in stacks(&["ze-1.8", "rocr-6", "cuda"]) {
        let mut command = stack.portable("fixtures/stress/full-device.c", &[]);
        let outcome = command
            .env(stack.variable("GPU_VRAM_VARIABLE"), "64")
            .checked("")
            .run();
        outcome.assert_exit(0);
    }
}

#[test]
fn the_exit_code_survives_reports_that_cannot_be_written() {
    let Some(stack) = support::stack("ze-1.8") else {
        return;
    };
    let run = |trouble, options| {
        let mut command = stack.portable("fixtures/stress/no-output.c", &[]);
        command.arg(trouble).checked(options).run()
    };
    for trouble in ["closed", "reused", "full", "broken-pipe"] {
        run(trouble, "").assert_exit(23);
    }
    for options in ["report_dir=reports", "log_path=log"] {
        run("no-room", options)
            .assert_finds(&["double-free", "leak"])
            .assert_says("WARNING");
    }
}

#[test]
fn reports_follow_a_standard_error_that_is_redirected_on_purpose() {
    let Some(stack) = support::stack("ze-1.8") else {
        return;
    };
    for how in ["dup2", "freopen"] {
        let folder = tempfile::tempdir().unwrap();
        let mut command = stack.portable("fixtures/stress/no-output.c", &[]);
        let outcome = command.arg(how).current_dir(&folder).checked("").run();
        assert!(outcome.assert_exit(23).kinds().is_empty(), "{outcome}");
        let log = fs::read_to_string(folder.path().join("file")).unwrap();
        assert!(log.contains("ERROR: DevSanitizer: double-free"), "{log}");
    }
}

#[test]
fn a_finding_is_stored_once_there_is_a_descriptor_to_do_it_with() {
    let Some(stack) = support::stack("ze-1.8") else {
        return;
    };
    let reports = tempfile::tempdir().unwrap();
    let mut command = stack.portable("fixtures/stress/no-output.c", &[]);
    command
        .arg("no-descriptors")
        .checked(&format!("report_dir={}", reports.path().display()));
    command
        .run()
        .assert_finds(&["double-free", "leak"])
        .assert_says("in main");
    let stored = support::devsan().arg("report").arg(reports.path()).run();
    assert!(
        stored.stdout.contains("double-free") && stored.stdout.contains("leak"),
        "{stored}"
    );
}

/// The panic comes at each place in turn where the checker takes its lock: before the real call, after
/// it, and between devsan's own steps.
#[test]
fn a_panic_in_devsan_changes_no_result() {
    for stack in stacks(&["ze-1.33", "rocr-6", "hip-6", "cuda"]) {
        let step = if stack.name == "cuda" {
            1
        } else {
            rounds(7, 1)
        };
        let mut command = stack.portable("fixtures/stress/round-trip.c", &[]);
        command.checked("quarantine_mb=1");
        let mut panics = 0;
        loop {
            let outcome = command
                .env("DEVSAN_PANIC_AT", (1 + panics * step).to_string())
                .run();
            assert_eq!(outcome.assert_exit(0).stdout, "right\n", "{outcome}");
            if !outcome.stderr.contains("has been reached") {
                break;
            }
            outcome.assert_says("a bug of its own");
            panics += 1;
        }
        assert!(
            panics * step > 50,
            "{} had only {panics} panics",
            stack.name
        );
    }
}

#[test]
fn the_closing_report_fits_in_little_memory() {
    let Some(stack) = support::stack("ze-1.8") else {
        return;
    };
    let mut command = stack.portable("fixtures/stress/many-stacks.c", &[]);
    command
        .args(["30000", "free"])
        .checked("memory=1 redzone=0")
        .run()
        .assert_clean()
        .assert_says("in 30000 buffers");
}

#[test]
#[ignore = "takes minutes in a debug build"]
fn findings_beyond_those_that_are_printed_are_still_stored() {
    let Some(stack) = support::stack("ze-1.8") else {
        return;
    };
    let program = stack.compile("fixtures/stress/many-stacks.c", &[]);
    let outcome = stack
        .devsan()
        .args(["run", "--redzone=0"])
        .arg(program)
        .args(["10100", "leak"])
        .run();
    outcome
        .assert_exit(23)
        .assert_says("the rest are not shown")
        .assert_says("devsan: 10100 findings");
}
