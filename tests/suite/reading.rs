//! A report can be read at a glance: the user's line and the guilty kernel come first.

use crate::cli::Shell;
use crate::support::{self, Run};

#[test]
fn a_frameworks_frames_fold_so_that_the_python_line_is_near_the_top() {
    let (Some(shell), Some(stack)) = (Shell::new(), support::stack("ze-1.8")) else {
        return;
    };
    let library = stack.compile("fixtures/clients/framework.cpp", &["-shared", "-fPIC"]);
    let torch = "site-packages/torch";
    let install = format!(
        "mkdir -p {torch}; cp {} {torch}/libtorch_cpu.so",
        library.display()
    );
    shell.run(&install).assert_exit(0);
    shell.write(
        &format!("{torch}/__init__.py"),
        "import ctypes\ndef zeros(): ctypes.CDLL(__path__[0] + '/libtorch_cpu.so').zeros()\n",
    );
    shell.write("train.py", "import torch\ntorch.zeros()  # the step\n");
    let script = "PYTHONPATH=site-packages $devsan run --report-dir found python3 train.py";
    let outcome = shell.run(script);
    let lines: Vec<_> = outcome.assert_exit(23).stderr.lines().collect();
    assert!(
        lines[2].starts_with("    #0 to #2")
            && lines[2].contains(" in libtorch_cpu.so")
            && lines[3].contains(" in zeros ")
            && lines[4].ends_with("train.py:2")
            && lines[5].trim() == "2 | torch.zeros()  # the step",
        "{outcome}"
    );

    let longest = |text: &str| text.lines().map(str::len).max().unwrap();
    for whole in [
        shell.run("$devsan report found --full-stacks").stdout,
        shell.run("$devsan report found --format json").stdout,
        shell
            .run(&format!("DEVSAN_OPTIONS=full_stacks=1 {script}"))
            .stderr,
    ] {
        assert!(
            whole.contains("Dispatcher<11, std::map<") && longest(&whole) > 700,
            "{whole}"
        );
    }
    // As the user's own code, the same frames are all shown, with short names.
    let own = format!(
        "import ctypes; ctypes.CDLL('{}').zeros()",
        library.display()
    );
    let outcome = shell.run(&format!("$devsan run python3 -c \"{own}\""));
    let short = outcome
        .stderr
        .matches(" in Dispatcher<...>::call(void*, std::map<...> ");
    assert_eq!(short.count(), 21, "{outcome}");
}

#[test]
fn a_stray_write_leads_with_the_users_kernel_rather_than_a_frameworks() {
    let Some(stack) = support::stack("cuda") else {
        return;
    };
    let folder = tempfile::tempdir().unwrap();
    let library = stack.compile("fixtures/clients/operators.c", &["-shared", "-fPIC"]);
    let program = stack.compile("fixtures/clients/own_kernel.c", &[]);
    let run = |name: &str| {
        let installed = folder.path().join(name);
        std::fs::copy(&library, &installed).unwrap();
        let mut devsan = stack.command(support::devsan().get_program());
        devsan.args(["run", "--skip-frames", "fixtures/include/"]);
        devsan.arg("--kernel-checks=off");
        devsan.args([&program, &installed]).run()
    };
    run("libmine.so").assert_says("one of 2 kernels possibly wrote 4 bytes");
    run("libtorch_cuda.so")
        .assert_says("kernel fill probably wrote 4 bytes")
        .assert_says(" in main, kernel fill\n")
        .assert_says("the buffer was last given to kernel add_zero");
}

#[test]
fn the_demos_summaries_point_at_its_own_lines_and_a_stray_write_at_its_launch() {
    let (Some(shell), Some(stack)) = (Shell::new(), support::stack("ze-1.8")) else {
        return;
    };
    let script =
        "$devsan run --skip-frames fixtures/include/ --junit out.xml --sarif out.sarif $demo";
    let demo = stack.compile("fixtures/demo.c", &[]);
    let outcome = shell.command(script).env("demo", demo).run();
    let summaries = outcome
        .stderr
        .lines()
        .filter(|it| it.starts_with("SUMMARY"));
    let is_own: Vec<_> = summaries.map(|it| it.contains("/demo.c:")).collect();
    assert_eq!(is_own, [true; 4], "{outcome}");

    let (_, report) = outcome
        .reports()
        .find(|it| it.0 == "buffer-overflow")
        .unwrap();
    let lines: Vec<_> = report.lines().collect();
    assert!(
        lines[1].starts_with("kernel fill probably wrote 750 bytes")
            && lines[2].contains("kernel fill, launched")
            && lines[5].trim().starts_with("16 | gpu_launch("),
        "{report}"
    );
    let headline = "/demo.c:16:5 in clear, kernel fill";
    outcome.assert_says(&format!("{headline}\n"));
    let junit = shell.read("out.xml");
    assert!(
        junit.contains(&format!("{headline}\""))
            && junit.contains("\"buffer-overflow in kernel fill ["),
        "{junit}"
    );
    let sarif: serde_json::Value = serde_json::from_str(&shell.read("out.sarif")).unwrap();
    let mut results = sarif["runs"][0]["results"].as_array().unwrap().iter();
    let result = results
        .find(|it| it["ruleId"] == "buffer-overflow")
        .unwrap();
    assert_eq!(result["message"]["text"], lines[1]);
    assert_eq!(
        result["locations"][0]["physicalLocation"]["region"]["startLine"],
        16
    );
}

#[test]
fn a_report_of_leaks_ends_with_the_remedies_once() {
    let Some(shell) = Shell::new() else { return };
    let outcome = shell.run("$devsan run --report-dir found $bugs leak big-leak");
    for text in [outcome.stderr, shell.run("$devsan report found").stdout] {
        let (leaks, rest) = text.split_once("\nHINT: ").unwrap();
        assert_eq!(leaks.matches("SUMMARY").count(), 2, "{text}");
        assert!(
            rest.contains("devsan_ignore") && !rest.contains("HINT"),
            "{text}"
        );
    }
    assert!(
        !shell
            .run("$devsan run $bugs overcopy")
            .stderr
            .contains("HINT")
    );
}
