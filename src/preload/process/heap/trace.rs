//! Who called the allocator, in one word.
//!
//! A whole stack costs several times as much as `malloc` itself. So a small block gets one only the
//! first few times that its size is asked for from its place, and after that just its caller.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

use devsan_shadow::heap::{Maker, Trace};
use devsan_shadow::{Site, StackId};

use crate::options;
use crate::process::{contained, reentry};
use crate::stack::{self, Module};
use crate::sys;

/// A block of this size always gets a stack.
const LARGE: u64 = 4096;
/// How many smaller ones get one, for each caller, depth of the stack and power of two.
const SAMPLES: u8 = 8;
const MOST_FRAMES: usize = 32;

/// How many stacks have been taken, by a hash of the place.
static TAKEN: [AtomicU8; 1 << 16] = [const { AtomicU8::new(0) }; _];
/// Calls in the system's libraries, such as that of `malloc` in `operator new`, whose own caller says
/// more. Each is a return address, beneath the size of its frame.
static FORWARDERS: [AtomicU64; 256] = [const { AtomicU64::new(0) }; _];
static LOADER: OnceLock<Range<usize>> = OnceLock::new();

// A trace has a return address, or else a stack's number and a thread's. Above those are a bit that
// tells which, and the function.
const ADDRESS: u64 = (1 << 47) - 1;
const IS_STACK: u64 = 1 << 47;
const THREAD_SHIFT: u32 = 24;
const FUNCTION_SHIFT: u32 = 48;

macro_rules! functions {
    ($($variant:ident = $name:literal,)*) => {
        /// A function of the allocator, as reports call it.
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub enum Function {
            $($variant,)*
        }

        const FUNCTIONS: &[(Function, &str)] = &[$((Function::$variant, $name),)*];
    };
}

functions! {
    Malloc = "malloc",
    Calloc = "calloc",
    Realloc = "realloc",
    New = "operator new",
    Free = "free",
    Delete = "operator delete",
    AlignedAlloc = "aligned_alloc",
    PosixMemalign = "posix_memalign",
    Memalign = "memalign",
    Valloc = "valloc",
    AlignedNew = "operator new",
    Mallocx = "mallocx",
}

impl Function {
    #[inline]
    pub(super) fn of(trace: Trace) -> Self {
        FUNCTIONS[(trace.0 >> FUNCTION_SHIFT) as usize].0
    }

    pub(super) fn name(self) -> &'static &'static str {
        &FUNCTIONS[self as usize].1
    }

    #[inline]
    pub(super) fn aligns(self) -> bool {
        self as u8 >= Self::AlignedAlloc as u8
    }

    #[inline]
    pub(super) fn leaves_garbage(self) -> bool {
        self != Self::Calloc
    }
}

pub(super) fn prepare() {
    // SAFETY: it has no preconditions.
    let loader = stack::module_at(unsafe { libc::getauxval(libc::AT_BASE) } as usize);
    // With no base, the loader was run as the program, and is found by one of its functions.
    let by_name = || stack::module_at(sys::library::next(c"__tls_get_addr")?.addr().get());
    LOADER.get_or_init(|| loader.or_else(by_name).map_or(0..0, Module::range));
}

/// On whose behalf the allocator is called.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Who {
    Program,
    /// It may be making room for this thread's variables, so they must not be touched.
    Loader,
    /// A runtime beneath a hook, or devsan.
    Runtime,
}

impl Who {
    #[inline(always)]
    pub fn is_program(self) -> bool {
        self == Self::Program
    }

    #[inline(always)]
    pub fn maker(self) -> Maker {
        match self {
            Self::Program | Self::Loader => Maker::Program,
            Self::Runtime => Maker::Runtime,
        }
    }
}

/// The return address of a call that is under way, where it lies on the stack.
#[derive(Clone, Copy)]
pub struct Return(*const u64);

impl Return {
    /// # Safety
    /// It must be that, for as long as the result is used.
    #[inline(always)]
    pub unsafe fn at(slot: *const u64) -> Self {
        Self(slot)
    }

