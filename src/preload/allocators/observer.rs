//! Wrappers that look at a call, and then jump to its function.
//!
//! That may throw, and an exception that reached a frame of Rust's would abort the program: devsan has
//! an unwinder of its own, which cannot work on another's state. So no such frame is ever above it.
//! A wrapper passes all six integer arguments on, which is harmless whatever the function is.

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
            std::arch::naked_asm!(".cfi_startproc", ask_before!(), "jmp rax", ".cfi_endproc", before = sym $before)
        }
    };
}

pub(super) use {ask_before, observer};
