//! A card for each device of each process: memory over time, and who held it.

use maud::{Markup, html};

use super::{Stacks, card, flames, percent, timeline};
use crate::report::format::summary;
use crate::report::memory::{Amount, Device, Profile, Site, duration, size};
use crate::report::merge::Merged;
use crate::report::text::{counted, inert};

const SITES_SHOWN: usize = 10;

pub(super) fn section(merged: &Merged, stacks: &mut Stacks) -> Markup {
    let profiles = merged.profiles();
    let devices = profiles.iter().flat_map(|&(run, profile)| {
        (profile.devices.iter()).map(move |device| (run, profile, device))
    });
    html! {
        section #memory {
            h2 { "Memory" }
            @for run in merged.processes.iter().filter(|run| !run.shortage.is_empty()) {
                details.card {
                    summary { span.kind.leak { "out of memory" } " " (inert(&summary::name(run))) }
                    pre.body { @for line in &run.shortage { (inert(line)) "\n" } }
                }
            }
            @if profiles.is_empty() {
                p.card { "No use of memory was recorded. The option " code { "memory=1" } " records it." }
            }
            @for (index, (run, profile, device)) in devices.enumerate() {
                @let heading = html! {
                    b { (inert(&device.name)) } " " span.muted { (inert(&summary::name(run))) }
                    " " span.count { "peak " (device.peak) }
                };
                (card(index, 2, heading, body(profile, device, stacks)))
            }
        }
    }
}

fn body(profile: &Profile, device: &Device, stacks: &mut Stacks) -> Markup {
    let mut sites = |title: String, figure: fn(&Site) -> Amount, total| {
        let ranking = profile.ranking(device, figure);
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
        h3 { "Over time" }
        (timeline::chart(device, profile.time))
        h3 { "At the peak " span.muted { "Callers are above what they call. Click one to zoom." } }
        (flames::graph(profile, device))
        (sites("Largest at the peak".into(), |site| site.at_peak, peak))
        (sites(format!("Held {end}: {}", device.held), |site| site.held, held))
        (sites(format!("Grown in the last {span}"), |site| site.growth, held))
    }
}
