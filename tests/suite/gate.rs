//! What a CI job relies on: a baseline hides old bugs and no others, and nothing passes by accident.

use std::path::PathBuf;
use std::process::Command;

use crate::cli::Shell;
use crate::support::{self, Binding, Outcome, Run};

fn build(flags: &[&str]) -> PathBuf {
    let header = format!("-I{}", support::repo("src/api").display());
    let stack = support::stack("ze-1.8").unwrap();
    stack.compile("fixtures/clients/gate.cpp", &[flags, &[&header]].concat())
}

/// In the script, `$gate` is `fixtures/clients/gate.cpp`, and `$guarded` runs a command under the
/// rules in the file `known`.
fn run(shell: &Shell, script: &str) -> Outcome {
    let script = format!("guarded=\"$devsan run --suppressions known\"; {script}");
    shell.command(&script).env("gate", build(&[])).run()
}

/// A folder with the baseline of `command`.
fn with_baseline(command: &str) -> Option<Shell> {
    let shell = Shell::new()?;
    let script = format!(
        "$devsan run --report-dir old -- {command}; $devsan report old --format suppressions >known"
    );
    run(&shell, &script).assert_exit(0);
    run(&shell, &format!("$guarded {command}"))
        .assert_clean()
        .assert_says(" suppressed)");
    Some(shell)
}

#[test]
fn a_new_leak_beneath_a_deep_allocator_fails() {
    let Some(shell) = with_baseline("$gate known") else {
        return;
    };
    run(&shell, "$guarded $gate fresh").assert_finds(&["leak"]);
    let script = "$devsan run --report-dir new $gate fresh; $devsan report new --suppressions known --fail-on-findings";
    run(&shell, script).assert_exit(23);
}

#[test]
fn a_baseline_holds_when_a_function_recurses_deeper() {
    let Some(shell) = with_baseline("$gate 2 descend") else {
        return;
    };
    run(&shell, "$guarded $gate 12 descend").assert_clean();
    run(&shell, "$guarded $gate 12 descend fresh").assert_finds(&["leak"]);
}

#[test]
fn a_known_leak_may_grow_tenfold_and_no_more() {
    let Some(shell) = with_baseline("$gate 10 known 1000 known") else {
        return;
    };
    run(&shell, "$guarded $gate 10000 known").assert_clean();
    run(&shell, "$guarded $gate known 1000000 known")
        .assert_finds(&["leak"])
        .assert_says("This leak has outgrown the rule leak:fingerprint=v2:")
        .assert_says(" max_bytes=10000\n");
    shell.write("known", "leak:fingerprint=v2:0123456789abcdef max_bytes=1k");
    run(&shell, "$guarded true")
        .assert_exit(2)
        .assert_says("known:1: expected max_bytes=N");
}

#[test]
fn another_kernels_overflow_fails_and_a_rule_can_name_a_kernel() {
    let Some(shell) = with_baseline("$gate fill") else {
        return;
    };
    for rules in [
        shell.read("known"),
        "buffer-overflow: Kernel = ^fill$".into(),
    ] {
        shell.write("known", rules);
        run(&shell, "$guarded $gate fill").assert_clean();
        run(&shell, "$guarded $gate fill copy")
            .assert_finds(&["buffer-overflow"])
            .assert_says("kernel copy")
            .assert_says("1 finding (1 suppressed)");
    }
}

#[test]
fn a_rule_for_one_buffer_hides_nothing_else_at_the_same_call() {
    let Some(shell) = Shell::new() else { return };
    shell.write("known", "out-of-bounds-copy:vendor_buffer");
    for order in ["vendor-first", "own-first"] {
        run(&shell, &format!("$guarded $gate {order}"))
            .assert_finds(&["out-of-bounds-copy"])
            .assert_says("in own_buffer")
            .assert_says("(1 time)\ndevsan: 1 finding (1 suppressed)");
    }
}

