//! HSA beyond the programs in `fixtures/`: its ABI, rocminfo, and the simulated GPU itself.

#[allow(dead_code)]
#[path = "../../src/preload/runtime/hsa/abi.rs"]
mod abi;

use std::mem::offset_of;
use std::path::{Path, PathBuf};

use crate::support::{self, Run, Stack};
use abi::*;

fn both_versions() -> impl Iterator<Item = &'static Stack> {
    ["rocr-5", "rocr-6"].into_iter().filter_map(support::stack)
}

/// Builds a file of `fixtures/clients/hsa` as a library, and as a program.
fn library_and_program(stack: &Stack, name: &str) -> [PathBuf; 2] {
    let source = format!("fixtures/clients/hsa/{name}.c");
    let library = ["-DLIBRARY", "-shared", "-fPIC", "-Wl,--no-as-needed"];
    [&library[..], &[]].map(|flags| stack.compile(&source, flags))
}

/// C expressions about types, each with the value that devsan takes it to have.
fn layouts() -> Vec<(String, usize)> {
    let mut facts = Vec::new();
    macro_rules! fields {
        ($rust:ty = $c:literal: $($ours:ident = $($theirs:ident).+),*) => {$(
            let path = stringify!($($theirs).+);
            facts.push((format!("offsetof({}, {path})", $c), offset_of!($rust, $ours)));
        )*};
    }
    fields!(PointerInfo = "hsa_amd_pointer_info_t": size = size, kind = type, bytes = sizeInBytes,
        agent_base = agentBaseAddress, host_base = hostBaseAddress, owner = agentOwner,
        user_data = userData);
    fields!(Pitched = "hsa_pitched_ptr_t": base = base, pitch = pitch, slice = slice);
    fields!(Event = "hsa_amd_event_t": kind = event_type, agent = memory_fault.agent,
        address = memory_fault.virtual_address, reasons = memory_fault.fault_reason_mask);
    fields!(ImageRegion = "hsa_ext_image_region_t": offset = offset, range = range);
    fields!(Loader = "hsa_ven_amd_loader_1_01_pfn_t":
        iterate = hsa_ven_amd_loader_executable_iterate_loaded_code_objects,
        get_info = hsa_ven_amd_loader_loaded_code_object_get_info);
    fields!(Signal = "amd_signal_t": value = value);
    fields!(Queue = "hsa_queue_t": packets = base_address, doorbell = doorbell_signal, size = size);
    fields!(Packet = "hsa_barrier_and_packet_t": words = dep_signal, completion = completion_signal);
    fields!(Packet = "hsa_kernel_dispatch_packet_t": completion = completion_signal);
    let word = |index: usize| offset_of!(Packet, words) + 8 * index;
    let others = [
        (
            "offsetof(hsa_kernel_dispatch_packet_t, kernel_object)",
            word(3),
        ),
        (
            "offsetof(hsa_kernel_dispatch_packet_t, kernarg_address)",
            word(4),
        ),
        ("sizeof(hsa_kernel_dispatch_packet_t)", size_of::<Packet>()),
        ("sizeof(hsa_dim3_t)", size_of::<Dim3>()),
        ("sizeof(hsa_amd_ipc_memory_t)", size_of::<IpcHandle>()),
        ("sizeof(hsa_status_t)", size_of::<Status>()),
        ("sizeof(hsa_agent_t)", size_of::<Handle>()),
    ];
    facts.extend(others.map(|(expression, value)| (expression.into(), value)));
    facts
}

#[test]
fn the_abi_is_that_of_the_headers() {
    const NOT_IN_5: [&str; 4] = [
        "AMD_AGENT_INFO_MEMORY_AVAIL",
        "AMD_GPU_HW_EXCEPTION_EVENT",
        "AMD_SDMA_ENGINE_0",
        "AMD_SYSTEM_INFO_VIRTUAL_MEM_API_SUPPORTED",
    ];
    let declarations = include_str!("../../src/preload/runtime/hsa/abi.rs").lines();
    let constants: Vec<_> = declarations
        .filter_map(|line| {
            let (name, rest) = line.strip_prefix("pub const ")?.split_once(':')?;
            let value = rest.split_once(" = ")?.1.trim_end_matches(';');
            Some((name, value.trim_start_matches("Status")))
        })
        .collect();
    assert!(constants.contains(&("AGENT_INFO_DEVICE", "17")));

    for stack in both_versions() {
        let is_there = |name| stack.name == "rocr-6" || !NOT_IN_5.contains(name);
        let constants = constants.iter().filter(|(name, _)| is_there(name));
        let facts = (constants.map(|(name, value)| format!("HSA_{name} == {value}"))).chain(
            layouts()
                .into_iter()
                .map(|(c, value)| format!("{c} == {value}")),
        );
        let mut source = String::from(
            "#include <hsa/hsa_ext_amd.h>\n#include <hsa/amd_hsa_signal.h>\n#include <hsa/hsa_ven_amd_loader.h>\nint main(void) {}\n",
        );
        source.extend(facts.map(|fact| format!("_Static_assert({fact}, \"{fact}\");\n")));
        let file = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{}-abi.c", stack.name));
        std::fs::write(&file, source).unwrap();
        assert!(stack.compile(file, &[]).exists());
    }
}

#[test]
fn rocminfo_runs_unchanged_and_clean() {
    let Some(rocminfo) = support::tool("rocminfo") else {
        return;
    };
    for stack in both_versions() {
        let mut command = stack.command(&rocminfo);
        let plain = command.env("KFD_SIM_GPUS", "2").run();
        assert_eq!(
            plain.assert_exit(0).stdout.matches("Simulated GPU").count(),
            2
        );
        let checked = command.checked("").run();
        assert_eq!(checked.assert_clean().stdout, plain.stdout);
    }
}

