//! SYCL programs from DPC++, and dpnp, with their kernels running on the simulated GPU.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use crate::support::{self, Engine, Outcome, Run, cases_of, repo};

const CALLS: &str = "fixtures/sycl/calls.cpp";
const KERNELS: &str = "fixtures/sycl/kernels.cpp";
const UNWRITTEN: &str = "fixtures/sycl/unwritten.cpp";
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

const DETECTING: (&str, &[&str]) = ("1", &["--detect-uninitialized"]);

fn run(engine: Engine, (adapter, flags): (&str, &[&str]), program: &Path) -> Option<Command> {
    let mut command = engine.run(flags, Some("dpcpp"), program)?;
    command.env(ADAPTER, adapter);
    Some(command)
}

fn features_work_on(engine: Engine) -> Option<()> {
    let program = support::compile_sycl(
        FEATURES,
        &["-O2", "-g0", "-fsycl-device-code-split=per_kernel"],
    )?;
    for way in WAYS.into_iter().chain([DETECTING]) {
        let outcome = run(engine, way, &program)?.run();
        outcome
            .assert_all_pass(FEATURES)
            .assert_says("checked 100% of the accesses");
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

fn calls() -> Option<PathBuf> {
    support::compile_sycl(CALLS, &["-O2"])
}

/// The bugs take turns at the ways, unless there is time for each to have all.
fn bugs_are_found(
    source: &str,
    program: Option<PathBuf>,
    engine: Engine,
    flags: &[&str],
) -> Option<()> {
    let program = program?;
    for (turn, (adapter, strictness)) in WAYS.into_iter().enumerate() {
        let command = || run(engine, (adapter, &[strictness, flags].concat()), &program);
        command()?.run().assert_all_pass(source);
        for (index, case) in cases_of(source).iter().enumerate() {
            if index % WAYS.len() == turn || support::flag("LONG") {
                command()?
                    .arg(case)
                    .run()
                    .assert_finds_marked(&[source], case);
            }
        }
    }
    Some(())
}

#[test]
fn each_bad_call_is_found_at_its_line_with_kernels_unchecked() {
    bugs_are_found(
        CALLS,
        calls(),
        Engine::Pocl,
        &["--kernel-checks=off", "--guard-pages=off"],
    );
}

#[test]
fn each_bad_access_is_found_at_the_kernels_line() {
    bugs_are_found(
        KERNELS,
        support::compile_sycl(KERNELS, &["-O2"]),
        Engine::Pocl,
        &[],
    );
}

#[test]
fn each_bad_access_of_an_unoptimized_kernel_is_found_too() {
    bugs_are_found(
        KERNELS,
        support::compile_sycl(KERNELS, &["-O0"]),
        Engine::Intel,
        &[],
    );
}

/// Intel's engine gives each lane of a vector its own private arrays, but not its own addresses of them.
#[test]
fn a_private_arrays_offset_is_right_in_vectorized_code() {
    let Some(program) = support::compile_sycl(UNWRITTEN, &["-O2"]) else {
        return;
    };
    let Some(mut command) = run(Engine::Intel, DETECTING, &program) else {
        return;
    };
    command
        .arg("private_array")
        .run()
        .assert_says("reads 4 bytes at offset 60 of a 64-byte private array");
}

#[test]
fn each_read_of_unwritten_memory_is_found_at_its_line() {
    let builds = [
        ("-O2", Engine::Pocl),
        ("-O0", Engine::Intel),
        ("-O2", Engine::Intel),
    ];
    for (level, engine) in builds
        .into_iter()
        .take(if support::flag("LONG") { 3 } else { 1 })
    {
        bugs_are_found(
            UNWRITTEN,
            support::compile_sycl(UNWRITTEN, &[level]),
            engine,
            &["--detect-uninitialized"],
        );
    }
}

#[test]
fn a_kernels_report_has_the_work_item_the_argument_and_the_launch() {
    let Some(program) = support::compile_sycl(KERNELS, &["-O2"]) else {
        return;
    };
    let Some(mut command) = run(Engine::Pocl, WAYS[0], &program) else {
        return;
    };
    command
        .arg("write_past_end")
        .run()
        .assert_says("kernel Number writes 4 bytes at offset 256 of a 256-byte device buffer: 4 bytes past its end\n")
        .assert_says("in work-group (3,0,0), work-item (15,0,0), through argument 0 (values)\n")
        .assert_says("a grid of (4,1,1) work-groups with (16,1,1) work-items, launched by ")
        .assert_says("kernel Number (3 times)\n");
}

fn bug(case: &str, flags: &[&str]) -> Option<Outcome> {
    Some(
        run(
            Engine::Pocl,
            ("1", &[flags, &["--kernel-checks=off"]].concat()),
            &calls()?,
        )?
        .arg(case)
        .run(),
    )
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

/// Returns a digest of each result, which agrees with NumPy's.
fn dpnp(engine: Engine, (adapter, flags): (&str, &[&str]), count: usize) -> Option<String> {
    let mut command = engine.run(flags, Some("sycl"), support::dependency("sycl/bin/python")?)?;
    command
        .arg(repo("fixtures/sycl/arrays.py"))
        .arg(count.to_string());
    let outcome = command
        .env(ADAPTER, adapter)
        .run_for(Duration::from_secs(900));
    assert_eq!(
        outcome.assert_clean().stdout.lines().count(),
        count,
        "{outcome}"
    );
    assert!(
        !outcome.stderr.contains("not checked") && !outcome.stderr.contains("skipped"),
        "{outcome}"
    );
    Some(outcome.stdout)
}

/// An engine takes a minute or more to compile all 28 operations.
fn dpnp_works_on(engine: Engine, quick: usize, ways: &[(&str, &[&str])]) -> Option<()> {
    let count = if support::flag("LONG") { 28 } else { quick };
    let unchecked = dpnp(engine, ("1", &["--kernel-checks=off"]), count)?;
    for &way in ways {
        assert_eq!(dpnp(engine, way, count)?, unchecked);
    }
    Some(())
}

#[test]
fn dpnp_gives_the_same_results_checked_on_pocl() {
    dpnp_works_on(Engine::Pocl, 4, &WAYS);
}

#[test]
fn dpnp_gives_the_same_results_checked_on_intels_engine() {
    dpnp_works_on(
        Engine::Intel,
        10,
        &[WAYS[1], DETECTING][..if support::flag("LONG") { 2 } else { 1 }],
    );
}
