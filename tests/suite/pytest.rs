//! The pytest plugin, in the real pytest.

use std::fs;
use std::path::Path;

use crate::runners::{STACK, after, baseline, command};
use crate::support::{Outcome, Run, dependency, repo, stack};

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
fn pytests_summary_has_the_finding_once_although_the_test_raised() {
    for workers in ["-n0", "-n1"] {
        // As in CI, that has the summary show whole messages.
        let Some(outcome) = pytest(&["-vv", "--show-capture=all", workers, "raises.py"]) else {
            return;
        };
        let stdout = &outcome.assert_exit(1).stdout;
        let (details, summary) = stdout.split_once("short test summary").unwrap();
        assert_eq!(
            stdout.matches("ERROR: DevSanitizer").count(),
            1,
            "{outcome}"
        );
        assert!(
            summary.contains("::test_wrong_result - DevSanitizer: double-free ")
                && details.contains("not close")
                && !summary.contains("not close"),
            "{outcome}"
        );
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
fn xdist_replaces_a_worker_whose_gpu_has_faulted() {
    let Some(outcome) = pytest(&["-n1", "wild_write.py"]) else {
        return;
    };
    let stdout = &outcome.assert_exit(1).stdout;
    assert!(stdout.contains(" 6 failed, 6 passed in "), "{outcome}");
    let mut failed = after("FAILED wild_write.py::", stdout).into_iter();
    assert!(failed.all(|test| test.contains("True")), "{outcome}");
}
