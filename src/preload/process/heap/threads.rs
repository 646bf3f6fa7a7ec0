//! What each thread can hold a pointer in: its registers, its stack and its variables.
//!
//! The kernel tells the stack pointer of a thread that is in a system call. But only a thread itself can
//! tell all its registers, so it is asked by a signal.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;
use std::{fs, mem};

use devsan_shadow::Span;

use crate::stack::module_at;
use crate::sys::{self, Backoff, library, registers};

/// Nothing uses it, and a process that gets one after its handler is gone ignores it.
const SIGNAL: c_int = libc::SIGURG;
const PATIENCE: Duration = Duration::from_secs(1);
/// A function that calls no other may use this much below its stack pointer.
const RED_ZONE: u64 = 128;
const GENERAL_REGISTERS: usize = 16;

/// The thread that is being asked, until it has answered.
static ASKED: AtomicU32 = AtomicU32::new(0);
/// Its registers, of which the stack pointer is the last.
static ANSWER: [AtomicU64; GENERAL_REGISTERS] = [const { AtomicU64::new(0) }; _];
/// The process, while one of its threads is asking. It is no lock, which a fork could leave taken.
static ASKER: AtomicU32 = AtomicU32::new(0);

pub(super) struct Roots {
    pub registers: Vec<u64>,
    pub spans: Vec<Span>,
    /// The function that another thread was started with.
    pub routine: Option<u64>,
}

impl Roots {
    /// `top` is where the thread's stack has got to, if that is known.
    fn of(thread: u32, registers: &[u64], top: Option<u64>, maps: &str) -> Self {
        let descriptor = descriptor_of(thread);
        let home = match thread == std::process::id() {
            true => mappings(maps).find_map(|(it, line)| line.ends_with(" [stack]").then_some(it)),
            false => descriptor.and_then(|end| Some(between(mapping_at(maps, end)?.start, end))),
        };
        let from_top = |stack: Span| {
            let top = top.filter(|&it| stack.contains(it))?;
            Some(between(top, stack.end() as u64))
        };
        let mut spans = descriptor.map(variables_of).unwrap_or_default();
        match home.and_then(from_top) {
            Some(used) => spans.push(used),
            // It is in a coroutine or a signal handler, and may have left its own stack anywhere.
            None => {
                spans.extend(home);
                spans.extend(top.and_then(|it| from_top(mapping_at(maps, it)?)));
            }
        }
        Self {
            registers: registers.into(),
            spans,
            routine: descriptor.and_then(routine_of),
        }
    }
}

/// Of the calling thread, as it was in the program's innermost function. The frames beneath that are
/// full of what earlier calls left there.
pub(super) fn own() -> Roots {
    let is_programs = |address: usize| {
        module_at(address).is_none_or(|it| !it.is_devsan() && it.file_name() != "libc.so.6")
    };
    let (top, values) = registers::of_innermost(is_programs).unzip();
    Roots {
        routine: None,
        ..Roots::of(sys::thread_id(), &values.unwrap_or_default(), top, &maps())
    }
}

/// The kernel's numbers for the other threads.
pub(super) fn others() -> Vec<u32> {
    let tasks = fs::read_dir("/proc/self/task").into_iter().flatten();
    let numbers = tasks.filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
    numbers.filter(|&it| it != sys::thread_id()).collect()
}

/// Visits those that are in a system call, without disturbing them. Some of their registers are missing.
pub(super) fn each_asleep(threads: &[u32], visit: impl FnMut(Roots)) {
    let maps = maps();
    (threads.iter().filter_map(|&it| in_system_call(it, &maps))).for_each(visit);
}

/// Returns whether every thread that is still there has told its registers, or some of them.
pub(super) fn each_asked(threads: &[u32], mut visit: impl FnMut(Roots)) -> bool {
    let (maps, handler) = (maps(), Handler::install());
    let (mut backoff, mut has_all) = (Backoff::default(), true);
    for &thread in threads {
        let mut can_ask = handler.is_some();
        while let Some(is_listening) = is_listening(thread) {
            let is_to_ask = is_listening && mem::take(&mut can_ask);
            let asked = is_to_ask.then(|| ask(thread, &maps)).flatten();
            if let Some(roots) = asked.or_else(|| in_system_call(thread, &maps)) {
                visit(roots);
                break;
            }
            if backoff.elapsed() > PATIENCE {
                visit(Roots::of(thread, &[], None, &maps));
                has_all = false;
                break;
            }
            backoff.pause();
        }
    }
    has_all
}

/// Whether the signal would reach the thread. `None` if it has ended.
fn is_listening(thread: u32) -> Option<bool> {
    let status = fs::read_to_string(format!("/proc/self/task/{thread}/status")).ok()?;
    let field = |name| {
        status
            .lines()
            .find_map(|it| Some(it.strip_prefix(name)?.trim()))
    };
    let blocked = field("SigBlk:").and_then(hex).unwrap_or(0);
    (!field("State:")?.starts_with(['Z', 'X'])).then_some(blocked >> (SIGNAL - 1) & 1 == 0)
}

fn ask(thread: u32, maps: &str) -> Option<Roots> {
    ASKED.store(thread, Release);
    // SAFETY: the signal has a handler.
    unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), thread, SIGNAL) };
    let mut backoff = Backoff::default();
    while ASKED.load(Acquire) != 0 {
        if backoff.elapsed() > PATIENCE || is_listening(thread).is_none() {
            ASKED.store(0, Relaxed);
            return None;
        }
        backoff.pause();
    }
    let [registers @ .., stack_pointer] = ANSWER.each_ref().map(|it| it.load(Relaxed));
    let top = stack_pointer.checked_sub(RED_ZONE);
    Some(Roots::of(thread, &registers, top, maps))
}

