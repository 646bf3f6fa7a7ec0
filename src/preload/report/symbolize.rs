//! From stored addresses to functions, files and lines.
//!
//! Everything is read from the module's file, so it does not matter whether that is still loaded.

use std::path::Path;

use blazesym::symbolize::source::{Elf, Source};
use blazesym::symbolize::{CodeInfo, Input, Sym, Symbolizer};
use devsan_shadow::StackId;
use hashbrown::HashMap;

use super::split_dwarf;
use crate::stack::{self, Line};
use crate::sys::Lock;
use devsan_common::report::record::Frame;

/// The stack in full, innermost first, with a frame for each inlined call.
pub(crate) fn frames(id: StackId) -> Vec<Frame> {
    describe(id, Detail::Source)
}

/// The stack with modules and function names alone. It reads symbol tables but no debug
/// information, which can take seconds: this is for deciding whether there is anything to report.
pub(crate) fn names(id: StackId) -> Vec<Frame> {
    describe(id, Detail::Names)
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Detail {
    Names,
    Source,
}

#[derive(Default)]
struct Cache {
    /// Holds each file that it has opened, mapped and indexed.
    symbolizer: Symbolizer,
    /// By the address of the interned [`stack::Frame`].
    frames: HashMap<(usize, Detail), Vec<Frame>>,
}

// SAFETY: the symbolizer counts references without atomics, but none of them leaves the cache.
unsafe impl Send for Cache {}

static CACHE: Lock<Option<Cache>> = Lock::new(None);

fn describe(id: StackId, detail: Detail) -> Vec<Frame> {
    let Some(stack) = stack::get(id) else {
        return Vec::new();
    };
    let mut frames = Vec::new();
    for &call in &stack.frames {
        let mut cache = CACHE.lock();
        let Cache {
            symbolizer,
            frames: known,
        } = cache.get_or_insert_default();
        let key = (std::ptr::from_ref(call).addr(), detail);
        let found = known
            .remove(&key)
            .unwrap_or_else(|| native(symbolizer, call, detail));
        frames.extend_from_slice(&found);
        // The file may open the next time, when the process has a descriptor to spare.
        if found.iter().any(|frame| frame.function.is_some()) {
            known.insert(key, found);
        }
    }
    frames.extend(stack.lines.iter().copied().map(python));
    frames
}

fn native(symbolizer: &Symbolizer, call: &stack::Frame, detail: Detail) -> Vec<Frame> {
    let mut bare = Frame {
        address: Some(call.address as u64),
        ..Frame::default()
    };
    let Some(module) = call.module else {
        return vec![bare];
    };
    let offset = call.address.wrapping_sub(module.bias) as u64;
    bare.module = Some(module.path.to_string_lossy().into_owned());
    bare.offset = Some(offset);

    let symbol = module.file().and_then(|file| {
        // Debug information that cannot be read still leaves the symbol table.
        let source = (detail == Detail::Source).then(|| look_up(symbolizer, file, offset, true));
        source
            .flatten()
            .or_else(|| look_up(symbolizer, file, offset, false))
    });
    let Some(symbol) = symbol else {
        return vec![bare];
    };
    let frame = |function: &str, place: Option<&CodeInfo>| Frame {
        function: Some(function.to_owned()).filter(|name| !name.is_empty()),
        file: place.map(|place| place.to_path().to_string_lossy().into_owned()),
        line: place.and_then(|place| place.line),
        column: place
            .and_then(|place| place.column)
            .filter(|&column| column != 0)
            .map(u32::from),
        ..bare.clone()
    };
    let outermost = frame(&symbol.name, symbol.code_info.as_deref());
    if detail == Detail::Source
        && symbol.inlined.is_empty()
        && module.file().is_some_and(split_dwarf::is_used_by)
        // SAFETY: the symbolizer is borrowed from the cache, whose lock is therefore held.
        && let Some(frames) = unsafe { split_dwarf::expand(&outermost) }
    {
        return frames;
    }
    let inlined = symbol
        .inlined
        .iter()
        .rev()
        .map(|call| frame(&call.name, call.code_info.as_ref()));
    inlined.chain([outermost]).collect()
}

fn look_up<'a>(
    symbolizer: &'a Symbolizer,
    file: &Path,
    offset: u64,
    debug_syms: bool,
) -> Option<Sym<'a>> {
    let source = Source::Elf(Elf {
        debug_syms,
        ..Elf::new(file)
    });
    symbolizer
        .symbolize_single(&source, Input::VirtOffset(offset))
        .ok()?
        .into_sym()
}

fn python(line: &Line) -> Frame {
    Frame {
        function: Some(line.function.clone()),
        file: Some(line.file.clone()),
        line: Some(line.number),
        ..Frame::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[inline(always)]
    fn inner() -> (StackId, u32) {
        (stack::capture(64, || false), line!())
    }

    #[test]
    fn an_inlined_call_is_a_frame_with_its_own_line() {
        let ((id, inner_line), outer_line) = (inner(), line!());
        let here = |frame: &Frame| {
            frame
                .file
                .as_ref()
                .is_some_and(|file| file.ends_with(file!()))
        };
        let ours: Vec<_> = frames(id).into_iter().filter(here).collect();
        assert_eq!(
            [ours[0].line, ours[1].line],
            [Some(inner_line), Some(outer_line)]
        );
        assert_eq!(ours[0].address, ours[1].address);

        let name = concat!(
            module_path!(),
            "::an_inlined_call_is_a_frame_with_its_own_line"
        );
        let cheap = names(id)
            .into_iter()
            .find(|frame| frame.address == ours[1].address)
            .unwrap();
        assert_eq!((cheap.function.as_deref(), cheap.line), (Some(name), None));
    }
}
