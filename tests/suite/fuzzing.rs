//! The harnesses of `fixtures/fuzz`, under real fuzzers, from an empty corpus and a fixed seed.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::library::{built, config, rustc};
use crate::support::{self, Outcome, Run, Stack, repo};

const PLANTED: [&str; 3] = ["double-free", "leak", "out-of-bounds-copy"];
const LIBFUZZER: [&str; 4] = ["-seed=1", "-runs=5000000", "-max_len=16", "-len_control=0"];

/// Builds a C harness as the guide does.
fn cc(compiler: &str, stack: &Stack, harness: &str, flags: &[&str]) -> Option<PathBuf> {
    support::tool(compiler)?;
    let program = built(&format!("{harness}-{}{}", stack.name, flags.concat()));
    let mut cc = Command::new(repo("fixtures/cc"));
    cc.env("CC", compiler)
        .env("AFL_DONT_OPTIMIZE", "1")
        .arg(&stack.name);
    cc.arg(repo(format!("fixtures/fuzz/c/{harness}.c")))
        .args(flags);
    cc.args(config(&["--cflags", "--libs"]))
        .arg("-o")
        .arg(&program);
    cc.run().assert_exit(0);
    Some(program)
}

/// Fuzzes as a user would: `fuzz` stops at a crash, whose kind is then suppressed, three times over.
/// It is given an empty folder and options, and returns the folder in which it saved the input.
fn finds_the_planted_bugs(
    fuzz: impl Fn(&Path, &str) -> (Outcome, PathBuf),
    reproduce: impl Fn(&Path, &str) -> Outcome,
) {
    let (mut kinds, mut rules) = (BTreeSet::new(), String::new());
    for _ in PLANTED {
        let folder = tempfile::tempdir().unwrap();
        let known = folder.path().join("known");
        fs::write(&known, &rules).unwrap();
        let options = format!("suppressions={}", known.display());
        let (fuzzing, crashes) = fuzz(folder.path(), &options);

        let saved = fs::read_dir(crashes).unwrap().flatten().find(|entry| {
            let name = entry.file_name().into_string().unwrap();
            name.starts_with("crash-") || name.starts_with("id:")
        });
        let saved = saved.unwrap_or_else(|| panic!("nothing after {kinds:?}\n{fuzzing}"));
        let again = reproduce(&saved.path(), &options);
        let [kind] = Vec::from_iter(again.kinds())[..] else {
            panic!("{again}")
        };
        assert_ne!(again.code, 0, "{again}");
        // AFL++ hides what its target prints.
        assert!(
            token(&fuzzing).is_none_or(|it| Some(it) == token(&again)),
            "{fuzzing}\n{again}"
        );
        rules += &format!("{kind}:*\n");
        kinds.insert(kind.to_owned());
    }
    assert_eq!(Vec::from_iter(kinds), PLANTED);
}

fn token(outcome: &Outcome) -> Option<&str> {
    outcome
        .stderr
        .lines()
        .find(|line| line.starts_with("DEDUP_TOKEN: "))
}

fn with_libfuzzer(stack: &Stack, harness: &Path) {
    let command = |options: &str| {
        let mut command = stack.command(harness);
        // The stack that libFuzzer prints for the abort is slow to name, and says nothing new.
        command.envs(["ASAN_OPTIONS", "UBSAN_OPTIONS"].map(|name| (name, "symbolize=0")));
        command.env("DEVSAN_OPTIONS", options);
        command
    };
    finds_the_planted_bugs(
        |folder, options| {
            let outcome = command(options).args(LIBFUZZER).current_dir(folder).run();
            (outcome, folder.into())
        },
        |input, options| command(options).arg(input).run(),
    );
}

#[test]
fn libfuzzer_in_c() {
    for (stack, sanitizers) in [
        ("ze-1.8", "-fsanitize=fuzzer,address"),
        ("rocr-5", "-fsanitize=fuzzer"),
    ] {
        let Some(stack) = support::stack(stack) else {
            continue;
        };
        let Some(harness) = cc("clang", stack, "libfuzzer", &[sanitizers]) else {
            return;
        };
        with_libfuzzer(stack, &harness);
    }
}

#[test]
fn crashes_are_grouped_by_their_bug_and_the_twin_has_none() {
    let Some(stack) = support::stack("ze-1.8") else {
        return;
    };
    let build = |twin| cc("clang", stack, "libfuzzer", &["-fsanitize=fuzzer", twin]);
    let Some((buggy, twin)) = build("-UTWIN").zip(build("-DTWIN")) else {
        return;
    };
    let alike: [[&[u8]; 2]; 3] = [
        [b"\x02GT\x01\x01c", b"\x03GT\x09\x09czc"],
        [b"\x00GT\x01\x01?", b"\x00GT\x07\x03zc!"],
        [b"\x00GT\xff\xff", b"\x00GT\x81\x80."],
    ];
    let (corpus, reports) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let options = format!("report_dir={}", reports.path().display());
    for (kind, inputs) in PLANTED.iter().zip(alike) {
        let [first, second] = [0, 1].map(|nth| {
            let file = corpus.path().join(format!("{kind}-{nth}"));
            fs::write(&file, inputs[nth]).unwrap();
            let mut command = stack.command(&buggy);
            command
                .env("UBSAN_OPTIONS", "symbolize=0")
                .env("DEVSAN_OPTIONS", &options);
            command.arg(file).run()
        });
        first.assert_says(&format!("DEDUP_TOKEN: {kind}--"));
        assert!(token(&first).unwrap().contains("--load_tensor:"), "{first}");
        assert_eq!(token(&first), token(&second));
    }
    let merged = support::devsan().arg("report").arg(reports.path()).run();
    assert_eq!(
        merged.stdout.matches("seen 2 times in 2 processes").count(),
        3,
        "{merged}"
    );

    let fuzz = |harness: &Path, options: &str| {
        let mut command = stack.command(harness);
        command
            .env("DEVSAN_OPTIONS", options)
            .args(["-seed=1", "-runs=1000"]);
        command.arg(corpus.path()).run().assert_clean();
    };
    // What was learnt by replaying holds when fuzzing.
    let mut baseline = support::devsan();
    baseline.args(["report", "--format=suppressions"]);
    let known = reports.path().join("known");
    fs::write(&known, baseline.arg(reports.path()).run().stdout).unwrap();
    fuzz(&buggy, &format!("suppressions={}", known.display()));
    fuzz(&twin, "");
}

