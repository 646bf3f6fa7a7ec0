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
    /// By [`Entry::key`].
    frames: HashMap<(usize, Detail), Vec<Frame>>,
}

// SAFETY: the symbolizer counts references without atomics, but none of them leaves the cache.
unsafe impl Send for Cache {}

static CACHE: Lock<Option<Cache>> = Lock::new(None);

/// One entry of a stack, which all the stacks that have it share.
#[derive(Clone, Copy)]
pub(crate) enum Entry {
    Native(&'static stack::Frame),
    Python(&'static Line),
}

impl Entry {
    pub fn all_of(id: StackId) -> impl Iterator<Item = Self> {
        stack::get(id).into_iter().flat_map(|stack| {
            let native = stack.frames.iter().copied().map(Self::Native);
            native.chain(stack.lines.iter().copied().map(Self::Python))
        })
    }

    /// The same for equal entries, as they are interned.
    pub fn key(self) -> usize {
        match self {
            Self::Native(call) => std::ptr::from_ref(call).addr(),
            Self::Python(line) => std::ptr::from_ref(line).addr(),
        }
    }

    /// Its part of [`frames`].
    pub fn frames(self) -> Vec<Frame> {
        self.describe(Detail::Source)
    }

    fn describe(self, detail: Detail) -> Vec<Frame> {
        let call = match self {
            Self::Native(call) => call,
            Self::Python(line) => return vec![python(line)],
        };
        let mut cache = CACHE.lock();
        let Cache {
            symbolizer,
            frames: known,
        } = cache.get_or_insert_default();
        if let Some(found) = known.get(&(self.key(), detail)) {
            return found.clone();
        }
        let found = native(symbolizer, call, detail);
        // The file may open the next time, when the process has a descriptor to spare.
        if found.iter().any(|frame| frame.function.is_some()) {
            known.insert((self.key(), detail), found.clone());
        }
        found
    }
}

fn describe(id: StackId, detail: Detail) -> Vec<Frame> {
    Entry::all_of(id)
        .flat_map(|entry| entry.describe(detail))
        .collect()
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
