//! Buffers that other processes import. An importer gets the right bytes or an error.

use std::path::PathBuf;

use crate::support::{self, Outcome, Run, Stack, renamed};

fn stacks() -> impl Iterator<Item = &'static Stack> {
    ["ze-1.33", "rocr-6", "hip-6", "cuda"]
        .into_iter()
        .filter_map(support::stack)
}

/// `program` under `devsan run`, with an importer that runs under devsan too or does not.
fn share(stack: &Stack, program: PathBuf, flags: &[&str], is_importer_checked: bool) -> Outcome {
    let unchecked = format!("LD_PRELOAD='{}'", stack.variable("LD_PRELOAD"));
    let prefix = if is_importer_checked { "" } else { &unchecked };
    let mut launcher = stack.devsan();
    launcher
        .arg("run")
        .args(flags)
        .arg("--")
        .arg(program)
        .arg(prefix)
        .run()
}

fn linked(stack: &Stack) -> PathBuf {
    stack.compile("fixtures/clients/share.c", &[])
}

#[test]
fn threads_export_one_buffer_at_once() {
    for stack in stacks() {
        let outcome = share(stack, linked(stack), &["--front-redzone"], true);
        assert_eq!(outcome.assert_clean().stdout, "read 7\n", "{outcome}");
    }
}

#[test]
fn an_importer_outside_devsan_never_reads_a_redzone() {
    for stack in stacks() {
        let padded = share(stack, linked(stack), &["--front-redzone"], false);
        assert_eq!(
            padded.assert_says("front_redzone=0").stdout,
            "refused\n",
            "{padded}"
        );
        let bare = share(stack, linked(stack), &["--front-redzone=0"], false);
        assert_eq!(bare.assert_clean().stdout, "read 7\n", "{bare}");
    }
}

#[test]
fn strict_leaves_out_guard_pages_for_a_program_that_will_export() {
    for stack in stacks() {
        share(stack, linked(stack), &["--strict"], true)
            .assert_clean()
            .assert_says("no guard pages, as the program shares buffers");
    }
}

#[test]
fn a_level_zero_buffer_starts_its_block_where_a_descriptor_may_be_mapped() {
    let Some(stack) = support::stack("ze-1.33") else {
        return;
    };
    let by_program = share(stack, linked(stack), &[], false);
    by_program
        .assert_clean()
        .assert_says("no front redzones, as the program shares");
    assert_eq!(by_program.stdout, "read 7\n");

    // This program looks its functions up only after it has allocated.
    let late = stack.compile("fixtures/clients/share.c", &["-DGPU_DLSYM"]);
    let mpi = renamed(stack.libgpu(support::Binding::Dlsym), "libmpi.so.12");
    for flags in [&[][..], &["--guard-pages=back"]] {
        let mut launcher = stack.devsan();
        launcher
            .env("LD_PRELOAD", &mpi)
            .arg("run")
            .args(flags)
            .arg("--");
        let by_mpi = launcher.arg(&late).arg("LD_PRELOAD=").run();
        by_mpi
            .assert_clean()
            .assert_says("no front redzones, as MPI");
        assert_eq!(by_mpi.stdout, "read 7\n");
    }
}

#[test]
fn nccl_can_register_a_buffer_with_guard_pages() {
    let Some(stack) = support::stack("cuda") else {
        return;
    };
    let nccl = renamed(
        stack.compile("fixtures/clients/cuda/register.c", &[]),
        "libnccl.so.2",
    );
    let outcome = stack
        .command(nccl)
        .checked("guard_pages=back verbosity=1")
        .run();
    outcome
        .assert_clean()
        .assert_says("the first buffer has guard pages");
}
