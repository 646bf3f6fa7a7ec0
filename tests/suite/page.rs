//! The HTML page, in a real browser.

use std::process::Command;

use serde_json::{Value, json};

use crate::cli::Shell;
use crate::support::{self, Run};

/// What `fixtures/clients/page.js` sees of `page.html`.
fn browse(shell: &Shell) -> Option<Value> {
    let reader = include_str!("../../fixtures/clients/page.js");
    let page = shell.read("page.html") + &format!("<script>{reader}</script>");
    shell.write("driven.html", page);
    let mut chromium = Command::new(support::tool("chromium")?);
    chromium.current_dir(&shell.folder).args([
        "--headless",
        "--disable-gpu",
        "--disable-background-networking",
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--no-first-run",
        "--user-data-dir=profile",
        "--virtual-time-budget=5000",
        "--dump-dom",
    ]);
    // SAFETY: it has no preconditions.
    if unsafe { libc::geteuid() } == 0 {
        chromium.arg("--no-sandbox");
    }
    let outcome = chromium.arg(shell.folder.path().join("driven.html")).run();
    let title = outcome.assert_exit(0).stdout.split("title>").nth(1);
    let title = title.unwrap_or_else(|| panic!("{outcome}"));
    let seen = serde_json::from_str(title.trim_end_matches("</"));
    Some(seen.unwrap_or_else(|_| panic!("the reader did not finish: {title}")))
}

#[test]
fn it_shows_the_bugs_and_the_memory_of_a_run() {
    let (Some(shell), Some(stack)) = (Shell::new(), support::stack("ze-1.8")) else {
        return;
    };
    let program = stack.compile("fixtures/clients/train.c", &[]);
    let flags = "--html page.html --skip-frames gpu_ze.h";
    let script = format!("$devsan run {flags} -- {}", program.display());
    shell.run(&script).assert_exit(23);
    let Some(seen) = browse(&shell) else { return };
    assert_eq!([&seen["findings"], &seen["leaks"]], [3, 1], "{seen}");
    assert!(
        seen["lines"][0].as_str().unwrap().contains("rows + 64"),
        "{seen}"
    );
    let picture = [
        "buffer of 1024 bytes",
        "1024 bytes of the access",
        "256 bytes",
        "0",
        "1024",
    ];
    assert_eq!(seen["picture"], json!(picture));
    // The weights, eight activations, six leaks and one gradient.
    let share = 24.0 / (24.0 + 36.0 + 24.0 + 2.0);
    let number = |name| seen[name].as_f64().unwrap();
    assert!((number("share") - share).abs() < 0.01, "{seen}");
    assert!(number("zoomed") == 1.0 && number("curve") > 100.0, "{seen}");
}

#[test]
fn a_small_programs_finding_has_the_whole_width_and_its_whole_line() {
    let (Some(shell), Some(stack)) = (Shell::new(), support::stack("ze-1.8")) else {
        return;
    };
    let remark = "and so on, ".repeat(40);
    let source = format!(
        "#include \"gpu.h\"\nint main(void) {{\ngpu_init();\nchar *buffer = gpu_alloc(256);\n\
         gpu_free(buffer + 4); // {remark}\n}}"
    );
    shell.write("small.c", source);
    let script = format!(
        "{} {} small.c -o small; $devsan run --html page.html --skip-frames gpu_ze.h -- ./small",
        support::repo("fixtures/cc").display(),
        stack.name
    );
    shell.run(&script).assert_finds(&["bad-free"]);
    // Its script waits for the last card to open.
    shell.write("page.html", shell.read("page.html").replace(" open>", ">"));
    let Some(seen) = browse(&shell) else { return };
    assert_eq!([&seen["cut"], &seen["pictures"]], [0, 0], "{seen}");
    assert!(seen["room"].as_f64().unwrap() > 0.9, "{seen}");
    assert!(
        seen["lines"][0].as_str().unwrap().contains(remark.trim()),
        "{seen}"
    );
    assert_eq!(
        seen["picture"],
        json!(["buffer of 256 bytes", "the pointer", "0", "4"])
    );
}

#[test]
fn names_and_paths_stay_text_however_long_the_list() {
    const MARKUP: &str = r#""'></noscript></script></title><img src=x onerror=alert(1)><script>"#;
    const FINDINGS: usize = 1000;
    let Some(shell) = Shell::new() else { return };
    shell.write("<img src=x>.c", MARKUP);
    let record = |event: Value| {
        let mut record =
            json!({"devsan": 1, "process": "p", "host": MARKUP, "pid": 1, "program": MARKUP});
        let fields = event.as_object().unwrap().clone();
        record.as_object_mut().unwrap().extend(fields);
        format!("{record}\n")
    };
    let foreign = json!({"function": MARKUP, "module": MARKUP, "vendor": true});
    let own = |name: &str| json!({"function": name, "file": "<img src=x>.c", "line": 1});
    let finding = |id| {
        let stack = [
            own(&format!("{id}{MARKUP}")),
            foreign.clone(),
            foreign.clone(),
        ];
        let finding = json!({
            "kind": MARKUP, "address": 1, "message": MARKUP, "stack": stack, "scope": MARKUP, "suspect": MARKUP,
            "fingerprint": "", "layout": {"buffer_bytes": u64::MAX, "offset": i64::MIN, "access_bytes": u64::MAX},
        });
        record(json!({"event": "finding", "id": id, "finding": finding}))
    };
    let amount = json!({"bytes": u64::MAX, "buffers": 1});
    let site = json!({"call": MARKUP, "stack": [0, 1, 2, 99], "at_peak": amount, "held": amount});
    let device = json!({"name": MARKUP, "peak": amount, "sites": [site, site], "timeline": vec![[u64::MAX, 1, 1]; 4]});
    let frames = [own(MARKUP), own("load_model"), foreign.clone()];
    let others = [
        json!({"event": "memory", "memory": {"time": u64::MAX, "devices": [device], "frames": frames}}),
        json!({"event": "shortage", "lines": [MARKUP]}),
        json!({"event": "warning", "message": MARKUP}),
    ];
    let records = (0..FINDINGS).map(finding).chain(others.map(record));
    shell.write("found.jsonl", records.collect::<String>());
    let script = "$devsan report found.jsonl --format html --output page.html";
    assert_eq!(shell.run(script).assert_exit(0).stderr, "");

    let Some(seen) = browse(&shell) else { return };
    let counts = [&seen["findings"], &seen["foreign"], &seen["scripts"]];
    assert_eq!(counts, [FINDINGS, 0, 2], "{seen}");
    assert!(seen["last"].as_str().unwrap().starts_with(MARKUP), "{seen}");
    assert_eq!(seen["lines"], json!([format!("{MARKUP}\n")]));
    assert_eq!(seen["folded"].as_array().unwrap().len(), 1);
    // What keeps a long page quick: a closed card is hardly more than its heading.
    assert!(
        seen["elements"].as_u64().unwrap() < 12 * FINDINGS as u64,
        "{seen}"
    );
}
