//! The stacks in reports, from callers that are hard to unwind or to name.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::{Binding, Outcome, Run, Stack, repo, stack, tool};

/// The frames of the leak whose heading starts with `Leak of {what}`, without their numbers.
fn leak<'a>(outcome: &'a Outcome, what: &str) -> Vec<&'a str> {
    let heading = format!("Leak of {what}");
    let lines = outcome.assert_says(&heading).stderr.lines();
    let below = lines.skip_while(|line| !line.contains(&heading)).skip(1);
    below
        .filter(|line| !line.contains(" | "))
        .map_while(|line| Some(line.trim().strip_prefix('#')?.split_once(' ')?.1))
        .collect()
}

#[track_caller]
fn assert_in_order(frames: &[&str], expected: &[&str]) {
    let mut rest = frames.iter();
    let found = expected
        .iter()
        .all(|text| rest.any(|frame| frame.contains(text)));
    assert!(found, "expected {expected:?} in {frames:#?}");
}

/// Two plugins whose code is at the same offsets, but unwinds differently.
fn plugins(gpu: &Stack, folder: &Path) -> [PathBuf; 2] {
    [("alpha", 1000), ("omega", 2000)].map(|(name, frame)| {
        let defines = [format!("-DNAME={name}"), format!("-DFRAME={frame}")];
        let flags = ["-shared", "-fPIC", "-O1", &defines[0], &defines[1]];
        let copy = folder.join(name);
        fs::copy(
            gpu.compile_portable("fixtures/callers/plugin.c", &flags),
            &copy,
        )
        .unwrap();
        copy
    })
}

fn host(gpu: &Stack, folder: &Path) -> Command {
    let mut command = gpu.portable("fixtures/callers/host.c", &[]);
    command.checked("full_stacks=1").current_dir(folder);
    command
}

#[test]
fn a_library_that_replaced_another_keeps_its_own_name() {
    let Some(gpu) = stack("ze-1.8") else { return };
    let folder = tempfile::tempdir().unwrap();
    let outcome = host(gpu, folder.path())
        .args(plugins(gpu, folder.path()))
        .run();
    assert_in_order(
        &leak(&outcome, "2000 byte(s) in 2"),
        &["in alpha ", "in entry ", "in main "],
    );
    assert_in_order(
        &leak(&outcome, "4000 byte(s) in 2"),
        &["in omega ", "in entry ", "in main "],
    );
}

#[test]
fn a_rebuilt_library_does_not_lend_its_names_to_the_old_one() {
    let Some(gpu) = stack("ze-1.8") else { return };
    let folder = tempfile::tempdir().unwrap();
    let outcome = host(gpu, folder.path())
        .arg("-rebuilt")
        .args(plugins(gpu, folder.path()))
        .run();
    let old = leak(&outcome, "2000 byte(s) in 2");
    assert_in_order(&old, &["plugin0.so+0x", "plugin0.so+0x", "in main "]);
    assert!(!old.concat().contains("omega"), "{outcome}");
    assert_in_order(
        &leak(&outcome, "4000 byte(s) in 2"),
        &["in omega ", "in main "],
    );
}

#[test]
fn a_debug_link_is_followed_and_symbols_alone_will_do() {
    let (Some(gpu), Some(objcopy)) = (stack("ze-1.8"), tool("objcopy")) else {
        return;
    };
    let folder = tempfile::tempdir().unwrap();
    let plugins = plugins(gpu, folder.path());
    for arguments in [
        "--only-keep-debug --compress-debug-sections=zlib alpha alpha.debug",
        "--strip-all --add-gnu-debuglink=alpha.debug alpha",
        "--strip-debug omega",
    ] {
        Command::new(&objcopy)
            .args(arguments.split(' '))
            .current_dir(&folder)
            .run()
            .assert_exit(0);
    }
    let outcome = host(gpu, folder.path()).args(plugins).run();
    assert_in_order(&leak(&outcome, "2000 "), &["in alpha ", "plugin.c:10"]);
    assert_in_order(&leak(&outcome, "4000 "), &["in omega (", "plugin2.so+0x"]);
}

#[cfg(target_arch = "x86_64")]
#[test]
fn signal_handlers_coroutines_and_generated_code_have_stacks() {
    let Some(gpu) = stack("ze-1.8") else { return };
    let outcome = gpu
        .portable("fixtures/callers/odd.c", &[])
        .checked("full_stacks=1")
        .run();
    outcome.assert_finds(&["leak"]);
    assert_in_order(
        &leak(&outcome, "1 "),
        &["in in_handler ", "in raises ", "in main "],
    );
    assert_in_order(&leak(&outcome, "2 "), &["in in_coroutine "]);
    assert_in_order(&leak(&outcome, "3 "), &["in in_callback ", "0x"]);
    assert_in_order(&leak(&outcome, "4 "), &["in realigned ", "in main "]);
}

/// `PYTHONS` may list more interpreters, apart by colons: each version has a layout of its own.
#[test]
fn python_lines_follow_the_native_frames() {
    let (Some(gpu), Some(python)) = (stack("ze-1.8"), tool("python3")) else {
        return;
    };
    let more = std::env::var("PYTHONS").unwrap_or_default();
    let more = more.split_terminator(':').map(PathBuf::from);
    let script = repo("fixtures/callers/lines.py");
    let source = fs::read_to_string(&script).unwrap();
    let frame = |(index, function)| {
        let line = source
            .lines()
            .position(|line| line.ends_with(&format!("# {index}")));
        format!("{function} {}:{}", script.display(), line.unwrap() + 1)
    };
    let expected: Vec<_> = ["größen", "__init__", "<module>"]
        .into_iter()
        .enumerate()
        .map(frame)
        .collect();
    for python in more.chain([python]) {
        let outcome = gpu
            .with_libgpu(python, Binding::Linked)
            .arg(&script)
            .checked("full_stacks=1")
            .run();
        let frames = leak(&outcome, "100 byte(s) in 100");
        let (native, lines) = frames.split_at(frames.len().saturating_sub(3));
        assert!(
            native
                .last()
                .is_some_and(|frame| frame.contains("gpu_alloc")),
            "{outcome}"
        );
        assert!(
            lines
                .iter()
                .zip(&expected)
                .all(|(line, text)| line.ends_with(text)),
            "{outcome}"
        );
    }
}
