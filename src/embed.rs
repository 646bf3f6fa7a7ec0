//! The copy of `libdevsan.so` that this crate carries, and how it gets onto a disk.

use std::env;
use std::ffi::CString;
use std::fmt::Write as _;
use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Write as _};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use devsan_common::report::record::unique_name;

static LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libdevsan.so"));

/// Each build has a folder of its own, so a file never changes under a running program.
const BUILD: &str = concat!(
    env!("CARGO_PKG_VERSION"),
    "-",
    env!("DEVSAN_LIBRARY_DIGEST")
);

/// Returns the absolute path of `libdevsan.so`, unpacking it first if need be.
///
/// The error lists each folder that was tried, and names the cure.
pub(crate) fn library_path() -> io::Result<PathBuf> {
    let mut tried = String::new();
    for root in roots() {
        match unpack_under(&root) {
            Ok(library) => return Ok(library),
            Err(why) => _ = write!(tried, "\n  {}: {why}", root.display()),
        }
    }
    Err(io::Error::other(format!(
        "cannot unpack libdevsan.so:{tried}\n\
         Set DEVSAN_CACHE_DIR to a folder of your own on a file system that lets programs run."
    )))
}

/// Where to unpack, best first: the home folder lasts, and a cluster's hosts share it.
fn roots() -> Vec<PathBuf> {
    let folder = |name| {
        env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    if let Some(chosen) = folder("DEVSAN_CACHE_DIR") {
        return vec![std::path::absolute(&chosen).unwrap_or(chosen)];
    }
    let cache = folder("XDG_CACHE_HOME").or_else(|| Some(folder("HOME")?.join(".cache")));
    let own = [cache, folder("XDG_RUNTIME_DIR")].into_iter().flatten();
    own.map(|folder| folder.join("devsan"))
        .chain(temporary_folders().map(|folder| folder.join(format!("devsan-{}", user()))))
        .filter(|root| root.is_absolute())
        .collect()
}

/// The folders that all users may write to, best first.
pub(crate) fn temporary_folders() -> [PathBuf; 4] {
    [
        env::temp_dir(),
        "/tmp".into(),
        "/var/tmp".into(),
        "/dev/shm".into(),
    ]
}

fn unpack_under(root: &Path) -> io::Result<PathBuf> {
    if root
        .as_os_str()
        .as_bytes()
        .iter()
        .any(|byte| b" :$".contains(byte))
    {
        return Err(io::Error::other(
            "LD_PRELOAD cannot hold a space, a colon or a dollar sign",
        ));
    }
    make_private(root)?;
    if forbids_programs(root)? {
        return Err(io::Error::other("mounted noexec"));
    }
    let folder = root.join(BUILD);
    make_private(&folder)?;
    let library = folder.join("libdevsan.so");
    install(&library, LIBRARY)?;
    Ok(library)
}

/// Gives `path` these contents. Concurrent callers and readers see all of it or none.
pub(crate) fn install(path: &Path, contents: &[u8]) -> io::Result<()> {
    if fs::metadata(path).is_ok_and(|file| file.len() == contents.len() as u64) {
        return Ok(());
    }
    // The write would be the end of the process.
    if contents.len() as u64 > file_size_limit() {
        return Err(io::Error::other(format!(
            "it has {} KiB, which is more than `ulimit -f` allows",
            contents.len() >> 10
        )));
    }
    make_parent(path)?;
    let draft = path.with_added_extension(unique_name());
    let written = OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(0o500)
        .open(&draft)
        .and_then(|mut file| file.write_all(contents).and_then(|()| file.sync_data()))
        .and_then(|()| fs::rename(&draft, path));
    written.inspect_err(|_| _ = fs::remove_file(&draft))
}

pub(crate) fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// Creates `folder` if it is missing, and makes sure that no other user can put code in it.
fn make_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)?;
    let (name, target) = (fs::symlink_metadata(folder)?, fs::metadata(folder)?);
    if name.uid() != user() || target.uid() != user() {
        Err(io::Error::other("belongs to another user"))
    } else if target.mode() & 0o022 != 0 {
        Err(io::Error::other("other users can write to it"))
    } else {
        Ok(())
    }
}

fn forbids_programs(folder: &Path) -> io::Result<bool> {
    let folder = CString::new(folder.as_os_str().as_bytes())?;
    let mut status = MaybeUninit::uninit();
    // SAFETY: the path is a C string, and `status` is read only after the call has filled it.
    unsafe {
        if libc::statvfs(folder.as_ptr(), status.as_mut_ptr()) != 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(status.assume_init().f_flag & libc::ST_NOEXEC != 0)
    }
}

fn file_size_limit() -> u64 {
    let mut limit = libc::rlimit {
        rlim_cur: u64::MAX,
        rlim_max: 0,
    };
    // SAFETY: it fills in the structure.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &raw mut limit) };
    limit.rlim_cur
}

fn user() -> libc::uid_t {
    // SAFETY: `geteuid` has no preconditions and cannot fail.
    unsafe { libc::geteuid() }
}
