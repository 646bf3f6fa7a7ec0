//! A chart of the bytes that were held over time.

use std::fmt::Write;

use maud::{Markup, html};

use crate::report::memory::{Device, duration, size};

/// The edges of the plot, in a picture of 720 by 190.
const LEFT: f64 = 66.0;
const RIGHT: f64 = 700.0;
const TOP: f64 = 18.0;
const BOTTOM: f64 = 168.0;

/// Each axis has at most this many steps.
const STEPS: u64 = 5;

pub(super) fn chart(device: &Device, end: u64) -> Markup {
    let (end, peak) = (end.max(1), device.peak.bytes.max(1));
    let share = |part: u64, whole: u64| part.min(whole) as f64 / whole as f64;
    let x = |time| (LEFT + (RIGHT - LEFT) * share(time, end)).round();
    let y = |bytes| (BOTTOM - (BOTTOM - TOP) * share(bytes, peak)).round();
    let mut path = format!("M{LEFT} {BOTTOM}");
    for &[time, most, last] in &device.timeline {
        let _ = write!(path, "H{}V{}V{}", x(time), y(most), y(last));
    }
    let _ = write!(path, "H{RIGHT}");

    let byte_step = peak.div_ceil(STEPS).next_power_of_two();
    let least = end.div_ceil(STEPS);
    let mut round = [1, 2, 5, 10].into_iter();
    let time_step =
        round.find_map(|it| Some(it * 10_u64.pow(least.ilog10())).filter(|&it| it >= least));
    let ticks = |step: u64, last: u64| (0..=last / step).map(move |nth| nth * step);
    let peak_x = x(device.peak_time);
    let anchor = if peak_x > RIGHT / 2.0 { "end" } else { "start" };
    html! {
        svg.timeline viewBox="0 0 720 190" role="img" aria-label="Memory over time" {
            @for bytes in ticks(byte_step, peak) {
                path.grid d={ "M" (LEFT) " " (y(bytes)) "H" (RIGHT) } {}
                text x=(LEFT - 6.0) y=(y(bytes) + 4.0) text-anchor="end" { (size(bytes)) }
            }
            @for time in ticks(time_step.unwrap_or(least), end).skip(1) {
                path.grid d={ "M" (x(time)) " " (TOP) "V" (BOTTOM + 4.0) } {}
                text x=(x(time)) y=(BOTTOM + 17.0) text-anchor="middle" { (duration(time)) }
            }
            path.area d={ (path) "V" (BOTTOM) } {}
            path.curve d=(path) {}
            circle cx=(peak_x) cy=(TOP) r="3.5" {}
            text.peak x=(peak_x) y=(TOP - 7.0) text-anchor=(anchor) {
                (size(device.peak.bytes)) " after " (duration(device.peak_time))
            }
        }
    }
}
