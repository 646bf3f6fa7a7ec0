//! The functions of an allocator, each with a stub that stands in for it.
//!
//! A stub calls the real function itself. So a C++ exception passes no Rust frame, and a sanitizer
//! that follows frame pointers still finds the caller. A free is reached by a jump, and has no frame.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use devsan_shadow::{PAGE, Span};

use crate::process::heap::{self, Function, Function::*, Resizing, Return};

pub struct Stub {
    pub name: &'static CStr,
    pub entry: unsafe extern "C" fn(),
    /// Must be set before the stub is reached.
    pub real: &'static AtomicUsize,
}

impl Stub {
    /// 0 if the allocator lacks the function.
    pub fn real(&self) -> usize {
        self.real.load(Relaxed)
    }
}

type Arguments = [u64; 4];

/// What a function does, and how its arguments give the size. A block is the first argument, or else
/// the result.
#[derive(Clone, Copy)]
enum Effect {
    Allocates(Function, fn(Arguments) -> u64),
    /// It stores the block through its first argument, and returns 0.
    Stores(Function, fn(Arguments) -> u64),
    Resizes(fn(Arguments) -> u64),
    Frees(Function),
    /// It returns how much of the block the program may use.
    Measures,
}

use Effect::*;

/// What a stub keeps on the stack.
#[repr(C, align(16))]
struct Frame {
    arguments: Arguments,
    old: MaybeUninit<Option<Resizing>>,
}

impl Frame {
    /// # Safety
    /// `frame` must be that of a stub that is running.
    #[inline(always)]
    unsafe fn caller(frame: *const Self) -> Return {
        // SAFETY: the stub's saved frame pointer comes next, and then its return address.
        unsafe { Return::at(frame.add(1).cast::<u64>().add(1)) }
    }
}

impl Effect {
    /// Returns whether the real function is to be called.
    ///
    /// # Safety
    /// `frame` must be that of a stub for such a function.
    #[inline(always)]
    unsafe fn before(self, frame: *mut Frame) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            let (block, from) = ((*frame).arguments[0], Frame::caller(frame));
            match self {
                Frees(function) => return heap::freeing(block, function, from),
                Resizes(_) => _ = (*frame).old.write(heap::resizing(block, from)),
                Allocates(..) | Stores(..) | Measures => {}
            }
        }
        true
    }

    /// # Safety
    /// Likewise, and the real function must have given `result`.
    #[inline(always)]
    unsafe fn after(self, frame: *mut Frame, result: u64) {
        // SAFETY: the caller's promise. For a function that resizes, `before` has run.
        unsafe {
            let (arguments, from) = ((*frame).arguments, Frame::caller(frame));
            let block = |start, size: fn(Arguments) -> u64| Span::new(start, size(arguments));
            match self {
                Allocates(function, size) => heap::allocated(block(result, size), function, from),
                Stores(function, size) if result as u32 == 0 => {
                    heap::allocated(block(*(arguments[0] as *const u64), size), function, from);
                }
                Resizes(size) => {
                    heap::resized((*frame).old.assume_init(), block(result, size), from)
                }
                Measures => heap::measured(Span::new(arguments[0], result)),
                Stores(..) | Frees(_) => {}
            }
        }
    }
}

