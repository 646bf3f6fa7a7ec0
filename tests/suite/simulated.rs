//! What the simulated GPUs do with real kernels, and what they say when they cannot run one.

use std::process::Command;
use std::time::{Duration, Instant};

use crate::installed::User;
use crate::support::{self, Engine, Outcome, Run, repo};

/// Has `module` in its home, and a SPIR-V file for each OpenCL one.
fn user_with_modules() -> Option<User> {
    let (user, _) = User::new().zip(support::tool("llvm-spirv-14"))?;
    user.prepare(
        r#"cc -g "$repo/fixtures/simulate/module.c" -o module -lze_loader
        clang -c -O1 -target spir64 -emit-llvm "$repo"/fixtures/simulate/*.cl
        for file in *.bc; do llvm-spirv-14 $file; done"#,
    );
    Some(user)
}

fn launch(user: &User, engine: Engine, flags: &[&str], module: &str) -> Option<Command> {
    let mut command = engine.run(flags, None, "./module")?;
    command.current_dir(&user.home).args(["spirv", module]);
    Some(command)
}

#[track_caller]
fn assert_skips_once(outcome: &Outcome, kernel: &str) {
    let warning = format!("warning: the simulated GPU cannot run kernel {kernel:?}");
    assert_eq!(outcome.stderr.matches(&warning).count(), 1, "{outcome}");
}

#[test]
fn a_kernel_runs_alone_or_linked_on_either_engine() {
    let Some(user) = user_with_modules() else {
        return;
    };
    for engine in [Engine::Pocl, Engine::Intel] {
        for (module, library) in [("kernel.spv", None), ("caller.spv", Some("library.spv"))] {
            let Some(mut command) = launch(&user, engine, &[], module) else {
                return;
            };
            let outcome = command
                .envs(library.map(|library| ("LIBRARY", library)))
                .run();
            assert_eq!(outcome.assert_clean().stdout, "scale(3) 56\n", "{outcome}");
        }
    }
}

#[test]
fn sub_groups_that_take_different_paths_run_right_or_not_at_all() {
    let Some(user) = user_with_modules() else {
        return;
    };
    for (engine, group, result) in [
        (Engine::Intel, "32", 16),
        (Engine::Pocl, "8", 16),
        (Engine::Pocl, "32", 7),
    ] {
        let Some(mut command) = launch(&user, engine, &[], "divergent.spv") else {
            return;
        };
        let outcome = command.env("GROUP", group).run();
        assert_eq!(
            outcome.assert_clean().stdout,
            format!("scale(3) {result}\n"),
            "{outcome}"
        );
        assert_eq!(
            outcome
                .stderr
                .contains("install the package intel-opencl-rt"),
            result == 7,
            "{outcome}"
        );
    }
}

#[test]
fn redzones_and_guard_pages_work_as_on_hardware() {
    let Some(user) = user_with_modules() else {
        return;
    };
    for (guard_pages, kind) in [("off", "buffer-overflow"), ("back", "device-fault")] {
        let flags = [
            "--kernel-checks=off",
            &format!("--guard-pages={guard_pages}"),
        ];
        let Some(mut command) = launch(&user, Engine::Pocl, &flags, "kernel.spv") else {
            return;
        };
        command
            .env("DEVICE", "1")
            .env("AT", "1023")
            .run()
            .assert_clean();
        let outcome = command.env("AT", "1024").run();
        assert_eq!(Vec::from_iter(outcome.kinds()), [kind], "{outcome}");
    }
}

#[test]
fn a_sycl_program_of_pythons_submits_a_module_of_its_own() {
    let Some((user, python)) = user_with_modules().zip(support::dependency("sycl/bin/python"))
    else {
        return;
    };
    let Some(mut command) = Engine::Pocl.run(&[], Some("sycl"), python) else {
        return;
    };
    command
        .current_dir(&user.home)
        .arg(repo("fixtures/sycl/submit.py"))
        .arg("kernel.spv");
    assert_eq!(command.run().assert_clean().stdout, "42.0\n");
}

/// Prints the process id of the executor that has the variable `MARK` as this shell has it.
const EXECUTOR: &str = r#"for process in /proc/[0-9]*; do
    grep -qs devsan-sim-exec $process/comm && grep -qsz "^MARK=$MARK" $process/environ && echo ${process##*/}; done; true"#;

#[test]
fn the_engine_ends_with_a_program_that_is_killed() {
    let Some(user) = user_with_modules() else {
        return;
    };
    let Some(mut command) = launch(&user, Engine::Pocl, &[], "endless.spv") else {
        return;
    };
    let outcome = command
        .env("MARK", user.home.path())
        .env("THEN", format!("{EXECUTOR}; kill -9 $PPID"))
        .run();
    assert!(
        outcome
            .assert_exit(137)
            .stdout
            .trim()
            .parse::<u32>()
            .is_ok(),
        "{outcome}"
    );
    let started = Instant::now();
    while !user
        .command(EXECUTOR)
        .env("MARK", user.home.path())
        .run()
        .stdout
        .is_empty()
    {
        assert!(
            started.elapsed() < Duration::from_secs(60),
            "the executor is still there"
        );
    }
}

#[test]
fn an_engines_crash_is_reported_and_not_waited_for() {
    let Some(user) = user_with_modules() else {
        return;
    };
    let Some(mut command) = launch(&user, Engine::Pocl, &[], "endless.spv") else {
        return;
    };
    let outcome = command
        .env("MARK", user.home.path())
        .env("THEN", format!("kill -9 $({EXECUTOR})"))
        .run();
    outcome
        .assert_says("the OpenCL engine that runs its kernels crashed")
        .assert_exit(1);
}

#[test]
fn a_kernel_that_cannot_run_is_skipped_but_still_uses_its_buffer() {
    let Some(user) = user_with_modules() else {
        return;
    };
    // Each is as long as an array of the simulator's own symbols.
    user.prepare("head -c 240 module > elf; head -c 240 /dev/zero > zeroes; mkdir none");
    for (module, prints, why) in [
        (
            "spirv kernel.spv",
            "scale(3) 7\n",
            "install the package pocl",
        ),
        ("native elf", "(0) 7\n", "machine code"),
        ("native zeroes", "(0) 7\n", "machine code"),
    ] {
        let run =
            format!("OCL_ICD_VENDORS=$HOME/none devsan run --simulate ze -- ./module {module}");
        let outcome = user.run(&run);
        assert_skips_once(outcome.assert_clean().assert_says(why), "scale");
        assert_eq!(outcome.stdout, prints);
        user.run(&format!("EARLY=1 {run}"))
            .assert_finds(&["free-in-flight"]);
    }
}

#[test]
fn what_a_skipped_launch_leaves_unwritten_is_no_finding() {
    let Some(user) = User::new() else { return };
    user.prepare(r#"cc "$repo/fixtures/simulate/module.c" -o module -lze_loader"#);
    user.run("DEVICE=1 DOWNLOAD=1 devsan run --simulate ze --detect-uninitialized -- ./module native /dev/zero")
        .assert_clean()
        .assert_says("reads of unwritten memory are not reported once");
}

#[test]
fn every_format_tells_of_skipped_launches() {
    const SKIPPED: &str = "ran on a simulated Level Zero GPU, with 3 launches skipped";
    let Some(user) = user_with_modules() else {
        return;
    };
    user.run("devsan run --simulate ze --report-dir found --junit junit --sarif sarif --html html -- ./module native /dev/zero")
        .assert_clean()
        .assert_says(SKIPPED);
    for script in [
        "cat junit",
        "cat sarif",
        "cat html",
        "devsan report found 2>&1",
    ] {
        let outcome = user.run(script);
        assert!(outcome.stdout.contains(SKIPPED), "{outcome}");
    }
}

#[test]
fn hip_kernels_are_skipped_whichever_gpu_they_were_compiled_for() {
    let Some((user, _)) = User::new().zip(support::tool("ld.lld")) else {
        return;
    };
    for model in ["gfx90a", "gfx1030"] {
        user.prepare(&format!(
            r#"clang++ -g --offload-arch={model} -nogpulib -nogpuinc -fhip-new-launch-api \
                -D__HIP_PLATFORM_AMD__ "$repo/fixtures/simulate/kernel.hip" -lamdhip64"#
        ));
        let outcome = user.run("devsan run --simulate amd -- ./a.out");
        assert_skips_once(outcome.assert_clean(), "fill");
        assert_skips_once(&outcome, "copy");
        assert_eq!(
            outcome
                .assert_says("ran on a simulated AMD GPU, with ")
                .stdout,
            "7 0\n"
        );
    }
    user.run("devsan run --simulate amd -- ./a.out overcopy")
        .assert_finds(&["out-of-bounds-copy"]);
}

#[test]
fn a_limit_that_leaves_no_room_for_a_gpu_is_named() {
    let Some(user) = User::new() else { return };
    user.prepare(
        r#"cc "$repo/docs/example.c" -o ze -lze_loader; cc "$repo/fixtures/simulate/hsa.c" -o amd -lhsa-runtime64"#,
    );
    for gpu in ["ze", "amd"] {
        for limit in ["-f 100000", "-v 1000000"] {
            user.run(&format!(
                "ulimit {limit}; devsan run --simulate {gpu} -- ./{gpu}"
            ))
            .assert_exit(2)
            .assert_says(&format!("`ulimit {}` allows", &limit[..2]));
        }
    }
}

#[test]
fn doctor_suggests_a_simulated_gpu_and_tries_one() {
    let Some(user) = User::new() else { return };
    let (plain, simulated) = (
        user.run("devsan doctor"),
        user.run("devsan doctor --simulate ze"),
    );
    assert!(plain.stdout.contains("--simulate"), "{plain}");
    assert!(
        simulated.assert_exit(0).stdout.contains("Simulated GPU"),
        "{simulated}"
    );
}
