//! A card for each device of each process: memory over time, and who held it.

use maud::{Markup, html};

use super::{Stacks, card, flames, percent, timeline};
use crate::report::format::summary;
use crate::report::memory::{Amount, Device, Profile, Site, duration, size};
use crate::report::merge::Merged;
use crate::report::text::{counted, inert};

const SITES_SHOWN: usize = 10;

/// A smaller peak is nobody's problem, and gets no picture.
const LEAST_PICTURED: u64 = 1 << 20;

/// One step up and one down say no more than the peak does.
fn has_curve(device: &Device) -> bool {
    device.peak.bytes >= LEAST_PICTURED && device.timeline.len() > 3
}

fn has_flames(device: &Device) -> bool {
    let holders = device.sites.iter().filter(|site| site.at_peak.bytes > 0);
    device.peak.bytes >= LEAST_PICTURED && holders.count() > 1
}

pub(super) fn has_pictures(merged: &Merged) -> bool {
    let profiles = merged.profiles();
    let mut devices = profiles.iter().flat_map(|(_, profile)| &profile.devices);
    devices.any(|device| has_curve(device) || has_flames(device))
}

pub(super) fn section(merged: &Merged, stacks: &mut Stacks) -> Markup {
    let profiles = merged.profiles();
    let devices = profiles.iter().flat_map(|&(run, profile)| {
        (profile.devices.iter()).map(move |device| (run, profile, device))
    });
    let short = Vec::from_iter(
        merged
            .processes
            .iter()
            .filter(|run| !run.shortage.is_empty()),
    );
    if short.is_empty() && devices.clone().next().is_none() {
        return html! {};
    }
    html! {
        section #memory {
            h2 { "Memory" }
            @for run in short {
                details.card {
                    summary { span.kind.leak { "out of memory" } " " (inert(&summary::name(run))) }
                    pre.body { @for line in &run.shortage { (inert(line)) "\n" } }
                }
            }
            @for (index, (run, profile, device)) in devices.enumerate() {
                @let heading = html! {
                    b { (inert(&device.name)) } " " span.muted { (inert(&summary::name(run))) }
                    " " span.count { "peak " (device.peak) }
                };
                @let open = if device.peak.bytes < LEAST_PICTURED { 0 } else { 2 };
                (card(index, open, heading, body(profile, device, stacks)))
            }
        }
    }
}

fn body(profile: &Profile, device: &Device, stacks: &mut Stacks) -> Markup {
    let mut earlier = Vec::new();
    let mut sites = |title: String, figure: fn(&Site) -> Amount, total| {
        let ranking = profile.ranking(device, figure);
        let rows = Vec::from_iter(
            ranking
                .iter()
                .map(|(site, amount)| (profile.name(site), amount.bytes)),
        );
        if earlier.contains(&rows) {
            return html! { @if !rows.is_empty() { h3 { (title) " " span.muted { "The same as above." } } } };
        }
        earlier.push(rows);
        html! {
            @if !ranking.is_empty() { h3 { (title) } }
            @for (site, amount) in ranking.into_iter().take(SITES_SHOWN) {
                @let stack = profile.stack(site);
                details.site {
                    summary style={ "--share:" (percent(amount.bytes, total, 1)) } {
                        b { (size(amount.bytes)) }
                        span.muted { (counted(amount.buffers, "buffer")) }
                        span { (inert(&profile.name(site))) }
                    }
                    (stacks.show(&stack.into_iter().cloned().collect::<Vec<_>>()))
                }
            }
        }
    };
    let (peak, held) = (device.peak.bytes, device.held.bytes);
    let span = duration(profile.time.saturating_sub(device.earlier_time));
    let end = if profile.at_exit {
        "at exit"
    } else {
        "when last recorded"
    };
    html! {
        @if has_curve(device) {
            h3 { "Over time" }
            (timeline::chart(device, profile.time))
        }
        @if has_flames(device) {
            h3 { "At the peak " span.muted { "Callers are above what they call. Click one to zoom." } }
            (flames::graph(profile, device))
        }
        (sites("Largest at the peak".into(), |site| site.at_peak, peak))
        (sites(format!("Held {end}: {}", device.held), |site| site.held, held))
        (sites(format!("Grown in the last {span}"), |site| site.growth, held))
    }
}
