//! The driver: its status codes, and the functions that devsan calls but does not hook.

use std::ffi::c_char;

use super::abi::*;
use crate::checker::{Code, Trouble};
use crate::process::hook::Fallback;
use crate::process::library::{Library, imports};

pub static DRIVER: Library = Library::new("libcuda");

imports! { in DRIVER;
    fn cuCtxGetCurrent(context: &mut Handle) -> Status;
    fn cuCtxGetDevice(ordinal: &mut i32) -> Status;
    fn cuCtxPushCurrent_v2(context: Handle) -> Status;
    fn cuCtxPopCurrent_v2(context: &mut Handle) -> Status;
    fn cuDevicePrimaryCtxGetState(ordinal: i32, flags: &mut u32, active: &mut i32) -> Status;
    fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) -> Status;
    fn cuStreamIsCapturing(stream: Handle, status: &mut u32) -> Status;
    fn cuStreamGetCtx(stream: Handle, context: &mut Handle) -> Status;
    fn cuEventCreate(event: &mut Handle, flags: u32) -> Status;
    fn cuModuleLoadData(module: &mut Handle, image: *const c_char) -> Status;
    fn cuModuleGetFunction(function: &mut Handle, module: Handle, name: *const c_char) -> Status;
    fn cuFuncGetName(name: &mut *const c_char, function: Handle) -> Status;
    fn cuKernelGetName(name: &mut *const c_char, kernel: Handle) -> Status;
    fn cuFuncGetParamInfo(function: Handle, index: usize, offset: &mut usize, size: &mut usize) -> Status;
    fn cuKernelGetParamInfo(kernel: Handle, index: usize, offset: &mut usize, size: &mut usize) -> Status;
    fn cuGraphGetNodes(graph: Handle, nodes: *mut Handle, count: &mut usize) -> Status;
    fn cuGraphNodeGetType(node: Handle, kind: &mut u32) -> Status;
    fn cuGraphKernelNodeGetParams_v2(node: Handle, parameters: &mut KernelNode) -> Status;
    fn cuGraphMemcpyNodeGetParams(node: Handle, parameters: &mut Copy3d) -> Status;
    fn cuGraphMemsetNodeGetParams(node: Handle, parameters: &mut Memset) -> Status;
    fn cuGraphChildGraphNodeGetGraph(node: Handle, graph: &mut Handle) -> Status;
}

impl Status {
    #[inline]
    pub fn result(self) -> Result<(), Self> {
        if self == SUCCESS { Ok(()) } else { Err(self) }
    }

    /// Whether a query's stream or event has been reached, if the driver could tell.
    pub fn readiness(self) -> Option<bool> {
        matches!(self, SUCCESS | ERROR_NOT_READY).then_some(self == SUCCESS)
    }

    /// Whether the driver or the context has ended, so that every call fails from now on.
    pub fn is_fatal(self) -> bool {
        // Not initialized, as after a fork; deinitialized; a launch that failed in any way.
        matches!(self.0, 3 | 4 | 700 | 702 | 709 | 710 | 714..=719)
    }
}

impl From<Result<(), Status>> for Status {
    fn from(result: Result<(), Status>) -> Self {
        result.err().unwrap_or(SUCCESS)
    }
}

impl From<Status> for Trouble {
    fn from(status: Status) -> Self {
        if status.is_fatal() {
            return Self::Gone;
        }
        Self::Failed(format!(
            "the driver answered devsan's own work with error {}",
            status.0
        ))
    }
}

impl Fallback for Status {
    const FALLBACK: Self = ERROR_NOT_SUPPORTED;
}

impl Code for Status {
    const INVALID_ARGUMENT: Self = ERROR_INVALID_VALUE;
    const OUT_OF_MEMORY: Self = ERROR_OUT_OF_MEMORY;

    fn is_out_of_memory(self) -> bool {
        self == ERROR_OUT_OF_MEMORY
    }
}

/// The value that a call stores through a pointer.
#[inline]
pub fn get<T: Default>(call: impl FnOnce(&mut T) -> Status) -> Result<T, Status> {
    let mut value = T::default();
    call(&mut value).result().map(|()| value)
}

/// The array that the program passed to a call.
///
/// # Safety
///
/// Unless it is null, `first` points to `count` elements that outlive the call.
pub unsafe fn array<'a, T>(first: *const T, count: usize) -> &'a [T] {
    if first.is_null() {
        return &[];
    }
    // SAFETY: the caller says so.
    unsafe { std::slice::from_raw_parts(first, count) }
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
