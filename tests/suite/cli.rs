//! The launcher, and the other subcommands but `report`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::support::{self, Run, Stack};

const STACK: &str = "ze-1.8";

/// Runs shell scripts on a simulated GPU, in one folder. In them `$devsan` is the command under
/// test, and `$bugs` is `fixtures/clients/bugs.c`.
pub struct Shell {
    stack: &'static Stack,
    pub folder: tempfile::TempDir,
}

impl Shell {
    pub fn new() -> Option<Self> {
        Some(Self {
            stack: support::stack(STACK)?,
            folder: tempfile::tempdir().unwrap(),
        })
    }

    pub fn bugs(&self, flags: &[&str]) -> std::path::PathBuf {
        self.stack.compile("fixtures/clients/bugs.c", flags)
    }

    pub fn command(&self, script: &str) -> Command {
        let mut shell = self.stack.command("bash");
        shell.args(["-c", script]).current_dir(&self.folder);
        shell
            .env("devsan", support::devsan().get_program())
            .env("bugs", self.bugs(&[]));
        shell
    }

    pub fn run(&self, script: &str) -> support::Outcome {
        self.command(script).run()
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.folder.path().join(file)).unwrap()
    }

    pub fn write(&self, file: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.folder.path().join(file), contents).unwrap();
    }
}

#[test]
fn the_closing_line_counts_what_was_checked() {
    let Some(shell) = Shell::new() else { return };
    let outcome = shell.run("$devsan run -- sh -c '$bugs clean clean clean fork; $bugs clean'");
    let closing = "devsan: 0 findings; checked 4 allocations and 4 copies in 2 processes; ran on a simulated Level Zero GPU\n";
    assert_eq!(outcome.assert_clean().stderr, closing);
}

#[test]
fn the_closing_line_gives_the_share_that_had_guard_pages() {
    let Some(shell) = Shell::new() else { return };
    let script =
        "$bugs clean clean clean; DEVSAN_OPTIONS=\"$DEVSAN_OPTIONS guard_mb=0\" $bugs clean";
    let outcome = shell.run(&format!(
        "$devsan run --guard-pages back -- sh -c '{script}'"
    ));
    let closing = "in 2 processes; 75% of the allocations had guard pages;";
    assert!(outcome.assert_exit(0).stderr.contains(closing), "{outcome}");
    shell
        .run("$devsan run --guard-align 24 -- true")
        .assert_exit(2);
}

#[test]
fn a_swallowed_finding_fails_the_run() {
    let Some(shell) = Shell::new() else { return };
    for script in [
        "$devsan run -- sh -c '$bugs overcopy || true'",
        "$devsan run -- sh -c 'DEVSAN_OPTIONS= $bugs chdir overcopy; true'",
        "$devsan run -- sh -c '$devsan run -- $bugs overcopy; true'",
    ] {
        let outcome = shell.run(script);
        outcome.assert_finds(&["out-of-bounds-copy"]);
        assert!(
            outcome
                .stderr
                .lines()
                .last()
                .unwrap()
                .starts_with("devsan: 1 finding;"),
            "{outcome}"
        );
    }
}

#[test]
fn a_killed_process_loses_no_finding_and_is_named() {
    let Some(shell) = Shell::new() else { return };
    shell
        .run("$devsan run -- sh -c '$bugs overcopy overcopy leak kill; true'")
        .assert_finds(&["out-of-bounds-copy"])
        .assert_says("1 process ended with no leak check: bugs (pid ")
        .assert_says("checked at least 4 allocations and 2 copies in 1 process");
}

#[test]
fn a_process_that_outlives_the_launcher_says_that_nobody_reads_its_findings() {
    let Some(shell) = Shell::new() else { return };
    let late = |steps| {
        shell.run(&format!(
            "rm -f go; mkfifo go; $devsan run --linger 0 -- sh -c '(cat go; $bugs {steps}) &'; : >go"
        ))
    };
    late("clean").assert_clean();
    let outcome = late("overcopy leak");
    outcome
        .assert_says("will not count its findings; report_dir would keep them")
        .assert_says("SUMMARY");
    assert_eq!(outcome.stderr.matches("WARNING").count(), 1, "{outcome}");
}

