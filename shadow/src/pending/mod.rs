//! Device work that the host has not yet seen finish.
//!
//! Nothing here knows how far a device has got. It knows what the host has waited for, and which
//! questions to a runtime would prove a piece of work unfinished. Work leaves only by a wait that
//! covers it. When the marker that would have told of it is lost, it stays, as *unprovable*: the
//! host may have waited unseen, or it may still be running.
//!
//! Every operation costs a logarithm, over time, however much is pending.
//!
//! A lane that is never waited for is [compacted](compact) to the last use of each buffer.

mod compact;
mod order;
mod uses;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use hashbrown::HashMap;
use smallvec::{SmallVec, smallvec};

pub use self::order::BusyLane;
pub(crate) use self::uses::LastWork;
pub use self::uses::User;
use crate::{BufferRef, DeviceId, Download, Lane, Marker, Step, Work};

/// Counts steps in the order in which they were noted, from 1.
pub type Time = u64;

/// Past this many lanes with pending work, an old one is abandoned for each new one.
const MOST_LANES: usize = 1 << 16;

/// A lane for as long as it has pending work. Unlike its handle, this is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct LogId(DeviceId, Time);

impl LogId {
    /// Where a device keeps the kernels of lanes that can no longer be waited for.
    fn abandoned(device: DeviceId) -> Self {
        Self(device, 0)
    }
}

/// A step, and all that came before it in its lane.
pub(crate) type Position = (LogId, Time);

struct Entry {
    time: Time,
    step: Step,
    /// For a signal, the last step before it that is none.
    follows: Time,
    /// For a wait, the signal that it waits for, if that came first. It outlasts the marker.
    cause: Option<Position>,
}

/// The pending steps of one lane. It is never empty.
#[derive(Default)]
struct Log {
    /// `None` if the runtime cannot be asked whether the lane is idle.
    lane: Option<Lane>,
    entries: VecDeque<Entry>,
    /// The waits that may yet prove later work unfinished.
    waits: VecDeque<(Time, Marker)>,
    /// Freed buffers, each with the last step of this lane that may use it.
    frees: BTreeSet<(Time, BufferRef)>,
    /// How many entries were left by the last compaction.
    compacted: usize,

    // The latest step of each of these kinds, or 0 if none is pending.
    last_not_signal: Time,
    last_hold: Time,
    last_kernel: Time,
    last_anywhere: Time,
    last_dropped_kernel: Time,

    /// Steps up to this one are unprovable.
    unprovable: Time,
    /// Steps up to this one are in [`Pending::last_uses`].
    indexed: Time,
}

impl Log {
    fn position_of(&self, time: Time) -> usize {
        self.entries.partition_point(|entry| entry.time < time)
    }

    fn last(&self) -> Time {
        self.entries.back().map_or(0, |entry| entry.time)
    }
}

/// One life of a marker: from its first mention until it is reached, reset, reused or destroyed.
struct Mark {
    since: Time,
    signals: SmallVec<[Position; 1]>,
}

/// What a wait has proved finished.
#[derive(Debug, Default)]
pub struct Retired {
    /// Oldest first, and only if they were asked for.
    pub kernels: Option<Vec<Work>>,
    /// There were other kernels too, of which no record was kept.
    pub incomplete: bool,
    /// Freed buffers that no work can use any more.
    pub frees: Vec<BufferRef>,
    /// Oldest first within each lane.
    pub downloads: Vec<Download>,
    /// The lanes that have got further, and how far.
    pub lanes: SmallVec<[(Lane, Time); 2]>,
}

#[derive(Default)]
pub(crate) struct Pending {
    now: Time,
    logs: BTreeMap<LogId, Log>,
    lanes: HashMap<Lane, LogId>,
    marks: HashMap<Marker, Mark>,
    /// How many logs have a kernel.
    running: usize,
    /// Filled only when a buffer is asked about: most work is waited for before that.
    last_uses: BTreeMap<(BufferRef, LogId), uses::LastUse>,
    unindexed: BTreeSet<LogId>,
    /// The logs with a kernel that may reach any buffer.
    reach_anywhere: BTreeSet<LogId>,
    /// How many logs each freed buffer is waiting for.
    awaited: HashMap<BufferRef, usize>,
    /// The logs that are due for [`compact`](Self::compact).
    overgrown: Vec<LogId>,
    /// The cap on lanes has cost a proof.
    pub overflowed: bool,
}

