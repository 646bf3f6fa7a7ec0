//! The unmapped addresses around a buffer with guard pages, on AMD's GPUs.
//!
//! ROCr 6.3 backs every address that it reserves with host memory, so it cannot be asked for gaps of
//! gigabytes. But a GPU shares its addresses with the host. So the gaps are an inaccessible mapping
//! of the host's, and the runtime is asked to reserve only a hole in the middle.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use devsan_shadow::{PAGE, Span};
use parking_lot::{Mutex, MutexGuard};

use crate::sys::Lock;

/// A GPU can use large pages only for a mapping that starts on one.
const LARGE_PAGE: u64 = 2 << 20;

enum Hole {
    /// The runtime was offered so many bytes.
    Offered(u64),
    /// The runtime still counts it as reserved. Its gaps stay, or a new block could get the same address.
    Abandoned,
}

/// By start.
static HOLES: Lock<BTreeMap<u64, Hole>> = Lock::new(BTreeMap::new());

/// To be held while a hole is mapped or unmapped. One thread's work would land in another's hole, and
/// HIP 6 corrupts its tables if an address is reserved while its last reservation is being freed.
pub fn exclusive() -> Option<MutexGuard<'static, ()>> {
    static MAPPING: Mutex<()> = Mutex::new(());
    // The wait has a limit, because the thread that holds the lock does not exist in a forked child.
    MAPPING.try_lock_for(Duration::from_secs(10))
}

/// Makes an inaccessible mapping, and returns its start.
fn occupy(span: Span, placement: i32) -> Option<u64> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | placement;
    // SAFETY: it replaces no mapping.
    let base = unsafe {
        libc::mmap(
            span.start as _,
            span.len as usize,
            libc::PROT_NONE,
            flags,
            -1,
            0,
        )
    };
    (base != libc::MAP_FAILED).then_some(base as u64)
}

pub fn reserve(len: u64) -> Option<u64> {
    let room = len.checked_add(LARGE_PAGE - PAGE)?;
    let room = Span::new(occupy(Span::new(0, room), 0)?, room);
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
    HOLES.lock().insert(span.start, Hole::Offered(span.len));
    release(span);
    let taken = Span::new(take()?, span.len);
    if taken != span {
        give_back(taken);
    }
    (taken == span).then_some(())
}

/// Has `give_back` end the runtime's reservation of a span that it has just unmapped. ROCr may have
/// called `munmap` on the span then, and calls it again now. So if another thread has mapped something
/// there in between, the reservation stays.
pub fn take_back(span: Span, give_back: impl FnOnce(Span)) {
    /// Otherwise the span is still ROCr's, which is why it cannot be occupied.
    static LEAVES_HOLES: AtomicBool = AtomicBool::new(false);
    let is_covered = occupy(span, libc::MAP_FIXED_NOREPLACE).is_some();
    if !LEAVES_HOLES.fetch_or(is_covered, Relaxed) || is_covered {
        give_back(span);
    } else {
        HOLES.lock().insert(span.start, Hole::Abandoned);
    }
}

/// By now the hole may be anybody's, so it is left alone.
pub fn unreserve(reservation: Span) {
    let within = reservation.start..=reservation.last();
    let hole = HOLES.lock().extract_if(within, |_, _| true).next();
    match hole {
        Some((start, Hole::Offered(len))) => release_around(reservation, Span::new(start, len)),
        Some((_, Hole::Abandoned)) => {}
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
