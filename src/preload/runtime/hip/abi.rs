//! The part of HIP's ABI that devsan uses. A test compares it with the installed headers.

pub use crate::runtime::cuda_like::abi::*;

/// `hipError_t`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub u32);

pub const SUCCESS: Status = Status(0);
pub const INVALID_VALUE: Status = Status(1);
pub const OUT_OF_MEMORY: Status = Status(2);
pub const INVALID_DEVICE: Status = Status(101);
pub const NOT_READY: Status = Status(600);
pub const NOT_SUPPORTED: Status = Status(801);

pub const MALLOC_SIGNAL_MEMORY: u32 = 2;
pub const RESOURCE_LINEAR: u32 = 2;
pub const RESOURCE_PITCH_2D: u32 = 3;

/// The values of `hipMemoryType` that say which field of a copy's side counts.
pub struct MemoryTypes {
    pub host: u32,
    pub array: u32,
}

pub const MEMORY_TYPES_5: MemoryTypes = MemoryTypes { host: 0, array: 2 };
pub const MEMORY_TYPES_6: MemoryTypes = MemoryTypes { host: 1, array: 10 };

/// `hipIpcMemHandle_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct IpcHandle {
    /// ROCr's handle to the block.
    pub block: [u8; 32],
    pub rest: [u8; 32],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Dim3(pub [u32; 3]);

/// `hipExtent` and `hipPos`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Triple(pub [u64; 3]);

/// `hipPitchedPtr`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Pitched {
    pub address: Pointer,
    pub pitch: u64,
    pub width: u64,
    pub height: u64,
}

/// The `src…` or the `dst…` fields of `hipMemcpy3DParms`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct PitchedSide {
    pub array: Handle,
    pub position: Triple,
    pub pitched: Pitched,
}

/// `hipMemcpy3DParms`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct PitchedCopy {
    pub src: PitchedSide,
    pub dst: PitchedSide,
    pub extent: Triple,
    pub kind: u32,
}

/// Where one side of a driver-style copy is.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Place {
    pub memory_type: u32,
    pub host: Pointer,
    pub device: Pointer,
    pub array: Handle,
}

/// The `src…` or the `dst…` fields of `hip_Memcpy2D`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Side2d {
    pub x: u64,
    pub y: u64,
    pub place: Place,
    pub pitch: u64,
}

/// `hip_Memcpy2D`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Copy2d {
    pub src: Side2d,
    pub dst: Side2d,
    pub width: u64,
    pub height: u64,
}

/// The `src…` or the `dst…` fields of `HIP_MEMCPY3D`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Side3d<N> {
    pub position: [N; 3],
    pub level: N,
    pub place: Place,
    pub pitch: N,
    pub height: N,
}

/// `HIP_MEMCPY3D`, whose numbers are `u32` in HIP 5 and `u64` since.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Copy3d<N> {
    pub src: Side3d<N>,
    pub dst: Side3d<N>,
    pub extent: [N; 3],
}

/// `hipKernelNodeParams`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct KernelNode {
    pub block: [u32; 3],
    pub extra: Pointer,
    /// A function of the host that stands for a kernel, or a kernel of a module.
    pub function: Pointer,
    pub grid: [u32; 3],
    pub arguments: Pointer,
    pub shared_bytes: u32,
}

/// `hipMemsetParams`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct MemsetNode {
    pub dst: Pointer,
    pub element_size: u32,
    pub height: u64,
    pub pitch: u64,
    pub value: u32,
    /// In elements.
    pub width: u64,
}

/// The start of `hipResourceDesc` and of `HIP_RESOURCE_DESC`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Resource {
    pub kind: u32,
    pub address: Pointer,
}

/// `hipLaunchParams`.
#[repr(C)]
pub struct StubLaunch {
    pub stub: Pointer,
    pub sizes: [Dim3; 2],
    pub arguments: Pointer,
    pub shared: u64,
    pub stream: Handle,
}

/// `hipFunctionLaunchParams`.
#[repr(C)]
pub struct FunctionLaunch {
    pub function: Handle,
    pub sizes: [u32; 7],
    pub stream: Handle,
    pub arguments: Pointer,
}

/// What only releases after 6.3 have. It follows AMD's headers, but no test compares it with one.
pub mod recent {
    use super::{Handle, Ordinal, PitchedSide, Pointer, Triple};

    pub const OPERAND_POINTER: u32 = 1;
    /// The flags of a copy that swaps its sides, or that reads its addresses from them.
    pub const COPY_NOT_PLAIN: u32 = 0xe00;
    /// The operations of a batch that wait for a word or write one, by its size.
    pub const VALUE_OPERATIONS_32: [u32; 2] = [1, 2];
    pub const VALUE_OPERATIONS_64: [u32; 2] = [4, 5];

    /// `hipMemLocation`.
    #[repr(C)]
    #[derive(Clone, Copy)]
    pub struct Location {
        pub kind: u32,
        pub id: Ordinal,
    }

    /// `hipStreamBatchMemOpParams`.
    #[repr(C)]
    pub struct ValueOperation {
        pub kind: u32,
        pub address: Pointer,
        pub rest: [u64; 4],
    }

    /// The start of `hipLaunchConfig_t` and of `HIP_LAUNCH_CONFIG`.
    #[repr(C)]
    #[derive(Clone, Copy)]
    pub struct LaunchConfig {
        pub sizes: [u32; 7],
        pub stream: Handle,
    }

    /// `hipMemcpyAttributes`.
    #[repr(C)]
    pub struct CopyAttributes {
        pub order: u32,
        pub hints: [Location; 2],
        pub flags: u32,
    }

    /// `hipMemcpy3DOperand`, as a pointer.
    #[repr(C)]
    #[derive(Clone, Copy)]
    pub struct Operand {
        pub kind: u32,
        pub address: Pointer,
        pub pitch: u64,
        pub height: u64,
        pub hint: Location,
    }

    /// `hipMemcpy3DBatchOp`.
    #[repr(C)]
    #[derive(Clone, Copy)]
    pub struct BatchCopy {
        pub src: Operand,
        pub dst: Operand,
        pub extent: Triple,
        pub order: u32,
        pub flags: u32,
    }

    /// `hipMemcpy3DPeerParms`.
    #[repr(C)]
    #[derive(Clone, Copy)]
    pub struct PeerCopy {
        pub src: PitchedSide,
        pub from: Ordinal,
        pub dst: PitchedSide,
        pub to: Ordinal,
        pub extent: Triple,
    }
}
