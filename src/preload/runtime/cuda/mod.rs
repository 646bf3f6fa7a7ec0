//! CUDA, at the driver API: the runtime API and every framework come down to it.
//!
//! What this folder assumes about the driver beyond `cuda.h` was seen on hardware, and is pinned
//! by the programs in `fixtures/{pass,fail}/cuda`, which run there too.

mod abi;
mod context;
mod copy;
mod device;
mod driver;
mod foreign;
mod graph;
mod launch;
mod memory;
mod ordered;
mod proc_address;
mod query;
mod stream;
mod sweeper;

use super::Runtime;

pub static RUNTIME: Runtime = Runtime {
    prefix: "cu",
    hooks: &[
        context::HOOKS,
        copy::HOOKS,
        foreign::HOOKS,
        graph::HOOKS,
        launch::HOOKS,
        memory::HOOKS,
        ordered::HOOKS,
        proc_address::HOOKS,
        query::HOOKS,
        stream::HOOKS,
    ],
    start: || (),
    finish: || (),
};
