//! The program's heap, under `host_heap`: what the hooks on its allocator note, and what the checker
//! asks of that.
//!
//! The hooks run beneath anything that can call `malloc`, the dynamic loader included. On their usual
//! path they take no lock, allocate nothing and make no system call.
//!
//! A block enters the shadow map only when queued work uses it, and only then does its free call the
//! checker. devsan's own allocations bypass the hooks, so its records never make a leak reachable.

mod pause;
mod roots;
mod threads;
mod trace;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use devsan_shadow::heap::{Blocks, HeapBlock, InHeap, LostTrack, Maker, Trace};
use devsan_shadow::{Described, Memory, Origin, PAGE, Phase, Span};

pub use self::pause::forked;
pub use self::trace::{Function, Return};
use super::{call, checker, contained, started_checker};
use crate::checker::HostHeap;
use crate::options::{self, Leaks};
use crate::report::sink;
use crate::sys::{self, Sparse};

static BLOCKS: Blocks<Sparse> = Blocks(Sparse::new());
/// Why the records cannot be trusted.
static BLIND: OnceLock<&'static str> = OnceLock::new();
/// Until every hook is in place a free could be missed, so nothing is noted.
static IS_WATCHED: AtomicBool = AtomicBool::new(false);
static SCRUBS: AtomicBool = AtomicBool::new(false);

/// A longer block is most often new from the kernel, and is not worth touching.
const MOST_SCRUBBED: u64 = 128 << 10;

/// Comes before the first hook runs.
pub fn prepare() {
    trace::prepare();
    let only_lost = options::get().leaks == Leaks::Lost;
    SCRUBS.store(only_lost, Relaxed);
    // CPython keeps small objects in mappings of its own, where no search would find their pointers.
    if only_lost && crate::stack::has_free_threaded_python() {
        // It would refuse to start with the variable.
        give_up("a CPython with no GIL keeps its objects in memory of its own");
    } else if only_lost && crate::stack::has_python() && std::env::var_os("PYTHONMALLOC").is_none()
    {
        sys::set_variable("PYTHONMALLOC", "malloc");
    }
}

/// Every call of the allocator reaches a hook from now on.
pub fn watched() {
    IS_WATCHED.store(true, Relaxed);
}

/// Nothing more is concluded from the records. That is said when a check is first missed.
#[cold]
pub fn give_up(why: &'static str) {
    let _ = BLIND.set(why);
    IS_WATCHED.store(false, Relaxed);
}

#[inline(always)]
fn insert(block: HeapBlock) {
    if let Err(lost) = BLOCKS.insert(block) {
        give_up(match lost {
            LostTrack::MissedFree => "a block was freed by a call that devsan did not see",
            LostTrack::NoRoom => "there is no memory for its records",
        });
    }
}

/// Notes a block that is older than the hooks, so that pointers in it can be found.
pub fn adopt(span: Span) {
    insert(HeapBlock::new(span, Maker::Unknown, Trace::default()));
}

/// # Safety
/// The allocator must have just returned `span`, to the call that `from` is of.
#[inline(always)]
pub unsafe fn allocated(span: Span, function: Function, from: Return) {
    if span.start == 0 || !IS_WATCHED.load(Relaxed) {
        return;
    }
    let who = from.who();
    insert(HeapBlock::new(
        span,
        who.maker(),
        from.trace(who, function, span.len),
    ));
    // What an earlier owner left here would keep a lost buffer alive.
    if SCRUBS.load(Relaxed)
        && function.leaves_garbage()
        && span.len <= MOST_SCRUBBED
        && started_checker().is_some()
    {
        // SAFETY: the caller's promise, and the program has yet to see the block.
        unsafe { (span.start as *mut u8).write_bytes(0, span.len as usize) };
    }
}

/// Returns whether the real free may go ahead. A block that a device has yet to use stays allocated.
///
/// # Safety
/// The program must be freeing `start`, by the call that `from` is of.
#[inline(always)]
pub unsafe fn freeing(start: u64, function: Function, from: Return) -> bool {
    let Some(block) = end(start, function, from) else {
        return true;
    };
    if started_checker().is_some() {
        if block.is_tracked && is_in_flight(start, function, from) {
            return false;
        }
        // SAFETY: the caller's promise.
        unsafe { stamp(&block) };
    }
    true
}

/// Marks a block as freed, and returns it as it was.
#[inline(always)]
fn end(start: u64, function: Function, from: Return) -> Option<HeapBlock> {
    if start == 0 || !IS_WATCHED.load(Relaxed) {
        return None;
    }
    let Some(entry) = BLOCKS.entry(start) else {
        // devsan's own blocks come this way too, and are many.
        if from.who().is_program() {
            BLOCKS.erase_unseen(start);
        }
        return None;
    };
    let block = entry.block;
    entry.end(from.trace(from.who(), function, block.span.len));
    Some(block)
}

/// A block that `realloc` has been given.
#[derive(Clone, Copy)]
pub struct Resizing {
    block: HeapBlock,
    /// The offset of its stamp, and what was there.
    covered: Option<(u64, u64)>,
}

