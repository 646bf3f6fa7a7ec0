//! HIP beyond the programs in `fixtures/`.

#[allow(dead_code)]
#[path = "../../src/preload/runtime/hip/abi.rs"]
mod abi;

use std::fs;
use std::mem::offset_of;
use std::path::{Path, PathBuf};

use crate::support::{self, Run, Stack};
use abi::*;

fn scratch(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(name)
}

/// Fails unless the compiler agrees with each of `facts`, given HIP's headers.
fn assert_in_c(stack: &Stack, name: &str, facts: impl IntoIterator<Item = String>) {
    let mut source = String::from("#include <hip/hip_runtime_api.h>\nint main(void) {}\n");
    source.extend((facts.into_iter()).map(|fact| format!("_Static_assert({fact}, \"{fact}\");\n")));
    fs::write(scratch(name), source).unwrap();
    assert!(stack.compile(scratch(name), &[]).exists());
}

/// HIP 6.3 is packaged without headers. `fail/hip/oversized.c` runs what changed in it.
#[test]
fn types_and_constants_are_those_of_the_headers() {
    let Some(stack) = support::stack("hip-5") else {
        return;
    };
    let constants = [
        ("hipSuccess", SUCCESS.0),
        ("hipMemAllocationTypePinned", MEM_ALLOCATION_TYPE_PINNED),
        ("hipMemLocationTypeDevice", MEM_LOCATION_TYPE_DEVICE),
        (
            "hipMemAllocationGranularityMinimum",
            MEM_ALLOC_GRANULARITY_MINIMUM,
        ),
        (
            "hipMemAccessFlagsProtReadWrite",
            MEM_ACCESS_FLAGS_PROT_READWRITE,
        ),
        ("hipErrorInvalidValue", INVALID_VALUE.0),
        ("hipErrorOutOfMemory", OUT_OF_MEMORY.0),
        ("hipErrorInvalidDevice", INVALID_DEVICE.0),
        ("hipResourceTypeLinear", RESOURCE_LINEAR),
        ("HIP_RESOURCE_TYPE_LINEAR", RESOURCE_LINEAR),
        ("hipResourceTypePitch2D", RESOURCE_PITCH_2D),
        ("HIP_RESOURCE_TYPE_PITCH2D", RESOURCE_PITCH_2D),
        ("hipErrorNotReady", NOT_READY.0),
        ("hipErrorNotSupported", NOT_SUPPORTED.0),
        ("hipStreamPerThread", STREAM_PER_THREAD as u32),
        ("hipStreamCaptureStatusNone", STREAM_CAPTURE_STATUS_NONE),
        ("hipStreamCaptureModeRelaxed", STREAM_CAPTURE_MODE_RELAXED),
        ("hipEventDisableTiming", EVENT_DISABLE_TIMING),
        ("hipMallocSignalMemory", MALLOC_SIGNAL_MEMORY),
        (
            "HIP_POINTER_ATTRIBUTE_RANGE_START_ADDR",
            POINTER_ATTRIBUTE_RANGE_START_ADDR,
        ),
        (
            "HIP_POINTER_ATTRIBUTE_RANGE_SIZE",
            POINTER_ATTRIBUTE_RANGE_SIZE,
        ),
        (
            "HIP_LAUNCH_PARAM_BUFFER_POINTER",
            LAUNCH_PARAM_BUFFER_POINTER as u32,
        ),
        (
            "HIP_LAUNCH_PARAM_BUFFER_SIZE",
            LAUNCH_PARAM_BUFFER_SIZE as u32,
        ),
        ("hipGraphNodeTypeKernel - 1", GRAPH_NODE_TYPE_KERNEL),
        ("hipGraphNodeTypeMemset - 1", GRAPH_NODE_TYPE_MEMSET),
        ("hipGraphNodeTypeGraph - 1", GRAPH_NODE_TYPE_GRAPH),
        ("hipGraphNodeTypeEmpty - 1", GRAPH_NODE_TYPE_EMPTY),
        (
            "hipGraphNodeTypeEventRecord - 1",
            GRAPH_NODE_TYPE_EVENT_RECORD,
        ),
        (
            "hipMemPoolAttrReservedMemCurrent",
            MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
        ),
        (
            "hipMemPoolAttrUsedMemCurrent",
            MEMPOOL_ATTR_USED_MEM_CURRENT,
        ),
        ("hipMemPoolAttrUsedMemHigh", MEMPOOL_ATTR_USED_MEM_HIGH),
        (
            "hipMemPoolAttrReservedMemHigh",
            MEMPOOL_ATTR_RESERVED_MEM_HIGH,
        ),
        (
            "hipMemPoolAttrReleaseThreshold",
            MEMPOOL_ATTR_RELEASE_THRESHOLD,
        ),
        ("hipStreamNonBlocking", STREAM_NON_BLOCKING),
        (
            "HIP_POINTER_ATTRIBUTE_BUFFER_ID",
            POINTER_ATTRIBUTE_BUFFER_ID,
        ),
        ("hipMemoryTypeHost", MEMORY_TYPES_5.host),
        ("hipMemoryTypeArray", MEMORY_TYPES_5.array),
    ];
    let mut facts = Vec::from(constants.map(|(name, value)| format!("(size_t){name} == {value}")));
    macro_rules! members {
        ($c:ident as $rust:ty; $($theirs:ident at $($ours:ident).+),*) => {$(
            let (c, member) = (stringify!($c), stringify!($theirs));
            facts.push(format!("offsetof({c}, {member}) == {}", offset_of!($rust, $($ours).+)));
        )*};
    }
    members!(hipPitchedPtr as Pitched; ptr at address, pitch at pitch, xsize at width, ysize at height);
    members!(hipMemcpy3DParms as PitchedCopy; srcPos at src.position, srcPtr at src.pitched,
        dstPos at dst.position, dstPtr at dst.pitched, extent at extent, kind at kind);
    members!(hip_Memcpy2D as Copy2d; srcXInBytes at src.x, srcY at src.y, srcPitch at src.pitch,
        srcMemoryType at src.place.memory_type, srcHost at src.place.host,
        srcDevice at src.place.device, dstXInBytes at dst.x, WidthInBytes at width, Height at height);
    members!(HIP_MEMCPY3D as Copy3d<u32>; srcXInBytes at src.position, srcMemoryType at src.place,
        srcPitch at src.pitch, srcHeight at src.height, dstXInBytes at dst.position,
        dstHeight at dst.height, WidthInBytes at extent);
    members!(hipMemPoolProps as PoolProperties; handleTypes at handle_types, location at location_type);
    members!(hipMemAccessDesc as Access; flags at flags);
    members!(hipKernelNodeParams as KernelNode; extra at extra, func at function, kernelParams at arguments);
    members!(hipMemsetParams as MemsetNode; elementSize at element_size, height at height, pitch at pitch, width at width);
    members!(hipLaunchParams as StubLaunch; args at arguments, stream at stream);
    let address = offset_of!(Resource, address);
    facts.extend(
        ["hipResourceDesc", "HIP_RESOURCE_DESC"]
            .map(|c| format!("offsetof({c}, res) == {address}")),
    );
    assert_in_c(stack, "hip-types.c", facts);
}

