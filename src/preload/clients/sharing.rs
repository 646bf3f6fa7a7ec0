//! Signs that a process is going to share its buffers with others. A buffer that exists cannot be
//! moved, so devsan has to know before it places one.

use std::ffi::CStr;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use super::table::{EXPORTERS, MESSAGING_LIBRARIES};
use super::{client_at, file_name};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharer {
    /// The user's own code names a function that exports a buffer.
    Program = 1,
    /// A library such as MPI's is loaded, which exports any buffer that it is given.
    Messaging = 2,
}

impl Sharer {
    /// The reason, for a message.
    pub fn doing(self) -> &'static str {
        match self {
            Self::Program => "the program shares buffers with other processes",
            Self::Messaging => "MPI or a library like it shares buffers with other processes",
        }
    }
}

static FORESEEN: AtomicU8 = AtomicU8::new(0);

#[inline]
pub fn foreseen() -> Option<Sharer> {
    let seen = FORESEEN.load(Relaxed);
    [Sharer::Program, Sharer::Messaging]
        .into_iter()
        .find(|&sharer| sharer as u8 == seen)
}

pub(super) fn note_module(path: &CStr) {
    if MESSAGING_LIBRARIES
        .iter()
        .any(|start| file_name(path).starts_with(start.as_bytes()))
    {
        FORESEEN.store(Sharer::Messaging as u8, Relaxed);
    }
}

/// The module at `path` has asked the loader for `name`. Runtimes and frameworks ask for every
/// function, whether or not it will be called.
pub fn note_import(path: &CStr, name: &CStr) {
    let is_exporter = EXPORTERS
        .iter()
        .any(|start| name.to_bytes().starts_with(start.as_bytes()));
    if is_exporter && client_at(&path.to_string_lossy()).is_none() {
        FORESEEN.fetch_max(Sharer::Program as u8, Relaxed);
    }
}