#[test]
fn exit_codes() {
    let Some(shell) = Shell::new() else { return };
    for (script, code) in [
        ("$devsan run -- $bugs overcopy 7", 7),
        ("$devsan run --exitcode 9 -- $bugs overcopy", 9),
        ("$devsan run --exitcode 0 -- $bugs overcopy", 0),
        ("DEVSAN_OPTIONS=exitcode=5 $devsan run $bugs leak", 5),
        (
            "DEVSAN_OPTIONS=exitcode=5 $devsan run --exitcode=6 $bugs leak",
            6,
        ),
        ("$devsan run --detect-leaks off -- $bugs leak", 0),
        ("$devsan run --require-device true", 24),
        ("$devsan run --require-device false", 1),
        (
            "$devsan run --require-device -- sh -ec '/bin/true; $bugs clean; /bin/true'",
            0,
        ),
        ("$devsan run -- ./missing", 127),
        ("$devsan run -- /", 126),
    ] {
        shell.run(script).assert_exit(code);
    }
}

#[test]
fn with_no_launcher_require_device_judges_the_tree() {
    let Some(shell) = Shell::new() else { return };
    for (script, code) in [
        ("/bin/true && exit", 24),
        ("/bin/true && $bugs clean fork && exit", 0),
    ] {
        shell
            .command(script)
            .checked("require_device=1")
            .run()
            .assert_exit(code);
    }
}

#[test]
fn usage_errors_name_the_cause_and_run_nothing() {
    let Some(shell) = Shell::new() else { return };
    shell.write("bad.supp", "# known\nlaek:main\n");
    for (command, cause) in [
        ("$devsan run --halt-on-eror", "--halt-on-error"),
        ("$devsan run --check-at lunch", "the nearest is 'launch'"),
        ("$devsan run --redzone -1", "bad value '-1' for 'redzone'"),
        (
            "DEVSAN_OPTIONS=detect_leak=0 $devsan run",
            "the nearest is 'detect_leaks'",
        ),
        (
            "$devsan run --suppressions bad.supp",
            "bad.supp:2: unknown kind 'laek'; the nearest is 'leak'",
        ),
        (
            "$devsan run --suppressions none.supp",
            "none.supp: No such file",
        ),
        ("$devsan run --list-unused", "needs --suppressions"),
        (
            "$devsan run --junit bad.supp/out.xml",
            "cannot write bad.supp/out.xml",
        ),
        ("$devsan run --report-dir bad.supp/dir", "cannot write to"),
        ("$devsan reprot", "'report'"),
        (
            "DEVSAN_OPTIONS=suppressions=bad.supp LD_PRELOAD=$($devsan lib-path) env",
            "bad.supp:2:",
        ),
    ] {
        let outcome = shell.run(&format!("{command} -- echo ran"));
        assert_eq!(outcome.assert_exit(2).assert_says(cause).stdout, "");
    }
}

#[test]
fn the_program_keeps_its_streams_preloads_and_signal_state() {
    let Some(shell) = Shell::new() else { return };
    assert_eq!(shell.run("echo in | $devsan run cat").stdout, "in\n");
    let preload = shell
        .run("LD_PRELOAD=libm.so.6 $devsan run printenv LD_PRELOAD")
        .stdout;
    assert_eq!(
        preload,
        format!("{}:libm.so.6\n", support::lib_path().display())
    );
    shell
        .run("$devsan run test ! -e /proc/self/fd/0 <&-")
        .assert_exit(0);
    for traps in ["", "trap '' PIPE HUP;"] {
        let state = |launcher| {
            shell.run(&format!(
                "{traps} {launcher} grep -E 'Sig(Blk|Ign)' /proc/self/status"
            ))
        };
        // The C library ignores signals of its own, from 32 up, in a process that it spawns.
        let usual = |text: String| {
            text.lines()
                .map(|line| line[line.len() - 7..].to_owned())
                .collect::<Vec<_>>()
        };
        assert_eq!(
            usual(state("$devsan run").assert_exit(0).stdout.clone()),
            usual(state("").stdout)
        );
    }
}

#[test]
fn a_program_that_ignores_preloads_is_explained() {
    let Some(shell) = Shell::new() else { return };
    shell.write("main.c", "int main(void) { return 0; }");
    shell
        .run("gcc -static main.c -o static && echo '#!./static' >script && chmod +x script")
        .assert_exit(0);
    shell
        .run("$devsan run ./static")
        .assert_says("./static is statically linked");
    let outcome = shell.run("$devsan doctor ./script");
    assert!(
        outcome
            .assert_exit(1)
            .stdout
            .contains("FAILED: ./static is statically linked"),
        "{outcome}"
    );

    // Only a program that changes who the user is loses its preloads.
    let setuid = ["/usr/bin/su", "/usr/bin/passwd"]
        .into_iter()
        .find(|path| fs::exists(path).unwrap())
        .unwrap();
    let script = "[ $EUID = 0 ] && cp /bin/true own && chown 1 own && chmod u+s own && set ./own";
    let outcome = shell.run(&format!("{script}; $devsan doctor ${{1:-{setuid}}}"));
    assert!(
        outcome.assert_exit(1).stdout.contains("is setuid"),
        "{outcome}"
    );
}

