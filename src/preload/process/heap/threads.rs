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
/// Its registers, of which the stack pointer is the last, and then its thread pointer.
static ANSWER: [AtomicU64; GENERAL_REGISTERS + 1] = [const { AtomicU64::new(0) }; _];
/// The process, while one of its threads is asking. It is no lock, which a fork could leave taken.
static ASKER: AtomicU32 = AtomicU32::new(0);

pub(super) struct Roots {
    pub registers: Vec<u64>,
    pub spans: Vec<Span>,
    /// The function that another thread was started with.
    pub routine: Option<u64>,
}

impl Roots {
    /// `stack` runs from the stack pointer to the end of its mapping, which may be shared with more.
    fn of(registers: &[u64], stack: Option<Span>, thread_pointer: Option<u64>) -> Self {
        let mut spans = thread_pointer.map(variables_of).unwrap_or_default();
        spans.extend(stack.map(|stack| {
            let end = thread_pointer.filter(|&it| stack.contains(it));
            between(stack.start - RED_ZONE, end.unwrap_or(stack.end() as u64))
        }));
        let registers = registers.into();
        let routine = thread_pointer.and_then(routine_of);
        Self {
            registers,
            spans,
            routine,
        }
    }
}

/// Of the calling thread, as it was in the program's innermost function. The frames beneath that are
/// full of what earlier calls left there.
pub(super) fn own() -> Roots {
    let is_programs = |address: usize| {
        module_at(address).is_none_or(|it| !it.is_devsan() && it.file_name() != "libc.so.6")
    };
    let mut roots = Roots {
        registers: Vec::new(),
        spans: variables_of(thread_pointer()),
        routine: None,
    };
    if let Some((stack_pointer, values)) = registers::of_innermost(is_programs) {
        let own = sys::own_stack();
        let stack = match own.contains(&(stack_pointer as usize)) {
            true => Some(between(stack_pointer, own.end as u64)),
            false => rest_of_mapping(&maps(), stack_pointer),
        };
        roots.registers = values;
        roots.spans.extend(stack);
    }
    roots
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

/// Returns whether every thread that is still there could be visited.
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
    let [registers @ .., stack_pointer, thread_pointer] =
        ANSWER.each_ref().map(|it| it.load(Relaxed));
    let stack = rest_of_mapping(maps, stack_pointer);
    Some(Roots::of(&registers, stack, Some(thread_pointer)))
}

extern "C" fn answer(_: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: neither has preconditions, and the kernel passes the interrupted context.
    let (thread, context) =
        unsafe { (libc::gettid() as u32, &*context.cast::<libc::ucontext_t>()) };
    if ASKED.load(Acquire) == thread {
        let registers = context.uc_mcontext.gregs[..GENERAL_REGISTERS].iter();
        let values = registers
            .map(|it| it.cast_unsigned())
            .chain([thread_pointer()]);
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
    let stack = rest_of_mapping(maps, *stack_pointer)?;
    Some(Roots::of(registers, Some(stack), descriptor_in(stack)))
}

/// The descriptor of any thread but the first is at the top of its stack's mapping. It is aligned to
/// 64 bytes, and its first and third words point to itself.
fn descriptor_in(stack: Span) -> Option<u64> {
    let aligned = between(stack.start.next_multiple_of(64), stack.end() as u64);
    let mut words = vec![0u64; 2048];
    aligned.pieces(8 * words.len() as u64).find_map(|piece| {
        let read = sys::peek(piece.start, &mut words[..piece.len as usize / 8]);
        let mut lines = (piece.start..)
            .step_by(64)
            .zip(words[..read].chunks_exact(8));
        Some(lines.find(|&(at, line)| line[0] == at && line[2] == at)?.0)
    })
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

fn thread_pointer() -> u64 {
    // SAFETY: it has no preconditions. With glibc, a thread is named by its descriptor's address.
    unsafe { libc::pthread_self() }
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

fn maps() -> String {
    String::from_utf8_lossy(&fs::read("/proc/self/maps").unwrap_or_default()).into()
}

fn rest_of_mapping(maps: &str, address: u64) -> Option<Span> {
    maps.lines().find_map(|line| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let mapping = hex(start)?..hex(end)?;
        (mapping.contains(&address)).then(|| between(address, mapping.end))
    })
}

fn between(start: u64, end: u64) -> Span {
    Span::new(start, end - start)
}

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.trim_start_matches("0x"), 16).ok()
}
