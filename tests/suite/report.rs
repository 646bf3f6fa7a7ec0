//! What a process prints and stores, and what `devsan report` makes of it.

use serde_json::{Value, json};

use crate::cli::Shell;
use crate::support::{self, Outcome, Run};

fn parse(outcome: &Outcome) -> Value {
    serde_json::from_str(&outcome.stdout).unwrap_or_else(|why| panic!("{why}\n{outcome}"))
}

/// One field of each finding in `devsan report --format json`.
fn column(report: &Value, field: &str) -> Value {
    report["findings"]
        .as_array()
        .unwrap()
        .iter()
        .map(|finding| finding[field].clone())
        .collect()
}

/// Plain preloading: `$checked PROGRAM`.
fn preloaded(shell: &Shell, options: &str, script: &str) -> Outcome {
    let checked = format!(
        "checked() {{ LD_PRELOAD={} \"$@\"; }}",
        support::lib_path().display()
    );
    shell
        .command(&format!("{checked}; {script}"))
        .env("DEVSAN_OPTIONS", options)
        .run()
}

/// The version 1 files of `fixtures/reports` must stay readable for ever.
fn stored(name: &str) -> String {
    std::fs::read_to_string(support::repo("fixtures/reports").join(name)).unwrap()
}

fn stored_finding() -> Value {
    let text = stored("version-1.jsonl");
    let mut records = text
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    records.find(|record| record["event"] == "finding").unwrap()
}

#[test]
fn a_repeat_is_printed_once_and_counted_and_leaks_go_largest_first() {
    let Some(shell) = Shell::new() else { return };
    let outcome = preloaded(
        &shell,
        "",
        "checked $bugs leak big-leak $(yes overcopy | head -100)",
    );
    let reports: Vec<_> = outcome
        .assert_says("in upload occurred 100 times")
        .reports()
        .collect();
    assert_eq!(reports.len(), 3, "{outcome}");
    assert!(
        reports[0]
            .1
            .contains("writes 1001 bytes to a 1000-byte device buffer: 1 byte past its end\n")
    );
    assert!(
        reports[1]
            .1
            .contains("\nLeak of 5000 byte(s) in 1 buffer(s) allocated from:\n")
    );
    assert!(
        reports[2]
            .1
            .contains("\nLeak of 300 byte(s) in 3 buffer(s) allocated from:\n")
    );
}

#[test]
fn halting_stops_at_the_first_finding() {
    let Some(shell) = Shell::new() else { return };
    for (options, code, said) in [
        ("", 23, 2),
        ("halt_on_error=1", 23, 1),
        ("halt_on_error=1 exitcode=9", 9, 1),
        ("abort_on_error=1", 134, 0),
    ] {
        let outcome = preloaded(
            &shell,
            options,
            "ulimit -c 0; checked $bugs say overcopy say",
        );
        assert_eq!(
            outcome
                .assert_exit(code)
                .assert_says("SUMMARY")
                .stdout
                .lines()
                .count(),
            said
        );
    }
}

#[test]
fn logs_colour_and_short_paths() {
    let Some(shell) = Shell::new() else { return };
    let options = "log_path=logs/gpu color=always strip_path_prefix=fixtures/";
    let outcome = preloaded(
        &shell,
        options,
        "checked $bugs chdir overcopy; cat logs/gpu.[0-9]*",
    );
    assert_eq!(outcome.stderr, "");
    assert!(
        outcome.stdout.starts_with("\x1b[1;31m==")
            && outcome.stdout.contains(" in upload clients/bugs.c:"),
        "{outcome}"
    );
}

#[test]
fn output_that_cannot_be_written_does_no_harm() {
    let Some(shell) = Shell::new() else { return };
    let (reader, unread) = std::io::pipe().unwrap();
    drop(reader);
    for launcher in ["", "$devsan run"] {
        let mut command = shell.command(&format!("{launcher} $bugs overcopy say"));
        let output = command
            .checked("")
            .stderr(unread.try_clone().unwrap())
            .output()
            .unwrap();
        assert_eq!(
            (output.status.code(), &*output.stdout),
            (Some(23), &b"still here\n"[..])
        );
    }
    for (options, script, warns) in [
        ("", "checked $bugs overcopy say 2>&-", false),
        ("", "checked $bugs overcopy say 2>/dev/full", false),
        ("", "$devsan run $bugs overcopy say 2>&-", false),
        (
            "log_path=/proc/none report_dir=/proc/none",
            "checked $bugs overcopy say",
            true,
        ),
        (
            "log_path=log report_dir=reports",
            "checked $bugs limit-files overcopy say",
            true,
        ),
    ] {
        let outcome = preloaded(&shell, options, script);
        assert_eq!(outcome.assert_exit(23).stdout, "still here\n");
        assert_eq!(
            outcome.stderr.contains("cannot write") && outcome.stderr.contains("SUMMARY"),
            warns,
            "{outcome}"
        );
    }
}

