//! `cargo bench [-- ROW...]`: runs each workload plain, under devsan and under a peer, in turn,
//! and prints the ratios. docs/performance.md has the method, and the rows that matter to users.

mod fuzz;
mod heap;
mod hooks;
mod ranges;
mod stacks;
#[path = "../support/mod.rs"]
mod support;
mod sycl;

// What `stacks` times is private to the library, so its two lowest layers are compiled here too.
#[expect(dead_code, unused_imports)]
#[path = "../../src/preload/stack/mod.rs"]
mod stack;
#[expect(dead_code, unused_imports, unused_macros)]
#[path = "../../src/preload/sys/mod.rs"]
mod sys;

use std::time::Instant;

const ROWS: [(&str, fn()); 11] = [
    ("append", hooks::append),
    ("range", ranges::one_thread),
    ("cores", ranges::all_cores),
    ("stack", stacks::capture),
    ("start", hooks::start_up),
    ("memory", hooks::memory),
    ("churn", hooks::churn),
    ("grow", hooks::growth),
    ("malloc", hooks::host_heap),
    ("fuzz", fuzz::scopes),
    ("sycl", sycl::kernels),
];

fn main() {
    let (flags, chosen): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|it| it.starts_with('-'));
    let names = ROWS.map(|(name, _)| name);
    if let Some(unknown) = chosen.iter().find(|it| !names.contains(&it.as_str())) {
        eprintln!("no row '{unknown}'; there are: {}", names.join(" "));
        std::process::exit(2);
    }
    // `cargo test --all-targets` runs this too, unoptimized and without the flag.
    if !flags.iter().any(|flag| flag == "--bench") {
        return;
    }
    println!("| work | baseline | devsan | result | target | |\n|---|---|---|---|---|---|");
    for (name, run) in ROWS {
        if chosen.is_empty() || chosen.iter().any(|it| it == name) {
            run();
        }
    }
}

enum Target {
    AtMost(f64),
    AtLeast(f64),
    None,
}

/// Prints one line of the table. A miss is a result, not a failure.
fn row(work: &str, baseline: &str, devsan: &str, (result, unit): (f64, &str), target: Target) {
    let verdict = |met| if met { "met" } else { "**missed**" };
    let (target, verdict) = match target {
        Target::AtMost(limit) => (format!("≤ {limit}"), verdict(result <= limit)),
        Target::AtLeast(limit) => (format!("≥ {limit}"), verdict(result >= limit)),
        Target::None => Default::default(),
    };
    let decimals = if result < 10.0 { 2 } else { 0 };
    println!(
        "| {work} | {baseline} | {devsan} | {result:.decimals$}{unit} | {target} | {verdict} |"
    );
}

/// Takes the contestants in turn, `rounds` times, and keeps each one's best. Whatever else the
/// machine does can only add time, and adds it to all of them alike.
fn best_of<const N: usize>(rounds: usize, mut measure: impl FnMut(usize) -> f64) -> [f64; N] {
    let mut best = [f64::INFINITY; N];
    for _ in 0..rounds {
        for (contestant, best) in best.iter_mut().enumerate() {
            *best = best.min(measure(contestant));
        }
    }
    best
}

/// Nanoseconds for each of `count` calls.
fn time(count: usize, mut work: impl FnMut()) -> f64 {
    let start = Instant::now();
    (0..count).for_each(|_| work());
    start.elapsed().as_nanos() as f64 / count as f64
}

/// A fixed sequence of numbers below `limit`, cheap beside what is timed.
fn random(state: &mut u64, limit: usize) -> usize {
    *state = state
        .wrapping_mul(6_364_136_223_846_793_005)
        .wrapping_add(1);
    (((*state >> 32) * limit as u64) >> 32) as usize
}
