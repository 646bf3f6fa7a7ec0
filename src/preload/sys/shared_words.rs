//! Memory that a device reads or writes behind the host's back.

use std::ops::Deref;
use std::sync::atomic::AtomicU64;

pub struct SharedWords {
    words: &'static [AtomicU64],
    /// A driver has allocated them, and takes them back.
    pub is_lent: bool,
}

impl SharedWords {
    /// # Safety
    /// So many words must stay at `address` for as long as they are read or written.
    pub unsafe fn lent(address: u64, count: usize) -> Self {
        // SAFETY: the caller's promise.
        let words = unsafe { std::slice::from_raw_parts(address as *const AtomicU64, count) };
        Self {
            words,
            is_lent: true,
        }
    }

    pub fn address(&self) -> u64 {
        self.as_ptr().addr() as u64
    }

    /// Whole pages of zeroes. A fork does not make them copy-on-write, which would leave the device with the old ones.
    pub fn new(count: usize) -> Option<Self> {
        let (protection, flags) = (
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_SHARED | libc::MAP_ANONYMOUS,
        );
        // SAFETY: a new mapping replaces nothing, and is aligned and zeroed. No borrow of it outlives `self`.
        unsafe {
            let start = libc::mmap(
                std::ptr::null_mut(),
                count * size_of::<u64>(),
                protection,
                flags,
                -1,
                0,
            );
            (start != libc::MAP_FAILED).then(|| Self {
                words: std::slice::from_raw_parts(start.cast(), count),
                is_lent: false,
            })
        }
    }
}

impl Deref for SharedWords {
    type Target = [AtomicU64];

    #[inline]
    fn deref(&self) -> &[AtomicU64] {
        self.words
    }
}

impl Drop for SharedWords {
    fn drop(&mut self) {
        if !self.is_lent {
            // SAFETY: it is this mapping, which nothing borrows any more.
            unsafe { libc::munmap(self.address() as _, size_of_val(self.words)) };
        }
    }
}
