//! Getting in front of the program's allocator, under `host_heap` and only then.
//!
//! An exported `malloc` would be in the way of every process. Instead, two things are changed as the
//! process starts. The allocator's symbol table is made to name the stubs, so that the loader itself
//! gives them to every later module, lazy call and `dlsym`. And the addresses that it has given out
//! already are replaced, wherever they lie in a module's data.

mod functions;

use std::sync::atomic::Ordering::Release;

use devsan_shadow::Span;
use object::elf::{STT_FUNC, STT_GNU_IFUNC};

use self::functions::{STUBS, Stub};
use super::module::Module;
use crate::process::heap;
use crate::stack::module_at;
use crate::sys::linkage::Export;
use crate::sys::{self, sanitizers};

/// How much of a module's zeroed data is searched. Constructors that ran before devsan's may have
/// put an address there, but reading gigabytes of it would take long.
const MOST_ZEROED: usize = 1 << 20;

/// A function of the allocator, and what is to be called in its place.
struct Swap {
    stub: &'static Stub,
    real: usize,
}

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
    heap::prepare();
    let swaps = swaps(&allocators);
    if first.is_at("libc") {
        adopt_glibc_blocks();
    }

    for module in &allocators {
        rename(module, &swaps).ok_or(SEALED)?;
    }
    // LeakSanitizer knows the loader's blocks by their caller, which must not become a stub.
    let is_spared = |it: &&Module| sanitizers::has_lsan() && it.is_at("ld-linux");
    for module in modules.iter().filter(|it| !is_spared(it)) {
        let swapped = match module_at(module.linkage.dynamic).is_some_and(|it| it.is_devsan()) {
            true => rebind_own(module, &swaps),
            false => rebind(module, &swaps),
        };
        swapped.ok_or(SEALED)?;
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

/// Each function is taken from the first allocator that has it, as the loader would. So the C++
/// library's `operator new` is left alone: it calls `malloc`.
fn swaps(allocators: &[&Module]) -> Vec<Swap> {
    let stubs = || STUBS.iter().copied().flatten();
    let mut found = sys::map();
    for export in allocators.iter().flat_map(|it| it.exports()) {
        if let Some(stub) = stubs().find(|it| it.name == export.name)
            && let Some(real) = resolved(&export)
        {
            found.entry(stub.name).or_insert(real);
        }
    }
    let swap = |stub: &'static Stub| {
        let real = *found.get(stub.name)?;
        stub.real.store(real, Release);
        Some(Swap { stub, real })
    };
    stubs().filter_map(swap).collect()
}

/// Makes the symbols of an allocator name the stubs.
fn rename(module: &Module, swaps: &[Swap]) -> Option<()> {
    for export in module.exports() {
        let is_plain = export.kind == STT_FUNC;
        let is_wanted = is_plain || swaps.iter().any(|it| it.stub.name == export.name);
        let real = is_wanted.then(|| resolved(&export)).flatten();
        let Some(swap) = swaps.iter().find(|it| Some(it.real) == real) else {
            continue;
        };
        let value = (swap.stub.entry as usize).wrapping_sub(module.linkage.bias);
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

/// Replaces the addresses of the allocator's functions in a module's data: in its tables of imports,
/// in the loader's own pointers to `malloc` and `free`, and in variables.
fn rebind(module: &Module, swaps: &[Swap]) -> Option<()> {
    let reals = || swaps.iter().map(|it| it.real);
    let (bounds, mut found) = (reals().min()?..=reals().max()?, Vec::new());
    let mut words = [0u64; 512];
    for data in module.data(MOST_ZEROED) {
        // A constructor may have protected some of it.
        for page in (data.start / 4096 * 4096..data.end).step_by(4096) {
            let read = sys::peek(page as u64, &mut words);
            let slots = (page..)
                .step_by(8)
                .zip(words[..read].iter().map(|&it| it as usize));
            let slots = slots.filter(|(slot, word)| bounds.contains(word) && data.contains(slot));
            found.extend(
                slots.filter_map(|(slot, word)| Some((reals().position(|it| it == word)?, slot))),
            );
        }
    }
    found.sort_unstable();
    // SAFETY: the slot has the address of a function, and the stub does what that does.
    let write = |(swap, slot): (usize, usize)| unsafe {
        module.write(slot, swaps[swap].stub.entry as usize)
    };
    found.into_iter().all(write).then_some(())
}

/// devsan allocates unseen, so that its records are in no block. But it also frees what the C library
/// has allocated for it, and that must be seen.
fn rebind_own(module: &Module, swaps: &[Swap]) -> Option<()> {
    let mut is_done = true;
    // SAFETY: the module is pinned, and each slot is for the function of that name.
    unsafe {
        module.linkage.each_import(|import| {
            if let Some(Swap { stub, real }) = swaps.iter().find(|it| it.stub.name == import.name) {
                let is_free = import.name == c"free";
                is_done &= module.write(
                    import.slot,
                    if is_free { stub.entry as usize } else { *real },
                );
            }
        });
    }
    is_done.then_some(())
}

/// The constructors of linked libraries have run, and what they allocated may come to hold the only
/// pointer to a buffer. glibc's first heap is a row of chunks, each with its size in its second word
/// and, in the lowest bit of that, whether the one before is in use.
fn adopt_glibc_blocks() {
    // SAFETY: neither call changes anything.
    let (end, len) = unsafe { (libc::sbrk(0) as u64, libc::mallinfo().arena as u64) };
    let (mut chunks, mut at) = (Vec::new(), end.wrapping_sub(len).wrapping_add(15) / 16 * 16);
    while at < end {
        match sys::peek_word(at + 8) {
            Some(word) if (32..=end - at).contains(&(word & !15)) => {
                chunks.push((at, word));
                at += word & !15;
            }
            // The heap is in several parts, or another thread is changing it.
            _ => return,
        }
    }
    for pair in chunks.windows(2).filter(|pair| pair[1].1 & 1 != 0) {
        heap::adopt(Span::new(pair[0].0 + 16, (pair[0].1 & !15) - 8));
    }
}