#[test]
fn one_bug_in_many_processes_and_builds_is_one_finding() {
    let Some(shell) = Shell::new() else { return };
    let moved = shell.bugs(&["-DMOVED"]);
    let script = format!(
        "SLURM_PROCID=3 $devsan run --report-dir a -- $bugs overcopy overcopy double-free-twice
         $devsan run --report-dir a -- $bugs clean
         $devsan run --report-dir b/below -- {} overcopy double-free-twice
         $devsan report a b a --format json",
        moved.display()
    );
    let outcome = shell.run(&script);
    // The second run shares its folder with the first, but answers only for itself.
    let report = parse(outcome.assert_says("devsan: 0 findings").assert_exit(0));
    let mut counts: Vec<_> = column(&report, "count")
        .as_array()
        .unwrap()
        .iter()
        .map(Value::as_u64)
        .collect();
    counts.sort();
    assert_eq!(counts, [Some(2), Some(2), Some(3)]);
    assert_eq!(
        (
            &report["allocations"],
            report["processes"].as_array().unwrap().len()
        ),
        (&json!(6), 3)
    );
    shell
        .run("$devsan report a --fail-on-findings >&2")
        .assert_exit(23)
        .assert_says("bugs (rank 3, pid ");
}

#[test]
fn a_baseline_hides_known_bugs_and_no_others() {
    let Some(shell) = Shell::new() else { return };
    let known = "overcopy double-free leak";
    let make = format!(
        "$devsan run --report-dir old $bugs {known}; $devsan report old --format suppressions >known.supp"
    );
    shell.run(&make).assert_exit(0);
    let moved = shell.bugs(&["-DMOVED"]);
    let run = |steps| {
        shell.run(&format!(
            "$devsan run --suppressions known.supp --list-unused {} chdir {steps}",
            moved.display()
        ))
    };
    assert!(
        !run(known)
            .assert_clean()
            .assert_says("0 findings (3 suppressed)")
            .stderr
            .contains("unused")
    );
    run("overcopy leak")
        .assert_clean()
        .assert_says("unused suppression on line ")
        .assert_says("double-free:fingerprint=");
    run("leak big-leak")
        .assert_finds(&["leak"])
        .assert_says("Leak of 5000 byte(s)")
        .assert_says("This leak has outgrown the rule leak:");
    run("double-free-twice")
        .assert_finds(&["double-free"])
        .assert_says("The new one may instead be:\n    clean_up:")
        .assert_says("1 finding (1 suppressed)");
    shell
        .run("$devsan report old --suppressions known.supp --fail-on-findings --require-device")
        .assert_exit(0);
}

#[test]
fn version_1_files_still_open() {
    let Some(shell) = Shell::new() else { return };
    shell.write("old.jsonl", stored("version-1.jsonl"));
    shell.write("old.supp", stored("version-1.supp"));
    assert_eq!(
        shell.run("$devsan report old.jsonl").stdout,
        stored("version-1.txt")
    );
    // Fingerprints that today's checker computes are those in the old file.
    let outcome = shell.run(
        "$devsan run --suppressions old.supp --list-unused $bugs overcopy double-free-twice leak",
    );
    assert!(
        !outcome.assert_clean().stderr.contains("unused"),
        "{outcome}"
    );
}

/// Commit ae18a7f wrote both files, from a run of the demo.
#[test]
fn the_first_releases_report_and_baseline_of_every_usual_kind_still_match() {
    let (Some(shell), Some(stack)) = (Shell::new(), support::stack("ze-1.8")) else {
        return;
    };
    shell.write("old.jsonl", stored("demo.jsonl"));
    shell.write("old.supp", stored("demo.supp"));
    let demo = stack.compile("fixtures/demo.c", &[]);
    let run = |script| shell.command(script).env("demo", &demo).run();
    run("$devsan run --suppressions old.supp $demo").assert_says("0 findings (4 suppressed)");
    run("$devsan report old.jsonl --suppressions old.supp >&2")
        .assert_says("0 findings (4 suppressed)");
    for format in ["json", "junit", "sarif"] {
        let outcome = shell.run(&format!("$devsan report old.jsonl --format {format}"));
        assert!(
            outcome.assert_exit(0).stdout.contains("buffer-overflow"),
            "{outcome}"
        );
    }
}

/// Commit 18d85d3 wrote the three files, from a run with `--memory`. Only the names of the host and the folder were changed.
#[test]
fn the_second_releases_report_memory_profile_and_baseline_open_whole() {
    let (Some(shell), Some(stack)) = (Shell::new(), support::stack("ze-1.8")) else {
        return;
    };
    shell.write("old.jsonl", stored("train.jsonl"));
    shell.write("old.supp", stored("train.supp"));
    assert_eq!(
        shell.run("$devsan report old.jsonl").stdout,
        stored("train.txt")
    );
    let train = stack.compile("fixtures/clients/train.c", &[]);
    for script in ["run -- $train", "report old.jsonl >&2"] {
        let script = format!(
            "$devsan {}",
            script.replacen(' ', " --suppressions old.supp ", 1)
        );
        let outcome = shell.command(&script).env("train", &train).run();
        outcome.assert_exit(0).assert_says("0 findings (");
    }
}

