//! The buggy program that `devsan doctor` runs under the checker.
//!
//! It is an ordinary client, which finds the runtime by `dlopen` and shares no code with the hooks.
//! It lists the devices, and on the first it makes each of the bugs in [`PLANTED`].

use std::ffi::{CStr, c_void};
use std::{io, ptr};

use devsan_shadow::Kind;
use libloading::Library;

use status::check;

pub(super) const PLANTED: [Kind; 4] = [
    Kind::OutOfBoundsCopy,
    Kind::BufferOverflow,
    Kind::DoubleFree,
    Kind::Leak,
];

/// The exit code for no runtime, or no device.
pub(super) const UNAVAILABLE: u8 = 3;

const SIZE: usize = 1000;
const TIMEOUT_SECONDS: u32 = 120;

#[derive(clap::Args)]
pub(super) struct Args {
    api: Api,
    /// Instead, have a kernel read past a buffer on the device with this number
    #[arg(long)]
    overread: Option<usize>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Api {
    Ze,
    Hsa,
    Hip,
    Cuda,
}

impl Api {
    pub fn title(self) -> &'static str {
        match self {
            Self::Ze => "Level Zero",
            Self::Hsa => "HSA",
            Self::Hip => "HIP",
            Self::Cuda => "CUDA",
        }
    }

    fn libraries(self) -> &'static [&'static str] {
        match self {
            Self::Ze => &["libze_loader.so.1"],
            Self::Hsa => &["libhsa-runtime64.so.1"],
            Self::Hip => &[
                "libamdhip64.so.7",
                "libamdhip64.so.6",
                "libamdhip64.so.5",
                "libamdhip64.so",
            ],
            Self::Cuda => &["libcuda.so.1"],
        }
    }
}

/// Every handle and address of the four runtimes is passed as one 64-bit integer.
type Handle = u64;
const NONE: Handle = 0;
type Outcome<T = ()> = Result<T, String>;

/// Calls a function that returns 0 for success. Its signature is the types of the arguments.
macro_rules! call {
    ($library:ident.$name:ident($($argument:expr),*)) => {
        symbol::<extern "C" fn($(call!(@any $argument)),*) -> u32>($library, stringify!($name))
            .and_then(|function| check($library, stringify!($name), function($($argument),*)))
    };
    (@any $argument:expr) => { _ };
}

// After the macro, which it uses.
pub(super) mod overread;
mod status;

fn symbol<F: Copy>(library: &Library, name: &str) -> Outcome<F> {
    // SAFETY: each `call!` passes the types that the vendor's header declares, and pointers that
    // are valid for the call. The library is never unloaded.
    unsafe { library.get(name) }
        .map(|symbol| *symbol)
        .map_err(|_| format!("it has no {name}"))
}

impl Args {
    pub fn execute(self) -> io::Result<u8> {
        // SAFETY: `alarm` has no preconditions; loading a GPU runtime is this program's purpose.
        let found = unsafe {
            libc::alarm(TIMEOUT_SECONDS);
            self.api
                .libraries()
                .iter()
                .find_map(|name| Some((name, Library::new(*name).ok()?)))
        };
        let Some((name, library)) = found else {
            println!("not found: {}", self.api.libraries().join(", "));
            return Ok(UNAVAILABLE);
        };
        println!("library: {name}");
        // Runtimes leave threads and exit handlers behind.
        let library = &*Box::leak(Box::new(library));
        if let Some(device) = self.overread {
            return Ok(overread::run(self.api, library, device));
        }
        let mut devices = Devices(0);
        let outcome = match self.api {
            Api::Ze => ze(library, &mut devices),
            Api::Hsa => hsa(library, &mut devices),
            Api::Hip => hip(library, &mut devices),
            Api::Cuda => cuda(library, &mut devices),
        };
        let Err(why) = outcome else { return Ok(0) };
        println!(
            "{}: {why}",
            if devices.0 == 0 { "no device" } else { "error" }
        );
        Ok(if devices.0 == 0 { UNAVAILABLE } else { 1 })
    }
}

/// How many have been listed.
struct Devices(usize);

impl Devices {
    fn list(&mut self, name: &[u8]) {
        let name = CStr::from_bytes_until_nul(name).unwrap_or_default();
        println!("device {}: {}", self.0, name.to_string_lossy());
        self.0 += 1;
    }
}

const NONE_LISTED: &str = "the runtime lists none";

/// Copies one byte too many out of a device buffer, frees it twice, and leaks another.
fn misuse_device_memory(
    allocate: impl Fn(*mut Handle) -> Outcome,
    download: impl FnOnce(*mut u8, Handle, usize) -> Outcome,
    free: impl Fn(Handle) -> Outcome,
) -> Outcome {
    let refused = |outcome: Outcome, what| match outcome {
        Ok(()) => Err(format!("{what} was not refused")),
        Err(_) => Ok(()),
    };
    let (mut freed, mut leaked, mut host) = (0, 0, [0; SIZE + 1]);
    allocate(&raw mut freed)?;
    allocate(&raw mut leaked)?;
    refused(
        download(host.as_mut_ptr(), freed, host.len()),
        "the bad copy",
    )?;
    free(freed)?;
    refused(free(freed), "the second free")
}

