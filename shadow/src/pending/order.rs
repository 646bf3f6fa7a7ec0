//! Whether the next step of a lane comes after the work of other lanes.

use hashbrown::HashMap;

use super::{LastWork, Log, LogId, Pending, Time};
use crate::{BufferRef, DeviceId, Lane, Marker, Step};

/// A lane with steps that the host has not seen finish.
pub struct BusyLane {
    /// `None` if it is gone.
    pub lane: Option<Lane>,
    /// It may be waiting for the host.
    pub may_stall: bool,
    /// One of them is a kernel of the program's own, which may be spinning until a later one runs.
    pub may_spin: bool,
}

impl Pending {
    /// The markers that a lane may be waiting for, or `None` if it may be waiting for another thing.
    pub fn awaited_markers(&self, lane: Lane) -> Option<Vec<Marker>> {
        let Some(log) = self.lanes.get(&lane).map(|id| &self.logs[id]) else {
            return Some(Vec::new());
        };
        (log.last_hold == 0).then(|| self.waits_between(log, 0, Time::MAX).collect())
    }

    pub(super) fn waits_between<'a>(
        &'a self,
        log: &'a Log,
        after: Time,
        before: Time,
    ) -> impl DoubleEndedIterator<Item = Marker> + 'a {
        let at = |time| log.waits.partition_point(|wait| wait.0 < time);
        (log.waits.range(at(after)..at(before)))
            .filter(|&&(time, marker)| self.is_marked(marker, time))
            .map(|&(_, marker)| marker)
    }

    /// The last work on `buffer` of each lane that the next step of `lane` surely does not wait for.
    /// It takes a fresh [`index`](Self::index).
    pub fn unordered_work(&self, buffer: BufferRef, lane: Lane) -> Vec<LastWork<'_>> {
        let own = self.lanes.get(&lane).copied();
        let others = self.certain_uses(buffer).filter(|&(id, _)| Some(id) != own);
        let mut others: Vec<_> = others.collect();
        if let Some(own) = own.filter(|_| !others.is_empty()) {
            let Some(before) = self.predecessors(own) else {
                return Vec::new();
            };
            others.retain(|(id, time)| before.get(id).is_none_or(|last| last < time));
        }
        others
            .into_iter()
            .map(|(id, time)| self.work_at(id, time))
            .collect()
    }

    /// For each log, the last step that the end of `from` waits for. `None` if it also waits for
    /// something that is not recorded, which may in turn wait for anything.
    fn predecessors(&self, from: LogId) -> Option<HashMap<LogId, Time>> {
        let (mut before, mut ends) = (HashMap::new(), vec![(from, self.now)]);
        while let Some((id, end)) = ends.pop() {
            let seen: &mut Time = before.entry(id).or_default();
            let Some(log) = self.logs.get(&id).filter(|_| *seen < end) else {
                continue;
            };
            if log.compacted > 0 {
                return None;
            }
            for entry in log
                .entries
                .range(log.position_of(*seen + 1)..log.position_of(end + 1))
            {
                match entry.step {
                    Step::Wait(_) => ends.push(entry.cause?),
                    Step::Hold | Step::Notify => return None,
                    Step::Work(_) | Step::Signal(_) => {}
                }
            }
            *seen = end;
        }
        Some(before)
    }

    pub fn lanes(&self) -> impl Iterator<Item = Lane> {
        self.lanes.keys().copied()
    }

    /// The lanes of the `chosen` devices that have steps from before `began`, or that may stall because
    /// they wait for the host.
    pub fn unfinished_lanes(
        &self,
        chosen: impl Fn(DeviceId) -> bool,
        began: Time,
    ) -> impl Iterator<Item = BusyLane> {
        let logs = self.logs.iter().filter(move |(id, _)| chosen(id.0));
        logs.filter_map(move |(_, log)| {
            let first = log.entries.front()?.time;
            let may_stall = log.last_hold != 0 || log.unprovable >= first;
            let mut kernels = log
                .entries
                .iter()
                .filter_map(|entry| entry.step.work()?.kernel);
            (first <= began || may_stall).then(|| BusyLane {
                lane: log.lane,
                may_stall,
                may_spin: kernels.any(|kernel| !kernel.is_stock),
            })
        })
    }

    /// Whether no other lane has pending work.
    pub fn is_alone(&self, lane: Lane) -> bool {
        self.logs.len() == usize::from(self.lanes.contains_key(&lane))
    }

    /// Whether a lane has a step that can take long.
    pub fn is_occupied(&self, lane: Lane) -> bool {
        let log = self.lanes.get(&lane).map(|id| &self.logs[id]);
        log.is_some_and(|log| log.last_kernel != 0 || log.last_hold != 0 || !log.waits.is_empty())
    }
}
