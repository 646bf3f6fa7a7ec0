//! The unmapped addresses around a buffer with guard pages, on AMD's GPUs.
//!
//! ROCr 6.3 backs every address that it reserves with host memory, so it cannot be asked for gaps of
//! gigabytes. But a GPU shares its addresses with the host. So the gaps are an inaccessible mapping
//! of the host's, and the runtime is asked to reserve only a hole in the middle.

use std::collections::BTreeMap;

use devsan_shadow::{PAGE, Span};

use crate::sys::Lock;

/// A GPU can use large pages only for a mapping that starts on one.
const LARGE_PAGE: u64 = 2 << 20;

/// The length of each hole, by its start.
static HOLES: Lock<BTreeMap<u64, u64>> = Lock::new(BTreeMap::new());

pub fn reserve(len: u64) -> Option<u64> {
    let room = len.checked_add(LARGE_PAGE - PAGE)?;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: the kernel picks the addresses.
    let base = unsafe {
        libc::mmap(
            std::ptr::null_mut(),
            room as usize,
            libc::PROT_NONE,
            flags,
            -1,
            0,
        )
    };
    let room = Span::new((base != libc::MAP_FAILED).then_some(base as u64)?, room);
    let start = room.start.next_multiple_of(LARGE_PAGE);
    release_around(room, Span::new(start, len));
    Some(start)
}

/// Hands a span of a reservation to the runtime. `take` asks that for these very addresses, and
/// `give_back` returns any others that it gave because another thread was faster.
pub fn hand_over(
    span: Span,
    take: impl FnOnce() -> Option<u64>,
    give_back: impl FnOnce(Span),
) -> Option<()> {
    HOLES.lock().insert(span.start, span.len);
    release(span);
    let taken = Span::new(take()?, span.len);
    if taken != span {
        give_back(taken);
    }
    (taken == span).then_some(())
}

/// By now the hole may be anybody's, so it is left alone.
pub fn unreserve(reservation: Span) {
    let within = reservation.start..=reservation.last();
    let hole = HOLES.lock().extract_if(within, |_, _| true).next();
    match hole {
        Some((start, len)) => release_around(reservation, Span::new(start, len)),
        None => release(reservation),
    }
}

fn release_around(whole: Span, kept: Span) {
    release(Span::new(whole.start, kept.start - whole.start));
    release(Span::new(kept.last() + 1, whole.last() - kept.last()));
}

fn release(span: Span) {
    // SAFETY: the span is empty, or a part of a mapping that `reserve` made and nothing uses.
    unsafe { libc::munmap(span.start as _, span.len as usize) };
}
