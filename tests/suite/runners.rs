//! The recipes of docs/ci.md, each with the real tool.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::support::{Binding, Outcome, Run, Stack, dependency, devsan, repo, stack, tool};

const STACK: &str = "ze-1.8";

/// `program` on the simulated GPU, with `devsan` on its `PATH`.
fn command(gpu: &Stack, program: impl AsRef<OsStr>) -> Command {
    let mut command = gpu.with_libgpu(program.as_ref(), Binding::Linked);
    command.env("PATH", std::env::var_os("PATH").unwrap());
    command.prepend("PATH", Path::new(devsan().get_program()).parent().unwrap());
    command
}

/// The word after `prefix` in each line of `text` that has it.
fn after<'a>(prefix: &str, text: &'a str) -> BTreeSet<&'a str> {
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
    assert!(documented("yaml")[0].contains(guard));
}

#[test]
fn the_workflow_is_valid() {
    let Some(actionlint) = dependency("actionlint/bin/actionlint") else {
        return;
    };
    let workflow = tempfile::NamedTempFile::new().unwrap();
    fs::write(&workflow, &documented("yaml")[0]).unwrap();
    Command::new(actionlint)
        .arg(workflow.path())
        .run()
        .assert_exit(0);
}

fn pytest(arguments: &[&str]) -> Option<Outcome> {
    pytest_with("", arguments)
}

fn pytest_with(options: &str, arguments: &[&str]) -> Option<Outcome> {
    let mut pytest = command(stack(STACK)?, dependency("runners/bin/pytest")?);
    pytest.env("DEVSAN_OPTIONS", options);
    pytest
        .env("PYTHONPATH", repo("src/integrations"))
        .env("PYTEST_PLUGINS", "pytest_devsan");
    // Where Python's compiled files harm no one, and spare the next run most of its time.
    pytest.env(
        "PYTHONPYCACHEPREFIX",
        Path::new(env!("CARGO_TARGET_TMPDIR")).join("pycache"),
    );
    pytest
        .args(["--devsan", "-p", "no:cacheprovider", "--show-capture=no"])
        .args(arguments);
    Some(pytest.current_dir(repo("fixtures/runners/pytest")).run())
}

#[test]
fn pytest_blames_no_correct_test() {
    let Some(outcome) = pytest(&["test_clean.py"]) else {
        return;
    };
    assert!(
        outcome
            .assert_clean()
            .stdout
            .contains(" 9 passed, 1 xfailed "),
        "{outcome}"
    );
}

#[test]
fn pytest_charges_each_finding_to_its_test_and_shows_the_python_line() {
    for workers in ["-n0", "-n2"] {
        let Some(outcome) = pytest(&[workers]) else {
            return;
        };
        let stdout = &outcome.assert_exit(1).stdout;
        let failed = [
            "test_double_free[0]",
            "test_double_free[1]",
            "test_überlauf",
        ];
        assert_eq!(
            after("FAILED test_bugs.py::", stdout),
            failed.into(),
            "{outcome}"
        );
        assert_eq!(
            after("ERROR test_bugs.py::", stdout),
            ["test_leak", "test_thread"].into(),
            "{outcome}"
        );
        assert!(
            stdout.contains(" 3 failed, 11 passed, 1 xfailed, 2 errors "),
            "{outcome}"
        );

        let source = fs::read_to_string(repo("fixtures/runners/pytest/test_bugs.py")).unwrap();
        for (number, line) in (1..).zip(source.lines()) {
            let Some((_, test)) = line.split_once("  # ") else {
                continue;
            };
            let place = format!("test_bugs.py:{number}\n");
            let sections = stdout
                .split("\n__")
                .filter(|text| text.lines().next().unwrap().contains(test));
            let shown: Vec<_> = sections.map(|text| text.contains(&place)).collect();
            assert!(
                !shown.is_empty() && !shown.contains(&false),
                "no {place}{outcome}"
            );
        }
    }
}

#[test]
fn pytest_can_hold_leaks_back_until_exit() {
    let Some(outcome) = pytest_with("defer_leaks=1", &["caches.py"]) else {
        return;
    };
    outcome
        .assert_finds(&["leak"])
        .assert_says("/caches.py::test_leaks\n")
        .assert_says("devsan: 1 finding;");
    assert!(outcome.stdout.contains(" 2 passed "), "{outcome}");
}

/// Returns the option that applies the baseline of what `run` finds with the option that it is given.
fn baseline(folder: &Path, run: impl FnOnce(&str) -> Option<Outcome>) -> Option<String> {
    let (found, known) = (folder.join("found"), folder.join("known"));
    run(&format!("report_dir='{}'", found.display()))?.assert_exit(1);
    let mut report = devsan();
    report.args(["report", "--format", "suppressions", "-o"]);
    report.arg(&known).arg(found).run().assert_exit(0);
    Some(format!("suppressions='{}'", known.display()))
}

