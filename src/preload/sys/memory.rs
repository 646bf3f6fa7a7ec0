//! Touching memory that may not be there. The kernel does it, and fails where we would crash.

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
use std::ffi::{c_long, c_void};

use devsan_shadow::PAGE;

/// Whether the host can read the byte at `address`. If the kernel will not say, it can.
pub fn is_readable(address: u64) -> bool {
    peek(address, &mut [0u8]) == 1 || errno() != libc::EFAULT
}

/// Whether anything is mapped at `address`, readable or not. If the kernel will not say, it is.
pub fn is_mapped(address: u64) -> bool {
    // SAFETY: this asks for nothing to be written back.
    let result =
        unsafe { libc::syscall(libc::SYS_msync, address / PAGE * PAGE, 1, libc::MS_ASYNC) };
    result == 0 || errno() != libc::ENOMEM
}

/// Reads numbers up to the first page that cannot be read, and returns how many.
pub fn peek<T: Copy + Into<u64>>(address: u64, into: &mut [T]) -> usize {
    let (call, len) = (libc::SYS_process_vm_readv, size_of_val(into));
    // SAFETY: the kernel writes only to `into`, whose numbers can have any bytes.
    unsafe { transfer(call, into.as_mut_ptr().cast(), address, len) / size_of::<T>() }
}

/// Whether the kernel does this for the process at all. A filter of system calls may forbid it.
pub fn can_peek() -> bool {
    let word = 0u64;
    peek_word((&raw const word).expose_provenance() as u64).is_some()
}

pub fn peek_word(address: u64) -> Option<u64> {
    let mut word = [0];
    (peek(address, &mut word) == 1).then_some(word[0])
}

/// Writes a word, if its page can be written.
///
/// # Safety
/// Nothing may depend on what is there.
pub unsafe fn poke_word(address: u64, mut word: u64) {
    // SAFETY: the caller's promise.
    unsafe {
        transfer(
            libc::SYS_process_vm_writev,
            (&raw mut word).cast(),
            address,
            8,
        )
    };
}

/// The raw call, as sanitizers would check the address in its wrapper.
unsafe fn transfer(call: c_long, ours: *mut c_void, address: u64, iov_len: usize) -> usize {
    let [ours, theirs] = [ours, address as _].map(|iov_base| libc::iovec { iov_base, iov_len });
    // The thread is named, and not the process, whose first thread may have ended.
    // SAFETY: the kernel validates `theirs`, and the caller vouches for the rest.
    let done =
        unsafe { libc::syscall(call, libc::gettid(), &ours, 1usize, &theirs, 1usize, 0usize) };
    done.max(0) as usize
}

fn errno() -> i32 {
    std::io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

/// For work inside a call whose caller may look at `errno` afterwards.
#[inline]
pub fn keeping_errno<T>(body: impl FnOnce() -> T) -> T {
    let before = errno();
    let result = body();
    // SAFETY: it is this thread's variable.
    unsafe { libc::__errno_location().write(before) };
    result
}

/// Starts to bring a value into the processor's cache, with the line before it, where an allocation has its header.
#[inline]
pub fn prefetch<T>(value: *const T) {
    const LINE: isize = 64;
    for offset in (-LINE..size_of::<T>() as isize + LINE).step_by(LINE as usize) {
        // SAFETY: a prefetch cannot fault, and every processor of this architecture has it.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(value.cast::<i8>().wrapping_offset(offset)) };
    }
}
