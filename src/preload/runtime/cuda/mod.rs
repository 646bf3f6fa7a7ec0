//! CUDA, at the driver API: the runtime API and every framework come down to it.
//!
//! What this folder assumes about the driver beyond `cuda.h` was seen on hardware, and is pinned
//! by the programs in `fixtures/{pass,fail}/cuda`, which run there too.

pub(super) mod abi;
mod async_check;
mod capture;
mod channel;
mod checked;
mod context;
mod copy;
mod core_dump;
mod device;
mod driver;
mod dump_lines;
mod dump_tables;
mod event;
mod graph;
mod guard;
mod hint;
mod late;
mod launch;
mod memory;
mod module;
mod ordered;
mod pool;
mod proc_address;
mod query;
mod scan;
mod sharing;
mod signal;
mod status;
mod stream;
mod virtual_memory;

pub use self::capture::may_be_capturing;
pub use self::checked::nvrtc;
pub use self::stream::POOL_STREAMS;
use super::{Api, Runtime};
use crate::sys::library::Library;

const API: Api = Api::Cuda;

static DRIVER: Library = Library::new("libcuda");

pub static RUNTIME: Runtime = Runtime {
    api: API,
    library: &DRIVER,
    census: include_str!("census.txt"),
    prefix: "cu",
    hooks: &[
        capture::HOOKS,
        checked::descriptor::HOOKS,
        checked::twin::HOOKS,
        context::HOOKS,
        copy::HOOKS,
        core_dump::HOOKS,
        event::HOOKS,
        graph::HOOKS,
        hint::HOOKS,
        late::HOOKS,
        launch::HOOKS,
        memory::HOOKS,
        module::HOOKS,
        ordered::HOOKS,
        pool::HOOKS,
        proc_address::HOOKS,
        query::HOOKS,
        sharing::HOOKS,
        signal::HOOKS,
        stream::HOOKS,
        virtual_memory::HOOKS,
    ],
    start: || (),
    warn_if_unchecked: || (),
};
