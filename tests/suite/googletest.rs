//! The GoogleTest listener, in the real GoogleTest.

use std::path::PathBuf;

use crate::runners::{STACK, after, baseline, command};
use crate::support::{Run, Stack, devsan, stack};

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
