//! The functions that glibc 2.28 lacks, and that devsan or Rust's own library calls. With these, devsan loads there wherever it was built.

/// Defines a symbol for this library's own use, from instructions.
macro_rules! define_hidden {
    ($name:literal, $code:literal, $($operand:tt)*) => {
        std::arch::global_asm!(
            concat!(".globl ", $name),
            concat!(".hidden ", $name),
            concat!($name, ":"),
            $code,
            $($operand)*
        );
    };
}

pub(crate) use define_hidden;

/// Each is a system call with up to four arguments, which make room for its number.
macro_rules! system_calls {
    ($($name:literal = $number:ident,)*) => {$(
        define_hidden!(
            $name,
            "mov r8, rcx; mov rcx, rdx; mov rdx, rsi; mov rsi, rdi; mov edi, {}; jmp syscall@PLT",
            const libc::$number
        );
    )*};
}

system_calls! {
    "gettid" = SYS_gettid,
    "stat" = SYS_stat,
    "stat64" = SYS_stat,
    "fstat" = SYS_fstat,
    "fstat64" = SYS_fstat,
    "lstat64" = SYS_lstat,
    "fstatat64" = SYS_newfstatat,
}
