//! What NVIDIA's Compute Sanitizer makes of a program with a bug, for the table in `docs/comparison.md`.

use std::time::Duration;

use regex_lite::Regex;

use crate::verdict::Case;

pub const COMMAND: [&str; 3] = ["compute-sanitizer", "--leak-check", "full"];

/// Its headlines. "API error" only repeats an error code of the driver.
const HEADLINES: [(&str, &str); 3] = [
    (
        "invalid access",
        r"Invalid __\w+__ |[Uu]se-after-free|Malloc/Free|out of bounds",
    ),
    ("leak", r"Leaked [\d,]+ bytes"),
    ("API error", r"Program hit|CUDA API [Ee]rror"),
];

/// A row that has what it says of the program and not of the twin.
pub fn row(case: &Case) -> String {
    let output = |flags: &[&str]| {
        let mut command = case.unchecked(&COMMAND, flags);
        let run = || crate::support::Run::run_for(&mut command, Duration::from_secs(40)).stdout;
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(run)).ok()
    };
    let verdict = output(&[])
        .zip(output(&["-DTWIN"]))
        .map_or("hangs".into(), |(bad, twin)| {
            let is_news = |(_, pattern): &&(_, &str)| {
                let pattern = Regex::new(pattern).unwrap();
                pattern.find_iter(&bad).count() > pattern.find_iter(&twin).count()
            };
            let news: Vec<_> = HEADLINES
                .iter()
                .filter(is_news)
                .map(|&(name, _)| name)
                .collect();
            if news.is_empty() {
                "nothing".into()
            } else {
                news.join(", ")
            }
        });
    format!("| {} | {verdict} |", case.program.name)
}
