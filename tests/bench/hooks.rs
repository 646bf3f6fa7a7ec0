//! Whole programs, with the released library preloaded.

use std::process::Command;

use crate::support::{Run, compile, flag, lib_path, stack};
use crate::{Target, best_of, row, time};

/// The numbers that a program prints. Under devsan, that is with the default options.
pub fn numbers(mut command: Command, checked: bool) -> Vec<f64> {
    if checked {
        command.checked("");
    }
    // Not `run`, which would end a long row as hung. Intel's driver writes where it runs.
    let scratch = tempfile::tempdir().unwrap();
    let output = command.current_dir(&scratch).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let words = str::from_utf8(&output.stdout).unwrap().split_whitespace();
    words.map(|word| word.parse().unwrap()).collect()
}

pub fn append() {
    let Some(intel) = stack("ze-intel") else {
        return;
    };
    let program = intel.compile("tests/bench/append.c", &["-O2"]);
    for (buffers, name, rounds) in [("64", "64", 25), ("20000", "20,000", 7)] {
        let [plain, ours, peer] = best_of(rounds, |contestant| {
            let mut command = intel.command(&program);
            command.arg(buffers).env("ProductFamilyOverride", "pvc");
            if contestant == 2 {
                command.envs([
                    ("ZE_ENABLE_VALIDATION_LAYER", "1"),
                    ("ZE_ENABLE_PARAMETER_VALIDATION", "1"),
                ]);
            }
            numbers(command, contestant == 1)[0]
        });
        row(
            &format!("append a copy on Intel's driver, {name} live buffers"),
            &format!(
                "plain {plain:.0} ns; validation layer {:.2}× plain",
                peer / plain
            ),
            &format!("{ours:.0} ns"),
            (ours / plain, "× plain"),
            Target::AtMost(1.15),
        );
    }
}

pub fn start_up() {
    let program = compile("tests/bench/empty.c", &[]);
    let empty = compile("tests/bench/empty.c", &["-shared", "-fPIC"]);
    let libraries = ["".as_ref(), &*empty, lib_path()];
    let [plain, peer, ours] = best_of(500, |contestant| {
        let mut command = Command::new(&program);
        // Cargo's library path would slow every start alike, and so flatter the ratio.
        command.env_clear().env("LD_PRELOAD", libraries[contestant]);
        time(1, || assert!(command.status().unwrap().success())) / 1e3
    });
    row(
        "start and end a process that uses no GPU",
        &format!("plain {plain:.0} µs; empty preload {peer:.0} µs"),
        &format!("{ours:.0} µs"),
        (ours / peer, "× empty preload"),
        Target::AtMost(1.5),
    );
}

/// What `memory.c` prints.
fn heap_use(live: u32, pairs: u32, checked: bool) -> Option<Vec<f64>> {
    let simulator = stack("ze-1.8")?;
    let mut command = simulator.command(simulator.compile("tests/bench/memory.c", &["-O2"]));
    command
        .env("SIM_VRAM_MB", "16384")
        .args([live.to_string(), pairs.to_string()]);
    Some(numbers(command, checked))
}

pub fn memory() {
    const LIVE: u32 = 50_000;
    let each = |checked| Some(heap_use(LIVE, 0, checked)?[0] / f64::from(LIVE));
    if let Some((plain, ours)) = each(false).zip(each(true)) {
        row(
            "host heap for each of 50,000 live buffers",
            &format!("plain {plain:.0} bytes"),
            &format!("{ours:.0} bytes"),
            (ours - plain, " bytes more"),
            Target::AtMost(256.0),
        );
    }
}

pub fn churn() {
    let (pairs, name) = if flag("LONG") {
        (10_000_000, "ten million")
    } else {
        (1_000_000, "a million")
    };
    let Some((plain, ours)) = heap_use(0, 100_000, false).zip(heap_use(0, pairs, true)) else {
        return;
    };
    row(
        &format!("host heap after {name} allocate-and-free pairs"),
        &format!("after a tenth of them {:.1} MB", ours[1] / 1e6),
        &format!("{:.1} MB", ours[2] / 1e6),
        (ours[2] / ours[1], "×"),
        Target::AtMost(1.05),
    );
    row(
        "allocate and free 1 KiB on the simulated driver",
        &format!("plain {:.0} ns", plain[3]),
        &format!("{:.0} ns", ours[3]),
        (ours[3] / plain[3], "× plain"),
        Target::None,
    );
}

pub fn growth() {
    let rows = [
        ("ze-1.8", "commands", "pending commands", 20_000),
        ("ze-1.8", "events", "pending commands with events", 2_000),
        (
            "ze-1.8",
            "frees",
            "frees beside as many pending commands",
            5_000,
        ),
        ("ze-1.8", "contexts", "contexts", 200),
        ("cuda", "streams", "streams with pending work", 30),
    ];
    for (simulator, what, name, count) in rows {
        let Some(simulator) = stack(simulator) else {
            continue;
        };
        let program = simulator.compile("tests/bench/grow.c", &["-O2"]);
        let [few, many] = best_of(5, |contestant| {
            let mut command = simulator.command(&program);
            command.args([what, &(count * [1, 10][contestant]).to_string()]);
            1e3 * numbers(command, true)[0]
        });
        row(
            &format!("ten times the {name}"),
            &format!("{count} take {few:.1} ms"),
            &format!("{many:.0} ms"),
            (many / few, "×"),
            Target::AtMost(15.0),
        );
    }
}

pub fn host_heap() {
    let Some(simulator) = stack("ze-1.8") else {
        return;
    };
    let builds = [&["-O2"][..], &["-O2", "-fsanitize=address"]];
    let programs = builds.map(|flags| simulator.compile("tests/bench/mallocs.cpp", flags));
    let rows = [
        (
            "containers",
            "a map of strings and vectors",
            Target::AtMost(1.5),
        ),
        (
            "pairs",
            "four million bare `malloc` and `free` pairs",
            Target::None,
        ),
    ];
    for (work, name, target) in rows {
        let [plain, ours, asan] = best_of(9, |contestant| {
            let mut command = simulator.command(&programs[usize::from(contestant == 2)]);
            command.arg(work).env("ASAN_OPTIONS", "detect_leaks=0");
            if contestant == 1 {
                command.checked("host_heap=1");
            }
            1e3 * numbers(command, false)[0]
        });
        row(
            &format!("`host_heap=1`: {name}"),
            &format!(
                "plain {plain:.0} ms; AddressSanitizer {:.2}× plain",
                asan / plain
            ),
            &format!("{ours:.0} ms"),
            (ours / plain, "× plain"),
            target,
        );
    }
}