#[test]
fn a_baseline_knows_each_buffer_of_a_bad_call() {
    let Some(shell) = with_baseline("$gate vendor-only") else {
        return;
    };
    let baseline = shell.read("known");
    run(&shell, "$devsan run --report-dir both $gate vendor-first").assert_says("1 finding;");
    let later = "$devsan report both --suppressions known --fail-on-findings >&2";
    for rules in ["out-of-bounds-copy:vendor_buffer", &baseline] {
        shell.write("known", rules);
        for script in [
            "$guarded $gate vendor-first",
            "$guarded $gate own-first",
            later,
        ] {
            run(&shell, script)
                .assert_exit(23)
                .assert_says("in own_buffer");
        }
    }
    run(&shell, "$guarded --update-baseline $gate own-first").assert_says("with another buffer");
    let refreshed = shell.read("known");
    let whole = run(&shell, "$devsan report both --format suppressions").stdout;
    let stored = baseline.split(" buffer=").next().unwrap();
    for rules in [&refreshed, &whole, stored] {
        shell.write("known", rules);
        run(&shell, "$guarded $gate vendor-first own-first").assert_clean();
        run(&shell, later).assert_exit(0);
    }
}

#[test]
fn a_baseline_holds_for_a_renamed_executable() {
    if Shell::new().is_none() {
        return;
    }
    let program = build(&["-g0"]).display().to_string();
    let shell = with_baseline(&format!("{program} known")).unwrap();
    run(
        &shell,
        &format!("cp {program} renamed; $guarded ./renamed known"),
    )
    .assert_clean();
    run(&shell, "$guarded ./renamed fresh").assert_finds(&["leak"]);
}

#[test]
fn a_baseline_holds_with_split_debug_information() {
    if Shell::new().is_none() {
        return;
    }
    let shell = with_baseline(&format!("{} known", build(&["-O2"]).display())).unwrap();
    let split = build(&["-O2", "-gsplit-dwarf"]).display().to_string();
    run(&shell, &format!("$guarded {split} known")).assert_clean();
    run(&shell, &format!("$guarded {split} fresh"))
        .assert_finds(&["leak"])
        .assert_says(" in fresh_leak() ");
}

#[test]
fn one_command_refreshes_a_baseline_that_is_in_use() {
    let Some(shell) = Shell::new() else { return };
    let update = |steps: &str| run(&shell, &format!("$guarded --update-baseline {steps}"));
    update("$gate known fill")
        .assert_exit(0)
        .assert_says("added 2 rules and dropped 0");
    let own = "# Reviewed.\nleak:in_another_suite\n";
    shell.write("known", own.to_owned() + &shell.read("known"));
    update("sh -c '$gate fill; false'")
        .assert_exit(1)
        .assert_says("dropped none");
    for (steps, why) in [
        ("sh -c '$gate fill; env -i true'", "a child was not checked"),
        (
            "--simulate ze $bugs clean",
            "a simulated GPU does not show every bug",
        ),
    ] {
        update(steps).assert_says(&format!("dropped none, as {why}"));
    }
    update("$gate fresh fill")
        .assert_exit(0)
        .assert_says("added 1 rule and dropped 1");
    let rules = shell.read("known");
    assert!(
        rules.starts_with(own) && rules.lines().count() == 6,
        "{rules}"
    );
    run(&shell, "$guarded $gate fresh fill").assert_clean();
    run(&shell, "$guarded $gate known").assert_finds(&["leak"]);
    run(&shell, "$devsan run --update-baseline true")
        .assert_exit(2)
        .assert_says("needs --suppressions");
}

