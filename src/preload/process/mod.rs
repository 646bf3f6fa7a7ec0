//! Living in someone else's process: start, exit, fork, symbols, re-entry and stacks.

#[macro_use]
pub mod stack;

mod call;
pub mod dlsym;
mod exit;
pub mod hook;
pub mod library;
mod lock;
pub mod rebind;
pub mod reentry;
pub mod sanitizers;
mod start;

pub use self::call::{Call, thread_id};
pub use self::exit::{at_exit_before_driver, die};
pub use self::lock::Lock;
pub use self::start::{change_options, options, start};

/// Whether the host can read the byte at `address`. If the kernel will not say, it can.
pub fn is_readable(address: u64) -> bool {
    let mut byte = 0u8;
    let into = libc::iovec {
        iov_base: (&raw mut byte).cast(),
        iov_len: 1,
    };
    let from = libc::iovec {
        iov_base: address as *mut _,
        iov_len: 1,
    };
    // The raw call, as sanitizers would check `from` in the wrapper.
    // SAFETY: the kernel validates `from`, and writes at most one byte, to `byte`.
    let read = unsafe {
        libc::syscall(
            libc::SYS_process_vm_readv,
            libc::getpid(),
            &into,
            1usize,
            &from,
            1usize,
            0usize,
        )
    };
    read == 1 || std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}
