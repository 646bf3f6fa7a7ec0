//! Kernel launches.

use std::ffi::c_void;
use std::sync::Arc;

use devsan_shadow::Step;

use super::abi::*;
use super::status::quietly;
use super::stream::enqueue;
use super::{HIP, module};
use crate::checker::{Call, Signature};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::report::sink;
use crate::runtime::arguments::{self, Each, Extra};
use crate::sys::library::imports;
use crate::sys::{In, Text};

imports! { in HIP;
    fn hipKernelNameRef(function: Handle) -> *mut c_void;
    fn hipKernelNameRefByPtr(stub: Pointer, stream: Handle) -> *mut c_void;
    fn hipFuncGetAttributes(attributes: &mut [u64; 32], stub: Pointer) -> Status;
}

hooks! { pub static HOOKS in HIP, exported = true;
    fn hipLaunchKernel | hipLaunchKernel_spt | hipLaunchCooperativeKernel | hipLaunchCooperativeKernel_spt(
        stub: Pointer, grid: Dim3, block: Dim3, each: Each, shared: u64, stream: Handle,
    ) -> Status =
        // SAFETY: they are this launch's. Likewise below.
        |call, pass, _| enqueue(call, stream, unsafe { compiled_in(call, stub, each) }, pass);
    fn hipExtLaunchKernel(
        stub: Pointer, grid: Dim3, block: Dim3, each: Each, shared: u64, stream: Handle,
        start: Handle, stop: Handle, flags: u32,
    ) -> Status =
        // SAFETY: as above.
        |call, pass, _| enqueue(call, stream, unsafe { compiled_in(call, stub, each) }, pass);

    fn hipModuleLaunchKernel(
        function: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u32,
        stream: Handle, each: Each, extra: Extra,
    ) -> Status =
        // SAFETY: as above.
        |call, pass, _| enqueue(call, stream, unsafe { loaded(call, function, each, extra) }, pass);
    fn hipModuleLaunchCooperativeKernel(
        function: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u32,
        stream: Handle, each: Each,
    ) -> Status =
        // SAFETY: as above.
        |call, pass, _| enqueue(call, stream, unsafe { loaded(call, function, each, In::NULL) }, pass);
    /// HIP 5 has only the C++ name.
    fn hipExtModuleLaunchKernel
        | _Z24hipExtModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_j(
        function: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u64,
        stream: Handle, each: Each, extra: Extra, start: Handle, stop: Handle, flags: u32,
    ) -> Status = |_, pass, _| {
        let call = &crate::process::call("hipExtModuleLaunchKernel");
        // SAFETY: as above.
        enqueue(call, stream, unsafe { loaded(call, function, each, extra) }, pass)
    };

    fn hipGraphLaunch | hipGraphLaunch_spt(graph: Handle, stream: Handle) -> Status =
        |call, pass, _| enqueue(call, stream, checker().launch_unknown(call, "(a graph)"), pass);
}

/// Checks the launch of the kernel that a function of the host stands for.
///
/// # Safety
/// The arguments must be those of that launch.
unsafe fn compiled_in(call: &Call, stub: Pointer, each: Each) -> Step {
    // HIP loads a code object when it is first needed, which is to be now.
    // SAFETY: HIP checks the stub, and the buffer is larger than `hipFuncAttributes`.
    let load = || _ = quietly(|| unsafe { hipFuncGetAttributes(&mut [0; 32], stub) });
    // SAFETY: HIP checks the stub. The rest is the caller's promise.
    unsafe {
        arguments::launch(
            call,
            &signature(hipKernelNameRefByPtr(stub, 0), load),
            each,
            In::NULL,
        )
    }
}

/// # Safety
/// The arguments must be those of a launch of `function`.
unsafe fn loaded(call: &Call, function: Handle, each: Each, extra: Extra) -> Step {
    // SAFETY: the launch itself would follow the handle in the same way.
    unsafe {
        let name = if function == 0 {
            std::ptr::null_mut()
        } else {
            hipKernelNameRef(function)
        };
        arguments::launch(call, &signature(name, || ()), each, extra)
    }
}

/// # Safety
/// `name` must be null or a C string.
unsafe fn signature(name: *mut c_void, load: impl FnOnce()) -> Arc<Signature> {
    // SAFETY: the caller's promise.
    let Some(name) = unsafe { Text::from_raw(name.cast()) }
        .get()
        .map(|it| it.to_string_lossy())
    else {
        return Arc::new(checker().signature("<unknown>", Vec::new(), true));
    };
    let known = module::signature(&name).or_else(|| {
        load();
        module::signature(&name)
    });
    known.unwrap_or_else(|| {
        sink::warn(
            "the arguments of some HIP kernels are not checked: their metadata was not seen",
        );
        Arc::new(checker().signature(&name, Vec::new(), true))
    })
}
