//! Frees that are over only when some work is. Each is *settled* by the wait that covers it: that is
//! when its buffer is verified.

use std::collections::VecDeque;

use devsan_shadow::{BufferRef, DeviceId, Lane, Marker};
use hashbrown::HashMap;

use super::canaries::Reason;
use super::ordered::OrderedFree;
use super::quarantine::Raised;
use super::{Checker, Progress};

pub(super) enum Unsettled {
    /// The block stays out of the quarantine until these lanes are done with it. `None` is one that
    /// cannot be asked about.
    AfterWork {
        device: DeviceId,
        lanes: Vec<Option<Lane>>,
    },
    InOrder(OrderedFree),
}

impl Unsettled {
    fn is_of(&self, wanted: Option<DeviceId>) -> bool {
        wanted.is_none_or(|wanted| match self {
            Self::AfterWork { device, .. } => *device == wanted,
            Self::InOrder(free) => free.involves(wanted),
        })
    }
}

#[derive(Default)]
pub(super) struct Frees {
    unsettled: HashMap<BufferRef, Unsettled>,
    /// Whose turn it is to be asked about. It may still name some that have been settled.
    turns: VecDeque<BufferRef>,
}

impl Frees {
    pub fn is_empty(&self) -> bool {
        self.unsettled.is_empty()
    }

    pub fn add(&mut self, buffer: BufferRef, free: Unsettled) {
        self.unsettled.insert(buffer, free);
        self.turns.push_back(buffer);
    }

    fn next_turn(&mut self) -> Option<BufferRef> {
        std::iter::from_fn(|| self.turns.pop_front()).find(|it| self.unsettled.contains_key(it))
    }

    /// Takes out the blocks that are kept for unfinished work.
    pub fn give_up(&mut self, device: Option<DeviceId>) -> Vec<BufferRef> {
        let chosen = |_: &_, free: &mut Unsettled| {
            matches!(free, Unsettled::AfterWork { .. }) && free.is_of(device)
        };
        self.unsettled
            .extract_if(chosen)
            .map(|(buffer, _)| buffer)
            .collect()
    }

    /// Takes out all of a device that has ended. They must be dropped with no lock held.
    pub fn end(&mut self, device: DeviceId) -> Vec<(BufferRef, Unsettled)> {
        self.unsettled
            .extract_if(|_, free| free.is_of(Some(device)))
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
            state
                .deferred
                .add(buffer, Unsettled::AfterWork { device, lanes });
        }
        is_used
    }

    /// Settles frees in turn, until one is not over. This finds those whose waits went unseen.
    pub(super) fn poll_deferred(&self, evidence: Evidence) {
        loop {
            let Some(buffer) = self.state().deferred.next_turn() else {
                return;
            };
            if self.settle(&[buffer], evidence).is_none() {
                return;
            }
        }
    }

    /// Settles what is over of one device, or of all. Returns the number of findings.
    pub(super) fn settle_all(&self, device: Option<DeviceId>) -> usize {
        let state = self.state();
        let chosen = state
            .deferred
            .unsettled
            .iter()
            .filter(|(_, free)| free.is_of(device));
        let buffers: Vec<_> = chosen.map(|(&buffer, _)| buffer).collect();
        drop(state);
        self.settle(&buffers, Evidence::AskAll).unwrap_or(0)
    }

    /// Returns the number of findings, or `None` if none of the frees is over.
    pub(super) fn settle(&self, buffers: &[BufferRef], evidence: Evidence) -> Option<usize> {
        let mut state = self.state();
        let take = |&buffer: &BufferRef| Some((buffer, state.deferred.unsettled.remove(&buffer)?));
        let frees: Vec<_> = buffers.iter().filter_map(take).collect();
        if frees.is_empty() {
            return None;
        }
        let _leaving = Raised::leaving(self, &mut state);
        drop(state);

        let (mut in_place, mut to_hold, mut breaches, mut any) =
            (Vec::new(), Vec::new(), Vec::new(), false);
        for (buffer, free) in frees {
            if !self.is_over(&free, evidence) {
                self.state().deferred.add(buffer, free);
                continue;
            }
            any = true;
            match free {
                Unsettled::AfterWork { .. } => to_hold.push(buffer),
                Unsettled::InOrder(free) => match self.read_saved(buffer, free) {
                    Some(found) => breaches.extend(found),
                    None => in_place.push(buffer),
                },
            }
        }
        in_place.extend(&to_hold);
        let mut findings = self.verify(&in_place, Reason::default());
        if !breaches.is_empty() {
            findings += self.investigate(Vec::new(), breaches, Reason::default());
        }
        for buffer in to_hold {
            // The wait has made its poison due already. Only a launch would see to that.
            self.write_canaries(&[buffer]);
            self.hold(buffer);
        }
        any.then_some(findings)
    }

    fn is_over(&self, free: &Unsettled, evidence: Evidence) -> bool {
        let is_idle =
            |lane: Lane| self.progress(lane.device, Marker::Idle(lane)) == Progress::Reached;
        match (free, evidence) {
            (Unsettled::InOrder(free), _) => self.is_reached(free),
            (Unsettled::AfterWork { .. }, Evidence::Waited) => true,
            (Unsettled::AfterWork { .. }, Evidence::AskFences) => false,
            (Unsettled::AfterWork { lanes, .. }, Evidence::AskAll) => {
                lanes.iter().all(|lane| lane.is_some_and(is_idle))
            }
        }
    }
}
