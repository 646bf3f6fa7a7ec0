//! One page that needs no network. `maud` escapes every value; only this folder's style and script
//! go in as they are.

mod buffer;
mod finding;
mod flames;
mod memory;
mod stack;
mod timeline;

use std::io::{self, Write};

use maud::{DOCTYPE, Markup, PreEscaped, html};

use self::stack::Stacks;
use super::summary;
use crate::report::memory::size;
use crate::report::merge::Merged;
use crate::report::text::{Style, counted, inert};

const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:";

pub(super) fn write(merged: &Merged, style: Style, out: &mut dyn Write) -> io::Result<()> {
    let mut stacks = Stacks::new(style);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                link rel="icon" href="data:,";
                title { "devsan: " (counted(merged.bugs.len() as u64, "finding")) }
                style { (PreEscaped(include_str!("page.css"))) }
                // It comes first, so that the top of a long page works while the rest loads.
                script { (PreEscaped(include_str!("page.js"))) }
            }
            body {
                (header(merged))
                main.columns[!merged.bugs.is_empty() && memory::has_pictures(merged)] {
                    div { (finding::section(merged, &mut stacks)) (remarks(merged)) }
                    (memory::section(merged, &mut stacks))
                }
            }
        }
    };
    writeln!(out, "{}", page.into_string())
}

fn header(merged: &Merged) -> Markup {
    let profiles = merged.profiles();
    let devices = profiles.iter().flat_map(|(_, profile)| &profile.devices);
    let peak = devices.map(|device| device.peak.bytes).max();
    let (findings, verdict) = (
        counted(merged.bugs.len() as u64, "finding"),
        summary::verdict(merged),
    );
    let rest = verdict
        .trim_start_matches(&findings)
        .trim_start_matches(';');
    html! {
        header {
            h1 { "devsan" }
            a.figure.bad[!merged.bugs.is_empty()] href="#findings" { (findings) }
            @if let Some(peak) = peak { a.figure href="#memory" { (size(peak)) " at the peak" } }
            p { (inert(rest)) }
        }
    }
}

/// What limits the verdict.
fn remarks(merged: &Merged) -> Markup {
    let cut_short = merged.processes.iter().filter(|run| !run.leak_check);
    let cut_short = cut_short.map(|run| format!("{} had no leak check", summary::name(run)));
    let skipped = merged.skipped.iter().map(|it| format!("skipped {it}"));
    let warnings = merged.warnings.iter().cloned();
    let all: Vec<_> = warnings.chain(skipped).chain(cut_short).collect();
    html! {
        @if !all.is_empty() {
            section #warnings {
                h2 { "Warnings" }
                ul.card { @for remark in all { li { (inert(&remark)) } } }
            }
        }
    }
}

/// The `index`th card of a list, of which the first `open` are open.
///
/// A browser that runs scripts takes what is in `noscript` for one piece of text, which costs it
/// nearly nothing. So the bodies far down a list wait there until the script opens them.
fn card(index: usize, open: usize, heading: Markup, body: Markup) -> Markup {
    const READY: usize = 50;
    html! {
        details.card open[index < open] {
            summary { (heading) }
            @if index < READY { div.body { (body) } } @else { noscript { div.body { (body) } } }
        }
    }
}

/// For CSS and for people: `12.50%`.
fn percent(part: u64, whole: u64, decimals: usize) -> String {
    // Rounded down, so that the parts of a row never add up to more than the row.
    let scale = 10_f64.powi(decimals as i32);
    let share = (100.0 * scale * part as f64 / whole.max(part).max(1) as f64).floor();
    format!("{:.decimals$}%", share / scale)
}
