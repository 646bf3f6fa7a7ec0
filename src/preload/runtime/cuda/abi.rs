//! The part of the CUDA driver's ABI that devsan uses. A test compares it with `cuda.h`.

use std::ffi::c_void;

pub use crate::runtime::cuda_like::abi::*;

/// `CUresult`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub i32);

pub const SUCCESS: Status = Status(0);
pub const ERROR_INVALID_VALUE: Status = Status(1);
pub const ERROR_OUT_OF_MEMORY: Status = Status(2);
pub const ERROR_DEINITIALIZED: Status = Status(4);
pub const ERROR_NOT_READY: Status = Status(600);
pub const ERROR_ILLEGAL_ADDRESS: Status = Status(700);
pub const ERROR_ASSERT: Status = Status(710);
pub const ERROR_MISALIGNED_ADDRESS: Status = Status(716);
pub const ERROR_INVALID_ADDRESS_SPACE: Status = Status(717);
pub const ERROR_LAUNCH_FAILED: Status = Status(719);
pub const ERROR_NOT_SUPPORTED: Status = Status(801);
pub const ERROR_STREAM_CAPTURE_UNSUPPORTED: Status = Status(900);

pub const CTX_COREDUMP_ENABLE: u32 = 0x20;
pub const CTX_USER_COREDUMP_ENABLE: u32 = 0x40;
pub const COREDUMP_ENABLE_ON_EXCEPTION: u32 = 1;
pub const COREDUMP_FILE: u32 = 5;
pub const COREDUMP_GENERATION_FLAGS: u32 = 7;
pub const COREDUMP_DEFAULT_FLAGS: u32 = 0;
pub const COREDUMP_SKIP_NONRELOCATED_ELF_IMAGES: u32 = 1;
pub const COREDUMP_SKIP_GLOBAL_MEMORY: u32 = 2;
pub const COREDUMP_SKIP_SHARED_MEMORY: u32 = 4;
pub const COREDUMP_SKIP_LOCAL_MEMORY: u32 = 8;
pub const COREDUMP_SKIP_ABORT: u32 = 0x10;
pub const COREDUMP_SKIP_CONSTBANK_MEMORY: u32 = 0x20;

pub const STREAM_CAPTURE_STATUS_ACTIVE: u32 = 1;
pub const USER_OBJECT_NO_DESTRUCTOR_SYNC: u32 = 1;
pub const GRAPH_USER_OBJECT_MOVE: u32 = 1;
pub const MEMHOSTALLOC_DEVICEMAP: u32 = 2;
pub const MEMHOSTREGISTER_DEVICEMAP: u32 = 2;
pub const MEM_ATTACH_GLOBAL: u32 = 1;

pub const MEMORYTYPE_HOST: u32 = 1;
pub const MEMORYTYPE_DEVICE: u32 = 2;
pub const MEMORYTYPE_ARRAY: u32 = 3;
pub const MEMCPY_OPERAND_TYPE_POINTER: u32 = 1;

pub const POINTER_ATTRIBUTE_CONTEXT: u32 = 1;
pub const POINTER_ATTRIBUTE_MEMORY_TYPE: u32 = 2;
pub const POINTER_ATTRIBUTE_DEVICE_ORDINAL: u32 = 9;

pub const GRAPH_NODE_TYPE_MEMCPY: u32 = 1;
pub const GRAPH_NODE_TYPE_MEM_ALLOC: u32 = 10;
pub const LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE: u32 = 13;
pub const JIT_OPTIMIZATION_LEVEL: u32 = 7;
pub const FUNC_ATTRIBUTE_NUM_REGS: u32 = 4;
pub const FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
pub const FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT: u32 = 9;
pub const FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH: u32 = 11;
pub const FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT: u32 = 12;
pub const FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH: u32 = 13;
pub const FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED: u32 = 14;
pub const FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE: u32 = 15;

pub const DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: u32 = 16;
pub const DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: u32 = 75;
pub const DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: u32 = 76;
pub const DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS: u32 = 89;
pub const DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: u32 = 115;
pub const DEVICE_ATTRIBUTE_MPS_ENABLED: u32 = 133;
pub const POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: u32 = 10;

pub const RESOURCE_TYPE_LINEAR: u32 = 2;
pub const RESOURCE_TYPE_PITCH2D: u32 = 3;
pub const STREAM_MEM_OP_WAIT_VALUE_32: u32 = 1;
pub const STREAM_MEM_OP_WRITE_VALUE_32: u32 = 2;
pub const STREAM_MEM_OP_WAIT_VALUE_64: u32 = 4;
pub const STREAM_MEM_OP_WRITE_VALUE_64: u32 = 5;

/// `CUipcMemHandle`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct IpcHandle(pub [u8; 64]);

/// The start of `CUgraphNodeParams`. What follows depends on `kind`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct AnyNode<T> {
    pub kind: u32,
    pub reserved: [u32; 3],
    pub parameters: T,
}

/// `CUDA_MEMCPY_NODE_PARAMS`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct CopyNode {
    pub flags: u64,
    pub context: Handle,
    pub copy: Copy3d,
}

/// The start of `CUDA_RESOURCE_DESC`. The rest means something for linear and pitched memory.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Resource {
    pub kind: u32,
    pub address: Pointer,
}

/// `CUstreamBatchMemOpParams`. Only waits and writes have their address there.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct WordOperation {
    pub kind: u32,
    pub address: Pointer,
    pub rest: [u64; 4],
}

