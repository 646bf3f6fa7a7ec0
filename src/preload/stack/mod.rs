//! Host stacks: captured on every hooked call, stored once, and symbolized only for a report.
//!
//! A capture tries three things, each slower and more general than the one before:
//!
//! 1. [`memo`] recognizes a stack that this thread has had before.
//! 2. [`walk`] follows it by one cached [`rule`] for each return address.
//! 3. The `backtrace` crate unwinds what those rules cannot express.
//!
//! The first two allocate, and take a lock, only for what is new to them.

mod mapping;
mod memo;
mod module;
mod python;
mod rule;
mod table;
#[cfg(test)]
mod tests;
mod thread;
mod walk;

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use devsan_shadow::StackId;

pub(crate) use module::{Module, module_at};
pub(crate) use python::{Line, is_running_python};
use rule::Rule;
use table::{Table, mix};
use thread::Thread;
use walk::{Cursor, Limit, Stop};
pub(crate) use walk::{Frame, Registers};

use crate::sys;

/// Distinct stacks that a process keeps. A new one after that is [`StackId::NONE`].
const MAX_STACKS: usize = 1 << 18;
/// Distinct return addresses in them. A stack ends at a new one after that.
const MAX_FRAMES: usize = 1 << 17;

static STACKS: Table<Stack, MAX_STACKS> = Table::new();

/// Innermost first: the native frames, then the Python lines that made them.
#[derive(Debug)]
pub(crate) struct Stack {
    pub frames: Box<[&'static Frame]>,
    pub lines: Box<[&'static Line]>,
    /// The stack with these frames and no lines, unless this is it.
    native: StackId,
}

/// What keeps stacks from being whole.
#[derive(Clone, Copy)]
enum Shortfall {
    NoRoom = 1,
    UnknownPython = 2,
}

static SHORTFALLS: AtomicU8 = AtomicU8::new(0);
static SHORTFALLS_TAKEN: AtomicU8 = AtomicU8::new(0);

impl Shortfall {
    fn note(self) {
        if SHORTFALLS.load(Relaxed) & self as u8 == 0 {
            SHORTFALLS.fetch_or(self as u8, Relaxed);
        }
    }
}

/// A warning for the user, each of them once.
#[inline]
pub(crate) fn take_shortfall() -> Option<&'static str> {
    let new = SHORTFALLS.load(Relaxed) & !SHORTFALLS_TAKEN.load(Relaxed);
    let (shortfall, warning) = match new {
        0 => return None,
        _ if new & Shortfall::NoRoom as u8 != 0 => (
            Shortfall::NoRoom,
            "no room for more distinct stacks: checking goes on, but new stacks are missing or \
             cut short; a lower stack_depth keeps more of them",
        ),
        _ => (
            Shortfall::UnknownPython,
            "the frames of this version of Python cannot be read, so stacks have no Python lines",
        ),
    };
    SHORTFALLS_TAKEN.fetch_or(shortfall as u8, Relaxed);
    Some(warning)
}

/// What [`capture`] saw. `None` for [`StackId::NONE`].
pub(crate) fn get(id: StackId) -> Option<&'static Stack> {
    STACKS.get(id.0)
}

/// The calling thread's stack, without devsan's own frames. Equal stacks have equal ids.
///
/// The Python lines of a thread other than the main one are read only if it holds the GIL, or if
/// the caller knows that `python_stays` alive meanwhile.
#[inline(never)]
pub(crate) fn capture(depth: usize, python_stays: fn() -> bool) -> StackId {
    let registers = Registers::here();
    // The memo reads `bp` by its address, where the compiler cannot see.
    capture_from(std::hint::black_box(&registers), depth, python_stays)
}