#[test]
fn the_simulated_gpu_forgives_nothing() {
    for stack in both_versions() {
        let program = stack.compile("fixtures/clients/hsa/hardware.c", &[]);
        let run = |case: &str, host_visible: &str| {
            let knobs = [
                ("GPUS", "2"),
                ("VRAM_MB", "64"),
                ("HOST_VISIBLE", host_visible),
            ];
            let knobs = knobs.map(|(name, value)| (format!("KFD_SIM_{name}"), value));
            stack.command(&program).arg(case).envs(knobs).run()
        };
        run("memory", "0").assert_exit(0);
        run("dereference", "0").assert_exit(128 + libc::SIGSEGV);
        run("dereference", "1").assert_exit(0);
        run("peer", "0")
            .assert_exit(128 + libc::SIGABRT)
            .assert_says("Memory access fault");
    }
}

#[test]
fn a_start_that_no_hook_sees_is_warned_of_and_counted() {
    for stack in both_versions() {
        let [plugin, program] = library_and_program(stack, "unseen");
        let mut command = stack.command(program);
        let unchecked = command.arg(plugin).checked("").run();
        unchecked.assert_exit(0).assert_says("RTLD_DEEPBIND");
        command
            .arg("too")
            .run()
            .assert_exit(0)
            .assert_says("RTLD_DEEPBIND");
    }
}

#[test]
fn a_shutdown_that_no_hook_sees_is_still_one() {
    for stack in both_versions() {
        let [event, program] = library_and_program(stack, "shutdown");
        let mut command = stack.command(program);
        let folder = tempfile::tempdir().unwrap();
        // ROCr 6 tells its tools. Under this name, the library is taken for a ROCr with the event.
        if stack.name == "rocr-5" {
            let recent = folder.path().join("libhsa-runtime64-recent.so");
            std::fs::copy(event, &recent).unwrap();
            command.prepend("LD_PRELOAD", recent);
        }
        let found = ["leak", "use-after-shutdown", "out-of-bounds-copy"];
        command.checked("").run().assert_finds(&found);
    }
}

#[test]
fn every_copy_of_a_batch_is_checked() {
    let Some(stack) = support::stack("rocr-6") else {
        return;
    };
    let [batches, program] = library_and_program(stack, "batch");
    let run = |size: &str| {
        let mut command = stack.command(&program);
        command
            .arg(size)
            .prepend("LD_PRELOAD", &batches)
            .checked("")
            .run()
    };
    run("100").assert_clean();
    assert_eq!(
        run("101")
            .assert_finds(&["out-of-bounds-copy"])
            .reports()
            .count(),
        3
    );
}

#[test]
fn a_lock_on_a_buffer_of_a_pool_is_answered_as_without_devsan() {
    for stack in both_versions() {
        let mut command = stack.command(stack.compile("fixtures/clients/hsa/pool_lock.c", &[]));
        let plain = command.run();
        let is_refused = plain.assert_exit(0).stdout.contains("pinned: 0x1000");
        assert_eq!(is_refused, stack.name == "rocr-6", "{plain}");
        let checked = command.checked("").run();
        assert_eq!(checked.assert_clean().stdout, plain.stdout);
    }
}

#[test]
fn a_programs_own_on_load_stays_its_own() {
    for stack in both_versions() {
        let source = "fixtures/clients/hsa/on_load.c";
        let plugin = stack.compile(source, &["-DLIBRARY", "-shared", "-fPIC"]);
        let linked = ["-Wl,--no-as-needed", plugin.to_str().unwrap()];
        let mut command = stack.command(stack.compile(source, &linked));
        command.run().assert_exit(0);
        command.checked("").run().assert_clean();
    }
}

#[test]
fn nothing_is_read_through_the_upload_engine() {
    let Some((stack, headers)) =
        support::stack("rocr-6").zip(support::dependency("rocm/include/hsa"))
    else {
        return;
    };
    let flags = ["-shared", "-fPIC", "-isystem", headers.to_str().unwrap()];
    let tool = stack.compile("fixtures/clients/hsa/engines.cpp", &flags);
    let program = stack.compile("fixtures/clients/hsa/read_back.c", &[]);
    for (arguments, engine) in [(&[][..], "download"), (&["held"], "compute")] {
        let mut command = stack.command(&program);
        command.args(arguments).env("HSA_TOOLS_LIB", &tool);
        let outcome = command.checked("").run();
        let reads = &outcome.assert_finds(&["buffer-overflow"]).stdout;
        assert!(reads.contains(engine), "{outcome}");
        assert!(!reads.contains("upload"), "{outcome}");
    }
}

#[test]
fn as_many_buffers_fit_as_the_manual_says() {
    let manual = include_str!("../../docs/hip.md");
    let row = |name: &str| -> Vec<_> {
        let cells = manual.lines().find_map(|line| line.strip_prefix(name));
        cells
            .unwrap()
            .split(['|', ' '])
            .filter(|it| !it.is_empty())
            .collect()
    };
    for stack in both_versions() {
        let mut command = stack.command(stack.compile("fixtures/clients/hsa/capacity.c", &[]));
        command
            .args(row("| size in KiB"))
            .env("KFD_SIM_VRAM_MB", "256");
        let counts = |run: &str| row(run).join("\n") + "\n";
        assert_eq!(
            command.run().assert_exit(0).stdout,
            counts("| without devsan")
        );
        assert_eq!(
            command.checked("").run().assert_exit(0).stdout,
            counts("| with devsan")
        );
    }
}
