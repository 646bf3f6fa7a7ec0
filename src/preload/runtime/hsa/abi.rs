//! The part of ROCr's ABI that devsan uses. A test compares it with the installed headers, where
//! each constant has the same name after `HSA_`.

use std::ffi::c_void;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Status(pub u32);

/// An agent, a pool or region, a signal, an executable or a symbol.
pub type Handle = u64;
/// A pointer that is only compared or passed on.
pub type Pointer = u64;

pub const STATUS_SUCCESS: Status = Status(0);
pub const STATUS_ERROR: Status = Status(0x1000);
pub const STATUS_ERROR_INVALID_ARGUMENT: Status = Status(0x1001);
pub const STATUS_ERROR_INVALID_ALLOCATION: Status = Status(0x1003);
pub const STATUS_ERROR_INVALID_AGENT: Status = Status(0x1004);
pub const STATUS_ERROR_OUT_OF_RESOURCES: Status = Status(0x1008);
pub const STATUS_ERROR_NOT_INITIALIZED: Status = Status(0x100b);

pub const SYSTEM_INFO_VERSION_MAJOR: u32 = 0;
pub const AMD_SYSTEM_INFO_SVM_ACCESSIBLE_BY_DEFAULT: u32 = 0x202;
pub const AMD_SYSTEM_INFO_VIRTUAL_MEM_API_SUPPORTED: u32 = 0x205;
pub const AGENT_INFO_PROFILE: u32 = 4;
pub const PROFILE_FULL: u32 = 1;
pub const AGENT_INFO_DEVICE: u32 = 17;
pub const AMD_AGENT_INFO_MEMORY_AVAIL: u32 = 0xa015;
pub const DEVICE_TYPE_CPU: u32 = 0;
pub const DEVICE_TYPE_GPU: u32 = 1;
pub const EXT_POINTER_TYPE_UNKNOWN: u32 = 0;
pub const EXT_POINTER_TYPE_HSA: u32 = 1;

pub const AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS: u32 = 1;
pub const AMD_MEMORY_POOL_INFO_SIZE: u32 = 2;
pub const AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED: u32 = 5;
pub const AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_GRANULE: u32 = 6;
pub const AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALIGNMENT: u32 = 7;
pub const AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED: u64 = 4;
pub const AMD_AGENT_MEMORY_POOL_INFO_ACCESS: u32 = 0;
pub const AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED: u32 = 0;
pub const ACCESS_PERMISSION_RW: u32 = 3;
pub const AMD_SDMA_ENGINE_0: u32 = 1;

pub const SIGNAL_CONDITION_LT: u32 = 2;
pub const WAIT_STATE_BLOCKED: u32 = 0;

pub const PACKET_TYPE_KERNEL_DISPATCH: u8 = 2;
pub const PACKET_TYPE_BARRIER_AND: u8 = 3;
pub const PACKET_TYPE_BARRIER_OR: u8 = 5;

pub const EXECUTABLE_SYMBOL_INFO_TYPE: u32 = 0;
pub const EXECUTABLE_SYMBOL_INFO_NAME_LENGTH: u32 = 1;
pub const EXECUTABLE_SYMBOL_INFO_NAME: u32 = 2;
pub const EXECUTABLE_SYMBOL_INFO_VARIABLE_SIZE: u32 = 9;
pub const EXECUTABLE_SYMBOL_INFO_KERNEL_KERNARG_SEGMENT_SIZE: u32 = 11;
pub const EXECUTABLE_SYMBOL_INFO_VARIABLE_ADDRESS: u32 = 21;
pub const EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT: u32 = 22;
pub const SYMBOL_KIND_VARIABLE: u32 = 0;
pub const SYMBOL_KIND_KERNEL: u32 = 1;

pub const EXTENSION_AMD_LOADER: u16 = 0x201;
pub const VEN_AMD_LOADER_LOADED_CODE_OBJECT_INFO_CODE_OBJECT_STORAGE_MEMORY_BASE: u32 = 5;
pub const VEN_AMD_LOADER_LOADED_CODE_OBJECT_INFO_CODE_OBJECT_STORAGE_MEMORY_SIZE: u32 = 6;

