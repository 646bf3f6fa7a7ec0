//! What the driver and its executor say to each other.

// The derived code trips it.
#![allow(clippy::question_mark)]

use std::io::{self, Read};

use nanoserde::{DeBin, SerBin};

#[derive(SerBin, DeBin)]
pub enum Request {
    /// Part of the file that `path` names now lies at this address.
    Map {
        address: usize,
        size: usize,
        path: String,
        offset: usize,
    },
    Unmap {
        address: usize,
        size: usize,
    },
    /// These SPIR-V modules make up a program. It is built when it first runs.
    Load {
        program: u64,
        modules: Vec<Vec<u8>>,
    },
    Unload {
        program: u64,
    },
    /// Asks whether the sub-groups of a work-group can take different paths. If so, the answer is `Done`.
    Divergence {
        lane: u64,
    },
    /// Lanes run side by side, and each has at most one launch at a time. One with no groups only builds its kernel.
    Launch {
        lane: u64,
        program: u64,
        kernel: String,
        arguments: Vec<Argument>,
        shape: Shape,
    },
}

#[derive(Clone, SerBin, DeBin)]
pub enum Argument {
    Pointer(usize),
    /// So many bytes of local memory.
    Local(usize),
    Value(Vec<u8>),
}

#[derive(Clone, Copy, SerBin, DeBin)]
pub struct Shape {
    pub groups: [u32; 3],
    pub group_size: [u32; 3],
    pub offset: [u32; 3],
}

#[derive(Clone, SerBin, DeBin)]
pub enum Reply {
    Done {
        lane: u64,
    },
    /// The text completes "a kernel is skipped if".
    Skipped {
        lane: u64,
        why: String,
    },
    /// A kernel has touched memory that is not there. The executor ends after this.
    Fault {
        address: Option<usize>,
        is_write: bool,
    },
}

/// The argument by which the executor learns that a stray access finds a scratch page.
pub const SCRATCH_PAGE: &str = "--scratch-page";

/// A message as it is sent: its length, and then its bytes.
pub fn frame(message: &impl SerBin, out: &mut Vec<u8>) {
    0_u64.ser_bin(out);
    message.ser_bin(out);
    let (length, rest) = out.split_at_mut(size_of::<u64>());
    length.copy_from_slice(&(rest.len() as u64).to_le_bytes());
}

pub fn receive<T: DeBin>(mut from: impl Read) -> io::Result<T> {
    let mut length = [0; size_of::<u64>()];
    from.read_exact(&mut length)?;
    let mut bytes = Vec::new();
    from.take(u64::from_le_bytes(length))
        .read_to_end(&mut bytes)?;
    T::deserialize_bin(&bytes).map_err(io::Error::other)
}