extern "C" fn answer(_: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: neither has preconditions, and the kernel passes the interrupted context.
    let (thread, context) =
        unsafe { (libc::gettid() as u32, &*context.cast::<libc::ucontext_t>()) };
    if ASKED.load(Acquire) == thread {
        let values = context.uc_mcontext.gregs.map(i64::cast_unsigned);
        (ANSWER.iter().zip(values)).for_each(|(slot, value)| slot.store(value, Relaxed));
        let _ = ASKED.compare_exchange(thread, 0, Release, Relaxed);
    }
}

/// The kernel lists the number of the call, its six arguments, the stack pointer and the address.
fn in_system_call(thread: u32, maps: &str) -> Option<Roots> {
    let line = fs::read_to_string(format!("/proc/self/task/{thread}/syscall")).ok()?;
    let words: Option<Vec<_>> = line.split_whitespace().skip(1).map(hex).collect();
    let [registers @ .., stack_pointer, _] = &words?[..] else {
        return None;
    };
    let top = stack_pointer.checked_sub(RED_ZONE);
    Some(Roots::of(thread, registers, top, maps))
}

/// Where glibc has its descriptor of a thread, which for any but the first is at the top of its stack.
/// The kernel knows one field of each, the list of robust mutexes, and so how far apart they lie.
fn descriptor_of(thread: u32) -> Option<u64> {
    let list_of = |thread: u32| {
        let (mut list, mut len) = (0u64, 0usize);
        // SAFETY: the kernel stores one word in each.
        unsafe { libc::syscall(libc::SYS_get_robust_list, thread, &mut list, &mut len) };
        (list != 0).then_some(list)
    };
    // SAFETY: it has no preconditions. With glibc, a thread is named by its descriptor's address.
    let own = unsafe { libc::pthread_self() };
    if thread == sys::thread_id() {
        return Some(own);
    }
    Some(own.wrapping_add(list_of(thread)?.wrapping_sub(list_of(0)?)))
}

/// [`answer`] is the signal's handler while this lives.
struct Handler(libc::sigaction);

impl Handler {
    /// `None` if the program has a use of its own for the signal.
    fn install() -> Option<Self> {
        let mut backoff = Backoff::default();
        while ASKER.swap(std::process::id(), Acquire) == std::process::id() {
            backoff.pause();
        }
        // SAFETY: zeroes are a valid action, and the handler has the type that its flags promise.
        unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(SIGNAL, std::ptr::null(), &mut action);
            if ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction) {
                ASKER.store(0, Release);
                return None;
            }
            let before = Self(action);
            action.sa_sigaction = answer as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART | libc::SA_ONSTACK;
            libc::sigaction(SIGNAL, &action, std::ptr::null_mut());
            Some(before)
        }
    }
}

impl Drop for Handler {
    fn drop(&mut self) {
        // SAFETY: it is the action that the signal had.
        unsafe { libc::sigaction(SIGNAL, &self.0, std::ptr::null_mut()) };
        ASKER.store(0, Release);
    }
}

/// glibc's descriptor of a thread, which has the values of its keys; beneath that, its variables in
/// the modules that the process started with; and the table that leads to those in the others.
fn variables_of(thread_pointer: u64) -> Vec<Span> {
    /// Where glibc does not tell its debuggers. It has never been more.
    const DESCRIPTOR: u64 = 2368;
    // SAFETY: the handle is a pseudo-handle, and the symbols have had these types since they came.
    let (descriptor, whole) = unsafe {
        let find = |name| library::find(libc::RTLD_DEFAULT, name);
        let descriptor = find(c"_thread_db_sizeof_pthread").map(|it| it.cast::<u32>().read());
        let mut whole = 0;
        if let Some(ask) = find(c"_dl_get_tls_static_info") {
            mem::transmute::<library::Address, extern "C" fn(&mut u64, &mut u64)>(ask)(
                &mut whole, &mut 0,
            );
        }
        (descriptor.map_or(DESCRIPTOR, u64::from), whole)
    };
    let end = thread_pointer + descriptor;
    let table = sys::peek_word(thread_pointer + 8).and_then(|table| {
        let entries = sys::peek_word(table.checked_sub(16)?)?;
        Some(Span::new(table, 16 * (entries.min(1 << 16) + 1)))
    });
    let own = between(end - whole.max(descriptor), end);
    [own].into_iter().chain(table).collect()
}

/// glibc tells debuggers each field of its descriptor as a width, a count and an offset.
fn routine_of(thread_pointer: u64) -> Option<u64> {
    // SAFETY: the handle is a pseudo-handle, and the symbol is those three numbers.
    let [_, _, offset] = unsafe {
        let field = library::find(libc::RTLD_DEFAULT, c"_thread_db_pthread_start_routine")?;
        field.cast::<[u32; 3]>().read()
    };
    sys::peek_word(thread_pointer + u64::from(offset))
}

/// `/proc/self` has none once the first thread has ended.
fn maps() -> String {
    String::from_utf8_lossy(&fs::read("/proc/thread-self/maps").unwrap_or_default()).into()
}

fn mappings(maps: &str) -> impl Iterator<Item = (Span, &str)> {
    maps.lines().filter_map(|line| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some((between(hex(start)?, hex(end)?), line))
    })
}

fn mapping_at(maps: &str, address: u64) -> Option<Span> {
    mappings(maps).find_map(|(it, _)| it.contains(address).then_some(it))
}

fn between(start: u64, end: u64) -> Span {
    Span::new(start, end - start)
}

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.trim_start_matches("0x"), 16).ok()
}
