//! What devsan knows of a runtime: all of its functions, hooked or not.
//!
//! A call that devsan does not know must not be taken for a harmless one. So each runtime has a
//! `census.txt`, which sorts every function of its newest headers into one of these:
//!
//! | section | its functions |
//! |---|---|
//! | `[checked]` | have a hook |
//! | `[pointer]` | take or give a device pointer |
//! | `[work]` | submit work, or wait for it |
//! | `[context]` | end a context |
//! | `[irrelevant]` | do none of that |
//!
//! In the three middle ones, the comment above each group says why it needs no hook. A name that
//! ends in `*` stands for a whole interface beside the runtime's own, which those headers lack.

#[cfg(test)]
mod tests;

use std::ffi::{CStr, CString};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{ALL, Runtime};
use crate::process::checker;
use crate::report::sink;
use crate::sys::library::each_module;
use crate::sys::linkage::Linkage;

/// A function that has to do with memory, work or contexts has one of these in its name.
const FAMILIES: [&str; 18] = [
    "alloc", "append", "context", "copy", "cpy", "ctx", "event", "free", "graph", "ipc", "launch",
    "mem", "pointer", "queue", "signal", "stream", "svm", "sync",
];

/// Its section headers and its names.
fn words(census: &str) -> impl Iterator<Item = &str> {
    let lines = census.lines().filter(|line| !line.starts_with('#'));
    lines.flat_map(str::split_ascii_whitespace)
}

impl Runtime {
    /// Whether this is no function that devsan knows, and may be one that matters.
    pub(super) fn is_unknown(&self, name: &CStr) -> bool {
        let name = name.to_string_lossy();
        let lower = name.to_ascii_lowercase();
        let fits = |word: &str| {
            word.strip_suffix('*')
                .map_or(word == name, |it| name.starts_with(it))
        };
        FAMILIES.iter().any(|it| lower.contains(it)) && !words(self.census).any(fits)
    }

    /// The program is asking the dynamic loader for `name`, which starts as this runtime's do.
    pub fn note_lookup(&self, name: &CStr) {
        if self.is_unknown(name) && self.library.find(name).is_some() {
            self.note_unknown(name);
        }
    }

    /// The same for all that the loaded modules are linked to. What one runtime asks of another is
    /// not the program's doing.
    pub(super) fn note_imports(&self) {
        let mut names = Vec::<CString>::new();
        each_module(|path, info| {
            let is_runtime = ALL.iter().any(|it| it.library.is_at(path));
            if let Some(linkage) = Linkage::of(info).filter(|_| !is_runtime) {
                // SAFETY: no module is unmapped while they are being listed.
                unsafe {
                    linkage.each_import(|it| {
                        let is_ours = it.name.to_bytes().starts_with(self.prefix.as_bytes());
                        names.extend(is_ours.then(|| it.name.into()));
                    });
                }
            }
            true
        });
        names.sort_unstable();
        names.dedup();
        names.iter().for_each(|name| self.note_lookup(name));
    }

    /// The program has been given a function whose calls devsan cannot follow.
    pub(super) fn note_unknown(&self, name: &CStr) {
        static WARNED: [AtomicBool; 4] = [const { AtomicBool::new(false) }; _];
        checker().distrust(self.api.id(0).0);
        let name = name.to_string_lossy();
        if WARNED[self.api as usize].swap(true, Relaxed) {
            return sink::note(format_args!("calls of {name} are not checked either"));
        }
        sink::warn(format_args!(
            "the program asked for {name}, which this devsan does not know: calls of it are not \
             checked, and its runtime gets no free-in-flight findings; verbosity=1 names any others"
        ));
    }
}