pub const AMD_GPU_MEMORY_FAULT_EVENT: u32 = 0;
pub const AMD_GPU_HW_EXCEPTION_EVENT: u32 = 1;
pub const AMD_MEMORY_FAULT_PAGE_NOT_PRESENT: u32 = 1;
pub const AMD_MEMORY_FAULT_READ_ONLY: u32 = 2;
pub const AMD_MEMORY_FAULT_NX: u32 = 4;
pub const AMD_MEMORY_FAULT_HOST_ONLY: u32 = 8;

/// `hsa_amd_pointer_info_t`, as far as every version has it.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct PointerInfo {
    /// How much of the structure there is.
    pub size: u32,
    pub kind: u32,
    pub agent_base: Pointer,
    pub host_base: Pointer,
    pub bytes: u64,
    pub user_data: Pointer,
    pub owner: Handle,
}

/// `hsa_amd_memory_access_desc_t`.
#[repr(C)]
pub struct Access {
    pub permissions: u32,
    pub agent: Handle,
}

/// `hsa_pitched_ptr_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Pitched {
    pub base: Pointer,
    pub pitch: u64,
    pub slice: u64,
}

/// `hsa_dim3_t`: bytes, rows and slices.
pub type Dim3 = [u32; 3];

/// `hsa_amd_ipc_memory_t`.
pub type IpcHandle = [u8; 32];

/// `hsa_amd_event_t`, as a memory fault. Other events about a GPU also start with its agent.
#[repr(C)]
pub struct Event {
    pub kind: u32,
    pub agent: Handle,
    pub address: Pointer,
    pub reasons: u32,
}

/// The start of `amd_signal_t`, which a signal's handle points to.
#[repr(C)]
pub struct Signal {
    pub kind: i64,
    pub value: std::sync::atomic::AtomicI64,
}

/// The start of `hsa_queue_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Queue {
    pub kind: u32,
    pub features: u32,
    pub packets: Pointer,
    pub doorbell: Handle,
    pub size: u32,
}

/// `hsa_kernel_dispatch_packet_t` or a barrier packet.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Packet {
    pub kind: u8,
    pub rest_of_header: [u8; 7],
    /// The signals that a barrier waits for. In a dispatch, the last two are the kernel and the
    /// address of its arguments.
    pub words: [u64; 5],
    pub reserved: u64,
    pub completion: Handle,
}

/// `hsa_ext_image_region_t`, in pixels.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ImageRegion {
    pub offset: Dim3,
    pub range: Dim3,
}

/// `hsa_ven_amd_loader_1_01_pfn_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Loader {
    pub others: [usize; 3],
    pub iterate: Option<unsafe extern "C" fn(Handle, SymbolVisitor, *mut c_void) -> Status>,
    pub get_info: Option<unsafe extern "C" fn(Handle, u32, &mut u64) -> Status>,
}

pub type Visitor = unsafe extern "C" fn(Handle, *mut c_void) -> Status;
pub type SymbolVisitor = unsafe extern "C" fn(Handle, Handle, *mut c_void) -> Status;
pub type EventHandler = extern "C" fn(&Event, *mut c_void) -> Status;

/// What only releases after 6.3 have. It follows AMD's header, but no test compares it with one.
pub mod recent {
    use super::{Handle, Pointer};

    pub const AMD_SYSTEM_SHUTDOWN_EVENT: u32 = 3;
    pub const AMD_VMEM_ADDRESS_NO_REGISTER: u64 = 1;

    pub const AMD_MEMORY_COPY_OP_VERSION: u16 = 1;
    pub const AMD_MEMORY_COPY_OP_LINEAR: u16 = 0;
    pub const AMD_MEMORY_COPY_OP_LINEAR_BROADCAST: u16 = 1;

    /// `hsa_amd_memory_copy_op_t`. With `entries`, some fields point to lists of that length.
    #[repr(C)]
    pub struct BatchCopy {
        pub version: u16,
        pub kind: u16,
        pub entries: u16,
        pub completion: Handle,
        pub src: Pointer,
        pub src_agent: Handle,
        pub dst_agent: Handle,
        pub dst: Pointer,
        pub size: [u64; 2],
        /// A comparison, the address of a word to wait for, and two operands.
        pub wait: [u64; 4],
        pub rest: [u64; 4],
    }
}
