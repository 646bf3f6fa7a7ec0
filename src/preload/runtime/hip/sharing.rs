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
        let status = next(out, address - buffer.offset());
        let Some(mut handle) = out.get().filter(|_| status.is_ok()) else { return status };
        unless_refused(checker().export_handle(&buffer, &mut handle.block), || status).on_success(|| out.set(handle))
    };
    fn hipIpcOpenMemHandle(out: Out<Pointer>, handle: IpcHandle, flags: u32) -> Status = |call, _, next| {
        let mut real = handle;
        let layout = checker().resolve_handle(&mut real.block);
        next(out, real, flags).on_success(|| _ = import(call, layout, out))
    };
    fn hipIpcCloseMemHandle(address: Pointer) -> Status = |call, _, next| {
        let open = checker().lookup(address).filter(|it| it.origin == Origin::Imported);
        memory::end_foreign(call, open.map_or(address, |it| it.user.start), IMPORTED, next)
    };

    fn hipMemPoolExportPointer(out: Pointer, address: Pointer) -> Status =
        |call, pass, _| range::checked(call, address, 1, pass);
    fn hipMemGetHandleForAddressRange(out: Pointer, address: Pointer, size: u64, kind: u32, flags: u64) -> Status =
        |call, pass, _| {
            let is_refused = || checker().refuses_export(address) || starts_with_redzone(address);
            let export = || if is_refused() { answer(NOT_SUPPORTED) } else { pass() };
            unless_refused(checker().pages(call, Span::new(address, size)), export).on_success(|| checker().share(address))
        };
}

/// HIP exports the whole block as a dma-buf, and does not tell where in it the range lies.
fn starts_with_redzone(address: Pointer) -> bool {
    let has_front = checker()
        .lookup(address)
        .is_some_and(|buffer| buffer.offset() != 0);
    if has_front {
        sink::warn(
            "hipMemGetHandleForAddressRange fails, as its dma-buf would start with the buffer's front \
             redzone; set front_redzone=0",
        );
    }
    has_front
}

fn import(call: &Call, layout: Option<Layout>, out: Out<Pointer>) -> Option<()> {
    let (block, device) = (
        query::allocation_at(out.value())?,
        device::attach_current(Kind::Lasting).ok()?,
    );
    let layout = layout.unwrap_or(Layout::unpadded(block.len));
    out.set(out.value() + checker().import(call, device, IMPORTED, block.start, layout));
    Some(())
}
