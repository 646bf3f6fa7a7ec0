//! The OpenCL engines on which the simulated Intel GPU runs kernels.

use std::ffi::OsStr;
use std::process::Command;

use super::{Run, dependency, devsan, scratch};

#[derive(Clone, Copy, Debug)]
pub enum Engine {
    Pocl,
    Intel,
}

impl Engine {
    /// `devsan run --simulate ze` for `program`, with the current loader. `runtime` is the dependency that has its SYCL.
    pub fn run(
        self,
        flags: &[&str],
        runtime: Option<&str>,
        program: impl AsRef<OsStr>,
    ) -> Option<Command> {
        let home = dependency(match self {
            Self::Pocl => "pocl",
            Self::Intel => "dpcpp",
        })?;
        let mut command = devsan();
        command
            .args(["run", "--simulate", "ze"])
            .args(flags)
            .arg("--")
            .arg(program);
        command.env("OCL_ICD_VENDORS", home.join("etc/OpenCL/vendors"));
        command.env("POCL_CACHE_DIR", scratch().join("pocl"));
        for name in runtime.into_iter().chain(["level-zero"]) {
            command.prepend("LD_LIBRARY_PATH", dependency(name)?.join("lib"));
        }
        Some(command)
    }
}
