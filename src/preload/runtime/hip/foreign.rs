//! Memory from elsewhere: registered, imported and mapped memory, and the variables of modules.

use std::ffi::c_char;

use devsan_shadow::{Family, Memory, Origin, Span};

use super::abi::*;
use super::device::{self, Heap};
use super::status::{answer, output, quietly};
use super::{HIP, query};
use crate::checker::{self, Foreign, Free, Timing, ipc};
use crate::process::hook::hooks;
use crate::process::library::imports;
use crate::process::{Call, Lock};

const IMPORT: Family = Family("hipIpcCloseMemHandle");
const RESERVATION: Family = Family("hipMemAddressFree");

imports! { in HIP;
    fn hipGetSymbolSize(size: *mut u64, symbol: Pointer) -> Status;
}

hooks! { pub static HOOKS in HIP, exported = true;
    fn hipHostRegister(address: Pointer, size: u64, flags: u32) -> Status = |call, pass, _|
        pass().then(|| adopt(call, Origin::Registered, Span::new(address, size), |it| it));
    fn hipHostUnregister(address: Pointer) -> Status = |_, pass, _|
        pass().then(|| checker::disown(Origin::Registered, Span::new(address, 1)));

    fn hipIpcGetMemHandle(handle: *mut IpcHandle, address: Pointer) -> Status = |_, pass, next| {
        let Some(buffer) = checker::lookup(address).filter(|it| it.live && it.user.contains(address))
        else {
            return pass();
        };
        // Some versions keep the offset in the handle and some drop it. The importer adds the front
        // redzone to whichever it gets.
        let status = next(handle, address - (buffer.user.start - buffer.block.start));
        // SAFETY: HIP has just written the handle.
        status.then(|| ipc::export(&buffer, unsafe { &(*handle).block }))
    };
    fn hipIpcOpenMemHandle(out: *mut Pointer, handle: IpcHandle, flags: u32) -> Status =
        // SAFETY: HIP has just written there.
        |call, pass, _| pass().then(|| import(call, unsafe { &mut *out }, &handle));
    fn hipIpcCloseMemHandle(address: Pointer) -> Status = |call, _, next| {
        let open = checker::lookup(address).filter(|it| it.origin == Origin::Imported);
        end(call, open.map_or(address, |it| it.user.start), IMPORT, next)
    };

    fn hipMemAddressReserve(out: *mut Pointer, size: u64, align: u64, hint: Pointer, flags: u64)
        -> Status = |call, pass, _| pass().then(|| {
            // SAFETY: HIP has just written there.
            let span = Span::new(unsafe { *out }, size);
            adopt(call, Origin::Reserved, span, |it| Foreign { family: RESERVATION, ..it });
        });
    fn hipMemAddressFree(address: Pointer, size: u64) -> Status =
        |call, _, next| end(call, address, RESERVATION, |base| next(base, size));
    fn hipMemMap(address: Pointer, size: u64, offset: u64, memory: Handle, flags: u64) -> Status =
        |call, pass, _| pass().then(|| adopt(call, Origin::Mapped, Span::new(address, size), |it| it));
    fn hipMemUnmap(address: Pointer, size: u64) -> Status =
        |call, pass, _| pass().then(|| checker::unmap(call, Span::new(address, size)));

    fn hipGetSymbolAddress(out: *mut Pointer, symbol: Pointer) -> Status =
        |call, pass, _| pass().then(|| _ = variable(call, symbol));
    fn hipModuleGetGlobal(out: *mut Pointer, size: *mut u64, module: Handle, name: *const c_char)
        -> Status = |call, pass, next| pass().then(|| {
            let mut span = Span::default();
            next(&raw mut span.start, &raw mut span.len, module, name)
                .then(|| adopt_variable(call, module, span));
        });
    fn hipModuleUnload(module: Handle) -> Status = |_, pass, _| {
        disown_variables(module);
        pass()
    };
    fn __hipUnregisterFatBinary(modules: Handle) -> () = |_, pass, _| {
        disown_variables(COMPILED_IN);
        pass()
    };
}

fn adopt(call: &Call, origin: Origin, span: Span, adjust: impl FnOnce(Foreign) -> Foreign) {
    let (heap, memory) = match origin {
        Origin::Registered => (Heap::Host, Memory::Host),
        _ => (Heap::Lasting, Memory::Device),
    };
    if let Ok(device) = device::attach_current(heap)
        && span.len > 0
    {
        checker::adopt(call, adjust(Foreign::new(device, memory, origin, span)));
    }
}

fn end(
    call: &Call,
    address: Pointer,
    family: Family,
    real: impl FnOnce(Pointer) -> Status,
) -> Status {
    let _ = device::attach_current(Heap::Lasting);
    let accepts = [family];
    let request = Free {
        timing: Timing::Deferred,
        ..Free::new(address, &accepts)
    };
    answer(checker::free(call, request, |base| real(base).result()))
}

fn import(call: &Call, address: &mut Pointer, handle: &IpcHandle) {
    let Some(whole) = query::allocation_at(*address) else {
        return;
    };
    let (user, block) = ipc::import(whole.start, &handle.block).unwrap_or((whole, whole));
    *address += user.start - block.start;
    adopt(call, Origin::Imported, user, |it| Foreign {
        family: IMPORT,
        block,
        ..it
    });
}

/// The variables that have been adopted, each with its module.
static VARIABLES: Lock<Vec<(Handle, Span)>> = Lock::new(Vec::new());
/// Stands for all the modules that are part of the program and its libraries. When one goes, the
/// variables of the others are adopted again as they are named.
const COMPILED_IN: Handle = 0;

/// The address on the current GPU of a `__device__` variable, whose bounds are then known.
pub fn variable(call: &Call, symbol: Pointer) -> Option<Pointer> {
    // SAFETY: HIP checks the symbol, and both pointers are to locals.
    let span = quietly(|| unsafe {
        let start = output(|out| hipGetSymbolAddress(out, symbol)).ok()?;
        Some(Span::new(
            start,
            output(|out| hipGetSymbolSize(out, symbol)).ok()?,
        ))
    })?;
    adopt_variable(call, COMPILED_IN, span);
    Some(span.start)
}

fn adopt_variable(call: &Call, module: Handle, span: Span) {
    if checker::lookup(span.start).is_none() {
        VARIABLES.lock().push((module, span));
        adopt(call, Origin::Global, span, |it| it);
    }
}

fn disown_variables(module: Handle) {
    let gone: Vec<_> = VARIABLES
        .lock()
        .extract_if(.., |it| it.0 == module)
        .collect();
    gone.into_iter()
        .for_each(|(_, span)| checker::disown(Origin::Global, span));
}