#[test]
fn afl_in_persistent_mode() {
    let Some(stack) = support::stack("ze-1.8") else {
        return;
    };
    let Some(harness) = cc("afl-clang-fast", stack, "afl", &[]) else {
        return;
    };
    finds_the_planted_bugs(
        |folder, options| {
            // The least that AFL++ accepts as a corpus.
            fs::create_dir(folder.join("in")).unwrap();
            fs::write(folder.join("in/seed"), [0]).unwrap();
            let mut afl = stack.command("afl-fuzz");
            afl.args(["-s1", "-t5000", "-G16", "-i", "in", "-o", "out", "--"])
                .arg(&harness);
            let switches = [
                "AFL_BENCH_UNTIL_CRASH",
                "AFL_I_DONT_CARE_ABOUT_MISSING_CRASHES",
                "AFL_NO_AFFINITY",
                "AFL_NO_UI",
                "AFL_SKIP_CPUFREQ",
            ];
            afl.envs(switches.map(|name| (name, "1")))
                .env("DEVSAN_OPTIONS", options);
            let outcome = afl.current_dir(folder).run();
            assert!(
                outcome.stdout.contains("Persistent mode binary"),
                "{outcome}"
            );
            (outcome, folder.join("out/default/crashes"))
        },
        |input, options| {
            let mut shell = stack.command("sh");
            shell
                .args(["-c", r#"exec "$0" < "$1""#])
                .arg(&harness)
                .arg(input);
            shell.env("DEVSAN_OPTIONS", options).run()
        },
    );
}

/// With the instrumentation of `cargo fuzz`, but without its minutes of building.
#[test]
fn libfuzzer_in_rust() {
    let Some((stack, clang)) = support::stack("ze-1.8").zip(support::tool("clang")) else {
        return;
    };
    let library = Command::new(clang)
        .arg("-print-file-name=libclang_rt.fuzzer-x86_64.a")
        .run();
    let flags = [
        "-Cpasses=sancov-module",
        "-Cllvm-args=-sanitizer-coverage-level=4",
        "-Cllvm-args=-sanitizer-coverage-inline-8bit-counters",
        "-Cllvm-args=-sanitizer-coverage-pc-table",
        "-Cllvm-args=-sanitizer-coverage-trace-compares",
        &format!("-Clink-args={} -lstdc++ -lm -lc", library.stdout.trim()),
    ];
    with_libfuzzer(
        stack,
        &rustc("fixtures/fuzz/rust/load.rs", "rust-harness", &flags),
    );
}

#[test]
#[ignore = "needs cargo-fuzz, and builds for minutes"]
fn cargo_fuzz() {
    let Some(stack) = support::stack("ze-1.8") else {
        return;
    };
    let mut cargo = Command::new(env!("CARGO"));
    // Its default, AddressSanitizer, is a feature of nightly Rust.
    cargo
        .current_dir(repo("fixtures/fuzz/rust"))
        .env("RUSTC_BOOTSTRAP", "1");
    cargo
        .args(["fuzz", "build", "--dev", "--fuzz-dir=.", "--target-dir"])
        .arg(built("fuzz"));
    assert!(cargo.status().unwrap().success());
    with_libfuzzer(stack, &built("fuzz/x86_64-unknown-linux-gnu/debug/load"));
}

/// `LONG=1 cargo bench -- fuzz` runs a million.
#[test]
fn scopes_leave_the_heap_as_they_found_it() {
    const RUNS: f64 = 4000.0;
    let Some(stack) = support::stack("ze-1.8") else {
        return;
    };
    let Some(harness) = cc("clang", stack, "three-buffers", &["-fsanitize=fuzzer"]) else {
        return;
    };
    let mut command = stack.command(harness);
    // With inputs of one size and a small quarantine, everything is full by halfway.
    command
        .env("DEVSAN_OPTIONS", "quarantine_mb=1")
        .env("RUNS", RUNS.to_string());
    let outcome = command
        .args(["-seed=1", "-max_len=1", &format!("-runs={RUNS}")])
        .run();
    let words = outcome.assert_clean().stdout.split_whitespace();
    let numbers: Vec<f64> = words.map(|word| word.parse().unwrap()).collect();
    let bytes_a_scope = (numbers[3] - numbers[2]) / (RUNS / 2.0);
    assert!(bytes_a_scope < 4.0, "{outcome}");
}

#[path = "../../fixtures/fuzz/parsers/properties.rs"]
mod parsers;

#[test]
fn the_properties_of_the_parsers_hold_for_their_seeds() {
    let folder = support::repo("fixtures/fuzz/parsers/seeds");
    let seeds: Vec<_> = fs::read_dir(folder).unwrap().collect();
    assert!(!seeds.is_empty());
    for seed in seeds {
        parsers::check(&fs::read(seed.unwrap().path()).unwrap());
    }
}
