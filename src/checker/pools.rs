//! The annotations of a program's own sub-allocator.

use devsan_shadow::Span;

use super::{report, report_leaks, scope, state};
use crate::process::Call;
use crate::report::sink;

pub fn create(span: Span) {
    state().shadow.create_pool(span);
}

/// Chunks that are still out have leaked.
pub fn destroy(call: &Call, base: u64) {
    let leaks = state().shadow.destroy_pool(base);
    match leaks {
        Some(leaks) => report_leaks(leaks, Some(call.site())),
        None => sink::warn(format_args!(
            "{} was given an address that starts no pool",
            call.name
        )),
    }
}

pub fn allocate(call: &Call, span: Span) {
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
    let site = call.site();
    let freed = state().shadow.free_chunk(address, site, scope::current());
    if let Err(finding) = freed {
        report(*finding);
    }
}
