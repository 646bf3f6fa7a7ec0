//! Kernel launches. The driver knows the name of a kernel and the size of each parameter, but no types.

use std::ffi::CString;
use std::sync::{Arc, OnceLock};

use devsan_shadow::{Shape, Step};
use smallvec::smallvec;

use super::DRIVER;
use super::abi::*;
use super::checked::{self, Launch, Substitute, kernel::OwnKernel};
use super::driver::*;
use super::scan;
use super::stream::{Stream, enqueue};
use crate::checker::{Call, Code, Param, ParamKind, Signature, output};
use crate::clients::aten::Reader;
use crate::options;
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
    ) -> Status = |call, pass, next| {
        let shape = Shape { grid: [grid_x, grid_y, grid_z], block: [x, y, z], shared_bytes };
        let relaunch = |twin, each: Each| next(twin, grid_x, grid_y, grid_z, x, y, z, shared_bytes, stream, each, In::NULL);
        // SAFETY: the arguments are the program's own for this launch.
        unsafe { launch(call, stream, Launch { function, shape, each, extra }, pass, relaunch) }
    };

    fn cuLaunchCooperativeKernel | cuLaunchCooperativeKernel_ptsz(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, x: u32, y: u32, z: u32,
        shared_bytes: u32, stream: Handle, each: Each,
    ) -> Status = |call, pass, next| {
        let shape = Shape { grid: [grid_x, grid_y, grid_z], block: [x, y, z], shared_bytes };
        let relaunch = |twin, each: Each| next(twin, grid_x, grid_y, grid_z, x, y, z, shared_bytes, stream, each);
        // SAFETY: the arguments are the program's own for this launch.
        unsafe { launch(call, stream, Launch { function, shape, each, extra: In::NULL }, pass, relaunch) }
    };

    fn cuLaunchKernelEx | cuLaunchKernelEx_ptsz(
        config: In<LaunchConfig>, function: Handle, each: Each, extra: Extra,
    ) -> Status = |call, pass, next| {
        let Some(LaunchConfig { grid, block, shared_bytes, stream, .. }) = config.get() else { return pass() };
        let (shape, relaunch) = (Shape { grid, block, shared_bytes }, |twin, each: Each| next(config, twin, each, In::NULL));
        // SAFETY: the arguments are the program's own for this launch.
        unsafe { launch(call, stream, Launch { function, shape, each, extra }, pass, relaunch) }
    };

    fn cuLaunchCooperativeKernelMultiDevice(launches: In<DeviceLaunch>, count: u32, flags: u32) -> Status =
    |call, pass, _| {
        // SAFETY: the driver reads `count` of them, and each has its own arguments.
        let step = |launch: &DeviceLaunch| unsafe { arguments::launch(call, &unchecked(call, launch.function).signature, In::from_raw(launch.arguments.cast()), In::NULL) };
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

pub struct Known {
    pub signature: Arc<Signature>,
    symbol: CString,
    /// `None` unless unwritten memory is looked for.
    reader: Option<Reader>,
    own: OnceLock<Option<Arc<OwnKernel>>>,
}

impl Known {
    /// `None` if its accesses are not to be checked. `handle` is the one that this is known of.
    #[inline]
    pub fn own(&self, call: &Call, handle: Handle) -> Option<&Arc<OwnKernel>> {
        let find = || {
            options::get()
                .checks_kernels()
                .then(|| checked::own_kernel(call, handle, &self.symbol))?
        };
        self.own.get_or_init(find).as_ref()
    }
}

static KERNELS: Lock<Map<Handle, Arc<Known>>> = Lock::new(map());

/// Handles may be about to stand for other kernels.
pub fn forget_kernels() {
    KERNELS.lock().clear();
}

/// Checks a launch and makes it. One that is captured is checked when its graph runs.
///
/// `relaunch` makes it with another function and other arguments.
///
/// # Safety
/// The arguments must be those of a launch of its function.
#[inline]
unsafe fn launch(
    call: &Call,
    stream: Handle,
    launch: Launch,
    real: impl Fn() -> Status,
    relaunch: impl Fn(Handle, Each) -> Status,
) -> Status {
    let stream = Stream::named(call, stream);
    if stream.is_capturing() {
        return real();
    }
    let (known, context) = (known(launch.function), stream.context());
    // SAFETY: the caller's promise.
    let step = unsafe { arguments::launch(call, &known.signature, launch.each, launch.extra) };
    let substitute = match (known.own(call, launch.function), &context) {
        // SAFETY: the caller's promise.
        (Some(own), Some(context)) => unsafe { launch.substitute(call, own, context, false) },
        _ => Substitute::None,
    };
    let lane = context.as_ref().map(|context| stream.lane_in(context));
    if let (Some(reader), Some(context), Some(lane)) = (known.reader, &context, lane)
        && !matches!(substitute, Substitute::Twin(..))
    {
        // SAFETY: the caller's promise.
        unsafe {
            scan::inputs(
                call,
                (context, stream.0, lane),
                (reader, &known.signature),
                &launch,
            )
        };
    }
    let steps = smallvec![step];
    let _launching = context
        .as_ref()
        .map(|context| context.shared.launches.read());
    // A first launch loads the kernel, and may grow the memory for local variables.
    let real = || checker().with_memory(&real);
    let unchecked = || real().on_success(|| checker().count_launches(0, 1));
    match substitute {
        Substitute::None => checker().submit(call, lane, steps, real),
        Substitute::Unchecked => checker().submit(call, lane, steps, unchecked),
        Substitute::Twin(twin, launches) => {
            checker().submit_checked(call, lane, steps, Some(launches.clone()), || {
                match checked::with_arguments(&launches[0], |each| relaunch(twin, In::to_all(each)))
                {
                    SUCCESS => SUCCESS.on_success(|| checker().count_launches(1, 0)),
                    // The original may work, and else has the error that the program expects.
                    _ => unchecked(),
                }
            })
        }
    }
}

/// For a launch that no twin can stand in for.
fn unchecked(call: &Call, function: Handle) -> Arc<Known> {
    let known = known(function);
    checker().count_launches(0, known.own(call, function).is_some().into());
    known
}

fn unseen_arguments(call: &Call, function: Handle) -> Step {
    let signature = Signature {
        params: Vec::new(),
        anywhere: true,
        ..Signature::clone(&unchecked(call, function).signature)
    };
    checker().launch(call, &signature, |_| &[])
}

#[inline]
pub fn known(function: Handle) -> Arc<Known> {
    let known = KERNELS.lock().get(&function).cloned();
    known.unwrap_or_else(|| {
        let (signature, symbol) = Status::apart_from_captures(|| describe(function));
        let known = Arc::new(Known {
            signature: signature.into(),
            reader: options::get()
                .detect_uninitialized
                .then(|| Reader::of(symbol.to_str().ok()?))
                .flatten(),
            symbol,
            own: OnceLock::new(),
        });
        KERNELS.lock().insert(function, known.clone());
        known
    })
}

/// A launch takes a `CUfunction` or a `CUkernel`, and each has its own queries.
#[cold]
fn describe(handle: Handle) -> (Signature, CString) {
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
        let signature = checker().signature(
            &name.to_string_lossy(),
            params,
            param(0) == Err(ERROR_NOT_SUPPORTED),
        );
        return (signature, name.get().unwrap_or_default().into());
    }
    sink::note("the name and the arguments of a kernel are unknown before CUDA 12.4");
    (
        checker().signature("<unknown>", Vec::new(), true),
        CString::default(),
    )
}
