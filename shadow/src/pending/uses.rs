//! Pending work, by the buffers that it uses.

use std::collections::BTreeMap;

use super::{Log, LogId, Pending, Position, Time};
use crate::{BufferRef, DeviceId, Lane, Marker, Step, Work};

/// The last steps of one lane that use one buffer.
#[derive(Clone, Copy, Default)]
pub(super) struct LastUse {
    /// In any role.
    possible: Time,
    /// When it was last an operand, or 0.
    certain: Time,
}

/// The last work of one lane that certainly uses a buffer.
pub(crate) struct LastWork<'a> {
    pub device: DeviceId,
    pub work: &'a Work,
    /// Any one of these, if it has not been reached, proves the work unfinished.
    pub proofs: Vec<Marker>,
    /// Any one of these, if it has been reached, proves the work finished.
    pub ends: Vec<Marker>,
    /// The host cannot have waited for it unseen.
    pub unwaited: bool,
}

/// A lane whose work may still use a buffer.
#[derive(Clone, Debug)]
pub struct User {
    pub device: DeviceId,
    /// Any one of these, once reached, means that it no longer does. Each comes with whether that
    /// work is the last before it: if not, later work may hold it up for ever.
    pub markers: Vec<(Marker, bool)>,
}

pub(super) fn unindex(
    last_uses: &mut BTreeMap<(BufferRef, LogId), LastUse>,
    (id, time): Position,
    work: &Work,
) {
    for used in &work.uses {
        let key = (used.buffer, id);
        match last_uses.get_mut(&key) {
            Some(last) if last.possible == time => drop(last_uses.remove(&key)),
            Some(last) if last.certain == time => last.certain = 0,
            _ => {}
        }
    }
}

impl Pending {
    /// Brings the last uses up to date.
    pub fn index(&mut self) {
        while let Some(id) = self.unindexed.pop_first() {
            let log = self.logs.get_mut(&id).expect("an open log");
            for entry in log.entries.range(log.position_of(log.indexed + 1)..) {
                for used in entry.step.work().into_iter().flat_map(|work| &work.uses) {
                    let last = self.last_uses.entry((used.buffer, id)).or_default();
                    last.possible = entry.time;
                    if used.role.is_certain() {
                        last.certain = entry.time;
                    }
                }
            }
            log.indexed = log.last();
        }
    }

    fn uses_of(&self, buffer: BufferRef) -> impl Iterator<Item = (LogId, LastUse)> {
        debug_assert!(self.unindexed.is_empty());
        let uses = self.last_uses.range((buffer, LogId(DeviceId::NONE, 0))..);
        uses.take_while(move |((of, _), _)| *of == buffer)
            .map(|(&(_, id), &last)| (id, last))
    }

    /// Whether a pending launch or copy was given the buffer.
    pub fn is_used(&mut self, buffer: BufferRef) -> bool {
        self.index();
        self.uses_of(buffer).next().is_some()
    }

    /// One for each lane. It takes a fresh [`index`](Self::index).
    pub fn last_work(&self, buffer: BufferRef) -> impl Iterator<Item = LastWork<'_>> {
        self.certain_uses(buffer)
            .map(|(id, time)| self.work_at(id, time))
    }

    pub(super) fn certain_uses(&self, buffer: BufferRef) -> impl Iterator<Item = Position> {
        let uses = self.uses_of(buffer).map(|(id, last)| (id, last.certain));
        uses.filter(|&(_, time)| time != 0)
    }

    pub(super) fn work_at(&self, id: LogId, time: Time) -> LastWork<'_> {
        let log = &self.logs[&id];
        let work = log.entries[log.position_of(time)].step.work();
        let waits = self.waits_between(log, 0, time).rev();
        // A later marker proves nothing if another step lies between: that alone may hold it up.
        let own = self
            .markers_after(log, time)
            .take_while(|&(follows, _)| follows == time);
        LastWork {
            device: id.0,
            work: work.expect("only work is indexed"),
            proofs: own.map(|(_, marker)| marker).chain(waits).collect(),
            ends: self
                .markers_after(log, time)
                .map(|(_, marker)| marker)
                .collect(),
            unwaited: time > log.unprovable,
        }
    }

    /// The markers whose arrival means that the step at `time` is done, earliest first. Each comes
    /// with the last step before it that is no signal.
    fn markers_after<'a>(
        &'a self,
        log: &'a Log,
        time: Time,
    ) -> impl Iterator<Item = (Time, Marker)> + 'a {
        let later = log.entries.range(log.position_of(time + 1)..);
        let signals = later.map_while(move |entry| match entry.step {
            Step::Signal(marker) => Some(
                self.is_marked(marker, entry.time)
                    .then_some((entry.follows, marker)),
            ),
            _ => None,
        });
        let idle = log
            .lane
            .map(|lane| (log.last_not_signal, Marker::Idle(lane)));
        signals.flatten().chain(idle)
    }

    /// Every marker that is waited for before the last uses of `buffer` has been reached, so none need be asked about again.
    pub fn drop_waits_before(&mut self, buffer: BufferRef) {
        self.index();
        for (id, last) in self.uses_of(buffer).collect::<Vec<_>>() {
            let waits = &mut self.logs.get_mut(&id).expect("an open log").waits;
            while waits.pop_front_if(|wait| wait.0 < last.certain).is_some() {}
        }
    }

    /// The last step of each lane that may use `buffer`.
    fn last_possible_uses(&mut self, buffer: BufferRef) -> Vec<Position> {
        self.index();
        let anywhere = |id| self.logs[&id].last_anywhere;
        let named = self
            .uses_of(buffer)
            .map(|(id, last)| (id, last.possible.max(anywhere(id))));
        let others = self
            .reach_anywhere
            .iter()
            .filter(|&&id| !self.last_uses.contains_key(&(buffer, id)));
        named.chain(others.map(|&id| (id, anywhere(id)))).collect()
    }

    pub fn users(&mut self, buffer: BufferRef) -> Vec<User> {
        let ends = self.last_possible_uses(buffer).into_iter();
        let user = |(id, time): Position| {
            let markers = self.markers_after(&self.logs[&id], time);
            let markers = markers.map(|(follows, marker)| (marker, follows == time));
            User {
                device: id.0,
                markers: markers.collect(),
            }
        };
        ends.map(user).collect()
    }

    /// Has a freed buffer retired with the work that may use it. Returns the ends of that work.
    pub fn await_uses(&mut self, buffer: BufferRef) -> Vec<Position> {
        let ends = self.last_possible_uses(buffer);
        for &(id, time) in &ends {
            let log = self.logs.get_mut(&id).expect("an open log");
            *self.awaited.entry(buffer).or_default() +=
                usize::from(log.frees.insert((time, buffer)));
        }
        ends
    }

    /// The lanes of those `ends` that a freed buffer is still waiting for, unless one has been destroyed.
    pub fn awaited_lanes(&self, buffer: BufferRef, ends: &[Position]) -> Option<Vec<Lane>> {
        let log_of = |&(id, time): &Position| {
            let log = self.logs.get(&id)?;
            log.frees.contains(&(time, buffer)).then_some(log)
        };
        let logs = ends.iter().filter_map(log_of);
        let lanes: Vec<_> = logs.filter_map(|log| log.lane).collect();
        (self.awaited.get(&buffer) == Some(&lanes.len())).then_some(lanes)
    }
}
