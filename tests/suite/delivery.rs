//! A finding reaches the launcher's exit code, whatever becomes of the process that had it.

use crate::cli::Shell;
use crate::support::Outcome;

/// Runs `script` under a launcher. It ignores the exit codes of its commands, as many do.
fn ignoring(shell: &Shell, flags: &str, script: &str) -> Outcome {
    shell.run(&format!(
        "TMPDIR=$PWD $devsan run {flags} -- sh -c '{script}\ntrue'"
    ))
}

#[test]
fn from_a_process_that_cannot_write_its_file() {
    let Some(shell) = Shell::new() else { return };
    for trouble in ["limit-files", "limit-descriptors", "change-user"] {
        ignoring(
            &shell,
            "--junit found.xml",
            &format!("$bugs {trouble} double-free"),
        )
        .assert_finds(&["double-free"])
        .assert_says("devsan: 1 finding;");
        assert!(shell.read("found.xml").contains("<failure"));
        ignoring(&shell, "", &format!("$bugs {trouble} clean")).assert_clean();
    }
}

#[test]
fn when_the_program_empties_its_temporary_folder() {
    let Some(shell) = Shell::new() else { return };
    ignoring(&shell, "", "$bugs double-free; rm -r devsan-*").assert_finds(&["double-free"]);
    ignoring(&shell, "", "rm -r devsan-*; $bugs double-free").assert_finds(&["double-free"]);
    ignoring(&shell, "", "$bugs clean; rm -r devsan-*").assert_clean();
}

#[test]
fn from_a_worker_that_outlives_the_program() {
    let Some(shell) = Shell::new() else { return };
    let late = |step| {
        ignoring(
            &shell,
            "--linger 100",
            &format!("(sleep 0.3; setsid -f $bugs {step}) &"),
        )
    };
    late("leak").assert_finds(&["leak"]);
    late("clean")
        .assert_clean()
        .assert_says(" in 1 process; ran on");
}

#[test]
fn a_daemon_is_named_and_left_running() {
    let Some(shell) = Shell::new() else { return };
    let script = "mkfifo stop; $devsan run --linger 0.5 -- sh -c 'cat stop &'; echo alive >stop";
    let outcome = shell.run(script);
    outcome
        .assert_clean()
        .assert_says("; still running, and not waited for beyond --linger: cat\n");
    assert_eq!(outcome.stdout, "alive\n");
    shell
        .run("$devsan run --linger soon true")
        .assert_exit(2)
        .assert_says("expected a number of seconds");
}

#[test]
fn a_report_that_cannot_be_read_fails_the_run() {
    let Some(shell) = Shell::new() else { return };
    ignoring(
        &shell,
        "",
        "printf {\\\"devsan\\\": >$DEVSAN_LAUNCHERS.other-host.jsonl",
    )
    .assert_exit(2)
    .assert_says("1 input could not be read");
}

#[test]
fn the_queue_of_a_launcher_that_was_killed_is_removed_by_the_next() {
    let Some(shell) = Shell::new() else { return };
    // The seventh column is the process that received last.
    let count = "awk -v pid=$(cat pid) '$7 == pid' /proc/sysvipc/msg | wc -l";
    shell.write("count", count);
    let script = "TMPDIR=$PWD $devsan run -- sh -c 'echo $PPID >pid; sh count; kill -9 $PPID'; $devsan run true; sh count";
    assert_eq!(shell.run(script).stdout, "1\n0\n");
}