/// Changes the byte after a pinned buffer. The host can reach that one, so this needs no kernel.
fn overflow_pinned_memory(
    allocate: impl FnOnce(*mut *mut u8) -> Outcome,
    free: impl FnOnce(*mut u8) -> Outcome,
) -> Outcome {
    let mut buffer = ptr::null_mut();
    allocate(&raw mut buffer)?;
    // SAFETY: the byte is in the checker's redzone, or else in the rest of a page that is pinned whole.
    unsafe { *buffer.add(SIZE) ^= 0xff };
    free(buffer)
}

/// A descriptor or a property structure of Level Zero: its type, then zeroes.
fn structure(kind: u64) -> [u64; 64] {
    std::array::from_fn(|index| if index == 0 { kind } else { 0 })
}

const CONTEXT_DESC: u64 = 0xd;
const LIST_DESC: u64 = 0xf;
const DEVICE_MEM_ALLOC_DESC: u64 = 0x15;

/// Starts Level Zero, and gives each device with its driver.
fn ze_devices(ze: &Library) -> Outcome<Vec<(Handle, Handle)>> {
    /// Asks how many there are, then for that many.
    fn enumerate(get: impl Fn(*mut u32, *mut Handle) -> Outcome) -> Outcome<Vec<Handle>> {
        let mut count = 0;
        get(&raw mut count, ptr::null_mut())?;
        let mut handles = vec![0; count as usize];
        get(&raw mut count, handles.as_mut_ptr()).map(|()| handles)
    }
    call!(ze.zeInit(0_u32))?;
    let mut all = Vec::new();
    for driver in enumerate(|count, drivers| call!(ze.zeDriverGet(count, drivers)))? {
        let devices = enumerate(|count, devices| call!(ze.zeDeviceGet(driver, count, devices)))?;
        all.extend(devices.into_iter().map(|device| (driver, device)));
    }
    Ok(all)
}

fn ze(ze: &Library, devices: &mut Devices) -> Outcome {
    const DEVICE_PROPERTIES: u64 = 0x3;
    const HOST_MEM_ALLOC_DESC: u64 = 0x16;
    const NAME_OFFSET: usize = 112;

    let all = ze_devices(ze)?;
    for &(_, device) in &all {
        let mut properties = structure(DEVICE_PROPERTIES);
        call!(ze.zeDeviceGetProperties(device, properties.as_mut_ptr()))?;
        devices.list(&properties.map(u64::to_ne_bytes).as_flattened()[NAME_OFFSET..]);
    }
    let &(driver, device) = all.first().ok_or(NONE_LISTED)?;
    let [mut context, mut list] = [NONE; 2];
    call!(ze.zeContextCreate(driver, structure(CONTEXT_DESC).as_ptr(), &raw mut context))?;
    call!(ze.zeCommandListCreate(
        context,
        device,
        structure(LIST_DESC).as_ptr(),
        &raw mut list
    ))?;
    let desc = structure(DEVICE_MEM_ALLOC_DESC);
    misuse_device_memory(
        |out| call!(ze.zeMemAllocDevice(context, desc.as_ptr(), SIZE, 0_usize, device, out)),
        |to, from, size| {
            call!(ze.zeCommandListAppendMemoryCopy(list, to, from, size, NONE, 0_u32, NONE))
        },
        |buffer| call!(ze.zeMemFree(context, buffer)),
    )?;
    let desc = structure(HOST_MEM_ALLOC_DESC);
    overflow_pinned_memory(
        |out| call!(ze.zeMemAllocHost(context, desc.as_ptr(), SIZE, 0_usize, out)),
        |buffer| call!(ze.zeMemFree(context, buffer)),
    )
}

type Visitor = extern "C" fn(Handle, *mut c_void) -> u32;

/// The handles that one of HSA's iterations visits.
fn visited(iterate: impl FnOnce(Visitor, *mut Vec<Handle>) -> Outcome) -> Outcome<Vec<Handle>> {
    extern "C" fn collect(handle: Handle, all: *mut c_void) -> u32 {
        // SAFETY: this is the vector below, which outlives the iteration.
        unsafe { (*all.cast::<Vec<Handle>>()).push(handle) };
        0
    }
    let mut all = Vec::new();
    iterate(collect, &raw mut all).map(|()| all)
}

const CPU: u32 = 0;
const GPU: u32 = 1;

/// Starts HSA, and gives the agents that are GPUs.
fn hsa_gpus(hsa: &Library) -> Outcome<Vec<Handle>> {
    call!(hsa.hsa_init())?;
    hsa_agents(hsa, GPU)
}

