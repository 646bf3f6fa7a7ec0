//! The `devsan` command.
//!
//! Rust's usual start-up ignores SIGPIPE and reopens closed standard streams. A launcher must hand
//! both on as it got them, so this is a C `main`.

#![no_main]

#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    devsan::cli::main().into()
}
