//! Host stacks: captured on every hooked call, stored once, and symbolized only for a report.
//!
//! A capture tries three things, each slower and more general than the one before:
//!
//! 1. [`memo`] recognizes a stack that this thread has had before.
//! 2. [`walk`] follows it by one cached [`rule`] for each return address.
//! 3. The `backtrace` crate unwinds what those rules cannot express.
//!
//! None of it takes a lock of devsan's, and the first two allocate only for what is new to them.

/// Declares `$name` as an `Option` of a symbol that the process may lack. The loader fills it in,
/// so unlike `dlsym` it takes no lock.
macro_rules! weak {
    ($name:ident = $symbol:literal: $type:ty) => {
        std::arch::global_asm!(
            concat!(".weak ", $symbol),
            ".pushsection .data.rel.ro, \"aw\"",
            ".balign 8",
            concat!(".globl devsan_weak_", $symbol),
            concat!(".hidden devsan_weak_", $symbol),
            concat!("devsan_weak_", $symbol, ": .8byte ", $symbol),
            ".popsection",
        );
        unsafe extern "C" {
            #[link_name = concat!("devsan_weak_", $symbol)]
            safe static $name: Option<$type>;
        }
    };
}

mod memo;
mod module;
mod python;
mod rule;
mod table;
#[cfg(test)]
mod tests;
mod thread;
mod walk;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use devsan_shadow::StackId;

use memo::Vacancy;
pub(crate) use module::{Module, module_at};
pub(crate) use python::Line;
use table::{Table, mix};
use thread::Thread;
pub(crate) use walk::Call;
use walk::{Memory, Registers, Stop};

/// Distinct stacks that a process keeps. A new one after that is [`StackId::NONE`].
const MAX_STACKS: usize = 1 << 18;
/// Distinct return addresses in them. A stack ends at a new one after that.
const MAX_CALLS: usize = 1 << 17;

static STACKS: Table<Stack, MAX_STACKS> = Table::new();

/// Innermost first: the native calls, then the Python lines that made them.
#[derive(Debug)]
pub(crate) struct Stack {
    pub calls: Box<[&'static Call]>,
    pub lines: Box<[&'static Line]>,
}

/// The calling thread's stack, without devsan's own frames. Equal stacks have equal ids.
#[inline]
pub(crate) fn capture() -> StackId {
    capture_up_to(crate::options::get().stack_depth)
}

/// What [`capture`] saw. `None` for [`StackId::NONE`].
pub(crate) fn get(id: StackId) -> Option<&'static Stack> {
    STACKS.get(id.0)
}

#[inline(never)]
fn capture_up_to(depth: usize) -> StackId {
    let start = Registers::here();
    Thread::with(|thread| {
        let recalled = start.map_or(Err(None), |start| thread.memo.recall(start, depth));
        let native = recalled.unwrap_or_else(|vacancy| unwind(thread, start, depth, vacancy));
        if python::is_present() {
            with_python_lines(thread, native, depth)
        } else {
            native
        }
    })
}

#[inline(never)]
fn unwind(
    thread: &mut Thread,
    start: Option<Registers>,
    depth: usize,
    vacancy: Option<Vacancy>,
) -> StackId {
    let Thread {
        stack, walk, memo, ..
    } = thread;
    let own_stack = start
        .filter(|start| stack.contains(&start.sp))
        .map_or(0..0, |start| start.sp..stack.end);
    let mut memory = Memory {
        readable: own_stack.clone(),
    };
    let outcome = start.map_or(Err(Stop::Complex), |start| {
        walk.by_rules(start, &mut memory, depth)
    });
    if let Err(Stop::Complex) = outcome {
        walk.by_backtrace(depth);
    }
    let id = intern(&walk.calls, &[]);
    if let (Ok(()), Some(vacancy)) = (outcome, vacancy)
        && memory.readable == own_stack
        && !own_stack.is_empty()
    {
        // SAFETY: the walk never had to look beyond this thread's stack.
        unsafe { memo.remember(vacancy, id, &walk.evidence) };
    }
    id
}

#[inline(never)]
fn with_python_lines(thread: &mut Thread, native: StackId, depth: usize) -> StackId {
    thread.lines.clear();
    // It is the main thread that ends an interpreter, and not in the middle of a test.
    let cannot_be_ending = || thread.is_main || crate::checker::scope::current().is_some();
    match python::collect(&mut thread.lines, depth, cannot_be_ending).and(get(native)) {
        Some(stack) => intern(python::above_interpreter(&stack.calls), &thread.lines),
        None => native,
    }
}

fn intern(calls: &[&'static Call], lines: &[&'static Line]) -> StackId {
    /// Calls and lines are interned too, so their addresses stand for them.
    fn identities<T>(items: &[&T]) -> impl Iterator<Item = usize> {
        items.iter().map(|&item| std::ptr::from_ref(item).addr())
    }
    let hash = identities(calls).chain(identities(lines)).fold(0, mix);
    let matches = |stack: &Stack| {
        identities(&stack.calls).eq(identities(calls))
            && identities(&stack.lines).eq(identities(lines))
    };
    let make = || Stack {
        calls: calls.into(),
        lines: lines.into(),
    };
    let entry = STACKS.intern(hash, matches, make);
    entry.map(|entry| StackId(entry.number)).unwrap_or_else(|| {
        warn_full();
        StackId::NONE
    })
}

#[cold]
fn warn_full() {
    static WARNED: AtomicBool = AtomicBool::new(false);
    if !WARNED.swap(true, Relaxed) {
        crate::report::sink::warn(format_args!(
            "no room for more than {MAX_STACKS} distinct stacks or {MAX_CALLS} call sites: \
             checking goes on, but new stacks are missing or cut short; a lower stack_depth keeps more"
        ));
    }
}
