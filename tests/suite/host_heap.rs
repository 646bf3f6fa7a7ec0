//! `host_heap` over each allocator, and in the processes that are hardest on it.

use std::path::PathBuf;
use std::process::Command;

use crate::support::{self, Binding, Outcome, Run};

const PROGRAM: &str = "fixtures/neighbours/allocator.cpp";

fn installed(path: &str) -> Option<PathBuf> {
    let found = Some(PathBuf::from(path)).filter(|it| it.exists());
    found.or_else(|| support::skip(&format!("no {path}")))
}

fn finds_each_bug(run: impl Fn(&str) -> Outcome) {
    run("none").assert_clean();
    run("overrun")
        .assert_finds(&["out-of-bounds-copy"])
        .assert_says("a 1000-byte heap block: 4 bytes past its end")
        .assert_says("allocator.cpp:37");
    run("stale")
        .assert_finds(&["use-after-free"])
        .assert_says("a 384-byte heap block")
        .assert_says("allocator.cpp:42")
        .assert_says("allocator.cpp:43");
    run("child").assert_exit(0).assert_says("allocator.cpp:37");
}

fn over(allocator: Option<PathBuf>) {
    let Some(stack) = support::stack("ze-1.8") else {
        return;
    };
    let run = |source, flags, argument: &str, options| {
        let mut command = stack.portable(source, flags);
        command.envs(allocator.iter().map(|it| ("LD_PRELOAD", it)));
        command.arg(argument).checked(options).run()
    };
    finds_each_bug(|bug| run(PROGRAM, &[], bug, "host_heap=1"));
    run(PROGRAM, &[], "throw", "host_heap=1").assert_clean();
    let quiet = ["-Wno-use-after-free"];
    run(
        "fixtures/pass/heap-not-accused.c",
        &quiet,
        "",
        "host_heap=1",
    )
    .assert_clean();
    let lost = run("fixtures/fail/leak-lost.c", &[], "", "leaks=lost");
    assert_eq!(lost.assert_finds(&["leak"]).reports().count(), 3, "{lost}");
    run("fixtures/fail/leak-lost.c", &["-DTWIN"], "", "leaks=lost").assert_clean();
}

#[test]
fn over_glibc() {
    over(None);
}

#[test]
fn over_jemalloc() {
    installed("/usr/lib/x86_64-linux-gnu/libjemalloc.so.2").inspect(|it| over(Some(it.clone())));
}

#[test]
fn over_tcmalloc() {
    installed("/usr/lib/x86_64-linux-gnu/libtcmalloc_minimal.so.4")
        .inspect(|it| over(Some(it.clone())));
}

#[test]
fn beside_asan() {
    let Some(stack) = support::stack("ze-1.8") else {
        return;
    };
    let run = |source, argument: &str| {
        let mut command = stack.portable(source, &["-fsanitize=address"]);
        command.arg(argument).checked("host_heap=1").run()
    };
    run(PROGRAM, "none").assert_clean();
    run(PROGRAM, "overrun").assert_says("a 1000-byte heap block");
    run(PROGRAM, "stale").assert_says("a 384-byte heap block that was already freed");
    let host_side = "fixtures/neighbours/host-side.c";
    run(host_side, "stack").assert_finds(&["out-of-bounds-copy"]);
    // AddressSanitizer's own report still says where the program allocated the block.
    let own = run(host_side, "own");
    let (_, allocation) = (own.stderr.split_once("allocated by thread")).expect("a report");
    assert!(allocation.contains("host-side.c"), "{own}");
}

#[test]
fn pointers_are_found_in_fake_stacks_and_in_ignored_buffers() {
    let Some(stack) = support::stack("ze-1.8") else {
        return;
    };
    let header = format!("-I{}", support::repo("src/api").display());
    let mut command = stack.portable(
        "fixtures/neighbours/holders.c",
        &["-fsanitize=address", &header],
    );
    command.checked("leaks=lost");
    command.prepend(
        "ASAN_OPTIONS",
        "detect_leaks=0:detect_stack_use_after_return=1",
    );
    command.run().assert_clean();
}

#[test]
fn under_python_with_numpy() {
    let Some((stack, _)) =
        support::stack("ze-1.8").zip(installed("/usr/lib/python3/dist-packages/numpy"))
    else {
        return;
    };
    let run = |bug, options| {
        let mut command = stack.with_libgpu("/usr/bin/python3", Binding::Dlsym);
        command.arg(support::repo("fixtures/neighbours/arrays.py"));
        command.arg(bug).checked(options).run()
    };
    run("none", "host_heap=1 detect_leaks=0").assert_clean();
    run("none", "leaks=lost").assert_clean();
    run("dtype", "leaks=lost")
        .assert_finds(&["out-of-bounds-copy"])
        .assert_says("a 10000-byte heap block")
        .assert_says("arrays.py:19");
    // `leaks=lost` puts Python's small objects on the heap, where they may take the freed block.
    run("temporary", "host_heap=1 detect_leaks=0")
        .assert_finds(&["use-after-free"])
        .assert_says("arrays.py:23");
    run("lost", "leaks=lost")
        .assert_finds(&["leak"])
        .assert_says("Leak of 777 byte");
}

#[test]
fn malloc_is_touched_only_with_the_option_and_works_the_same() {
    let program = support::compile("fixtures/neighbours/whose-malloc.c", &[]);
    let run = |options| {
        let outcome = Command::new(&program).checked(options).run();
        outcome.assert_clean().stdout.clone()
    };
    assert_eq!(run(""), "libc.so.6\n1 7\n");
    assert_eq!(run("leaks=lost"), "libdevsan.so\n1 7\n");
}

#[test]
fn an_allocator_inside_the_program_is_left_alone_with_a_warning() {
    let Some(stack) = support::stack("ze-1.8") else {
        return;
    };
    let mut command = stack.portable("fixtures/neighbours/own-malloc.c", &[]);
    (command.checked("host_heap=1").run())
        .assert_exit(0)
        .assert_says("the allocator is linked into the program");
}
