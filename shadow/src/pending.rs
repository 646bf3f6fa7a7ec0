//! Device work that the host has not yet seen finish.
//!
//! Every runtime's queues, streams and lists come down to lanes of steps. Nothing here knows how
//! far a device has got. It knows what the host has waited for, and which questions to a runtime
//! would prove that a piece of work is unfinished. When in doubt it forgets work: that can hide a
//! bug, but never invents one.

use std::collections::VecDeque;

use hashbrown::HashMap;
use smallvec::SmallVec;

use crate::{BufferRef, DeviceId, KernelId, Role, Site};

/// Work that runs in order: a queue, a stream, an immediate list. Its handle will do as a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lane(pub u64);

/// Something that a runtime can be asked about: has it been reached?
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Marker {
    /// An event or a signal.
    Event(u64),
    Fence(u64),
    /// The end of everything that was submitted to a lane.
    Idle(Lane),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Use {
    pub buffer: BufferRef,
    pub role: Role,
}

pub type Uses = SmallVec<[Use; 2]>;

/// A copy, a fill or a launch.
#[derive(Clone, Debug)]
pub struct Work {
    pub site: Site,
    pub kernel: Option<KernelId>,
    /// It may reach buffers beyond its `uses`.
    pub anywhere: bool,
    pub uses: Uses,
}

#[derive(Clone, Debug)]
pub enum Step {
    /// Nothing later in the lane starts before the marker is reached.
    Wait(Marker),
    Work(Work),
    /// The marker is reached once the step before is done.
    Signal(Marker),
}

impl Step {
    pub fn work(&self) -> Option<&Work> {
        if let Self::Work(work) = self {
            Some(work)
        } else {
            None
        }
    }

    fn marker(&self) -> Option<Marker> {
        if let Self::Wait(marker) | Self::Signal(marker) = *self {
            Some(marker)
        } else {
            None
        }
    }
}

const STEPS_PER_LANE: usize = 512;
const MOST_LANES: usize = 1024;

struct Log {
    device: DeviceId,
    steps: VecDeque<Step>,
    /// When it was last added to.
    age: u64,
}

/// How many steps name each marker, so that most markers need no search.
#[derive(Default)]
struct Mentions(HashMap<Marker, u32>);

impl Mentions {
    fn add(&mut self, step: &Step) {
        if let Some(marker) = step.marker() {
            *self.0.entry(marker).or_default() += 1;
        }
    }

    fn remove(&mut self, step: &Step) {
        let Some(marker) = step.marker() else { return };
        match self.0.get_mut(&marker) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(self.0.remove(&marker)),
        }
    }
}

#[derive(Default)]
pub(crate) struct Pending {
    lanes: HashMap<Lane, Log>,
    mentions: Mentions,
    clock: u64,
}

impl Pending {
    pub fn submit(&mut self, device: DeviceId, lane: Lane, steps: impl Iterator<Item = Step>) {
        if self.lanes.len() >= MOST_LANES && !self.lanes.contains_key(&lane) {
            let oldest = self
                .lanes
                .iter()
                .min_by_key(|(_, log)| log.age)
                .map(|(&lane, _)| lane);
            oldest
                .into_iter()
                .for_each(|lane| self.retire(lane, usize::MAX, &mut |_| ()));
        }
        self.clock += 1;
        let log = self.lanes.entry(lane).or_insert(Log {
            device,
            steps: VecDeque::new(),
            age: 0,
        });
        log.age = self.clock;
        // Trimmed first, so that one submission is kept whole however long it is.
        let excess = log.steps.len().saturating_sub(STEPS_PER_LANE);
        log.steps
            .drain(..excess)
            .for_each(|step| self.mentions.remove(&step));
        log.steps
            .extend(steps.inspect(|step| self.mentions.add(step)));
    }

