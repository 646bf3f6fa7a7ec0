//! Telling the driver of a kernel's access to memory that is not there.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::wire::Reply;

const PAGE: usize = 4096;

static HAS_SCRATCH_PAGE: AtomicBool = AtomicBool::new(false);

pub fn start(has_scratch_page: bool) {
    HAS_SCRATCH_PAGE.store(has_scratch_page, Relaxed);
    let mut none = MaybeUninit::uninit();
    // SAFETY: the set is filled before it is read. The program may have blocked signals, or ignored its children.
    unsafe {
        libc::sigemptyset(none.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, none.as_ptr(), std::ptr::null_mut());
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
    }
}

/// Must come before each launch, as an engine's compiler puts its own handlers in place.
pub fn catch() {
    // SAFETY: zeroes are an empty action, and the handler has the type that `SA_SIGINFO` asks for.
    unsafe {
        let action = libc::sigaction {
            sa_sigaction: handle as *const () as usize,
            sa_flags: libc::SA_SIGINFO,
            ..std::mem::zeroed()
        };
        for signal in [libc::SIGSEGV, libc::SIGBUS] {
            libc::sigaction(signal, &raw const action, std::ptr::null_mut());
        }
    }
}

extern "C" fn handle(_: c_int, info: &libc::siginfo_t, context: &libc::ucontext_t) {
    /// In the error code of a page fault.
    const WRITE: i64 = 2;
    let register = |name: c_int| context.uc_mcontext.gregs[name as usize];
    if let Some(library) = engines_library_at(register(libc::REG_RIP) as _) {
        eprintln!("a segmentation fault in {library}");
        crate::end();
    }
    // The processor gives no address if that is not even one that could be mapped.
    // SAFETY: the union has an address for both signals.
    let address = (info.si_code != libc::SI_KERNEL).then(|| unsafe { info.si_addr() }.addr());
    if !(HAS_SCRATCH_PAGE.load(Relaxed) && address.is_some_and(map_scratch_page)) {
        crate::reply(&Reply::Fault {
            address,
            is_write: register(libc::REG_ERR) & WRITE != 0,
        });
        crate::end();
    }
}

/// A kernel's code is in no file, or in one that is named after the kernel. It also calls the C library to copy.
fn engines_library_at(code: *const c_void) -> Option<String> {
    let mut found = MaybeUninit::uninit();
    // SAFETY: the call fills the structure in if it succeeds, and the name is then a C string.
    let path = unsafe {
        (libc::dladdr(code, found.as_mut_ptr()) != 0)
            .then(|| CStr::from_ptr(found.assume_init().dli_fname))
    }?;
    let name = path.to_str().ok()?.rsplit('/').next()?;
    (name.starts_with("lib") && !name.starts_with("libc.so")).then(|| name.into())
}

fn map_scratch_page(address: usize) -> bool {
    let (protection, flags) = (
        libc::PROT_READ | libc::PROT_WRITE,
        libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED,
    );
    // SAFETY: the page has just faulted, so nothing of use is there.
    unsafe {
        libc::mmap((address / PAGE * PAGE) as _, PAGE, protection, flags, -1, 0) != libc::MAP_FAILED
    }
}
