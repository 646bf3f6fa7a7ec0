//! OpenMP offload over the real ROCr, and the `pools` option.

use std::path::PathBuf;
use std::process::Command;

use crate::support::{self, Run};

const LLVM: &str = "fixtures/clients/openmp/llvm-offload.c";
const GCC: &str = "fixtures/clients/openmp/libgomp.c";
const LLVM_POOL: &str = "LIBOMPTARGET_MEMORY_MANAGER_THRESHOLD";

fn installed(path: &str) -> Option<()> {
    match PathBuf::from(path).exists() {
        true => Some(()),
        false => support::skip(&format!("no {path}")),
    }
}

fn llvm_program() -> Option<PathBuf> {
    installed("/usr/lib/x86_64-linux-gnu/libomptarget.so.22.1")?;
    let libraries = ["-l:libomptarget.so.22.1", "-l:libomp.so.5"];
    Some(support::compile(LLVM, &libraries))
}

fn gcc_program() -> Option<PathBuf> {
    support::tool("x86_64-linux-gnu-accel-amdgcn-amdhsa-gcc-12")?;
    let offload = "-foffload-options=amdgcn-amdhsa=-march=gfx900";
    let flags = ["-no-pie", "-fopenmp", "-foffload=amdgcn-amdhsa", offload];
    Some(support::compile(GCC, &flags))
}

/// The program's output is the same under devsan, and with an argument it leaks at just the lines
/// that are marked.
fn is_checked(source: &str, program: PathBuf, preload: &[&str], output: &str) {
    let text = std::fs::read_to_string(support::repo(source)).unwrap();
    let marked = (1..)
        .zip(text.lines())
        .filter(|it| it.1.ends_with("//~ leak"));
    let places: Vec<_> = marked
        .map(|(line, _)| format!("{source}:{line}:"))
        .collect();

    for stack in ["rocr-5", "rocr-6"].into_iter().filter_map(support::stack) {
        let mut command = stack.command(&program);
        command.env("OMP_TARGET_OFFLOAD", "mandatory");
        for library in preload {
            command.prepend("LD_PRELOAD", library);
        }
        assert_eq!(command.run().assert_exit(0).stdout, output);
        command.checked("require_device=1");
        assert_eq!(command.run().assert_clean().stdout, output);

        let leaky = command.arg("leak").run();
        let lines = leaky.assert_finds(&["leak"]).stderr.lines();
        let summaries: Vec<_> = lines.filter(|it| it.starts_with("SUMMARY")).collect();
        let named = |place: &String| summaries.iter().any(|it| it.contains(place));
        assert!(
            summaries.len() == places.len() && places.iter().all(named),
            "{leaky}"
        );
    }
}

#[test]
fn llvm_offload_runs_clean_and_its_users_leak_is_found() {
    if let Some(program) = llvm_program() {
        is_checked(LLVM, program, &[], "there and back\nback\n");
    }
}

#[test]
fn llvm_offloads_bad_calls_are_found_whatever_it_makes_of_them() {
    let (Some(stack), Some(program)) = (support::stack("rocr-6"), llvm_program()) else {
        return;
    };
    for bug in ["twice", "host", "shifted", "kind", "copy", "mapping"] {
        let mut command = stack.devsan();
        command
            .args(["run", "--"])
            .arg(&program)
            .arg(bug)
            .env("OMP_TARGET_OFFLOAD", "mandatory");
        command.run().assert_finds_marked(&[LLVM], bug);
    }
}

#[test]
fn libgomp_runs_clean_and_its_users_leaks_are_found() {
    if let Some(program) = gcc_program() {
        // The folder of ROCr 6 has a libgomp of its own, which cannot offload.
        let debians = ["/usr/lib/x86_64-linux-gnu/libgomp.so.1"];
        is_checked(GCC, program, &debians, "1 GPU\nthere and back\nback\n");
    }
}

#[test]
fn the_closing_line_says_what_a_pool_that_stays_on_hides() {
    let (Some(stack), Some(program)) = (support::stack("rocr-6"), llvm_program()) else {
        return;
    };
    let launch = |flags: &[&str], threshold: Option<&str>| {
        let mut launcher = stack.devsan();
        launcher.envs(threshold.map(|value| (LLVM_POOL, value)));
        launcher
            .arg("run")
            .args(flags)
            .arg("--")
            .arg(&program)
            .arg("leak")
            .run()
    };
    let hides = "LLVM offload's pool hides leaks";
    assert!(
        !launch(&[], None)
            .assert_finds(&["leak"])
            .stderr
            .contains(hides)
    );
    launch(&["--pools=keep"], None)
        .assert_exit(0)
        .assert_says(hides);
    launch(&["--pools=off"], Some("8192"))
        .assert_exit(24)
        .assert_says(&format!("{LLVM_POOL}=0 turns it off"));
}

#[test]
fn pools_sets_the_variables_that_the_user_did_not() {
    const TORCH_POOL: &str = "PYTORCH_CUDA_ALLOC_CONF";
    let seen = |options: &str, own: Option<&str>| {
        // Through a shell that is checked too, as one has its own idea of the environment.
        let mut shell = Command::new("bash");
        shell.args(["-c", &format!("printenv {LLVM_POOL} {TORCH_POOL}; true")]);
        shell.env_remove(LLVM_POOL).env_remove(TORCH_POOL);
        shell.envs(own.map(|value| (LLVM_POOL, value)));
        shell.checked(options).run().assert_clean().stdout.clone()
    };
    assert_eq!(seen("", None), "0\n");
    assert_eq!(seen("pools=off", None), "0\nbackend:cudaMallocAsync\n");
    assert_eq!(seen("pools=keep", None), "");
    assert_eq!(
        seen("pools=off", Some("64")),
        "64\nbackend:cudaMallocAsync\n"
    );
}
