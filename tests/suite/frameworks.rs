//! What `track_arrays` and `pools=off` do to Python's frameworks. None of them starts without a GPU, so these are
//! stand-ins over the simulated CUDA driver; `tests/nvidia` has the real ones.

use std::ffi::OsStr;
use std::process::Command;
use std::sync::OnceLock;

use crate::support::{Outcome, Run, Stack, dependency, repo, stack};

/// `devsan run` with these flags, and the stand-ins at hand.
pub fn launcher(gpu: &Stack, flags: &[&str]) -> Command {
    // Its frames are CuPy's by its path.
    static LIBRARY: OnceLock<std::path::PathBuf> = OnceLock::new();
    let library = LIBRARY.get_or_init(|| {
        let folder = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("site-packages/cupy");
        std::fs::create_dir_all(&folder).unwrap();
        let built = gpu.compile("fixtures/clients/python/arrays.c", &["-shared", "-fPIC"]);
        std::fs::copy(built, folder.join("arrays.so")).unwrap();
        folder.join("arrays.so")
    });
    let mut launcher = gpu.devsan();
    launcher
        .env("ARRAYS_LIBRARY", library)
        .env("PYTHONDONTWRITEBYTECODE", "1")
        .env("PYTHONPATH", repo("fixtures/clients/python/site-packages"));
    launcher.arg("run").args(flags).arg("--");
    launcher
}

fn python(flags: &[&str], variables: &[(&str, &str)], script: &str) -> Option<Outcome> {
    let (gpu, python) = (stack("cuda")?, dependency("runners/bin/python")?);
    let mut launcher = launcher(gpu, flags);
    launcher.envs(variables.iter().copied()).arg(python);
    Some(launcher.args(["-X", "dev", "-c", script]).run())
}

const OFF: &[&str] = &["--pools=off"];

#[test]
fn a_cupy_array_is_a_buffer_unless_the_user_asks_for_the_pool() {
    let fill =
        |size| format!("import cupy, triton\na = cupy.empty(100)\ntriton.fill(a.address, {size})");
    let Some(overflow) = python(OFF, &[], &fill(101)) else {
        return;
    };
    overflow
        .assert_finds(&["buffer-overflow"])
        .assert_says("<string>:3");
    let hides = "CuPy's pool has no redzones";
    let twin = python(OFF, &[], &fill(100)).unwrap();
    assert!(!twin.assert_exit(0).stderr.contains(hides), "{twin}");

    let by_call = format!(
        "import cupy\ncupy.cuda.set_allocator(cupy.cuda.MemoryPool().malloc)\n{}",
        fill(101)
    );
    python(&[], &[], &fill(101))
        .unwrap()
        .assert_exit(0)
        .assert_says(hides);
    for overruled in [
        python(OFF, &[("CUPY_GPU_MEMORY_LIMIT", "50%")], &fill(101)),
        python(OFF, &[], &by_call),
    ] {
        overruled
            .unwrap()
            .assert_exit(24)
            .assert_says(hides)
            .assert_says("could not be honoured");
    }
}

#[test]
fn an_array_in_cupys_pool_has_bounds_and_an_end_in_any_thread() {
    let clear = |array: &str, size| {
        format!(
            "import cupy, concurrent.futures as threads
kept = threads.ThreadPoolExecutor().submit(cupy.empty, 100).result()
cupy.cuda.native.array_clear({array}.address, {size})"
        )
    };
    let Some(twin) = python(&[], &[], &clear("kept", 100)) else {
        return;
    };
    twin.assert_clean();
    for (script, kind) in [
        (clear("kept", 104), "out-of-bounds-copy"),
        (clear("cupy.empty(100)", 100), "use-after-free"),
    ] {
        python(&[], &[], &script)
            .unwrap()
            .assert_finds(&[kind])
            .assert_says("a 100-byte array")
            .assert_says("<string>:3");
        python(&["--track-arrays=0"], &[], &script)
            .unwrap()
            .assert_clean();
    }
}

#[test]
fn a_full_device_is_cupys_own_error() {
    let script = "import cupy\ntry: cupy.empty(1 << 50)\nexcept MemoryError: print('full')";
    if let Some(outcome) = python(&["--strict"], &[], script) {
        assert_eq!(outcome.assert_exit(0).stdout, "full\n");
    }
}

#[test]
fn only_a_launchers_question_about_a_freed_pointer_is_a_finding() {
    let ask = |call| format!("import cupy, triton\nstale = cupy.empty(100).address\n{call}");
    let Some(launch) = python(OFF, &[], &ask("triton.fill(stale, 1)")) else {
        return;
    };
    let says = launch
        .assert_says("use-after-free")
        .assert_says("cannot be accessed");
    says.assert_says("freed by cuMemFreeAsync")
        .assert_says("<string>:2");
    let question = ask("assert not cupy.cuda.native.array_is_known(stale)");
    python(OFF, &[], &question).unwrap().assert_exit(0);
}

