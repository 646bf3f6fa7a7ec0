//! devsan as a library: `devsan.h`, `devsan config` and the Rust API.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::{self, Binding, Run, repo};

/// What `devsan config` prints for these flags, as a shell would divide it.
pub fn config(flags: &[&str]) -> Vec<String> {
    let outcome = support::devsan().arg("config").args(flags).run();
    let words = outcome.assert_exit(0).stdout.split_whitespace();
    words.map(String::from).collect()
}

fn strs(words: &[String]) -> Vec<&str> {
    words.iter().map(String::as_str).collect()
}

/// A path for something that a test builds.
pub fn built(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(name)
}

/// Compiles a Rust file of the checkout with the crates that Cargo has just built. A package of its
/// own would build them all again.
pub fn rustc(source: &str, name: &str, flags: &[&str]) -> PathBuf {
    let deps = std::env::current_exe().unwrap().with_file_name("");
    // These files are in no package of the workspace, so this is where they are linted.
    let compiler = if support::flag("CI") {
        "clippy-driver"
    } else {
        "rustc"
    };
    let mut rustc = Command::new(compiler);
    rustc.current_dir(repo(""));
    rustc
        .args(["--edition=2024", "-Cdebuginfo=1", "-Dwarnings", "-L"])
        .arg(&deps);
    for dependency in ["devsan", "libloading", "libfuzzer_sys"] {
        let builds = fs::read_dir(&deps).unwrap().flatten().filter(|entry| {
            let name = entry.file_name().into_string().unwrap();
            name.starts_with(&format!("lib{dependency}-")) && name.ends_with(".rlib")
        });
        let newest = builds.max_by_key(|entry| entry.metadata().unwrap().modified().unwrap());
        let path = newest.unwrap().path();
        rustc.arg(format!("--extern={dependency}={}", path.display()));
    }
    rustc.arg(source).args(flags).arg("-o").arg(built(name));
    rustc.run().assert_exit(0);
    built(name)
}

#[test]
fn the_header_works_with_no_checker_a_preloaded_one_a_linked_one_or_both() {
    const IDLE: &str = "active 0, findings 0, report 0, evaluated 1\n";
    const ACTIVE: &str = "active 1, findings 1, report 1, evaluated 1\n";
    let strict = ["-Wextra", "-Wshadow", "-pedantic", "-Werror"];
    let optional = |flags: &[&str], config: &[String]| {
        let flags = [&strict, flags, &strs(config)].concat();
        Command::new(support::compile("fixtures/library/optional.c", &flags))
    };
    let cflags = config(&["--cflags"]);
    for flags in [&["-std=c99"][..], &["-O2", "-fno-pic", "-no-pie"]] {
        let mut program = optional(flags, &cflags);
        assert_eq!(program.run().assert_clean().stdout, IDLE);
        assert_eq!(program.checked("").run().stdout, ACTIVE);
    }
    let mut cpp = Command::new("g++");
    cpp.args(["-xc++", "-std=c++98", "-fsyntax-only"])
        .args(strict)
        .args(&cflags);
    cpp.arg(repo("fixtures/library/optional.c"))
        .run()
        .assert_exit(0);

    let mut linked = optional(&["-Wl,--as-needed"], &config(&["--cflags", "--libs"]));
    assert_eq!(linked.run().assert_exit(0).stdout, ACTIVE);
    // Another file, as another installation's would be.
    let copy = tempfile::NamedTempFile::new_in(built("")).unwrap();
    fs::copy(support::lib_path(), &copy).unwrap();
    linked
        .env("LD_PRELOAD", copy.path())
        .env("DEVSAN_OPTIONS", "help=1");
    let both = linked.run();
    assert_eq!(both.stdout, ACTIVE);
    assert_eq!(both.stderr.matches("Options for").count(), 1, "{both}");
}

#[test]
fn linking_needs_no_preload_in_either_order() {
    let libs = config(&["--libs"]);
    for stack in ["ze-1.8", "rocr-5", "cuda"]
        .into_iter()
        .filter_map(support::stack)
    {
        let runtime: Vec<_> = stack.variable("GPU_LIBS").split_whitespace().collect();
        for before in [&["-Wl,--as-needed"][..], &runtime, &["-DGPU_DLSYM"]] {
            let flags = [before, &strs(&libs)].concat();
            let program = stack.compile("fixtures/fail/double-free.c", &flags);
            stack.command(program).run().assert_finds(&["double-free"]);
        }
    }
}

#[test]
fn a_library_that_links_it_brings_it_along() {
    let Some(stack) = support::stack("ze-1.8") else {
        return;
    };
    let libs = config(&["--libs"]);
    let flags = [&["-shared", "-fPIC", "-Dmain=unused"], &*strs(&libs)].concat();
    let library = support::compile("tests/bench/empty.c", &flags);
    let flags = ["-Wl,--no-as-needed", library.to_str().unwrap()];
    let program = stack.compile("fixtures/fail/leak.c", &flags);
    stack.command(program).run().assert_finds(&["leak"]);
}

