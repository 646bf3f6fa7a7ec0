//! What both simulators say of a kernel that they cannot run.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::sync::{Mutex, PoisonError};

/// Warns, the first time that this kernel is skipped.
pub fn warn(kernel: &str) {
    static NAMED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let mut named = NAMED.lock().unwrap_or_else(PoisonError::into_inner);
    if named.insert(kernel.into()) {
        let line = format!(
            "devsan: warning: the simulated GPU cannot run kernel {kernel:?}, \
             so each launch of it is skipped and writes nothing\n"
        );
        let _ = io::stderr().write_all(line.as_bytes());
    }
}
