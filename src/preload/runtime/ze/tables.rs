//! The route of the static loader shim, which calls through tables that it has the loader fill.
//!
//! The getters are hooked for `dlsym` only. The loader fills its own tables by calling them too,
//! and a call that went through those and an exported hook would come by twice.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::abi::{Opaque, Status};
use super::{
    LOADER, append, context, copy, device, event, extensions, graph, image, launch, memory, module,
    query, residency, sharing, stream, unchecked, virtual_memory,
};
use crate::checker::Code;
use crate::process::hook::{Hook, hooks};
use crate::sys::{Lock, Out};

pub type Slots = &'static [(usize, &'static Hook)];

macro_rules! tables {
    ($($getter:ident { $($slot:literal: $($path:ident)::+),* $(,)? })*) => {
        hooks! { pub static GETTERS in LOADER, exported = false; $(
            fn $getter(version: u32, table: Out<*mut c_void>) -> Status = |_, pass, next| {
                static SLOTS: Slots = &[$(($slot, &$($path)::+::HOOK)),*];
                pass().on_success(|| patch(SLOTS, table, |scratch| next(version, scratch)))
            };
        )* }

        #[cfg(test)]
        pub static TABLES: &[(&str, Slots)] =
            &[$((stringify!($getter), &[$(($slot, &$($path)::+::HOOK)),*])),*];
    };
}

tables! {
    zeGetGlobalProcAddrTable { 0: zeInitByTable, 1: zeInitDriversByTable }
    zeGetDriverProcAddrTable {
        5: extensions::zeDriverGetExtensionFunctionAddress, 8: context::zeDriverGetDefaultContext,
    }
    zeGetDeviceProcAddrTable {
        0: context::zeDeviceGet, 5: device::zeDeviceGetCommandQueueGroupProperties, 6: device::zeDeviceGetMemoryProperties,
        7: device::zeDeviceGetMemoryAccessProperties,
        13: context::zeDeviceGetStatus, 16: query::zeDeviceSetCacheAdviceExt, 22: context::zeDeviceSynchronize,
    }
    zeGetContextProcAddrTable {
        0: context::zeContextCreate, 1: context::zeContextDestroy, 2: context::zeContextGetStatus,
        4: residency::zeContextMakeMemoryResident, 5: residency::zeContextEvictMemory,
        8: context::zeContextCreateEx,
    }
    zeGetCommandQueueProcAddrTable {
        0: stream::zeCommandQueueCreate, 1: stream::zeCommandQueueDestroy,
        2: graph::zeCommandQueueExecuteCommandLists, 3: stream::zeCommandQueueSynchronize,
    }
    zeGetCommandListProcAddrTable {
        0: stream::zeCommandListCreate, 1: stream::zeCommandListCreateImmediate,
        2: stream::zeCommandListDestroy, 3: stream::zeCommandListClose, 4: stream::zeCommandListReset,
        5: copy::zeCommandListAppendWriteGlobalTimestamp, 6: append::zeCommandListAppendBarrier,
        7: append::zeCommandListAppendMemoryRangesBarrier, 8: copy::zeCommandListAppendMemoryCopy,
        9: copy::zeCommandListAppendMemoryFill, 10: copy::zeCommandListAppendMemoryCopyRegion,
        11: copy::zeCommandListAppendMemoryCopyFromContext,
        12: image::zeCommandListAppendImageCopy, 13: image::zeCommandListAppendImageCopyRegion,
        14: image::zeCommandListAppendImageCopyToMemory,
        15: image::zeCommandListAppendImageCopyFromMemory,
        16: append::zeCommandListAppendMemoryPrefetch, 17: append::zeCommandListAppendMemAdvise,
        18: append::zeCommandListAppendSignalEvent,
        19: append::zeCommandListAppendWaitOnEvents, 20: append::zeCommandListAppendEventReset,
        21: copy::zeCommandListAppendQueryKernelTimestamps,
        22: launch::zeCommandListAppendLaunchKernel,
        23: launch::zeCommandListAppendLaunchCooperativeKernel,
        24: launch::zeCommandListAppendLaunchKernelIndirect,
        25: launch::zeCommandListAppendLaunchMultipleKernelsIndirect,
        26: image::zeCommandListAppendImageCopyToMemoryExt,
        27: image::zeCommandListAppendImageCopyFromMemoryExt,
        28: stream::zeCommandListHostSynchronize,
        34: copy::zeCommandListAppendSignalExternalSemaphoreExt,
        35: copy::zeCommandListAppendWaitExternalSemaphoreExt,
        36: launch::zeCommandListAppendLaunchKernelWithParameters,
        37: launch::zeCommandListAppendLaunchKernelWithArguments,
        38: copy::zeCommandListAppendMemoryCopyWithParameters,
        39: copy::zeCommandListAppendMemoryFillWithParameters,
        40: copy::zeCommandListImmediateAppendCommandListsWithParameters,
        45: graph::zeCommandListBeginGraphCaptureExt,
        46: graph::zeCommandListBeginCaptureIntoGraphExt,
        48: graph::zeCommandListEndGraphCaptureExt, 50: launch::zeCommandListAppendGraphExt,
        51: copy::zeCommandListAppendHostFunction,
    }
    zeGetCommandListExpProcAddrTable {
        0: stream::zeCommandListCreateCloneExp,
        1: copy::zeCommandListImmediateAppendCommandListsExp,
        2: graph::zeCommandListGetNextCommandIdExp, 3: graph::zeCommandListUpdateMutableCommandsExp,
        4: graph::zeCommandListUpdateMutableCommandSignalEventExp,
        5: graph::zeCommandListUpdateMutableCommandWaitEventsExp,
        6: graph::zeCommandListGetNextCommandIdWithKernelsExp, 7: graph::zeCommandListUpdateMutableCommandKernelsExp,
    }
    zeGetImageProcAddrTable {
        1: image::zeImageCreate, 2: image::zeImageDestroy,
    }
    zeGetMemProcAddrTable {
        0: memory::zeMemAllocShared, 1: memory::zeMemAllocDevice, 2: memory::zeMemAllocHost,
        3: memory::zeMemFree, 4: query::zeMemGetAllocProperties, 5: query::zeMemGetAddressRange,
        6: sharing::zeMemGetIpcHandle, 7: sharing::zeMemOpenIpcHandle,
        8: sharing::zeMemCloseIpcHandle, 9: memory::zeMemFreeExt,
        12: sharing::zeMemGetIpcHandleWithProperties,
    }
    zeGetMemExpProcAddrTable {
        2: query::zeMemSetAtomicAccessAttributeExp, 3: query::zeMemGetAtomicAccessAttributeExp,
    }
    zeGetFenceProcAddrTable {
        0: event::zeFenceCreate, 1: event::zeFenceDestroy, 2: event::zeFenceHostSynchronize,
        3: event::zeFenceQueryStatus, 4: event::zeFenceReset,
    }
    zeGetEventPoolProcAddrTable {
        0: event::zeEventPoolCreate, 1: event::zeEventPoolDestroy,
    }
    zeGetEventProcAddrTable {
        0: event::zeEventCreate, 1: event::zeEventDestroy, 2: event::zeEventHostSignal,
        3: event::zeEventHostSynchronize, 4: event::zeEventQueryStatus,
        5: event::zeEventHostReset, 6: event::zeEventQueryKernelTimestamp,
        7: event::zeEventQueryKernelTimestampsExt,
    }
    zeGetEventExpProcAddrTable { 0: event::zeEventQueryTimestampsExp }
    zeGetModuleProcAddrTable {
        0: module::zeModuleCreate, 1: module::zeModuleDestroy, 2: module::zeModuleDynamicLink,
        4: module::zeModuleGetGlobalPointer,
    }
    zeGetKernelProcAddrTable {
        0: launch::zeKernelCreate, 1: launch::zeKernelDestroy, 3: launch::zeKernelSetGroupSize,
        6: launch::zeKernelSetArgumentValue, 7: launch::zeKernelSetIndirectAccess,
        10: launch::zeKernelGetProperties,
    }
    zeGetKernelExpProcAddrTable {
        0: launch::zeKernelSetGlobalOffsetExp, 3: query::zeKernelGetAllocationPropertiesExp,
    }
    zeGetPhysicalMemProcAddrTable {
        0: virtual_memory::zePhysicalMemCreate, 1: virtual_memory::zePhysicalMemDestroy,
    }
    zeGetVirtualMemProcAddrTable {
        0: virtual_memory::zeVirtualMemReserve, 1: virtual_memory::zeVirtualMemFree,
        3: virtual_memory::zeVirtualMemMap, 4: virtual_memory::zeVirtualMemUnmap,
    }
    zeGetRTASBuilderProcAddrTable { 3: copy::zeRTASBuilderCommandListAppendCopyExt }
    zerGetGlobalProcAddrTable { 3: context::zerGetDefaultContext }
    zetGetCommandListProcAddrTable {
        0: append::zetCommandListAppendMetricStreamerMarker,
        1: append::zetCommandListAppendMetricQueryBegin, 2: append::zetCommandListAppendMetricQueryEnd,
        3: append::zetCommandListAppendMetricMemoryBarrier,
    }
    zetGetCommandListExpProcAddrTable { 0: append::zetCommandListAppendMarkerExp }
}

