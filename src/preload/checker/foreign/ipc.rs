//! Buffers shared between processes.
//!
//! A driver shares whole blocks, so the importer must learn where in one the buffer lies. The
//! exporter leaves that in a small file, readable by its user alone, for as long as the buffer
//! lives. Both sides name the file by a key: bytes that stand for the block in every process.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use devsan_shadow::{Buffer, DeviceId, Family, Origin, Span};
use hashbrown::HashMap;

use crate::checker::{Call, Checker, Known};

/// The file of one export, which goes when this is dropped, and its key.
struct Note(PathBuf, Vec<u8>);

/// The notes of a buffer that is being freed.
pub(in crate::checker) struct Withdrawn(Vec<Note>);

impl Withdrawn {
    /// Removes the files, so no lock may be held. Returns their keys.
    pub fn unpublish(self) -> Vec<Vec<u8>> {
        self.0
            .into_iter()
            .map(|mut note| std::mem::take(&mut note.1))
            .collect()
    }
}

impl Drop for Note {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

#[derive(Default)]
pub(in crate::checker) struct Exports {
    /// By the address of the buffer.
    notes: HashMap<u64, Vec<Note>>,
    has_tidied: bool,
}

impl Exports {
    pub fn withdraw(&mut self, address: u64) -> Withdrawn {
        Withdrawn(self.notes.remove(&address).unwrap_or_default())
    }
}

/// How an exporter has placed a buffer in its block.
#[derive(Clone, Copy)]
pub struct Layout {
    offset: u64,
    size: u64,
    pub block_len: u64,
    /// No note said so.
    is_assumed: bool,
}

impl Layout {
    /// `None` unless the exporter runs under devsan, as this user and with the same `/dev/shm`.
    pub fn of(key: &[u8]) -> Option<Self> {
        let [_, offset, size, block_len, _] = read(&path_of(key)).ok()?;
        let fits = Span::new(0, block_len).covers(Span::new(offset, size));
        fits.then_some(Self {
            offset,
            size,
            block_len,
            is_assumed: false,
        })
    }

    /// What is left to assume when there is no note.
    pub fn unpadded(size: u64) -> Self {
        Self {
            offset: 0,
            size,
            block_len: size,
            is_assumed: true,
        }
    }
}

impl Checker {
    /// The program has been given a handle to the block of `buffer`.
    pub fn export(&self, buffer: &Known, key: &[u8]) {
        let Known { user, block, .. } = *buffer;
        // Some runtimes keep exported memory alive for its importers, so it must not be poisoned.
        self.share(user.start);
        if buffer.offset() > 0 {
            self.warn(
                "a buffer with a front redzone was exported; if a process that imports it does not run \
                 under devsan, this one needs front_redzone=0",
            );
        }
        let path = path_of(key);
        let mut state = self.state();
        if state
            .exports
            .notes
            .get(&user.start)
            .is_some_and(|notes| notes.iter().any(|note| note.0 == path))
        {
            return;
        }
        let is_first = !std::mem::replace(&mut state.exports.has_tidied, true);
        drop(state);
        if is_first {
            remove_stale_notes();
        }

        let numbers = [
            std::process::id().into(),
            buffer.offset(),
            user.len,
            block.len,
            namespace(),
        ];
        let _ = fs::remove_file(&path);
        let file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&path);
        match file.and_then(|mut file| file.write_all(numbers.map(u64::to_le_bytes).as_flattened()))
        {
            Ok(()) => self
                .state()
                .exports
                .notes
                .entry(user.start)
                .or_default()
                .push(Note(path, key.into())),
            Err(error) => self.warn(format_args!(
                "importers cannot be told where an exported buffer starts ({}: {error}); use \
                 front_redzone=0",
                folder().display()
            )),
        }
    }

    /// Writes the notes of the buffer at `address` again, if the driver has refused to free it.
    pub(in crate::checker) fn republish(&self, address: u64, keys: Vec<Vec<u8>>) {
        for key in keys {
            self.lookup(address)
                .filter(|known| known.live)
                .inspect(|known| self.export(known, &key));
        }
    }

    /// Records a block that the driver has imported at `base`. Returns how much further on the
    /// program's address is than the driver's.
    pub fn import(
        &self,
        call: &Call,
        device: DeviceId,
        family: Family,
        base: u64,
        layout: Layout,
    ) -> u64 {
        if layout.is_assumed {
            self.warn(
                "an imported buffer came with no note of where it starts; if its exporter runs under \
                 devsan as another user or in another container, that process needs front_redzone=0",
            );
        }
        let user = Span::new(base + layout.offset, layout.size);
        let mut record = Buffer::new(user, device, Origin::Imported, family, call.site());
        record.block = Span::new(base, layout.block_len);
        self.adopt_record(call, record);
        layout.offset
    }
}

/// Removes what killed processes have left.
fn remove_stale_notes() {
    let prefix = prefix();
    for entry in fs::read_dir(folder()).into_iter().flatten().flatten() {
        let ours = entry
            .file_name()
            .as_encoded_bytes()
            .starts_with(prefix.as_bytes());
        let is_stale =
            |[exporter, .., theirs]: [u64; 5]| theirs == namespace() && !is_running(exporter);
        if ours && read(&entry.path()).is_ok_and(is_stale) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

fn read(path: &Path) -> io::Result<[u64; 5]> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let mut file = File::options().read(true).custom_flags(flags).open(path)?;
    if file.metadata()?.uid() != user() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let mut words = [[0; 8]; 5];
    file.read_exact(words.as_flattened_mut())?;
    Ok(words.map(u64::from_le_bytes))
}

/// Where the number of a process means something.
fn namespace() -> u64 {
    fs::metadata("/proc/thread-self/ns/pid").map_or(0, |metadata| metadata.ino())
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
