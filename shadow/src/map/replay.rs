//! Lists and graphs, which are recorded once and run any number of times.

use hashbrown::{HashMap, HashSet};

use crate::{
    Buffer, BufferRef, Described, Finding, Id, Origin, Problem, Shadow, Site, Step, Use, Work,
};

/// Whether the arrays that a list names must still be live when it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrays {
    MustLive,
    /// The list is a batch of a stream's work, or its owner checks the addresses before each run.
    MayChange,
}

#[derive(Default)]
pub(super) struct Recordings {
    lists: HashMap<Id, Vec<Step>>,
    /// In all of them.
    steps: usize,
    /// Freed buffers that have no record any more, and that a list may still name.
    gone: HashMap<BufferRef, Described>,
    /// How many of those a list did name, when that was last looked into.
    named: usize,
}

impl Recordings {
    /// The record of a buffer is being dropped. A mapping or a chunk is made again on purpose for
    /// a list to find it there, so only allocations and arrays count.
    pub fn outlive(&mut self, buffer: BufferRef, record: &Buffer) {
        let is_allocation = matches!(
            record.origin,
            Origin::Allocated | Origin::Array | Origin::Heap
        );
        if self.steps == 0 || !is_allocation || record.phase().is_live() {
            return;
        }
        self.gone.insert(buffer, record.describe());
        if self.gone.len() > 2 * self.named + self.steps + self.lists.len() {
            let work = self.lists.values().flatten().filter_map(Step::work);
            let named: HashSet<_> = work
                .flat_map(|work| &work.uses)
                .map(|used| used.buffer)
                .collect();
            self.gone.retain(|buffer, _| named.contains(buffer));
            self.named = self.gone.len();
        }
    }
}

impl Shadow {
    #[inline(always)]
    pub fn record_one(&mut self, list: Id, step: Step) {
        self.recordings.lists.entry(list).or_default().push(step);
        self.recordings.steps += 1;
    }

    /// Adds steps to a list.
    pub fn record(&mut self, list: Id, steps: impl IntoIterator<Item = Step>) {
        let recorded = self.recordings.lists.entry(list).or_default();
        let before = recorded.len();
        recorded.extend(steps);
        self.recordings.steps += recorded.len() - before;
    }

    pub fn recording(&self, list: Id) -> &[Step] {
        self.recordings.lists.get(&list).map_or(&[], Vec::as_slice)
    }

    /// Empties a list, and keeps its room for the next recording if it will have one.
    pub fn discard_recording(&mut self, list: Id, reused: bool) {
        self.recordings.steps -= self.recording(list).len();
        match self.recordings.lists.get_mut(&list) {
            Some(steps) if reused => steps.clear(),
            _ => drop(self.recordings.lists.remove(&list)),
        }
    }

    /// The freed buffers that the kernels of `list` point into, and cannot be accused of.
    pub fn suspects_in(&self, list: Id) -> Vec<BufferRef> {
        let work = self.recording(list).iter().filter_map(Step::work);
        let uses = work.flat_map(|work| &work.uses);
        uses.filter(|used| self.is_suspect(used))
            .map(|used| used.buffer)
            .collect()
    }

    /// The recorded commands of `list` whose buffers have ended since.
    pub fn check_replay(&self, list: Id, site: Site, arrays: Arrays) -> Vec<Finding> {
        self.stale_commands(list, site, arrays, |buffer| match self.get(buffer) {
            Some(record) => (!record.phase().is_live()).then(|| record.describe()),
            None => self.recordings.gone.get(&buffer).copied(),
        })
    }

    /// Those of them that no look at their addresses would find, as the records are gone.
    pub fn check_forgotten(&self, list: Id, site: Site, arrays: Arrays) -> Vec<Finding> {
        self.stale_commands(list, site, arrays, |buffer| {
            self.recordings.gone.get(&buffer).copied()
        })
    }

    fn stale_commands(
        &self,
        list: Id,
        site: Site,
        arrays: Arrays,
        ended: impl Fn(BufferRef) -> Option<Described>,
    ) -> Vec<Finding> {
        let stale = |work: &Work| {
            let mut operands = work.uses.iter();
            operands.find_map(|used @ &Use { buffer, role }| {
                let matters = |buffer: &Described| {
                    buffer.origin != Origin::Array || arrays == Arrays::MustLive
                };
                let buffer =
                    ended(buffer).filter(|buffer| matters(buffer) && self.is_certain(used))?;
                Some(Finding {
                    problem: Problem::StaleReplay {
                        role,
                        recorded: self.operation(work),
                    },
                    address: buffer.span.start,
                    site: Some(site),
                    buffer: Some(buffer),
                })
            })
        };
        self.recording(list)
            .iter()
            .filter_map(Step::work)
            .filter_map(stale)
            .collect()
    }
}
