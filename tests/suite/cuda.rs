//! CUDA beyond the programs in `fixtures/`. What needs a real GPU is in `tests/nvidia`.

#[allow(dead_code)]
#[path = "../../src/preload/runtime/cuda/abi.rs"]
mod abi;

use std::fmt::Write;
use std::mem::offset_of;

use crate::support::{self, Run};
use abi::*;

/// Pairs of a C expression and the value that devsan takes it to have.
macro_rules! layout {
    ($c:literal = $rust:ty { $($field:literal: $($path:ident).+),* $(,)? }) => {
        [
            (concat!("sizeof(", $c, ")"), size_of::<$rust>()),
            $((concat!("offsetof(", $c, ", ", $field, ")"), offset_of!($rust, $($path).+)),)*
        ].as_slice()
    };
}

#[test]
fn the_abi_is_that_of_the_header() {
    let Some(stack) = support::stack("cuda") else {
        return;
    };
    let layouts = [
        layout!("CUipcMemHandle" = IpcHandle {}),
        layout!("CUDA_MEMCPY2D" = Copy2d {
            "srcXInBytes": src.x, "srcY": src.y, "srcMemoryType": src.memory_type,
            "srcHost": src.host, "srcDevice": src.device, "srcPitch": src.pitch,
            "dstXInBytes": dst.x, "dstPitch": dst.pitch, "WidthInBytes": width, "Height": height,
        }),
        layout!("CUDA_MEMCPY3D" = Copy3d {
            "srcXInBytes": src.x, "srcY": src.y, "srcZ": src.z, "srcMemoryType": src.memory_type,
            "srcHost": src.host, "srcDevice": src.device, "srcPitch": src.pitch,
            "srcHeight": src.height, "dstXInBytes": dst.x, "dstHeight": dst.height,
            "WidthInBytes": width, "Height": height, "Depth": depth,
        }),
        layout!("CUDA_MEMCPY3D_PEER" = Copy3d {
            "srcDevice": src.device, "srcContext": src.context, "dstPitch": dst.pitch,
        }),
        layout!("CUDA_MEMCPY3D_BATCH_OP" = BatchCopy3d {
            "src.type": src.kind, "src.op.ptr.ptr": src.address, "dst": dst, "extent": extent,
            "src.op.ptr.rowLength": src.row_length, "src.op.ptr.layerHeight": src.layer_height,
        }),
        layout!("CUDA_MEMSET_NODE_PARAMS" = Memset {
            "dst": dst, "pitch": pitch, "elementSize": element_size, "width": width,
            "height": height,
        }),
        &[
            (
                "offsetof(CUmemPoolProps, handleTypes)",
                offset_of!(PoolProperties, handle_types),
            ),
            (
                "offsetof(CUmemPoolProps, location.type)",
                offset_of!(PoolProperties, location_type),
            ),
            (
                "offsetof(CUmemPoolProps, maxSize)",
                offset_of!(PoolProperties, max_size),
            ),
            (
                "offsetof(CUgraphNodeParams, memset)",
                offset_of!(AnyNode<Memset>, parameters),
            ),
            (
                "offsetof(CUDA_RESOURCE_DESC, res.linear.devPtr)",
                offset_of!(Resource, address),
            ),
        ],
        layout!("CUDA_MEM_ALLOC_NODE_PARAMS" = AllocationNode { "bytesize": size, "dptr": address }),
        layout!("CUDA_MEMCPY_NODE_PARAMS" = CopyNode { "copyParams": copy }),
        layout!("CUstreamBatchMemOpParams" = WordOperation { "waitValue.address": address, "writeValue.address": address }),
        layout!("CUmemDecompressParams" = Decompression { "srcNumBytes": src_size, "src": src, "dst": dst }),
        layout!("CUDA_LAUNCH_PARAMS" = DeviceLaunch { "hStream": stream, "kernelParams": arguments }),
        layout!("CUDA_KERNEL_NODE_PARAMS_v1" = KernelNodeStart { "extra": extra }),
        layout!("CUmemAllocationProp" = AllocationProperties { "location.id": location, "allocFlags": flags }),
        layout!("CUmemAccessDesc" = Access { "location.id": location, "flags": flags }),
        layout!("CUlaunchConfig" = LaunchConfig { "hStream": stream }),
        layout!("CUDA_KERNEL_NODE_PARAMS" = KernelNode {
            "func": start.function, "kernelParams": start.arguments, "kern": kernel,
        }),
    ];
    let mut source = String::from("#include <cuda.h>\n#include <stddef.h>\nint main(void) {\n");
    let mut expect = |expression: &str, value: &str| {
        let test = format!("(size_t)({expression}) == {value}");
        writeln!(
            source,
            "if (!({test})) return __builtin_puts(\"not {test}\"), 1;"
        )
        .unwrap();
    };
    for (expression, value) in layouts.concat() {
        expect(expression, &value.to_string());
    }
    // Each constant has the header's name, less its prefix.
    let declarations = concat!(
        include_str!("../../src/preload/runtime/cuda/abi.rs"),
        include_str!("../../src/preload/runtime/cuda_like/abi.rs")
    )
    .lines();
    for constant in declarations.filter_map(|line| line.strip_prefix("pub const ")) {
        let words: Vec<_> = constant.split([':', ' ', ';']).collect();
        let prefix = if words[2] == "Status" { "CUDA" } else { "CU" };
        expect(
            &format!("{prefix}_{}", words[0]),
            words[4].trim_start_matches("Status"),
        );
    }
    assert!(source.contains("CUDA_ERROR_NOT_READY) == (600)"));

    let file = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("cuda-abi.c");
    std::fs::write(&file, source + "}\n").unwrap();
    stack.command(stack.compile(file, &[])).run().assert_exit(0);
}

