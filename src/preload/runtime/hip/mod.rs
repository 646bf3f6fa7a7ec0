//! AMD HIP, which hides bad frees and copies from the ROCr beneath it.
//!
//! Buffers are padded and tracked here alone: the HSA hooks let HIP's calls pass.

mod abi;
mod copy;
mod device;
mod foreign;
mod launch;
mod memory;
mod metadata;
mod ordered;
mod query;
mod shape;
mod status;
mod stream;

use super::Runtime;
use crate::process::library::Library;

static HIP: Library = Library::new("libamdhip64");

pub static RUNTIME: Runtime = Runtime {
    prefix: "hip",
    hooks: &[
        copy::HOOKS,
        foreign::HOOKS,
        launch::HOOKS,
        memory::HOOKS,
        metadata::HOOKS,
        ordered::HOOKS,
        query::HOOKS,
        stream::HOOKS,
    ],
    start: || (),
    finish: || (),
};
