//! devsan's heap: the process's `malloc`, but for the moments at which that may not be called.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const RESERVE_BYTES: usize = 1 << 20;

/// Handed out once, from the start. It costs no memory until then.
static mut RESERVE: [u8; RESERVE_BYTES] = [0; RESERVE_BYTES];
static RESERVE_USED: AtomicUsize = AtomicUsize::new(0);
/// The thread that is in [`without_malloc`], or 0.
static AVOIDING: AtomicUsize = AtomicUsize::new(0);

/// For `_exit` and a forked child: a signal handler may get to either while its thread is inside
/// `malloc`. What `body` allocates comes from a reserve, and what it frees stays allocated. Only
/// one thread at a time may be here.
pub fn without_malloc<T>(body: impl FnOnce() -> T) -> T {
    AVOIDING.store(this_thread(), Relaxed);
    let result = body();
    AVOIDING.store(0, Relaxed);
    result
}

fn this_thread() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

#[inline]
fn avoids_malloc() -> bool {
    let avoiding = AVOIDING.load(Relaxed);
    avoiding != 0 && avoiding == this_thread()
}

#[inline]
fn is_mallocs(block: *mut u8) -> bool {
    block.addr().wrapping_sub((&raw const RESERVE).addr()) >= RESERVE_BYTES
}

#[cold]
fn from_reserve(layout: Layout) -> Option<*mut u8> {
    let room = layout.size().checked_add(layout.align())?;
    let grow = |used: usize| used.checked_add(room).filter(|&end| end <= RESERVE_BYTES);
    let start = RESERVE_USED.try_update(Relaxed, Relaxed, grow).ok()?;
    let start = (&raw mut RESERVE).cast::<u8>().wrapping_add(start);
    Some(start.wrapping_add(start.align_offset(layout.align())))
}

pub struct Heap;

// SAFETY: a block is the system's, and goes back there or nowhere; or it is a part of the reserve
// that is handed out once, and so is still zero.
unsafe impl GlobalAlloc for Heap {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let reserved = avoids_malloc().then(|| from_reserve(layout)).flatten();
        // SAFETY: the caller's promise.
        reserved.unwrap_or_else(|| unsafe { System.alloc(layout) })
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if is_mallocs(block) && !avoids_malloc() {
            // SAFETY: the caller's promise.
            unsafe { System.dealloc(block, layout) };
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promise, which covers the new layout too.
        unsafe {
            if is_mallocs(block) && !avoids_malloc() {
                return System.realloc(block, layout, size);
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, layout.size().min(size));
            }
            moved
        }
    }
}
