//! Getting in front of the program's allocator, under `host_heap` and only then.
//!
//! An exported `malloc` would be in the way of every process. Instead, two things are changed as the
//! process starts. The allocator's symbol table is made to name the stubs, so that the loader itself
//! gives them to every later module, lazy call and `dlsym`. And the addresses that it has given out
//! already are replaced, wherever they lie in a module's data.

mod functions;

use std::ops::Range;
use std::sync::atomic::Ordering::Release;

use devsan_shadow::Span;
use object::elf::{STT_FUNC, STT_GNU_IFUNC};

use self::functions::{STUBS, Stub};
use crate::process::heap;
use crate::stack::module_at;
use crate::sys::linkage::Export;
use crate::sys::loaded::Module;
use crate::sys::{self, sanitizers};

/// How much of a module's zeroed data is searched. Constructors that ran before devsan's may have
/// put an address there, but reading gigabytes of it would take long.
const MOST_ZEROED: usize = 1 << 20;

pub fn start() {
    if crate::options::get().knows_host_heap() {
        match watch() {
            Ok(()) => heap::watched(),
            Err(why) => heap::give_up(why),
        }
    }
}

fn watch() -> Result<(), &'static str> {
    const SEALED: &str = "the system does not let devsan change the allocator's symbols";

    let modules = Module::all_pinned();
    let defines_malloc = |it: &&Module| it.exports().any(|it| it.name == c"malloc");
    let allocators: Vec<_> = modules.iter().filter(defines_malloc).collect();
    let first = allocators.first().ok_or("no library defines malloc")?;
    if first.name.is_empty() {
        return Err("the allocator is linked into the program, which calls it unseen");
    }
    if !sys::can_peek() {
        return Err("the system does not let the process use process_vm_readv");
    }
    heap::prepare();
    let stubs = connect(&allocators);
    for module in &allocators {
        rename(module, &stubs).ok_or(SEALED)?;
    }
    // LeakSanitizer knows the loader's blocks by their caller, which must not become a stub.
    let is_spared = |it: &&Module| sanitizers::has_lsan() && it.is_at("ld-linux");
    for module in modules.iter().filter(|it| !is_spared(it)) {
        let is_rebound = match module_at(module.linkage.dynamic).is_some_and(|it| it.is_devsan()) {
            true => rebind_own(module, &stubs),
            false => rebind(module, &stubs),
        };
        is_rebound.then_some(()).ok_or(SEALED)?;
    }
    if first.is_at("libc") {
        adopt_glibc_blocks(&stubs);
    }
    Ok(())
}

/// The address that the loader gives for a symbol, if that is a function.
fn resolved(export: &Export) -> Option<usize> {
    type Picker = extern "C" fn() -> usize;
    match export.kind {
        STT_FUNC => Some(export.address),
        // SAFETY: such a symbol names a function that picks the real one, as the loader has it do.
        STT_GNU_IFUNC => Some(unsafe {
            std::mem::transmute::<usize, Picker>(export.address)
        }()),
        _ => None,
    }
}

/// Tells the stubs their functions, and returns those that have one. Each is taken from the first
/// allocator that has it. So the C++ library's `operator new` is left alone: it calls `malloc`.
fn connect(allocators: &[&Module]) -> Vec<&'static Stub> {
    let stubs = || STUBS.iter().copied().flatten();
    for export in allocators.iter().flat_map(|it| it.exports()) {
        if let Some(stub) = stubs().find(|it| it.name == export.name && it.real() == 0) {
            stub.real.store(resolved(&export).unwrap_or(0), Release);
        }
    }
    stubs().filter(|it| it.real() != 0).collect()
}

/// Makes the symbols of an allocator name the stubs.
fn rename(module: &Module, stubs: &[&Stub]) -> Option<()> {
    for export in module.exports() {
        let is_plain = export.kind == STT_FUNC;
        let is_wanted = is_plain || stubs.iter().any(|it| it.name == export.name);
        let real = is_wanted.then(|| resolved(&export)).flatten();
        let Some(stub) = stubs.iter().find(|it| Some(it.real()) == real) else {
            continue;
        };
        let value = (stub.entry as usize).wrapping_sub(module.linkage.bias);
        // SAFETY: the stub does what the function does. A symbol's first word has its kind in the low
        // half of its fifth byte, and its second word is its address in the module.
        unsafe {
            let first = *(export.slot as *const usize) & !(0xf << 32);
            let plain = first | usize::from(STT_FUNC.0) << 32;
            (module.write(export.slot + 8, value) && module.write(export.slot, plain))
                .then_some(())?;
        }
    }
    Some(())
}

