//! The recipes of docs/ci.md, each with the real tool.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::support::{Binding, Outcome, Run, Stack, dependency, devsan, repo, stack, tool};

pub const STACK: &str = "ze-1.8";

/// `program` on the simulated GPU, with `devsan` on its `PATH`.
pub fn command(gpu: &Stack, program: impl AsRef<OsStr>) -> Command {
    let mut command = gpu.with_libgpu(program.as_ref(), Binding::Linked);
    command.env("PATH", std::env::var_os("PATH").unwrap());
    command.prepend("PATH", Path::new(devsan().get_program()).parent().unwrap());
    command
}

/// The word after `prefix` in each line of `text` that has it.
pub fn after<'a>(prefix: &str, text: &'a str) -> BTreeSet<&'a str> {
    let word = |line: &'a str| line.split_once(prefix)?.1.split_whitespace().next();
    text.lines().filter_map(word).collect()
}

/// The code blocks of docs/ci.md that are in `language`.
fn documented(language: &str) -> Vec<String> {
    crate::installed::blocks("docs/ci.md", language)
}

#[test]
fn the_guide_leads_from_old_bugs_to_a_build_that_only_new_ones_fail() {
    let Some(gpu) = stack(STACK) else { return };
    let project = tempfile::tempdir().unwrap();
    let case = gpu.compile_portable("fixtures/runners/case.c", &[]);
    let script = project.path().join("run-tests");
    fs::write(
        &script,
        "#!/bin/sh\nfor name in $CASES; do \"$CASE\" $name; done; exit 0\n",
    )
    .unwrap();
    fs::set_permissions(&script, PermissionsExt::from_mode(0o700)).unwrap();
    let run = |step: &str, cases: &str| {
        let mut shell = command(gpu, "sh");
        shell.env("CASE", &case).env("CASES", cases);
        shell.args(["-c", step]).current_dir(&project).run()
    };

    let [look, baseline, guard] = &documented("sh")[..] else {
        panic!("the guide has three commands");
    };
    let found = run(look, "clean leak");
    assert!(
        found.stdout.contains("exit code 23") && found.stdout.contains("Leak of 1000"),
        "{found}"
    );
    run(baseline, "").assert_exit(0);
    run(guard, "clean leak").assert_clean();
    run(guard, "").assert_exit(24);
    run(guard, "leak double-free").assert_finds(&["double-free"]);
    let flags = guard
        .trim_start_matches("devsan run")
        .split(" -- ")
        .next()
        .unwrap();
    assert!(documented("yaml")[0].contains(flags));
}

#[test]
fn the_workflows_are_valid() {
    let Some(actionlint) = dependency("actionlint/bin/actionlint") else {
        return;
    };
    let workflow = tempfile::NamedTempFile::new().unwrap();
    fs::write(&workflow, &documented("yaml")[0]).unwrap();
    Command::new(actionlint)
        .arg(workflow.path())
        .args([".github/workflows/ci.yml", ".github/workflows/release.yml"])
        .current_dir(repo(""))
        .run()
        .assert_exit(0);
}

/// Returns the option that applies the baseline of what `run` finds with the option that it is given.
pub fn baseline(folder: &Path, run: impl FnOnce(&str) -> Option<Outcome>) -> Option<String> {
    let (found, known) = (folder.join("found"), folder.join("known"));
    run(&format!("report_dir='{}'", found.display()))?.assert_exit(1);
    let mut report = devsan();
    report.args(["report", "--format", "suppressions", "-o"]);
    report.arg(&known).arg(found).run().assert_exit(0);
    Some(format!("suppressions='{}'", known.display()))
}

#[test]
fn ctest_fails_the_guilty_tests() {
    let (Some(gpu), Some(cmake)) = (stack(STACK), tool("cmake")) else {
        return;
    };
    let build = tempfile::tempdir().unwrap();
    let case = gpu.compile_portable("fixtures/runners/case.c", &[]);
    let mut configure = Command::new(cmake);
    configure
        .arg(format!("-DCASE={}", case.display()))
        .arg(repo("fixtures/runners/ctest"));
    configure.current_dir(&build).run().assert_exit(0);

    let outcome = command(gpu, "devsan")
        .args(["run", "--", "ctest"])
        .current_dir(&build)
        .run();
    let (_, failed) = outcome
        .assert_exit(8)
        .stdout
        .split_once("tests FAILED")
        .unwrap();
    assert_eq!(
        after(" - ", failed),
        ["double-free", "leak"].into(),
        "{outcome}"
    );
}

