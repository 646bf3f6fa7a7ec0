//! What each thread can hold a pointer in: its registers, its stack and its variables.
//!
//! The kernel tells the stack pointer of a thread that is in a system call. But only a thread itself can
//! tell all its registers, so it is [stopped](super::pause) and asked.

use std::os::fd::AsRawFd;
use std::sync::LazyLock;
use std::{fs, mem};

use devsan_shadow::Span;

use super::pause::{PAUSE_TIMEOUT, Pause, SIGNAL, Stopped};
use crate::stack::module_at;
use crate::sys::maps::Maps;
use crate::sys::{self, Backoff, library, registers, sanitizers};

/// A function that calls no other may use this much below its stack pointer.
const RED_ZONE: u64 = 128;

#[derive(Clone)]
pub(super) struct Roots {
    pub registers: Vec<u64>,
    pub spans: Vec<Span>,
    /// The function that another thread was started with.
    pub routine: Option<u64>,
}

impl Roots {
    /// `top` is where the thread's stack has got to, if that is known.
    fn of(thread: u32, registers: &[u64], top: Option<u64>, maps: &Maps) -> Self {
        let descriptor = descriptor_of(thread);
        let home = match thread == std::process::id() {
            true => maps
                .iter()
                .find(|mapping| mapping.name == "[stack]")
                .map(|mapping| mapping.span),
            false => descriptor.and_then(|end| Some(between(maps.at(end)?.span.start, end))),
        };
        let from_top = |stack: Span| {
            let top = top.filter(|&top| stack.contains(top))?;
            Some(between(top, stack.end() as u64))
        };
        let mut spans = descriptor.map(variables_of).unwrap_or_default();
        match home.and_then(from_top) {
            Some(used) => spans.push(used),
            // It is in a coroutine or a signal handler, and may have left its own stack anywhere.
            None => {
                spans.extend(home);
                spans.extend(top.and_then(|top| from_top(maps.at(top)?.span)));
            }
        }
        Self {
            registers: registers.into(),
            spans,
            routine: descriptor.and_then(routine_of),
        }
    }

    /// AddressSanitizer may keep a function's variables apart, in a frame that the real one points to.
    fn with_frames_in(mut self, fake_stack: u64) -> Self {
        if fake_stack != 0 {
            let mut words = self.registers.clone();
            for span in &self.spans {
                let mut some = vec![0; span.len as usize / 8];
                sys::peek(span.start.next_multiple_of(8), &mut some);
                words.extend(some);
            }
            // GCC points to the end of a frame.
            let frames = words
                .into_iter()
                .flat_map(|word| [word, word.wrapping_sub(1)])
                .filter_map(|word| sanitizers::fake_frame(fake_stack, word));
            self.spans.extend(frames);
        }
        self
    }
}

/// Of the calling thread, as it was in the program's innermost function. The frames beneath that are
/// full of what earlier calls left there.
pub(super) fn own() -> Roots {
    let is_programs = |address: usize| {
        module_at(address)
            .is_none_or(|module| !module.is_devsan() && module.file_name() != "libc.so.6")
    };
    let (top, values) = registers::of_innermost(is_programs).unzip();
    let roots = Roots::of(
        sys::thread_id(),
        &values.unwrap_or_default(),
        top,
        &Maps::read(),
    );
    Roots {
        routine: None,
        ..roots.with_frames_in(sanitizers::fake_stack())
    }
}

/// The kernel's numbers for the other threads. `read_dir` would call `malloc`.
pub(super) fn others() -> Vec<u32> {
    let Ok(folder) = fs::File::open("/proc/self/task") else {
        return Vec::new();
    };
    let (mut threads, mut buffer) = (Vec::new(), [0u8; 4096]);
    // SAFETY: the kernel fills in no more than the buffer holds.
    while let len @ 1.. = unsafe {
        libc::syscall(
            libc::SYS_getdents64,
            folder.as_raw_fd(),
            buffer.as_mut_ptr(),
            buffer.len(),
        )
    } {
        let mut entries = &buffer[..len as usize];
        // Two words come before an entry's length, and its type before its name.
        while let Some(&[low, high, _, ref rest @ ..]) = entries.get(16..) {
            let name = rest.split(|&byte| byte == 0).next().unwrap_or_default();
            threads.extend(
                str::from_utf8(name)
                    .ok()
                    .and_then(|name| name.parse::<u32>().ok()),
            );
            entries = &entries[u16::from_le_bytes([low, high]).into()..];
        }
    }
    threads.retain(|&thread| thread != sys::thread_id());
    threads
}