#[test]
fn unpacking_is_private_and_safe_from_concurrent_runs() {
    let Some(shell) = Shell::new() else { return };
    let outcome = shell.run(
        "export DEVSAN_CACHE_DIR=cache; for _ in 1 2 3 4; do $devsan run true & done; wait; $devsan lib-path",
    );
    assert_eq!(
        outcome
            .stderr
            .lines()
            .filter(|line| line.starts_with("devsan: 0 "))
            .count(),
        4
    );
    assert_eq!(outcome.stderr.lines().count(), 4, "{outcome}");
    let library = std::path::Path::new(outcome.stdout.trim_end());
    assert!(fs::read(library).unwrap() == fs::read(support::lib_path()).unwrap());
    assert_eq!(fs::read_dir(library.parent().unwrap()).unwrap().count(), 1);
    for path in library.ancestors().take(3) {
        assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o077, 0);
    }
}

#[test]
fn an_unfit_folder_is_passed_over_or_the_cure_is_named() {
    let Some(shell) = Shell::new() else { return };
    let unset = "unset DEVSAN_CACHE_DIR XDG_CACHE_HOME XDG_RUNTIME_DIR";
    for home in ["/proc/read-only", "$PWD/a\\ space"] {
        let outcome = shell.run(&format!(
            "{unset}; HOME={home} TMPDIR=$PWD $devsan run printenv LD_PRELOAD"
        ));
        assert!(
            outcome
                .assert_exit(0)
                .stdout
                .starts_with(shell.folder.path().to_str().unwrap()),
            "{outcome}"
        );
    }
    for (folder, cause) in [
        ("open", "other users can write to it"),
        ("/proc/none", "/proc/none: "),
    ] {
        shell
            .run(&format!(
                "mkdir -pm 777 open; DEVSAN_CACHE_DIR={folder} $devsan lib-path"
            ))
            .assert_exit(2)
            .assert_says(cause)
            .assert_says("Set DEVSAN_CACHE_DIR");
    }
}

#[test]
fn a_noexec_folder_is_refused() {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
    let Some(shell) = Shell::new() else { return };
    let script = if mounts
        .lines()
        .rfind(|line| line.contains(" /dev/shm "))
        .is_some_and(|line| line.contains("noexec"))
    {
        "d=$(mktemp -dp /dev/shm); trap 'rm -r $d' EXIT; DEVSAN_CACHE_DIR=$d $devsan lib-path"
    } else if shell.run("unshare -rm true").code == 0 {
        "mkdir d; unshare -rm sh -c 'mount -t tmpfs -o noexec,mode=700 none d && DEVSAN_CACHE_DIR=d $devsan lib-path'"
    } else {
        return support::skip("no noexec folder, and no namespace to mount one in").unwrap_or(());
    };
    shell
        .run(script)
        .assert_exit(2)
        .assert_says("mounted noexec")
        .assert_says("Set DEVSAN_CACHE_DIR");
}

#[test]
fn bash_completes_a_flag() {
    let Some(shell) = Shell::new() else { return };
    let outcome = shell.run(
        "source <($devsan completions bash); COMP_WORDS=(devsan run --halt); COMP_CWORD=2
         _devsan devsan --halt run; echo ${COMPREPLY[*]}",
    );
    assert_eq!(outcome.stdout, "--halt-on-error\n");
}

#[test]
fn help_begins_with_examples_that_parse_and_groups_the_flags() {
    let outcome = support::devsan().args(["run", "-h"]).run();
    let mut paragraphs = outcome.assert_exit(0).stdout.split("\n\n");
    let examples = paragraphs
        .next()
        .unwrap()
        .strip_prefix("Examples:\n")
        .unwrap();
    assert!(
        paragraphs.all(|group| group.lines().count() <= 12),
        "{outcome}"
    );
    for example in examples.lines() {
        let words = example
            .split_whitespace()
            .skip(1)
            .take_while(|word| *word != "--");
        let mut command = support::devsan();
        let folder = tempfile::tempdir().unwrap();
        command
            .args(words)
            .args(["--", "false"])
            .current_dir(&folder)
            .run()
            .assert_exit(1);
    }
}