    #[inline(always)]
    fn address(self) -> u64 {
        // SAFETY: as `at` demands.
        unsafe { *self.0 }
    }

    #[inline(always)]
    pub(super) fn who(self) -> Who {
        if (LOADER.get()).is_some_and(|loader| loader.contains(&(self.address() as usize))) {
            Who::Loader
        } else if reentry::can_call_drivers() {
            Who::Program
        } else {
            Who::Runtime
        }
    }

    #[inline(always)]
    fn forwarder(self) -> &'static AtomicU64 {
        &FORWARDERS[(hash(self.address()) >> 56) as usize]
    }

    /// The frame of the caller's caller, if the caller only passes calls on.
    #[inline(always)]
    fn forwarded(self) -> Self {
        let known = self.forwarder().load(Relaxed);
        match known & ADDRESS == self.address() {
            true => Self(self.0.wrapping_byte_add((known >> 48) as usize)),
            false => self,
        }
    }

    #[inline(always)]
    pub(super) fn trace(self, who: Who, function: Function, size: u64) -> Trace {
        let caller = self.forwarded();
        let place = caller.address()
            ^ (caller.0.addr() as u64) << 20
            ^ u64::from(size.leading_zeros()) << 58;
        let taken = &TAKEN[(hash(place) >> 48) as usize];
        let is_due = who.is_program() && (size >= LARGE || taken.load(Relaxed) < SAMPLES);
        let whole = is_due.then(|| self.capture(taken, size)).flatten();
        let calls = whole.unwrap_or(caller.address() & ADDRESS);
        Trace(calls | (function as u64) << FUNCTION_SHIFT)
    }

    #[inline(never)]
    fn capture(self, taken: &AtomicU8, size: u64) -> Option<u64> {
        let is_first = taken.load(Relaxed) < SAMPLES;
        if is_first {
            taken.fetch_add(1, Relaxed);
        }
        let capture = || {
            let (module, frame_size) =
                sys::with_large_stack(|| stack::frame_of(self.address() as usize))?;
            let is_of =
                |stem: &str| module.is_some_and(|module| module.file_name().starts_with(stem));
            if let Some(frame_size) = frame_size
                && is_first
                && ["libc.so", "libstdc++", "libc++"].into_iter().any(is_of)
            {
                let known = self.address() | u64::from(frame_size) << 48;
                self.forwarder().store(known, Relaxed);
            }
            // The C library may hold a lock that a thread's first capture needs. And most of the
            // room for stacks is kept for those of GPU calls.
            let share = if size >= LARGE { 2 } else { 4 };
            if is_of("libc.so") && !stack::is_warm() || stack::has_used(share) {
                return None;
            }
            let depth = options::get().stack_depth.clamp(1, MOST_FRAMES);
            Some(sys::with_stack_for_a_hook(|| {
                stack::capture(depth, || false)
            }))
        };
        let stack = sys::keeping_errno(|| contained(capture))??;
        let thread = u64::from(sys::thread_id()) << THREAD_SHIFT & ADDRESS;
        Some(IS_STACK | thread | u64::from(stack.0))
    }
}

#[inline(always)]
fn hash(word: u64) -> u64 {
    word.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

pub(super) fn site(trace: Trace) -> Site {
    let (call, calls) = (Function::of(trace).name(), trace.0 & ADDRESS);
    let (stack, thread) = match trace.0 & IS_STACK {
        0 => (stack::of_one(calls as usize), 0),
        _ => (
            StackId(calls as u32 % (1 << THREAD_SHIFT)),
            (calls >> THREAD_SHIFT) as u32,
        ),
    };
    Site {
        call,
        stack,
        thread,
    }
}

/// The module whose code made the call.
pub(super) fn module(trace: Trace) -> Option<&'static Module> {
    match trace.0 & IS_STACK {
        0 => stack::module_at((trace.0 & ADDRESS) as usize),
        _ => {
            let frames = stack::get(site(trace).stack)?.frames.iter();
            let mut modules = frames.filter_map(|frame| frame.module);
            modules.find(|module| !module.file_name().starts_with("libstdc++"))
        }
    }
}
