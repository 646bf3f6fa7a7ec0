//! Functions that are no symbols of the loader: the driver hands out their addresses.

use std::ffi::{c_char, c_void};

use super::abi::{Handle, IpcHandle, Opaque, Ptr, Status};
use super::append::{Append, NO_WAITS, Task};
use super::calls::{appends, calls};
use super::{copies, kernels, lanes, memory, sharing};
use crate::checker;

calls! { pub static CALLS, exported = true;
    After fn zeDriverGetExtensionFunctionAddress(driver: Handle, name: Ptr<c_char>, out: Ptr<*mut c_void>) =
        |_, pass, _| pass().on_success(|| {
            let mut hooks = INTEL.hooks.iter().chain(INTEL_APPENDS.hooks);
            if let Some((hook, original)) = hooks.find(|hook| Some(hook.name()) == name.text()).zip(out.get()) {
                out.set(hook.adopt(original));
            }
        });
}

calls! { static INTEL, exported = false;
    Around fn zexCommandListAppendMemoryCopyWithParameters(
        list: Handle, to: u64, from: u64, size: u64, more: Opaque, count: u32, waits: Ptr<Handle>, signal: Handle,
    ) = |call, _, _| Append::new(list, copies::copy(call, to, from, size), signal, (count, waits));
    Around fn zexCommandListAppendWaitOnMemory(list: Handle, desc: Opaque, address: u64, value: u32, signal: Handle) =
        |_, _, _| Append::new(list, Task::other(), signal, NO_WAITS);
    Around fn zexCommandListAppendWaitOnMemory64(list: Handle, desc: Opaque, address: u64, value: u64, signal: Handle) =
        |_, _, _| Append::new(list, Task::other(), signal, NO_WAITS);
    Around fn zexCommandListAppendWriteToMemory(list: Handle, desc: Opaque, to: u64, value: u64) =
        |call, _, _| Append::new(list, copies::fill(call, to, size_of_val(&value) as u64), 0, NO_WAITS);

    /// A buffer that spans tiles has a handle for each. The first stands for all.
    Twice fn zexMemGetIpcHandles(context: Handle, address: u64, count: Ptr<u32>, out: Ptr<IpcHandle>) = |_, _, next| {
        let first = if count.value() == 0 { Ptr::NULL } else { out };
        sharing::export(address, first, |address| next(context, address, count, out))
    };
    After fn zexMemOpenIpcHandles(
        context: Handle, gpu: Handle, count: u32, handles: Ptr<IpcHandle>, flags: u32, out: Ptr<u64>,
    ) = |call, pass, _| pass().on_success(|| {
        if let Some(first) = handles.each(count).next() {
            sharing::import(call, (context, gpu), first, out);
        }
    });

    /// The driver answers with the start of the block, whatever the address in it.
    Twice fn zeIntelMemMapDeviceMemToHost(context: Handle, address: u64, out: Ptr<u64>, more: Opaque) =
        |_, _, next| memory::query(address, |address| next(context, address, out, more), |buffer| {
            out.set(out.value() + (buffer.user.start - buffer.block.start));
        });
    After fn zexMemFreeRegisterCallbackExt(context: Handle, desc: Opaque, address: u64) =
        |_, pass, _| pass().on_success(|| checker::never_hold(address));

    After fn zeCommandListBeginGraphCaptureExp(list: Handle, more: Opaque) = |_, pass, _| lanes::capture_began(pass());
    After fn zeCommandListBeginCaptureIntoGraphExp(list: Handle, graph: Handle, more: Opaque) =
        |_, pass, _| lanes::capture_began(pass());
    After fn zeCommandListEndGraphCaptureExp(list: Handle, out: Opaque, more: Opaque) =
        |_, pass, _| lanes::capture_ended(pass());
}

appends! { static INTEL_APPENDS, exported = false;
    fn zexCommandListAppendMemoryFillWithParameters(to: u64, pattern: Opaque, pattern_size: u64, size: u64, more: Opaque) =
        |call| copies::fill(call, to, size);
    fn zeCommandListAppendGraphExp(graph: Handle, more: Opaque) = |call| kernels::launch_unknown(call);
}
