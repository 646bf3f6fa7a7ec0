//! Kernel launches. The driver knows the name of a kernel and the size of each parameter, but no types.

use std::sync::Arc;

use devsan_shadow::Step;
use smallvec::smallvec;

use super::DRIVER;
use super::abi::*;
use super::driver::*;
use super::stream::{Stream, enqueue};
use crate::checker::{Call, Code, Param, ParamKind, Signature, output};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::report::sink;
use crate::runtime::cuda_like::Dialect;
use crate::runtime::cuda_like::arguments::{self, Each, Extra};
use crate::sys::{In, Lock, Map, Out, Text, map};

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuLaunchKernel | cuLaunchKernel_ptsz(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, x: u32, y: u32, z: u32,
        shared_bytes: u32, stream: Handle, each: Each, extra: Extra,
    ) -> Status =
        // SAFETY: they are this launch's. Likewise below.
        |call, pass, _| unsafe { launch(call, stream, (function, each, extra), pass) };

    fn cuLaunchCooperativeKernel | cuLaunchCooperativeKernel_ptsz(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, x: u32, y: u32, z: u32,
        shared_bytes: u32, stream: Handle, each: Each,
    ) -> Status =
        // SAFETY: the arguments are the program's own for this launch.
        |call, pass, _| unsafe { launch(call, stream, (function, each, In::NULL), pass) };

    fn cuLaunchKernelEx | cuLaunchKernelEx_ptsz(
        config: In<LaunchConfig>, function: Handle, each: Each, extra: Extra,
    ) -> Status = |call, pass, _| {
        let Some(config) = config.get() else { return pass() };
        // SAFETY: the arguments are the program's own for this launch.
        unsafe { launch(call, config.stream, (function, each, extra), pass) }
    };

    fn cuLaunchCooperativeKernelMultiDevice(launches: In<DeviceLaunch>, count: u32, flags: u32) -> Status =
    |call, pass, _| {
        // SAFETY: the driver reads `count` of them, and each has its own arguments.
        let step = |launch: &DeviceLaunch| unsafe { arguments::launch(call, &signature(launch.function), In::from_raw(launch.arguments.cast()), In::NULL) };
        // Each kernel also waits for the streams of the others.
        let prepare = |launch: &DeviceLaunch| (Stream::named(call, launch.stream), checker().prepare(smallvec![Step::Hold, step(launch), Step::Notify]));
        // SAFETY: the arguments are the program's own for this launch.
        let prepared: Vec<_> = unsafe { launches.array(count) }.iter().map(prepare).collect();
        pass().on_success(|| for (stream, submission) in prepared {
            if let Some(lane) = stream.lane() {
                submission.accepted(call, lane);
            }
        })
    };

    // The oldest launches take arguments that earlier calls have set.
    fn cuLaunch(function: Handle) -> Status = |call, pass, _| enqueue(call, 0, unseen_arguments(call, function), pass);
    fn cuLaunchGrid(function: Handle, width: i32, height: i32) -> Status =
        |call, pass, _| enqueue(call, 0, unseen_arguments(call, function), pass);
    fn cuLaunchGridAsync(function: Handle, width: i32, height: i32, stream: Handle) -> Status =
        |call, pass, _| enqueue(call, stream, unseen_arguments(call, function), pass);
}

static KERNELS: Lock<Map<Handle, Arc<Signature>>> = Lock::new(map());

/// Handles may be about to stand for other kernels.
pub fn forget_kernels() {
    KERNELS.lock().clear();
}

/// Checks a launch and makes it. One that is captured is checked when its graph runs.
///
/// # Safety
/// The arguments must be those of a launch of `function`.
#[inline]
unsafe fn launch(
    call: &Call,
    stream: Handle,
    (function, each, extra): (Handle, Each, Extra),
    real: impl Fn() -> Status,
) -> Status {
    let stream = Stream::named(call, stream);
    if stream.is_capturing() {
        return real();
    }
    // SAFETY: the caller's promise.
    let step = unsafe { arguments::launch(call, &signature(function), each, extra) };
    // A first launch loads the kernel, and may grow the memory for local variables.
    let lane = stream.context().map(|context| stream.lane_in(&context));
    let real = || checker().with_memory(real);
    checker().submit(call, lane, smallvec![step], real)
}

fn unseen_arguments(call: &Call, function: Handle) -> Step {
    let signature = Signature {
        params: Vec::new(),
        anywhere: true,
        ..Signature::clone(&signature(function))
    };
    checker().launch(call, &signature, |_| &[])
}

#[inline]
pub fn signature(function: Handle) -> Arc<Signature> {
    let known = KERNELS.lock().get(&function).cloned();
    known.unwrap_or_else(|| {
        let signature = Arc::new(Status::apart_from_captures(|| describe(function)));
        KERNELS.lock().insert(function, signature.clone());
        signature
    })
}

/// A launch takes a `CUfunction` or a `CUkernel`, and each has its own queries.
#[cold]
fn describe(handle: Handle) -> Signature {
    type Name = unsafe fn(Out<Text>, Handle) -> Status;
    type Info = unsafe fn(Handle, usize, Out<usize>, Out<usize>) -> Status;
    let queries: [(Name, Info); 2] = [
        (cuFuncGetName, cuFuncGetParamInfo),
        (cuKernelGetName, cuKernelGetParamInfo),
    ];
    for (name_of, info_of) in queries {
        // SAFETY: the driver refuses a handle of the other type. The name lasts as long as the kernel.
        let Ok(name) = output(|name| unsafe { name_of(name, handle) }) else {
            continue;
        };
        let param = |index: u16| {
            let mut offset = 0;
            // SAFETY: the handle is of this type.
            let size = output(|size| unsafe {
                info_of(handle, index.into(), Out::to(&mut offset), size)
            })?;
            Ok(Param {
                index,
                offset,
                size,
                kind: ParamKind::Untyped,
            })
        };
        let params = (0..=u16::MAX)
            .map_while(|index| param(index).ok())
            .collect();
        return checker().signature(
            &name.to_string_lossy(),
            params,
            param(0) == Err(ERROR_NOT_SUPPORTED),
        );
    }
    sink::note("the name and the arguments of a kernel are unknown before CUDA 12.4");
    checker().signature("<unknown>", Vec::new(), true)
}
