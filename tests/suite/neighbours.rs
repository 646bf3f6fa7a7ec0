//! devsan in a process that other tools are watching too.

use std::process::Command;

use crate::support::{self, Binding, Run, Stack};

const DOUBLE_FREE: &str = "fixtures/fail/double-free.c";

fn each_stack() -> impl Iterator<Item = &'static Stack> {
    ["ze-1.8", "rocr-5"].into_iter().filter_map(support::stack)
}

/// Checks that the bug is found and that its twin is clean, in the commands that `make` gives.
fn still_finds(make: impl Fn(&[&str]) -> Command) {
    make(&[])
        .run()
        .assert_finds(&["double-free"])
        .assert_says("double-free.c:9");
    make(&["-DTWIN"]).run().assert_clean();
}

/// `devsan run -- PROGRAM`
fn launched(stack: &Stack, source: &str, flags: &[&str]) -> Command {
    let mut command = stack.with_libgpu(support::devsan().get_program(), Binding::Linked);
    command
        .args(["run", "--"])
        .arg(stack.compile_portable(source, flags));
    command
}

/// LeakSanitizer stays on, to show that devsan leaks no host memory either, where the runtime does not.
fn asan_options(stack: &Stack) -> &'static str {
    if stack.api == "ze" {
        "detect_leaks=1"
    } else {
        "detect_leaks=0"
    }
}

#[test]
fn asan_under_the_launcher() {
    for stack in each_stack() {
        still_finds(|twin| {
            let mut command = launched(
                stack,
                DOUBLE_FREE,
                &[twin, &["-fsanitize=address"]].concat(),
            );
            command.env("ASAN_OPTIONS", asan_options(stack));
            command
        });
    }
}

#[test]
fn asan_under_a_plain_preload() {
    let Some(stack) = support::stack("ze-1.8") else {
        return;
    };
    for linkage in [
        &["-fsanitize=address"][..],
        &["-fsanitize=address", "-static-libasan"],
    ] {
        still_finds(|twin| {
            let mut command = stack.portable(DOUBLE_FREE, &[twin, linkage].concat());
            command.checked("");
            command
        });
    }
}

#[test]
fn asan_shadow_bounds_the_host_side_of_copies() {
    for stack in each_stack() {
        let run = |mode| {
            let mut command = launched(
                stack,
                "fixtures/neighbours/host-side.c",
                &["-fsanitize=address"],
            );
            command
                .arg(mode)
                .env("ASAN_OPTIONS", asan_options(stack))
                .run()
        };
        run("correct").assert_clean();
        run("overflow")
            .assert_finds(&["out-of-bounds-copy"])
            .assert_says("host-side.c:13");
        run("stack")
            .assert_finds(&["out-of-bounds-copy"])
            .assert_says("host-side.c:15");
        run("freed")
            .assert_finds(&["use-after-free"])
            .assert_says("host-side.c:21");
        run("own")
            .assert_exit(1)
            .assert_says("AddressSanitizer: heap-buffer-overflow");
    }
}

#[test]
fn tsan_sees_no_race_in_devsan() {
    let Some(stack) = support::stack("ze-1.8") else {
        return;
    };
    let program = stack.compile_portable("fixtures/stress/random.c", &["-fsanitize=thread"]);
    let rules = support::repo("fixtures/neighbours/tsan.supp");
    // GCC 12's ThreadSanitizer cannot start under the address randomization of recent kernels.
    let mut command = stack.with_libgpu("setarch", Binding::Linked);
    command.arg("-R").arg(program).args(["1", "4", "500"]);
    command.env("TSAN_OPTIONS", format!("suppressions={}", rules.display()));
    let outcome = command.checked("").run();
    assert!(!outcome.stderr.contains("ThreadSanitizer"), "{outcome}");
    outcome
        .assert_exit(23)
        .assert_says("double-free")
        .assert_says("leak");
}

#[test]
fn valgrind_finds_nothing_in_devsan() {
    let Some(stack) = support::stack("ze-1.8") else {
        return;
    };
    let Some(valgrind) = support::tool("valgrind") else {
        return;
    };
    still_finds(|twin| {
        let mut command = stack.with_libgpu(&valgrind, Binding::Dlsym);
        // A leak check would read all of the simulated GPU's memory.
        command
            .args(["--quiet", "--leak-check=no", "--error-exitcode=98"])
            .arg(stack.compile_portable(DOUBLE_FREE, twin));
        command.checked("require_device=0");
        command
    });
}

#[test]
fn gdb_stops_at_the_guilty_line() {
    let Some(stack) = support::stack("ze-1.8") else {
        return;
    };
    let Some(gdb) = support::tool("gdb") else {
        return;
    };
    let mut command = stack.with_libgpu(support::devsan().get_program(), Binding::Linked);
    command.args(["run", "--abort-on-error", "--"]).arg(gdb);
    command.args(["-nx", "-batch", "-ex", "run", "-ex", "backtrace"]);
    let outcome = command.arg(stack.compile_portable(DOUBLE_FREE, &[])).run();
    outcome.assert_finds(&["double-free"]);
    let (_, backtrace) = outcome
        .stdout
        .split_once("SIGABRT")
        .unwrap_or_else(|| panic!("{outcome}"));
    assert!(backtrace.contains("double-free.c:9"), "{outcome}");
}

#[test]
fn a_preload_that_uses_rtld_next_works_on_either_side() {
    let tracer = support::compile("fixtures/neighbours/tracer.c", &["-shared", "-fPIC"]);
    for stack in each_stack() {
        still_finds(|twin| {
            let mut command = stack.portable(DOUBLE_FREE, twin);
            command.prepend("LD_PRELOAD", &tracer).checked("");
            command
        });
        let mut first = stack.portable(DOUBLE_FREE, &[]);
        let outcome = first.checked("").prepend("LD_PRELOAD", &tracer).run();
        outcome.assert_finds(&["double-free"]);
        // The program's three frees, and none of devsan's.
        assert_eq!(
            outcome.stdout.matches("traced a free").count(),
            3,
            "{outcome}"
        );
    }
}

#[test]
fn rust_names_are_demangled() {
    let Some(stack) = support::stack("ze-1.8") else {
        return;
    };
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("mangled");
    for mangling in [&[][..], &["-Csymbol-mangling-version=v0"]] {
        let mut rustc = Command::new("clippy-driver");
        rustc.args(["--edition=2024", "-g", "-Dwarnings", "-lgpu", "-L"]);
        rustc
            .arg(stack.libgpu(Binding::Dlsym).parent().unwrap())
            .args(mangling);
        rustc
            .arg(support::repo("fixtures/neighbours/mangled.rs"))
            .arg("-o")
            .arg(&program);
        rustc.run().assert_exit(0);
        let outcome = stack
            .with_libgpu(&program, Binding::Linked)
            .checked("")
            .run();
        outcome
            .assert_finds(&["leak"])
            .assert_says("mangled::Tensor<")
            .assert_says(">::zeros ");
        outcome
            .assert_says(" in mangled::main ")
            .assert_says("mangled.rs:14");
    }
}
