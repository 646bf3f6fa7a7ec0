//! Intel Level Zero.
//!
//! A call reaches its hook by an exported symbol or `dlsym`, by a dispatch table ([`tables`]), by
//! an address that the driver handed out ([`extensions`]), or by the tracing layer ([`tracer`]).

mod abi;
mod append;
mod calls;
mod channel;
mod checked;
mod context;
mod copy;
mod device;
mod driver;
mod engines;
mod event;
mod extensions;
mod graph;
mod guard;
mod hardware;
mod image;
mod launch;
mod memory;
mod module;
mod objects;
mod query;
mod residency;
mod sharing;
mod status;
mod stream;
mod tables;
#[cfg(test)]
mod tests;
mod tracer;
mod unchecked;
mod virtual_memory;

use self::calls::Calls;
pub use self::context::driver_aborts;
#[cfg(test)]
pub(super) use self::extensions::hooks_by_name;
use super::{Api, Runtime};
use crate::sys::library::Library;

const API: Api = Api::Ze;

static LOADER: Library = Library::new("libze_loader");

macro_rules! runtime {
    ($($calls:path),*) => {
        /// The hooks for the loader's own functions.
        static CORE: &[&Calls] = &[$(&$calls),*];

        pub static RUNTIME: Runtime = Runtime {
            api: API,
            library: &LOADER,
            census: include_str!("census.txt"),
            prefix: "ze",
            hooks: &[$($calls.hooks,)* context::DEFAULTS, tables::GETTERS],
            start: tracer::start,
            warn_if_unchecked: unchecked::warn,
        };
    };
}

runtime!(
    context::CALLS,
    device::CALLS,
    memory::CALLS,
    virtual_memory::CALLS,
    query::CALLS,
    residency::CALLS,
    sharing::CALLS,
    graph::CALLS,
    module::CALLS,
    stream::CALLS,
    event::CALLS,
    append::CALLS,
    copy::CALLS,
    copy::ACROSS_CONTEXTS,
    image::CALLS,
    image::APPENDS,
    launch::CALLS,
    launch::APPENDS,
    extensions::CALLS
);
