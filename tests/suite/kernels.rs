//! What nvcc compiles, run with checks on the simulated GPU. `tests/nvidia/run.py kernels` does the same on hardware.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use regex_lite::Regex;

use crate::support::{self, Outcome, Run, Stack, Toolkit, repo};

struct Kinds {
    stack: &'static Stack,
    toolkit: Toolkit,
    file: &'static str,
    source: String,
}

impl Kinds {
    fn built_with(flags: &str) -> Option<Self> {
        Self::of("kinds.cu", flags)
    }

    fn of(file: &'static str, flags: &str) -> Option<Self> {
        let (stack, toolkit) = (support::stack("cuda")?, Toolkit::new()?);
        fs::write(
            toolkit.folder.path().join("image"),
            toolkit.nvcc(file, flags),
        )
        .unwrap();
        Some(Self {
            stack,
            toolkit,
            file,
            source: fs::read_to_string(repo("fixtures/kernels").join(file)).unwrap(),
        })
    }

    fn names(&self) -> Vec<&str> {
        self.source
            .lines()
            .filter_map(|line| line.strip_prefix("KERNEL ")?.split('(').next())
            .collect()
    }

    fn arguments<'a>(
        &self,
        command: &'a mut Command,
        how: &str,
        index: &str,
        names: &[&str],
    ) -> &'a mut Command {
        command
            .args([how, index, "image"])
            .args(names)
            .current_dir(self.toolkit.folder.path())
    }

    fn plain(&self, how: &str, index: &str, names: &[&str]) -> Command {
        let mut command = self
            .stack
            .command(self.stack.compile("fixtures/kernels/launch.c", &[]));
        self.arguments(&mut command, how, index, names)
            .envs((self.file == "unwritten.cu").then_some(("HALF", "1")));
        command
    }

    fn launched(&self, flags: &[&str], index: &str, names: &[&str]) -> Outcome {
        let mut command = self.stack.devsan();
        command
            .arg("run")
            .args(flags)
            .arg("--")
            .arg(self.stack.compile("fixtures/kernels/launch.c", &[]));
        self.arguments(&mut command, "module", index, names).run()
    }

    /// Each kernel is clean with its last index, and has one finding at a marked line with the next.
    fn assert_all_are_found(&self, how: &str, options: &str) {
        let names = self.names();
        let clean = self.plain(how, "15", &names).checked(options).run();
        assert_eq!(
            clean.assert_clean().stdout,
            self.plain(how, "15", &names).run().assert_exit(0).stdout
        );
        let outcome = self.plain(how, "16", &names).checked(options).run();
        let marked = self
            .source
            .lines()
            .zip(1..)
            .skip(2)
            .filter_map(|(text, line)| Some((text.split_once("//~ ")?.1, line)));
        let place = Regex::new(&format!(r"{}:(\d+)", self.file)).unwrap();
        let found = outcome.reports().map(|(kind, text)| {
            (
                kind,
                place.captures(text).unwrap()[1].parse::<u32>().unwrap(),
            )
        });
        assert_eq!(
            BTreeSet::from_iter(found),
            BTreeSet::from_iter(marked),
            "{outcome}"
        );
        assert_eq!(outcome.reports().count(), names.len(), "{outcome}");
        assert!(!outcome.stderr.contains("occurred"), "{outcome}");
    }
}

#[test]
fn each_kind_of_access_is_found_at_its_line() {
    for (flags, hows) in [
        ("-fatbin", &["module", "graph"][..]),
        ("-cubin", &["library"]),
    ] {
        let Some(kinds) = Kinds::built_with(&format!("-arch=sm_90 -lineinfo {flags}")) else {
            return;
        };
        hows.iter()
            .for_each(|how| kinds.assert_all_are_found(how, ""));
    }
}

#[test]
fn each_kind_of_read_of_unwritten_memory_is_found_at_its_line() {
    let Some(kinds) = Kinds::of("unwritten.cu", "-arch=sm_90 -lineinfo -fatbin") else {
        return;
    };
    for how in ["module", "graph"] {
        kinds.assert_all_are_found(how, "detect_uninitialized=1");
    }
    let mut command = kinds.plain("module", "16", &["word", "atomic", "shared_array"]);
    command.checked("").run().assert_clean();
    let outcome = command.checked("detect_uninitialized=1").run();
    for text in [
        "kernel word reads 4 bytes at offset 32 of a 64-byte device buffer: nothing has written there\n    #0 in word ",
        "through argument 0 (a)\n",
        "allocated by cuMemAlloc",
        "kernel atomic atomically updates 4 bytes at offset 32 ",
        "at offset 32 of the 64-byte shared array tile: nothing has written there",
    ] {
        outcome.assert_says(text);
    }
}