#[test]
fn a_suppressed_overrun_goes_ahead_only_within_its_redzone() {
    let Some(shell) = with_baseline("$gate overrun") else {
        return;
    };
    assert_eq!(run(&shell, "$devsan run $gate overrun").stdout, "refused\n");
    let outcome = run(&shell, "$guarded $gate overrun 100000 overrun overrun");
    assert_eq!(outcome.assert_clean().stdout, "done\nrefused\nrefused\n");
    assert_eq!(
        outcome.stderr.matches("still makes that call fail").count(),
        1,
        "{outcome}"
    );
    shell.write("known", "double-free:*");
    run(&shell, "$guarded $bugs double-free")
        .assert_clean()
        .assert_says("a suppressed finding in zeMemFree still");
}

#[test]
fn calls_that_reach_no_device_do_not_satisfy_require_device() {
    let Some(stack) = support::stack("hip-5") else {
        return;
    };
    let program = stack.compile("fixtures/clients/hip/no-device.c", &[]);
    let mut command = stack.command(&program);
    command.checked("require_device=1").run().assert_clean();
    command
        .env("ROCR_VISIBLE_DEVICES", "-1")
        .run()
        .assert_exit(24);
}

#[test]
fn listing_tests_needs_no_device() {
    for (argument, code) in [("--gtest_list_tests", 0), ("--gtest_shuffle", 24)] {
        let command = ["run", "--require-device", "--", "true", argument];
        support::devsan().args(command).run().assert_exit(code);
    }
}

#[test]
fn the_closing_line_says_that_the_reports_were_removed() {
    let Some(shell) = Shell::new() else { return };
    run(
        &shell,
        "$devsan run --report-dir found sh -c '$bugs clean; rm -r found'",
    )
    .assert_says("; 1 input could not be read;");
}

