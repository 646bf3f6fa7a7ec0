//! devsan's heap: the process's `malloc`, but for the moments at which that may not be called.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::Relaxed};

/// Mapped on first use, and handed out once, from the start.
struct Reserve {
    start: AtomicPtr<u8>,
    len: usize,
    used: AtomicUsize,
}

/// The small one is enough for all but a report, and takes little of a limited address space.
static RESERVES: [Reserve; 2] = [Reserve::new(1 << 20), Reserve::new(1 << 32)];
/// The thread that is in [`without_malloc`], or 0.
static AVOIDING: AtomicUsize = AtomicUsize::new(0);

/// What `body` allocates comes from a reserve, and what it frees stays allocated. Only one thread
/// at a time may be here.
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
    !RESERVES.iter().any(|reserve| reserve.holds(block))
}

#[cold]
fn from_reserve(layout: Layout) -> Option<*mut u8> {
    RESERVES.iter().find_map(|reserve| reserve.take(layout))
}

impl Reserve {
    const fn new(len: usize) -> Self {
        Self {
            start: AtomicPtr::new(null_mut()),
            len,
            used: AtomicUsize::new(0),
        }
    }

    #[inline]
    fn holds(&self, block: *mut u8) -> bool {
        let start = self.start.load(Relaxed);
        !start.is_null() && block.addr().wrapping_sub(start.addr()) < self.len
    }

    fn take(&self, layout: Layout) -> Option<*mut u8> {
        let room = layout.size().checked_add(layout.align())?;
        let grow = |used: usize| used.checked_add(room).filter(|&end| end <= self.len);
        let offset = self.used.try_update(Relaxed, Relaxed, grow).ok()?;
        let block = self.start()?.wrapping_add(offset);
        Some(block.wrapping_add(block.align_offset(layout.align())))
    }

    fn start(&self) -> Option<*mut u8> {
        if self.start.load(Relaxed).is_null() {
            let access = libc::PROT_READ | libc::PROT_WRITE;
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
            // SAFETY: a new mapping, wherever there is room.
            let mapped = unsafe { libc::mmap(null_mut(), self.len, access, flags, -1, 0) };
            (mapped != libc::MAP_FAILED).then(|| self.start.store(mapped.cast(), Relaxed))?;
        }
        Some(self.start.load(Relaxed))
    }
}

pub struct Heap;

// SAFETY: a block is the system's, and goes back there or nowhere; or it is a part of a reserve
// that is handed out once.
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
