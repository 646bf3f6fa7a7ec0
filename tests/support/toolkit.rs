//! NVIDIA's compilers and Triton, which need no GPU.

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::{Run, dependency, repo};

pub struct Toolkit {
    pub python: PathBuf,
    tools: PathBuf,
    pub folder: TempDir,
}

impl Toolkit {
    pub fn new() -> Option<Self> {
        let python = dependency("kernels/bin/python")?;
        let packages = Command::new(&python)
            .args(["-c", "import site; print(*site.getsitepackages()[:1])"])
            .run()
            .stdout;
        let tools = Path::new(packages.trim_end()).join("nvidia/cu13/bin");
        Some(Self {
            python,
            tools,
            folder: TempDir::new().unwrap(),
        })
    }

    pub fn build(&self, tool: &str, source: &Path, flags: &str) -> Vec<u8> {
        let (mut command, built) = (
            Command::new(self.tools.join(tool)),
            self.folder.path().join("built"),
        );
        command
            .args(flags.split(' '))
            .arg(source)
            .arg("-o")
            .arg(&built)
            .run()
            .assert_exit(0);
        std::fs::read(built).unwrap()
    }

    /// What the assembler makes of some PTX, as text.
    pub fn machine_code(&self, source: &Path) -> String {
        self.build("ptxas", source, "-arch=sm_90");
        let mut command = Command::new(
            self.tools
                .join("../../../triton/backends/nvidia/bin/nvdisasm"),
        );
        command
            .arg(self.folder.path().join("built"))
            .run()
            .assert_exit(0)
            .stdout
            .clone()
    }

    pub fn nvcc(&self, source: &str, flags: &str) -> Vec<u8> {
        self.build("nvcc", &repo("fixtures/kernels").join(source), flags)
    }
}