hooks! { static _STARTS in LOADER, exported = false;
    fn zeInitByTable(flags: u32) -> Status = |_, pass, _| started_by_table(pass());
    fn zeInitDriversByTable(count: Opaque, drivers: Opaque, desc: Opaque) -> Status =
        |_, pass, _| started_by_table(pass());
}

/// What each patched slot held.
///
/// Newer shims overwrite every slot with the loader's exported function, and hooks go on to those
/// as usual. Older ones do not, and then the exported functions are never started. That shows when
/// the client starts the runtime by its table; from then on, hooks go on to what the slots held.
static ORIGINALS: Lock<Vec<(&Hook, usize)>> = Lock::new(Vec::new());
static STARTED_BY_TABLE: AtomicBool = AtomicBool::new(false);

fn started_by_table(status: Status) -> Status {
    STARTED_BY_TABLE.store(true, Relaxed);
    adopt_originals();
    unchecked::note_call();
    status
}

fn adopt_originals() {
    for (hook, original) in ORIGINALS.lock().drain(..) {
        hook.adopt(original as *mut c_void);
    }
}

/// How long the client's table is depends on two versions, so `fill` gets a roomy one, which shows
/// the slots that the loader writes.
fn patch(slots: Slots, table: Out<*mut c_void>, fill: impl FnOnce(Out<*mut c_void>) -> Status) {
    const ROOM: usize = 256;
    let mut written = [std::ptr::null_mut(); ROOM];
    if !fill(Out::to_all(&mut written)).is_ok() {
        return;
    }
    for &(slot, hook) in slots.iter().filter(|(slot, _)| !written[*slot].is_null()) {
        let original = written[slot];
        if hook.name().to_bytes().ends_with(b"ByTable") {
            hook.adopt(original);
        } else {
            let mut originals = ORIGINALS.lock();
            originals.retain(|&(known, _)| !std::ptr::eq(known, hook));
            originals.push((hook, original as usize));
        }
        // SAFETY: the loader has written this slot of a table like it.
        unsafe { table.at(slot) }.set(hook.entry().as_ptr());
    }
    if STARTED_BY_TABLE.load(Relaxed) {
        adopt_originals();
    }
}