/// The block may be about to move, and then its old memory needs a stamp as any freed block does.
///
/// # Safety
/// The program must be resizing `start` by the call that `from` is of, and [`resized`] must follow.
#[inline]
pub unsafe fn resizing(start: u64, from: Return) -> Option<Resizing> {
    if start == 0 || !IS_WATCHED.load(Relaxed) || BLOCKS.entry(start).is_none() {
        return end(start, Function::Realloc, from).and(None);
    }
    pause::begin_resize();
    let Some(block) = end(start, Function::Realloc, from) else {
        pause::end_resize();
        return None;
    };
    let is_safe = !block.is_tracked && !Function::of(block.allocated).aligns();
    let stamp = stamp_of(&block).filter(|_| is_safe && started_checker().is_some());
    // SAFETY: the word is in the block, which nothing else may use during the call.
    let covered = stamp.map(|(at, word)| unsafe {
        let covered = (at as *const u64).read_unaligned();
        (at as *mut u64).write_unaligned(word);
        (at - start, covered)
    });
    Some(Resizing { block, covered })
}

/// # Safety
/// The call that was [`resizing`] `old` must have returned `new`, which starts at 0 if there is none.
#[inline]
pub unsafe fn resized(old: Option<Resizing>, new: Span, from: Return) {
    // SAFETY: the caller's promise.
    unsafe { note_resize(old, new, from) };
    if old.is_some() {
        pause::end_resize();
    }
}

/// # Safety
/// The arguments must be those of [`resized`].
#[inline]
unsafe fn note_resize(old: Option<Resizing>, new: Span, from: Return) {
    let has_failed = new.start == 0 && new.len > 0;
    if let Some((block, (offset, word))) = old.and_then(|old| Some((old.block, old.covered?))) {
        let now = if has_failed { block.span } else { new };
        let len = now.len.saturating_sub(offset).min(8) as usize;
        // SAFETY: these bytes are in the block, which the program has yet to see again.
        unsafe { ((now.start + offset) as *mut u8).copy_from(word.to_ne_bytes().as_ptr(), len) };
    }
    let old = old.map(|old| old.block);
    if has_failed {
        return old.into_iter().for_each(insert);
    }
    let tracked = old
        .filter(|block| block.is_tracked)
        .map(|block| block.span.start);
    if let Some(start) = tracked.filter(|&start| start != new.start) {
        is_in_flight(start, Function::Realloc, from);
    }
    if new.start != 0 && IS_WATCHED.load(Relaxed) {
        let who = from.who();
        insert(HeapBlock {
            is_tracked: tracked == Some(new.start),
            ..HeapBlock::new(
                new,
                who.maker(),
                from.trace(who, Function::Realloc, new.len),
            )
        });
    }
}

/// The allocator has told the program that it may use all of `span`.
pub fn measured(span: Span) {
    if let Some(entry) = (BLOCKS.entry(span.start)).filter(|entry| entry.block.span != span) {
        let block = entry.block;
        entry.erase();
        insert(HeapBlock { span, ..block });
    }
}

#[cold]
fn is_in_flight(start: u64, function: Function, from: Return) -> bool {
    let check = || checker().free_host_block(&call(function.name()), start);
    from.who().is_program()
        && sys::keeping_errno(|| contained(|| sys::with_stack_for_a_hook(check))) == Some(true)
}

/// Where a freed block gets a word by which its memory is known again, and that word. It is near the
/// end, because allocators keep their links at the start, and give back memory from the end.
#[inline(always)]
fn stamp_of(block: &HeapBlock) -> Option<(u64, u64)> {
    let Span { start, len } = block.span;
    let address = start + len.saturating_sub(16) / 8 * 8;
    (len >= 8).then_some((address, address ^ 0xdead_f4ee_0000_0000))
}

/// # Safety
/// The program must be freeing the block.
#[inline(always)]
unsafe fn stamp(block: &HeapBlock) {
    let Some((address, word)) = stamp_of(block) else {
        return;
    };
    // A program may have protected a page that is all its own.
    let may_be_protected = block.span.covers(Span::new(address / PAGE * PAGE, PAGE))
        && Function::of(block.allocated).aligns();
    // SAFETY: the word is in the block, which the program has done with and the allocator has not got.
    unsafe {
        match may_be_protected {
            true => sys::keeping_errno(|| sys::poke_word(address, word)),
            false => (address as *mut u64).write_unaligned(word),
        }
    }
}

pub(super) struct ProgramHeap;

impl ProgramHeap {
    fn is_known(&self) -> bool {
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        if let Some(why) = BLIND.get().filter(|_| !HAS_WARNED.swap(true, Relaxed)) {
            sink::warn(format_args!(
                "the host's heap is not checked, and leaks are not told from caches: {why}"
            ));
        }
        IS_WATCHED.load(Relaxed)
    }
}

impl HostHeap for ProgramHeap {
    fn locate(&self, span: Span) -> InHeap {
        match self.is_known() {
            true => BLOCKS.locate(span),
            false => InHeap::Unknown,
        }
    }

    fn describe(&self, block: &HeapBlock) -> Described {
        Described {
            span: block.span,
            memory: Memory::Host,
            origin: Origin::Heap,
            phase: block.freed.map_or(Phase::Live, |_| Phase::Released),
            allocated: trace::site(block.allocated),
            ended: block.freed.map(trace::site),
            is_guarded: false,
        }
    }

    fn track(&self, block: &HeapBlock) {
        if let Some(entry) = BLOCKS.entry(block.span.start) {
            entry.track();
        }
    }

    fn is_kept(&self, block: &HeapBlock, address: u64) -> bool {
        let is_stamped = |(address, word)| sys::peek_word(address) == Some(word);
        stamp_of(block).is_some_and(is_stamped)
            || BLOCKS.has_live_block_in(Span::new(address / PAGE * PAGE, PAGE))
    }

    fn reaches(&self, buffers: &[Span], readable: &[Span]) -> Option<Vec<bool>> {
        if !options::get().detect_leaks || !self.is_known() {
            return None;
        }
        Some(roots::search(&BLOCKS, buffers, readable))
    }
}
