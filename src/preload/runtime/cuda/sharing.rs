//! Memory that is registered, and memory that is shared with other processes.

use devsan_shadow::{Family, Origin, Span};

use super::abi::*;
use super::context::Context;
use super::{DRIVER, memory, ordered, query};
use crate::checker::ipc::Layout;
use crate::checker::{Call, Code, Free, Timing, unless_refused};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::report::sink;
use crate::sys::Out;

const REGISTERED: Family = Family(&"cuMemHostUnregister");
const IMPORTED: Family = Family(&"cuIpcCloseMemHandle");

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuMemHostRegister | cuMemHostRegister_v2(start: Pointer, size: u64, flags: u32) -> Status = |call, pass, _| {
        pass().on_success(|| if let Some(context) = Context::current() {
            checker().adopt(call, context.device, Origin::Registered, REGISTERED, Span::new(start, size));
        })
    };
    fn cuMemHostUnregister(start: Pointer) -> Status = |_, pass, _| {
        checker().unregister(Span::new(start, 1));
        pass()
    };

    /// The driver takes any address in a block, and exports all of it.
    fn cuIpcGetMemHandle(out: Out<IpcHandle>, address: Pointer) -> Status =
        |call, pass, _| unless_refused(checker().range(call, Span::new(address, 1)), || Status::of(export(address, out, pass)));
    fn cuIpcOpenMemHandle | cuIpcOpenMemHandle_v2(out: Out<Pointer>, handle: IpcHandle, flags: u32) -> Status = |call, _, next| {
        let mut real = handle;
        let layout = checker().resolve_handle(&mut real.0);
        next(out, real, flags).on_success(|| _ = import(call, layout, out))
    };
    fn cuIpcCloseMemHandle(start: Pointer) -> Status = |call, _, next| {
        memory::free(call, Free { timing: Timing::Waited, ..Free::new(start, &[IMPORTED]) }, next)
    };
}

fn export(
    address: Pointer,
    out: Out<IpcHandle>,
    real: impl FnOnce() -> Status,
) -> Result<(), Status> {
    if checker().refuses_export(address) {
        return Err(ERROR_NOT_SUPPORTED);
    }
    let buffer = checker().lookup(address);
    real().result().inspect_err(|_| {
        if checker().stands_in_for_pools()
            && buffer.is_some_and(|buffer| buffer.family == ordered::FAMILY)
        {
            sink::warn(
                "under pools=off an array cannot be shared with another process; use pools=auto",
            );
        }
    })?;
    if let Some((buffer, mut handle)) = buffer.zip(out.get()) {
        checker()
            .export_handle(&buffer, &mut handle.0)
            .or(Err(ERROR_NOT_SUPPORTED))?;
        out.set(handle);
    }
    Ok(())
}

fn import(call: &Call, layout: Option<Layout>, out: Out<Pointer>) -> Option<()> {
    let (base, device) = (out.value(), Context::current()?.device);
    let layout = layout.or_else(|| Some(Layout::unpadded(query::allocation_at(base)?.len)))?;
    out.set(base + checker().import(call, device, IMPORTED, base, layout));
    Some(())
}
