//! The rewriter on what real compilers write, and NVIDIA's assembler on what the rewriter writes.

use std::path::{Path, PathBuf};
use std::process::Command;

use devsan_instrument::ptx::{Module, code_in};
use devsan_instrument::{Coverage, Error};
use tempfile::TempDir;

use super::properties;
use crate::support::{self, Run, repo};

struct Toolkit {
    python: PathBuf,
    tools: PathBuf,
    folder: TempDir,
}

impl Toolkit {
    fn new() -> Option<Self> {
        let python = support::dependency("kernels/bin/python")?;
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

    fn build(&self, tool: &str, source: &Path, flags: &str) -> Vec<u8> {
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

    fn nvcc(&self, source: &str, flags: &str) -> Vec<u8> {
        self.build("nvcc", &repo("fixtures/kernels").join(source), flags)
    }

    /// Checks and assembles every kernel, and returns the sum of their coverage.
    fn assemble(&self, image: &[u8]) -> Coverage {
        let (code, mut all) = (code_in(image, 90).unwrap(), Coverage::default());
        let (module, file) = (
            Module::parse(&code).unwrap(),
            self.folder.path().join("checked.ptx"),
        );
        for kernel in module.kernels() {
            let checked = module.instrument(kernel, Some(128)).unwrap();
            std::fs::write(&file, checked.code).unwrap();
            self.build("ptxas", &file, "-arch=sm_90a -O1");
            all.checked += checked.coverage.checked;
            all.unchecked += checked.coverage.unchecked;
        }
        assert!(all.checked > 0);
        all
    }
}

#[test]
fn every_access_of_nvccs_kernels_is_checked() {
    let Some(toolkit) = Toolkit::new() else {
        return;
    };
    for source in ["common.cu", "kinds.cu", "library.cu"] {
        assert_eq!(
            toolkit
                .assemble(&toolkit.nvcc(source, "-arch=sm_90 -fatbin -lineinfo"))
                .unchecked,
            0,
            "{source}"
        );
    }
}

#[test]
fn every_access_of_tritons_kernels_is_checked() {
    let Some(toolkit) = Toolkit::new() else {
        return;
    };
    let mut python = Command::new(&toolkit.python);
    python
        .arg("-B")
        .arg(repo("fixtures/kernels/tiles.py"))
        .arg(toolkit.folder.path());
    python
        .env("TRITON_HOME", toolkit.folder.path())
        .run()
        .assert_exit(0);
    for kernel in ["add", "softmax", "gather", "product", "attention"] {
        let cubin =
            std::fs::read(toolkit.folder.path().join(kernel).with_extension("cubin")).unwrap();
        assert_eq!(toolkit.assemble(&cubin).unchecked, 0, "{kernel}");
    }
}

#[test]
fn a_build_for_a_debugger_is_checked_too() {
    let Some(toolkit) = Toolkit::new() else {
        return;
    };
    let image = toolkit.nvcc("kinds.cu", "-arch=sm_90 -cubin -G");
    toolkit.assemble(&image);
    let code = code_in(&image, 90).unwrap();
    assert!(
        Module::parse(&code)
            .unwrap()
            .instrument("load", None)
            .unwrap()
            .is_unoptimized
    );
}

#[test]
fn a_kernel_whose_copy_could_fail_is_refused() {
    let Some(toolkit) = Toolkit::new() else {
        return;
    };
    let code = code_in(&toolkit.nvcc("refused.cu", "-arch=sm_90 -ptx"), 90).unwrap();
    let refusal = |kernel| {
        Module::parse(&code)
            .unwrap()
            .instrument(kernel, None)
            .unwrap_err()
    };
    assert_eq!(refusal("recursive").to_string(), "it is recursive");
    assert_eq!(
        refusal("indirect").to_string(),
        "it calls a function through a pointer"
    );
    assert!(
        refusal("chooser")
            .to_string()
            .starts_with("it takes the address of")
    );
    assert_eq!(refusal("absent"), Error::NoSuchKernel);
}

#[test]
fn the_code_that_is_found_is_that_which_the_gpu_runs() {
    let Some(toolkit) = Toolkit::new() else {
        return;
    };
    let targets = |flags: &str| {
        let image = toolkit.nvcc("refused.cu", &format!("-fatbin {flags}"));
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..100 {
            let mut damaged = image[..random.usize(image.len() - 8..=image.len())].to_vec();
            let at = random.usize(..damaged.len());
            damaged[at] = random.u8(..);
            properties::check(&damaged);
        }
        [86, 90, 100].map(|gpu| {
            let code = code_in(&image, gpu).unwrap_or_default();
            code.lines()
                .find_map(|line| line.strip_prefix(".target sm_"))
                .unwrap_or("none")
                .to_owned()
        })
    };
    for compression in ["none", "speed", "size"] {
        assert_eq!(
            targets(&format!("-arch=sm_80 --compress-mode={compression}")),
            ["80"; 3]
        );
    }
    assert_eq!(
        targets("-gencode=arch=compute_90a,code=[sm_90a,compute_90a]"),
        ["none", "90a", "none"]
    );
    let mixed = "-gencode=arch=compute_80,code=compute_80 -gencode=arch=compute_90,code=sm_90";
    assert_eq!(targets(mixed), ["80", "none", "80"]);
    assert_eq!(targets(&format!("{mixed} -lineinfo")), ["80", "90", "80"]);
}
