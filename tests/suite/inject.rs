//! `devsan inject`.

use crate::cli::Shell;
use crate::support::{self, Outcome, Run};

/// In the script, `$program` is `fixtures/library/hidden-error-paths.c`.
fn run(script: &str) -> Option<Outcome> {
    let program = support::stack("ze-1.8")?.compile("fixtures/library/hidden-error-paths.c", &[]);
    Some(Shell::new()?.command(script).env("program", program).run())
}

#[test]
fn a_crash_is_seen_behind_a_script() {
    for script in ["$program crash; exit $?", "$program crash; true"] {
        let Some(outcome) = run(&format!("$devsan inject -- sh -c '{script}'")) else {
            return;
        };
        outcome.assert_exit(1).assert_says("a crash by signal 11");
    }
    run("$devsan inject -- sh -c '$program give-up; exit $?'")
        .inspect(|twin| _ = twin.assert_clean());
}

#[test]
fn a_hang_is_ended_with_every_process_of_its_run() {
    // The test would wait for a process that still had its pipes.
    let Some(outcome) = run("$devsan inject --timeout 3 -- sh -c '$program hang; true'") else {
        return;
    };
    outcome.assert_exit(1).assert_says("a hang, for 3.0s");
}

#[test]
fn every_run_gets_the_same_input() {
    let inject = "$devsan inject -- $program leak-after-input";
    for script in [
        format!("echo a | {inject}"),
        format!("yes | {inject}"),
        format!("echo a >input; {inject} <input"),
    ] {
        let Some(outcome) = run(&script) else { return };
        outcome
            .assert_finds(&["leak"])
            .assert_says("2 allocation sites in turn, 1 with a bug");
    }
}

#[test]
fn each_site_fails_in_turn() {
    for stack in ["ze-1.8", "rocr-5"].into_iter().filter_map(support::stack) {
        let inject = |flags: &[&str], options: &[&str]| {
            let program = stack.compile("fixtures/library/error-paths.c", flags);
            stack
                .devsan()
                .arg("inject")
                .args(options)
                .arg("--")
                .arg(program)
                .run()
        };
        let outcome = inject(&[], &[]);
        outcome.assert_finds(&["leak", "double-free"]);
        let summary = &outcome.stderr[outcome.stderr.find("devsan: when site").unwrap()..];
        let expected = [
            ["when site 2 fails", "make_pair (error-paths.c:7)"],
            ["leak", "gpu_alloc"],
            ["when site 3 fails", "transpose (error-paths.c:15)"],
            ["double-free", "gpu_free"],
            ["when site 4 fails", "main (error-paths.c:34)"],
            ["a crash", "signal 11"],
            [
                "0 findings with no failure",
                "4 allocation sites in turn, 3 with a bug",
            ],
        ];
        assert_eq!(summary.lines().count(), expected.len(), "{outcome}");
        for (line, parts) in summary.lines().zip(expected) {
            assert!(parts.iter().all(|part| line.contains(part)), "{outcome}");
        }

        let twin = inject(&["-DTWIN"], &[]);
        twin.assert_clean()
            .assert_says("4 allocation sites in turn, 0 with");
        let limited = inject(&[], &["--max-sites=1"]);
        limited
            .assert_clean()
            .assert_says("there may be more sites");
    }
}

#[test]
fn it_says_when_there_is_nothing_to_fail() {
    let inject = |arguments: &[&str]| support::devsan().arg("inject").args(arguments).run();
    inject(&["--", "true"])
        .assert_exit(0)
        .assert_says("failed 0 allocation sites");
    inject(&["--require-device", "--", "true"]).assert_exit(24);
    inject(&["--", "/absent"])
        .assert_exit(127)
        .assert_says("cannot run /absent");
}
