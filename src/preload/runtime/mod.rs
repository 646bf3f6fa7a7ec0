//! One folder for each vendor's runtime: its ABI, its hooks, and its side of
//! [`Device`](crate::checker::Device).

mod cuda;
mod hip;
mod hsa;
mod ze;

use crate::process::hook::Hook;

pub static ALL: [&Runtime; 4] = [&ze::RUNTIME, &hsa::RUNTIME, &hip::RUNTIME, &cuda::RUNTIME];

pub struct Runtime {
    /// How the names of all its functions start.
    pub prefix: &'static str,
    pub hooks: &'static [&'static [&'static Hook]],
    /// Runs before `main` in every process, with or without a GPU.
    pub start: fn(),
    /// Runs at the very end of every process, when no driver may be called.
    pub finish: fn(),
}

impl Runtime {
    pub fn hooks(&self) -> impl Iterator<Item = &'static Hook> + use<> {
        self.hooks.iter().copied().flatten().copied()
    }
}
