//! Where a process's memory went: as it is stored, and in words. Times are in microseconds since
//! the process first called a GPU runtime.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::fold::short_name;
use super::record::Frame;
use super::text::{Style, counted, location};

/// Ends the name of the file in which a running process keeps its latest [`Profile`].
pub const LATEST: &str = "memory.jsonl";
/// Ends the name of the next such file, until it is complete.
pub const PARTIAL: &str = "devsan-partial";

/// How many lines a list in words has, and how many of the user's frames each line names.
const LINES: usize = 8;
const CALLERS: usize = 3;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Profile {
    pub time: u64,
    /// The process was exiting. If not, it still runs or was cut short.
    pub at_exit: bool,
    pub devices: Vec<Device>,
    /// The frames of all the stacks, each once.
    pub frames: Vec<Frame>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Device {
    pub name: String,
    pub held: Amount,
    pub peak: Amount,
    pub peak_time: u64,
    /// The moment that growth is measured from.
    pub earlier_time: u64,
    /// For each interval with a change: its time, the most bytes in it, and the bytes at its end.
    pub timeline: Vec<[u64; 3]>,
    /// The largest only, so they need not add up to the device's figures.
    pub sites: Vec<Site>,
}

/// The buffers that one stack allocated.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Site {
    /// The runtime's function.
    pub call: String,
    /// What to call it, if its frames would say little.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    /// Indices into [`Profile::frames`], innermost first.
    pub stack: Vec<usize>,
    pub held: Amount,
    pub at_peak: Amount,
    /// Since [`Device::earlier_time`], or nothing if it has shrunk.
    pub growth: Amount,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Amount {
    pub bytes: u64,
    pub buffers: u64,
}

impl Amount {
    pub fn add(&mut self, other: Self) {
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.buffers = self.buffers.saturating_add(other.buffers);
    }
}

/// `1.5 MiB in 3 buffers`.
impl Display for Amount {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let buffers = counted(self.buffers, "buffer");
        write!(out, "{} in {buffers}", size(self.bytes))
    }
}

/// `1.5 MiB`.
pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}

/// `1.5s`, `20.0ms`.
pub fn duration(microseconds: u64) -> String {
    format!("{:.1?}", Duration::from_micros(microseconds))
}

/// The frames that name a [`place`].
pub fn naming<'a>(stack: &[&'a Frame]) -> impl Iterator<Item = &'a Frame> {
    let has_own = stack.iter().any(|frame| frame.is_own());
    let frames = stack.iter().filter(move |frame| frame.is_own() || !has_own);
    frames.take(CALLERS).copied()
}

/// Where the user's code made a call: `model.c:36:5 in make_weights, from main (main.c:80)`.
pub fn place(stack: &[&Frame]) -> String {
    let parts = naming(stack).enumerate().map(|(depth, frame)| {
        let path = location(frame).to_string();
        let file = path.rsplit('/').next().unwrap_or_default();
        match (depth, frame.function.as_deref().map(short_name)) {
            (0, Some(function)) => format!("{path} in {function}"),
            (0, None) => path,
            (_, Some(function)) if frame.file.is_some() => format!(", from {function} ({file})"),
            (_, Some(function)) => format!(", from {function}"),
            (_, None) => format!(", from {path}"),
        }
    });
    Some(parts.collect::<String>())
        .filter(|text| !text.is_empty())
        .unwrap_or_else(|| "an unknown place".into())
}

impl Device {
    pub fn peak_in_words(&self) -> String {
        let (Self { name, peak, .. }, time) = (self, duration(self.peak_time));
        let bytes = counted(peak.bytes, "byte");
        format!("{name} peaked at {peak} ({bytes}) after {time}")
    }
}

impl Profile {
    pub fn stack(&self, site: &Site) -> Vec<&Frame> {
        let frames = site.stack.iter().map(|&index| self.frames.get(index));
        frames.flatten().collect()
    }

    /// Its label, or else its [`place`].
    pub fn name(&self, site: &Site) -> String {
        site.label
            .clone()
            .unwrap_or_else(|| place(&self.stack(site)))
    }

    /// The sites by one of their figures, largest first. Those with one [name](Self::name) are added up, and
    /// the first stands for them.
    pub fn ranking<'a>(
        &self,
        device: &'a Device,
        figure: fn(&Site) -> Amount,
    ) -> Vec<(&'a Site, Amount)> {
        let mut places = BTreeMap::new();
        for site in device.sites.iter().filter(|&it| figure(it).bytes > 0) {
            let place = places.entry(self.name(site));
            let (_, sum) = place.or_insert((site, Amount::default()));
            sum.add(figure(site));
        }
        let mut ranking: Vec<_> = places.into_values().collect();
        ranking.sort_by_key(|(_, amount)| Reverse(amount.bytes));
        ranking
    }

    /// The top of a ranking, and a line for what is left of `total`.
    pub fn lines(&self, device: &Device, figure: fn(&Site) -> Amount, total: u64) -> Vec<String> {
        let line = |bytes, rest| format!("    {:>10} {rest}", size(bytes));
        let (mut lines, mut left) = (Vec::new(), total);
        for (site, amount) in self.ranking(device, figure).into_iter().take(LINES) {
            let (buffers, place) = (counted(amount.buffers, "buffer"), self.name(site));
            lines.push(line(amount.bytes, format!("in {buffers}: {place}")));
            left = left.saturating_sub(amount.bytes);
        }
        lines.extend((left > 0).then(|| line(left, "from other places".into())));
        lines
    }

    /// Each device's peak and, unless the process has exited, what it holds and what has grown.
    pub fn text(&self, pid: u32, style: Style) -> String {
        let mut out = String::new();
        let mut list = |heading: String, lines: Vec<String>| {
            let colon = if lines.is_empty() { "" } else { ":" };
            out += &style.note(pid, &(heading + colon));
            lines.iter().for_each(|line| style.line(&mut out, "", line));
        };
        for device in &self.devices {
            let Device {
                name, held, peak, ..
            } = device;
            let at_peak = self.lines(device, |site| site.at_peak, peak.bytes);
            if self.at_exit {
                list(device.peak_in_words(), at_peak);
                continue;
            }
            let now = self.lines(device, |site| site.held, held.bytes);
            let unless_repeated = Some(at_peak).filter(|lines| *lines != now);
            list(device.peak_in_words(), unless_repeated.unwrap_or_default());
            let time = duration(self.time);
            list(format!("{name} holds {held} after {time}"), now);
            let span = duration(self.time.saturating_sub(device.earlier_time));
            let grown = self.lines(device, |site| site.growth, 0);
            let subject = if grown.is_empty() { "nothing" } else { "these" };
            list(
                format!("on {name}, {subject} grew in the last {span}"),
                grown,
            );
        }
        out
    }
}

/// The text of an [`Event::Shortage`](super::record::Event::Shortage).
pub fn shortage(pid: u32, lines: &[String], style: Style) -> String {
    let mut out = style.note(pid, lines.first().map_or("", String::as_str));
    for line in lines.iter().skip(1) {
        style.line(&mut out, "", line);
    }
    out
}
