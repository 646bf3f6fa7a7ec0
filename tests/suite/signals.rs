//! Signals pass through the launcher as if it were not there.

use std::io::{BufRead, BufReader};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};

use crate::support::{self, Run};

#[test]
fn signals_reach_the_program_and_its_death_is_the_launchers() {
    for (script, signal, ending) in [
        (
            "trap 'exit 5' USR1; echo; while :; do sleep .05; done",
            libc::SIGUSR1,
            (Some(5), None),
        ),
        (
            "echo; exec sleep 100",
            libc::SIGTERM,
            (None, Some(libc::SIGTERM)),
        ),
    ] {
        let mut devsan = support::devsan();
        devsan.args(["run", "--", "sh", "-c", script]);
        let mut launcher = devsan
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        BufReader::new(launcher.stdout.as_mut().unwrap())
            .read_line(&mut String::new())
            .unwrap();
        // SAFETY: `kill` takes no pointer, and the id is that of our own child.
        unsafe { libc::kill(launcher.id().cast_signed(), signal) };
        let output = launcher.wait_with_output().unwrap();
        assert_eq!((output.status.code(), output.status.signal()), ending);
        assert!(String::from_utf8_lossy(&output.stderr).contains("devsan: 0 findings"));
    }
}

#[test]
fn the_launcher_stops_when_its_program_stops_itself() {
    let mut launcher: Command = support::devsan();
    launcher
        .args(["run", "--", "sh", "-c", "kill -TSTP $$; exit 7"])
        .process_group(0);
    let mut child = launcher.spawn().unwrap();
    let (id, mut status) = (child.id().cast_signed(), 0);
    let has_stopped = (0..6000).any(|_| {
        std::thread::sleep(std::time::Duration::from_millis(10));
        // SAFETY: the id is that of our own child, and the status outlives the call.
        unsafe { libc::waitpid(id, &raw mut status, libc::WUNTRACED | libc::WNOHANG) == id }
    });
    // SAFETY: the group holds only the child's processes.
    unsafe { libc::kill(-id, libc::SIGCONT) };
    assert!(has_stopped && libc::WIFSTOPPED(status));
    assert_eq!(child.wait().unwrap().code(), Some(7));
}

#[test]
fn a_signal_to_the_group_arrives_once_and_so_does_one_to_the_launcher() {
    let program = support::compile("fixtures/clients/signals.c", &[]);
    let outcome = support::devsan().arg("run").arg(program).run();
    assert_eq!(outcome.assert_exit(0).stdout, "2\n");
}

#[test]
fn a_signal_to_every_process_of_the_launchers_executable_is_handed_on() {
    let script = r#"trap 'exit 5' TERM
        for id in $(cat /proc/$PPID/task/*/children) $PPID; do
            if [ /proc/$id/exe -ef /proc/$PPID/exe ]; then kill $id; fi
        done
        while :; do sleep .05; done"#;
    let command = ["run", "--", "sh", "-c", script];
    support::devsan().args(command).run().assert_exit(5);
}
