//! Writing from inside someone else's process.
//!
//! No descriptor is kept: a program may close any of them, and reuse its number for its own data.

use std::fs::{self, OpenOptions};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, RawFd};
use std::path::Path;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::options::{self, Color};
use devsan_common::report::text::Style;

/// The identity of the file that the program means by its standard error, or 0 if it has none.
static STDERR: AtomicU64 = AtomicU64::new(0);

/// Takes what is open as descriptor 2 now for the program's standard error. This is safe in a
/// signal handler.
pub fn follow_stderr() {
    STDERR.store(identity(libc::STDERR_FILENO).unwrap_or(0), Relaxed);
}

fn identity(fd: RawFd) -> Option<u64> {
    let mut status = MaybeUninit::<libc::stat>::uninit();
    // SAFETY: `fstat` takes any number, and fills `status` if it succeeds.
    let status =
        unsafe { (libc::fstat(fd, status.as_mut_ptr()) == 0).then(|| status.assume_init()) }?;
    Some(BuildHasherDefault::<DefaultHasher>::new().hash_one((status.st_dev, status.st_ino)))
}

/// Shows the user what `render` makes: in the log if there is one, else on standard error.
pub(super) fn print(render: impl Fn(Style) -> String) {
    let options = options::get();
    let mut text = String::new();
    if let Some(log) = &options.log_path {
        let log = log.with_added_extension(std::process::id().to_string());
        let style = Style {
            color: options.color == Color::Always,
            ..Style::uncolored(options)
        };
        let Err(why) = append(&log, render(style).as_bytes()) else {
            return;
        };
        text = Style::PLAIN.warning(
            std::process::id(),
            &format!("cannot write {}: {why}", log.display()),
        );
    }
    // Once standard error is closed, any file that the program opens may get its number.
    if identity(libc::STDERR_FILENO) == Some(STDERR.load(Relaxed)) {
        text += &render(Style::choose(options, &io::stderr()));
        // There is nowhere left to say that this failed.
        let _ = write_all(libc::STDERR_FILENO, text.as_bytes());
    }
}

/// Makes the file's folder only if an option names it. A launcher's own is missing when that has
/// ended or is on another host, and then nobody would read the file.
pub(super) fn append(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let options = options::get();
    let named = [
        options.report_dir.as_deref(),
        options.log_path.as_deref().and_then(Path::parent),
    ];
    let open = || OpenOptions::new().append(true).create(true).open(path);
    let file = open().or_else(|why| match path.parent() {
        Some(folder) if why.kind() == io::ErrorKind::NotFound && named.contains(&Some(folder)) => {
            fs::create_dir_all(folder).and_then(|()| open())
        }
        _ => Err(why),
    })?;
    write_all(file.as_raw_fd(), bytes)
}

/// Goes around the standard library's streams, whose locks a forked child may find taken.
fn write_all(fd: RawFd, mut bytes: &[u8]) -> io::Result<()> {
    without_fatal_signals(|| {
        while !bytes.is_empty() {
            // SAFETY: the pointer and the length are those of a live slice.
            let written = unsafe { libc::write(fd, bytes.as_ptr().cast(), bytes.len()) };
            match usize::try_from(written).map_err(|_| io::Error::last_os_error()) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(written) => bytes = &bytes[written..],
                Err(why) if why.kind() == io::ErrorKind::Interrupted => {}
                Err(why) if why.kind() == io::ErrorKind::WouldBlock && has_room_soon(fd) => {}
                Err(why) => return Err(why),
            }
        }
        Ok(())
    })
}

fn has_room_soon(fd: RawFd) -> bool {
    let mut request = libc::pollfd {
        fd,
        events: libc::POLLOUT,
        revents: 0,
    };
    // SAFETY: the array of one request outlives the call.
    unsafe { libc::poll(&raw mut request, 1, 1000) != 0 }
}

/// A broken pipe or a file size limit must fail our write, not kill the program.
fn without_fatal_signals(write: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    let (mut fatal, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let (fatal, before) = (fatal.as_mut_ptr(), before.as_mut_ptr());
    // SAFETY: both sets are filled before they are read, and the thread's mask is put back.
    unsafe {
        libc::sigemptyset(fatal);
        libc::sigaddset(fatal, libc::SIGPIPE);
        libc::sigaddset(fatal, libc::SIGXFSZ);
        libc::pthread_sigmask(libc::SIG_BLOCK, fatal, before);
        let result = write();
        if let Err(Some(libc::EPIPE | libc::EFBIG)) =
            result.as_ref().map_err(io::Error::raw_os_error)
        {
            libc::sigtimedwait(
                fatal,
                ptr::null_mut(),
                &libc::timespec {
                    tv_sec: 0,
                    tv_nsec: 0,
                },
            );
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, before, ptr::null_mut());
        result
    }
}