impl Pending {
    pub fn now(&self) -> Time {
        self.now
    }

    /// Whether a kernel may be running, on any device.
    pub fn has_kernels(&self) -> bool {
        self.running > 0
    }

    pub fn has(&self, marker: Marker) -> bool {
        match marker {
            Marker::Idle(lane) => self.lanes.contains_key(&lane),
            _ => self.marks.contains_key(&marker),
        }
    }

    pub fn unsignalled(&self) -> impl Iterator<Item = Marker> {
        let marks = self
            .marks
            .iter()
            .filter(|(_, mark)| mark.signals.is_empty());
        marks.map(|(&marker, _)| marker)
    }

    /// The log for new steps of a lane or, with none, for steps that nothing else is ordered with.
    /// At least one must be [pushed](Self::push).
    pub fn open(&mut self, device: DeviceId, lane: Option<Lane>) -> LogId {
        if let Some(&id) = lane.and_then(|lane| self.lanes.get(&lane)) {
            return id;
        }
        if self.logs.len() >= MOST_LANES
            && let Some((&id, log)) = self.logs.iter().find(|(id, _)| id.1 != 0)
        {
            self.overflowed |= log.unprovable < log.last();
            self.abandon(id);
        }
        let id = LogId(device, self.now + 1);
        self.lanes.extend(lane.map(|lane| (lane, id)));
        self.logs.insert(
            id,
            Log {
                lane,
                ..Log::default()
            },
        );
        id
    }

    pub fn push(&mut self, id: LogId, step: Step) {
        self.now += 1;
        let time = self.now;
        let log = self.logs.get_mut(&id).expect("an open log");
        if log.indexed >= log.last() {
            self.unindexed.insert(id);
        }
        let new_mark = || Mark {
            since: time,
            signals: SmallVec::new(),
        };
        let (follows, mut cause) = (log.last_not_signal, None);
        match step {
            Step::Work(Work {
                kernel: Some(kernel),
                ..
            }) => {
                self.running += usize::from(log.last_kernel == 0);
                log.last_kernel = time;
                if kernel.anywhere && std::mem::replace(&mut log.last_anywhere, time) == 0 {
                    self.reach_anywhere.insert(id);
                }
            }
            Step::Wait(marker) => {
                cause = self
                    .marks
                    .entry(marker)
                    .or_insert_with(new_mark)
                    .signals
                    .last()
                    .copied();
                log.waits.push_back((time, marker));
            }
            Step::Signal(marker) => {
                let signals = &mut self.marks.entry(marker).or_insert_with(new_mark).signals;
                // A list that runs again and again would make this grow without end.
                if signals.last().is_some_and(|&(earlier, _)| earlier == id) {
                    signals.pop();
                }
                signals.push((id, time));
            }
            Step::Hold => log.last_hold = time,
            Step::Work(_) | Step::Notify => {}
        }
        if !matches!(step, Step::Signal(_)) {
            log.last_not_signal = time;
        }
        let notifies = matches!(step, Step::Notify);
        log.entries.push_back(Entry {
            time,
            step,
            follows,
            cause,
        });
        if log.entries.len() == compact::limit(log.compacted) {
            self.overgrown.push(id);
        }
        if notifies {
            self.doubt(smallvec![(id, time)]);
        }
    }

    /// The host has seen `marker` reached, by a call that began at `began`. Another thread may have
    /// given a lane more work since then, which the wait does not cover.
    pub fn reached(&mut self, marker: Marker, began: Time, retired: &mut Retired) {
        let ends = match marker {
            Marker::Idle(lane) => self.lanes.get(&lane).map(|&id| smallvec![(id, began)]),
            _ => self.marks.remove(&marker).map(|mark| mark.signals),
        };
        self.retire(ends.unwrap_or_default(), retired);
    }

