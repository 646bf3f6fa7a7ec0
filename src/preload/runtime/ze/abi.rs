//! The part of the Level Zero ABI that devsan uses. `tests` compares it with the headers.

use crate::sys::In;

pub type Handle = u64;
/// A pointer that devsan passes on and never follows.
pub type Opaque = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Status(pub u32);

/// Declares constants, each with its name in the headers.
macro_rules! constants {
    ($($name:ident = $value:literal as $header:ident;)*) => {
        $(pub const $name: u32 = $value;)*
        #[cfg(test)]
        pub const CONSTANTS: &[(&str, u32)] = &[$((stringify!($header), $name)),*];
    };
}

constants! {
    NOT_READY = 1 as ZE_RESULT_NOT_READY;
    DEVICE_LOST = 0x7000_0001 as ZE_RESULT_ERROR_DEVICE_LOST;
    OUT_OF_HOST_MEMORY = 0x7000_0002 as ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;
    OUT_OF_DEVICE_MEMORY = 0x7000_0003 as ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY;
    UNSUPPORTED_FEATURE = 0x7800_0003 as ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
    INVALID_ARGUMENT = 0x7800_0004 as ZE_RESULT_ERROR_INVALID_ARGUMENT;

    TRACER_DESC = 0x1 as ZEL_STRUCTURE_TYPE_TRACER_DESC;
    DEVICE_PROPERTIES = 0x3 as ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES;
    MEMORY_PROPERTIES = 0x7 as ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES;
    PHYSICAL_DESC = 0x20 as ZE_STRUCTURE_TYPE_PHYSICAL_MEM_DESC;
    PCI_PROPERTIES = 0x1_0008 as ZE_STRUCTURE_TYPE_PCI_EXT_PROPERTIES;
    IP_VERSION = 0x1_000f as ZE_STRUCTURE_TYPE_DEVICE_IP_VERSION_EXT;
    GROUP_PROPERTIES = 0x6 as ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES;
    QUEUE_DESC = 0xe as ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC;
    LIST_DESC = 0xf as ZE_STRUCTURE_TYPE_COMMAND_LIST_DESC;
    POOL_DESC = 0x10 as ZE_STRUCTURE_TYPE_EVENT_POOL_DESC;
    EVENT_DESC = 0x11 as ZE_STRUCTURE_TYPE_EVENT_DESC;
    DEVICE_DESC = 0x15 as ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC;
    HOST_DESC = 0x16 as ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC;
    EXPORT_DESC = 0x18 as ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_DESC;
    IMPORT_FD = 0x19 as ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_IMPORT_FD;
    EXPORT_FD = 0x1a as ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_FD;
    KERNEL_PROPERTIES = 0x1e as ZE_STRUCTURE_TYPE_KERNEL_PROPERTIES;
    RAYTRACING_DESC = 0x1_0002 as ZE_STRUCTURE_TYPE_RAYTRACING_MEM_ALLOC_EXT_DESC;
    FREE_DESC = 0x1_000a as ZE_STRUCTURE_TYPE_MEMORY_FREE_EXT_DESC;
    COMPRESSION_DESC = 0x1_000b as ZE_STRUCTURE_TYPE_MEMORY_COMPRESSION_HINTS_EXT_DESC;
    RELAXED_LIMITS_EXT = 0x1_0016 as ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXT_DESC;
    RELAXED_LIMITS = 0x2_0001 as ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC;
    IPC_TYPE_DESC = 0x2_003d as ZE_STRUCTURE_TYPE_IPC_MEM_HANDLE_TYPE_EXT_DESC;

    MODULE_DESC = 0x1b as ZE_STRUCTURE_TYPE_MODULE_DESC;
    KERNEL_DESC = 0x1d as ZE_STRUCTURE_TYPE_KERNEL_DESC;
    ACCESS_PROPERTIES = 0x8 as ZE_STRUCTURE_TYPE_DEVICE_MEMORY_ACCESS_PROPERTIES;
    PROGRAM_DESC = 0x2_0002 as ZE_STRUCTURE_TYPE_MODULE_PROGRAM_EXP_DESC;
    NEW_ARGUMENT = 0x2_0019 as ZE_STRUCTURE_TYPE_MUTABLE_KERNEL_ARGUMENT_EXP_DESC;
    NEW_GRID = 0x2_001a as ZE_STRUCTURE_TYPE_MUTABLE_GROUP_COUNT_EXP_DESC;
    NEW_GROUP = 0x2_001b as ZE_STRUCTURE_TYPE_MUTABLE_GROUP_SIZE_EXP_DESC;

    SPIRV = 0 as ZE_MODULE_FORMAT_IL_SPIRV;
    GROUP_COMPUTES = 1 as ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE;
    GROUP_COPIES = 2 as ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY;
    READ_WRITE = 1 as ZE_MEMORY_ACCESS_ATTRIBUTE_READWRITE;
    SYNCHRONOUS = 1 as ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS;
    ASYNCHRONOUS = 2 as ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS;
    POOL_HOST_VISIBLE = 1 as ZE_EVENT_POOL_FLAG_HOST_VISIBLE;
    POOL_IPC = 2 as ZE_EVENT_POOL_FLAG_IPC;
    SCOPE_HOST = 4 as ZE_EVENT_SCOPE_FLAG_HOST;
    BLOCKING_FREE = 1 as ZE_DRIVER_MEMORY_FREE_POLICY_EXT_FLAG_BLOCKING_FREE;
    DEFER_FREE = 2 as ZE_DRIVER_MEMORY_FREE_POLICY_EXT_FLAG_DEFER_FREE;
    IMAGE_1D = 0 as ZE_IMAGE_TYPE_1D;
    IMAGE_2D = 2 as ZE_IMAGE_TYPE_2D;
    IMAGE_3D = 4 as ZE_IMAGE_TYPE_3D;
    DRIVER_HANDLE = 0 as ZEL_HANDLE_DRIVER;
    KERNEL_HANDLE = 11 as ZEL_HANDLE_KERNEL;
    PROLOGUE = 0 as ZEL_REGISTER_PROLOGUE;
    EPILOGUE = 1 as ZEL_REGISTER_EPILOGUE;
}

