//! Buffers that other processes import, by an IPC handle or a file descriptor.
//!
//! Intel's handles start with a descriptor. Older drivers leave it to the program to send that over
//! a socket, after which it has another number, so the block's key is the file's identity. Newer
//! ones add the exporter's process id and fetch the descriptor themselves; then the key is the
//! handle as it is. The buffers of one of the driver's pools share a file, and differ in the offset
//! that follows the descriptor.

use devsan_shadow::{DeviceId, Family};

use super::abi::{self, Handle, IpcHandle, Opaque, Status};
use super::calls::calls;
use super::{device, memory, query};
use crate::checker::ipc::Layout;
use crate::checker::{Call, Code, Free, Known, Refused, View, unless_refused};
use crate::process::checker;
use crate::report::sink;
use crate::sys::{Lock, Map, Out, map};

const FAMILY: Family = Family(&"zeMemCloseIpcHandle");

calls! { pub static CALLS, exported = true;
    Twice fn zeMemGetIpcHandle(context: Handle, address: u64, out: Out<IpcHandle>) =
        |_, _, next| export(address, out, |address| next(context, address, out));
    Twice fn zeMemGetIpcHandleWithProperties(context: Handle, address: u64, properties: Opaque, out: Out<IpcHandle>) =
        |_, _, next| export(address, out, |address| next(context, address, properties, out));
    Twice fn zeMemOpenIpcHandle(context: Handle, gpu: Handle, handle: IpcHandle, flags: u32, out: Out<u64>) =
        |call, _, next| import(call, (context, gpu), handle, out, |handle| next(context, gpu, handle, flags, out));
    Before fn zeMemCloseIpcHandle(context: Handle, address: u64) = |call, _, next| {
        // A driver may hand two contexts the same import, so the context is not checked.
        checker().free(call, Free::new(address, &[FAMILY]), |base| next(context, base))
    };
}

/// A file's device and inode, and an offset in it.
type FileKey = [u8; 24];

/// This process's own exports under a newer driver, by descriptor. A handle from elsewhere may
/// well start with the same number.
static OWN: Lock<Map<i32, FileKey>> = Lock::new(map());

fn key_of(fd: i32, offset: u64) -> Option<FileKey> {
    let mut stat = std::mem::MaybeUninit::<libc::stat>::uninit();
    // SAFETY: `fstat` takes any number, and fills `stat` if it succeeds.
    let stat = unsafe { (libc::fstat(fd, stat.as_mut_ptr()) == 0).then(|| stat.assume_init()) }?;
    [stat.st_dev, stat.st_ino, offset]
        .map(u64::to_le_bytes)
        .as_flattened()
        .try_into()
        .ok()
}

impl IpcHandle {
    fn fd(&self) -> i32 {
        i32::from_le_bytes(self.bytes.as_chunks().0[0])
    }

    fn key(&self) -> Option<FileKey> {
        key_of(self.fd(), u64::from_le_bytes(self.bytes.as_chunks().0[1]))
    }

    fn names_this_process(&self) -> bool {
        self.bytes.as_chunks().0[1..].contains(&std::process::id().to_le_bytes())
    }
}

pub fn export(address: u64, out: Out<IpcHandle>, real: impl FnOnce(u64) -> Status) -> Status {
    let view = checker().view(address);
    let View::Buffer(buffer) = view else {
        return view.query(address, real, drop);
    };
    if checker().refuses_export(address) {
        return Status(abi::UNSUPPORTED_FEATURE);
    }
    // The handle is to be the block's, also with a driver that would note an offset in it.
    let status = real(address - buffer.offset());
    let Some(mut handle) = out.get().filter(|_| status.is_ok()) else {
        return status;
    };
    let noted = match handle.names_this_process() {
        true => export_opaque(&buffer, &mut handle),
        false => export_file(&buffer, handle.key()),
    };
    unless_refused(noted, || status).on_success(|| out.set(handle))
}

fn export_opaque(buffer: &Known, handle: &mut IpcHandle) -> Result<(), Refused> {
    OWN.lock()
        .extend(key_of(handle.fd(), 0).map(|file| (handle.fd(), file)));
    // The program may yet pass the descriptor on itself, as it would with an older driver.
    handle
        .key()
        .map_or(Ok(()), |file| checker().export(buffer, &file, &[]))?;
    // The tracing layer's epilogue sees the handle that the driver was given.
    checker().export(buffer, &handle.bytes, &handle.bytes)?;
    checker().export_handle(buffer, &mut handle.bytes)
}

pub fn export_fd(buffer: &Known, fd: i32) -> Result<(), Refused> {
    export_file(buffer, key_of(fd, 0))
}

fn export_file(buffer: &Known, file: Option<FileKey>) -> Result<(), Refused> {
    if buffer.offset() > 0 {
        sink::warn(
            "the descriptor of a buffer with a front redzone was exported; unless every importer runs \
             under devsan, this process needs front_redzone=0",
        );
    }
    file.map_or(Ok(()), |file| checker().export(buffer, &file, &[]))
}

/// `real` stores the address of the imported block in `out`.
pub fn import(
    call: &Call,
    (context, gpu): (Handle, Handle),
    mut handle: IpcHandle,
    out: Out<u64>,
    real: impl FnOnce(IpcHandle) -> Status,
) -> Status {
    let layout = checker().resolve_handle(&mut handle.bytes);
    real(handle).on_success(|| {
        let is_own = |file| OWN.lock().get(&handle.fd()) == Some(&file);
        let by_file = || {
            Layout::of(
                &handle
                    .key()
                    .filter(|_| !key_of(handle.fd(), 0).is_some_and(is_own))?,
            )
        };
        let place = (context, device::attach(context, gpu));
        out.set(adopt(
            call,
            place,
            FAMILY,
            out.value(),
            layout.or_else(by_file),
        ));
    })
}

/// For an allocation call that imported a descriptor. Returns the address for the program.
pub fn import_fd(call: &Call, context: Handle, device: DeviceId, base: u64, fd: i32) -> u64 {
    let layout = key_of(fd, 0).and_then(|file| Layout::of(&file));
    adopt(call, (context, device), memory::FAMILY, base, layout)
}

fn adopt(
    call: &Call,
    (context, device): (Handle, DeviceId),
    family: Family,
    base: u64,
    layout: Option<Layout>,
) -> u64 {
    let unpadded = || {
        let block = query::allocation_at(context, base).filter(|block| block.start == base)?;
        Some(Layout::unpadded(block.len))
    };
    let import = |layout| checker().import(call, device, family, base, layout);
    base + layout.or_else(unpadded).map_or(0, import)
}
