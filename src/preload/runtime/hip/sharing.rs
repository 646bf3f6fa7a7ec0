//! Memory that is registered, and memory that is shared with other processes.

use devsan_shadow::{Family, Origin, Span};

use super::abi::*;
use super::device::{self, Kind};
use super::status::{answer, unless_refused};
use super::{HIP, memory, query, range};
use crate::checker::ipc::Layout;
use crate::checker::{Call, Code, View};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::report::sink;
use crate::sys::Out;

const REGISTERED: Family = Family(&"hipHostUnregister");
const IMPORTED: Family = Family(&"hipIpcCloseMemHandle");

hooks! { pub static HOOKS in HIP, exported = true;
    fn hipHostRegister(address: Pointer, size: u64, flags: u32) -> Status = |call, pass, _| {
        let span = Span::new(address, size);
        unless_refused(checker().pages(call, span), pass).on_success(|| if let Ok(device) = device::attach_current(Kind::Host) {
            checker().adopt(call, device, Origin::Registered, REGISTERED, span);
        })
    };
    fn hipHostUnregister(address: Pointer) -> Status =
        |_, pass, _| pass().on_success(|| checker().unregister(Span::new(address, 1)));

    fn hipIpcGetMemHandle(out: Out<IpcHandle>, address: Pointer) -> Status = |call, pass, next| {
        let View::Buffer(buffer) = checker().view(address) else { return range::checked(call, address, 1, pass) };
        if checker().refuses_export(address) {
            return answer(NOT_SUPPORTED);
        }
        // Some versions keep the offset in the handle and some drop it. The importer adds the front
        // redzone to whichever it gets.
        next(out, address - buffer.offset()).on_success(|| if let Some(handle) = out.get() {
            checker().export(&buffer, &handle.block);
        })
    };
    fn hipIpcOpenMemHandle(out: Out<Pointer>, handle: IpcHandle, flags: u32) -> Status =
        |call, pass, _| pass().on_success(|| _ = import(call, &handle, out));
    fn hipIpcCloseMemHandle(address: Pointer) -> Status = |call, _, next| {
        let open = checker().lookup(address).filter(|it| it.origin == Origin::Imported);
        memory::end_foreign(call, open.map_or(address, |it| it.user.start), IMPORTED, next)
    };

    fn hipMemPoolExportPointer(out: Pointer, address: Pointer) -> Status =
        |call, pass, _| range::checked(call, address, 1, pass);
    fn hipMemGetHandleForAddressRange(out: Pointer, address: Pointer, size: u64, kind: u32, flags: u64) -> Status =
        |call, pass, _| {
            let export = || if checker().refuses_export(address) { answer(NOT_SUPPORTED) } else { pass() };
            unless_refused(checker().pages(call, Span::new(address, size)), export).on_success(|| exported(address))
        };
}

/// HIP exports the whole block as a dma-buf, and does not tell where in it the range lies.
fn exported(address: Pointer) {
    checker().share(address);
    if checker().lookup(address).is_some_and(|it| it.offset() != 0) {
        sink::warn(
            "a dma-buf from hipMemGetHandleForAddressRange starts with the buffer's front redzone, \
             so its importer gets other bytes; set front_redzone=0",
        );
    }
}

fn import(call: &Call, handle: &IpcHandle, out: Out<Pointer>) -> Option<()> {
    let (block, device) = (
        query::allocation_at(out.value())?,
        device::attach_current(Kind::Lasting).ok()?,
    );
    let layout = Layout::of(&handle.block).unwrap_or(Layout::unpadded(block.len));
    out.set(out.value() + checker().import(call, device, IMPORTED, block.start, layout));
    Some(())
}