#[test]
fn a_read_out_of_bounds_is_not_one_of_unwritten_memory_too() {
    let Some(kinds) = Kinds::built_with("-arch=sm_90 -lineinfo -fatbin") else {
        return;
    };
    kinds.assert_all_are_found("module", "detect_uninitialized=1");
}

#[test]
fn a_report_has_the_access_the_thread_the_argument_and_the_launch() {
    let Some(kinds) = Kinds::built_with("-arch=sm_90 -lineinfo -fatbin") else {
        return;
    };
    let outcome = kinds.launched(&[], "16", &["load", "shared_store", "variable"]);
    for text in [
        "kernel load reads 4 bytes at offset 64 of a 64-byte device buffer: 4 bytes past its end\n    #0 in load ",
        "in block (0,0,0), thread (31,0,0), through argument 0 (a)\n",
        "a grid of (1,1,1) blocks with (32,1,1) threads and 64 bytes of shared memory, launched by cuLaunchKernel",
        "kinds.cu:9 in load\n",
        "writes 4 bytes at offset 64 of the 64-byte shared array own:",
        "reads 4 bytes at offset 64 of the 64-byte variable table:",
        "; checked 100% of the accesses in 3 launches of its own kernels",
    ] {
        outcome.assert_exit(23).assert_says(text);
    }
}

#[test]
fn a_kernel_with_no_lines_is_reported_at_its_launch() {
    let Some(kinds) = Kinds::built_with("-arch=sm_90 -fatbin") else {
        return;
    };
    let outcome = kinds.launched(&[], "16", &["load", "update"]);
    outcome
        .assert_finds(&["buffer-overflow", "out-of-bounds-read"])
        .assert_says("in main, kernel load\n");
    assert_eq!(
        outcome
            .stderr
            .matches("HINT: compile the kernel with -lineinfo")
            .count(),
        1,
        "{outcome}"
    );
}

#[test]
fn every_format_says_how_much_was_left_unchecked() {
    let Some(kinds) = Kinds::built_with("-arch=sm_90 -fatbin") else {
        return;
    };
    let files = ["--junit=junit", "--sarif=sarif", "--html=html"];
    let outcome = kinds.launched(
        &[&files[..], &["--skip-kernels=nothing, ^lo*d$"]].concat(),
        "15",
        &["load", "store"],
    );
    let share = "checked 100% of the accesses in 1 of 2 launches";
    outcome.assert_clean().assert_says(share);
    for (file, text) in [("junit", share), ("sarif", share), ("html", share)] {
        assert!(
            fs::read_to_string(kinds.toolkit.folder.path().join(file))
                .unwrap()
                .contains(text),
            "{file}"
        );
    }
    let off = kinds.launched(&["--kernel-checks=off"], "16", &["load"]);
    assert!(!off.assert_clean().stderr.contains("accesses"), "{off}");
}

/// On hardware, loading it would wait for the first kernel, which could be spinning until the second runs.
#[test]
fn no_twin_is_loaded_behind_a_kernel_whose_end_is_unknown() {
    let Some(stack) = support::stack("cuda") else {
        return;
    };
    let program = stack.compile("fixtures/clients/cuda/lost-stream.c", &[]);
    let run = |arguments: &[&str]| {
        stack
            .devsan()
            .arg("run")
            .arg(&program)
            .args(arguments)
            .run()
    };
    run(&[])
        .assert_clean()
        .assert_says("in 1 of 2 launches")
        .assert_says("until it is launched on an idle GPU");
    run(&["wait"])
        .assert_clean()
        .assert_says("accesses in 2 launches");
}

