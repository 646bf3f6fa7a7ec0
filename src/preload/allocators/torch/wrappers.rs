//! What stands in for the cache's C++ functions.
//!
//! These may throw, and an exception that reached a frame of Rust's would abort the program: devsan has
//! an unwinder of its own, which cannot work on another's state. So no such frame is ever above them.
//! Each wrapper passes all six integer arguments on, which is harmless whatever function is in its slot.

use std::arch::naked_asm;
use std::ffi::c_int;

/// Calls `{before}` with the first five arguments, and keeps all six. That returns the real function.
/// The stack must be as it is on entry to a function, or a multiple of 16 bytes lower.
macro_rules! ask_before {
    () => {
        "push rdi; .cfi_adjust_cfa_offset 8; push rsi; .cfi_adjust_cfa_offset 8
        push rdx; .cfi_adjust_cfa_offset 8; push rcx; .cfi_adjust_cfa_offset 8
        push r8; .cfi_adjust_cfa_offset 8; push r9; .cfi_adjust_cfa_offset 8
        push r9; .cfi_adjust_cfa_offset 8
        call {before}
        mov r9, [rsp + 8]; mov r8, [rsp + 16]; mov rcx, [rsp + 24]
        mov rdx, [rsp + 32]; mov rsi, [rsp + 40]; mov rdi, [rsp + 48]
        add rsp, 56; .cfi_adjust_cfa_offset -56"
    };
}

/// Declares a wrapper that goes on to the real function with a jump.
macro_rules! observer {
    ($name:ident calls $before:path) => {
        #[unsafe(naked)]
        pub(super) unsafe extern "C" fn $name() {
            naked_asm!(".cfi_startproc", ask_before!(), "jmp rax", ".cfi_endproc", before = sym $before)
        }
    };
}

observer!(report calls super::before_report);
observer!(record_stream calls super::before_record_stream);
observer!(begin_graph_pool calls super::before_begin_graph_pool);
observer!(end_graph_pool calls super::before_end_graph_pool);

/// Its first argument is the place for its result, and its third the size.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn allocate() {
    naked_asm!(
        ".cfi_startproc",
        ".cfi_personality 0x1b, {personality}",
        "push rdi; .cfi_adjust_cfa_offset 8; push rdx; .cfi_adjust_cfa_offset 8",
        ask_before!(),
        "push rax; .cfi_adjust_cfa_offset 8",
        "call rax",
        "mov rdi, rax; mov rsi, [rsp + 16]; mov rdx, [rsp + 8]",
        "add rsp, 24; .cfi_adjust_cfa_offset -24",
        "jmp {after}",
        ".cfi_endproc",
        before = sym super::before_allocate,
        after = sym super::after_allocate,
        personality = sym personality,
    )
}

/// The unwinder calls this as an exception passes [`allocate`].
extern "C" fn personality(_version: c_int, actions: c_int) -> c_int {
    const CLEANUP_PHASE: c_int = 2;
    const CONTINUE_UNWIND: c_int = 8;
    if actions & CLEANUP_PHASE != 0 {
        super::end_allocation();
    }
    CONTINUE_UNWIND
}
