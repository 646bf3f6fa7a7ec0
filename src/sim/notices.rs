//! What both simulators say of their own limits. devsan listens if it is in the process, so that its reports say the same.

use std::collections::BTreeSet;
use std::ffi::{CString, c_char};
use std::io::{self, Write};
use std::sync::{Mutex, OnceLock, PoisonError};

/// So many skipped kernels are named. A test suite may have hundreds.
const MOST_NAMED: usize = 8;

/// devsan has the same declaration.
#[repr(C)]
pub struct Listener {
    /// The text may have the symbol of a kernel in it, which is given again. Both are C strings.
    warn: extern "C" fn(text: *const c_char, symbol: *const c_char),
    count_skipped_launch: extern "C" fn(),
}

static LISTENER: OnceLock<&Listener> = OnceLock::new();

#[unsafe(no_mangle)]
extern "C" fn devsan_sim_listen(listener: &'static Listener) {
    LISTENER.get_or_init(|| listener);
}

/// Warns once.
pub fn warn(text: &str) {
    warn_about(text, "");
}

fn warn_about(text: &str, symbol: &str) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if !SAID
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .insert(text.into())
    {
        return;
    }
    match (LISTENER.get(), CString::new(text), CString::new(symbol)) {
        (Some(listener), Ok(text), Ok(symbol)) => (listener.warn)(text.as_ptr(), symbol.as_ptr()),
        _ => _ = io::stderr().write_all(format!("devsan: warning: {text}\n").as_bytes()),
    }
}

/// A launch of `kernel` has had its turn, and has not run. `why` completes "a kernel is skipped if".
pub fn skipped(kernel: &str, why: &str) {
    static NAMED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    LISTENER
        .get()
        .inspect(|listener| (listener.count_skipped_launch)());
    let mut named = NAMED.lock().unwrap_or_else(PoisonError::into_inner);
    if named.len() < MOST_NAMED {
        named.insert(kernel.into());
    }
    let is_named = named.contains(kernel);
    drop(named);
    if is_named {
        let text = format!(
            "the simulated GPU cannot run kernel \"{kernel}\", so each launch of it is skipped and writes nothing"
        );
        warn_about(&text, kernel);
    } else {
        warn("the simulated GPU skips more kernels, which are not named");
    }
    warn(&format!("a kernel is skipped if {why}"));
}

/// Ends the process unless its limits leave room for a GPU's memory, which is a sparse file that is mapped. The kernel
/// would kill it for the one, and a runtime would abort for the other.
pub fn require_room(file_size: u64, address_space: u64) {
    let limits = [
        (libc::RLIMIT_FSIZE, file_size, "the size of a file", 'f'),
        (libc::RLIMIT_AS, address_space, "address space", 'v'),
    ];
    for (resource, needed, what, flag) in limits {
        let mut limit = libc::rlimit {
            rlim_cur: 0,
            rlim_max: 0,
        };
        // SAFETY: it fills in the structure.
        unsafe { libc::getrlimit(resource, &raw mut limit) };
        if limit.rlim_cur < needed {
            let (needed, allowed) = (needed >> 20, limit.rlim_cur >> 20);
            let line = format!(
                "devsan: the simulated GPU needs a limit of {needed} MiB on {what}, and `ulimit -{flag}` allows {allowed} MiB; \
                 raise that limit, as nearly none of it becomes real memory or disk space\n"
            );
            let _ = io::stderr().write_all(line.as_bytes());
            // SAFETY: it takes no pointer. Exit handlers would call the driver, which is half made.
            unsafe { libc::_exit(2) }
        }
    }
}
