//! What stands in for the cache's C++ functions.

use std::arch::naked_asm;
use std::ffi::c_int;

use crate::allocators::observer::{ask_before, observer};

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
