//! SYCL programs from DPC++, and dpnp, with their kernels running on the simulated GPU.

use std::path::Path;
use std::process::Command;

use crate::support::{self, Engine, Outcome, Run, repo};

const CALLS: &str = "fixtures/sycl/calls.cpp";
const FEATURES: &str = "fixtures/sycl/features.cpp";

/// Chooses between the two adapters that Unified Runtime has for Level Zero.
const ADAPTER: &str = "SYCL_UR_USE_LEVEL_ZERO_V2";

/// Each adapter, by default and with `--strict`.
const WAYS: [(&str, &[&str]); 4] = [
    ("0", &[]),
    ("1", &[]),
    ("0", &["--strict"]),
    ("1", &["--strict"]),
];

fn run(engine: Engine, (adapter, flags): (&str, &[&str]), program: &Path) -> Option<Command> {
    let mut command = engine.run(flags, Some("dpcpp"), program)?;
    command.env(ADAPTER, adapter);
    Some(command)
}

fn cases_of(source: &str) -> Vec<String> {
    let text = std::fs::read_to_string(repo(source)).unwrap();
    Vec::from_iter(
        text.lines()
            .filter_map(|line| Some(line.strip_prefix("CASE(")?.split_once(')')?.0.into())),
    )
}

/// With no argument, a program runs all its cases without their bugs.
#[track_caller]
fn assert_all_pass(source: &str, outcome: &Outcome) {
    let printed = Vec::from_iter(outcome.assert_clean().stdout.lines());
    assert!(
        cases_of(source)
            .iter()
            .all(|case| printed.contains(&&**case)),
        "{outcome}"
    );
    assert!(
        !outcome.stderr.contains("warning") && !outcome.stderr.contains("skipped"),
        "{outcome}"
    );
}

fn features_work_on(engine: Engine) -> Option<()> {
    let program = support::compile_sycl(
        FEATURES,
        &["-O2", "-g0", "-fsycl-device-code-split=per_kernel"],
    )?;
    for way in WAYS {
        let outcome = run(engine, way, &program)?.run();
        assert_all_pass(FEATURES, &outcome);
        assert!(
            outcome
                .stdout
                .contains("variables\n42 from a kernel\nprinting\n"),
            "{outcome}"
        );
    }
    Some(())
}

#[test]
fn kernels_give_right_results_on_pocl() {
    features_work_on(Engine::Pocl);
}

#[test]
fn kernels_give_right_results_on_intels_engine() {
    features_work_on(Engine::Intel);
}

fn calls() -> Option<std::path::PathBuf> {
    support::compile_sycl(CALLS, &["-O2"])
}

#[test]
fn each_bug_is_found_at_its_line_and_its_twin_is_clean() {
    let Some(program) = calls() else { return };
    for (index, way) in WAYS.into_iter().enumerate() {
        let Some(mut twins) = run(Engine::Pocl, way, &program) else {
            return;
        };
        assert_all_pass(CALLS, &twins.run());
        for case in cases_of(CALLS)
            .iter()
            .filter(|_| index < 2 || support::flag("LONG"))
        {
            run(Engine::Pocl, way, &program)
                .unwrap()
                .arg(case)
                .run()
                .assert_finds_marked(CALLS, case);
        }
    }
}

fn bug(case: &str, flags: &[&str]) -> Option<Outcome> {
    Some(run(Engine::Pocl, ("1", flags), &calls()?)?.arg(case).run())
}

#[test]
fn a_fault_has_its_exact_address_and_leaves_whole_reports() {
    let folder = tempfile::tempdir().unwrap();
    let junit = folder.path().join("junit.xml");
    let Some(outcome) = bug("heap_pointer", &["--junit", junit.to_str().unwrap()]) else {
        return;
    };
    let address = outcome
        .stderr
        .lines()
        .find_map(|line| line.strip_prefix("it reads "))
        .unwrap();
    outcome
        .assert_finds(&["device-fault"])
        .assert_says(&format!("device-fault on {address}\n"))
        .assert_says("terminate called")
        .assert_says("kernel Read (1 time)");
    assert!(std::fs::read_to_string(junit).unwrap().contains("<failure"));
}

#[test]
fn a_report_has_the_kernels_own_name_and_folds_the_runtimes_frames() {
    let Some((overflow, leak)) = bug("write_past_end", &[]).zip(bug("leak", &[])) else {
        return;
    };
    overflow.assert_says("kernel Number ");
    for outcome in [overflow, leak] {
        assert!(!outcome.stderr.contains("libur_loader.so.0+"), "{outcome}");
    }
}

fn dpnp_works_on(
    engine: Engine,
    (adapter, flags): (&str, &[&str]),
    count: Option<usize>,
) -> Option<()> {
    let mut command = engine.run(flags, Some("sycl"), support::dependency("sycl/bin/python")?)?;
    command
        .arg(repo("fixtures/sycl/arrays.py"))
        .args(count.map(|count| count.to_string()));
    let outcome = command
        .env(ADAPTER, adapter)
        .run_for(std::time::Duration::from_secs(600));
    assert_eq!(
        outcome.assert_clean().stdout.lines().count(),
        count.unwrap_or(28),
        "{outcome}"
    );
    Some(())
}

#[test]
fn dpnp_agrees_with_numpy_on_pocl() {
    // PoCL takes a minute to compile them all.
    let count = (!support::flag("LONG")).then_some(4);
    WAYS.into_iter()
        .try_for_each(|way| dpnp_works_on(Engine::Pocl, way, count));
}

#[test]
fn dpnp_agrees_with_numpy_on_intels_engine() {
    dpnp_works_on(Engine::Intel, WAYS[1], None);
}