#[test]
fn an_array_that_is_alive_at_exit_is_no_leak() {
    if let Some(outcome) = python(
        &[],
        &[],
        "import numba_cuda\nkept = numba_cuda.device_array(100)",
    ) {
        outcome.assert_exit(0).assert_says("checked 1 allocation");
    }
}

#[test]
fn pytorch_gets_its_stream_ordered_backend_unless_the_user_has_chosen() {
    let script = "import torch._inductor.config as config, torch.storage
print(config.triton.cudagraph_trees, flush=True)
print(torch.storage.UntypedStorage()._share_cuda_())";
    let Some(off) = python(OFF, &[], script) else {
        return;
    };
    assert_eq!(
        off.assert_exit(1)
            .assert_says("devsan: under pools=off")
            .stdout,
        "False\n"
    );
    for chosen in [
        python(&["--strict", "--pools=auto"], &[], script),
        python(OFF, &[("PYTORCH_ALLOC_CONF", "backend:native")], script),
    ] {
        assert_eq!(chosen.unwrap().assert_exit(0).stdout, "True\nshared\n");
    }
}

#[test]
fn another_setting_of_pytorchs_allocator_does_not_cancel_pools_off() {
    let script = "import os\nprint(os.environ['PYTORCH_CUDA_ALLOC_CONF'])";
    for name in ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"] {
        if let Some(outcome) = python(OFF, &[(name, "expandable_segments:True")], script) {
            assert_eq!(
                outcome.stdout,
                "expandable_segments:True,backend:cudaMallocAsync\n"
            );
        }
    }
}

#[test]
fn a_compiled_model_runs_once_for_each_call() {
    let script =
        "from torch._inductor.compile_fx import cudagraphify\ncudagraphify(lambda: print('ran'))()";
    if let Some(outcome) = python(OFF, &[], script) {
        assert_eq!(outcome.assert_exit(0).stdout, "ran\n");
    }
}

/// A program that stands in for a library of PyTorch's, and leaves a buffer behind in a scope.
fn library_that_keeps(name: &str, kind: &str, flags: &[&str]) -> Option<Outcome> {
    let (gpu, folder) = (stack("cuda")?, tempfile::tempdir().unwrap());
    let include = format!("-I{}", repo("src/api").display());
    let library = folder.path().join(name);
    std::fs::copy(
        gpu.compile("fixtures/clients/keeps.c", &[&include]),
        &library,
    )
    .unwrap();
    let mut launcher = gpu.devsan();
    Some(
        launcher
            .args(["run", "--array-leaks"])
            .args(flags)
            .arg("--")
            .arg(library)
            .arg(kind)
            .run(),
    )
}

#[test]
fn pytorchs_pinned_memory_is_no_forgotten_array() {
    if let Some(pinned) = library_that_keeps("libtorch_cuda.so", "pinned", OFF) {
        pinned.assert_clean();
        library_that_keeps("libtorch_cuda.so", "device", OFF)
            .unwrap()
            .assert_finds(&["leak"]);
    }
}

#[test]
fn pytorchs_cache_for_intel_cannot_be_turned_off_and_is_no_leak() {
    if let Some(demanded) = library_that_keeps("libc10_xpu.so", "device", OFF) {
        assert!(
            demanded
                .assert_exit(24)
                .assert_says("nothing turns it off")
                .kinds()
                .is_empty()
        );
        library_that_keeps("libc10_xpu.so", "device", &[])
            .unwrap()
            .assert_clean();
    }
}

#[test]
fn pytest_counts_a_forgotten_array_if_it_is_asked_to() {
    let Some((gpu, pytest)) = stack("cuda").zip(dependency("runners/bin/pytest")) else {
        return;
    };
    let run = |flags, flag: &str| {
        let mut launcher = launcher(gpu, flags);
        launcher.prepend("PYTHONPATH", repo("src/integrations"));
        let arguments = ["-p", "pytest_devsan", "-p", "no:cacheprovider", flag].map(OsStr::new);
        launcher
            .arg(&pytest)
            .args(arguments)
            .arg(repo("fixtures/clients/python/test_arrays.py"))
            .run()
    };
    for flags in [&[], OFF, &["--strict"]] {
        let counted = run(flags, "--devsan-arrays");
        let blames = "ERROR at teardown of test_leaves_an_array";
        assert!(counted.stdout.contains(blames), "{counted}");
        assert!(counted.stdout.contains("3 passed, 1 error"), "{counted}");
    }
    run(OFF, "--devsan").assert_exit(0);
}
