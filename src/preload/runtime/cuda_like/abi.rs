//! What HIP's ABI has taken over from CUDA's, under CUDA's names. Tests compare it with both headers.

/// A pointer that is only compared or passed on.
pub type Pointer = u64;
/// A context, stream, event, module, function, array, pool or graph.
pub type Handle = u64;
/// A device's number.
pub type Ordinal = i32;

/// HIP has it from 6.2 on.
pub const STREAM_LEGACY: Handle = 1;
pub const STREAM_PER_THREAD: Handle = 2;
pub const STREAM_NON_BLOCKING: u32 = 1;
pub const STREAM_CAPTURE_STATUS_NONE: u32 = 0;
pub const STREAM_CAPTURE_MODE_RELAXED: u32 = 2;
pub const EVENT_DISABLE_TIMING: u32 = 2;
pub const LAUNCH_PARAM_BUFFER_POINTER: usize = 1;
pub const LAUNCH_PARAM_BUFFER_SIZE: usize = 2;

pub const POINTER_ATTRIBUTE_BUFFER_ID: u32 = 7;
pub const POINTER_ATTRIBUTE_RANGE_START_ADDR: u32 = 11;
pub const POINTER_ATTRIBUTE_RANGE_SIZE: u32 = 12;

// In HIP 5 each type of node is one more.
pub const GRAPH_NODE_TYPE_KERNEL: u32 = 0;
pub const GRAPH_NODE_TYPE_MEMSET: u32 = 2;
pub const GRAPH_NODE_TYPE_GRAPH: u32 = 4;
pub const GRAPH_NODE_TYPE_EMPTY: u32 = 5;
pub const GRAPH_NODE_TYPE_EVENT_RECORD: u32 = 7;

pub const MEM_ALLOCATION_TYPE_PINNED: u32 = 1;
pub const MEM_ALLOC_GRANULARITY_MINIMUM: u32 = 0;
pub const MEM_ACCESS_FLAGS_PROT_READWRITE: u32 = 3;
pub const MEM_LOCATION_TYPE_DEVICE: u32 = 1;
pub const MEM_LOCATION_TYPE_HOST: u32 = 2;
pub const MEM_LOCATION_TYPE_HOST_NUMA_CURRENT: u32 = 4;
pub const MEMPOOL_ATTR_RELEASE_THRESHOLD: u32 = 4;
pub const MEMPOOL_ATTR_RESERVED_MEM_CURRENT: u32 = 5;
pub const MEMPOOL_ATTR_RESERVED_MEM_HIGH: u32 = 6;
pub const MEMPOOL_ATTR_USED_MEM_CURRENT: u32 = 7;
pub const MEMPOOL_ATTR_USED_MEM_HIGH: u32 = 8;

/// `CUmemAllocationProp`, and `hipMemAllocationProp` from HIP 6 on.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct AllocationProperties {
    pub kind: u32,
    pub handle_types: u32,
    pub location_type: u32,
    pub location: Ordinal,
    pub security: Pointer,
    pub flags: u64,
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub struct Access {
    pub location_type: u32,
    pub location: Ordinal,
    pub flags: u32,
}

/// The start of `CUmemPoolProps`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct PoolProperties {
    pub allocation_type: u32,
    /// The ways in which the pool can be exported.
    pub handle_types: u32,
    pub location_type: u32,
    pub location: Ordinal,
    pub security: Pointer,
    /// Zero for no limit, and in versions that have none.
    pub max_size: u64,
}

/// `CUDA_MEM_ALLOC_NODE_PARAMS`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct AllocationNode {
    pub pool_and_access: [u64; 13],
    pub size: u64,
    pub address: Pointer,
}