#[test]
fn a_baseline_of_pytest_holds_with_workers_in_another_order_and_for_a_new_user_of_a_cache() {
    let folder = tempfile::tempdir().unwrap();
    let [leak, double_free] = ["test_bugs.py::test_leak", "test_bugs.py::test_double_free"];
    let old = [leak, double_free, "shared_cache.py::test_old"];
    let Some(options) = baseline(folder.path(), |options| pytest_with(options, &old)) else {
        return;
    };
    let all = ["-n2", "shared_cache.py", double_free, leak];
    let outcome = pytest_with(&options, &all).unwrap();
    outcome.assert_exit(1).assert_says("devsan: 1 finding (");
    assert!(
        after("ERROR shared_cache.py::", &outcome.stdout) == ["test_leaks"].into()
            && outcome.stdout.contains(" 6 passed, 1 error ")
            && !outcome.stdout.contains("/_pytest/"),
        "{outcome}"
    );
}

fn googletest(gpu: &Stack, source: &str) -> PathBuf {
    let config = devsan().args(["config", "--cflags"]).run();
    let mut flags: Vec<_> = config.assert_exit(0).stdout.split_whitespace().collect();
    flags.push("-lgtest");
    gpu.compile_portable(format!("fixtures/runners/{source}"), &flags)
}

#[test]
fn a_baseline_of_googletest_holds_whichever_test_fills_a_cache() {
    let Some(gpu) = stack(STACK) else { return };
    let (tests, folder) = (
        googletest(gpu, "gtest-cache.cpp"),
        tempfile::tempdir().unwrap(),
    );
    let run = |options: &str, filter: &str, seed: u32| {
        let mut command = command(gpu, &tests);
        command.args([
            format!("--gtest_filter={filter}"),
            format!("--gtest_random_seed={seed}"),
        ]);
        command.arg("--gtest_shuffle").checked(options).run()
    };
    let known = baseline(folder.path(), |options| Some(run(options, "*.Old", 1))).unwrap();
    run(&known, "Cache.New", 1).assert_clean();
    let traced = format!("{known} host_heap=1");
    run(&traced, "Cache.New", 1).assert_clean();
    run(&traced, "Leak.New", 1)
        .assert_exit(1)
        .assert_says("lost: ");
    for seed in 1..=4 {
        run(&known, "Cache.*:Leak.Old", seed).assert_clean();
        // What one process leaks twice is no cache.
        run(&known, "Cache.*:Leak.*", seed)
            .assert_exit(1)
            .assert_says(" in scratch");
    }

    let later = folder.path().join("found");
    run(&format!("report_dir='{}'", later.display()), "Cache.New", 1).assert_exit(1);
    let mut report = devsan();
    report.args(["report", "--fail-on-findings", "--suppressions"]);
    report
        .arg(folder.path().join("known"))
        .arg(later)
        .run()
        .assert_exit(0);
}

#[test]
fn googletest_can_hold_leaks_back_until_exit() {
    let Some(gpu) = stack(STACK) else { return };
    let mut tests = command(gpu, googletest(gpu, "gtest-cache.cpp"));
    tests.arg("--gtest_filter=Freed.*:Leak.Old");
    let outcome = tests.checked("").run();
    assert!(outcome.stdout.contains(" 3 FAILED TESTS"), "{outcome}");
    let outcome = tests.checked("defer_leaks=1").run();
    outcome
        .assert_finds(&["leak"])
        .assert_says("in scope Leak.Old\n");
    assert_eq!(outcome.reports().count(), 1, "{outcome}");
    assert!(outcome.stdout.contains("[  PASSED  ] 3 tests"), "{outcome}");
}

#[test]
fn googletest_charges_each_finding_to_its_test() {
    let Some(gpu) = stack(STACK) else { return };
    let tests = googletest(gpu, "gtest.cpp");

    let outcome = command(gpu, "devsan").args(["run", "--"]).arg(&tests).run();
    let stdout = &outcome.assert_exit(1).stdout;
    assert_eq!(
        after("[  FAILED  ] Bugs.", stdout),
        ["DoubleFree", "Leak"].into(),
        "{outcome}"
    );
    assert!(
        stdout.contains("[  PASSED  ] 3 tests") && stdout.contains("Leak of 300"),
        "{outcome}"
    );

    let filter = "--gtest_filter=-Bugs.*";
    command(gpu, &tests)
        .arg(filter)
        .checked("")
        .run()
        .assert_clean();
    command(gpu, &tests)
        .arg("--gtest_filter=Bugs.Leak")
        .run()
        .assert_clean();
}

#[test]
fn pytest_skips_the_tests_after_a_guard_page_fault() {
    let Some(outcome) = pytest_with("guard_pages=back", &["guard_pages.py"]) else {
        return;
    };
    let stdout = &outcome.assert_exit(1).stdout;
    assert_eq!(
        after("FAILED guard_pages.py::", stdout),
        ["test_guilty"].into(),
        "{outcome}"
    );
    assert!(
        stdout.contains(" 1 failed, 1 passed, 1 skipped in "),
        "{outcome}"
    );
}

#[test]
fn googletest_skips_the_tests_after_a_guard_page_fault() {
    let Some(gpu) = stack(STACK) else { return };
    let tests = googletest(gpu, "gtest-guard-pages.cpp");
    let outcome = command(gpu, &tests).checked("guard_pages=back").run();
    let stdout = &outcome.assert_exit(1).stdout;
    for (verdict, test) in [
        ("[       OK ]", "Before"),
        ("[  FAILED  ]", "Guilty"),
        ("[  SKIPPED ]", "After"),
    ] {
        assert_eq!(
            after(&format!("{verdict} Guard."), stdout),
            [test].into(),
            "{outcome}"
        );
    }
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
