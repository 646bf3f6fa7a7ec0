//! The functions that devsan calls but does not hook.

use super::DRIVER;
use super::abi::*;
use crate::sys::library::imports;
use crate::sys::{Out, Text};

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

/// While any stream is being captured, the driver takes a call that allocates, frees or waits for
/// a mistake, and spoils the capture. In `work` it does not.
pub fn apart_from_captures<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: it only swaps a setting of this thread.
    let exchange = |mode: &mut u32| unsafe { cuThreadExchangeStreamCaptureMode(mode) };
    let mut mode = STREAM_CAPTURE_MODE_RELAXED;
    let exchanged = exchange(&mut mode) == SUCCESS;
    let result = work();
    if exchanged {
        exchange(&mut mode);
    }
    result
}
