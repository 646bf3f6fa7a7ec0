//! The tensors in PyTorch's cache, on a stand-in for each of its builds. `tests/nvidia` has the real one.

use std::path::PathBuf;
use std::process::Command;

use crate::support::{self, Outcome, Run, Stack, repo};

struct Build {
    stack: &'static Stack,
    flavor: &'static str,
    spellings: Vec<String>,
}

/// Those for CUDA, ROCm and Intel GPUs.
fn builds() -> impl Iterator<Item = Build> {
    let all = [("cuda", "cuda"), ("hip-6", "hip"), ("ze-1.33", "xpu")];
    all.into_iter().filter_map(|(stack, flavor)| {
        let name = flavor.to_uppercase();
        let spellings = vec![
            format!("-DFLAVOR={flavor}"),
            format!("-DSTREAM={name}Stream"),
            format!("-DGET_CURRENT_STREAM=getCurrent{name}Stream"),
            format!("-DCACHE={name}CachingAllocator"),
            format!("-I{}", repo("src/api").display()),
        ];
        Some(Build {
            stack: support::stack(stack)?,
            flavor,
            spellings,
        })
    })
}

impl Build {
    fn compile(&self, file: &str, flags: &[&str]) -> PathBuf {
        let spellings = self.spellings.iter().map(String::as_str);
        let flags: Vec<_> = spellings.chain(flags.iter().copied()).collect();
        self.stack
            .compile(format!("fixtures/clients/torch/{file}"), &flags)
    }

    fn library(&self, file: &str, name: &str) -> String {
        let built = self.compile(file, &["-shared", "-fPIC", "-Wl,--no-as-needed"]);
        support::renamed(built, name).display().to_string()
    }

    fn launcher(&self, flags: &[&str]) -> Command {
        let flavor = self.flavor;
        let libraries = [
            self.library("pluggable.cpp", &format!("libtorch_{flavor}.so")),
            self.library("cache.cpp", &format!("libc10_{flavor}.so")),
            self.library("profiler.cpp", "libc10.so"),
        ];
        let [pluggable, cache, profiler] = libraries.each_ref().map(String::as_str);
        let program = self.compile(
            "tensors.cpp",
            &["-Wl,--no-as-needed", pluggable, cache, profiler],
        );
        let mut launcher = self.stack.devsan();
        // HIP 6 writes the arguments of a graph to device memory from the host.
        launcher.env("KFD_SIM_HOST_VISIBLE", "1");
        launcher.arg("run").args(flags).arg("--").arg(program);
        launcher
    }

    /// The run with the bug. Its twin must be clean.
    fn assert_finds(&self, flags: &[&str], bug: &str, kind: &str) -> Outcome {
        self.launcher(flags)
            .args([bug, "twin"])
            .run()
            .assert_clean();
        let outcome = self.launcher(flags).arg(bug).run();
        outcome
            .assert_finds(&[kind])
            .assert_says(&format!("in {}", bug.replace('-', "_")));
        outcome
    }

    fn has_streams(&self) -> bool {
        self.flavor != "xpu"
    }
}

#[test]
fn a_copy_that_leaves_the_first_tensor_is_found() {
    for build in builds() {
        build
            .assert_finds(&[], "long-copy", "out-of-bounds-copy")
            .assert_says("1004 bytes to a 1000-byte array")
            .assert_says("hides an overflow by a kernel that is not checked");
    }
}

#[test]
fn memory_that_the_cache_has_taken_back_is_stale_until_it_is_reused() {
    for build in builds() {
        for bug in ["stale-copy", "stale-argument"] {
            build
                .assert_finds(&[], bug, "use-after-free")
                .assert_says("freed by PyTorch's cache");
        }
    }
}

#[test]
fn a_tensor_may_be_dropped_under_another_stream_only_if_that_is_recorded() {
    for build in builds().filter(Build::has_streams) {
        build.assert_finds(&[], "unrecorded-stream", "free-in-flight");
    }
}

#[test]
fn a_dropped_tensors_stream_may_wait_for_the_other_until_it_next_allocates() {
    for build in builds().filter(Build::has_streams) {
        build.assert_finds(&[], "late-wait", "free-in-flight");
    }
}

#[test]
fn a_graph_needs_its_inputs_but_not_its_own_tensors() {
    for build in builds().filter(Build::has_streams) {
        build
            .assert_finds(&[], "stale-graph", "use-after-free")
            .assert_says("a 100-byte array");
    }
}

