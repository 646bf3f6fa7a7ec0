//! The driver's small core dump, which tells which kernel faulted, and where.
//!
//! It is asked for only under `trace_faults`, because it changes what the driver answers. Unless the
//! process is to abort, the wait that should have failed succeeds, and so does every call for some
//! 200 ms. So no success of a wait is believed while there is a dump. That dump is whole by then,
//! unless the fault was a store whose thread had already ended: then nothing tells before the next wait.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;
use std::sync::atomic::{
    AtomicBool,
    Ordering::{Relaxed, SeqCst},
};
use std::time::Duration;

use devsan_shadow::{Culprit, DeviceId};
use parking_lot::{Mutex, MutexGuard};

use super::abi::*;
use super::context::Context;
use super::stream::cuStreamQuery;
use super::{DRIVER, dump_tables};
use crate::checker::Code;
use crate::options;
use crate::process::hook::hooks;
use crate::report::sink;
use crate::runtime::cuda_like::Dialect;
use crate::sys::library::imports;
use crate::sys::{Backoff, with_large_stack};

/// No memory of any kind, and no abort. With the constant banks, driver 580 leaves no readable dump.
const FLAGS: u32 = COREDUMP_SKIP_NONRELOCATED_ELF_IMAGES
    | COREDUMP_SKIP_GLOBAL_MEMORY
    | COREDUMP_SKIP_SHARED_MEMORY
    | COREDUMP_SKIP_LOCAL_MEMORY
    | COREDUMP_SKIP_CONSTBANK_MEMORY
    | COREDUMP_SKIP_ABORT;
/// How long the driver may take to own up to a fault that it has dumped.
const DUMP_TIMEOUT: Duration = Duration::from_secs(10);

/// Set once it is decided whether dumps are devsan's.
static DUMPS: OnceLock<Option<Dumps>> = OnceLock::new();

struct Dumps {
    /// In memory, so that nothing is left behind.
    file: File,
    /// Where the driver would have written them.
    usual_path: [u8; 1024],
    is_withdrawn: AtomicBool,
    latest: Mutex<Latest>,
}

#[derive(Default)]
struct Latest {
    culprit: Option<Culprit>,
    /// What the driver would have told with no dump, if it tells something else.
    usual_error: Option<Status>,
    /// The contexts that have owned up to this dump or an earlier one.
    dead: Vec<DeviceId>,
}

/// Whether a dump has been seen, and has perhaps been taken out of the file since.
static HAS_DUMPED: AtomicBool = AtomicBool::new(false);

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuCoredumpSetAttribute | cuCoredumpSetAttributeGlobal(name: u32, value: Pointer, size: Pointer) -> Status =
        |_, pass, _| {
            withdraw();
            pass()
        };
}

imports! { in DRIVER;
    fn cuCoredumpGetAttributeGlobal(name: u32, value: *mut u8, size: &mut usize) -> Status;
}

fn set<T: ?Sized>(name: u32, value: &T) -> Result<(), Status> {
    let (mut size, value) = (size_of_val(value), std::ptr::from_ref(value).cast::<u8>());
    // SAFETY: the driver reads no more than `size` bytes.
    unsafe { cuCoredumpSetAttributeGlobal(name, value as Pointer, &raw mut size as Pointer) }
        .result()
}

/// Comes before each context is made with these flags. Only later contexts heed the settings.
pub fn prepare(context_flags: u32) {
    if context_flags & (CTX_COREDUMP_ENABLE | CTX_USER_COREDUMP_ENABLE) != 0 {
        return withdraw();
    }
    DUMPS.get_or_init(|| {
        let is_users = |name: &str| name.starts_with("CUDA_") && name.contains("COREDUMP");
        let is_taken = || std::env::vars_os().any(|(name, _)| name.to_str().is_some_and(is_users));
        (options::get().trace_faults && !is_taken()).then(Dumps::request)?
    });
}

/// The program wants dumps of its own.
fn withdraw() {
    if let Some(dumps) = DUMPS.get_or_init(|| None) {
        dumps.withdraw();
    }
}

fn ours() -> Option<&'static Dumps> {
    DUMPS.get()?.as_ref()
}

