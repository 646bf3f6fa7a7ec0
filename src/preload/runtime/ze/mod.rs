//! Intel Level Zero.
//!
//! A call reaches its hook by an exported symbol or `dlsym`, by a dispatch table ([`tables`]), by
//! an address that the driver handed out ([`extensions`]), or by the tracing layer ([`tracer`]).

mod abi;
mod append;
mod calls;
mod channel;
mod context;
mod copies;
mod device;
mod events;
mod extensions;
mod images;
mod kernels;
mod lanes;
mod memory;
mod objects;
mod sharing;
mod tables;
#[cfg(test)]
mod tests;
mod tracer;
mod unchecked;
mod virtual_memory;

use self::calls::Calls;
use super::Runtime;
use crate::process::library::Library;

static LOADER: Library = Library::new("libze_loader");

macro_rules! runtime {
    ($($calls:path),*) => {
        /// The hooks for the loader's own functions.
        static CORE: &[&Calls] = &[$(&$calls),*];

        pub static RUNTIME: Runtime = Runtime {
            prefix: "ze",
            hooks: &[$($calls.hooks,)* tables::GETTERS],
            start: tracer::start,
            finish: || (),
        };
    };
}

runtime!(
    context::CALLS,
    device::CALLS,
    memory::CALLS,
    virtual_memory::CALLS,
    sharing::CALLS,
    lanes::CALLS,
    events::CALLS,
    append::CALLS,
    copies::CALLS,
    images::CALLS,
    images::APPENDS,
    kernels::CALLS,
    kernels::APPENDS,
    extensions::CALLS
);
