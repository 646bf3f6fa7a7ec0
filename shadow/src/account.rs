//! The books of one device's memory: who holds it, who held it at its peak, and how it has changed.
//!
//! A change touches one holder, so it costs the same however many there are. What a holder had at
//! an earlier moment is written down only when the holder next changes: until then, it still has that.

use hashbrown::HashMap;

use crate::{Id, Site, StackId};

/// A timeline has at most this many samples.
const SAMPLES: u64 = 512;

/// Whose memory a buffer takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Location {
    Gpu(Id),
    /// Mapped into reservations. Not every runtime says from which GPU.
    Mapped,
    Host,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amount {
    pub bytes: u64,
    pub buffers: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Allocated(u64),
    Freed(u64),
}

/// An interval in which something changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample {
    /// Of the first change.
    pub time: u64,
    pub most: u64,
    pub last: u64,
}

/// What an [`Account`] says at one time.
#[derive(Clone, Debug)]
pub struct Statement {
    pub held: Amount,
    pub peak: Amount,
    pub peak_time: u64,
    /// Between a quarter and a half of the time so far, so that a program's start is not taken for growth.
    pub earlier_time: u64,
    pub timeline: Vec<Sample>,
    pub holders: Vec<Holder>,
}

/// The buffers that one stack allocated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Holder {
    pub call: &'static str,
    pub stack: StackId,
    pub held: Amount,
    pub at_peak: Amount,
    /// At [`Statement::earlier_time`].
    pub earlier: Amount,
}

#[derive(Default)]
pub struct Account {
    held: Amount,
    in_arrays: Amount,
    peak: Amount,
    peak_in_arrays: u64,
    peak_time: u64,
    /// How many there have been.
    peaks: u64,
    entries: HashMap<StackId, Entry>,
    timeline: Vec<Sample>,
    /// The logarithm of the length of a sample's interval.
    coarseness: u32,
}

#[derive(Clone, Copy, Default)]
struct Entry {
    holder: Holder,
    /// The number of the peak that `at_peak` is of.
    peak: u64,
    /// Time passes in eras, each as long as all before it. `earlier` is of the start of the one before this.
    era: u32,
    at_start_of_era: Amount,
}

impl Account {
    /// Stands for the holder of what a framework's cache has, and has not handed out.
    pub const UNUSED: Site = Site {
        call: &"",
        stack: StackId(u32::MAX),
        thread: 0,
    };

    /// `time` is in any unit, and never goes back.
    pub fn book(&mut self, site: Site, change: Change, time: u64) {
        self.held_by(site, time).apply(change);
        self.held.apply(change);
        self.note_moment(time);
    }

    /// Books an array, which takes its bytes from what the cache has [unused](Self::UNUSED).
    pub fn book_array(&mut self, site: Site, change: Change, time: u64) {
        self.held_by(site, time).apply(change);
        let unused = &mut self.held_by(Self::UNUSED, time).bytes;
        // A slab that ends with its context is taken off before the arrays in it.
        *unused = match change {
            Change::Allocated(bytes) => unused.wrapping_sub(bytes),
            Change::Freed(bytes) => unused.wrapping_add(bytes),
        };
        let before = self.in_arrays.buffers;
        self.in_arrays.apply(change);
        self.held.buffers = self.held.buffers + self.in_arrays.buffers - before;
        self.note_moment(time);
    }

    fn held_by(&mut self, site: Site, time: u64) -> &mut Amount {
        let entry = self.entries.entry(site.stack).or_default();
        (entry.holder.call, entry.holder.stack) = (site.call, site.stack);
        entry.catch_up(self.peaks, time);
        &mut entry.holder.held
    }

    fn note_moment(&mut self, time: u64) {
        // A cache keeps its memory, so the moment that explains its peak is when it has least to spare.
        if (self.held.bytes, self.in_arrays.bytes) > (self.peak.bytes, self.peak_in_arrays) {
            (self.peak, self.peak_in_arrays, self.peak_time) =
                (self.held, self.in_arrays.bytes, time);
            self.peaks += 1;
        }
        while time >> self.coarseness >= SAMPLES {
            self.coarseness += 1;
            for sample in std::mem::take(&mut self.timeline) {
                self.extend_timeline(sample);
            }
        }
        let (most, last) = (self.held.bytes, self.held.bytes);
        self.extend_timeline(Sample { time, most, last });
    }

    fn extend_timeline(&mut self, next: Sample) {
        match self.timeline.last_mut() {
            Some(sample) if sample.time >> self.coarseness == next.time >> self.coarseness => {
                (sample.most, sample.last) = (sample.most.max(next.most), next.last);
            }
            _ => self.timeline.push(next),
        }
    }

    pub fn statement(&self, time: u64) -> Statement {
        let holders = self.entries.values().copied().map(|mut entry| {
            entry.catch_up(self.peaks, time);
            entry.holder
        });
        Statement {
            held: self.held,
            peak: self.peak,
            peak_time: self.peak_time,
            earlier_time: time.checked_ilog2().map_or(0, |log| (1 << log) / 2),
            timeline: self.timeline.clone(),
            holders: holders.collect(),
        }
    }
}

impl Entry {
    /// Writes down the moments that have passed since its last change.
    fn catch_up(&mut self, peak: u64, time: u64) {
        if std::mem::replace(&mut self.peak, peak) != peak {
            self.holder.at_peak = self.holder.held;
        }
        let era = u64::BITS - time.leading_zeros();
        for _ in (self.era..era).take(2) {
            self.holder.earlier = std::mem::replace(&mut self.at_start_of_era, self.holder.held);
        }
        self.era = era;
    }
}

impl Amount {
    fn apply(&mut self, change: Change) {
        (self.bytes, self.buffers) = match change {
            Change::Allocated(bytes) => (self.bytes.wrapping_add(bytes), self.buffers + 1),
            Change::Freed(bytes) => (self.bytes.wrapping_sub(bytes), self.buffers - 1),
        };
    }
}
