//! A flame graph of a device's peak. Each call is as wide as what was allocated beneath it.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use maud::{Markup, html};

use super::percent;
use crate::report::fold::{self, Row};
use crate::report::memory::{Amount, Device, Profile};
use crate::report::record::Frame;
use crate::report::text::{inert, location};

/// Browsers nest elements only so far.
const DEEPEST: usize = 200;
/// A call with less than one such part of the peak is left out.
const PARTS: u64 = 2000;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Call {
    name: String,
    place: String,
    is_own: bool,
}

#[derive(Default)]
struct Node {
    amount: Amount,
    calls: BTreeMap<Call, Node>,
}

pub(super) fn graph(profile: &Profile, device: &Device) -> Markup {
    let mut root = Node {
        amount: device.peak,
        ..Node::default()
    };
    for site in device.sites.iter().filter(|site| site.at_peak.bytes > 0) {
        let frames: Vec<_> = profile.stack(site).into_iter().cloned().collect();
        let callers = fold::rows(&frames).into_iter().rev().take(DEEPEST);
        let callers = callers.map(|row| Call::of(row, &frames));
        let calls: Vec<_> = match &site.label {
            Some(label) => label
                .split(", in ")
                .map(|part| Call::foreign(part.into()))
                .collect(),
            None => callers.chain([Call::foreign(site.call.clone())]).collect(),
        };
        let mut node = &mut root;
        for call in calls {
            node = node.calls.entry(call).or_default();
            node.amount.add(site.at_peak);
        }
    }
    let all = Call::foreign(device.peak.to_string());
    html! { div.flames { (root.draw(&all, device.peak.bytes, device.peak.bytes)) } }
}

impl Call {
    fn of(row: Row, frames: &[Frame]) -> Self {
        match row {
            Row::Frame(index) => {
                let frame = &frames[index];
                Self {
                    name: fold::short_name(frame.function.as_deref().unwrap_or("?")).into(),
                    place: location(frame).to_string(),
                    is_own: frame.is_own(),
                }
            }
            Row::Folded(run) => Self::foreign(fold::places(&frames[run])),
        }
    }

    fn foreign(name: String) -> Self {
        Self {
            name,
            place: String::new(),
            is_own: false,
        }
    }
}

impl Node {
    fn draw(&self, call: &Call, callers_bytes: u64, peak: u64) -> Markup {
        let mut calls: Vec<_> = self.calls.iter().collect();
        calls.retain(|(_, node)| node.amount.bytes > peak / PARTS);
        calls.sort_by_key(|(_, node)| Reverse(node.amount.bytes));
        let (name, place, bytes) = (inert(&call.name), inert(&call.place), self.amount.bytes);
        // A function keeps its colour, among the reds and yellows.
        let hue = 8 + name
            .bytes()
            .fold(0, |sum, it| (sum * 31 + u32::from(it)) % 43);
        html! {
            div style={ "width:" (percent(bytes, callers_bytes, 3)) } {
                button.own[call.is_own] style={ "--hue:" (hue) }
                    title={ (name) " " (place) "\n" (self.amount) ", " (percent(bytes, peak, 1)) " of the peak" } {
                    (name) " " small { (place.rsplit('/').next().unwrap_or_default()) }
                }
                @for (call, node) in calls { (node.draw(call, bytes, peak)) }
            }
        }
    }
}
