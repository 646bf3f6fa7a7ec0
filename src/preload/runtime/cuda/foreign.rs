//! Memory that is not allocated here: registered, virtual and imported memory, and globals.

use devsan_shadow::{DeviceId, Family, Memory, Origin, Span};

use super::abi::*;
use super::context::Context;
use super::device::Gpu;
use super::driver::*;
use super::{launch, memory, query};
use crate::checker::{self, Foreign, Free, Timing, ipc};
use crate::process::hook::hooks;
use crate::process::{Call, Lock};

const RESERVED: Family = Family("cuMemAddressFree");
const IMPORTED: Family = Family("cuIpcCloseMemHandle");

/// The globals that the program has asked for since it last unloaded code.
static GLOBALS: Lock<Vec<Span>> = Lock::new(Vec::new());

/// Once the driver has agreed, adopts what `describe` makes of the current context.
fn adopt(
    call: &Call,
    status: Status,
    describe: impl FnOnce(DeviceId) -> Option<Foreign>,
) -> Status {
    if status == SUCCESS
        && let Some(foreign) = Context::current().and_then(|context| describe(context.device))
    {
        checker::adopt(call, foreign);
    }
    status
}

/// Virtual memory needs no context, and one reservation may hold memory of any GPU.
fn adopt_virtual(call: &Call, origin: Origin, span: Span) {
    let foreign = Foreign::new(Gpu::attach_itself(0), Memory::Device, origin, span);
    checker::adopt(
        call,
        Foreign {
            family: RESERVED,
            ..foreign
        },
    );
}

/// Makes a free call that must reach the driver at once.
fn give_up(
    call: &Call,
    address: Pointer,
    family: Family,
    real: impl Fn(Pointer) -> Status,
) -> Status {
    let accepts = [family];
    memory::free(
        call,
        Free {
            timing: Timing::Waited,
            hold: false,
            ..Free::new(address, &accepts)
        },
        real,
    )
}

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuMemHostRegister | cuMemHostRegister_v2(start: Pointer, size: u64, flags: u32) -> Status = |call, pass, _| {
        let span = Span::new(start, size);
        adopt(call, pass(), |device| Some(Foreign::new(device, Memory::Host, Origin::Registered, span)))
    };

    fn cuMemHostUnregister(start: Pointer) -> Status = |_, pass, _| {
        checker::disown(Origin::Registered, Span::new(start, 1));
        pass()
    };

    fn cuMemAddressReserve(place: *mut Pointer, size: u64, align: u64, hint: Pointer, flags: u64) -> Status =
    |call, pass, _| {
        // SAFETY: the driver has just stored the address there.
        let reserved = |()| adopt_virtual(call, Origin::Reserved, Span::new(unsafe { *place }, size));
        pass().result().map(reserved).into()
    };

    fn cuMemAddressFree(start: Pointer, size: u64) -> Status =
        |call, _, next| give_up(call, start, RESERVED, |start| next(start, size));

    fn cuMemMap(start: Pointer, size: u64, offset: u64, physical: u64, flags: u64) -> Status = |call, pass, _| {
        pass().result().map(|()| adopt_virtual(call, Origin::Mapped, Span::new(start, size))).into()
    };

    fn cuMemUnmap(start: Pointer, size: u64) -> Status = |call, pass, _| {
        pass().result().map(|()| checker::unmap(call, Span::new(start, size))).into()
    };

    /// The driver takes any address in a block, and exports all of it.
    fn cuIpcGetMemHandle(place: *mut IpcHandle, address: Pointer) -> Status = |_, pass, _| {
        let status = pass();
        if let Some(buffer) = checker::lookup(address).filter(|_| status == SUCCESS) {
            // SAFETY: the driver has just stored the handle there.
            ipc::export(&buffer, &unsafe { *place }.0);
        }
        status
    };

    fn cuIpcOpenMemHandle | cuIpcOpenMemHandle_v2(place: *mut Pointer, handle: IpcHandle, flags: u32) -> Status =
    |call, pass, _| {
        let status = pass();
        // SAFETY: it is only used once the driver has stored the block's address there.
        let place = || unsafe { &mut *place };
        adopt(call, status, |device| {
            let unpadded = || query::allocation_at(*place()).map(|block| (block, block));
            let (user, block) = ipc::import(*place(), &handle.0).or_else(unpadded)?;
            *place() += user.start - block.start;
            let foreign = Foreign::new(device, Memory::Device, Origin::Imported, user);
            Some(Foreign { family: IMPORTED, block, ..foreign })
        })
    };

    fn cuIpcCloseMemHandle(start: Pointer) -> Status = |call, _, next| give_up(call, start, IMPORTED, next);

    fn cuModuleGetGlobal_v2 | cuLibraryGetGlobal(
        start: *mut Pointer, size: *mut u64, module: Handle, name: Pointer,
    ) -> Status = |call, pass, _| adopt(call, pass(), |device| {
        // SAFETY: the driver has just filled in those that are not null.
        let span = unsafe { Span::new(*start.as_ref()?, *size.as_ref()?) };
        checker::lookup(span.start).is_none().then(|| {
            GLOBALS.lock().push(span);
            Foreign::new(device, Memory::Device, Origin::Global, span)
        })
    });

    /// Libraries hold modules, so whose handles and addresses end here is not known: all are forgotten.
    fn cuModuleUnload | cuLibraryUnload(code: Handle) -> Status = |_, pass, _| {
        let globals = std::mem::take(&mut *GLOBALS.lock());
        globals.into_iter().for_each(|span| checker::disown(Origin::Global, span));
        launch::forget_kernels();
        pass()
    };
}