#[test]
fn options_are_set_in_code() {
    let Some(stack) = support::stack("ze-1.8") else {
        return;
    };
    let flags = config(&["--cflags", "--libs"]);
    let program = stack.compile("fixtures/library/options.c", &strs(&flags));
    let run = |environment: &str, arguments: &[&str]| {
        let mut command = stack.command(&program);
        command
            .env("DEVSAN_OPTIONS", environment)
            .args(arguments)
            .run()
    };

    run("", &["exitcode=7", "-"]).assert_exit(7);
    run("ExitCode=9", &["exitcode=7", "-"]).assert_exit(9);
    run("", &["-", "halt_on_error=1 exitcode=5", "-"]).assert_exit(5);

    let rules = tempfile::NamedTempFile::new().unwrap();
    fs::write(&rules, "leak:forgetful\n").unwrap();
    let suppress = format!("suppressions={}", rules.path().display());
    let hidden = run("", &[&suppress, "-", &suppress]);
    assert_eq!(hidden.assert_clean().stdout, "ok\n0\nok\n");

    let refused = [
        "exitcode=7 redzon=1",
        "exitcode=7 suppressions=/absent",
        "pools=keep",
    ];
    let outcome = run("", &[&refused[..], &["-", "exitcode=7 redzone=1"]].concat());
    let answers: Vec<_> = outcome.assert_finds(&["leak"]).stdout.lines().collect();
    let expected = [
        "nearest is 'redzone'",
        "cannot read",
        "in DEVSAN_OPTIONS",
        "1",
        "before the first",
    ];
    assert_eq!(answers.len(), expected.len(), "{outcome}");
    for (answer, expected) in answers.iter().zip(expected) {
        assert!(answer.contains(expected), "{outcome}");
    }
}

fn rust_tests(name: &str, flags: &[&str]) {
    let Some(stack) = support::stack("ze-1.8") else {
        return;
    };
    let program = rustc(
        "fixtures/library/tests.rs",
        name,
        &[&["--test"], flags].concat(),
    );
    for preloaded in [false, true] {
        let mut command = stack.command(&program);
        if preloaded {
            command.checked("");
        }
        let outcome = command.env("RUST_BACKTRACE", "0").run();
        let verdicts = outcome
            .stdout
            .lines()
            .filter_map(|line| line.split_once(" ... "));
        for (test, verdict) in verdicts {
            assert_eq!(
                verdict == "ok",
                !test.contains("wrong_"),
                "{test}\n{outcome}"
            );
        }
        let says = |text| outcome.stdout.contains(text);
        assert!(says("6 passed; 3 failed"), "{outcome}");
        assert!(
            says("Leak of 123 byte") && says("in scope wrong_assertion"),
            "{outcome}"
        );
        assert!(
            says("Leak of 456 byte") && !says("Leak of 789"),
            "{outcome}"
        );
        assert!(!outcome.stderr.contains(" in devsan::"), "{outcome}");
    }
}

#[test]
fn rust_tests_that_open_the_runtime() {
    rust_tests("opening-tests", &[]);
}

#[test]
fn rust_tests_that_link_the_runtime() {
    rust_tests(
        "linking-tests",
        &["-Copt-level=1", "--cfg=feature=\"linked\""],
    );
}

#[test]
fn a_rust_program_checks_the_libraries_that_it_opens() {
    let program = rustc("fixtures/library/plugin.rs", "plugin-host", &[]);
    let cflags = config(&["--cflags"]);
    for stack in ["ze-1.33", "rocr-6"].into_iter().filter_map(support::stack) {
        for binding in [Binding::Linked, Binding::Dlsym] {
            let flags = [&["-shared", "-fPIC"], binding.flags(), &strs(&cflags)].concat();
            let mut command = stack.command(&program);
            command.env("PLUGIN", stack.compile("fixtures/library/plugin.c", &flags));
            command.run().assert_clean();
            command
                .arg("bugs")
                .run()
                .assert_finds(&["out-of-bounds-copy", "leak"]);
        }
    }
    let mut stranded = Command::new(program);
    stranded.env("DEVSAN_CACHE_DIR", "/dev/null/cache");
    stranded
        .run()
        .assert_exit(101)
        .assert_says("cannot unpack libdevsan.so");
}

#[test]
fn rust_annotations_bring_no_checker_in() {
    let mut program = Command::new(rustc("fixtures/library/annotated.rs", "annotated", &[]));
    assert_eq!(program.run().assert_clean().stdout, "false\n");
    let checked = program.checked("").run();
    assert_eq!(checked.assert_finds(&["leak"]).stdout, "true\n");

    // Nor is the command itself checked: it would list the options as it starts.
    let mut launcher = support::devsan();
    let outcome = launcher
        .env("DEVSAN_OPTIONS", "help=1")
        .arg("--version")
        .run();
    assert_eq!(outcome.assert_exit(0).stderr, "");
}
