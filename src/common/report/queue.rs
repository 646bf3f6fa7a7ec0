//! A second way for records to reach a launcher, beside their files.
//!
//! It is a System V message queue, because sending to one takes no disk, no path and no descriptor.
//! Any user may send, so each message carries the launcher's name, which only its processes know.

use std::collections::HashMap;
use std::ffi::c_int;
use std::io;
use std::mem::zeroed;
use std::path::Path;
use std::time::{Duration, Instant};

/// A longer line goes in pieces.
const PIECE: usize = 2048;
/// How long a full queue may hold up a process. Its launcher may have been stopped.
const SEND_TIMEOUT: Duration = Duration::from_secs(2);
const MODE: c_int = 0o622;
/// The queue's capacity. No other program would pick it, so it marks a queue as devsan's.
const CAPACITY: u64 = 16_381;

/// The random part of a launcher's file names.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Address(u64);

#[repr(C)]
struct Message {
    /// The same for all the pieces of one line. It must be positive.
    line: i64,
    address: u64,
    text: [u8; PIECE],
}

impl Address {
    /// `prefix` is a line of [`LAUNCHERS`](super::record::LAUNCHERS).
    pub fn of(prefix: &Path) -> Option<Self> {
        let name = prefix.file_name()?.to_str()?.strip_prefix("devsan-")?;
        u64::from_str_radix(name, 16).ok().map(Self)
    }

    /// Never 0, which asks for a private queue.
    fn key(self) -> libc::key_t {
        self.0 as libc::key_t | 1
    }

    /// Sends one line, which no other that is under way shares its `id` with. This is safe after `vfork`.
    pub fn send(self, id: u64, line: &[u8]) -> io::Result<()> {
        // SAFETY: it takes two integers.
        let queue = checked(unsafe { libc::msgget(self.key(), 0) })?;
        let mut pieces = line.chunks(PIECE);
        pieces.try_for_each(|piece| self.send_piece(queue, id, piece))
    }

    fn send_piece(self, queue: c_int, id: u64, piece: &[u8]) -> io::Result<()> {
        let mut message = Message {
            line: (id >> 1).max(1).cast_signed(),
            address: self.0,
            text: [0; PIECE],
        };
        message.text[..piece.len()].copy_from_slice(piece);
        let (len, began) = (size_of::<u64>() + piece.len(), Instant::now());
        loop {
            // SAFETY: the message has `len` bytes after its first word.
            let sent =
                unsafe { libc::msgsnd(queue, (&raw const message).cast(), len, libc::IPC_NOWAIT) };
            match checked(sent) {
                Err(why)
                    if why.kind() == io::ErrorKind::WouldBlock
                        && began.elapsed() < SEND_TIMEOUT =>
                {
                    std::thread::sleep(Duration::from_micros(50))
                }
                sent => return sent.map(drop),
            }
        }
    }
}

/// The launcher's end. The queue is removed when this is dropped.
pub struct Queue {
    id: c_int,
    address: Address,
}

impl Queue {
    pub fn create(address: Address) -> io::Result<Self> {
        remove_abandoned();
        // SAFETY: it takes two integers.
        let id = checked(unsafe {
            libc::msgget(address.key(), libc::IPC_CREAT | libc::IPC_EXCL | MODE)
        })?;
        let queue = Self { id, address };
        let mut status = status_of(id)?;
        status.msg_qbytes = CAPACITY;
        // SAFETY: the structure outlives the call. If the system allows less, the queue just has no mark.
        unsafe { libc::msgctl(id, libc::IPC_SET, &raw mut status) };
        // The kernel notes who received last, which is all that ties a queue to a process.
        queue.finish()?;
        queue.receive(|_| {});
        Ok(queue)
    }

    /// Hands over each whole line, until it comes to the mark that [`finish`](Self::finish) leaves.
    pub fn receive(&self, mut deliver: impl FnMut(&[u8])) {
        let mut unfinished = HashMap::<i64, Vec<u8>>::new();
        let mut message = Message {
            line: 0,
            address: 0,
            text: [0; PIECE],
        };
        loop {
            let room = size_of::<u64>() + PIECE;
            // SAFETY: the message has so many bytes after its first word.
            let len = unsafe {
                libc::msgrcv(
                    self.id,
                    (&raw mut message).cast(),
                    room,
                    0,
                    libc::MSG_NOERROR,
                )
            };
            let len = match usize::try_from(len) {
                Ok(len) => len.checked_sub(size_of::<u64>()),
                Err(_) if io::Error::last_os_error().kind() == io::ErrorKind::Interrupted => {
                    continue;
                }
                Err(_) => return,
            };
            match len.filter(|_| message.address == self.address.0) {
                None => {}
                Some(0) => return,
                Some(len) => {
                    let mut line = unfinished.remove(&message.line).unwrap_or_default();
                    line.extend(&message.text[..len]);
                    match line.ends_with(b"\n") {
                        true => deliver(&line),
                        false => _ = unfinished.insert(message.line, line),
                    }
                }
            }
        }
    }

    pub fn finish(&self) -> io::Result<()> {
        self.address.send_piece(self.id, 0, &[])
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        remove(self.id);
    }
}

/// A queue outlives a launcher that is killed.
fn remove_abandoned() {
    let table = std::fs::read_to_string("/proc/sysvipc/msg").unwrap_or_default();
    let ids = table
        .lines()
        .filter_map(|row| row.split_whitespace().nth(1)?.parse().ok());
    // A receiver in another namespace shows as 0.
    let is_abandoned = |status: libc::msqid_ds| {
        (c_int::from(status.msg_perm.mode), status.msg_qbytes) == (MODE, CAPACITY)
            && status.msg_lrpid != 0
            // SAFETY: signal 0 only asks whether the process exists.
            && checked(unsafe { libc::kill(status.msg_lrpid, 0) }).is_err_and(|why| why.raw_os_error() == Some(libc::ESRCH))
    };
    ids.filter(|&id| status_of(id).is_ok_and(is_abandoned))
        .for_each(remove);
}

fn status_of(id: c_int) -> io::Result<libc::msqid_ds> {
    // SAFETY: zeroes are valid for the structure, which outlives the call.
    unsafe {
        let mut status = zeroed();
        checked(libc::msgctl(id, libc::IPC_STAT, &raw mut status)).map(|_| status)
    }
}

fn remove(id: c_int) {
    // SAFETY: this request takes no structure.
    unsafe { libc::msgctl(id, libc::IPC_RMID, std::ptr::null_mut()) };
}

fn checked(result: c_int) -> io::Result<c_int> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}
