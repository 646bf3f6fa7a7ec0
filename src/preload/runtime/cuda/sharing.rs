//! Memory that is registered, and memory that is shared with other processes.

use devsan_shadow::{Family, Origin, Span};

use super::abi::*;
use super::context::Context;
use super::{DRIVER, memory, query};
use crate::checker::ipc::Layout;
use crate::checker::{Call, Code, Free, Timing, unless_refused};
use crate::process::checker;
use crate::process::hook::hooks;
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
    fn cuIpcGetMemHandle(out: Out<IpcHandle>, address: Pointer) -> Status = |call, pass, _| {
        let export = || if checker().refuses_export(address) { ERROR_NOT_SUPPORTED } else { pass() };
        unless_refused(checker().range(call, Span::new(address, 1)), export).on_success(|| {
            if let Some((buffer, handle)) = checker().lookup(address).zip(out.get()) {
                checker().export(&buffer, &handle.0);
            }
        })
    };
    fn cuIpcOpenMemHandle | cuIpcOpenMemHandle_v2(out: Out<Pointer>, handle: IpcHandle, flags: u32) -> Status =
        |call, pass, _| pass().on_success(|| _ = import(call, &handle, out));
    fn cuIpcCloseMemHandle(start: Pointer) -> Status = |call, _, next| {
        memory::free(call, Free { timing: Timing::Waited, ..Free::new(start, &[IMPORTED]) }, next)
    };
}

fn import(call: &Call, handle: &IpcHandle, out: Out<Pointer>) -> Option<()> {
    let (base, device) = (out.value(), Context::current()?.device);
    let layout = Layout::of(&handle.0)
        .or_else(|| Some(Layout::unpadded(query::allocation_at(base)?.len)))?;
    out.set(base + checker().import(call, device, IMPORTED, base, layout));
    Some(())
}
