//! Allocations that are made to fail, so that error paths run.

use std::ffi::{CString, c_int};
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};

use devsan_common::injection::{CLAIM, CRASH, CRASHES, VARIABLE};
use devsan_shadow::{ScopeId, Site, StackId};

use super::scope;
use crate::report::{sink, symbolize};
use crate::sys::{Lock, Map, map, with_large_stack};
use crate::{clients, options, stack};

/// For each scope that asked, how many allocations there are to go.
static COUNTDOWNS: Lock<Vec<(Option<ScopeId>, u64)>> = Lock::new(Vec::new());
/// Spares an allocation the lock.
static COUNTING_DOWN: AtomicBool = AtomicBool::new(false);

/// Asked once for each allocation.
pub(super) fn should_fail(site: Site) -> bool {
    // Each keeps its own count, whatever the others say.
    by_option() | by_request() | by_launcher(site.stack)
}

fn by_option() -> bool {
    static MADE: AtomicU64 = AtomicU64::new(0);
    options::get()
        .fail_alloc
        .is_some_and(|nth| MADE.fetch_add(1, Relaxed) + 1 == nth.get())
}

/// Replaces the request of `scope`. With an `nth` of 0 it has none.
pub fn fail_nth(scope: Option<ScopeId>, nth: u64) {
    if nth > 0 || COUNTING_DOWN.load(Relaxed) {
        let mut countdowns = COUNTDOWNS.lock();
        countdowns.retain(|&(of, _)| of != scope);
        countdowns.extend((nth > 0).then_some((scope, nth)));
        COUNTING_DOWN.store(!countdowns.is_empty(), Relaxed);
    }
}

fn by_request() -> bool {
    if !COUNTING_DOWN.load(Relaxed) {
        return false;
    }
    let (scope, mut countdowns) = (scope::current(), COUNTDOWNS.lock());
    let Some(at) = countdowns.iter().position(|&(of, _)| of == scope) else {
        return false;
    };
    countdowns[at].1 -= 1;
    let due = countdowns[at].1 == 0;
    if due {
        countdowns.swap_remove(at);
        COUNTING_DOWN.store(!countdowns.is_empty(), Relaxed);
    }
    due
}

/// This process's side of [`devsan_common::injection`].
fn by_launcher(stack: StackId) -> bool {
    static FOLDER: LazyLock<Option<PathBuf>> =
        LazyLock::new(|| std::env::var_os(VARIABLE).map(PathBuf::from));
    static SEEN: Lock<Map<StackId, ()>> = Lock::new(map());

    let Some(folder) = &*FOLDER else { return false };
    let is_new = SEEN.lock().insert(stack, ()).is_none();
    is_new
        && with_large_stack(|| claim(folder, stack)).unwrap_or_else(|why| {
            sink::warn(format_args!("cannot make an allocation fail: {why}"));
            false
        })
}

fn claim(folder: &Path, stack: StackId) -> std::io::Result<bool> {
    let site = folder.join(name_of(stack));
    if site.exists() {
        return Ok(false);
    }
    let claim = match File::create_new(folder.join(CLAIM)) {
        Err(why) if why.kind() == std::io::ErrorKind::AlreadyExists => return Ok(false),
        claim => claim?,
    };
    File::create(site)?;
    let mut frames = symbolize::frames(stack);
    for frame in &mut frames {
        frame.vendor = clients::is_vendor_frame(frame);
    }
    serde_json::to_writer(claim, &frames)?;
    tell_of_crashes(&folder.join(CRASH))?;
    Ok(true)
}

/// Has a crash leave its signal in `file`, unless the program handles that signal itself.
fn tell_of_crashes(file: &Path) -> std::io::Result<()> {
    static FILE: OnceLock<CString> = OnceLock::new();
    extern "C" fn handler(signal: c_int) {
        // SAFETY: these calls are safe in a handler. The signal's action is the default one again, and
        // it is delivered when this returns.
        unsafe {
            if let Some(file) = FILE.get() {
                let fd = libc::open(file.as_ptr(), libc::O_WRONLY | libc::O_CREAT, 0o600);
                libc::write(fd, [signal as u8].as_ptr().cast(), 1);
            }
            libc::raise(signal);
        }
    }
    let _ = FILE.set(CString::new(file.as_os_str().as_encoded_bytes())?);
    for signal in CRASHES {
        // SAFETY: zeroes are a valid action, and the handler is a function of this library.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &raw mut action);
            if action.sa_sigaction == libc::SIG_DFL {
                action.sa_sigaction = handler as *const () as usize;
                action.sa_flags = libc::SA_RESETHAND | libc::SA_ONSTACK;
                libc::sigaction(signal, &raw const action, std::ptr::null_mut());
            }
        }
    }
    Ok(())
}

/// A stack's name, which every run of a program gives it, wherever its modules are loaded.
fn name_of(id: StackId) -> String {
    let mut hasher = DefaultHasher::new();
    if let Some(stack) = stack::get(id) {
        for call in &stack.frames {
            let place = call
                .module
                .map(|module| (module.file_name(), call.address - module.bias));
            place.hash(&mut hasher);
        }
        for line in &stack.lines {
            (&line.file, line.number).hash(&mut hasher);
        }
    }
    format!("{:016x}", hasher.finish())
}
