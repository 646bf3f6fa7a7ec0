//! What a baseline's rules may hide, and when a refresh may drop one.

use crate::cli::Shell;
use crate::support::{self, Outcome, Run};

fn refresh(shell: &Shell, flags: &str, steps: &str) -> Outcome {
    shell.run(&format!(
        "$devsan run --suppressions known --update-baseline {flags} -- $bugs {steps}"
    ))
}

#[test]
fn a_refresh_keeps_the_rules_for_what_it_did_not_look_for() {
    let Some(shell) = Shell::new() else { return };
    refresh(&shell, "", "leak double-free").assert_says("added 2 rules");
    refresh(&shell, "--detect-leaks=0", "clean")
        .assert_says("dropped 1; kept 1 whose bugs were found with other");
    assert!(shell.read("known").contains("\nleak:"));
    refresh(&shell, "--redzone 0", "overcopy").assert_says("added 1 rule and dropped 1\n");
    assert!(shell.read("known").ends_with(" found_with=redzone:0\n"));
    refresh(&shell, "", "clean").assert_says("dropped 0; kept 1");
    refresh(&shell, "--redzone 0", "clean").assert_says("dropped 1\n");
}

#[test]
fn a_refresh_keeps_every_rule_if_a_check_did_not_run() {
    let Some(shell) = Shell::new() else { return };
    let starved = "--guard-pages back --guard-mb 0";
    refresh(&shell, starved, "leak").assert_says("added 1 rule");
    refresh(&shell, starved, "clean").assert_says("dropped none, as a warning says");
}

#[test]
fn a_rule_for_one_call_hides_no_other_in_the_same_function() {
    let (Some(shell), Some(stack)) = (Shell::new(), support::stack("ze-1.8")) else {
        return;
    };
    let program = stack.compile("fixtures/clients/one-function.c", &[]);
    let run = |flags: &str, calls: &str| {
        let each = format!("for call in {calls}; do $program $call; done; true");
        let script = format!("$devsan run --suppressions known {flags} -- sh -c '{each}'");
        shell.command(&script).env("program", &program).run()
    };
    run("--update-baseline", "read").assert_exit(0);
    run("", "read read").assert_clean();
    run("", "fill")
        .assert_finds(&["out-of-bounds-copy"])
        .assert_says("but with another call");
    run("--report-dir found", "read write")
        .assert_finds(&["out-of-bounds-copy"])
        .assert_says("1 finding (1 suppressed)");
    shell
        .run("$devsan report found --suppressions known --fail-on-findings")
        .assert_exit(23);
    run("--update-baseline", "read write fill").assert_says("added 2 rules and dropped 0");
    run("", "fill write read").assert_clean();
}
