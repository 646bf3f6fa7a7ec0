//! The stacks of `fixtures/stacks`: a vendor's real runtime over simulated hardware.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::{LazyLock, Once};

use super::{Run, announce_skip, devsan, repo, skip};

pub struct Stack {
    pub name: String,
    /// `ze`, `hsa`, `hip` or `cuda`.
    pub api: String,
    features: BTreeSet<String>,
    env: BTreeMap<String, String>,
}

/// Every stack, installed or not, Level Zero's first.
pub fn stacks() -> &'static [Stack] {
    static STACKS: LazyLock<Vec<Stack>> = LazyLock::new(|| {
        let files = fs::read_dir(repo("fixtures/stacks"))
            .unwrap()
            .map(|entry| entry.unwrap().path());
        let mut stacks: Vec<_> = files
            .map(|file| Stack::load(file.file_stem().unwrap().to_str().unwrap()))
            .collect();
        stacks.sort_by_key(|stack| (stack.api != "ze", stack.name.clone()));
        stacks
    });
    &STACKS
}

/// The named stack, or a [`skip`] if it is not installed.
pub fn stack(name: &str) -> Option<&'static Stack> {
    let stack = stacks().iter().find(|stack| stack.name == name);
    let stack = stack.unwrap_or_else(|| panic!("no fixtures/stacks/{name}.sh"));
    let Some(path) = stack.missing() else {
        return Some(stack);
    };
    let why = format!("{name} needs {path}");
    if stack.is_hardware() {
        announce_skip(&why);
        return None;
    }
    skip(&why)
}

impl Stack {
    fn load(name: &str) -> Self {
        let env = exported(&format!("use_stack {name}"));
        let api = env["GPU_API"].clone();
        let header = fs::read_to_string(repo(format!("fixtures/include/gpu_{api}.h")));
        let header = header.unwrap_or_default();
        let has = header
            .lines()
            .filter_map(|line| line.strip_prefix("#define GPU_HAS_"));
        let mut features: BTreeSet<_> = has
            .map(|rest| rest.split(' ').next().unwrap().to_lowercase())
            .collect();
        features.insert("execution".into());
        if env.contains_key("GPU_VRAM_VARIABLE") {
            features.insert("vram_limit".into());
        }
        for lacking in env
            .get("GPU_LACKS")
            .into_iter()
            .flat_map(|list| list.split_whitespace())
        {
            features.remove(lacking);
        }
        Self {
            name: name.into(),
            api,
            features,
            env,
        }
    }

    /// A `GPU_HAS_` name of `gpu.h` in lower case; `execution`, if commands really run; or
    /// `vram_limit`, if a test can choose the size of device memory.
    pub fn has(&self, feature: &str) -> bool {
        self.features.contains(feature)
    }

    /// A variable that the stack's file exports, or nothing.
    pub fn variable(&self, name: &str) -> &str {
        self.env.get(name).map_or("", String::as_str)
    }

    /// Whether the GPU is real, so that not even CI can be expected to have it.
    pub fn is_hardware(&self) -> bool {
        self.env.contains_key("GPU_HARDWARE")
    }

    /// A file that the stack needs and this machine lacks.
    pub fn missing(&self) -> Option<&str> {
        if !self.is_hardware() {
            build_simulators();
        }
        self.variable("GPU_NEEDS")
            .split_whitespace()
            .find(|path| !Path::new(path).exists())
    }

    /// `program` on this stack, unchecked until [`Run::checked`] is called.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = super::command(program);
        command.env_remove("LD_LIBRARY_PATH").envs(&self.env);
        command
    }

    /// The `devsan` command on this stack.
    pub fn devsan(&self) -> Command {
        self.command(devsan().get_program())
    }
}

/// Where Cargo puts binaries and the simulators.
fn build_folder() -> &'static Path {
    Path::new(env!("CARGO_BIN_EXE_devsan")).parent().unwrap()
}

/// The variables that `fixtures/env.sh`, followed by `script`, exports.
pub(super) fn exported(script: &str) -> BTreeMap<String, String> {
    let print = r#"for name in $(compgen -e); do printf '%s=%s\0' "$name" "${!name}"; done"#;
    let mut bash = Command::new("bash");
    bash.args(["-euc", &format!("source \"$0\"; {script}; {print}")])
        .arg(repo("fixtures/env.sh"));
    let outcome = bash
        .env("SIM", build_folder())
        .env_remove("LD_LIBRARY_PATH")
        .run();
    let pairs = outcome
        .assert_exit(0)
        .stdout
        .split('\0')
        .filter_map(|pair| pair.split_once('='));
    let is_news = |&(name, value): &(&str, &str)| {
        let inherited = std::env::var(name).is_ok_and(|ours| ours == value);
        name == "DEPS" || !(inherited || ["PWD", "OLDPWD", "SHLVL", "_"].contains(&name))
    };
    pairs
        .filter(is_news)
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

/// `cargo test` builds no cdylib.
fn build_simulators() {
    static BUILT: Once = Once::new();
    BUILT.call_once(|| {
        let mut cargo = Command::new(env!("CARGO"));
        cargo
            .current_dir(repo(""))
            .args(["build", "--quiet", "--package", "devsan-sim-*"]);
        if build_folder().ends_with("release") {
            cargo.arg("--release");
        }
        cargo
            .arg("--target-dir")
            .arg(build_folder().parent().unwrap());
        assert!(
            cargo.status().unwrap().success(),
            "the simulators do not build"
        );
    });
}
