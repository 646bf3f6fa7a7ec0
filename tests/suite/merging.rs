//! What it takes to merge the reports of a large job.

use std::fmt::Write;
use std::process::Stdio;

use crate::cli::Shell;
use crate::support;

/// Merges `files` files of 100 findings, each bug being in ten of them. Returns the peak memory in
/// KiB and the processor time in seconds.
fn merge_many(shell: &Shell, files: usize) -> (i64, f64) {
    let folder = shell.folder.path().join(files.to_string());
    std::fs::create_dir(&folder).unwrap();
    for file in 0..files {
        let mut text = String::new();
        for id in 0..100 {
            let bug = file / 10 * 100 + id;
            let process =
                format!(r#""devsan":1,"process":"{file}","host":"h","pid":1,"program":"p""#);
            let stack = format!(r#"[{{"function":"f{bug}","file":"a.c","line":1}}]"#);
            let finding = format!(
                r#"{{"kind":"leak","address":1,"message":"m","stack":{stack},"fingerprint":"{bug:016x}"}}"#
            );
            writeln!(
                text,
                r#"{{{process},"event":"finding","id":{id},"finding":{finding}}}"#
            )
            .unwrap();
        }
        std::fs::write(folder.join(format!("{file}.jsonl")), text).unwrap();
    }
    let mut devsan = support::devsan();
    devsan
        .arg("report")
        .arg(&folder)
        .args(["-o", "merged"])
        .current_dir(&shell.folder);
    let id = devsan.stdin(Stdio::null()).spawn().unwrap().id();
    // SAFETY: zeroes are a valid `rusage`, and the id is that of our own child.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::wait4(id.cast_signed(), &mut 0, 0, &raw mut usage);
        usage
    };
    assert_eq!(
        shell
            .read("merged")
            .matches("\nseen 10 times in 10 processes")
            .count(),
        files * 10
    );
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    (
        usage.ru_maxrss,
        seconds(usage.ru_utime) + seconds(usage.ru_stime),
    )
}

#[test]
fn a_hundred_thousand_findings_merge_in_linear_memory() {
    let Some(shell) = Shell::new() else { return };
    let (small, large) = (merge_many(&shell, 100), merge_many(&shell, 1000));
    println!("10,000 findings: {small:?}; 100,000: {large:?} (KiB, seconds)");
    assert!(large.0 <= 10 * small.0);
}
