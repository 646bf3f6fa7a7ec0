//! Level Zero: its routes, sharing between processes, and real clients.

use std::path::PathBuf;
use std::process::Command;

use crate::support::{self, Outcome, Run, Stack};

fn loaders() -> impl Iterator<Item = &'static Stack> {
    ["ze-1.8", "ze-1.33"].into_iter().filter_map(support::stack)
}

fn client(name: &str) -> String {
    format!("fixtures/clients/ze/{name}")
}

/// A correct run has the same output and no finding. Given an argument, a client leaks 1234 bytes.
fn assert_checked(client: impl Fn() -> Command, output: &str) -> Outcome {
    let plain = client().run();
    assert!(
        plain.assert_exit(0).stdout.contains(output),
        "{}",
        plain.stdout
    );
    let checked = client().checked("require_device=1").run();
    assert_eq!(checked.assert_clean().stdout, plain.stdout);
    let leaky = client().arg("leak").checked("full_stacks=1").run();
    leaky
        .assert_finds(&["leak"])
        .assert_says("Leak of 1234 byte(s) in 1 buffer(s)");
    assert_eq!(
        leaky.stderr.matches("Leak of").count(),
        1,
        "{}",
        leaky.stderr
    );
    leaky
}

#[test]
fn oxicuda() {
    let manifest = support::repo(client("oxicuda/Cargo.toml"));
    let target = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("oxicuda");
    let mut build = Command::new(env!("CARGO"));
    build
        .args(["build", "--quiet", "--locked", "--manifest-path"])
        .arg(manifest)
        .arg("--target-dir")
        .arg(&target);
    assert!(build.status().unwrap().success());
    let program = target.join("debug/oxicuda-client");
    for stack in loaders() {
        assert_checked(|| stack.command(&program), "through").assert_says("LevelZeroMemoryManager");
        // One buffer, and a staging buffer for each copy.
        let launched = stack.devsan().args(["run", "--"]).arg(&program).run();
        launched
            .assert_exit(0)
            .assert_says("3 allocations and 2 copies");
    }
}

#[test]
fn umf() {
    let Some(sycl) = support::dependency("sycl") else {
        return;
    };
    let (include, lib) = (format!("-I{}/include", sycl.display()), sycl.join("lib"));
    let (umf, rpath) = (
        lib.join("libumf.so.1"),
        format!("-Wl,-rpath-link,{}", lib.display()),
    );
    for stack in loaders() {
        let program = stack.compile(client("umf.c"), &[&include, &rpath, umf.to_str().unwrap()]);
        let command = || {
            let mut command = stack.command(&program);
            command.prepend("LD_LIBRARY_PATH", &lib);
            command
        };
        assert_checked(command, "through 1 1").assert_says("umf.c:18");
    }
}

/// `v2` chooses between the two adapters that Unified Runtime has for Level Zero.
fn sycl_through_dpctl(v2: &str, adapter: &str) {
    let Some((stack, sycl)) = support::stack("ze-1.33").zip(support::dependency("sycl")) else {
        return;
    };
    let command = || {
        let mut command = stack.command(sycl.join("bin/python"));
        command
            .arg(support::repo(client("sycl.py")))
            .env("SYCL_UR_USE_LEVEL_ZERO_V2", v2)
            .prepend("LD_LIBRARY_PATH", sycl.join("lib"));
        command
    };
    assert_checked(command, "device b'through...'").assert_says(adapter);
}

#[test]
fn sycl_on_its_first_adapter() {
    sycl_through_dpctl("0", "libur_adapter_level_zero.so");
}

#[test]
fn sycl_on_its_v2_adapter() {
    sycl_through_dpctl("1", "libur_adapter_level_zero_v2.so");
}

#[test]
fn sycl_frees_asynchronously_on_both_adapters() {
    let Some((stack, sycl)) = support::stack("ze-1.33").zip(support::dependency("sycl")) else {
        return;
    };
    let program = support::compile(client("async-free.c"), &[]);
    for v2 in ["0", "1"] {
        let mut command = stack.command(&program);
        command
            .env("SYCL_UR_USE_LEVEL_ZERO_V2", v2)
            .prepend("LD_LIBRARY_PATH", sycl.join("lib"));
        command.checked("require_device=1").run().assert_clean();
    }
}

#[test]
fn a_free_that_sycls_pool_would_have_taken_waits_for_nothing() {
    let Some(stack) = support::stack("ze-1.33") else {
        return;
    };
    let (program, folder) = (
        stack.compile(client("pooled-free.c"), &[]),
        tempfile::tempdir().unwrap(),
    );
    // devsan knows a client by the name of its file.
    let adapter = folder.path().join("libur_adapter_level_zero_v2.so");
    std::fs::copy(&program, &adapter).unwrap();
    for (program, options, expected) in [
        (&adapter, "", "returned\n"),
        (&adapter, "pools=keep", "waited\n"),
        (&program, "", "waited\n"),
    ] {
        let patience = if expected == "waited\n" {
            "100"
        } else {
            "60000"
        };
        let outcome = stack.command(program).arg(patience).checked(options).run();
        assert_eq!(outcome.assert_exit(0).stdout, expected, "{outcome}");
    }
}

#[test]
fn no_list_is_polled_while_another_thread_appends_to_it() {
    const COMPLAINT: &str = "polled while another thread appends";
    let Some(stack) = support::stack("ze-1.33") else {
        return;
    };
    let program = stack.compile(client("append-race.c"), &["-DGPU_DLSYM"]);
    let command = || {
        let mut command = stack.command(&program);
        command.env("SIM_APPEND_US", "500");
        command
    };
    // The simulated driver does notice, if the program itself polls.
    command().arg("poll").run().assert_says(COMPLAINT);
    let checked = command().checked("require_device=1").run();
    assert!(
        !checked.assert_clean().stderr.contains(COMPLAINT),
        "{checked}"
    );
}