#[test]
fn a_baseline_of_what_a_redzone_saw_hides_the_kernels_finding() {
    let Some(kinds) = Kinds::built_with("-arch=sm_90 -lineinfo -fatbin") else {
        return;
    };
    let report = |arguments: &[&str]| {
        support::devsan()
            .arg("report")
            .args(arguments)
            .current_dir(kinds.toolkit.folder.path())
            .run()
    };
    for (checks, name) in [("off", "unchecked"), ("on", "checked")] {
        let flags = [
            format!("--kernel-checks={checks}"),
            format!("--report-dir={name}"),
        ];
        kinds
            .launched(&[&flags[0], &flags[1]], "16", &["store"])
            .assert_finds(&["buffer-overflow"]);
        fs::write(
            kinds.toolkit.folder.path().join("known"),
            report(&["--format=suppressions", name]).stdout,
        )
        .unwrap();
        kinds
            .launched(&["--suppressions=known"], "16", &["store"])
            .assert_clean()
            .assert_says("(1 suppressed)");
        let other = kinds.launched(&["--suppressions=known"], "16", &["store", "atomic"]);
        assert_eq!(
            other
                .assert_says("kernel atomic atomically updates")
                .reports()
                .count(),
            1,
            "{other}"
        );
        fs::rename(
            kinds.toolkit.folder.path().join("known"),
            kinds
                .toolkit
                .folder
                .path()
                .join(name)
                .with_extension("supp"),
        )
        .unwrap();
    }
    assert!(report(&["checked"]).stdout.contains("devsan: 1 finding;"));
    assert!(
        report(&["--suppressions=unchecked.supp", "checked"])
            .stdout
            .contains("devsan: 0 findings (1 suppressed)")
    );
}

/// A check that has left its loop must fail just if an access in the loop is bad.
#[test]
fn a_loop_is_reported_just_if_it_leaves_its_buffer() {
    let (Some(stack), folder) = (support::stack("cuda"), tempfile::tempdir().unwrap()) else {
        return;
    };
    let mut random = fastrand::Rng::with_seed(support::number("SEED", 1));
    let (mut code, mut names, mut bad) = (
        ".version 8.0\n.target sm_75\n.address_size 64\n".to_owned(),
        Vec::new(),
        BTreeSet::new(),
    );
    let tests = [
        ("ne", i64::ne as fn(&i64, &i64) -> bool),
        ("lt", i64::lt),
        ("le", i64::le),
        ("gt", i64::gt),
        ("ge", i64::ge),
    ];
    while names.len() < 300 {
        let ((test, holds), step) = (
            random.choice(tests).unwrap(),
            random.choice([1, 3, -2]).unwrap(),
        );
        let (start, bound, [is_signed, is_mirrored, is_negated]) = (
            random.i32(-2..18),
            random.i32(-6..22),
            [(); 3].map(|()| random.bool()),
        );
        let goes_on = |&index: &i32| {
            let [index, bound] = [index, bound].map(|value| {
                if is_signed {
                    value.into()
                } else {
                    i64::from(value as u32)
                }
            });
            is_negated
                != if is_mirrored {
                    holds(&bound, &index)
                } else {
                    holds(&index, &bound)
                }
        };
        let indices = Vec::from_iter(
            std::iter::successors(Some(start), |index| Some(index + step).filter(goes_on)).take(30),
        );
        if indices.len() == 30 {
            continue;
        }
        let (name, sign) = (
            format!("loop{}", names.len()),
            if is_signed { 's' } else { 'u' },
        );
        let (operands, not) = (
            if is_mirrored {
                "%bound, %i"
            } else {
                "%i, %bound"
            },
            if is_negated { "!" } else { "" },
        );
        code += &format!(
            ".visible .entry {name}(.param .u64 a, .param .u64 b, .param .s32 zero) {{
            .reg .pred %p; .reg .b32 %i, %bound, %value; .reg .b64 %a, %at;
            ld.param.u64 %a, [a]; ld.param.s32 %value, [zero]; add.s32 %i, %value, {start}; add.s32 %bound, %value, {bound};
            again: mad.wide.s32 %at, %i, 4, %a; ld.global.u32 %value, [%at]; add.s32 %i, %i, {step};
            setp.{test}.{sign}32 %p, {operands}; @{not}%p bra again; ret; }}\n"
        );
        bad.extend(
            indices
                .iter()
                .any(|index| !(0..16).contains(index))
                .then(|| name.clone()),
        );
        names.push(name);
    }
    let image = folder.path().join("loops.ptx");
    fs::write(&image, code).unwrap();
    let mut command = stack.command(stack.compile("fixtures/kernels/launch.c", &[]));
    let outcome = command
        .args(["module", "0"])
        .arg(image)
        .args(names)
        .checked("")
        .run();
    let found = outcome
        .reports()
        .filter_map(|(_, text)| Some(text.split_once("kernel ")?.1.split(' ').next()?.to_owned()));
    assert!(bad.len() > 50 && bad.len() < 250);
    assert_eq!(BTreeSet::from_iter(found), bad);
}