#[test]
fn cargo_and_nextest_fail_on_a_leak() {
    let Some(gpu) = stack(STACK) else { return };
    let project = tempfile::tempdir().unwrap();
    for entry in ["Cargo.toml", "src"] {
        let original = repo("fixtures/runners/cargo").join(entry);
        std::os::unix::fs::symlink(original, project.path().join(entry)).unwrap();
    }
    let run = |line: &str| {
        let mut shell = command(gpu, "sh");
        shell.env(
            "LIBRARY_PATH",
            gpu.libgpu(Binding::Linked).parent().unwrap(),
        );
        shell
            .env("CARGO_TARGET_DIR", "target")
            .env("CARGO_TERM_COLOR", "never");
        shell
            .args(["-c", &format!("PATH=$PATH:$DEPS/nextest/bin; {line}")])
            .current_dir(&project)
            .run()
    };
    run("devsan run -- cargo test clean").assert_clean();
    run("devsan run -- cargo test").assert_finds(&["leak"]);
    let runner = format!(
        "CARGO_TARGET_{}_UNKNOWN_LINUX_GNU_RUNNER",
        std::env::consts::ARCH.to_uppercase()
    );
    for prefix in ["devsan run --", &format!("{runner}='devsan run --'")] {
        let outcome = run(&format!("{prefix} cargo nextest run --no-fail-fast"));
        outcome
            .assert_exit(100)
            .assert_says("1 passed, 1 failed")
            .assert_says("Leak of 1000");
        let failed = |line: &str| line.contains(" FAIL [") && line.ends_with(" leak");
        assert!(outcome.stderr.lines().any(failed), "{outcome}");
    }
}

/// Runs `mpi.c` on four ranks, which talk over shared memory and the loopback interface alone.
fn mpirun(flags: &[&str], exit_code: &str, found: &Path) -> Option<Outcome> {
    let (gpu, mpicc) = stack(STACK).zip(tool("mpicc"))?;
    let show = Command::new(mpicc).arg("--showme").run();
    let flags: Vec<_> = show
        .stdout
        .split_whitespace()
        .skip(1)
        .chain(flags.iter().copied())
        .collect();
    let mut mpirun = command(gpu, tool("mpirun")?);
    mpirun.args("--oversubscribe --bind-to none --host localhost:4 -n 4".split(' '));
    for setting in [
        "pml ob1",
        "btl self,vader",
        "oob_tcp_if_include lo",
        "mpi_yield_when_idle 1",
    ] {
        mpirun.arg("--mca").args(setting.split(' '));
    }
    // SAFETY: `geteuid` has no preconditions.
    mpirun.args((unsafe { libc::geteuid() } == 0).then_some("--allow-run-as-root"));
    // hwloc would otherwise look for displays and GPUs.
    mpirun.env("HWLOC_COMPONENTS", "-gl,-opencl,-levelzero");
    mpirun
        .args(["devsan", "run", "--exitcode", exit_code, "--report-dir"])
        .arg(found)
        .arg("--");
    Some(
        mpirun
            .arg(gpu.compile_portable("fixtures/runners/mpi.c", &flags))
            .run(),
    )
}

#[test]
fn four_mpi_ranks_share_a_folder() {
    let found = tempfile::tempdir().unwrap();
    let Some(twin) = mpirun(&["-DTWIN"], "23", found.path()) else {
        return;
    };
    twin.assert_clean();
    mpirun(&[], "0", found.path()).unwrap().assert_exit(0);

    let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let mut seen = Vec::new();
    for file in fs::read_dir(&found).unwrap() {
        for line in fs::read_to_string(file.unwrap().path()).unwrap().lines() {
            let record: Value = serde_json::from_str(line).unwrap();
            assert_eq!(record["host"], host.trim());
            let rank = record["rank"].as_u64().unwrap();
            seen.extend(
                record["finding"]["kind"]
                    .as_str()
                    .map(|kind| format!("{kind} {rank}")),
            );
        }
    }
    seen.sort();
    assert_eq!(
        seen,
        ["double-free 2", "leak 0", "leak 1", "leak 2", "leak 3"]
    );

    let merged = devsan()
        .args(["report", "--format", "junit"])
        .arg(found.path())
        .run();
    assert_eq!(merged.stdout.matches("<failure").count(), 2, "{merged}");
    mpirun(&[], "23", found.path()).unwrap().assert_exit(23);
}
