//! Kernel launches.

use std::ffi::c_void;
use std::sync::Arc;

use devsan_shadow::Step;
use smallvec::smallvec;

use super::abi::*;
use super::status::{hipGetDeviceCount, quietly};
use super::stream::{self, Stream, enqueue_steps};
use super::{HIP, event, module};
use crate::checker::{Call, Code, Signature, output};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::report::sink;
use crate::runtime::cuda_like::arguments::{self, Each, Extra};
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
        |call, pass, _| launch(call, stream, UNTIMED, || unsafe { compiled_in(call, stub, each) }, pass);
    fn hipExtLaunchKernel(
        stub: Pointer, grid: Dim3, block: Dim3, each: Each, shared: u64, stream: Handle,
        start: Handle, stop: Handle, flags: u32,
    ) -> Status =
        // SAFETY: the arguments are the program's own for this launch.
        |call, pass, _| launch(call, stream, [start, stop], || unsafe { compiled_in(call, stub, each) }, pass);
    fn hipLaunchKernelExC(config: In<recent::LaunchConfig>, stub: Pointer, each: Each) -> Status =
        |call, pass, _| match config.get() {
            // SAFETY: the arguments are the program's own for this launch.
            Some(config) => launch(call, config.stream, UNTIMED, || unsafe { compiled_in(call, stub, each) }, pass),
            None => pass(),
        };
    fn hipLaunchCooperativeKernelMultiDevice | hipExtLaunchMultiKernelMultiDevice(
        list: In<StubLaunch>, count: i32, flags: u32,
    ) -> Status =
        // SAFETY: the arguments are the program's own for this launch.
        |call, pass, _| enqueue_each(call, unsafe { launches(list, count.into()) }.iter().map(|each| {
            // SAFETY: the arguments are the program's own for this launch.
            (each.stream, unsafe { compiled_in(call, each.stub, In::from_raw(each.arguments as *const _)) })
        }), pass);

    fn hipModuleLaunchKernel(
        function: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u32,
        stream: Handle, each: Each, extra: Extra,
    ) -> Status =
        // SAFETY: the arguments are the program's own for this launch.
        |call, pass, _| launch(call, stream, UNTIMED, || unsafe { loaded(call, function, each, extra) }, pass);
    fn hipModuleLaunchCooperativeKernel(
        function: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u32,
        stream: Handle, each: Each,
    ) -> Status =
        // SAFETY: the arguments are the program's own for this launch.
        |call, pass, _| launch(call, stream, UNTIMED, || unsafe { loaded(call, function, each, In::NULL) }, pass);
    /// HIP 5 has only the C++ name.
    fn hipExtModuleLaunchKernel
        | _Z24hipExtModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_j(
        function: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u64,
        stream: Handle, each: Each, extra: Extra, start: Handle, stop: Handle, flags: u32,
    ) -> Status = |_, pass, _| {
        let call = &crate::process::call(&"hipExtModuleLaunchKernel");
        // SAFETY: the arguments are the program's own for this launch.
        launch(call, stream, [start, stop], || unsafe { loaded(call, function, each, extra) }, pass)
    };
    fn hipHccModuleLaunchKernel
        | _Z24hipHccModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_(
        function: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u64,
        stream: Handle, each: Each, extra: Extra, start: Handle, stop: Handle,
    ) -> Status = |_, pass, _| {
        let call = &crate::process::call(&"hipHccModuleLaunchKernel");
        // SAFETY: the arguments are the program's own for this launch.
        launch(call, stream, [start, stop], || unsafe { loaded(call, function, each, extra) }, pass)
    };
    fn hipDrvLaunchKernelEx(config: In<recent::LaunchConfig>, function: Handle, each: Each, extra: Extra) -> Status =
        |call, pass, _| match config.get() {
            // SAFETY: the arguments are the program's own for this launch.
            Some(config) => launch(call, config.stream, UNTIMED, || unsafe { loaded(call, function, each, extra) }, pass),
            None => pass(),
        };
    fn hipModuleLaunchCooperativeKernelMultiDevice(list: In<FunctionLaunch>, count: u32, flags: u32) -> Status =
        // SAFETY: the arguments are the program's own for this launch.
        |call, pass, _| enqueue_each(call, unsafe { launches(list, count.into()) }.iter().map(|each| {
            // SAFETY: the arguments are the program's own for this launch.
            (each.stream, unsafe { loaded(call, each.function, In::from_raw(each.arguments as *const _), In::NULL) })
        }), pass);
}

