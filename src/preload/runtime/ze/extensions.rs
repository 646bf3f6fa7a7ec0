//! Functions that are no symbols of the loader: the driver hands out their addresses.

use std::ffi::{CStr, c_void};

use devsan_shadow::Step;

use super::abi::{self, Handle, IpcHandle, Opaque, Status};
use super::append::Append;
use super::calls::{appends, calls};
use super::{RUNTIME, copy, driver, graph, launch, sharing};
use crate::checker::{Code, View};
use crate::process::checker;
use crate::process::hook::Hook;
use crate::sys::{In, Out, Text};

calls! { pub static CALLS, exported = true;
    After fn zeDriverGetExtensionFunctionAddress(driver: Handle, name: Text, out: Out<*mut c_void>) =
        |_, pass, _| pass().on_success(|| if let Some((name, original)) = name.get().zip(out.get()) {
            out.set(substitute(driver, name, original));
        });
}

/// The hooks that no symbol leads to.
pub fn hooks_by_name() -> impl Iterator<Item = &'static Hook> {
    INTEL.hooks.iter().chain(INTEL_APPENDS.hooks).copied()
}

/// What to hand out in place of a driver's function.
fn substitute(driver: Handle, name: &CStr, original: *mut c_void) -> *mut c_void {
    let is_named = |hook: &&Hook| hook.name() == name;
    if let Some(hook) = hooks_by_name().find(is_named) {
        return hook.adopt(original);
    }
    // A driver may also hand out a function of the core, which its loader may be too old to have.
    let takes_the_same_handles =
        || driver::inner_handle(abi::DRIVER_HANDLE, driver).is_none_or(|it| it == driver);
    match RUNTIME.hooks().find(is_named) {
        Some(hook) if takes_the_same_handles() => return hook.take_over(original),
        None if !RUNTIME.is_unknown(name) => {}
        _ => RUNTIME.note_unknown(name),
    }
    original
}

calls! { static INTEL, exported = false;
    Around fn zexCommandListAppendMemoryCopyWithParameters(
        list: Handle, to: u64, from: u64, size: u64, more: Opaque, count: u32, waits: In<Handle>, signal: Handle,
    ) =
        // SAFETY: the program passes so many events.
        |call, _, _| Append::new(list, copy::copy(call, to, from, size), signal, unsafe { waits.array(count) });
    Around fn zexCommandListAppendWaitOnMemory(list: Handle, desc: Opaque, address: u64, value: u32, signal: Handle) =
        |_, _, _| Append::new(list, Step::Hold, signal, &[]);
    Around fn zexCommandListAppendWaitOnMemory64(list: Handle, desc: Opaque, address: u64, value: u64, signal: Handle) =
        |_, _, _| Append::new(list, Step::Hold, signal, &[]);
    Around fn zexCommandListAppendWriteToMemory(list: Handle, desc: Opaque, to: u64, value: u64) =
        |call, _, _| Append::new(list, copy::fill(call, to, size_of_val(&value) as u64), 0, &[]);

    /// A buffer that spans tiles has a handle for each. The first stands for all.
    Twice fn zexMemGetIpcHandles(context: Handle, address: u64, count: Out<u32>, out: Out<IpcHandle>) = |_, _, next| {
        let first = if count.value() == 0 { Out::NULL } else { out };
        sharing::export(address, first, |address| next(context, address, count, out))
    };
    Twice fn zexMemOpenIpcHandles(
        context: Handle, gpu: Handle, count: u32, handles: In<IpcHandle>, flags: u32, out: Out<u64>,
    ) = |call, pass, next| {
        // SAFETY: the program passes so many handles.
        let Some((&first, rest)) = unsafe { handles.array(count) }.split_first() else { return pass().into() };
        sharing::import(call, (context, gpu), first, out, |first| {
            next(context, gpu, count, In::to_all(&[&[first], rest].concat()), flags, out)
        })
    };

    /// The driver answers with the start of the block, whatever the address in it.
    Twice fn zeIntelMemMapDeviceMemToHost(context: Handle, address: u64, out: Out<u64>, more: Opaque) =
        |_, _, next| {
            let view = checker().view(address);
            view.query(address, |at| next(context, at, out, more), |_| if let View::Buffer(buffer) = view {
                out.set(out.value() + buffer.offset());
            })
        };
    After fn zexMemFreeRegisterCallbackExt(context: Handle, desc: Opaque, address: u64) =
        |_, _, next| checker().query(address, |at| next(context, desc, at), drop).on_success(|| checker().share(address));

    After fn zexDriverImportExternalPointer(driver: Handle, address: u64, size: u64) =
        |_, pass, _| pass().on_success(|| checker().allow_host_memory());

    After fn zexCommandListLoadNativeBinary(list: Handle, binary: Opaque, size: u64) =
        |call, pass, _| graph::mutated(call, list, pass());
    After fn zeCommandListBeginGraphCaptureExp(list: Handle, more: Opaque) = |_, pass, _| graph::capture_began(pass());
    After fn zeCommandListBeginCaptureIntoGraphExp(list: Handle, graph: Handle, more: Opaque) =
        |_, pass, _| graph::capture_began(pass());
    After fn zeCommandListEndGraphCaptureExp(list: Handle, out: Opaque, more: Opaque) =
        |_, pass, _| graph::capture_ended(pass());
}

appends! { static INTEL_APPENDS, exported = false;
    fn zexCommandListAppendMemoryFillWithParameters(to: u64, pattern: Opaque, pattern_size: u64, size: u64, more: Opaque) =
        |call| copy::fill(call, to, size);
    fn zexCommandListAppendCustomOperation(more: Opaque) = |_| Step::Notify;
    fn zexCommandListAppendVariableLaunchKernel(kernel: Handle, grid: Handle) = |call| launch::launch_unknown(call);
    fn zeCommandListAppendGraphExp(graph: Handle, more: Opaque) = |call| launch::launch_unknown(call);
}