/// Intel's extension that asks for write-combined memory.
pub const WRITE_COMBINED_DESC: u32 = 0x5_0004;
/// Intel's flag for a host "allocation" that wraps the memory at `*out`.
pub const USE_HOST_POINTER: u32 = 1 << 30;
/// The size of `ze_kernel_timestamp_result_t`.
pub const KERNEL_TIMESTAMP: u64 = 32;

/// A descriptor or a set of properties: a type tag and a chain of extensions, then the fields.
/// These may be only the first of the real structure's, unless devsan makes one itself.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Tagged<T> {
    pub stype: u32,
    /// Null in one that devsan makes, and else as valid as the structure itself.
    next: usize,
    pub fields: T,
}

pub type Desc<'call, T> = In<'call, Tagged<T>>;

impl<T> Tagged<T> {
    pub const fn new(stype: u32, fields: T) -> Self {
        Self {
            stype,
            next: 0,
            fields,
        }
    }

    /// Chains an extension for the driver to fill in. It must outlive the result.
    pub fn followed_by<U>(self, extension: *mut Tagged<U>) -> Self {
        Self {
            next: extension as usize,
            ..self
        }
    }
}

impl<'call, T: Copy> Desc<'call, T> {
    pub fn fields(self) -> Option<T> {
        self.get().map(|desc| desc.fields)
    }

    /// The type of each structure that is chained to this one, and where it is.
    pub fn extensions(self) -> impl Iterator<Item = (u32, Desc<'call, ()>)> {
        // SAFETY: a link of the chain is null or such a structure.
        let follow = |next: usize| unsafe { Desc::<()>::from_raw(next as *const _) };
        let first = self.get().map(|desc| follow(desc.next));
        let links = std::iter::successors(first, move |link| Some(follow(link.get()?.next)));
        links.filter_map(|link| Some((link.get()?.stype, link)))
    }

    /// The descriptor in a chained `IMPORT_FD` or `EXPORT_FD`.
    pub fn chained_fd(self, stype: u32) -> Option<i32> {
        let is_fd = [IMPORT_FD, EXPORT_FD].contains(&stype);
        let (_, link) = self
            .extensions()
            .find(|&(found, _)| is_fd && found == stype)?;
        // SAFETY: both types have these fields.
        Some(unsafe { link.cast::<Tagged<ExternalFd>>() }.fields()?.fd)
    }
}

/// Declares structures, each with its name in the headers and those of its fields.
macro_rules! structures {
    ($($name:ident $(in $outer:ident)? as $header:ident { $($field:ident: $type:ty as $member:ident),* $(,)? })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type),* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: its fields are integers.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        /// Structure, member, offset and size.
        #[cfg(test)]
        pub const MEMBERS: &[&[(&str, &str, usize, usize)]] = &[$({
            let start = 0 $(+ std::mem::offset_of!($outer<$name>, fields))?;
            &[$((
                stringify!($header),
                stringify!($member),
                start + std::mem::offset_of!($name, $field),
                size_of::<$type>(),
            )),*]
        }),*];
    };
}