const UNTIMED: [Handle; 2] = [0; 2];

/// Makes a launch between the records of two events, either of which may be null. One that is
/// captured is checked when its graph runs.
fn launch(
    call: &Call,
    handle: Handle,
    [start, stop]: [Handle; 2],
    check: impl FnOnce() -> Step,
    real: impl FnOnce() -> Status,
) -> Status {
    if stream::captured(call, handle).is_some() {
        return real();
    }
    let record = |event| (event != 0).then(|| event::record(event));
    let steps = [record(start), Some(check()), record(stop)]
        .into_iter()
        .flatten();
    enqueue_steps(call, handle, steps.collect(), real)
}

/// A launch for each of `count` GPUs. HIP reads none if there are not that many.
///
/// # Safety
/// Otherwise, `list` must be null or point to so many.
unsafe fn launches<T>(list: In<'_, T>, count: i64) -> &[T] {
    // SAFETY: it only fills in an integer.
    let gpus = output(|gpus| unsafe { hipGetDeviceCount(gpus) }).unwrap_or(0);
    let count = if (0..=gpus.into()).contains(&count) {
        count
    } else {
        0
    };
    // SAFETY: the caller's promise.
    unsafe { list.array(count as usize) }
}

/// Makes a call that adds a step to each of several streams.
fn enqueue_each(
    call: &Call,
    steps: impl Iterator<Item = (Handle, Step)>,
    real: impl FnOnce() -> Status,
) -> Status {
    let prepare = |(handle, step)| {
        (
            Stream::running(call, handle),
            checker().prepare(smallvec![step]),
        )
    };
    let prepared: Vec<_> = steps.map(prepare).collect();
    real().on_success(|| {
        for (stream, submission) in prepared {
            if let Some(stream) = stream {
                submission.accepted(call, stream.lane);
            }
        }
    })
}

/// Checks the launch of the kernel that a function of the host stands for.
///
/// # Safety
/// The arguments must be those of that launch.
unsafe fn compiled_in(call: &Call, stub: Pointer, each: Each) -> Step {
    // SAFETY: the caller's promise.
    unsafe { arguments::launch(call, &signature_of_stub(stub), each, In::NULL) }
}

pub fn signature_of_stub(stub: Pointer) -> Arc<Signature> {
    // HIP loads a code object when it is first needed, which is to be now. Until then, all that is
    // known under the kernel's name may be another kernel.
    module::load_once(stub, || {
        // SAFETY: HIP checks the stub, and the buffer is larger than `hipFuncAttributes`.
        quietly(|| unsafe { hipFuncGetAttributes(&mut [0; 32], stub) })
    });
    // SAFETY: HIP checks the stub, and gives null or a C string.
    unsafe { signature(hipKernelNameRefByPtr(stub, 0)) }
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
        arguments::launch(call, &signature(name), each, extra)
    }
}

/// For a node of a graph, which may name its kernel in either way.
///
/// # Safety
/// `kernel` must be a function of the host that stands for one, or a kernel of a module.
pub unsafe fn signature_of_either(kernel: Pointer) -> Arc<Signature> {
    // SAFETY: HIP looks a stub up and does not follow it. The rest is the caller's promise.
    unsafe {
        let is_stub = hipFuncGetAttributes(&mut [0; 32], kernel) == SUCCESS;
        let name = if is_stub {
            hipKernelNameRefByPtr(kernel, 0)
        } else {
            hipKernelNameRef(kernel)
        };
        signature(name)
    }
}

/// # Safety
/// `name` must be null or a C string.
unsafe fn signature(name: *mut c_void) -> Arc<Signature> {
    // SAFETY: the caller's promise.
    let Some(name) = unsafe { Text::from_raw(name.cast()) }
        .get()
        .map(|name| name.to_string_lossy())
    else {
        return Arc::new(checker().signature("<unknown>", Vec::new(), true));
    };
    module::signature(&name).unwrap_or_else(|| {
        sink::warn(
            "the arguments of some HIP kernels are not checked: their metadata was not seen",
        );
        Arc::new(checker().signature(&name, Vec::new(), true))
    })
}
