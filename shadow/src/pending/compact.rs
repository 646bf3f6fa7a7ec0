//! Keeping a lane that is never waited for within bounds, without losing a verdict.

use hashbrown::HashSet;
use hashbrown::hash_map::Entry;
use smallvec::SmallVec;

use super::{LogId, Pending, uses};
use crate::{BufferRef, Step};

/// The latest steps are all kept, for the report of a fault.
const RECENT: usize = 64;
/// A shorter log is left alone.
const SHORT: usize = 1024;

/// How long a log may grow that had so many entries after its last compaction.
pub(super) fn limit(compacted: usize) -> usize {
    SHORT.max(2 * compacted)
}

impl Pending {
    /// Drops the steps that later ones speak for, from each log that has doubled. The last use of
    /// each buffer that `matters` stays, and so does each marker that can still be asked about.
    #[inline]
    pub fn compact(&mut self, matters: impl Fn(BufferRef) -> bool) {
        while let Some(id) = self.overgrown.pop() {
            self.compact_log(id, &matters);
        }
    }

    #[cold]
    fn compact_log(&mut self, id: LogId, matters: impl Fn(BufferRef) -> bool) {
        let Some(log) = self.logs.get_mut(&id) else {
            return;
        };
        let is_marked = |marker, time| {
            self.marks
                .get(&marker)
                .is_some_and(|mark| mark.since <= time)
        };

        let mut markers = HashSet::new();
        log.waits
            .retain(|&(time, marker)| is_marked(marker, time) && markers.insert(marker));

        markers.clear();
        let (mut used, mut lost_causes) = (HashSet::new(), SmallVec::new());
        let count = log.entries.len();
        for age in 0..count {
            let entry = log.entries.pop_back().expect("counted");
            let is_needed = match &entry.step {
                Step::Work(work) => work.uses.iter().fold(false, |needed, usage| {
                    let is_last = used.insert((usage.buffer, usage.role.is_certain()));
                    needed || is_last && matters(usage.buffer)
                }),
                &Step::Signal(marker) => is_marked(marker, entry.time) && markers.insert(marker),
                Step::Wait(_) | Step::Hold | Step::Notify => false,
            };
            if is_needed || age < RECENT {
                log.entries.push_front(entry);
            } else if let Step::Work(work) = &entry.step {
                if entry.time <= log.indexed {
                    uses::unindex(&mut self.last_uses, (id, entry.time), work);
                }
                if work.kernel.is_some() {
                    log.last_dropped_kernel = log.last_dropped_kernel.max(entry.time);
                }
            } else if let Step::Wait(marker) = entry.step {
                // A wait for this lane will no longer retire what that one waited for.
                let mark = self
                    .marks
                    .get(&marker)
                    .filter(|mark| mark.since <= entry.time);
                lost_causes.extend(
                    mark.and_then(|mark| mark.signals.last().copied())
                        .or(entry.cause),
                );
            }
        }
        let is_over = |&(_, buffer): &(_, _)| !matters(buffer);
        for (_, buffer) in log.frees.extract_if(.., is_over) {
            if let Entry::Occupied(mut logs) = self.awaited.entry(buffer) {
                *logs.get_mut() -= 1;
                if *logs.get() == 0 {
                    logs.remove();
                }
            }
        }
        log.compacted = log.entries.len();
        self.doubt(lost_causes);
    }
}
