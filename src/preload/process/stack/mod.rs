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

use devsan_shadow::StackId;

pub(crate) use module::module_at;
pub(crate) use python::Line;
use table::{Table, mix};
use thread::Thread;
pub(crate) use walk::Call;
use walk::{Limit, Memory, Registers, Stop};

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
    /// The stack with these calls and no lines, unless this is it.
    native: StackId,
}

/// The calling thread's stack, without devsan's own frames. Equal stacks have equal ids.
#[inline]
pub(crate) fn capture() -> StackId {
    // The innermost frame tells a hook who called it, so it is always kept.
    capture_up_to(crate::options::get().stack_depth.max(1))
}

/// What [`capture`] saw. `None` for [`StackId::NONE`].
pub(crate) fn get(id: StackId) -> Option<&'static Stack> {
    STACKS.get(id.0)
}

#[inline(never)]
fn capture_up_to(depth: usize) -> StackId {
    let registers = Registers::here();
    // The memo reads `bp` by its address, where the compiler cannot see.
    let start = std::hint::black_box(&registers).as_ref();
    Thread::with(|thread| {
        let at_interpreter = python::is_present() && find_python_lines(thread, depth);
        let limit = Limit {
            depth,
            at_interpreter,
        };
        let recalled = start.and_then(|start| thread.memo.recall(start, limit));
        let native = recalled.unwrap_or_else(|| unwind(thread, start, limit));
        if at_interpreter {
            with_lines(native, &thread.lines)
        } else {
            native
        }
    })
}

#[inline(never)]
fn unwind(thread: &mut Thread, start: Option<&Registers>, limit: Limit) -> StackId {
    let Thread {
        stack, walk, memo, ..
    } = thread;
    let on_own_stack = start.filter(|start| stack.contains(&start.sp));
    let own_stack = on_own_stack.map_or(0..0, |start| start.sp..stack.end);
    let mut memory = Memory {
        readable: own_stack.clone(),
    };
    let outcome = start.map_or(Err(Stop::Complex), |start| {
        walk.by_rules(start, &mut memory, limit)
    });
    if let Err(Stop::Complex) = outcome {
        walk.by_backtrace(limit);
    }
    let id = intern(StackId::NONE, &walk.calls, &[]);
    if let (Ok(()), Some(start)) = (outcome, on_own_stack)
        && memory.readable == own_stack
    {
        // SAFETY: the walk never had to look beyond this thread's stack.
        unsafe { memo.remember(start, limit, walk, id) };
    }
    id
}

#[inline(never)]
fn find_python_lines(thread: &mut Thread, depth: usize) -> bool {
    thread.lines.clear();
    // It is the main thread that ends an interpreter, and not in the middle of a test.
    let cannot_be_ending = || thread.is_main || crate::checker::scope::current().is_some();
    python::collect(&mut thread.lines, depth, cannot_be_ending).is_some()
}

#[inline(never)]
fn with_lines(native: StackId, lines: &[&'static Line]) -> StackId {
    get(native).map_or(native, |stack| intern(native, &stack.calls, lines))
}

/// `native` stands for `calls`, unless it is [`StackId::NONE`].
fn intern(native: StackId, calls: &[&'static Call], lines: &[&'static Line]) -> StackId {
    /// Calls and lines are interned too, so their addresses stand for them.
    fn identities<T>(items: &[&T]) -> impl Iterator<Item = usize> {
        items.iter().map(|&item| std::ptr::from_ref(item).addr())
    }
    fn key<'a>(
        native: StackId,
        calls: &'a [&Call],
        lines: &'a [&Line],
    ) -> impl Iterator<Item = usize> {
        let calls = if native == StackId::NONE { calls } else { &[] };
        identities(calls)
            .chain([native.0 as usize])
            .chain(identities(lines))
    }
    let wanted = || key(native, calls, lines);
    let matches = |stack: &Stack| key(stack.native, &stack.calls, &stack.lines).eq(wanted());
    let make = || Stack {
        calls: calls.into(),
        lines: lines.into(),
        native,
    };
    let entry = STACKS.intern(wanted().fold(0, mix), matches, make);
    entry.map_or(StackId::NONE, |entry| StackId(entry.number))
}
