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
use crate::checker::{Call, Code, Free, Known, View};
use crate::process::checker;
use crate::sys::{Lock, Map, Out, map};

const FAMILY: Family = Family(&"zeMemCloseIpcHandle");

calls! { pub static CALLS, exported = true;
    Twice fn zeMemGetIpcHandle(context: Handle, address: u64, out: Out<IpcHandle>) =
        |_, _, next| export(address, out, |address| next(context, address, out));
    Twice fn zeMemGetIpcHandleWithProperties(context: Handle, address: u64, properties: Opaque, out: Out<IpcHandle>) =
        |_, _, next| export(address, out, |address| next(context, address, properties, out));
    After fn zeMemOpenIpcHandle(context: Handle, gpu: Handle, handle: IpcHandle, flags: u32, out: Out<u64>) =
        |call, pass, _| pass().on_success(|| import(call, (context, gpu), handle, out));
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
    real(address - buffer.offset()).on_success(|| {
        let Some(handle) = out.get() else { return };
        handle.key().inspect(|key| checker().export(&buffer, key));
        if handle.names_this_process() {
            checker().export(&buffer, &handle.bytes);
            let file = key_of(handle.fd(), 0);
            OWN.lock().extend(file.map(|file| (handle.fd(), file)));
        }
    })
}

pub fn export_fd(buffer: &Known, fd: i32) {
    if let Some(file) = key_of(fd, 0) {
        checker().export(buffer, &file);
    }
}

/// After the driver has stored the address of an imported block in `out`.
pub fn import(call: &Call, (context, gpu): (Handle, Handle), handle: IpcHandle, out: Out<u64>) {
    let is_own =
        key_of(handle.fd(), 0).is_some_and(|file| OWN.lock().get(&handle.fd()) == Some(&file));
    let file = handle.key().filter(|_| !is_own);
    let keys = [Some(&handle.bytes[..]), file.as_ref().map(|file| &file[..])];
    out.set(adopt(
        call,
        (context, device::attach(context, gpu)),
        FAMILY,
        out.value(),
        keys,
    ));
}

/// For an allocation call that imported a descriptor. Returns the address for the program.
pub fn import_fd(call: &Call, context: Handle, device: DeviceId, base: u64, fd: i32) -> u64 {
    adopt(
        call,
        (context, device),
        memory::FAMILY,
        base,
        [key_of(fd, 0).as_ref().map(|file| &file[..])],
    )
}

fn adopt<const N: usize>(
    call: &Call,
    (context, device): (Handle, DeviceId),
    family: Family,
    base: u64,
    keys: [Option<&[u8]>; N],
) -> u64 {
    let unpadded = || {
        query::allocation_at(context, base)
            .filter(|it| it.start == base)
            .map(|it| Layout::unpadded(it.len))
    };
    let layout = keys
        .into_iter()
        .flatten()
        .find_map(Layout::of)
        .or_else(unpadded);
    base + layout.map_or(0, |layout| {
        checker().import(call, device, family, base, layout)
    })
}
