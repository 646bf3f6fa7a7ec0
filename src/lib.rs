//! A sanitizer for GPU memory.

// The crate is built twice: with `cfg(preload)` as `libdevsan.so`, and without as the launcher and
// the Rust API. Unit tests have both halves, but nothing exported that would call the first.
#![cfg_attr(test, allow(dead_code, unused_imports))]

mod api;
#[cfg(any(preload, test))]
mod checker;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(any(preload, test))]
mod clients;
#[cfg(not(preload))]
mod embed;
mod options;
#[cfg(any(preload, test))]
mod process;
mod report;
#[cfg(any(preload, test))]
mod runtime;
