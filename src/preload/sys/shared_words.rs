//! Memory that a device writes to behind the host's back.

use std::ops::Deref;
use std::sync::atomic::AtomicU64;

/// Whole pages of zeroes. A fork does not make them copy-on-write, which would leave the device with the old ones.
pub struct SharedWords(&'static [AtomicU64]);

impl SharedWords {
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
            (start != libc::MAP_FAILED)
                .then(|| Self(std::slice::from_raw_parts(start.cast(), count)))
        }
    }
}

impl Deref for SharedWords {
    type Target = [AtomicU64];

    #[inline]
    fn deref(&self) -> &[AtomicU64] {
        self.0
    }
}

impl Drop for SharedWords {
    fn drop(&mut self) {
        // SAFETY: it is this mapping, which nothing borrows any more.
        unsafe { libc::munmap(self.0.as_ptr().cast_mut().cast(), size_of_val(self.0)) };
    }
}
