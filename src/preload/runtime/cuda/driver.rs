//! The functions that devsan calls but does not hook, and CUDA as a [`Dialect`].

use super::abi::*;
use super::{DRIVER, copy, event, graph, memory, ordered, pool, stream, virtual_memory};
use crate::checker::{Command, output};
use crate::process::checker;
use crate::runtime::Api;
use crate::runtime::cuda_like::{Calls, Dialect};
use crate::sys::library::imports;
use crate::sys::{In, Out, Text};

imports! { in DRIVER;
    fn cuCtxGetCurrent(context: Out<Handle>) -> Status;
    fn cuCtxGetDevice(ordinal: Out<i32>) -> Status;
    fn cuCtxPushCurrent_v2(context: Handle) -> Status;
    fn cuCtxPopCurrent_v2(context: Out<Handle>) -> Status;
    fn cuDevicePrimaryCtxGetState(ordinal: i32, flags: Out<u32>, active: Out<i32>) -> Status;
    fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) -> Status;
    fn cuStreamIsCapturing(stream: Handle, status: Out<u32>) -> Status;
    fn cuStreamGetCaptureInfo_v2(stream: Handle, status: Out<u32>, id: Out<u64>, graph: Out<Handle>, nodes: Pointer, count: Pointer) -> Status;
    fn cuUserObjectCreate(object: Out<Handle>, data: u64, destroy: extern "C" fn(u64), references: u32, flags: u32) -> Status;
    fn cuGraphRetainUserObject(graph: Handle, object: Handle, references: u32, flags: u32) -> Status;
    fn cuStreamGetCtx(stream: Handle, context: Out<Handle>) -> Status;
    fn cuEventCreate(event: Out<Handle>, flags: u32) -> Status;
    fn cuModuleGetFunction(function: Out<Handle>, module: Handle, name: Text) -> Status;
    fn cuFuncGetName(name: Out<Text>, function: Handle) -> Status;
    fn cuKernelGetName(name: Out<Text>, kernel: Handle) -> Status;
    fn cuFuncGetParamInfo(function: Handle, index: usize, offset: Out<usize>, size: Out<usize>) -> Status;
    fn cuKernelGetParamInfo(kernel: Handle, index: usize, offset: Out<usize>, size: Out<usize>) -> Status;
    fn cuDriverGetVersion(version: Out<u32>) -> Status;
    fn cuFuncGetModule(module: Out<Handle>, function: Handle) -> Status;
    fn cuKernelGetLibrary(library: Out<Handle>, kernel: Handle) -> Status;
    fn cuFuncLoad(function: Handle) -> Status;
    fn cuFuncGetAttribute(value: Out<i32>, name: u32, function: Handle) -> Status;
    fn cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks: Out<u32>, function: Handle, threads: u32, shared_bytes: u64) -> Status;
    fn cuGraphClone(clone: Out<Handle>, graph: Handle) -> Status;
    fn cuGraphDestroy(graph: Handle) -> Status;
    fn cuGraphExecGetFlags(executable: Handle, flags: Out<u64>) -> Status;
    fn cuGraphKernelNodeSetParams_v2(node: Handle, parameters: In<KernelNode>) -> Status;
    fn cuGraphGetNodes(graph: Handle, nodes: Out<u64>, count: Out<usize>) -> Status;
    fn cuGraphNodeGetType(node: Handle, kind: Out<u32>) -> Status;
    fn cuGraphKernelNodeGetParams_v2(node: Handle, parameters: Out<KernelNode>) -> Status;
    fn cuGraphMemcpyNodeGetParams(node: Handle, parameters: Out<Copy3d>) -> Status;
    fn cuGraphMemsetNodeGetParams(node: Handle, parameters: Out<Memset>) -> Status;
    fn cuGraphKernelNodeGetAttribute(node: Handle, name: u32, value: Out<[u64; 8]>) -> Status;
    fn cuGraphEventRecordNodeGetEvent(node: Handle, event: Out<Handle>) -> Status;
    fn cuGraphMemAllocNodeGetParams(node: Handle, parameters: Out<AllocationNode>) -> Status;
    fn cuDeviceGetCount(count: Out<i32>) -> Status;
    fn cuDeviceCanAccessPeer(can: Out<i32>, ordinal: i32, peer: i32) -> Status;
    fn cuDeviceTotalMem_v2(bytes: Out<u64>, ordinal: i32) -> Status;
    fn cuMemGetAllocationGranularity(granule: Out<u64>, properties: &AllocationProperties, which: u32) -> Status;
    fn cuMemSetAccess(start: Pointer, size: u64, access: &Access, count: usize) -> Status;
    fn cuMemRelease(physical: u64) -> Status;
    fn cuDeviceGetMemPool(pool: Out<Handle>, ordinal: i32) -> Status;
    fn cuDeviceGetAttribute(value: Out<i32>, name: u32, ordinal: i32) -> Status;
    fn cuGraphChildGraphNodeGetGraph(node: Handle, graph: Out<Handle>) -> Status;
}

impl Dialect for Status {
    const API: Api = super::API;
    const NOT_READY: Self = ERROR_NOT_READY;
    const CALLS: Calls<Self> = Calls {
        exchange_capture_mode: cuThreadExchangeStreamCaptureMode,
        device_count: cuDeviceGetCount,
        device_total_memory: cuDeviceTotalMem_v2,
        can_access_peer: cuDeviceCanAccessPeer,
        device_pool: cuDeviceGetMemPool,
        pool_attribute: pool::cuMemPoolGetAttribute,
        free_async: ordered::cuMemFreeAsync,
        granularity: cuMemGetAllocationGranularity,
        create_memory: memory::cuMemCreate,
        release_memory: cuMemRelease,
        map: virtual_memory::cuMemMap,
        unmap: virtual_memory::cuMemUnmap,
        set_access: cuMemSetAccess,
        // SAFETY: the caller's promise.
        create_stream: |out, flags, priority| unsafe {
            stream::cuStreamCreateWithPriority(out, flags, priority)
        },
        query_stream: stream::cuStreamQuery,
        synchronize_stream: stream::cuStreamSynchronize,
        wait_for_event: event::cuStreamWaitEvent,
        create_event: cuEventCreate,
        record_event: event::cuEventRecord,
        // SAFETY: the caller's promise.
        set_bytes: |to, value, count, stream| unsafe {
            copy::cuMemsetD8Async(to, value, count, stream)
        },
        set_words: copy::cuMemsetD32Async,
        copy_to_host: copy::cuMemcpyDtoHAsync_v2,
        graph_nodes: cuGraphGetNodes,
        node_type: cuGraphNodeGetType,
        child_graph: cuGraphChildGraphNodeGetGraph,
        recorded_event: cuGraphEventRecordNodeGetEvent,
    };

    #[inline(always)]
    fn quietly<T>(calls: impl FnOnce() -> T) -> T {
        calls()
    }

    fn refusal() -> Self {
        ERROR_INVALID_VALUE
    }

    fn with_memory(real: impl Fn() -> Self) -> Self {
        checker().with_memory(real)
    }

    unsafe fn command_of(_graph: Handle, node: Handle, kind: u32) -> Result<Command, Self> {
        // SAFETY: the caller's promise.
        unsafe { graph::command_of(node, kind) }
    }
}

/// An attribute of a GPU, or `None` if the driver does not know it.
pub fn attribute(ordinal: Ordinal, name: u32) -> Option<i32> {
    // SAFETY: it only fills in an integer.
    output(|out| unsafe { cuDeviceGetAttribute(out, name, ordinal) }).ok()
}
