//! Making memory resident, and what devsan's own transfers must then leave alone.
//!
//! At every submission, Intel's driver moves each resident shared buffer to its GPU, whatever the work
//! is. A system call on such a buffer would then fail, or another thread's write be lost.

use std::cell::Cell;

use devsan_shadow::{Memory, Span};

use super::abi::{Handle, Status};
use super::calls::calls;
use super::hardware;
use crate::checker::{Call, Code, View, unless_refused};
use crate::process::checker;
use crate::sys::{Lock, is_readable};

calls! { pub static CALLS, exported = true;
    Before fn zeContextMakeMemoryResident(context: Handle, gpu: Handle, address: u64, size: u64) = |call, _, next| {
        let real = |block: Span| checker().with_memory(|| next(context, gpu, block.start, block.len));
        with_block(call, Span::new(address, size), real).on_success(|| note_resident(gpu, address))
    };
    Before fn zeContextEvictMemory(context: Handle, gpu: Handle, address: u64, size: u64) = |call, _, next| {
        // A later buffer in its block would not be resident.
        checker().never_reuse(address);
        with_block(call, Span::new(address, size), |block| next(context, gpu, block.start, block.len))
    };
}

/// The blocks of resident shared buffers. One stays resident in the quarantine, where it is not in use.
static SHARED: Lock<Vec<Span>> = Lock::new(Vec::new());

thread_local! {
    static MAY_MIGRATE: Cell<bool> = const { Cell::new(false) };
}

/// Intel's driver takes the address for the start of an allocation, and maps all of that there on another card.
fn with_block(call: &Call, span: Span, real: impl FnOnce(Span) -> Status) -> Status {
    let named = match checker().view(span.start) {
        View::Buffer(buffer) if buffer.is_padded() && !buffer.is_guarded => buffer.block,
        _ => span,
    };
    unless_refused(checker().range(call, span), || real(named))
}

fn note_resident(gpu: Handle, address: u64) {
    let is_migrating = |buffer: &crate::checker::Known| {
        buffer.memory == Memory::Shared && !hardware::is_integrated(gpu)
    };
    if let Some(buffer) = checker().lookup(address).filter(is_migrating) {
        let mut shared = SHARED.lock();
        if !shared.contains(&buffer.block) {
            shared.push(buffer.block);
        }
    }
}

/// For work of devsan's that comes just before a submission of the program's, or after its last.
#[inline]
pub fn with_migration<T>(work: impl FnOnce() -> T) -> T {
    MAY_MIGRATE.set(true);
    let result = work();
    MAY_MIGRATE.set(false);
    result
}

/// Whether a transfer of devsan's own would take a buffer away from the host.
pub fn would_take_from_host() -> bool {
    if MAY_MIGRATE.get() || checker().is_ending() {
        return false;
    }
    let blocks = SHARED.lock().clone();
    let is_live = |block: &Span| {
        checker()
            .lookup(block.start)
            .is_some_and(|now| now.live && (now.block, now.memory) == (*block, Memory::Shared))
    };
    let (live, freed): (Vec<_>, Vec<_>) = blocks.into_iter().partition(is_live);
    if !freed.is_empty() {
        SHARED.lock().retain(|block| !freed.contains(block));
    }
    live.iter().any(|block| is_readable(block.start))
}
