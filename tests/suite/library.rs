//! The C and Rust APIs.