/// Captures the stack from a function that is still running, which saves looking at the frames beneath it.
#[inline(never)]
pub(crate) fn capture_from(start: &Registers, depth: usize, python_stays: fn() -> bool) -> StackId {
    sys::lock::assert_none_held();
    Thread::with(|thread| {
        let python = python_frames(thread, python_stays);
        let limit = Limit {
            depth,
            at_interpreter: python.is_some(),
        };
        let native = native_stack(thread, start, limit);
        python.map_or(native, |python| with_lines(thread, native, python, depth))
    })
}

/// Captures no more than `depth` native frames, and no Python lines.
#[inline]
pub(crate) fn capture_native(start: &Registers, depth: usize) -> StackId {
    Thread::with(|thread| {
        native_stack(
            thread,
            start,
            Limit {
                depth,
                at_interpreter: false,
            },
        )
    })
}

/// The frames of `native`, and then the calling thread's Python lines, if it has any.
#[inline]
pub(crate) fn capture_python(
    native: StackId,
    depth: usize,
    python_stays: fn() -> bool,
) -> Option<StackId> {
    Thread::with(|thread| {
        python_frames(thread, python_stays).map(|python| with_lines(thread, native, python, depth))
    })
}

/// The stack that has the innermost `count` native frames of another, and no more.
pub(crate) fn innermost(id: StackId, count: usize) -> StackId {
    get(id).map_or(id, |stack| {
        intern(
            StackId::NONE,
            &stack.frames[..count.min(stack.frames.len())],
            &[],
        )
    })
}

#[inline(always)]
fn native_stack(thread: &mut Thread, start: &Registers, limit: Limit) -> StackId {
    let recalled = thread.memo.recall(start, limit);
    recalled.unwrap_or_else(|| unwind(thread, start, limit))
}

#[inline(never)]
fn unwind(thread: &mut Thread, start: &Registers, limit: Limit) -> StackId {
    let mut reader = thread.reader(start);
    let own_stack = reader.readable.clone();
    let Thread { walk, memo, .. } = thread;
    sys::with_large_stack(|| {
        let outcome = walk.by_rules(start, &mut reader, limit);
        if let Err(Stop::Complex) = outcome {
            walk.by_backtrace(limit);
        }
        let id = intern(StackId::NONE, &walk.frames, &[]);
        if outcome.is_ok() && !own_stack.is_empty() && reader.readable == own_stack {
            // SAFETY: the walk never had to look beyond this thread's stack.
            unsafe { memo.remember(start, limit, walk, id) };
        }
        id
    })
}

/// The stack that has just the call which returns to `address`.
pub(crate) fn of_one(address: usize) -> StackId {
    let frame = Frame::returning_to(address, Frame::is_current);
    intern(StackId::NONE, frame.as_slice(), &[])
}

/// The module of the call that returns to `address`, and how far above that return address the next
/// one lies, if that is fixed.
pub(crate) fn frame_of(address: usize) -> Option<(Option<&'static Module>, Option<u16>)> {
    let frame = Frame::returning_to(address, Frame::is_current)?;
    let size = match frame.rule {
        Rule::Step {
            base: rule::Base::Sp,
            offset,
            ..
        } => offset.try_into().ok(),
        _ => None,
    };
    Some((frame.module, size))
}

/// Whether one `part` in so many of the room for stacks, or for frames, has been used.
pub(crate) fn has_used(part: usize) -> bool {
    STACKS.len() >= MAX_STACKS / part || Frame::count() >= MAX_FRAMES / 2
}

/// Whether this thread has captured a stack before, and can do so again without the C library.
pub(crate) fn is_warm() -> bool {
    Thread::exists()
}

pub(crate) fn has_python() -> bool {
    python::is_present()
}

pub(crate) fn has_free_threaded_python() -> bool {
    python::is_free_threaded()
}