#[test]
fn a_gate_on_reports_needs_reports_that_it_can_read() {
    let Some(shell) = Shell::new() else { return };
    let gate = "$devsan report found --fail-on-findings";
    run(&shell, &format!("mkdir found; {gate}"))
        .assert_exit(24)
        .assert_says("no report to read");
    run(
        &shell,
        &format!("$devsan run --report-dir found $bugs clean; {gate}"),
    )
    .assert_exit(0);
    shell.write("found/cut.jsonl", r#"{"devsan":1,"process":"#);
    run(&shell, gate)
        .assert_exit(2)
        .assert_says("could not be read");
}

#[test]
fn old_findings_in_a_reused_folder_are_pointed_out() {
    let Some(shell) = Shell::new() else { return };
    for (step, has_old) in [("clean", false), ("leak", false), ("clean", true)] {
        let outcome = run(
            &shell,
            &format!("$devsan run --report-dir found $bugs {step}"),
        );
        assert_eq!(
            outcome.stderr.contains("already holds findings"),
            has_old,
            "{outcome}"
        );
    }
}

#[test]
fn a_program_that_uses_an_unchecked_api_is_told_so() {
    let Some(shell) = Shell::new() else { return };
    let told = "loads OpenCL, and devsan does not check";
    let source =
        "int clGetPlatformIDs(); int main(void) { int count; clGetPlatformIDs(0, 0L, &count); }";
    shell.write("kernels.c", source);
    let script = "gcc kernels.c -o kernels -l:libOpenCL.so.1 && $devsan run ./kernels";
    run(&shell, script).assert_exit(0).assert_says(told);
    let doctor = run(&shell, "$devsan doctor ./kernels");
    assert!(doctor.stdout.contains(told), "{doctor}");
}

#[test]
fn relative_paths_and_piped_rules_reach_every_process() {
    let Some(shell) = Shell::new() else { return };
    shell.write("known", "leak:*");
    let mut command = shell.command("mkdir below; cd below; $bugs leak overcopy");
    command
        .checked("suppressions=known report_dir=found")
        .run()
        .assert_finds(&["out-of-bounds-copy"]);
    run(&shell, "$devsan report found --fail-on-findings").assert_exit(23);
    let piped = "$devsan run --suppressions <(cat known) -- sh -c '$bugs leak; $bugs leak'";
    run(&shell, piped)
        .assert_clean()
        .assert_says("(2 suppressed)");
}

#[test]
fn the_closing_line_says_that_a_go_program_had_no_leak_check() {
    let (Some(stack), Some(go)) = (support::stack("ze-1.8"), support::tool("go")) else {
        return;
    };
    let folder = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("go");
    let (program, libgpu) = (folder.join("overrun"), stack.libgpu(Binding::Dlsym));
    let mut build = Command::new(go);
    build
        .args(["build", "-o"])
        .arg(&program)
        .arg(support::repo("fixtures/clients/overrun.go"));
    build
        .env("GOCACHE", folder.join("cache"))
        .env("LIBRARY_PATH", libgpu.parent().unwrap());
    build.run().assert_exit(0);
    let mut launcher = stack.with_libgpu(support::devsan().get_program(), Binding::Linked);
    launcher
        .arg("run")
        .arg(program)
        .run()
        .assert_finds(&["out-of-bounds-copy"])
        .assert_says(" in 1 process; no leak check in 1;");
}

#[test]
fn the_closing_line_names_a_child_whose_environment_was_cleared() {
    let Some(shell) = Shell::new() else { return };
    let program = support::compile("fixtures/clients/unchecked.c", &[]);
    let run = |command: &str| {
        let script = format!("$devsan run -- {command}");
        shell.command(&script).env("escape", &program).run()
    };
    for command in [
        "env -i ONLY=this /usr/bin/env",
        "$escape spawn /usr/bin/env",
        "$escape execle /usr/bin/env",
        "$escape execl /usr/bin/env",
        r#"python3 -c "import subprocess; subprocess.run('env', env={'ONLY': 'this'})""#,
    ] {
        let outcome = run(command);
        outcome.assert_says(" in 0 processes; not checked, as the environment was cleared: env\n");
        assert_eq!(outcome.assert_exit(0).stdout, "ONLY=this\n");
    }
    let kept = run("env A=1 sh -c '$bugs clean; true'");
    assert!(
        kept.stderr
            .ends_with(" in 1 process; ran on a simulated Level Zero GPU\n"),
        "{kept}"
    );
}

#[test]
fn an_ignored_buffer_is_no_leak_and_keeps_its_other_checks() {
    let Some(shell) = Shell::new() else { return };
    run(&shell, "$devsan run $gate fresh ignore").assert_clean();
    run(&shell, "$devsan run $gate fresh ignore fresh")
        .assert_finds(&["leak"])
        .assert_says("in 1 buffer(s)");
    run(&shell, "$devsan run $gate fresh ignore free free").assert_finds(&["double-free"]);
    run(&shell, "$devsan run $gate fresh free ignore")
        .assert_says("devsan_ignore was given an address that is in no live buffer");
}

#[test]
fn a_deferred_leak_names_its_scope_unless_it_is_freed_in_the_end() {
    let Some(shell) = Shell::new() else { return };
    run(&shell, "$devsan run $gate known free").assert_finds(&["leak"]);
    run(&shell, "$devsan run --defer-leaks $gate known free").assert_clean();
    run(&shell, "$devsan run --defer-leaks $gate known")
        .assert_finds(&["leak"])
        .assert_says("\nin scope known\n");
}

#[test]
fn the_launcher_lists_findings_at_the_callers_of_skipped_frames() {
    let Some(shell) = with_baseline("$gate known") else {
        return;
    };
    let script =
        "$guarded --skip-frames 'include/gpu, ^Layer<' -- sh -c '$gate known fresh 2>/dev/null'";
    let outcome = run(&shell, script);
    let [line, closing] = outcome.assert_exit(23).stderr.lines().collect::<Vec<_>>()[..] else {
        panic!("{outcome}")
    };
    assert!(
        line.starts_with("devsan: leak ") && line.ends_with(" in fresh_leak() (1 time)"),
        "{outcome}"
    );
    assert!(
        closing.starts_with("devsan: 1 finding (1 suppressed)"),
        "{outcome}"
    );
}
