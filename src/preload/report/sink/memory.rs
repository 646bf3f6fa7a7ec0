//! Where the memory went, in symbols. This reads debug information, so no lock may be held.

use std::collections::BTreeMap;

use devsan_common::report::memory::{self, Amount, Device, Profile, place, size};
use devsan_common::report::record::{Event, Frame};
use devsan_shadow::{self as shadow, Account, Holder, Site, StackId, Statement};
use hashbrown::HashMap;

use super::{output, resolve, with_ledger};
use crate::clients;
use crate::report::symbolize::{self, Entry};
use crate::sys::with_large_stack;

/// A device's profile has whole stacks for the sites that are among so many largest by any figure.
/// The others are added up by their place, and as many of those sums are kept.
const MOST_SITES: usize = 500;

/// A call that failed for lack of memory.
pub struct Shortage {
    /// The call and its size, if it was a plain allocation.
    pub allocation: Option<(Site, u64)>,
    pub devices: Vec<Occupancy>,
}

pub struct Occupancy {
    pub name: String,
    pub live: Statement,
    pub padding: u64,
    pub quarantine: u64,
}

/// The indices of a site's frames, and its label.
type Labelled = (Vec<usize>, Option<String>);

/// Makes profiles. It keeps the symbols that it has looked up, for the next one.
#[derive(Default)]
pub struct Profiler {
    frames: Vec<Frame>,
    indices: HashMap<Frame, usize>,
    stacks: HashMap<(StackId, Extent), Labelled>,
    /// By [`Entry::key`]. Stacks are many, and share most of their entries.
    entries: HashMap<usize, Vec<Frame>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Extent {
    Whole,
    /// The frames that name the place.
    Place,
}

impl Profiler {
    /// Stores a profile in place of the last. The one at exit is printed too.
    pub fn record(&mut self, (time, devices): (u64, Vec<(String, Statement)>), at_exit: bool) {
        let profile = with_large_stack(|| self.profile(devices));
        let profile = Profile {
            time,
            at_exit,
            ..profile
        };
        with_ledger(|ledger| ledger.enter_profile(profile));
    }

    fn profile(&mut self, devices: Vec<(String, Statement)>) -> Profile {
        let devices = devices
            .into_iter()
            .map(|(name, statement)| self.device(name, statement));
        Profile {
            devices: devices.collect(),
            frames: self.frames.clone(),
            ..Profile::default()
        }
    }

    fn device(&mut self, name: String, statement: Statement) -> Device {
        let site = |holder: Holder| {
            let site = memory::Site {
                call: holder.call.into(),
                label: None,
                stack: Vec::new(),
                held: stored(holder.held),
                at_peak: stored(holder.at_peak),
                growth: growth(&holder),
            };
            (holder.stack, site)
        };
        let mut rest: Vec<_> = statement.holders.into_iter().map(site).collect();
        let mut sites = Vec::new();
        for (id, site) in take_largest(&mut rest) {
            let (stack, label) = self.stack(id, Extent::Whole);
            sites.push(memory::Site {
                stack,
                label,
                ..site
            });
        }
        let mut places = BTreeMap::<_, memory::Site>::new();
        for (id, site) in rest {
            let sum = places.entry(self.stack(id, Extent::Place)).or_default();
            sum.held.add(site.held);
            sum.at_peak.add(site.at_peak);
            sum.growth.add(site.growth);
            sum.call = site.call;
        }
        let places = take_largest(&mut places.into_iter().collect()).into_iter();
        sites.extend(places.map(|((stack, label), site)| memory::Site {
            stack,
            label,
            ..site
        }));
        let timeline = statement.timeline.iter();
        Device {
            name,
            held: stored(statement.held),
            peak: stored(statement.peak),
            peak_time: statement.peak_time,
            earlier_time: statement.earlier_time,
            timeline: timeline
                .map(|point| [point.time, point.most, point.last])
                .collect(),
            sites,
        }
    }