/// `CUmemDecompressParams`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Decompression {
    pub src_size: u64,
    /// Only an estimate.
    pub dst_size: u64,
    pub written: Pointer,
    pub src: Pointer,
    pub dst: Pointer,
    pub rest: [u64; 3],
}

/// `CUDA_LAUNCH_PARAMS`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DeviceLaunch {
    pub function: Handle,
    pub shape: [u32; 7],
    pub stream: Handle,
    pub arguments: Arguments,
}

/// The `src…` or the `dst…` fields of `CUDA_MEMCPY2D`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Side2d {
    pub x: u64,
    pub y: u64,
    pub memory_type: u32,
    pub host: Pointer,
    pub device: Pointer,
    pub array: Handle,
    pub pitch: u64,
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Copy2d {
    pub src: Side2d,
    pub dst: Side2d,
    pub width: u64,
    pub height: u64,
}

/// The `src…` or the `dst…` fields of `CUDA_MEMCPY3D`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Side3d {
    pub x: u64,
    pub y: u64,
    pub z: u64,
    pub level: u64,
    pub memory_type: u32,
    pub host: Pointer,
    pub device: Pointer,
    pub array: Handle,
    pub context: Handle,
    pub pitch: u64,
    /// The rows from one slice to the next.
    pub height: u64,
}

/// `CUDA_MEMCPY3D` and `CUDA_MEMCPY3D_PEER`, the most general form of a copy.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Copy3d {
    pub src: Side3d,
    pub dst: Side3d,
    pub width: u64,
    pub height: u64,
    pub depth: u64,
}

/// `CUmemcpy3DOperand`. Only `kind` means anything unless it is a pointer.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct BatchOperand {
    pub kind: u32,
    pub address: Pointer,
    /// Zero means that the rows are packed; likewise below.
    pub row_length: u64,
    pub layer_height: u64,
    pub location_hint: u64,
}

/// `CUDA_MEMCPY3D_BATCH_OP`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct BatchCopy3d {
    pub src: BatchOperand,
    pub dst: BatchOperand,
    pub extent: [u64; 3],
    pub access_order: u32,
    pub flags: u32,
}

/// `CUDA_MEMSET_NODE_PARAMS`, the most general form of a memset.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Memset {
    pub dst: Pointer,
    pub pitch: u64,
    pub value: u32,
    pub element_size: u32,
    /// In elements.
    pub width: u64,
    pub height: u64,
}

/// A pointer to the value of each argument of a kernel.
pub type Arguments = *const *const c_void;

/// `CUlaunchConfig`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct LaunchConfig {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub stream: Handle,
    pub attributes: Pointer,
    pub attribute_count: u32,
}

/// `CUDA_KERNEL_NODE_PARAMS_v1`, which is also how later versions start.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct KernelNodeStart {
    pub function: Handle,
    pub shape: [u32; 7],
    pub arguments: Arguments,
    pub extra: Arguments,
}

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct KernelNode {
    pub start: KernelNodeStart,
    /// Used when `function` is null.
    pub kernel: Handle,
    pub context: Handle,
}

impl Side3d {
    /// The pointer that `memory_type` selects, or `None` for an array.
    pub fn pointer(&self) -> Option<Pointer> {
        match self.memory_type {
            MEMORYTYPE_HOST => Some(self.host),
            MEMORYTYPE_ARRAY => None,
            _ => Some(self.device),
        }
    }

    pub fn array() -> Self {
        Self {
            memory_type: MEMORYTYPE_ARRAY,
            ..Self::default()
        }
    }

    fn at(device: Pointer) -> Self {
        Self {
            memory_type: MEMORYTYPE_DEVICE,
            device,
            ..Self::default()
        }
    }
}

impl Copy3d {
    pub fn linear(dst: Pointer, src: Pointer, width: u64) -> Self {
        Self {
            src: Side3d::at(src),
            dst: Side3d::at(dst),
            width,
            height: 1,
            depth: 1,
        }
    }
}

impl From<Copy2d> for Copy3d {
    fn from(copy: Copy2d) -> Self {
        let side = |Side2d {
                        x,
                        y,
                        memory_type,
                        host,
                        device,
                        array,
                        pitch,
                    }| Side3d {
            x,
            y,
            memory_type,
            host,
            device,
            array,
            pitch,
            ..Side3d::default()
        };
        let Copy2d {
            src,
            dst,
            width,
            height,
        } = copy;
        Self {
            src: side(src),
            dst: side(dst),
            width,
            height,
            depth: 1,
        }
    }
}

/// Exact between two pointers. With an array on one side the extent counts its elements, so the
/// result is the least that is copied.
impl From<&BatchCopy3d> for Copy3d {
    fn from(copy: &BatchCopy3d) -> Self {
        let [width, height, depth] = copy.extent;
        let side = |operand: BatchOperand| match operand.kind {
            MEMCPY_OPERAND_TYPE_POINTER => Side3d {
                pitch: operand.row_length.max(width),
                height: operand.layer_height.max(height),
                ..Side3d::at(operand.address)
            },
            _ => Side3d::array(),
        };
        Self {
            src: side(copy.src),
            dst: side(copy.dst),
            width,
            height,
            depth,
        }
    }
}

impl Memset {
    pub fn new<T: Into<u32>>(dst: Pointer, pitch: u64, value: T, width: u64, height: u64) -> Self {
        let element_size = size_of::<T>() as u32;
        Self {
            dst,
            pitch,
            value: value.into(),
            element_size,
            width,
            height,
        }
    }
}
