//! The program's own kernels, with their accesses checked.
//!
//! A program creates its [`module`]s and kernels as it would without devsan, and all its queries go to those. At a
//! [`kernel`]'s first launch its SPIR-V is rewritten and built as a twin, which then runs in its place. Regular [`lists`]
//! give their twins new bounds at each run, through [`memory`] of devsan's own.

mod kernel;
pub mod lists;
mod memory;
pub mod module;

pub use self::kernel::{OwnKernel, Settings};
use super::abi::{Grid, Handle};
use crate::options::{self, KernelChecks};
use crate::runtime::simulator;
use crate::sys::In;

/// A launch as the program asks for it.
#[derive(Clone, Copy)]
pub struct Launch<'call> {
    pub list: Handle,
    pub kernel: Handle,
    /// `None` if the device is to read it from memory.
    pub grid: Option<Grid>,
    /// The size of a group and the values of the arguments, if the call brings them.
    pub brought: Option<(Grid, In<'call, In<'call, u8>>)>,
    pub signal: Handle,
    pub count: u32,
    pub waits: In<'call, Handle>,
}

/// No twin has ever run on an Intel GPU, so there the user has to ask for them.
fn is_on() -> bool {
    match options::get().kernel_checks {
        KernelChecks::Auto => simulator::is_beneath_level_zero(),
        choice => choice == KernelChecks::On,
    }
}

/// After the checker has let go of a context, and before the driver does.
pub fn close(context: Handle) {
    module::forget_all(context);
    memory::free_all(context);
}