impl Dumps {
    fn request() -> Option<Self> {
        // SAFETY: the name is a C string, and a new descriptor has no other owner.
        let file = unsafe {
            let fd = libc::memfd_create(c"devsan-core-dump".as_ptr(), libc::MFD_CLOEXEC);
            (fd >= 0).then(|| File::from_raw_fd(fd))?
        };
        let path = CString::new(format!("/proc/thread-self/fd/{}", file.as_raw_fd())).ok()?;
        let mut usual_path = [0; _];
        let mut room = usual_path.len() - 1;
        // SAFETY: there is room for so many bytes.
        unsafe { cuCoredumpGetAttributeGlobal(COREDUMP_FILE, usual_path.as_mut_ptr(), &mut room) };
        let dumps = Self {
            file,
            usual_path,
            is_withdrawn: AtomicBool::new(false),
            latest: Mutex::default(),
        };
        let requested = set(COREDUMP_GENERATION_FLAGS, &FLAGS)
            .and_then(|()| set(COREDUMP_FILE, path.as_bytes_with_nul()))
            .and_then(|()| set(COREDUMP_ENABLE_ON_EXCEPTION, &true));
        if let Err(Status(code)) = requested {
            sink::note(format_args!(
                "the driver makes no small core dump (error {code}), so a fault is not traced to one kernel"
            ));
            dumps.withdraw();
        }
        requested.ok().map(|()| dumps)
    }

    /// Puts the driver's defaults back. Contexts that exist may still write to the file.
    fn withdraw(&self) {
        if !self.is_withdrawn.swap(true, Relaxed) {
            let _ = set(COREDUMP_ENABLE_ON_EXCEPTION, &false);
            let _ = set(COREDUMP_GENERATION_FLAGS, &COREDUMP_DEFAULT_FLAGS);
            let _ = set(
                COREDUMP_FILE,
                self.usual_path
                    .split_inclusive(|&byte| byte == 0)
                    .next()
                    .unwrap_or_default(),
            );
        }
    }

    fn len(&self) -> u64 {
        self.file.metadata().map_or(0, |metadata| metadata.len())
    }

    /// Takes a new dump out of the file, if there is one, once the driver has owned up to it.
    #[cold]
    fn latest(&self) -> MutexGuard<'_, Latest> {
        let mut latest = self.latest.lock();
        if self.len() > 0 {
            HAS_DUMPED.store(true, SeqCst);
            let dead = await_death(&latest.dead);
            latest.dead.extend(dead);
            let mut dump = vec![0; self.len() as usize];
            let read = self
                .file
                .read_exact_at(&mut dump, 0)
                .and_then(|()| self.file.set_len(0));
            let exception = read
                .ok()
                .and_then(|()| with_large_stack(|| dump_tables::exception(&dump)));
            latest.usual_error = exception
                .as_ref()
                .and_then(|exception| match exception.kind {
                    Some(dump_tables::ASSERTION) => Some(ERROR_ASSERT),
                    Some(_) => None,
                    // A trap is no exception, and its kernel runs on into some other error.
                    None => Some(ERROR_LAUNCH_FAILED),
                });
            latest.culprit = exception.and_then(|exception| exception.culprit);
        }
        latest
    }
}

/// Waits for a context that is not known to be dead to say that it is.
fn await_death(known: &[DeviceId]) -> Option<DeviceId> {
    let is_dead = |context: &Context| {
        // SAFETY: every context has this stream.
        let status = context
            .shared
            .enter(|| unsafe { cuStreamQuery(STREAM_LEGACY) });
        status.is_ok_and(Status::is_fatal)
    };
    let mut dead = None;
    Backoff::until(DUMP_TIMEOUT, || {
        let mut others = Context::all();
        others.retain(|context| !known.contains(&context.device));
        dead = others
            .iter()
            .find(|context| is_dead(context))
            .map(|context| context.device);
        dead.is_some() || others.is_empty()
    });
    dead
}

/// What a wait or a query would have returned with no dump. `ask_again` is a query of the same thing.
#[inline]
pub fn awaited(status: Status, ask_again: impl FnOnce() -> Status) -> Status {
    // In this order, as another thread sets the flag before it empties the file.
    let has_dumped =
        |dumps: &&Dumps| status.is_ok() && (dumps.len() > 0 || HAS_DUMPED.load(SeqCst));
    let Some(dumps) = ours().filter(has_dumped) else {
        return status;
    };
    drop(dumps.latest());
    Some(Status::apart_from_captures(ask_again))
        .filter(|again| again.is_fatal())
        .unwrap_or(status)
}

/// Gives the [true status](awaited) of a wait for a stream, or with the legacy stream for its whole context.
#[inline]
pub fn awaited_stream(status: Status, stream: Handle) -> Status {
    // SAFETY: the stream has just been waited for.
    awaited(status, || unsafe { cuStreamQuery(stream) })
}

/// After a dump, the driver has other errors for a failed assertion and for a trap.
pub fn usual_error() -> Option<Status> {
    ours()?.latest().usual_error
}

/// Who is to blame for the fault that the driver has just told of.
pub fn culprit() -> Option<Culprit> {
    ours()?.latest().culprit.take()
}
