//! What CUDA and HIP do alike, written once over a [`Dialect`]. Each keeps its own lists of hooks.

pub mod abi;
pub mod arguments;
pub mod graph;
pub mod guard;
pub mod pool;
pub mod stream;

use self::abi::*;
use super::Api;
use crate::checker::{Code, Command, DeviceError, Progress};
use crate::sys::Out;

/// CUDA or HIP, named by the type of its status code.
pub(super) trait Dialect: Code + Into<DeviceError> + Send + Sync + 'static {
    const API: Api;
    const NOT_READY: Self;
    const CALLS: Calls<Self>;

    /// Runs calls of devsan's own, and leaves the error that the program can ask for as it was.
    fn quietly<T>(calls: impl FnOnce() -> T) -> T;

    /// The status of a call that devsan refuses, made known as if the runtime had refused it.
    fn refusal() -> Self;

    /// Makes a call again if it runs out of memory that devsan withholds.
    fn with_memory(real: impl Fn() -> Self) -> Self;

    /// What a node of `graph` does that is neither empty, nor a child, nor the record of an event.
    ///
    /// # Safety
    /// The node must exist, and be of this `kind`.
    unsafe fn command_of(graph: Handle, node: Handle, kind: u32) -> Result<Command, Self>;

    /// While any stream is being captured, the runtime takes a call that allocates, frees or waits
    /// for a mistake, and spoils the capture. In `calls` it does not.
    fn apart_from_captures<T>(calls: impl FnOnce() -> T) -> T {
        // SAFETY: it only swaps a setting of this thread.
        let exchange = |mode: &mut u32| unsafe { (Self::CALLS.exchange_capture_mode)(mode) };
        Self::quietly(|| {
            let mut mode = STREAM_CAPTURE_MODE_RELAXED;
            let is_exchanged = exchange(&mut mode).is_ok();
            let result = calls();
            if is_exchanged {
                exchange(&mut mode);
            }
            result
        })
    }

    /// What this status says as the answer to a query of a stream or an event.
    fn progress(self) -> Progress {
        Progress::of((self.is_ok() || self == Self::NOT_READY).then_some(self.is_ok()))
    }
}

/// The runtime's functions, which take what CUDA's of the like name take. The hooked ones are `C-unwind`.
#[rustfmt::skip]
pub(super) struct Calls<S> {
    pub exchange_capture_mode: unsafe fn(&mut u32) -> S,
    pub device_count: unsafe fn(Out<i32>) -> S,
    pub device_total_memory: unsafe fn(Out<u64>, Ordinal) -> S,
    pub can_access_peer: unsafe fn(Out<i32>, Ordinal, Ordinal) -> S,
    pub device_pool: unsafe fn(Out<Handle>, Ordinal) -> S,
    pub pool_attribute: unsafe extern "C-unwind" fn(Handle, u32, Out<u64>) -> S,
    pub free_async: unsafe extern "C-unwind" fn(Pointer, Handle) -> S,

    pub granularity: unsafe fn(Out<u64>, &AllocationProperties, u32) -> S,
    pub create_memory: unsafe extern "C-unwind" fn(Out<Handle>, u64, Pointer, u64) -> S,
    pub release_memory: unsafe fn(Handle) -> S,
    pub map: unsafe extern "C-unwind" fn(Pointer, u64, u64, Handle, u64) -> S,
    pub unmap: unsafe extern "C-unwind" fn(Pointer, u64) -> S,
    pub set_access: unsafe fn(Pointer, u64, &Access, usize) -> S,

    pub create_stream: unsafe fn(Out<Handle>, u32, i32) -> S,
    pub query_stream: unsafe extern "C-unwind" fn(Handle) -> S,
    pub synchronize_stream: unsafe extern "C-unwind" fn(Handle) -> S,
    pub wait_for_event: unsafe extern "C-unwind" fn(Handle, Handle, u32) -> S,
    pub create_event: unsafe fn(Out<Handle>, u32) -> S,
    pub record_event: unsafe extern "C-unwind" fn(Handle, Handle) -> S,
    pub set_bytes: unsafe fn(Pointer, u8, u64, Handle) -> S,
    pub set_words: unsafe extern "C-unwind" fn(Pointer, u32, u64, Handle) -> S,
    pub copy_to_host: unsafe extern "C-unwind" fn(Pointer, Pointer, u64, Handle) -> S,

    pub graph_nodes: unsafe fn(Handle, Out<Handle>, Out<usize>) -> S,
    pub node_type: unsafe fn(Handle, Out<u32>) -> S,
    pub child_graph: unsafe fn(Handle, Out<Handle>) -> S,
    pub recorded_event: unsafe fn(Handle, Out<Handle>) -> S,
}
