//! The buggy program that `devsan doctor` runs under the checker.
//!
//! It is an ordinary client, which finds the runtime by `dlopen` and shares no code with the hooks.
//! It lists the devices, and on the first it frees one buffer twice and leaks another.

use std::ffi::{CStr, c_void};
use std::{io, ptr};

use devsan_shadow::Kind;
use libloading::Library;

pub(super) const PLANTED: [Kind; 2] = [Kind::DoubleFree, Kind::Leak];

/// The exit code for no runtime, or no device.
pub(super) const UNAVAILABLE: u8 = 3;

const SIZE: usize = 1000;
const PATIENCE_SECONDS: u32 = 120;

#[derive(clap::Args)]
pub(super) struct Args {
    api: Api,
    /// Instead, have a kernel read past a buffer on the CUDA device with this number
    #[arg(long)]
    overread: Option<i32>,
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
type Outcome<T = ()> = Result<T, String>;

/// Calls a function that returns 0 for success. Its signature is the types of the arguments.
macro_rules! call {
    ($library:ident.$name:ident($($argument:expr),*)) => {
        symbol::<extern "C" fn($(call!(@any $argument)),*) -> u32>($library, stringify!($name))
            .and_then(|function| check(stringify!($name), function($($argument),*)))
    };
    (@any $argument:expr) => { _ };
}

fn symbol<F: Copy>(library: &Library, name: &str) -> Outcome<F> {
    // SAFETY: each `call!` passes the types that the vendor's header declares, and pointers that
    // are valid for the call. The library is never unloaded.
    unsafe { library.get(name) }
        .map(|symbol| *symbol)
        .map_err(|_| format!("it has no {name}"))
}

fn check(name: &str, status: u32) -> Outcome {
    if status == 0 {
        Ok(())
    } else {
        Err(format!("{name} returned {status:#x}"))
    }
}

impl Args {
    pub fn execute(self) -> io::Result<u8> {
        // SAFETY: `alarm` has no preconditions; loading a GPU runtime is this program's purpose.
        let found = unsafe {
            libc::alarm(PATIENCE_SECONDS);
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
        let mut devices = Devices(0);
        let outcome = match self.api {
            Api::Ze => ze(library, &mut devices),
            Api::Hsa => hsa(library, &mut devices),
            Api::Hip => hip(library, &mut devices),
            Api::Cuda => match self.overread {
                Some(ordinal) => cuda_overread(library, ordinal, &mut devices),
                None => cuda(library, &mut devices),
            },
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

fn plant(
    mut allocate: impl FnMut(*mut Handle) -> Outcome,
    free: impl Fn(Handle) -> Outcome,
) -> Outcome {
    let (mut freed, mut leaked) = (0, 0);
    allocate(&raw mut freed)?;
    allocate(&raw mut leaked)?;
    free(freed)?;
    free(freed)
        .err()
        .map(drop)
        .ok_or_else(|| "the second free was not refused".into())
}

fn ze(ze: &Library, devices: &mut Devices) -> Outcome {
    /// A descriptor or a property structure: its type, then zeroes.
    fn structure(kind: u64) -> [u64; 64] {
        std::array::from_fn(|index| if index == 0 { kind } else { 0 })
    }
    /// Asks how many there are, then for that many.
    fn enumerate(get: impl Fn(*mut u32, *mut Handle) -> Outcome) -> Outcome<Vec<Handle>> {
        let mut count = 0;
        get(&raw mut count, ptr::null_mut())?;
        let mut handles = vec![0; count as usize];
        get(&raw mut count, handles.as_mut_ptr()).map(|()| handles)
    }
    const DEVICE_PROPERTIES: u64 = 0x3;
    const CONTEXT_DESC: u64 = 0xd;
    const DEVICE_MEM_ALLOC_DESC: u64 = 0x15;
    const NAME_OFFSET: usize = 112;

    call!(ze.zeInit(0_u32))?;
    let mut first = None;
    for driver in enumerate(|count, drivers| call!(ze.zeDriverGet(count, drivers)))? {
        for device in enumerate(|count, devices| call!(ze.zeDeviceGet(driver, count, devices)))? {
            let mut properties = structure(DEVICE_PROPERTIES);
            call!(ze.zeDeviceGetProperties(device, properties.as_mut_ptr()))?;
            devices.list(&properties.map(u64::to_ne_bytes).as_flattened()[NAME_OFFSET..]);
            first.get_or_insert((driver, device));
        }
    }
    let ((driver, device), mut context) = (first.ok_or(NONE_LISTED)?, 0 as Handle);
    call!(ze.zeContextCreate(driver, structure(CONTEXT_DESC).as_ptr(), &raw mut context))?;
    let desc = structure(DEVICE_MEM_ALLOC_DESC);
    plant(
        |out| call!(ze.zeMemAllocDevice(context, desc.as_ptr(), SIZE, 0_usize, device, out)),
        |buffer| call!(ze.zeMemFree(context, buffer)),
    )
}

fn hsa(hsa: &Library, devices: &mut Devices) -> Outcome {
    const AGENT_NAME: u32 = 0;
    const AGENT_DEVICE: u32 = 17;
    const GPU: u32 = 1;
    const POOL_SEGMENT: u32 = 0;
    const GLOBAL: u32 = 0;
    const POOL_ALLOC_ALLOWED: u32 = 5;

    extern "C" fn collect(handle: Handle, all: *mut c_void) -> u32 {
        // SAFETY: both callers below pass a `Vec<Handle>` that outlives the iteration.
        unsafe { (*all.cast::<Vec<Handle>>()).push(handle) };
        0
    }
    let collect = collect as extern "C" fn(_, _) -> _;

    call!(hsa.hsa_init())?;
    let (mut agents, mut pools) = (Vec::<Handle>::new(), Vec::<Handle>::new());
    call!(hsa.hsa_iterate_agents(collect, &raw mut agents))?;
    for agent in agents {
        let (mut kind, mut name) = (0_u32, [0_u8; 64]);
        call!(hsa.hsa_agent_get_info(agent, AGENT_DEVICE, &raw mut kind))?;
        if kind == GPU {
            call!(hsa.hsa_agent_get_info(agent, AGENT_NAME, name.as_mut_ptr()))?;
            devices.list(&name);
            call!(hsa.hsa_amd_agent_iterate_memory_pools(agent, collect, &raw mut pools))?;
        }
    }
    let info = |pool: Handle, attribute: u32| {
        let mut value = 0_u32;
        call!(hsa.hsa_amd_memory_pool_get_info(pool, attribute, &raw mut value)).map(|()| value)
    };
    let usable = |&pool: &Handle| {
        info(pool, POOL_SEGMENT) == Ok(GLOBAL) && info(pool, POOL_ALLOC_ALLOWED) == Ok(1)
    };
    let pool = pools
        .into_iter()
        .find(usable)
        .ok_or("no GPU agent has memory to allocate")?;
    plant(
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
    plant(
        |out| call!(hip.hipMalloc(out, SIZE)),
        |buffer| call!(hip.hipFree(buffer)),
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
    plant(
        |out| call!(cuda.cuMemAlloc_v2(out, SIZE)),
        |buffer| call!(cuda.cuMemFree_v2(buffer)),
    )
}

/// Reads the word at its argument, and stores it just before.
const READ_WORD: &CStr = c".version 6.3\n.target sm_50\n.address_size 64
.visible .entry read_word(.param .u64 address) {
  .reg .u64 from, to; .reg .u32 word;
  ld.param.u64 from, [address]; ld.global.u32 word, [from];
  add.s64 to, from, -4; st.global.u32 [to], word; ret;
}
";

fn cuda_overread(cuda: &Library, ordinal: i32, devices: &mut Devices) -> Outcome {
    /// It leaves no slack before a guard page.
    const ALIGNED_SIZE: u64 = 1024;
    let (mut device, [mut context, mut module, mut kernel, mut buffer]) = (0_i32, [0 as Handle; 4]);
    call!(cuda.cuInit(0_u32))?;
    call!(cuda.cuDeviceGet(&raw mut device, ordinal))?;
    devices.0 += 1;
    call!(cuda.cuDevicePrimaryCtxRetain(&raw mut context, device))?;
    call!(cuda.cuCtxSetCurrent(context))?;
    call!(cuda.cuModuleLoadData(&raw mut module, READ_WORD.as_ptr()))?;
    call!(cuda.cuModuleGetFunction(&raw mut kernel, module, c"read_word".as_ptr()))?;
    call!(cuda.cuMemAlloc_v2(&raw mut buffer, ALIGNED_SIZE))?;
    let end = buffer + ALIGNED_SIZE;
    let (arguments, one, none) = ([&raw const end], 1_u32, 0 as Handle);
    call!(cuda.cuLaunchKernel(
        kernel,
        one,
        one,
        one,
        one,
        one,
        one,
        0_u32,
        none,
        arguments.as_ptr(),
        none
    ))?;
    call!(cuda.cuCtxSynchronize())
}
