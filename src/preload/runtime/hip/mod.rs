//! AMD HIP, which hides bad frees and copies from the ROCr beneath it.
//!
//! Buffers are padded and tracked here alone: the HSA hooks let HIP's calls pass.

pub(super) mod abi;
mod batch;
mod configured;
mod context;
mod copy;
mod device;
mod driver;
mod event;
mod graph;
mod guard;
mod launch;
mod memory;
mod module;
mod ordered;
mod pool;
mod query;
mod range;
mod shape;
mod sharing;
mod status;
mod stream;
mod virtual_memory;

pub use self::stream::{POOL_STREAMS, may_be_capturing};
use super::{Api, Runtime};
use crate::sys::library::Library;

const API: Api = Api::Hip;

static HIP: Library = Library::new("libamdhip64");

pub static RUNTIME: Runtime = Runtime {
    api: API,
    library: &HIP,
    census: include_str!("census.txt"),
    prefix: "hip",
    hooks: &[
        batch::HOOKS,
        configured::HOOKS,
        context::HOOKS,
        copy::HOOKS,
        event::HOOKS,
        graph::HOOKS,
        launch::HOOKS,
        memory::HOOKS,
        module::HOOKS,
        module::ROCR_HOOKS,
        ordered::HOOKS,
        pool::HOOKS,
        query::HOOKS,
        range::HOOKS,
        sharing::HOOKS,
        status::HOOKS,
        stream::HOOKS,
        virtual_memory::HOOKS,
    ],
    start: || (),
    warn_if_unchecked: || (),
};
