//! The program by which `devsan doctor` proves that a guard page faults: a kernel reads the word
//! after a buffer. If it cannot get that far, its last line says why.

use std::ffi::{CStr, c_char, c_void};

use libloading::Library;

use super::{
    Api, CONTEXT_DESC, DEVICE_MEM_ALLOC_DESC, Handle, LIST_DESC, NONE, NONE_LISTED, Outcome, check,
    hsa_gpus, hsa_pool, structure, symbol, ze_devices,
};

/// Under these, a buffer of `SIZE` bytes ends on a page boundary. With redzones it starts on one. A checked kernel
/// would report its read whether or not that faults.
pub const OPTIONS: &str = "guard_pages=back guard_align=256 kernel_checks=off";
const SIZE: u64 = 1024;
const PAGE: u64 = 4096;

/// `void devsan_read(global uint *words) { words[0] = words[256]; }`, for CUDA and for Level Zero.
const KERNEL: &CStr = c"devsan_read";
const PTX: &CStr = c".version 6.3\n.target sm_50\n.address_size 64
.visible .entry devsan_read(.param .u64 address) {
  .reg .u64 words; .reg .u32 word;
  ld.param.u64 words, [address]; ld.global.u32 word, [words+1024]; st.global.u32 [words], word; ret;
}
";

fn spirv() -> Vec<u32> {
    let [
        void,
        uint,
        pointer,
        signature,
        index,
        kernel,
        words,
        entry,
        place,
        word,
        ids,
    ] = std::array::from_fn(|index| index as u32 + 1);
    let name = [*b"devs", *b"an_r", *b"ead\0"].map(u32::from_le_bytes);
    let instructions: [&[u32]; 17] = [
        &[17, 4],                                    // OpCapability Addresses
        &[17, 6],                                    // OpCapability Kernel
        &[14, 2, 2],                                 // OpMemoryModel Physical64 OpenCL
        &[15, 6, kernel, name[0], name[1], name[2]], // OpEntryPoint Kernel
        &[19, void],                                 // OpTypeVoid
        &[21, uint, 32, 0],                          // OpTypeInt
        &[32, pointer, 5, uint],                     // OpTypePointer CrossWorkgroup
        &[33, signature, void, pointer],             // OpTypeFunction
        &[43, uint, index, SIZE as u32 / 4],         // OpConstant
        &[54, void, kernel, 0, signature],           // OpFunction
        &[55, pointer, words],                       // OpFunctionParameter
        &[248, entry],                               // OpLabel
        &[67, pointer, place, words, index],         // OpPtrAccessChain
        &[61, uint, word, place],                    // OpLoad
        &[62, words, word],                          // OpStore
        &[253],                                      // OpReturn
        &[56],                                       // OpFunctionEnd
    ];
    let mut module = vec![0x0723_0203, 0x1_0000, 0, ids, 0];
    for instruction in instructions {
        module.push((instruction.len() as u32) << 16 | instruction[0]);
        module.extend(&instruction[1..]);
    }
    module
}

/// Returns the exit code.
pub(super) fn run(api: Api, library: &Library, device: usize) -> u8 {
    // Some runtimes abort at a fault, and would leave core files.
    // SAFETY: it only reads the limit.
    unsafe {
        libc::setrlimit(
            libc::RLIMIT_CORE,
            &libc::rlimit {
                rlim_cur: 0,
                rlim_max: 0,
            },
        )
    };
    let outcome = match api {
        Api::Ze => ze(library, device),
        Api::Hsa => hsa(library, device),
        Api::Hip => hip(library, device as i32),
        Api::Cuda => cuda(library, device as i32),
    };
    outcome.inspect_err(|why| println!("{why}")).is_err().into()
}

fn guarded(allocate: impl FnOnce(*mut Handle) -> Outcome) -> Outcome<Handle> {
    let mut buffer = 0;
    allocate(&raw mut buffer)?;
    let is_guarded = (buffer + SIZE).is_multiple_of(PAGE);
    is_guarded
        .then_some(buffer)
        .ok_or_else(|| "the buffer did not get one".into())
}

/// Drivers before CUDA 12.3 do not say.
fn is_under_mps(cuda: &Library, device: i32) -> bool {
    const MPS_ENABLED: u32 = 133;
    let mut is_enabled = 0_i32;
    match call!(cuda.cuDeviceGetAttribute(&raw mut is_enabled, MPS_ENABLED, device)) {
        Ok(()) => is_enabled == 1,
        Err(_) => std::env::var_os("CUDA_MPS_PIPE_DIRECTORY").is_some(),
    }
}

fn cuda(cuda: &Library, ordinal: i32) -> Outcome {
    let (mut device, [mut context, mut module, mut kernel]) = (0_i32, [NONE; 3]);
    call!(cuda.cuInit(0_u32))?;
    call!(cuda.cuDeviceGet(&raw mut device, ordinal))?;
    if is_under_mps(cuda, device) {
        return Err("the GPU is shared through MPS, so a fault would end its other clients".into());
    }
    call!(cuda.cuDevicePrimaryCtxRetain(&raw mut context, device))?;
    call!(cuda.cuCtxSetCurrent(context))?;
    let buffer = guarded(|out| call!(cuda.cuMemAlloc_v2(out, SIZE)))?;
    call!(cuda.cuModuleLoadData(&raw mut module, PTX.as_ptr()))?;
    call!(cuda.cuModuleGetFunction(&raw mut kernel, module, KERNEL.as_ptr()))?;
    let (values, one) = ([&raw const buffer], 1_u32);
    call!(cuda.cuLaunchKernel(
        kernel,
        one,
        one,
        one,
        one,
        one,
        one,
        0_u32,
        NONE,
        values.as_ptr(),
        NONE
    ))?;
    call!(cuda.cuCtxSynchronize())
}

