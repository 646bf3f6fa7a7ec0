//! Reports with everything removed that differs between runs, machines and stacks.
//!
//! `NAME.stderr` serves all stacks. Where an API's report has to differ, `NAME.API.stderr` wins.
//! `NAME.checked.stderr` is for runs in which a kernel has told of its own access.

use std::fs;
use std::sync::LazyLock;

use regex_lite::Regex;

use crate::program::Program;
use crate::verdict::WARNING;

static FRAME: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^\s+#\d+ (0x\w+ )?").unwrap());

static CALL: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\b((ze|hip|cu)[A-Z]|hsa_)\w+").unwrap());

static NOISE: LazyLock<Vec<(Regex, &str)>> = LazyLock::new(|| {
    let rules = [
        (r"==\d+==", ""),
        (r"DEDUP_TOKEN: .*\n", ""),
        (r"(?m)^ +\d+ \| .*\n", ""),
        (r"(,|in) block \(.*\)", "$1 block B, thread T"),
        // Any of the threads may tell of a freed buffer.
        (r"at offset \d+( of .* already freed)", "at offset N$1"),
        // The same goes for bytes that are not next to their buffer.
        (
            r"(1 byte at offset) -\d+( of .*:) \d+ bytes before",
            "$1 -N$2 N bytes before",
        ),
        (r"0x[0-9a-f]{7,}", "ADDRESS"),
        (r"allocate [\d.]+ GiB", "allocate THE WHOLE GPU"),
        (r"\+0x[0-9a-f]+\)", "+OFFSET)"),
        (r"\b(thread|process) \d+", "$1 N"),
        (r"[^\s(]*/([^\s/]+)", "$1"),
        (r"(\.\w+:\d+):\d+", "$1"),
        (r"gpu_\w+\.h:\d+( in \w+)?", "gpu.h"),
        (r"\w+\.rs:\d+ in devsan_sim_\S+", "the simulator"),
    ];
    rules
        .map(|(pattern, with)| (Regex::new(pattern).unwrap(), with))
        .into()
});

/// The reports in `stderr`, with only those frames that are in the program's own file.
fn normalize(program: &Program, stderr: &str) -> String {
    let own_file = format!("{}:", program.file_name());
    let mut text = String::new();
    let mut in_report = false;
    // Whether a kernel's first launch finds the GPU busy depends on what ran before.
    // On Level Zero alone, the programs' kernels are host functions in a native module.
    let varies = |line: &str| {
        line.ends_with("on an idle GPU") || line.contains("if its module is machine code")
    };
    let is_kept = |line: &&str| !line.contains(WARNING) && !varies(line);
    for line in stderr.lines().filter(is_kept) {
        in_report |= line.contains("ERROR: DevSanitizer: ");
        let is_foreign_frame = FRAME.is_match(line) && !line.contains(&own_file);
        if (in_report && !is_foreign_frame) || line.contains("NOTE: DevSanitizer: ") {
            text += &FRAME.replace(line, "    ");
            text.push('\n');
        }
        in_report &= !line.starts_with("SUMMARY: ");
    }
    for (pattern, with) in &*NOISE {
        text = pattern.replace_all(&text, *with).into();
    }
    // The programs in each vendor's folder pin the names of its calls.
    if program.api.is_none() {
        CALL.replace_all(&text, "CALL").into()
    } else {
        text
    }
}

pub fn compare(program: &Program, api: &str, stderr: &str, bless: bool) -> Result<(), String> {
    let actual = normalize(program, stderr);
    let shared = program.source.with_extension("stderr");
    let own = program.source.with_extension(format!("{api}.stderr"));
    let is_checked = actual.contains("\na grid of ");
    if bless && is_checked {
        fs::write(program.checked_snapshot(), &actual).unwrap();
    } else if bless {
        if own.exists() {
            fs::remove_file(&own).unwrap();
        }
        if api == program.first_api() || !shared.exists() {
            fs::write(&shared, &actual).unwrap();
        } else if fs::read_to_string(&shared).unwrap() != actual {
            fs::write(&own, &actual).unwrap();
        }
    }
    let file = match own.exists() {
        _ if is_checked => program.checked_snapshot(),
        true => own,
        false => shared,
    };
    let expected = fs::read_to_string(&file).unwrap_or_default();
    if expected == actual {
        return Ok(());
    }
    let file = file.display();
    Err(format!(
        "{file} differs; BLESS=1 rewrites it\n--- expected\n{expected}--- actual\n{actual}"
    ))
}