fn hsa_agents(hsa: &Library, wanted: u32) -> Outcome<Vec<Handle>> {
    const AGENT_DEVICE: u32 = 17;

    let mut agents = visited(|visit, all| call!(hsa.hsa_iterate_agents(visit, all)))?;
    agents.retain(|&agent| {
        let mut kind = 0_u32;
        call!(hsa.hsa_agent_get_info(agent, AGENT_DEVICE, &raw mut kind)).is_ok() && kind == wanted
    });
    Ok(agents)
}

fn hsa_pool(hsa: &Library, agent: Handle) -> Outcome<Handle> {
    const POOL_SEGMENT: u32 = 0;
    const GLOBAL: u32 = 0;
    const POOL_ALLOC_ALLOWED: u32 = 5;

    let info = |pool: Handle, attribute: u32| {
        let mut value = 0_u32;
        call!(hsa.hsa_amd_memory_pool_get_info(pool, attribute, &raw mut value)).map(|()| value)
    };
    let usable = |&pool: &Handle| {
        info(pool, POOL_SEGMENT) == Ok(GLOBAL) && info(pool, POOL_ALLOC_ALLOWED) == Ok(1)
    };
    let pools =
        visited(|visit, all| call!(hsa.hsa_amd_agent_iterate_memory_pools(agent, visit, all)))?;
    pools
        .into_iter()
        .find(usable)
        .ok_or_else(|| "the GPU has no memory to allocate".into())
}

fn hsa(hsa: &Library, devices: &mut Devices) -> Outcome {
    const AGENT_NAME: u32 = 0;

    let gpus = hsa_gpus(hsa)?;
    for &gpu in &gpus {
        let mut name = [0_u8; 64];
        call!(hsa.hsa_agent_get_info(gpu, AGENT_NAME, name.as_mut_ptr()))?;
        devices.list(&name);
    }
    let any_pool = |agents: &[Handle]| agents.iter().find_map(|&agent| hsa_pool(hsa, agent).ok());
    let pool = any_pool(&gpus).ok_or("no GPU agent has memory to allocate")?;
    misuse_device_memory(
        |out| call!(hsa.hsa_amd_memory_pool_allocate(pool, SIZE, 0_u32, out)),
        |to, from, size| call!(hsa.hsa_memory_copy(to, from, size)),
        |buffer| call!(hsa.hsa_amd_memory_pool_free(buffer)),
    )?;
    let pool = any_pool(&hsa_agents(hsa, CPU)?).ok_or("no CPU agent has memory to allocate")?;
    overflow_pinned_memory(
        |out| call!(hsa.hsa_amd_memory_pool_allocate(pool, SIZE, 0_u32, out)),
        |buffer| call!(hsa.hsa_amd_memory_pool_free(buffer)),
    )
}

fn hip(hip: &Library, devices: &mut Devices) -> Outcome {
    let mut count = 0_i32;
    call!(hip.hipGetDeviceCount(&raw mut count))?;
    for device in 0..count {
        let mut name = [0_u8; 256];
        call!(hip.hipDeviceGetName(name.as_mut_ptr(), 255_i32, device))?;
        devices.list(&name);
    }
    misuse_device_memory(
        |out| call!(hip.hipMalloc(out, SIZE)),
        |to, from, size| call!(hip.hipMemcpyDtoH(to, from, size)),
        |buffer| call!(hip.hipFree(buffer)),
    )?;
    overflow_pinned_memory(
        |out| call!(hip.hipHostMalloc(out, SIZE, 0_u32)),
        |buffer| call!(hip.hipHostFree(buffer)),
    )
}

fn cuda(cuda: &Library, devices: &mut Devices) -> Outcome {
    call!(cuda.cuInit(0_u32))?;
    let (mut count, mut first) = (0_i32, None);
    call!(cuda.cuDeviceGetCount(&raw mut count))?;
    for ordinal in 0..count {
        let (mut device, mut name) = (0_i32, [0_u8; 256]);
        call!(cuda.cuDeviceGet(&raw mut device, ordinal))?;
        call!(cuda.cuDeviceGetName(name.as_mut_ptr(), 255_i32, device))?;
        devices.list(&name);
        first.get_or_insert(device);
    }
    let (device, mut context) = (first.ok_or(NONE_LISTED)?, ptr::null_mut::<c_void>());
    call!(cuda.cuDevicePrimaryCtxRetain(&raw mut context, device))?;
    call!(cuda.cuCtxSetCurrent(context))?;
    misuse_device_memory(
        |out| call!(cuda.cuMemAlloc_v2(out, SIZE)),
        |to, from, size| call!(cuda.cuMemcpyDtoH_v2(to, from, size)),
        |buffer| call!(cuda.cuMemFree_v2(buffer)),
    )?;
    overflow_pinned_memory(
        |out| call!(cuda.cuMemAllocHost_v2(out, SIZE)),
        |buffer| call!(cuda.cuMemFreeHost(buffer)),
    )
}
