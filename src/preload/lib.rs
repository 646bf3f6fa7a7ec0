//! `libdevsan.so`: the part of devsan that lives in a checked process.

#![cfg(feature = "library")]

mod api;
mod checker;
mod clients;
mod options {
    pub use crate::process::options as get;
    pub use devsan_common::options::*;
}
mod process;
mod report;
mod runtime;
