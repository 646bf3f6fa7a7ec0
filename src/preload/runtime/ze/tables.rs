//! The route of the static loader shim, which calls through tables that it has the loader fill.
//!
//! The getters are hooked for `dlsym` only. The loader fills its own tables by calling them too,
//! and a call that went through those and an exported hook would come by twice.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::abi::{Opaque, Ptr, Status};
use super::{
    LOADER, append, context, copies, device, events, extensions, images, kernels, lanes, memory,
    sharing, unchecked, virtual_memory,
};
use crate::process::Lock;
use crate::process::hook::{Hook, hooks};

pub type Slots = &'static [(usize, &'static Hook)];

macro_rules! tables {
    ($($getter:ident { $($slot:literal: $($path:ident)::+),* $(,)? })*) => {
        hooks! { pub static GETTERS in LOADER, exported = false; $(
            fn $getter(version: u32, table: Ptr<*mut c_void>) -> Status = |_, pass, next| {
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
        5: extensions::zeDriverGetExtensionFunctionAddress,
    }
    zeGetDeviceProcAddrTable {
        5: device::zeDeviceGetCommandQueueGroupProperties, 13: context::zeDeviceGetStatus,
        22: context::zeDeviceSynchronize,
    }
    zeGetContextProcAddrTable {
        0: context::zeContextCreate, 1: context::zeContextDestroy, 2: context::zeContextGetStatus,
        8: context::zeContextCreateEx,
    }
    zeGetCommandQueueProcAddrTable {
        0: lanes::zeCommandQueueCreate, 1: lanes::zeCommandQueueDestroy,
        2: lanes::zeCommandQueueExecuteCommandLists, 3: lanes::zeCommandQueueSynchronize,
    }
    zeGetCommandListProcAddrTable {
        0: lanes::zeCommandListCreate, 1: lanes::zeCommandListCreateImmediate,
        2: lanes::zeCommandListDestroy, 3: lanes::zeCommandListClose, 4: lanes::zeCommandListReset,
        5: copies::zeCommandListAppendWriteGlobalTimestamp, 6: append::zeCommandListAppendBarrier,
        7: append::zeCommandListAppendMemoryRangesBarrier, 8: copies::zeCommandListAppendMemoryCopy,
        9: copies::zeCommandListAppendMemoryFill, 10: copies::zeCommandListAppendMemoryCopyRegion,
        11: copies::zeCommandListAppendMemoryCopyFromContext,
        12: images::zeCommandListAppendImageCopy, 13: images::zeCommandListAppendImageCopyRegion,
        14: images::zeCommandListAppendImageCopyToMemory,
        15: images::zeCommandListAppendImageCopyFromMemory,
        16: append::zeCommandListAppendMemoryPrefetch, 18: append::zeCommandListAppendSignalEvent,
        19: append::zeCommandListAppendWaitOnEvents, 20: append::zeCommandListAppendEventReset,
        21: copies::zeCommandListAppendQueryKernelTimestamps,
        22: kernels::zeCommandListAppendLaunchKernel,
        23: kernels::zeCommandListAppendLaunchCooperativeKernel,
        24: kernels::zeCommandListAppendLaunchKernelIndirect,
        25: kernels::zeCommandListAppendLaunchMultipleKernelsIndirect,
        26: images::zeCommandListAppendImageCopyToMemoryExt,
        27: images::zeCommandListAppendImageCopyFromMemoryExt,
        28: lanes::zeCommandListHostSynchronize,
        34: copies::zeCommandListAppendSignalExternalSemaphoreExt,
        35: copies::zeCommandListAppendWaitExternalSemaphoreExt,
        36: kernels::zeCommandListAppendLaunchKernelWithParameters,
        37: kernels::zeCommandListAppendLaunchKernelWithArguments,
        38: copies::zeCommandListAppendMemoryCopyWithParameters,
        39: copies::zeCommandListAppendMemoryFillWithParameters,
        40: copies::zeCommandListImmediateAppendCommandListsWithParameters,
        45: lanes::zeCommandListBeginGraphCaptureExt,
        46: lanes::zeCommandListBeginCaptureIntoGraphExt,
        48: lanes::zeCommandListEndGraphCaptureExt, 50: kernels::zeCommandListAppendGraphExt,
        51: copies::zeCommandListAppendHostFunction,
    }
    zeGetCommandListExpProcAddrTable {
        0: lanes::zeCommandListCreateCloneExp,
        1: copies::zeCommandListImmediateAppendCommandListsExp,
        3: lanes::zeCommandListUpdateMutableCommandsExp,
        4: lanes::zeCommandListUpdateMutableCommandSignalEventExp,
        5: lanes::zeCommandListUpdateMutableCommandWaitEventsExp,
        7: lanes::zeCommandListUpdateMutableCommandKernelsExp,
    }
    zeGetImageProcAddrTable {
        1: images::zeImageCreate, 2: images::zeImageDestroy,
    }
    zeGetMemProcAddrTable {
        0: memory::zeMemAllocShared, 1: memory::zeMemAllocDevice, 2: memory::zeMemAllocHost,
        3: memory::zeMemFree, 4: memory::zeMemGetAllocProperties, 5: memory::zeMemGetAddressRange,
        6: sharing::zeMemGetIpcHandle, 7: sharing::zeMemOpenIpcHandle,
        8: sharing::zeMemCloseIpcHandle, 9: memory::zeMemFreeExt,
        12: sharing::zeMemGetIpcHandleWithProperties,
    }
    zeGetFenceProcAddrTable {
        0: events::zeFenceCreate, 1: events::zeFenceDestroy, 2: events::zeFenceHostSynchronize,
        3: events::zeFenceQueryStatus, 4: events::zeFenceReset,
    }
    zeGetEventPoolProcAddrTable {
        0: events::zeEventPoolCreate, 1: events::zeEventPoolDestroy,
    }
    zeGetEventProcAddrTable {
        0: events::zeEventCreate, 1: events::zeEventDestroy, 2: events::zeEventHostSignal,
        3: events::zeEventHostSynchronize, 4: events::zeEventQueryStatus,
        5: events::zeEventHostReset,
    }
    zeGetModuleProcAddrTable {
        0: kernels::zeModuleCreate, 1: kernels::zeModuleDestroy,
        4: kernels::zeModuleGetGlobalPointer,
    }
    zeGetKernelProcAddrTable {
        0: kernels::zeKernelCreate, 1: kernels::zeKernelDestroy,
        6: kernels::zeKernelSetArgumentValue, 7: kernels::zeKernelSetIndirectAccess,
        10: kernels::zeKernelGetProperties,
    }
    zeGetKernelExpProcAddrTable {
        3: kernels::zeKernelGetAllocationPropertiesExp,
    }
    zeGetPhysicalMemProcAddrTable {
        0: virtual_memory::zePhysicalMemCreate,
    }
    zeGetVirtualMemProcAddrTable {
        0: virtual_memory::zeVirtualMemReserve, 1: virtual_memory::zeVirtualMemFree,
        3: virtual_memory::zeVirtualMemMap, 4: virtual_memory::zeVirtualMemUnmap,
    }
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
    unchecked::attached(status)
}

fn adopt_originals() {
    for (hook, original) in ORIGINALS.lock().drain(..) {
        hook.adopt(original as *mut c_void);
    }
}

/// How long the client's table is depends on two versions, so `fill` gets a roomy one, which shows
/// the slots that the loader writes.
fn patch(slots: Slots, table: Ptr<*mut c_void>, fill: impl FnOnce(Ptr<*mut c_void>) -> Status) {
    const ROOM: usize = 256;
    let mut written = [std::ptr::null_mut(); ROOM];
    if !fill(Ptr::to_all(&mut written)).is_ok() {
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
        table
            .places(ROOM as u32)
            .nth(slot)
            .inspect(|place| place.set(hook.entry().as_ptr()));
    }
    if STARTED_BY_TABLE.load(Relaxed) {
        adopt_originals();
    }
}
