//! Inlined calls in a module that was built with `-gsplit-dwarf`.
//!
//! They are described in `.dwo` files, which the main symbolizer does not open. It would give the
//! innermost call's line to the outermost function. The `backtrace` crate opens them, but only for
//! the modules that were loaded when it was first asked.

use std::fs::File;
use std::path::Path;

use devsan_common::report::record::Frame;
use object::elf::FileHeader64;
use object::read::elf::FileHeader;
use object::{LittleEndian, ReadCache};

use super::kernels::demangled;

/// Compilers leave this index of names behind in the module when they split the rest off.
pub(super) fn is_used_by(file: &Path) -> bool {
    let has_index = || {
        let image = &ReadCache::new(File::open(file).ok()?);
        let header = FileHeader64::<LittleEndian>::parse(image).ok()?;
        let sections = header.sections(LittleEndian, image).ok()?;
        sections
            .section_by_name(LittleEndian, b".debug_gnu_pubnames")
            .map(drop)
    };
    has_index().is_some()
}

/// The calls that `whole` stands for, innermost first, if they can be found.
///
/// # Safety
/// No other thread may be in this function.
pub(super) unsafe fn expand(whole: &Frame) -> Option<Vec<Frame>> {
    // The crate takes a return address, and steps back into the call by itself.
    let after = (whole.address? + 1) as *mut _;
    let mut frames = Vec::new();
    let add = |symbol: &backtrace::Symbol| {
        frames.push(Frame {
            function: symbol.name().map(|name| demangled(&format!("{name:#}"))),
            file: symbol
                .filename()
                .map(|path| path.to_string_lossy().into_owned()),
            line: symbol.lineno(),
            column: symbol.colno().filter(|&column| column != 0),
            ..whole.clone()
        });
    };
    // SAFETY: the caller keeps other threads out, and nothing else here uses the crate's symbols.
    unsafe { backtrace::resolve_unsynchronized(after, add) };
    // Another module may have had this address.
    let innermost = frames.first()?;
    (whole.line.is_some() && (innermost.line, innermost.column) == (whole.line, whole.column))
        .then_some(frames)
}
