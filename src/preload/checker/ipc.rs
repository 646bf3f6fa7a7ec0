//! Buffers shared between processes.
//!
//! A driver shares whole blocks, so the importer must learn where in one the buffer lies. The
//! exporter leaves that in a small file, readable by its user alone, for as long as the buffer
//! lives. Both sides name the file by a key: bytes that stand for the block in every process.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use devsan_shadow::Span;

use super::{Known, never_hold};
use crate::process::Lock;
use crate::report::sink;

/// The files of this process, each with the address of its buffer.
static PUBLISHED: Lock<Vec<(u64, PathBuf)>> = Lock::new(Vec::new());
static EVER_PUBLISHED: AtomicBool = AtomicBool::new(false);

/// The program has been given a handle to the block of `buffer`.
pub fn export(buffer: &Known, key: &[u8]) {
    let Known { user, block, .. } = *buffer;
    // Some runtimes keep exported memory alive for its importers, so it must not be poisoned.
    never_hold(user.start);
    // Their kernels are not announced here.
    super::before_unknown_launch();
    if user == block {
        return;
    }
    if user.start != block.start {
        sink::warn(
            "a buffer with a front redzone was exported; if a process that imports it does not run \
             under devsan, this one needs front_redzone=0",
        );
    }
    static SWEPT: Once = Once::new();
    SWEPT.call_once(sweep);

    let path = path_of(key);
    let entry = (user.start, path.clone());
    if PUBLISHED.lock().contains(&entry) {
        return;
    }
    let numbers = [
        std::process::id().into(),
        user.start - block.start,
        user.len,
        block.len,
    ];
    let _ = fs::remove_file(&path);
    let file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&path);
    match file.and_then(|mut file| file.write_all(numbers.map(u64::to_le_bytes).as_flattened())) {
        Ok(()) => {
            EVER_PUBLISHED.store(true, Relaxed);
            PUBLISHED.lock().push(entry);
        }
        Err(error) => sink::warn(format_args!(
            "importers cannot be told where an exported buffer starts ({}: {error}); use \
             front_redzone=0",
            folder().display()
        )),
    }
}

/// The buffer and the block of an import that the driver put at `base`, if its exporter padded it.
pub fn import(base: u64, key: &[u8]) -> Option<(Span, Span)> {
    let [exporter, front, size, block] = read(&path_of(key)).ok()?;
    let (user, block) = (
        Span::new(base.checked_add(front)?, size),
        Span::new(base, block),
    );
    (is_running(exporter) && block.covers(user)).then_some((user, block))
}

pub(super) fn withdraw(address: u64) {
    withdraw_if(|of| of == address);
}

pub(super) fn withdraw_all() {
    withdraw_if(|_| true);
}

fn withdraw_if(chosen: impl Fn(u64) -> bool) {
    if EVER_PUBLISHED.load(Relaxed) {
        let gone: Vec<_> = PUBLISHED
            .lock()
            .extract_if(.., |entry| chosen(entry.0))
            .collect();
        gone.iter()
            .for_each(|(_, path)| drop(fs::remove_file(path)));
    }
}

pub(super) fn forked() {
    PUBLISHED.lock().clear();
}

/// Removes what killed processes have left.
fn sweep() {
    let prefix = prefix();
    for entry in fs::read_dir(folder()).into_iter().flatten().flatten() {
        let ours = entry
            .file_name()
            .as_encoded_bytes()
            .starts_with(prefix.as_bytes());
        if ours && read(&entry.path()).is_ok_and(|[exporter, ..]| !is_running(exporter)) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

fn read(path: &Path) -> io::Result<[u64; 4]> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let mut file = File::options().read(true).custom_flags(flags).open(path)?;
    if file.metadata()?.uid() != user() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let mut words = [[0; 8]; 4];
    file.read_exact(words.as_flattened_mut())?;
    Ok(words.map(u64::from_le_bytes))
}

fn is_running(process: u64) -> bool {
    Path::new("/proc").join(process.to_string()).exists()
}

/// Not `TMPDIR`, on which exporter and importer may disagree.
fn folder() -> &'static Path {
    Some(Path::new("/dev/shm"))
        .filter(|shm| shm.is_dir())
        .unwrap_or(Path::new("/tmp"))
}

fn prefix() -> String {
    format!("devsan-ipc-{}-", user())
}

fn path_of(key: &[u8]) -> PathBuf {
    // FNV-1a, which unlike the standard hasher is the same in every build.
    let step = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    folder().join(format!(
        "{}{:016x}",
        prefix(),
        key.iter().fold(0xcbf2_9ce4_8422_2325, step)
    ))
}

fn user() -> u32 {
    // SAFETY: `geteuid` takes no arguments and cannot fail.
    unsafe { libc::geteuid() }
}