/// Visits each word of `range` that has the address of a function, with that of its stub.
fn each_address(range: Range<usize>, stubs: &[&Stub], mut visit: impl FnMut(usize, usize)) {
    const PAGE: usize = devsan_shadow::PAGE as usize;
    let reals = || stubs.iter().map(|it| it.real());
    let bounds = reals().min().unwrap_or(1)..=reals().max().unwrap_or(0);
    let mut words = [0u64; PAGE / 8];
    // A constructor may have protected some of it.
    for page in (range.start / PAGE * PAGE..range.end).step_by(PAGE) {
        let read = sys::peek(page as u64, &mut words);
        for (slot, &word) in (page..).step_by(8).zip(&words[..read]) {
            if bounds.contains(&(word as usize))
                && range.contains(&slot)
                && let Some(stub) = stubs.iter().find(|it| it.real() == word as usize)
            {
                visit(slot, stub.entry as usize);
            }
        }
    }
}

/// Replaces the addresses of the allocator's functions in a module's data: in its tables of imports,
/// in the loader's own pointers to `malloc` and `free`, and in variables.
fn rebind(module: &Module, stubs: &[&Stub]) -> bool {
    let mut is_done = true;
    for data in module.data(MOST_ZEROED) {
        each_address(data, stubs, |slot, stub| {
            // SAFETY: the slot has the address of a function, and the stub does what that does.
            is_done &= unsafe { module.write(slot, stub) };
        });
    }
    is_done
}

/// devsan allocates unseen, so that its records are in no block. But it also frees what the C library
/// has allocated for it, and that must be seen.
fn rebind_own(module: &Module, stubs: &[&Stub]) -> bool {
    let mut is_done = true;
    // SAFETY: the module is pinned, and each slot is for the function of that name.
    unsafe {
        module.linkage.each_import(|import| {
            if let Some(stub) = stubs.iter().find(|it| it.name == import.name) {
                let is_free = import.name == c"free";
                let target = if is_free {
                    stub.entry as usize
                } else {
                    stub.real()
                };
                is_done &= module.write(import.slot, target);
            }
        });
    }
    is_done
}

/// The constructors of linked libraries have run. What they allocated may hold the address of `free`,
/// or come to hold the only pointer to a buffer. glibc's first heap is a row of chunks, each with its
/// size in its second word and, in the lowest bit of that, whether the one before is in use.
fn adopt_glibc_blocks(stubs: &[&Stub]) {
    let first_break = first_break();
    // SAFETY: neither call changes anything.
    let (end, len) = unsafe { (libc::sbrk(0) as u64, libc::mallinfo().arena as u64) };
    let chunk = |at: u64| {
        let size = sys::peek_word(at.wrapping_add(8)).filter(|_| at < end)? & !15;
        (32..=end - at)
            .contains(&size)
            .then_some(Span::new(at, size))
    };
    // Nothing is allocated here, as that would change the row.
    let chunks = |start| std::iter::successors(chunk(start), |it| chunk(it.start + it.len));
    // If it ends elsewhere, the heap is in several parts, or another thread is changing it.
    let row = |start: u64| {
        let start = start.checked_next_multiple_of(16)?;
        Some((
            start,
            chunks(start).last().filter(|it| it.end() == end.into())?,
        ))
    };
    // The first is wrong if another library has moved the break, and the second if threads have heaps.
    let Some((start, top)) = first_break
        .into_iter()
        .chain(end.checked_sub(len))
        .find_map(row)
    else {
        return;
    };
    for Span { start, len } in chunks(start).take_while(|it| it.start < top.start) {
        if sys::peek_word(start + len + 8).is_some_and(|next| next & 1 != 0) {
            heap::adopt(Span::new(start + 16, len - 8));
        }
    }
    // SAFETY: the word is the address of a function, and the stub does what that does.
    let replace = |slot, stub| unsafe { sys::poke_word(slot as u64, stub as u64) };
    each_address(start as usize..top.start as usize, stubs, replace);
}

/// Where the kernel began the heap: field 47 of `stat`, whose second ends with the last parenthesis.
fn first_break() -> Option<u64> {
    let stat = std::fs::read("/proc/thread-self/stat").ok()?;
    let stat = String::from_utf8_lossy(&stat);
    stat.rsplit(')')
        .next()?
        .split_whitespace()
        .nth(47 - 3)?
        .parse()
        .ok()
}