macro_rules! stubs {
    ($($($name:literal)|+ => $effect:expr;)*) => {
        pub static STUBS: &[&[Stub]] = &[$({
            const EFFECT: Effect = $effect;

            unsafe extern "C" fn before(frame: *mut Frame) -> bool {
                // SAFETY: only the stubs below call this.
                unsafe { EFFECT.before(frame) }
            }

            unsafe extern "C" fn after(frame: *mut Frame, result: u64) -> u64 {
                // SAFETY: as above.
                unsafe { EFFECT.after(frame, result) };
                result
            }

            &[$({
                static REAL: AtomicUsize = AtomicUsize::new(0);

                #[unsafe(naked)]
                unsafe extern "C" fn entry() {
                    std::arch::naked_asm!(
                        ".cfi_startproc",
                        "push rbp", ".cfi_def_cfa_offset 16", ".cfi_offset rbp, -16",
                        "mov rbp, rsp", "sub rsp, {size}", ".cfi_adjust_cfa_offset {size}",
                        "mov [rsp], rdi", "mov [rsp + 8], rsi", "mov [rsp + 16], rdx", "mov [rsp + 24], rcx",
                        ".if {has_before}",
                        "mov rdi, rsp", "call {before}",
                        "mov rdi, [rsp]", "mov rsi, [rsp + 8]", "mov rdx, [rsp + 16]", "mov rcx, [rsp + 24]",
                        ".endif",
                        ".if {frees} == 0",
                        "call qword ptr [rip + {real}]", "mov rdi, rsp", "mov rsi, rax", "call {after}",
                        ".endif",
                        "leave", ".cfi_def_cfa_offset 8", ".cfi_restore rbp",
                        ".if {frees}", "test al, al", "jz 2f", "jmp qword ptr [rip + {real}]", ".endif",
                        "2:", "ret",
                        ".cfi_endproc",
                        size = const size_of::<Frame>(),
                        has_before = const matches!(EFFECT, Frees(_) | Resizes(_)) as u8,
                        frees = const matches!(EFFECT, Frees(_)) as u8,
                        before = sym before,
                        after = sym after,
                        real = sym REAL,
                    )
                }

                Stub { name: $name, entry, real: &REAL }
            },)+]
        },)*];
    };
}

// A function's other names, such as `__libc_malloc` and `tc_malloc`, have its address, and so its stub.
stubs! {
    c"free" | c"free_sized" | c"free_aligned_sized" | c"dallocx" | c"sdallocx"
    | c"tc_free_sized" | c"tc_cfree" => Frees(Free);
    c"_ZdlPv" | c"_ZdlPvm" | c"_ZdlPvRKSt9nothrow_t" | c"_ZdlPvSt11align_val_t"
    | c"_ZdlPvmSt11align_val_t" | c"_ZdlPvSt11align_val_tRKSt9nothrow_t"
    | c"_ZdaPv" | c"_ZdaPvm" | c"_ZdaPvRKSt9nothrow_t" | c"_ZdaPvSt11align_val_t"
    | c"_ZdaPvmSt11align_val_t" | c"_ZdaPvSt11align_val_tRKSt9nothrow_t" => Frees(Delete);

    c"realloc" | c"rallocx" => Resizes(|[_, size, ..]| size);
    c"reallocarray" => Resizes(|[_, count, size, _]| count.saturating_mul(size));
    c"malloc_usable_size" | c"sallocx" | c"xallocx" => Measures;

    c"malloc" | c"tc_malloc_skip_new_handler" => Allocates(Malloc, |[size, ..]| size);
    c"calloc" => Allocates(Calloc, |[count, size, ..]| count.saturating_mul(size));
    c"aligned_alloc" => Allocates(AlignedAlloc, |[_, size, ..]| size);
    c"memalign" => Allocates(Memalign, |[_, size, ..]| size);
    c"posix_memalign" => Stores(PosixMemalign, |[_, _, size, _]| size);
    c"valloc" => Allocates(Valloc, |[size, ..]| size);
    c"pvalloc" => Allocates(Valloc, |[size, ..]| size.checked_next_multiple_of(PAGE).unwrap_or(0));
    c"mallocx" => Allocates(Mallocx, |[size, ..]| size);
    c"_Znwm" | c"_ZnwmRKSt9nothrow_t" | c"_Znam" | c"_ZnamRKSt9nothrow_t" =>
        Allocates(New, |[size, ..]| size);
    c"_ZnwmSt11align_val_t" | c"_ZnwmSt11align_val_tRKSt9nothrow_t"
    | c"_ZnamSt11align_val_t" | c"_ZnamSt11align_val_tRKSt9nothrow_t" =>
        Allocates(AlignedNew, |[size, ..]| size);
}
