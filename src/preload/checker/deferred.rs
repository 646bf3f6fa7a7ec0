//! Frees that are over only when some work is. Each is *settled* by the wait that covers it: that is
//! when its buffer is verified.

use std::collections::VecDeque;
use std::sync::Arc;

use devsan_shadow::{BufferRef, DeviceId, Lane, Marker};
use hashbrown::HashMap;

use super::canaries::Reason;
use super::inspection::Inspection;
use super::ordered::Behind;
use super::quarantine::Raised;
use super::{Checker, Progress};

/// It must be dropped with no lock held.
pub(super) enum Unsettled {
    /// The block stays out of the quarantine until these lanes are done with it. `None` is one that
    /// cannot be asked about.
    AfterWork(Vec<Option<Lane>>),
    /// The block is in quarantine, and its stream may have yet to get to the free.
    InOrder(Behind),
    /// The block may have moved on, with others.
    Inspected(Box<Inspection>),
}

/// With the device of the block.
type Entry = (DeviceId, Unsettled);

fn is_of((device, free): &Entry, wanted: Option<DeviceId>) -> bool {
    let lane = match free {
        Unsettled::AfterWork(_) => None,
        Unsettled::InOrder(behind) => Some(behind.lane),
        Unsettled::Inspected(inspection) => Some(inspection.behind.lane),
    };
    wanted.is_none_or(|it| it == *device || lane.is_some_and(|lane| it == lane.device))
}

/// Inspections take turns among themselves, as judging one needs no work of the device's.
#[derive(Clone, Copy)]
enum Queue {
    Frees,
    Inspections,
}

#[derive(Default)]
pub(super) struct Frees {
    unsettled: HashMap<BufferRef, Entry>,
    /// Whose turn it is to be asked about. They may still name some that have been settled.
    turns: [VecDeque<BufferRef>; 2],
}

impl Unsettled {
    fn queue(&self) -> usize {
        match self {
            Self::Inspected(_) => Queue::Inspections as usize,
            _ => Queue::Frees as usize,
        }
    }
}

impl Frees {
    pub fn is_empty(&self) -> bool {
        self.unsettled.is_empty()
    }

    /// Returns what that replaces.
    #[must_use]
    pub fn add(&mut self, buffer: BufferRef, device: DeviceId, free: Unsettled) -> Option<Entry> {
        let turns = &mut self.turns[free.queue()];
        if turns.len() > 2 * self.unsettled.len() {
            turns.retain(|it| self.unsettled.contains_key(it));
        }
        turns.push_back(buffer);
        self.unsettled.insert(buffer, (device, free))
    }

    pub fn take(&mut self, buffer: BufferRef) -> Option<Entry> {
        self.unsettled.remove(&buffer)
    }

    /// The stream that has yet to be seen to get to the free of a block in quarantine.
    pub fn behind(&self, buffer: BufferRef) -> Option<&Behind> {
        match self.unsettled.get(&buffer)? {
            (_, Unsettled::InOrder(behind)) => Some(behind),
            _ => None,
        }
    }

    /// Whether the buffer stands for an inspection that has yet to be judged.
    pub fn is_inspected(&self, buffer: BufferRef) -> bool {
        matches!(
            self.unsettled.get(&buffer),
            Some((_, Unsettled::Inspected(_)))
        )
    }

    fn take_next(&mut self, queue: Queue) -> Option<(BufferRef, Entry)> {
        let turns = &mut self.turns[queue as usize];
        let is_here = |it: &Entry| it.1.queue() == queue as usize;
        let next = std::iter::from_fn(|| turns.pop_front())
            .find(|it| self.unsettled.get(it).is_some_and(is_here))?;
        self.unsettled.remove_entry(&next)
    }

    /// Takes out the blocks that are kept for unfinished work.
    pub fn give_up(&mut self, device: Option<DeviceId>) -> Vec<BufferRef> {
        let chosen =
            |_: &_, it: &mut Entry| matches!(it.1, Unsettled::AfterWork(_)) && is_of(it, device);
        self.unsettled
            .extract_if(chosen)
            .map(|(buffer, _)| buffer)
            .collect()
    }

    /// Takes out all of one device, or of all.
    pub fn take_all(&mut self, device: Option<DeviceId>) -> Vec<(BufferRef, Entry)> {
        self.unsettled
            .extract_if(|_, it| is_of(it, device))
            .collect()
    }
}

/// How much is known of the frees that are to be settled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Evidence {
    /// A wait of the host's has retired their work.
    Waited,
    /// Nothing: the runtime is asked, but only about devsan's own fences.
    AskFences,
    /// The same, and about the program's lanes too.
    AskAll,
}

impl Checker {
    /// Keeps a freed buffer until the pending work that may use it is done. `false` if there is none.
    pub(super) fn defer(&self, buffer: BufferRef) -> bool {
        self.poll_deferred(Evidence::AskAll);
        let state = &mut *self.state();
        let Some(record) = state.shadow.get_mut(buffer) else {
            return false;
        };
        // Work that no hook saw may use it too, so its block must not serve another buffer.
        record.class = None;
        let (device, lanes) = (record.device, state.shadow.await_uses(buffer));
        let is_used = !lanes.is_empty();
        if is_used {
            let earlier = state
                .deferred
                .add(buffer, device, Unsettled::AfterWork(lanes));
            debug_assert!(earlier.is_none());
        }
        is_used
    }

