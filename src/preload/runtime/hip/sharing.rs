//! Memory that is registered, and memory that is shared with other processes.

use devsan_shadow::{Family, Origin, Span};

use super::abi::*;
use super::device::{self, Kind};
use super::{HIP, memory, query};
use crate::checker::ipc::Layout;
use crate::checker::{Call, Code, View};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::Out;

const REGISTERED: Family = Family(&"hipHostUnregister");
const IMPORTED: Family = Family(&"hipIpcCloseMemHandle");

hooks! { pub static HOOKS in HIP, exported = true;
    fn hipHostRegister(address: Pointer, size: u64, flags: u32) -> Status = |call, pass, _| pass().on_success(|| {
        if let Ok(device) = device::attach_current(Kind::Host) {
            checker().adopt(call, device, (Origin::Registered, REGISTERED), Span::new(address, size));
        }
    });
    fn hipHostUnregister(address: Pointer) -> Status =
        |_, pass, _| pass().on_success(|| checker().unregister(Span::new(address, 1)));

    fn hipIpcGetMemHandle(out: Out<IpcHandle>, address: Pointer) -> Status = |_, pass, next| {
        let View::Buffer(buffer) = checker().view(address) else { return pass() };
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
}

fn import(call: &Call, handle: &IpcHandle, out: Out<Pointer>) -> Option<()> {
    let (block, device) = (
        query::allocation_at(out.value())?,
        device::attach_current(Kind::Lasting).ok()?,
    );
    let layout = Layout::of(&handle.block).unwrap_or(Layout::unpadded(block.len));
    out.set(out.value() + checker().import(call, (device, IMPORTED), block.start, layout));
    Some(())
}
