//! The findings, a card each.

use std::collections::BTreeMap;

use maud::{Markup, html};

use super::{Stacks, buffer, card};
use crate::report::format::remarks;
use crate::report::memory::size;
use crate::report::merge::{Bug, Merged};
use crate::report::text::{DEBUG_INFO, Style, inert, location};

pub(super) fn section(merged: &Merged, stacks: &mut Stacks) -> Markup {
    let mut kinds = BTreeMap::<_, u64>::new();
    for bug in &merged.bugs {
        *kinds.entry(inert(&bug.finding.kind)).or_default() += 1;
    }
    html! {
        section #findings {
            h2 {
                "Findings"
                @if merged.bugs.len() > 1 {
                    select #kind aria-label="Kind" {
                        option value="" { "all kinds" }
                        @for (kind, count) in kinds { option value=(kind) { (kind) " (" (count) ")" } }
                    }
                    input #filter type="search" placeholder="file or function" aria-label="Filter";
                }
            }
            @if merged.processes.is_empty() {
                p.card { "No process made a call that devsan could check." }
            } @else if merged.bugs.is_empty() {
                p.card { "devsan found no bug." }
            }
            @for (index, bug) in merged.bugs.iter().enumerate() {
                (card(index, 1, heading(bug, stacks.style), body(merged, bug, stacks)))
            }
        }
    }
}

fn heading(bug: &Bug, style: Style) -> Markup {
    let finding = &bug.finding;
    html! {
        span.kind.leak[bug.most_leaked.is_some()] { (inert(&finding.kind)) }
        " "
        @if let Some(site) = finding.site() {
            @if let Some(function) = &site.function { b { (inert(&style.name(function))) } " " }
            span.muted { (inert(&location(site).to_string())) }
        }
        @if let Some(kernel) = &finding.suspect { " kernel " b { (inert(&style.name(kernel))) } }
        @if let Some(bytes) = bug.most_leaked { " " span.count { (size(bytes)) } }
        @if bug.count > 1 { " " span.count { (bug.count) " times" } }
    }
}

fn body(merged: &Merged, bug: &Bug, stacks: &mut Stacks) -> Markup {
    let finding = &bug.finding;
    html! {
        @for (index, (message, stack)) in finding.passages().into_iter().enumerate() {
            p.lead[index == 0] { (inert(&stacks.style.sentence(finding, message))) }
            @if let (0, Some(layout)) = (index, finding.layout) { (buffer::picture(&finding.kind, layout)) }
            @if !stack.is_empty() { (stacks.show_in(finding, stack)) }
        }
        footer.muted {
            @if finding.lacks_line() { div { (DEBUG_INFO) } }
            @for scope in &bug.scopes { div { "in scope " (inert(scope)) } }
            @for remark in remarks(merged, bug) { div { (inert(&remark)) } }
        }
    }
}
