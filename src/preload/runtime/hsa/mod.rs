//! AMD's HSA runtime, ROCr.

mod abi;
mod batch;
mod channel;
mod context;
mod copy;
mod device;
mod driver;
mod event;
pub(super) mod gaps;
mod guard;
mod guarded;
mod image;
mod launch;
mod memory;
mod module;
mod query;
mod session;
mod sharing;
mod status;
pub mod tool;
mod transfer;
mod virtual_memory;

use std::sync::Arc;

use devsan_shadow::Span;

use self::abi::*;
pub use self::device::footprint;
use super::{Api, Runtime};
use crate::checker::Device;
use crate::stack;
use crate::sys::library::Library;

const API: Api = Api::Hsa;

pub(super) static ROCR: Library = Library::new("libhsa-runtime64");

pub static RUNTIME: Runtime = Runtime {
    api: API,
    library: &ROCR,
    census: include_str!("census.txt"),
    prefix: "hsa_",
    hooks: &[
        batch::HOOKS,
        context::HOOKS,
        copy::HOOKS,
        copy::ASYNC_HOOKS,
        event::HOOKS,
        image::HOOKS,
        launch::HOOKS,
        memory::HOOKS,
        module::HOOKS,
        query::HOOKS,
        sharing::HOOKS,
        virtual_memory::HOOKS,
    ],
    start: || (),
    warn_if_unchecked: context::warn_if_started_unseen,
};

/// For a runtime on top of ROCr: the device that can fill and read the memory at `address`.
pub(super) fn device_at(address: Pointer) -> Option<Arc<dyn Device>> {
    Some(session::current()?.agent(driver::describe(address)?.owner))
}

/// For a runtime on top of ROCr: lets the host use a mapping, if it can use the buffer at `like`.
pub(super) fn open_to_host(mapping: Span, like: Pointer) -> Option<()> {
    let mapper = session::current()?.mapper(driver::describe(like)?.owner)?;
    mapper.open_to_host(mapping).ok()
}

/// Checks a call, unless HIP made it. HIP's memory is checked at HIP's own functions; what it
/// asks of ROCr, from any of them and from its own threads, is about whole padded blocks.
fn unless_from_hip(pass: impl FnOnce() -> Status, check: impl FnOnce() -> Status) -> Status {
    let is_hip =
        stack::calling_module().is_some_and(|module| module.file_name().starts_with("libamdhip64"));
    if is_hip { pass() } else { check() }
}
