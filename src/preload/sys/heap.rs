//! devsan's heap: the process's `malloc`, but for the moments at which that may not be called.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use super::Backoff;

/// The reserve grows by chunks, each twice the last, so that it takes little of a limited address space.
const FIRST_CHUNK: usize = 1 << 20;
/// The largest alignment that the reserve serves.
const CHUNK_ALIGN: usize = 4096;

/// Mapped in order, and never unmapped.
static CHUNKS: [AtomicPtr<u8>; 20] = [const { AtomicPtr::new(null_mut()) }; _];
/// How many bytes of each chunk have been handed out.
static USED: [AtomicUsize; 20] = [const { AtomicUsize::new(0) }; _];
/// By the logarithm of their size: freed blocks, each with the address of the next in its first word.
static FREED: [AtomicPtr<u8>; 64] = [const { AtomicPtr::new(null_mut()) }; _];
/// The thread that is in [`without_malloc`], or 0. It alone changes the reserve.
static OWNER: AtomicUsize = AtomicUsize::new(0);

/// What `body` allocates comes from a reserve. A block that it frees stays allocated if it is `malloc`'s,
/// as does one of the reserve's that is freed later. Threads take turns here.
pub fn without_malloc<T>(body: impl FnOnce() -> T) -> T {
    struct Turn;
    impl Drop for Turn {
        fn drop(&mut self) {
            OWNER.store(0, Release);
        }
    }
    if avoids_malloc() {
        return body();
    }
    let mut backoff = Backoff::default();
    while OWNER
        .compare_exchange(0, this_thread(), Acquire, Relaxed)
        .is_err()
    {
        backoff.pause();
    }
    let _turn = Turn;
    body()
}

/// In a new child, where the thread that had the reserve may not exist.
pub fn reclaim_reserve() {
    if !avoids_malloc() {
        OWNER.store(0, Relaxed);
    }
}

fn this_thread() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

#[inline]
fn avoids_malloc() -> bool {
    let owner = OWNER.load(Relaxed);
    owner != 0 && owner == this_thread()
}

#[inline]
fn is_mallocs(block: *mut u8) -> bool {
    let starts = CHUNKS.iter().map(|start| start.load(Relaxed).addr());
    let mut chunks = starts.take_while(|&start| start != 0).enumerate();
    !chunks.any(|(index, start)| block.addr().wrapping_sub(start) < FIRST_CHUNK << index)
}

/// The logarithm of the size of the reserve's block for a layout. The block is aligned to that, up to a page.
fn class_of(layout: Layout) -> usize {
    let size = layout.size().max(layout.align()).max(size_of::<usize>());
    size.next_power_of_two().ilog2() as usize
}

#[cold]
fn from_reserve(layout: Layout) -> Option<*mut u8> {
    let class = Some(class_of(layout)).filter(|_| layout.align() <= CHUNK_ALIGN)?;
    let freed = FREED[class].load(Relaxed);
    if !freed.is_null() {
        // SAFETY: `to_reserve` has put the link there.
        FREED[class].store(unsafe { freed.cast::<*mut u8>().read() }, Relaxed);
        return Some(freed);
    }
    let size = 1usize << class;
    for (index, used) in USED.iter().enumerate() {
        let (start, offset) = (
            chunk(index)?,
            used.load(Relaxed).next_multiple_of(size.min(CHUNK_ALIGN)),
        );
        if offset + size <= FIRST_CHUNK << index {
            used.store(offset + size, Relaxed);
            return Some(start.wrapping_add(offset));
        }
    }
    None
}

/// # Safety
/// The block must be one that [`from_reserve`] gave for this layout, and that is no longer used.
#[cold]
unsafe fn to_reserve(block: *mut u8, layout: Layout) {
    let freed = &FREED[class_of(layout)];
    // SAFETY: every block has room and alignment for a pointer.
    unsafe { block.cast::<*mut u8>().write(freed.load(Relaxed)) };
    freed.store(block, Release);
}

fn chunk(index: usize) -> Option<*mut u8> {
    if CHUNKS[index].load(Relaxed).is_null() {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new mapping, wherever there is room.
        let mapped = unsafe { libc::mmap(null_mut(), FIRST_CHUNK << index, access, flags, -1, 0) };
        (mapped != libc::MAP_FAILED).then(|| CHUNKS[index].store(mapped.cast(), Relaxed))?;
    }
    Some(CHUNKS[index].load(Relaxed))
}

pub struct Heap;

// SAFETY: a block is the system's, and goes back there or nowhere; or it is a part of the reserve,
// which one thread at a time hands out and takes back.
unsafe impl GlobalAlloc for Heap {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let reserved = avoids_malloc().then(|| from_reserve(layout)).flatten();
        // SAFETY: the caller's promise.
        reserved.unwrap_or_else(|| unsafe { System.alloc(layout) })
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise, and each block goes back to where it came from.
        unsafe {
            match (is_mallocs(block), avoids_malloc()) {
                (true, false) => System.dealloc(block, layout),
                (false, true) => to_reserve(block, layout),
                _ => {}
            }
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
                self.dealloc(block, layout);
            }
            moved
        }
    }
}
