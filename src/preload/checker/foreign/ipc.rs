//! Buffers shared between processes.
//!
//! A driver shares whole blocks, so the importer must learn where in one the buffer lies. The
//! exporter leaves that in a small file, readable by its user alone, for as long as the buffer
//! lives. Both sides name the file by a key: bytes that stand for the block in every process.
//!
//! An importer that does not read the note would take a front redzone for the buffer. So the program
//! gets a token in place of such a handle. Every driver refuses that, and the note has the handle.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use devsan_shadow::{Buffer, DeviceId, Family, Origin, Span};
use hashbrown::HashMap;

use crate::checker::{Call, Checker, Known, Refused};
use crate::sys::thread_id;

/// How a token starts. Where a handle starts with a descriptor, this is none.
const TOKEN: &[u8; 8] = b"\xff\xff\xff\x7fdsan";

/// The file of one export: five words, and then the driver's handle.
pub(in crate::checker) struct Note {
    path: PathBuf,
    contents: Vec<u8>,
}

impl Note {
    /// An importer sees all of it or none, however many threads export one buffer at once.
    fn write(&self) -> io::Result<()> {
        let draft = self.path.with_extension(thread_id().to_string());
        let _ = fs::remove_file(&draft);
        let mut file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&draft)?;
        let written = file
            .write_all(&self.contents)
            .and_then(|()| fs::rename(&draft, &self.path));
        written.inspect_err(|_| _ = fs::remove_file(&draft))
    }
}

/// Removes the files of these notes, so no lock may be held.
pub(in crate::checker) fn unpublish(notes: &[Note]) {
    notes
        .iter()
        .for_each(|note| _ = fs::remove_file(&note.path));
}

#[derive(Default)]
pub(in crate::checker) struct Exports {
    /// By the address of the buffer.
    notes: HashMap<u64, Vec<Note>>,
    has_tidied: bool,
}

impl Exports {
    pub fn withdraw(&mut self, address: u64) -> Vec<Note> {
        self.notes.remove(&address).unwrap_or_default()
    }

    pub fn withdraw_all(&mut self) -> Vec<Note> {
        self.notes.drain().flat_map(|(_, notes)| notes).collect()
    }

    fn has(&self, address: u64, path: &Path) -> bool {
        self.notes
            .get(&address)
            .is_some_and(|notes| notes.iter().any(|note| note.path == path))
    }
}

/// How an exporter has placed a buffer in its block.
#[derive(Clone, Copy)]
pub struct Layout {
    offset: u64,
    size: u64,
    pub block_len: u64,
}

impl Layout {
    /// `None` unless the exporter runs under devsan, as this user and with the same `/dev/shm`.
    pub fn of(key: &[u8]) -> Option<Self> {
        Some(Self::with_handle(key)?.0)
    }

    fn with_handle(key: &[u8]) -> Option<(Self, Vec<u8>)> {
        let ([_, offset, size, block_len, _], handle) = read(&path_of(key)).ok()?;
        let fits = Span::new(0, block_len).covers(Span::new(offset, size));
        fits.then_some((
            Self {
                offset,
                size,
                block_len,
            },
            handle,
        ))
    }

    /// What is left to assume when there is no note.
    pub fn unpadded(size: u64) -> Self {
        Self {
            offset: 0,
            size,
            block_len: size,
        }
    }
}

impl Checker {
    /// The driver has given a handle to the block of `buffer`. This makes it the one for the program.
    pub fn export_handle(&self, buffer: &Known, handle: &mut [u8]) -> Result<(), Refused> {
        let real = handle.to_vec();
        if buffer.offset() > 0 {
            self.sink.tell(
                "a buffer with a front redzone was exported, and only a process under devsan can import \
                 it; for any other, set front_redzone=0 here",
            );
            handle.fill(0);
            handle[..16].copy_from_slice([*TOKEN, hash(&real).to_le_bytes()].as_flattened());
        }
        self.export(buffer, handle, &real)
    }

    /// Leaves a note under `key`. If importers would need it and it cannot be written, the export fails.
    pub fn export(&self, buffer: &Known, key: &[u8], handle: &[u8]) -> Result<(), Refused> {
        let (Known { user, block, .. }, path) = (*buffer, path_of(key));
        // Some runtimes keep exported memory alive for its importers, so it must not be poisoned.
        self.share(user.start);
        let mut state = self.state();
        if state.exports.has(user.start, &path) {
            return Ok(());
        }
        let is_first = !std::mem::replace(&mut state.exports.has_tidied, true);
        drop(state);
        if is_first {
            remove_stale_notes();
        }
        let words = [
            std::process::id().into(),
            buffer.offset(),
            user.len,
            block.len,
            namespace(),
        ];
        let contents = [words.map(u64::to_le_bytes).as_flattened(), handle].concat();
        match self.publish(user.start, Note { path, contents }) {
            Err(error) if buffer.offset() > 0 => {
                self.warn(format_args!(
                    "an export fails, as importers cannot be told where its buffer starts ({}: {error}); \
                     use front_redzone=0",
                    folder().display()
                ));
                Err(Refused)
            }
            _ => Ok(()),
        }
    }

    /// Writes a note of the buffer at `address`.
    pub(in crate::checker) fn publish(&self, address: u64, note: Note) -> io::Result<()> {
        note.write()?;
        let exports = &mut self.state().exports;
        if !exports.has(address, &note.path) {
            exports.notes.entry(address).or_default().push(note);
        }
        Ok(())
    }

    /// Makes the program's handle the driver's again, and gives what its exporter has noted.
    pub fn resolve_handle(&self, handle: &mut [u8]) -> Option<Layout> {
        let noted = Layout::with_handle(handle).filter(|(_, real)| real.len() == handle.len());
        if noted.is_none() && handle.starts_with(TOKEN) {
            self.warn(
                "an import fails, as its exporter has freed the buffer or ended, or runs as another user \
                 or with another /dev/shm; in those two cases, the exporter needs front_redzone=0",
            );
        }
        let (layout, real) = noted?;
        handle.copy_from_slice(&real);
        Some(layout)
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
        let is_stale = |([exporter, .., theirs], _): ([u64; 5], _)| {
            theirs == namespace() && !is_running(exporter)
        };
        if ours && read(&entry.path()).is_ok_and(is_stale) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

fn read(path: &Path) -> io::Result<([u64; 5], Vec<u8>)> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let mut file = File::options().read(true).custom_flags(flags).open(path)?;
    if file.metadata()?.uid() != user() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let mut words = [[0; 8]; 5];
    file.read_exact(words.as_flattened_mut())?;
    let mut handle = Vec::new();
    file.read_to_end(&mut handle)?;
    Ok((words.map(u64::from_le_bytes), handle))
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
    folder().join(format!("{}{:016x}", prefix(), hash(key)))
}

/// FNV-1a, which unlike the standard hasher is the same in every build.
fn hash(bytes: &[u8]) -> u64 {
    let step = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step)
}

fn user() -> u32 {
    // SAFETY: `geteuid` takes no arguments and cannot fail.
    unsafe { libc::geteuid() }
}
