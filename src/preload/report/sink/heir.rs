//! Hands "there was a finding" on to the program that this process becomes by `exec`.
//!
//! The environment and the descriptors are the program's own, and there may be no disk. Linux keeps
//! the limit on file locks across an `exec` and has not enforced it since 2.4, so that holds the mark.

use libc::{RLIMIT_LOCKS, rlimit};

/// A child inherits the limit too, so the mark names its process.
fn mark() -> u64 {
    0x0de5_a400 << 32 | u64::from(std::process::id())
}

fn limit() -> rlimit {
    let mut limit = rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: it only fills in `limit`.
    unsafe { libc::getrlimit(RLIMIT_LOCKS, &raw mut limit) };
    limit
}

pub(super) fn bequeath_finding() {
    // SAFETY: it only reads its argument.
    unsafe {
        libc::setrlimit(
            RLIMIT_LOCKS,
            &rlimit {
                rlim_cur: mark(),
                ..limit()
            },
        )
    };
}

pub(super) fn has_inherited_finding() -> bool {
    limit().rlim_cur == mark()
}