/// What these programs assert is what HIP does by itself, so under devsan they see no difference.
#[test]
fn correct_programs_pass_without_devsan_too() {
    for stack in ["hip-5", "hip-6"].into_iter().filter_map(support::stack) {
        let newer: &[_] = if stack.name == "hip-6" {
            &["shapes", "rare-error", "pools"]
        } else {
            &[]
        };
        for name in ["queries", "free-waits"].iter().chain(newer) {
            let program = stack.compile(format!("fixtures/pass/hip/{name}.c"), &[]);
            stack.command(program).run().assert_exit(0);
        }
    }
}

#[test]
fn one_buffer_is_counted_once_and_one_bug_reported_once() {
    let Some(stack) = support::stack("hip-6") else {
        return;
    };
    let program = stack.compile("fixtures/fail/hip/frees.c", &[]);
    let outcome = stack.devsan().args(["run", "--"]).arg(program).run();
    assert_eq!(
        outcome
            .assert_says("checked 3 allocations")
            .reports()
            .count(),
        4
    );
}

#[test]
fn the_calls_of_newer_versions_are_checked() {
    let Some(stack) = support::stack("hip-6") else {
        return;
    };
    let source = "fixtures/clients/hip/newer.c";
    let stand_ins = stack.compile(source, &["-DLIBRARY", "-shared", "-fPIC"]);
    let program = stack.compile(source, &[]);
    let run = |size: &str| {
        let mut command = stack.command(&program);
        command
            .arg(size)
            .prepend("LD_PRELOAD", &stand_ins)
            .checked("")
            .run()
    };
    run("100").assert_clean();
    let outcome = run("101");
    outcome.assert_finds(&["out-of-bounds-copy", "use-after-free"]);
    assert_eq!(outcome.reports().count(), 8, "{outcome}");
}

#[test]
fn an_error_that_outlasts_success_is_never_devsans() {
    let Some(stack) = support::stack("hip-6") else {
        return;
    };
    let source = "fixtures/clients/hip/sticky.c";
    let flags = ["-DLIBRARY", "-shared", "-fPIC", "-Wl,--no-as-needed"];
    // Under this name, the library is taken for HIP itself.
    let folder = tempfile::tempdir().unwrap();
    let recent = folder.path().join("libamdhip64-recent.so");
    fs::copy(stack.compile(source, &flags), &recent).unwrap();
    let mut command = stack.command(stack.compile(source, &[]));
    command.prepend("LD_PRELOAD", recent).run().assert_exit(0);
    command
        .checked("")
        .run()
        .assert_exit(0)
        .assert_says("did not fit with its redzones");
}
