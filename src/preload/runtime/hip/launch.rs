//! Kernel launches.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::NonNull;

use devsan_shadow::Role;

use super::abi::*;
use super::status::quietly;
use super::{HIP, metadata, stream};
use crate::checker;
use crate::process::Call;
use crate::process::hook::hooks;
use crate::process::library::imports;
use crate::report::sink;

/// A pointer to each argument.
type Each = *const *const u64;
/// Keys and values in turn, which may name one block with all the arguments.
type Extra = *const u64;

imports! { in HIP;
    fn hipKernelNameRef(function: Handle) -> *mut c_void;
    fn hipKernelNameRefByPtr(stub: Pointer, stream: Handle) -> *mut c_void;
    fn hipFuncGetAttributes(attributes: *mut [u64; 32], stub: Pointer) -> Status;
}

hooks! { pub static HOOKS in HIP, exported = true;
    fn hipLaunchKernel | hipLaunchKernel_spt | hipLaunchCooperativeKernel
        | hipLaunchCooperativeKernel_spt(
        stub: Pointer, grid: Dim3, block: Dim3, each: Each, shared: u64, stream: Handle,
    ) -> Status = |call, pass, _| launch(call, compiled_in(stub), (each, NO_EXTRA), stream, pass);
    fn hipExtLaunchKernel(
        stub: Pointer, grid: Dim3, block: Dim3, each: Each, shared: u64, stream: Handle,
        start: Handle, stop: Handle, flags: u32,
    ) -> Status = |call, pass, _| launch(call, compiled_in(stub), (each, NO_EXTRA), stream, pass);

    fn hipModuleLaunchKernel(
        function: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u32,
        stream: Handle, each: Each, extra: Extra,
    ) -> Status = |call, pass, _| launch(call, loaded(function), (each, extra), stream, pass);
    fn hipModuleLaunchCooperativeKernel(
        function: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u32,
        stream: Handle, each: Each,
    ) -> Status = |call, pass, _| launch(call, loaded(function), (each, NO_EXTRA), stream, pass);
    /// HIP 5 has only the C++ name.
    fn hipExtModuleLaunchKernel
        | _Z24hipExtModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_j(
        function: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u64,
        stream: Handle, each: Each, extra: Extra, start: Handle, stop: Handle, flags: u32,
    ) -> Status = |_, pass, _| {
        let call = &Call::new("hipExtModuleLaunchKernel");
        launch(call, loaded(function), (each, extra), stream, pass)
    };

    fn hipGraphLaunch | hipGraphLaunch_spt(graph: Handle, stream: Handle) -> Status =
        |call, pass, _| {
            let step = checker::launch(call, checker::kernel("(a graph)"), [], true);
            stream::enqueue(call, stream, step, pass)
        };
}

const NO_EXTRA: Extra = std::ptr::null();

/// The name of the kernel that a function of the host stands for.
fn compiled_in<'a>(stub: Pointer) -> Option<&'a str> {
    // SAFETY: HIP checks the stub.
    let name = text(unsafe { hipKernelNameRefByPtr(stub, 0) })?;
    if metadata::layout(name).is_none() {
        // HIP loads a code object when it is first needed, which is to be now.
        // SAFETY: the buffer is larger than `hipFuncAttributes`.
        quietly(|| unsafe { hipFuncGetAttributes(&mut [0; 32], stub) });
    }
    Some(name)
}

fn loaded<'a>(function: Handle) -> Option<&'a str> {
    // SAFETY: the launch itself would follow the handle in the same way.
    (function != 0).then(|| text(unsafe { hipKernelNameRef(function) }))?
}

fn text<'a>(name: *mut c_void) -> Option<&'a str> {
    let name = NonNull::new(name.cast::<c_char>())?;
    // SAFETY: HIP keeps a name while its kernel is loaded, as it is during a launch.
    unsafe { CStr::from_ptr(name.as_ptr()) }.to_str().ok()
}

fn launch(
    call: &Call,
    name: Option<&str>,
    arguments: (Each, Extra),
    stream: Handle,
    real: impl FnOnce() -> Status,
) -> Status {
    let Some(name) = name else { return real() };
    let layout = metadata::layout(name).unwrap_or_else(|| {
        sink::warn(
            "the arguments of some HIP kernels are not checked: their metadata was not seen",
        );
        Default::default()
    });
    let pointers = layout.pointers.iter().filter_map(|&(index, offset)| {
        // SAFETY: these are the program's arguments, for a kernel with this layout.
        Some((Role::Argument(index), unsafe {
            argument(arguments, index, offset)
        }?))
    });
    let step = checker::launch(call, checker::kernel(name), pointers, !layout.complete);
    stream::enqueue(call, stream, step, real)
}

/// # Safety
/// The arguments are those of a launch of a kernel that has a pointer at this index and offset.
unsafe fn argument((each, extra): (Each, Extra), index: u16, offset: u64) -> Option<Pointer> {
    // SAFETY: the caller's promise. HIP takes the keys of `extra` in this order only.
    unsafe {
        let place = if !each.is_null() {
            *each.add(index.into())
        } else if !extra.is_null()
            && *extra == LAUNCH_PARAM_BUFFER_POINTER
            && *extra.add(1) != 0
            && *extra.add(2) == LAUNCH_PARAM_BUFFER_SIZE
        {
            (*extra.add(1) + offset) as *const u64
        } else {
            return None;
        };
        (!place.is_null()).then(|| place.read_unaligned())
    }
}
