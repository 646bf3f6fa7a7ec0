//! The functions that devsan calls but does not hook, and HIP as a [`Dialect`].

use super::abi::*;
use super::{
    HIP, context, copy, event, graph, memory, ordered, pool, status, stream, virtual_memory,
};
use crate::checker::{Code, Command};
use crate::runtime::Api;
use crate::runtime::cuda_like::{Calls, Dialect};
use crate::sys::Out;
use crate::sys::library::imports;

imports! { in HIP;
    fn hipThreadExchangeStreamCaptureMode(mode: &mut u32) -> Status;
    fn hipDeviceTotalMem(bytes: Out<u64>, ordinal: Ordinal) -> Status;
    fn hipDeviceCanAccessPeer(can: Out<i32>, ordinal: Ordinal, peer: Ordinal) -> Status;
    fn hipDeviceGetMemPool(pool: Out<Handle>, ordinal: Ordinal) -> Status;
    fn hipMemGetAllocationGranularity(granule: Out<u64>, properties: &AllocationProperties, which: u32) -> Status;
    fn hipMemSetAccess(start: Pointer, size: u64, access: &Access, count: usize) -> Status;
    fn hipStreamCreateWithPriority(stream: Out<Handle>, flags: u32, priority: i32) -> Status;
    fn hipEventCreateWithFlags(event: Out<Handle>, flags: u32) -> Status;
    fn hipGraphGetNodes(graph: Handle, nodes: Out<Handle>, count: Out<usize>) -> Status;
    fn hipGraphNodeGetType(node: Handle, kind: Out<u32>) -> Status;
    fn hipGraphChildGraphNodeGetGraph(node: Handle, graph: Out<Handle>) -> Status;
    fn hipGraphEventRecordNodeGetEvent(node: Handle, event: Out<Handle>) -> Status;
}

impl Dialect for Status {
    const API: Api = super::API;
    const NOT_READY: Self = NOT_READY;
    const CALLS: Calls<Self> = Calls {
        exchange_capture_mode: hipThreadExchangeStreamCaptureMode,
        device_count: status::hipGetDeviceCount,
        device_total_memory: hipDeviceTotalMem,
        can_access_peer: hipDeviceCanAccessPeer,
        device_pool: hipDeviceGetMemPool,
        pool_attribute: pool::hipMemPoolGetAttribute,
        free_async: ordered::hipFreeAsync,
        granularity: hipMemGetAllocationGranularity,
        create_memory: virtual_memory::hipMemCreate,
        // SAFETY: the caller's promise.
        release_memory: |handle| unsafe { virtual_memory::hipMemRelease(handle) },
        map: virtual_memory::hipMemMap,
        unmap: virtual_memory::hipMemUnmap,
        set_access: hipMemSetAccess,
        create_stream: hipStreamCreateWithPriority,
        query_stream: stream::hipStreamQuery,
        synchronize_stream: stream::hipStreamSynchronize,
        wait_for_event: event::hipStreamWaitEvent,
        create_event: hipEventCreateWithFlags,
        record_event: event::hipEventRecord,
        // SAFETY: the caller's promise.
        set_bytes: |to, value, count, stream| unsafe {
            copy::hipMemsetD8Async(to, value.into(), count, stream)
        },
        set_words: copy::hipMemsetD32Async,
        copy_to_host: copy::hipMemcpyDtoHAsync,
        graph_nodes: hipGraphGetNodes,
        node_type: |node, kind| {
            let renumber = || {
                kind.set(
                    kind.value()
                        .wrapping_sub((context::major_version() == 5).into()),
                )
            };
            // SAFETY: the caller's promise.
            unsafe { hipGraphNodeGetType(node, kind) }.on_success(renumber)
        },
        child_graph: hipGraphChildGraphNodeGetGraph,
        recorded_event: hipGraphEventRecordNodeGetEvent,
    };

    fn quietly<T>(calls: impl FnOnce() -> T) -> T {
        status::quietly(calls)
    }

    fn refusal() -> Self {
        status::answer(INVALID_VALUE)
    }

    fn with_memory(real: impl Fn() -> Self) -> Self {
        memory::with_memory(real)
    }

    unsafe fn command_of(graph: Handle, node: Handle, kind: u32) -> Result<Command, Self> {
        // SAFETY: the caller's promise.
        unsafe { graph::command_of(graph, node, kind) }
    }
}
