//! The annotations of a program's own sub-allocator. Null is neither a pool nor a chunk.

use std::collections::BTreeMap;

use devsan_shadow::{Origin, Span, State};

use super::{report, report_leaks, scope, state};
use crate::process::{Call, Lock};
use crate::report::sink;

/// How many chunks of no bytes are out at each address. An allocator may give them any address,
/// that of a real chunk too, and need not take them back.
static EMPTY: Lock<BTreeMap<u64, u64>> = Lock::new(BTreeMap::new());

pub fn create(span: Span) {
    if span.start != 0 {
        state().shadow.create_pool(span);
    }
}

/// Chunks that are still out have leaked.
pub fn destroy(call: &Call, base: u64) {
    let leaks = state().shadow.destroy_pool(base);
    match leaks {
        Some(leaks) if leaks.is_empty() => {}
        Some(leaks) => report_leaks(leaks, Some(call.site()), scope::current()),
        None if base == 0 => {}
        None => sink::warn(format_args!(
            "{} was given an address that starts no pool; a pool also ends when its memory is freed",
            call.name
        )),
    }
}

pub fn allocate(call: &Call, span: Span) {
    if span.start == 0 {
        return;
    }
    if span.len == 0 {
        *EMPTY.lock().entry(span.start).or_default() += 1;
        return;
    }
    sink::count_allocation();
    let site = call.site();
    if !state().shadow.allocate_chunk(span, site, scope::current()) {
        sink::warn(format_args!(
            "{} was given a chunk that is in no pool",
            call.name
        ));
    }
}

pub fn free(call: &Call, address: u64) {
    if address == 0 || free_empty(address) {
        return;
    }
    let site = call.site();
    let freed = state().shadow.free_chunk(address, site, scope::current());
    if let Err(finding) = freed {
        report(*finding);
    }
}

/// Whether a chunk of no bytes accounts for this free.
fn free_empty(address: u64) -> bool {
    if !EMPTY.lock().contains_key(&address) {
        return false;
    }
    // If a real chunk starts here too, nothing says which is meant. One of the two is still out,
    // and from now on it passes for the empty one.
    if forget_chunk_at(address) {
        return true;
    }
    let mut empty = EMPTY.lock();
    if let Some(count @ 2..) = empty.remove(&address) {
        empty.insert(address, count - 1);
    }
    true
}

fn forget_chunk_at(address: u64) -> bool {
    let shadow = &mut state().shadow;
    let starts_here = shadow.innermost(address).is_some_and(|buffer| {
        let it = &shadow[buffer];
        (it.origin, it.state, it.user.start) == (Origin::Chunk, State::Live, address)
    });
    if starts_here {
        shadow.disown(Origin::Chunk, Span::new(address, 1));
    }
    starts_here
}