    /// Settles frees in turn, until one is not over. This finds those whose waits went unseen.
    pub(super) fn poll_deferred(&self, evidence: Evidence) {
        self.poll(Queue::Frees, evidence);
        self.poll_inspections();
    }

    pub(super) fn poll_inspections(&self) {
        self.poll(Queue::Inspections, Evidence::AskFences);
    }

    fn poll(&self, queue: Queue, evidence: Evidence) {
        let mut state = self.state();
        let Some(first) = state.deferred.take_next(queue) else {
            return;
        };
        let _leaving = Raised::leaving(self, &mut state);
        drop(state);
        let others = std::iter::from_fn(|| self.state().deferred.take_next(queue));
        let frees = [first].into_iter().chain(others);
        self.conclude(frees.map_while(|it| self.if_over(it, evidence)).collect());
    }

    /// Settles what is over of one device, or of all. Returns the number of findings.
    pub(super) fn settle_all(&self, device: Option<DeviceId>) -> usize {
        self.settle_those(|frees| frees.take_all(device), Evidence::AskAll)
    }

    /// The same for these buffers.
    pub(super) fn settle(&self, buffers: &[BufferRef], evidence: Evidence) -> usize {
        let take = |frees: &mut Frees| {
            let taken = buffers.iter().map(|it| frees.unsettled.remove_entry(it));
            taken.flatten().collect()
        };
        self.settle_those(take, evidence)
    }

    fn settle_those(
        &self,
        take: impl FnOnce(&mut Frees) -> Vec<(BufferRef, Entry)>,
        evidence: Evidence,
    ) -> usize {
        let mut state = self.state();
        let frees = take(&mut state.deferred);
        if frees.is_empty() {
            return 0;
        }
        let _leaving = Raised::leaving(self, &mut state);
        drop(state);
        let frees = frees.into_iter();
        self.conclude(frees.filter_map(|it| self.if_over(it, evidence)).collect())
    }

    /// Puts a free back that is not over.
    fn if_over(
        &self,
        (buffer, (device, free)): (BufferRef, Entry),
        evidence: Evidence,
    ) -> Option<(BufferRef, Unsettled)> {
        let is_idle =
            |lane: Lane| self.progress(lane.device, Marker::Idle(lane)) == Progress::Reached;
        let is_over = match (&free, evidence) {
            // Its stream may have been given it after the wait began.
            (Unsettled::Inspected(inspection), _) => self.is_reached(&inspection.behind),
            (_, Evidence::Waited) => true,
            (Unsettled::InOrder(behind), _) => self.is_reached(behind),
            (Unsettled::AfterWork(_), Evidence::AskFences) => false,
            (Unsettled::AfterWork(lanes), Evidence::AskAll) => {
                lanes.iter().all(|lane| lane.is_some_and(is_idle))
            }
        };
        if is_over {
            return Some((buffer, free));
        }
        let deferred = &mut self.state().deferred;
        // Another thread may have had the block inspected meanwhile, which settles its free too.
        if deferred.unsettled.contains_key(&buffer) {
            return None;
        }
        let none = deferred.add(buffer, device, free);
        debug_assert!(none.is_none());
        None
    }

    /// Verifies the buffers of frees that are over, in one batch. Returns the number of findings.
    fn conclude(&self, frees: Vec<(BufferRef, Unsettled)>) -> usize {
        let (mut passed, mut to_hold, mut corruptions) = (Vec::new(), Vec::new(), Vec::new());
        for (buffer, free) in frees {
            match free {
                Unsettled::AfterWork(_) => to_hold.push(buffer),
                Unsettled::InOrder(behind) => passed.push((buffer, behind)),
                Unsettled::Inspected(inspection) => {
                    corruptions.extend(self.corruptions_in(*inspection))
                }
            }
        }
        let mut state = self.state();
        for (buffer, behind) in &passed {
            let fences = &mut state.ordered.fences;
            // `passed` keeps the fence from being dropped under the lock.
            if fences
                .get(*buffer)
                .is_some_and(|it| Arc::ptr_eq(&it.fence, &behind.fence))
            {
                fences.remove(*buffer);
            }
        }
        drop(state);
        let in_place: Vec<_> = passed
            .iter()
            .map(|it| it.0)
            .chain(to_hold.iter().copied())
            .collect();
        let mut findings = self.verify(&in_place, Reason::default());
        if !corruptions.is_empty() {
            findings += self.investigate(Vec::new(), corruptions, Reason::default());
        }
        for buffer in to_hold {
            // The wait has made its poison due already. Only a launch would see to that.
            self.write_canaries(&[buffer]);
            self.hold(buffer);
        }
        findings
    }
}