    /// The host has waited for all that a device was given up to `began`.
    pub fn idle(&mut self, device: DeviceId, began: Time, retired: &mut Retired) {
        let logs = self.logs.range(LogId(device, 0)..=LogId(device, Time::MAX));
        self.retire(logs.map(|(&id, _)| (id, began)).collect(), retired);
    }

    /// Removes these steps, and those of other lanes that they had to wait for.
    fn retire(&mut self, mut ends: SmallVec<[Position; 1]>, retired: &mut Retired) {
        while let Some((id, end)) = ends.pop() {
            let Some(log) = self.logs.get_mut(&id) else {
                continue;
            };
            retired.lanes.extend(log.lane.map(|lane| (lane, end)));
            while let Some(entry) = log.entries.pop_front_if(|entry| entry.time <= end) {
                let is_marked = |marker| {
                    self.marks
                        .get(&marker)
                        .is_some_and(|mark| mark.since <= entry.time)
                };
                match entry.step {
                    Step::Work(work) => {
                        if entry.time <= log.indexed {
                            uses::unindex(&mut self.last_uses, (id, entry.time), &work);
                        }
                        if let Some(downloads) = &work.downloads {
                            retired.downloads.extend_from_slice(downloads);
                        }
                        if let Some(kernels) = &mut retired.kernels {
                            kernels.extend(work.kernel.is_some().then_some(work));
                        }
                    }
                    Step::Wait(marker) if is_marked(marker) => {
                        ends.extend(
                            self.marks
                                .remove(&marker)
                                .into_iter()
                                .flat_map(|mark| mark.signals),
                        );
                    }
                    Step::Wait(_) => ends.extend(entry.cause),
                    // A marker that several lanes count down has yet to be reached.
                    Step::Signal(marker) => {
                        if self
                            .marks
                            .get(&marker)
                            .is_some_and(|mark| *mark.signals == [(id, entry.time)])
                        {
                            self.marks.remove(&marker);
                        }
                    }
                    Step::Hold | Step::Notify => {}
                }
            }
            while log.waits.pop_front_if(|wait| wait.0 <= end).is_some() {}
            while let Some(&(time, buffer)) = log.frees.first().filter(|free| free.0 <= end) {
                log.frees.remove(&(time, buffer));
                let logs = self.awaited.get_mut(&buffer).expect("an awaited buffer");
                *logs -= 1;
                if *logs == 0 {
                    self.awaited.remove(&buffer);
                    retired.frees.push(buffer);
                }
            }
            retired.incomplete |= log.last_dropped_kernel != 0;
            let pass = |time: &mut Time| (1..=end).contains(time) && std::mem::take(time) != 0;
            pass(&mut log.last_hold);
            pass(&mut log.last_dropped_kernel);
            self.running -= usize::from(pass(&mut log.last_kernel));
            if pass(&mut log.last_anywhere) {
                self.reach_anywhere.remove(&id);
            }
            if log.entries.is_empty() {
                let log = self.close(id);
                debug_assert!(log.frees.is_empty() && log.last_kernel == 0);
            }
        }
    }

    fn close(&mut self, id: LogId) -> Log {
        let log = self.logs.remove(&id).expect("an open log");
        if let Some(lane) = &log.lane {
            self.lanes.remove(lane);
        }
        self.unindexed.remove(&id);
        log
    }

    /// `marker` is being reset, reused or destroyed. The work that it would have told of becomes
    /// unprovable, and is still pending.
    pub fn forget(&mut self, marker: Marker) {
        let ends = match marker {
            Marker::Idle(lane) => self.lanes.remove(&lane).map(|id| {
                let log = self.logs.get_mut(&id).expect("an open log");
                log.lane = None;
                smallvec![(id, log.last())]
            }),
            _ => self.marks.remove(&marker).map(|mark| mark.signals),
        };
        let ends = ends.unwrap_or_default();
        self.doubt(ends.clone());
        for (id, _) in ends {
            if self
                .logs
                .get(&id)
                .is_some_and(|log| self.is_out_of_reach(log))
            {
                self.abandon(id);
            }
        }
    }