/// Visits those that are in a system call, without disturbing them. Some of their registers are missing.
pub(super) fn each_asleep(threads: &[u32], visit: impl FnMut(Roots)) {
    let maps = Maps::read();
    (threads
        .iter()
        .filter_map(|&thread| in_system_call(thread, &maps)))
    .for_each(visit);
}

/// Returns whether every thread that is still there has told its registers, or some of them.
pub(super) fn each_stopped(pause: &Pause, mut visit: impl FnMut(Roots)) -> bool {
    /// For a program whose threads cannot be stopped, and keep starting others.
    const MOST_ROUNDS: usize = 8;
    let (mut seen, mut has_all) = (hashbrown::HashSet::new(), true);
    // A thread may start another just before it is stopped.
    for _ in 0..MOST_ROUNDS {
        let mut new = others();
        new.retain(|&thread| seen.insert(thread));
        if new.is_empty() {
            return has_all;
        }
        has_all &= stop_all(&new, pause, &mut visit);
    }
    false
}

fn stop_all(threads: &[u32], pause: &Pause, visit: &mut impl FnMut(Roots)) -> bool {
    let (maps, mut backoff, mut has_all) = (Maps::read(), Backoff::default(), true);
    for &thread in threads {
        let mut untried = Some(pause);
        while let Some(is_listening) = is_listening(thread) {
            let asked = untried
                .take_if(|_| is_listening)
                .and_then(|pause| ask(pause, thread, &maps));
            if let Some(roots) = asked.or_else(|| in_system_call(thread, &maps)) {
                visit(roots);
                break;
            }
            if backoff.elapsed() > PAUSE_TIMEOUT {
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
            .find_map(|line| Some(line.strip_prefix(name)?.trim()))
    };
    let blocked = field("SigBlk:").and_then(hex).unwrap_or(0);
    (!field("State:")?.starts_with(['Z', 'X'])).then_some(blocked >> (SIGNAL - 1) & 1 == 0)
}

fn ask(pause: &Pause, thread: u32, maps: &Maps) -> Option<Roots> {
    let Stopped {
        registers,
        stack_pointer,
        fake_stack,
    } = pause.stop(thread, || is_listening(thread).is_none())?;
    let top = stack_pointer.checked_sub(RED_ZONE);
    Some(Roots::of(thread, &registers, top, maps).with_frames_in(fake_stack))
}

/// The kernel lists the number of the call, its six arguments, the stack pointer and the address.
fn in_system_call(thread: u32, maps: &Maps) -> Option<Roots> {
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

/// glibc's descriptor of a thread, which has the values of its keys; beneath that, its variables in
/// the modules that the process started with; and the table that leads to those in the others.
fn variables_of(thread_pointer: u64) -> Vec<Span> {
    let Glibc {
        descriptor,
        static_tls: whole,
        ..
    } = *GLIBC;
    let end = thread_pointer + descriptor;
    let table = sys::peek_word(thread_pointer + 8).and_then(|table| {
        let entries = sys::peek_word(table.checked_sub(16)?)?;
        Some(Span::new(table, 16 * (entries.min(1 << 16) + 1)))
    });
    let own = between(end - whole.max(descriptor), end);
    [own].into_iter().chain(table).collect()
}

fn routine_of(thread_pointer: u64) -> Option<u64> {
    sys::peek_word(thread_pointer + GLIBC.routine?)
}

/// What glibc tells debuggers of a thread, in bytes.
struct Glibc {
    descriptor: u64,
    /// The descriptor and the variables beneath it.
    static_tls: u64,
    /// The offset in the descriptor of the function that the thread was started with.
    routine: Option<u64>,
}

/// [`own`] looks it up, before any thread can have been stopped with the loader's lock.
static GLIBC: LazyLock<Glibc> = LazyLock::new(|| {
    /// Where glibc does not tell. It has never been more.
    const DESCRIPTOR: u64 = 2368;
    // SAFETY: the handle is a pseudo-handle, and the symbols have had these types since they came. A
    // field is told as a width, a count and an offset.
    unsafe {
        let find = |name| library::find(libc::RTLD_DEFAULT, name);
        let mut static_tls = 0;
        if let Some(ask) = find(c"_dl_get_tls_static_info") {
            mem::transmute::<library::Address, extern "C" fn(&mut u64, &mut u64)>(ask)(
                &mut static_tls,
                &mut 0,
            );
        }
        Glibc {
            descriptor: find(c"_thread_db_sizeof_pthread")
                .map_or(DESCRIPTOR, |size| size.cast::<u32>().read().into()),
            static_tls,
            routine: find(c"_thread_db_pthread_start_routine")
                .map(|field| field.cast::<[u32; 3]>().read()[2].into()),
        }
    }
});

fn between(start: u64, end: u64) -> Span {
    Span::new(start, end - start)
}

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.trim_start_matches("0x"), 16).ok()
}
