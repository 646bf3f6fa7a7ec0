//! `--simulate`: the simulated GPUs that this command carries.

use std::env;
use std::io;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};

use libloading::Library;

use super::{cannot, launcher, say};
use crate::embed;
use devsan_common::report::merge::Merged;

/// The exit code with which the dynamic loader gives up on a missing library.
const NOT_LOADED: i32 = 127;

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Gpu {
    /// An Intel GPU, beneath the real Level Zero loader
    Ze,
    /// An AMD GPU, beneath the real HSA and HIP runtimes
    Amd,
}

/// A vendor's library that runs above a simulator.
struct Runtime {
    title: &'static str,
    /// Any one of them will do.
    files: &'static [&'static str],
    debian: &'static str,
    conda: &'static str,
}

const LEVEL_ZERO: Runtime = Runtime {
    title: "the Level Zero loader",
    files: &["libze_loader.so.1"],
    debian: "libze1",
    conda: "level-zero",
};

const HSA: Runtime = Runtime {
    title: "AMD's HSA runtime",
    files: &["libhsa-runtime64.so.1"],
    debian: "libhsa-runtime64-1",
    conda: "rocr-runtime",
};

const HIP: Runtime = Runtime {
    title: "the HIP runtime",
    files: &["libamdhip64.so.5", "libamdhip64.so.6", "libamdhip64.so.7"],
    debian: "libamdhip64-dev",
    conda: "hip-runtime-amd",
};

impl Gpu {
    /// The variable that puts a program on this GPU, and its value.
    pub fn variable(self) -> io::Result<(&'static str, std::ffi::OsString)> {
        let simulator = self.unpack()?;
        Ok(match self {
            Self::Ze => ("ZE_ENABLE_ALT_DRIVERS", simulator.into()),
            Self::Amd => {
                let users = env::var_os("LD_PRELOAD").unwrap_or_default();
                ("LD_PRELOAD", launcher::preload(&simulator, &users))
            }
        })
    }

    /// Like the checker's library, each build has a folder of its own. Returns the library.
    fn unpack(self) -> io::Result<PathBuf> {
        macro_rules! carried {
            ($name:literal) => {
                ($name, include_bytes!(concat!(env!("OUT_DIR"), "/", $name)))
            };
        }
        let files: &[(_, &[u8])] = match self {
            Self::Ze => &[
                carried!("libdevsan_sim_ze.so"),
                carried!("devsan-sim-executor"),
            ],
            Self::Amd => &[carried!("libdevsan_sim_kfd.so")],
        };
        let folder = embed::library_path()?
            .with_file_name(concat!("sim-", env!("DEVSAN_SIMULATORS_DIGEST")));
        for (name, contents) in files {
            let path = folder.join(name);
            embed::install(&path, contents).map_err(cannot("write", &path))?;
        }
        Ok(folder.join(files[0].0))
    }

    fn title(self) -> &'static str {
        match self {
            Self::Ze => "Level Zero",
            Self::Amd => "AMD",
        }
    }

    /// Only a run can show that a runtime is missing: the program may have brought its own.
    fn name_missing_runtime(self, status: ExitStatus) {
        let needed: &[Runtime] = match self {
            Self::Ze => &[LEVEL_ZERO],
            Self::Amd if status.code() == Some(NOT_LOADED) => &[HSA, HIP],
            Self::Amd => &[HSA],
        };
        // SAFETY: these are the libraries that the program was meant to load.
        let loads = |file: &&str| unsafe { Library::new(*file) }.map(std::mem::forget).is_ok();
        for runtime in needed.iter().filter(|it| !it.files.iter().any(loads)) {
            say(format_args!(
                "{} cannot be loaded, and --simulate replaces only the GPU beneath it; \
                 install the package {} (Debian, Ubuntu) or {} (conda-forge)",
                runtime.title, runtime.debian, runtime.conda,
            ));
        }
    }
}

/// The flag, for the subcommands that run a program.
#[derive(clap::Args)]
pub(super) struct Simulation {
    /// Run on a simulated GPU, beneath the real runtime. That of ze runs kernels too
    #[arg(long, value_name = "GPU")]
    simulate: Option<Gpu>,
}

impl Simulation {
    pub fn is_on(&self) -> bool {
        self.simulate.is_some()
    }

    pub fn prepare(&self, command: &mut Command) -> io::Result<()> {
        command.envs(self.simulate.map(Gpu::variable).transpose()?);
        Ok(())
    }

    /// Marks the results as simulated, and says what to install if there are none.
    pub fn conclude(&self, status: ExitStatus, merged: &mut Merged) {
        let Some(gpu) = self.simulate else { return };
        merged.simulated.insert(gpu.title().into());
        if merged.totals().is_zero() {
            gpu.name_missing_runtime(status);
        }
    }
}
