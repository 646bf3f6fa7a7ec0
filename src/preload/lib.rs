//! `libdevsan.so`: the part of devsan that lives in a checked process.
//!
//! Each module imports only from those listed after it. `docs/architecture.md` is the guide.
//!
//! | module | job |
//! |---|---|
//! | [`api`], [`interpose`] | what the library exports, beside the hooks |
//! | [`allocators`] | watching the pools of frameworks |
//! | [`runtime`] | each vendor's ABI, hooks and device |
//! | [`process`] | the one checker of this process, from start to exit, and how hooks enter it |
//! | [`checker`] | every rule, once |
//! | [`report`] | findings in words and symbols, printed and stored |
//! | [`clients`] | what is known of the libraries above a runtime |
//! | [`stack`] | capturing host stacks |
//! | [`options`] | the options in force |
//! | [`sys`] | locks, libraries, and other plumbing |

#![cfg(feature = "library")]

#[cfg(not(target_arch = "x86_64"))]
compile_error!("devsan runs on x86-64 only");

mod allocators;
mod api;
mod checker;
mod clients;
mod interpose;
mod options;
mod process;
mod report;
mod runtime;
mod stack;
mod sys;

#[global_allocator]
static HEAP: sys::Heap = sys::Heap;