structures! {
    DeviceDesc in Tagged as ze_device_mem_alloc_desc_t { flags: u32 as flags, ordinal: u32 as ordinal }
    HostDesc in Tagged as ze_host_mem_alloc_desc_t { flags: u32 as flags }
    FreeDesc in Tagged as ze_memory_free_ext_desc_t { policy: u32 as freePolicy }
    ExternalFd in Tagged as ze_external_memory_import_fd_t { flags: u32 as flags, fd: i32 as fd }
    QueueDesc in Tagged as ze_command_queue_desc_t {
        ordinal: u32 as ordinal, index: u32 as index, flags: u32 as flags, mode: u32 as mode,
        priority: u32 as priority,
    }
    ListDesc in Tagged as ze_command_list_desc_t {
        ordinal: u32 as commandQueueGroupOrdinal, flags: u32 as flags,
    }
    Group in Tagged as ze_command_queue_group_properties_t {
        flags: u32 as flags, max_pattern: u64 as maxMemoryFillPatternSize, engines: u32 as numQueues,
    }
    PoolDesc in Tagged as ze_event_pool_desc_t { flags: u32 as flags, count: u32 as count }
    EventDesc in Tagged as ze_event_desc_t {
        index: u32 as index, signal: u32 as signal, wait: u32 as wait,
    }
    KernelDesc in Tagged as ze_kernel_desc_t { flags: u32 as flags, name: Opaque as pKernelName }
    KernelProperties in Tagged as ze_kernel_properties_t {
        arguments: u32 as numKernelArgs, x: u32 as requiredGroupSizeX, y: u32 as requiredGroupSizeY, z: u32 as requiredGroupSizeZ,
        sub_groups: u32 as requiredNumSubGroups, required_sub_group: u32 as requiredSubgroupSize, sub_group: u32 as maxSubgroupSize,
        most_sub_groups: u32 as maxNumSubgroups, local: u32 as localMemSize, private: u32 as privateMemSize,
        spilled: u32 as spillMemSize, uuid: [u8; 32] as uuid,
    }
    ModuleDesc in Tagged as ze_module_desc_t {
        format: u32 as format, size: u64 as inputSize, input: Opaque as pInputModule, flags: Opaque as pBuildFlags,
        constants: Opaque as pConstants,
    }
    ProgramDesc in Tagged as ze_module_program_exp_desc_t {
        count: u32 as count, sizes: Opaque as inputSizes, inputs: Opaque as pInputModules, flags: Opaque as pBuildFlags,
        constants: Opaque as pConstants,
    }
    Constants as ze_module_constants_t { count: u32 as numConstants, numbers: Opaque as pConstantIds, values: Opaque as pConstantValues }
    AccessProperties in Tagged as ze_device_memory_access_properties_t {
        host: u32 as hostAllocCapabilities, device: u32 as deviceAllocCapabilities, shared: u32 as sharedSingleDeviceAllocCapabilities,
        across: u32 as sharedCrossDeviceAllocCapabilities, system: u32 as sharedSystemAllocCapabilities,
    }
    NewArgument in Tagged as ze_mutable_kernel_argument_exp_desc_t {
        command: u64 as commandId, index: u32 as argIndex, size: u64 as argSize, value: Opaque as pArgValue,
    }
    NewGrid in Tagged as ze_mutable_group_count_exp_desc_t { command: u64 as commandId, grid: Opaque as pGroupCount }
    NewGroup in Tagged as ze_mutable_group_size_exp_desc_t {
        command: u64 as commandId, x: u32 as groupSizeX, y: u32 as groupSizeY, z: u32 as groupSizeZ,
    }
    ImageDesc in Tagged as ze_image_desc_t {
        flags: u32 as flags, kind: u32 as type, format: [u32; 6] as format, width: u64 as width,
        height: u32 as height, depth: u32 as depth,
    }
    PhysicalDesc in Tagged as ze_physical_mem_desc_t { flags: u32 as flags, size: u64 as size }
    MemoryProperties in Tagged as ze_device_memory_properties_t {
        flags: u32 as flags, clock: u32 as maxClockRate, width: u32 as maxBusWidth,
        size: u64 as totalSize, name: [u8; 256] as name,
    }
    IpVersion in Tagged as ze_device_ip_version_ext_t { number: u32 as ipVersion }
    TracerDesc in Tagged as zel_tracer_desc_t { data: Opaque as pUserData }
    Box3 as ze_copy_region_t {
        x: u32 as originX, y: u32 as originY, z: u32 as originZ, width: u32 as width,
        height: u32 as height, depth: u32 as depth,
    }
    Grid as ze_group_count_t { x: u32 as groupCountX, y: u32 as groupCountY, z: u32 as groupCountZ }
    IpcHandle as ze_ipc_mem_handle_t { bytes: [u8; 64] as data }
}

impl Grid {
    pub fn sides(self) -> [u32; 3] {
        [self.x, self.y, self.z]
    }
}

/// The fields of `ze_kernel_allocation_exp_properties_t`, from specification 1.14.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct KernelAllocation {
    pub base: u64,
    pub size: u64,
    pub kind: u32,
    pub argument: u32,
}