#[test]
fn a_report_with_no_line_says_once_to_add_debug_information() {
    let Some(shell) = Shell::new() else { return };
    let hints = |outcome: Outcome| outcome.stderr.matches("HINT: compile with -g").count();
    for (flag, expected) in [("-g0", 1), ("-g", 0)] {
        let bugs = shell.bugs(&[flag]);
        let script = format!(
            "$devsan run --report-dir=./{flag} -- {} overcopy leak",
            bugs.display()
        );
        assert_eq!(hints(shell.run(&script)), expected);
        assert_eq!(
            hints(shell.run(&format!("$devsan report ./{flag} >&2"))),
            expected
        );
    }
}

#[test]
fn damage_is_named_and_skipped_and_a_newer_format_is_refused() {
    let Some(shell) = Shell::new() else { return };
    let whole = stored("version-1.jsonl");
    shell.run("mkdir d && mkfifo d/pipe && cp /bin/true d/core && touch d/empty.jsonl");
    let mut later = stored_finding();
    later["event"] = "invented_later".into();
    shell.write(
        "d/cut.jsonl",
        format!("{later}\n{{]\n{}", &whole[..whole.len() - 20]),
    );
    shell.write("d/other.jsonl", "{\"event\":\"finding\"}\n");
    let outcome = shell.run("$devsan report d --format json");
    assert_eq!(
        column(&parse(outcome.assert_exit(0)), "kind")
            .as_array()
            .unwrap()
            .len(),
        4
    );
    outcome
        .assert_says("skipped d/cut.jsonl:2: damaged line")
        .assert_says(&format!(
            "skipped d/cut.jsonl:{}: the last line is cut off",
            whole.lines().count() + 2
        ))
        .assert_says("skipped d/other.jsonl: not a devsan report")
        .assert_says("skipped d/empty.jsonl: empty")
        .assert_says("skipped d/core: not a devsan report")
        .assert_says("skipped d/pipe: not a regular file");

    shell.write("d/new.jsonl", "{\"devsan\":2,\"all\":\"different\"}\n");
    shell
        .run("$devsan report d")
        .assert_exit(2)
        .assert_says("d/new.jsonl:1: report format 2 is newer");
    shell
        .run("$devsan report none")
        .assert_exit(2)
        .assert_says("cannot read none");
    shell
        .run("mkdir empty; $devsan report empty --require-device")
        .assert_exit(24);
}

/// What independent parsers find in `out.xml` and `out.sarif`.
fn read_back(shell: &Shell) -> Option<String> {
    let mut python = std::process::Command::new(support::dependency("tools/bin/python")?);
    python
        .arg(support::repo("fixtures/clients/read_back.py"))
        .args(["out.xml", "out.sarif"]);
    Some(
        python
            .current_dir(&shell.folder)
            .run()
            .assert_exit(0)
            .stdout
            .clone(),
    )
}

#[test]
fn junit_and_sarif_have_one_entry_per_bug_at_its_line() {
    let Some(shell) = Shell::new() else { return };
    let script = "out=$PWD/out; cd \"$repo\"; $devsan run --junit $out.xml --sarif $out.sarif -- sh -c '$bugs overcopy; $bugs overcopy'";
    shell
        .command(script)
        .env("repo", support::repo(""))
        .run()
        .assert_exit(23);
    let Some(text) = read_back(&shell) else {
        return;
    };
    let [junit, sarif] = text.lines().collect::<Vec<_>>()[..] else {
        panic!("{text}")
    };
    let (file, line) = sarif
        .strip_prefix("sarif out-of-bounds-copy ")
        .unwrap()
        .split_once(':')
        .unwrap();
    assert!(
        file.starts_with("fixtures/") && junit.contains(&format!("{file}:{line}")),
        "{text}"
    );
    assert!(shell.read("out.sarif").contains("\"occurrenceCount\": 2"));
}

#[test]
fn hostile_names_stay_text() {
    let Some(shell) = Shell::new() else { return };
    let mut record = stored_finding();
    let name = "f<&\"]]>\x1b[2J\n::error::\u{202e}\u{ffff}é";
    record["program"] = name.into();
    record["finding"]["message"] = name.into();
    record["finding"]["stack"] = json!([{ "function": name, "file": "a b#?%.c", "line": 7 }]);
    shell.write("in.jsonl", record.to_string());
    let report = |format| shell.run(&format!("$devsan report in.jsonl --format {format}"));

    let spelled = r#"f<&"]]>\u{1b}[2J\n::error::\u{202e}\u{ffff}é"#;
    for text in [report("text").stdout, report("suppressions").stdout] {
        assert!(
            text.contains(spelled)
                && !text.contains(['\x1b', '\u{202e}'])
                && !text.contains("\n::"),
            "{text}"
        );
    }
    assert_eq!(
        parse(&report("json"))["findings"][0]["location"]["function"],
        name
    );
    report("junit -o out.xml").assert_exit(0);
    report("sarif -o out.sarif").assert_exit(0);
    let Some(text) = read_back(&shell) else {
        return;
    };
    let expected = format!(
        "junit out-of-bounds-copy a b#?%.c:7 in {spelled}\nsarif out-of-bounds-copy a b#?%.c:7\n"
    );
    assert_eq!(text, expected);
}