#[test]
fn llvms_level_zero_pool_is_turned_off() {
    let mut command = Command::new("printenv");
    command.arg("LIBOMPTARGET_LEVEL_ZERO_MEMORY_POOL");
    assert_eq!(command.checked("").run().stdout, "0\n");
    assert_eq!(command.checked("pools=keep").run().stdout, "");
}

#[test]
fn a_client_that_only_has_tables_is_checked() {
    for stack in loaders() {
        let program = stack.compile(client("tables.c"), &["-DGPU_DLSYM"]);
        assert_checked(|| stack.command(&program), "through");
    }
}

/// A plugin that symbols cannot reach makes the mistake that `bug` names.
fn plugin(stack: &Stack, bug: &str) -> Command {
    let mut command = stack.command(support::compile(client("plugin.c"), &["-ldl"]));
    command
        .arg(stack.compile(client("plugin.c"), &["-DPLUGIN", "-shared", "-fPIC"]))
        .arg(bug);
    command
}

#[test]
fn a_plugin_out_of_reach_is_not_silently_unchecked() {
    for stack in loaders() {
        for ending in ["KEEP", "CLOSE"] {
            let outcome = plugin(stack, "leak").env(ending, "1").checked("").run();
            outcome
                .assert_exit(0)
                .assert_says("nothing was checked")
                .assert_says("ze_route=tracer");
        }
    }
}

#[test]
fn the_tracer_finds_the_bugs_of_a_plugin() {
    let bugs = [
        "leak",
        "double-free",
        "bad-free",
        "out-of-bounds-copy",
        "use-after-free",
        "buffer-overflow",
        "free-in-flight",
    ];
    for stack in loaders() {
        for bug in bugs {
            plugin(stack, bug)
                .checked("ze_route=tracer")
                .run()
                .assert_finds(&[bug])
                .assert_says("plugin.c:");
        }
    }
}

#[test]
fn the_tracer_works_beside_other_layers() {
    let layers = [
        "OWN_TRACER",
        "ZE_ENABLE_VALIDATION_LAYER",
        "ZE_ENABLE_PARAMETER_VALIDATION",
    ];
    for stack in loaders() {
        let run = |bug| {
            plugin(stack, bug)
                .envs(layers.map(|name| (name, "1")))
                .checked("ze_route=tracer require_device=1")
                .run()
        };
        assert_eq!(run("none").assert_clean().stdout, "byte 42, 1 traced\n");
        let refused = run("out-of-bounds-copy");
        assert_eq!(
            refused.assert_finds(&["out-of-bounds-copy"]).stdout,
            "byte 0, 1 traced\n"
        );
    }
}

#[test]
fn a_call_on_two_routes_is_checked_once() {
    for stack in loaders() {
        let program = stack.compile("fixtures/fail/ze/copy-global.c", &["-DTWIN"]);
        let outcome = stack
            .devsan()
            .args(["run", "--ze-route=tracer", "--"])
            .arg(program)
            .run();
        outcome.assert_exit(0).assert_says("and 2 copies");
    }
}

#[test]
fn the_tracer_works_on_intels_driver() {
    let Some(stack) = support::stack("ze-intel") else {
        return;
    };
    let run = |bug| plugin(stack, bug).checked("ze_route=tracer").run();
    run("out-of-bounds-copy").assert_finds(&["out-of-bounds-copy"]);
    run("double-free").assert_finds(&["double-free"]);
}

/// Each way to share a buffer: a handle that names its process, one whose descriptor the program
/// passes on under another number, the same for a part of the driver's pool, and a descriptor alone.
const WAYS: [&str; 4] = ["opaque", "descriptor", "pooled", "dma-buf"];
const SHARED: &str = "imported 1000 bytes at offset 0: exported\nlast byte: !\n";

fn share(way: &str, count: &str, through: &str, options: &str) -> Option<Outcome> {
    let stack = support::stack("ze-1.8")?;
    let mut command = stack.command(stack.compile(client("ipc.c"), &[]));
    Some(
        command
            .env("SIM_IPC", way)
            .args([count, through])
            .checked(options)
            .run(),
    )
}

#[test]
fn an_import_has_the_exporters_data_and_bounds() {
    for (way, options) in WAYS
        .into_iter()
        .flat_map(|way| [(way, ""), (way, "front_redzone=1")])
    {
        let Some(correct) = share(way, "1000", "", options) else {
            return;
        };
        assert_eq!(correct.assert_exit(0).stdout, SHARED, "{way}");
        assert_eq!(
            correct.stderr.contains("front_redzone=0"),
            !options.is_empty(),
            "{correct}"
        );
        share(way, "1001", "", options)
            .unwrap()
            .assert_finds(&["out-of-bounds-copy"])
            .assert_says("ipc.c:");
    }
}

#[test]
fn an_unchecked_importer_works_without_a_front_redzone() {
    for way in WAYS {
        let Some(outcome) = share(way, "1000", "env -u LD_PRELOAD", "") else {
            return;
        };
        assert!(
            outcome
                .assert_clean()
                .stdout
                .ends_with("offset 0: exported\nlast byte: !\n"),
            "{way}"
        );
    }
}

#[test]
fn the_exporter_sees_an_unchecked_importers_overflow() {
    let Some(outcome) = share("opaque", "1001", "env -u LD_PRELOAD", "") else {
        return;
    };
    outcome.assert_finds(&["buffer-overflow"]);
}