fn ze(ze: &Library, number: usize) -> Outcome {
    const QUEUE_DESC: u64 = 0xe;
    const MODULE_DESC: u64 = 0x1b;
    const KERNEL_DESC: u64 = 0x1d;

    let &(driver, device) = ze_devices(ze)?.get(number).ok_or(NONE_LISTED)?;
    let [mut context, mut module, mut kernel, mut queue, mut list] = [NONE; 5];
    call!(ze.zeContextCreate(driver, structure(CONTEXT_DESC).as_ptr(), &raw mut context))?;
    let code = spirv();
    let desc = [
        MODULE_DESC,
        0,
        0,
        size_of_val(&*code) as u64,
        code.as_ptr() as u64,
        0,
        0,
    ];
    call!(ze.zeModuleCreate(context, device, desc.as_ptr(), &raw mut module, NONE))?;
    let desc = [KERNEL_DESC, 0, 0, KERNEL.as_ptr() as u64];
    call!(ze.zeKernelCreate(module, desc.as_ptr(), &raw mut kernel))?;
    let desc = structure(DEVICE_MEM_ALLOC_DESC);
    let buffer = guarded(|out| {
        call!(ze.zeMemAllocDevice(context, desc.as_ptr(), SIZE, 0_usize, device, out))
    })?;
    call!(ze.zeKernelSetGroupSize(kernel, 1_u32, 1_u32, 1_u32))?;
    call!(ze.zeKernelSetArgumentValue(kernel, 0_u32, size_of::<Handle>(), &raw const buffer))?;
    call!(ze.zeCommandQueueCreate(
        context,
        device,
        structure(QUEUE_DESC).as_ptr(),
        &raw mut queue
    ))?;
    call!(ze.zeCommandListCreate(
        context,
        device,
        structure(LIST_DESC).as_ptr(),
        &raw mut list
    ))?;
    call!(ze.zeCommandListAppendLaunchKernel(
        list,
        kernel,
        [1_u32; 3].as_ptr(),
        NONE,
        0_u32,
        NONE
    ))?;
    call!(ze.zeCommandListClose(list))?;
    call!(ze.zeCommandQueueExecuteCommandLists(queue, 1_u32, &raw const list, NONE))?;
    call!(ze.zeCommandQueueSynchronize(queue, u64::MAX))
}

fn hsa(hsa: &Library, number: usize) -> Outcome {
    let &gpu = hsa_gpus(hsa)?.get(number).ok_or(NONE_LISTED)?;
    let pool = hsa_pool(hsa, gpu)?;
    let buffer = guarded(|out| call!(hsa.hsa_amd_memory_pool_allocate(pool, SIZE, 0_u32, out)))?;
    copy_past_end(hsa, gpu, buffer)
}

fn hip(hip: &Library, ordinal: i32) -> Outcome {
    call!(hip.hipSetDevice(ordinal))?;
    let buffer = guarded(|out| call!(hip.hipMalloc(out, SIZE)))?;
    // HIP's library also leads to ROCr's functions. ROCr tells whose a buffer with redzones is.
    let (mut plain, mut info) = (NONE, [0_u64; 6]);
    call!(hip.hipExtMallocWithFlags(&raw mut plain, SIZE, 0_u32))?;
    info[0] = size_of_val(&info) as u64;
    call!(hip.hsa_amd_pointer_info(plain, info.as_mut_ptr(), NONE, NONE, NONE))?;
    let [.., owner] = info;
    copy_past_end(hip, owner, buffer)
}

/// AMD's GPUs have no portable form of a kernel, so ROCr's own copying kernel does the reading.
fn copy_past_end(hsa: &Library, gpu: Handle, buffer: Handle) -> Outcome {
    type CopyOnEngine =
        extern "C" fn(Handle, Handle, Handle, Handle, u64, u32, Handle, Handle, u32, bool) -> u32;
    const COPY: &CStr = c"hsa_amd_memory_async_copy_on_engine";
    const LESS_THAN: u32 = 2;

    let mut done = NONE;
    call!(hsa.hsa_signal_create(1_i64, 0_u32, NONE, &raw mut done))?;
    let copy = unchecked(c"libhsa-runtime64.so.1", COPY)
        .ok_or("ROCr cannot be made to copy by a kernel")?;
    // SAFETY: that is its type in the header.
    let copy = unsafe { std::mem::transmute::<*mut c_void, CopyOnEngine>(copy) };
    // Within one GPU, the engine that is named is used only if it is forced.
    check(
        hsa,
        &COPY.to_string_lossy(),
        copy(buffer, gpu, buffer + SIZE, gpu, 4, 0, NONE, done, 1, false),
    )?;
    let wait: extern "C" fn(Handle, u32, i64, u64, u32) -> i64 =
        symbol(hsa, "hsa_signal_wait_scacquire")?;
    while wait(done, LESS_THAN, 1, u64::MAX, 0) > 0 {}
    Ok(())
}

/// A loaded library's own function. The checker would refuse the copy, and its `dlsym` gives hooks.
fn unchecked(library: &CStr, name: &CStr) -> Option<*mut c_void> {
    type Dlsym = Option<unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void>;
    // SAFETY: these are C strings, nothing is loaded, and the C library's `dlsym` has that type.
    let function = unsafe {
        let dlsym = libc::dlvsym(
            libc::RTLD_DEFAULT,
            c"dlsym".as_ptr(),
            c"GLIBC_2.2.5".as_ptr(),
        );
        let library = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        std::mem::transmute::<*mut c_void, Dlsym>(dlsym).filter(|_| !library.is_null())?(
            library,
            name.as_ptr(),
        )
    };
    (!function.is_null()).then_some(function)
}