    fn stack(&mut self, id: StackId, extent: Extent) -> Labelled {
        let index = |frame: &Frame| {
            self.indices.get(frame).copied().unwrap_or_else(|| {
                self.indices.insert(frame.clone(), self.frames.len());
                self.frames.push(frame.clone());
                self.frames.len() - 1
            })
        };
        let look_up = || {
            for entry in Entry::all_of(id) {
                self.entries
                    .entry(entry.key())
                    .or_insert_with(|| shown(entry.frames()));
            }
            let frames: Vec<_> = Entry::all_of(id)
                .flat_map(|entry| &self.entries[&entry.key()])
                .collect();
            let label = match id == Account::UNUSED.stack {
                true => Some("unused in the framework's cache".into()),
                false => clients::backward_pass(&frames),
            };
            let indices = match extent {
                Extent::Whole => frames.into_iter().map(index).collect(),
                Extent::Place => memory::naming(&frames).map(index).collect(),
            };
            (indices, label)
        };
        self.stacks
            .entry((id, extent))
            .or_insert_with(look_up)
            .clone()
    }
}

fn shown(frames: Vec<Frame>) -> Vec<Frame> {
    let mut frames = resolve::as_shown(frames);
    resolve::shorten_paths(frames.iter_mut());
    frames
}

/// Leaves the smaller sites, but for those that have no bytes by any figure.
fn take_largest<K: Ord>(sites: &mut Vec<(K, memory::Site)>) -> Vec<(K, memory::Site)> {
    let figures: [fn(&memory::Site) -> u64; 3] = [
        |site| site.at_peak.bytes,
        |site| site.held.bytes,
        |site| site.growth.bytes,
    ];
    sites.retain(|site| figures.iter().any(|figure| figure(&site.1) > 0));
    let mut largest = Vec::new();
    for figure in figures {
        sites.sort_unstable_by(|a, b| (figure(&b.1), &a.0).cmp(&(figure(&a.1), &b.0)));
        let count = sites.partition_point(|site| figure(&site.1) > 0);
        largest.extend(sites.drain(..count.min(MOST_SITES)));
    }
    largest
}

fn stored(shadow::Amount { bytes, buffers }: shadow::Amount) -> Amount {
    Amount { bytes, buffers }
}

fn growth(Holder { held, earlier, .. }: &Holder) -> Amount {
    if held.bytes <= earlier.bytes {
        return Amount::default();
    }
    Amount {
        bytes: held.bytes - earlier.bytes,
        buffers: held.buffers.saturating_sub(earlier.buffers),
    }
}

/// Says who holds the memory. It is a note, as the program may well cope.
pub fn shortage(shortage: Shortage) {
    let lines = with_large_stack(|| in_words(shortage));
    with_ledger(|ledger| {
        output::print(|style| memory::shortage(std::process::id(), &lines, style));
        ledger.store(Event::Shortage { lines });
    });
}

fn in_words(shortage: Shortage) -> Vec<String> {
    let mut lines = vec![match shortage.allocation {
        Some((site, bytes)) => {
            let place = place(
                &shown(symbolize::frames(site.stack))
                    .iter()
                    .collect::<Vec<_>>(),
            );
            let (call, size) = (site.call, size(bytes));
            format!("out of memory: {call} could not allocate {size} at {place}")
        }
        None => "out of memory: the runtime has refused a call".into(),
    }];
    for occupancy in shortage.devices {
        let profile = Profiler::default().profile(vec![(occupancy.name, occupancy.live)]);
        let device @ Device { name, held, .. } = &profile.devices[0];
        lines.push(format!("{name}: this process holds {held}"));
        lines.extend(profile.lines(device, |site| site.held, held.bytes));
        let (padding, quarantine) = (size(occupancy.padding), size(occupancy.quarantine));
        lines.push(format!(
            "devsan's padding takes {padding} more, and its quarantine {quarantine}"
        ));
    }
    lines.push("The runtime and other processes hold the rest. This is said only once.".into());
    lines
}