/// Runs `fixtures/clients/cuda/fault.c` with guard pages and a core dump.
fn fault(arguments: &[&str], variables: &[(&str, &str)]) -> Option<support::Outcome> {
    let stack = support::stack("cuda")?;
    let mut command = stack.command(stack.compile("fixtures/clients/cuda/fault.c", &[]));
    command.args(arguments).envs(variables.iter().copied());
    Some(command.checked("guard_pages=back trace_faults=1").run())
}

#[test]
fn a_fault_is_traced_to_one_launch_and_every_kind_of_wait_still_fails() {
    for wait in ["context", "stream", "event", "query", "copy", "free"] {
        let Some(outcome) = fault(&[wait], &[]) else {
            return;
        };
        assert_eq!(
            outcome.assert_finds(&["device-fault"]).stdout,
            "700\n",
            "{outcome}"
        );
        let says = |text| outcome.stderr.contains(text);
        assert!(
            says("in kernel peek, block (3,0,0), thread (37,0,0):"),
            "{outcome}"
        );
        assert!(
            says("peek.cu:12") && says("faulting kernel peek") && says("1024-byte"),
            "{outcome}"
        );
        assert!(!says("2048-byte") && !says("unfinished"), "{outcome}");
    }
}

#[test]
fn a_failed_assertion_keeps_its_error_after_a_core_dump() {
    if let Some(outcome) = fault(&["stream", "assert"], &[]) {
        assert_eq!(outcome.assert_clean().stdout, "710\n", "{outcome}");
    }
}

#[test]
fn the_users_own_core_dump_settings_win() {
    let Some(outcome) = fault(&["stream"], &[("CUDA_ENABLE_COREDUMP_ON_EXCEPTION", "0")]) else {
        return;
    };
    let report = &outcome.assert_finds(&["device-fault"]).stderr;
    assert!(
        report.contains("unfinished kernel fill") && !report.contains("block ("),
        "{outcome}"
    );
    // By default the driver aborts after a dump.
    for variant in ["own-dump", "own-dump-later"] {
        fault(&["stream", variant], &[]).unwrap().assert_exit(134);
    }
}