    /// The host has seen `marker` reached. `done` gets the work that must have come before it,
    /// also in other lanes.
    pub fn reached(&mut self, marker: Marker, done: &mut impl FnMut(Work)) {
        let mut reached: SmallVec<[Marker; 4]> = SmallVec::from_slice(&[marker]);
        while let Some(marker) = reached.pop() {
            for (lane, count) in self.steps_before(marker) {
                self.retire(lane, count, &mut |step| match step {
                    Step::Wait(earlier) => reached.push(earlier),
                    Step::Work(work) => done(work),
                    Step::Signal(_) => {}
                });
            }
        }
    }

    /// `marker` is being reset, reused or destroyed, so its state will say nothing of past steps.
    pub fn forget(&mut self, marker: Marker, done: &mut impl FnMut(Work)) {
        self.reached(marker, done);
        if self.mentions.0.remove(&marker).is_some() {
            self.lanes.retain(|_, log| {
                log.steps.retain(|step| step.marker() != Some(marker));
                !log.steps.is_empty()
            });
        }
    }

    fn steps_before(&self, marker: Marker) -> SmallVec<[(Lane, usize); 2]> {
        let signals = |step: &Step| matches!(step, Step::Signal(m) if *m == marker);
        match marker {
            Marker::Idle(lane) => SmallVec::from_slice(&[(lane, usize::MAX)]),
            _ if !self.mentions.0.contains_key(&marker) => SmallVec::new(),
            _ => (self.lanes.iter())
                .filter_map(|(&lane, log)| Some((lane, log.steps.iter().rposition(signals)? + 1)))
                .collect(),
        }
    }

    fn retire(&mut self, lane: Lane, count: usize, each: &mut impl FnMut(Step)) {
        let Some(log) = self.lanes.get_mut(&lane) else {
            return;
        };
        for step in log.steps.drain(..count.min(log.steps.len())) {
            self.mentions.remove(&step);
            each(step);
        }
        if log.steps.is_empty() {
            self.lanes.remove(&lane);
        }
    }

    pub fn is_busy(&self, device: DeviceId) -> bool {
        self.lanes.values().any(|log| log.device == device)
    }

    /// The markers that a lane may be waiting for.
    pub fn gates(&self, lane: Lane) -> Vec<Marker> {
        let steps = self.lanes.get(&lane).into_iter().flat_map(|log| &log.steps);
        steps
            .filter(|step| matches!(step, Step::Wait(_)))
            .filter_map(Step::marker)
            .collect()
    }

    pub fn lanes_of(&self, device: DeviceId) -> Vec<Lane> {
        self.lanes
            .iter()
            .filter(|(_, log)| log.device == device)
            .map(|(&lane, _)| lane)
            .collect()
    }

    /// Of one device or of all, most recent first.
    pub fn work_of(&self, device: Option<DeviceId>) -> impl Iterator<Item = &Work> {
        let mut logs: Vec<_> = self
            .lanes
            .values()
            .filter(|log| device.is_none_or(|device| device == log.device))
            .collect();
        logs.sort_by_key(|log| log.age);
        logs.into_iter()
            .flat_map(|log| &log.steps)
            .filter_map(Step::work)
            .rev()
    }

    /// For each lane, the last work that surely uses `buffer`, and markers of which any one, if it
    /// has not been reached, proves that work unfinished.
    pub fn using(&self, buffer: BufferRef) -> impl Iterator<Item = (DeviceId, &Work, Vec<Marker>)> {
        let named = move |used: &Use| used.buffer == buffer && used.role != Role::Indirect;
        self.lanes.iter().filter_map(move |(&lane, log)| {
            let (at, work) = (log.steps.iter().enumerate().rev())
                .filter_map(|(at, step)| Some((at, step.work()?)))
                .find(|(_, work)| work.uses.iter().any(named))?;
            let gates = log
                .steps
                .range(..at)
                .filter(|step| matches!(step, Step::Wait(_)));
            // Past any other step, a marker may be held up by that step alone.
            let after = log.steps.range(at + 1..);
            let own = after
                .clone()
                .take_while(|step| matches!(step, Step::Signal(_)));
            let idle = (own.clone().count() == after.count()).then_some(Marker::Idle(lane));
            let proofs = own.chain(gates.rev()).filter_map(Step::marker).chain(idle);
            Some((log.device, work, proofs.collect()))
        })
    }
}