/// The module whose code called devsan.
#[inline(never)]
pub(crate) fn calling_module() -> Option<&'static Module> {
    let registers = Registers::here();
    let start = std::hint::black_box(&registers);
    let (mut cursor, mut reader) = (
        Cursor::new(start),
        Thread::with(|thread| thread.reader(start)),
    );
    loop {
        match Frame::returning_to(cursor.pc, Frame::is_current) {
            Some(frame) if !frame.in_devsan => return frame.module,
            Some(frame) if matches!(cursor.step(frame.rule, |at| reader.read(at)), Ok(true)) => {}
            _ => return module_at(cursor.pc),
        }
    }
}

/// How an earlier frame of devsan's stands to the code that is running now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ancestry {
    /// It made a call that led here, as far as can be told.
    Caller,
    /// A signal handler or another stack lies between.
    Suspended,
    /// It was left by a jump.
    Gone,
}

/// `earlier` is an address in that frame, and `here` one in the frame that asks.
#[inline(never)]
pub(crate) fn ancestry(here: usize, earlier: usize) -> Ancestry {
    let registers = Registers::here();
    let start = std::hint::black_box(&registers);
    let (own_stack, mut reader) =
        Thread::with(|thread| (thread.stack.clone(), thread.reader(start)));
    let is_same_stack = own_stack.contains(&here) && own_stack.contains(&earlier);
    let not_a_caller = if is_same_stack {
        Ancestry::Gone
    } else {
        Ancestry::Suspended
    };
    if earlier < here {
        return not_a_caller;
    }
    let mut cursor = Cursor::new(start);
    while let Some(frame) = Frame::returning_to(cursor.pc, Frame::is_current) {
        let bottom = cursor.sp;
        match cursor.step(frame.rule, |address| reader.read(address)) {
            Ok(true) if cursor.sp <= earlier => {}
            Ok(true) if frame.in_devsan && bottom > here => return Ancestry::Caller,
            Ok(true) => return not_a_caller,
            _ if frame.rule == Rule::Signal => return Ancestry::Suspended,
            _ => break,
        }
    }
    Ancestry::Caller
}

#[inline(always)]
fn python_frames(thread: &Thread, python_stays: fn() -> bool) -> Option<python::Frames> {
    // It is the main thread that ends an interpreter.
    python::is_present()
        .then(|| python::Frames::of_this_thread(|| thread.is_main || python_stays()))?
}

#[inline(never)]
fn with_lines(
    thread: &mut Thread,
    native: StackId,
    python: python::Frames,
    depth: usize,
) -> StackId {
    /// One more, and the thread starts afresh.
    const REMEMBERED: usize = 28_000;
    if thread.with_lines.len() >= REMEMBERED {
        thread.with_lines.clear();
    }
    let look_up = || {
        intern(
            native,
            get(native).map_or(&[], |stack| &stack.frames),
            &python.lines(depth),
        )
    };
    *thread
        .with_lines
        .entry(mix(python.key(depth), native.0 as usize))
        .or_insert_with(look_up)
}

/// `native` stands for `frames`, unless it is [`StackId::NONE`].
fn intern(native: StackId, frames: &[&'static Frame], lines: &[&'static Line]) -> StackId {
    /// Frames and lines are interned too, so their addresses stand for them.
    fn identities<T>(items: &[&T]) -> impl Iterator<Item = usize> {
        items.iter().map(|&item| std::ptr::from_ref(item).addr())
    }
    fn key<'a>(
        native: StackId,
        frames: &'a [&Frame],
        lines: &'a [&Line],
    ) -> impl Iterator<Item = usize> {
        let frames = if native == StackId::NONE { frames } else { &[] };
        identities(frames)
            .chain([native.0 as usize])
            .chain(identities(lines))
    }
    let wanted = || key(native, frames, lines);
    let matches = |stack: &Stack| key(stack.native, &stack.frames, &stack.lines).eq(wanted());
    let make = || Stack {
        frames: frames.into(),
        lines: lines.into(),
        native,
    };
    let entry = STACKS.intern(wanted().fold(0, mix), matches, make);
    entry.map_or(StackId::NONE, |entry| StackId(entry.number))
}
