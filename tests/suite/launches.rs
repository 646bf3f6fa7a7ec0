//! Checked kernels under each of the ways in which Level Zero can launch one.

use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::support::{self, Engine, Run, cases_of};

const LAUNCHES: &str = "fixtures/spirv/launches.c";
const KERNELS: [&str; 3] = [
    "fixtures/spirv/kernels.cl",
    "fixtures/spirv/caller.cl",
    "fixtures/spirv/library.cl",
];

/// The program, and the folder with its modules.
struct Built(PathBuf, TempDir);

impl Built {
    fn new(optimization: &str) -> Option<Self> {
        let (headers, loader) = support::dependency("headers/usr/include")
            .zip(support::dependency("level-zero/lib/libze_loader.so.1"))?;
        let folder = tempfile::tempdir().unwrap();
        for source in KERNELS {
            let module = folder
                .path()
                .join(source.rsplit('/').next()?)
                .with_extension("spv");
            std::fs::write(module, support::compile_spirv(source, optimization)?).unwrap();
        }
        Some(Self(
            support::compile(LAUNCHES, &["-isystem", headers.to_str()?, loader.to_str()?]),
            folder,
        ))
    }

    fn run(&self, engine: Engine, flags: &[&str]) -> Option<Command> {
        let mut command = engine.run(flags, None, &self.0)?;
        command.current_dir(&self.1);
        Some(command)
    }
}

fn bugs_are_found(engine: Engine, optimization: &str) -> Option<()> {
    let built = Built::new(optimization)?;
    let twins = built.run(engine, &[])?.run();
    assert!(
        !twins
            .assert_all_pass(LAUNCHES)
            .stderr
            .contains("not checked"),
        "{twins}"
    );
    for case in cases_of(LAUNCHES) {
        built
            .run(engine, &[])?
            .arg(&case)
            .run()
            .assert_finds_marked(&KERNELS, &case);
    }
    Some(())
}

#[test]
fn each_bug_is_found_at_the_kernels_line() {
    bugs_are_found(Engine::Intel, "-O1");
}

#[test]
fn each_bug_of_an_unoptimized_kernel_is_found_too() {
    bugs_are_found(Engine::Pocl, "-O0");
}

#[test]
fn results_queries_and_saved_binaries_are_as_without_checks() {
    let Some(built) = Built::new("-O1") else {
        return;
    };
    for engine in [Engine::Intel, Engine::Pocl] {
        let describe = |flags| Some(built.run(engine, flags)?.arg("describe").run());
        let Some((checked, unchecked)) = describe(&[]).zip(describe(&["--kernel-checks=off"]))
        else {
            return;
        };
        assert_eq!(
            checked.assert_clean().stdout,
            unchecked.assert_clean().stdout
        );
        assert!(!unchecked.stderr.contains("own kernels"), "{unchecked}");
    }
    let again = built.run(Engine::Pocl, &[]).unwrap().arg("describe").run();
    again
        .assert_clean()
        .assert_says("in 1 of 2 launches")
        .assert_says("a kernel is not checked if its module is machine code");
}

#[test]
fn two_kernels_agree_on_the_address_of_a_constant() {
    let Some(built) = Built::new("-O1") else {
        return;
    };
    let Some(mut command) = built.run(Engine::Pocl, &[]) else {
        return;
    };
    command.arg("pass_an_address").run().assert_clean();
}

#[test]
fn a_kernel_that_is_left_alone_still_has_redzones() {
    let Some(built) = Built::new("-O1") else {
        return;
    };
    for flags in ["--skip-kernels=^store", "--kernel-checks=off"] {
        let Some(mut command) = built.run(Engine::Pocl, &[flags]) else {
            return;
        };
        command
            .arg("offset")
            .run()
            .assert_finds(&["buffer-overflow"])
            .assert_says("kernel store possibly wrote");
    }
}