    /// The host will learn unseen when `marker` is reached.
    pub fn lose_sight_of(&mut self, marker: Marker) {
        let signals = self.marks.get(&marker).map(|mark| mark.signals.clone());
        self.doubt(signals.unwrap_or_default());
    }

    /// Whether no wait but one for the whole device is likely to retire the steps of a log.
    fn is_out_of_reach(&self, log: &Log) -> bool {
        let is_awaitable = |entry: &Entry| matches!(entry.step, Step::Signal(marker) if self.is_marked(marker, entry.time));
        log.lane.is_none()
            && log.unprovable >= log.last()
            && !log.entries.iter().rev().any(is_awaitable)
    }

    /// Whether `marker` still means what it meant to the step at `time`.
    fn is_marked(&self, marker: Marker, time: Time) -> bool {
        self.marks
            .get(&marker)
            .is_some_and(|mark| mark.since <= time)
    }

    /// Makes these steps unprovable, and those of other lanes that they wait for.
    fn doubt(&mut self, mut ends: SmallVec<[Position; 1]>) {
        while let Some((id, end)) = ends.pop() {
            let Some(log) = self.logs.get_mut(&id).filter(|log| log.unprovable < end) else {
                continue;
            };
            let newly = log.position_of(log.unprovable + 1)..log.position_of(end + 1);
            log.unprovable = end;
            for entry in log.entries.range(newly) {
                if let Step::Wait(marker) = &entry.step {
                    let mark = self
                        .marks
                        .get(marker)
                        .filter(|mark| mark.since <= entry.time);
                    ends.extend(
                        mark.into_iter()
                            .flat_map(|mark| mark.signals.iter().copied()),
                    );
                    ends.extend(entry.cause);
                }
            }
        }
    }

    /// Ends a log. Its kernels may still be running, it may still be held, and its frees are not over.
    /// So those move to where only a wait for the whole device retires them.
    fn abandon(&mut self, id: LogId) {
        let log = self.close(id);
        self.running -= usize::from(log.last_kernel != 0);
        self.reach_anywhere.remove(&id);
        let mut kept = Vec::new();
        for entry in log.entries {
            if let Step::Work(work) = &entry.step {
                uses::unindex(&mut self.last_uses, (id, entry.time), work);
            }
            kept.extend(entry.step.is_launch().then_some(entry.step));
        }
        if log.last_kernel == 0 && log.last_hold == 0 && log.frees.is_empty() {
            return;
        }
        let heir = LogId::abandoned(id.0);
        self.logs.entry(heir).or_default();
        for step in kept.into_iter().chain([Step::Notify]) {
            self.push(heir, step);
        }
        let (now, heir) = (self.now, self.logs.get_mut(&heir).expect("an open log"));
        if log.last_dropped_kernel != 0 {
            self.running += usize::from(heir.last_kernel == 0);
            (heir.last_kernel, heir.last_dropped_kernel) = (now, now);
        }
        for (_, buffer) in log.frees {
            if !heir.frees.insert((now, buffer)) {
                *self.awaited.get_mut(&buffer).expect("an awaited buffer") -= 1;
            }
        }
    }

    /// Of one device or of all, most recent first.
    pub fn work_of(&self, device: Option<DeviceId>) -> impl Iterator<Item = &Work> {
        let logs = self
            .logs
            .iter()
            .filter(|(id, _)| device.is_none_or(|wanted| wanted == id.0));
        let mut entries: Vec<_> = logs.flat_map(|(_, log)| &log.entries).collect();
        entries.sort_unstable_by_key(|entry| entry.time);
        entries
            .into_iter()
            .rev()
            .filter_map(|entry| entry.step.work())
    }

    /// Whether [`work_of`](Self::work_of) lists every kernel that may be running.
    pub fn is_complete(&self) -> bool {
        self.logs.values().all(|log| log.last_dropped_kernel == 0)
    }
}