#[test]
fn a_tensor_starts_out_unwritten_in_the_order_of_its_stream() {
    let flags = ["--detect-uninitialized"];
    for build in builds() {
        if !build.has_streams() {
            build
                .launcher(&flags)
                .arg("correct")
                .run()
                .assert_clean()
                .assert_says("is not filled");
            continue;
        }
        for bug in ["unwritten", "unwritten-in-graph", "reused-in-graph"] {
            build
                .assert_finds(&flags, bug, "uninitialized-read")
                .assert_says("nothing has written 100 bytes at offset 900");
        }
        for correct in [
            "written-elsewhere",
            "written-beside-default",
            "consumed-in-graph",
        ] {
            build.launcher(&flags).arg(correct).run().assert_clean();
        }
        build
            .launcher(&flags)
            .arg("written-by-two-threads")
            .env("SIM_LAZY", "1")
            .run()
            .assert_clean();
    }
}

#[test]
fn a_list_of_level_zero_may_run_after_its_tensors_are_gone() {
    for build in builds().filter(|build| !build.has_streams()) {
        let outcome = build.launcher(&[]).arg("batched").run();
        outcome
            .assert_clean()
            .assert_says("dropped while another stream uses it is missed");
    }
}

#[test]
fn a_forgotten_tensor_is_a_leak_only_on_request() {
    for build in builds() {
        build
            .assert_finds(&["--array-leaks"], "forgotten", "leak")
            .assert_says("Leak of 1234 byte(s)");
        build.launcher(&[]).arg("forgotten").run().assert_clean();
    }
}

#[test]
fn the_cache_and_its_profiler_work_as_without_devsan() {
    for build in builds() {
        let run = |flags| {
            build
                .launcher(flags)
                .arg("correct")
                .env("PROFILE", "1")
                .run()
        };
        let (watched, unwatched) = (run(&[]), run(&["--track-arrays=0"]));
        assert!(
            watched.assert_clean().stdout.contains("-512\n"),
            "{watched}"
        );
        assert_eq!(watched.stdout, unwatched.assert_clean().stdout);
    }
}

#[test]
fn a_version_that_fails_the_trial_is_left_alone() {
    for build in builds() {
        let outcome = build
            .launcher(&[])
            .arg("long-copy")
            .env("UNKNOWN_VERSION", "1")
            .run();
        outcome
            .assert_clean()
            .assert_says("does not recognize this version");
    }
}

#[test]
fn the_memory_profile_has_tensors_beside_what_the_cache_has_unused() {
    let Some(build) = builds().next() else { return };
    let outcome = build.launcher(&["--memory"]).arg("hoard").run();
    let line = |text| {
        outcome
            .stderr
            .lines()
            .find(|line| line.contains(text))
            .unwrap_or_default()
    };
    assert!(
        line("488.3 KiB in 10 buffers").contains("hoard"),
        "{outcome}"
    );
    // The slab less those ten and the last temporary.
    assert!(
        line("534.7 KiB").contains("unused in the framework's cache"),
        "{outcome}"
    );
}

/// Runs the cases of arithmetic.py, on a library that has this name.
fn operators_of(name: &str) -> Option<impl Fn(&str) -> Outcome> {
    let stack = support::stack("cuda")?;
    let library = stack.compile("fixtures/clients/torch/arithmetic.c", &["-shared", "-fPIC"]);
    let library = support::renamed(library, name);
    Some(move |case: &str| {
        let mut devsan = stack.devsan();
        devsan.args([
            "run",
            "--detect-uninitialized",
            "--detect-leaks=0",
            "--",
            "python3",
        ]);
        devsan
            .arg(repo("fixtures/clients/torch/arithmetic.py"))
            .arg(&library)
            .arg(case);
        devsan.env("SIM_LAZY", "1").run()
    })
}

#[test]
fn a_solver_may_download_its_half_written_workspace_but_no_other_library() {
    let (Some(solver), Some(blas)) = (
        operators_of("libcusolver.so.12"),
        operators_of("libcublas.so.13"),
    ) else {
        return;
    };
    solver("workspace").assert_clean();
    blas("workspace").assert_finds(&["uninitialized-read"]);
}

#[test]
fn an_empty_tensor_that_pytorch_computes_with_is_one_finding_and_an_operators_result_none() {
    let Some(run) = operators_of("libtorch_cuda.so") else {
        return;
    };
    run("results").assert_clean();
    for (case, others) in [
        ("wait", &[][..]),
        ("download", &[]),
        ("fault", &["device-fault"]),
    ] {
        let outcome = run(case);
        outcome
            .assert_finds(&[&["uninitialized-read"], others].concat())
            .assert_says("computes with 800 bytes of a 800-byte device buffer, but nothing has written at offset 8")
            .assert_says("the buffer was given to kernel fill");
        assert_eq!(outcome.reports().count(), 1 + others.len(), "{outcome}");
    }
}
