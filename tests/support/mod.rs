//! What the integration tests share: simulated GPUs, a compiler, and running programs under devsan.
#![allow(dead_code, unused_imports)] // Each test binary uses its own part.

mod cases;
mod compile;
mod engine;
mod process;
mod stack;
mod toolkit;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

pub use cases::cases_of;
pub use compile::{Binding, compile, compile_spirv, compile_sycl, renamed};
pub use engine::Engine;
pub use process::{Outcome, Run};
pub use stack::{Stack, stack, stacks};
pub use toolkit::Toolkit;

/// A path in the checkout.
pub fn repo(path: impl AsRef<Path>) -> PathBuf {
    relocated("TEST_CHECKOUT", env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A path that Cargo gave, unless `variable` has another. That lets a built test run on a machine that
/// has a GPU and no Cargo.
fn relocated(variable: &str, built_in: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or(built_in.into()).into()
}

fn scratch() -> PathBuf {
    relocated("TEST_SCRATCH", env!("CARGO_TARGET_TMPDIR"))
}

/// The `devsan` command.
pub fn devsan() -> Command {
    command(relocated("TEST_DEVSAN", env!("CARGO_BIN_EXE_devsan")))
}

/// A command that neither takes the user's options nor fills the user's cache.
fn command(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let cache = scratch().join("cache");
    let mut command = Command::new(program);
    command
        .env_remove("DEVSAN_OPTIONS")
        .env("DEVSAN_CACHE_DIR", cache);
    command
}

/// The library that the command under test preloads.
pub fn lib_path() -> &'static Path {
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| {
        devsan()
            .arg("lib-path")
            .run()
            .assert_exit(0)
            .stdout
            .trim_end()
            .into()
    });
    &PATH
}

/// A path below the folder that `fixtures/setup` fills, or a [`skip`] if it is not there.
pub fn dependency(path: &str) -> Option<PathBuf> {
    static DEPS: LazyLock<String> = LazyLock::new(|| stack::exported(":")["DEPS"].clone());
    let path = Path::new(&*DEPS).join(path);
    path.exists()
        .then_some(&path)
        .cloned()
        .or_else(|| skip(&format!("no {}", path.display())))
}

/// A program on the `PATH`, or a [`skip`] if there is none.
pub fn tool(name: &str) -> Option<PathBuf> {
    let folders = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&folders)
        .map(|dir| dir.join(name))
        .find(|path| path.is_file());
    found.or_else(|| skip(&format!("no {name}")))
}

/// Says loudly that something cannot be tested on this machine. In CI that is a failure.
pub fn skip<T>(why: &str) -> Option<T> {
    assert!(!flag("CI"), "{why}; run fixtures/setup");
    announce_skip(&format!("{why}; run fixtures/setup"));
    None
}

fn announce_skip(why: &str) {
    let test = std::thread::current();
    // Not `eprintln!`, whose output libtest hides when the test passes.
    let line = format!("SKIPPED in {}: {why}\n", test.name().unwrap_or("?"));
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

/// Whether an environment variable is switched on.
pub fn flag(name: &str) -> bool {
    std::env::var(name).is_ok_and(|value| !["", "0", "false"].contains(&value.as_str()))
}

/// A number from the environment.
pub fn number(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| {
        text.parse()
            .unwrap_or_else(|_| panic!("{name}={text} is not a number"))
    })
}
