//! The checked launches that no wait has covered yet.
//!
//! Records are read only if a flag has been raised since their launch, so a correct program pays for none of that.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Weak};

use devsan_instrument::Record;
use devsan_shadow::{DeviceId, Lane, ScopeId, Site, Time};
use hashbrown::HashMap;

use super::{CheckedLaunch, Mailbox};
use crate::checker::{Call, Checker, State};
use crate::sys;

/// No driver lets a lane fall so far behind, so the oldest of these has finished.
const MOST_PENDING: usize = 1 << 11;

/// The handle of the lane that takes over from those of a device that are destroyed.
const ORPHANS: u64 = u64::MAX;

/// One launch of a kernel, or of a graph.
pub(in crate::checker) struct Logged {
    launches: Arc<[CheckedLaunch]>,
    site: Site,
    scope: Option<ScopeId>,
    time: Time,
    /// How many times a flag had been found raised when it last had no records.
    alarms: u64,
    was_judged: bool,
}

#[derive(Default)]
pub(super) struct Log {
    lanes: HashMap<Lane, VecDeque<Logged>>,
    mailboxes: Vec<Weak<Mailbox>>,
    pub spares: Spares,
}

/// The memory of finished launches. It has long left the processor's cache, so freeing it and allocating anew would be a fifth of
/// what devsan adds to a launch.
#[derive(Default)]
pub(super) struct Spares(Vec<Arc<[CheckedLaunch; 1]>>);

impl Spares {
    #[inline]
    fn keep(&mut self, finished: Logged) {
        if self.0.len() < MOST_PENDING {
            self.0.extend(finished.launches.try_into());
        }
    }

    /// Has the processor fetch the next one, while the driver is at work.
    #[inline]
    fn warm_up(&self) {
        self.0
            .last()
            .inspect(|next| sys::prefetch(Arc::as_ptr(next)));
    }

    /// A graph or a list may still share it.
    #[inline]
    pub fn take(&mut self) -> Option<Arc<[CheckedLaunch; 1]>> {
        self.0.pop().filter(|spare| Arc::strong_count(spare) == 1)
    }
}

/// The records of one launch.
pub(in crate::checker) struct Evidence {
    pub(super) launch: CheckedLaunch,
    pub(super) records: Vec<Record>,
    pub(super) site: Site,
    pub(super) scope: Option<ScopeId>,
    pub(super) time: Time,
    /// The kernel may be in the middle of a record, so no finding can rest on these.
    pub(super) is_preview: bool,
    /// The excuses of this launch have been counted.
    pub(super) was_judged: bool,
}

impl Logged {
    #[inline]
    fn take_records(&mut self, alarms: u64, evidence: &mut Vec<Evidence>) {
        if std::mem::replace(&mut self.alarms, alarms) != alarms {
            evidence.extend(self.evidence(false));
        }
    }

    fn evidence(&mut self, is_preview: bool) -> Vec<Evidence> {
        let evidence = self.launches.iter().filter_map(|launch| {
            let loaded = &launch.kernel.loaded;
            let records = loaded
                .mailbox
                .records(launch.slip, loaded.checked.records(), is_preview);
            (!records.is_empty()).then(|| Evidence {
                launch: launch.clone(),
                records,
                site: launch.site.unwrap_or(self.site),
                scope: self.scope,
                time: self.time,
                is_preview,
                was_judged: self.was_judged,
            })
        });
        let evidence = Vec::from_iter(evidence);
        self.was_judged |= !evidence.is_empty();
        evidence
    }
}

impl Log {
    pub fn watch(&mut self, mailbox: &Arc<Mailbox>) {
        self.mailboxes
            .retain(|known| known.strong_count() > 0 && known.as_ptr() != Arc::as_ptr(mailbox));
        self.mailboxes.push(Arc::downgrade(mailbox));
    }

    fn finish(&mut self, (lane, until): (Lane, Time), alarms: u64, evidence: &mut Vec<Evidence>) {
        let Some(entries) = self.lanes.get_mut(&lane) else {
            return;
        };
        while let Some(mut entry) = entries.pop_front_if(|entry| entry.time <= until) {
            entry.take_records(alarms, evidence);
            self.spares.keep(entry);
        }
        // Nothing tells of the end of a thread, and so of its own lane.
        if entries.is_empty() && lane.thread != 0 {
            self.lanes.remove(&lane);
        }
    }
}

impl State {
    /// The lane is being destroyed, and its handle may come back for another.
    pub(in crate::checker) fn orphan_launches(&mut self, lane: Lane) {
        let lanes = &mut self.kernels.log.lanes;
        if let Some(entries) = lanes.remove(&lane).filter(|entries| !entries.is_empty()) {
            let orphans = lanes.entry(Lane::new(lane.device, ORPHANS)).or_default();
            orphans.extend(entries);
            orphans.drain(..orphans.len().saturating_sub(MOST_PENDING));
        }
    }
}

impl Checker {
    /// Must come before the runtime is given these launches.
    #[inline]
    pub(in crate::checker) fn announce(
        &self,
        call: &Call,
        launches: Arc<[CheckedLaunch]>,
    ) -> Logged {
        Logged {
            launches,
            site: call.site(),
            scope: call.scope(),
            time: 0,
            alarms: self.alarms.load(Acquire),
            was_judged: false,
        }
    }

    /// All but the last `after` steps of `lane` end with the launches. Returns the records of the one that has made room for them. Now and
    /// then it previews the others, or a kernel with an excuse would stay slow until the next wait.
    #[inline]
    pub(in crate::checker) fn log_launches(
        &self,
        state: &mut State,
        lane: Lane,
        (entry, after): (Logged, usize),
    ) -> Vec<Evidence> {
        let (
            Log {
                lanes,
                mailboxes,
                spares,
            },
            mut evidence,
        ) = (&mut state.kernels.log, Vec::new());
        let entries = lanes.entry(lane).or_default();
        entries.push_back(Logged {
            time: state.shadow.now() - after as Time,
            ..entry
        });
        if entries.len() >= MOST_PENDING
            && let Some(mut oldest) = entries.pop_front()
        {
            oldest.take_records(self.count_alarms(mailboxes), &mut evidence);
            spares.keep(oldest);
        } else if entries.len() > 2 && entries.len().is_power_of_two() {
            let alarms = self.count_alarms(mailboxes);
            evidence.extend(
                entries
                    .iter_mut()
                    .filter(|entry| entry.alarms != alarms && !entry.was_judged)
                    .flat_map(|entry| entry.evidence(true)),
            );
        }
        spares.warm_up();
        evidence
    }

    #[inline]
    fn count_alarms(&self, mailboxes: &[Weak<Mailbox>]) -> u64 {
        let mailboxes = mailboxes.iter().filter_map(Weak::upgrade);
        let raised = mailboxes
            .filter(|mailbox| mailbox.take_flag(self.is_exiting()))
            .count() as u64;
        if raised > 0 {
            self.alarms.fetch_add(raised, AcqRel);
        }
        self.alarms.load(Acquire)
    }

    /// Takes the records of the launches that a wait has covered: on these lanes, up to these times.
    #[inline]
    pub(in crate::checker) fn finish_launches(
        &self,
        state: &mut State,
        ends: &[(Lane, Time)],
    ) -> Vec<Evidence> {
        let mut evidence = Vec::new();
        if state.kernels.log.lanes.is_empty() {
            return evidence;
        }
        let (alarms, log) = (
            self.count_alarms(&state.kernels.log.mailboxes),
            &mut state.kernels.log,
        );
        ends.iter()
            .for_each(|&end| log.finish(end, alarms, &mut evidence));
        // Nothing tells which waits cover the work of a lane that is gone.
        for device in state.devices.keys().filter(|_| alarms > 0) {
            let orphans = log
                .lanes
                .get_mut(&Lane::new(*device, ORPHANS))
                .into_iter()
                .flatten();
            orphans.for_each(|entry| entry.take_records(alarms, &mut evidence));
        }
        evidence
    }

    /// Takes the records that all launches have left so far.
    pub(in crate::checker) fn take_evidence(&self) -> Vec<Evidence> {
        let (state, mut evidence) = (&mut *self.state(), Vec::new());
        let alarms = self.count_alarms(&state.kernels.log.mailboxes);
        if alarms > 0 {
            let mut entries: Vec<_> = state
                .kernels
                .log
                .lanes
                .values_mut()
                .flatten()
                .filter(|entry| entry.alarms != alarms)
                .collect();
            entries.sort_by_key(|entry| entry.time);
            entries
                .into_iter()
                .for_each(|entry| entry.take_records(alarms, &mut evidence));
        }
        evidence
    }

    pub(in crate::checker) fn forget_launches_on(&self, device: DeviceId) {
        let log = &mut self.state().kernels.log;
        log.lanes.retain(|lane, _| lane.device != device);
        // They keep its kernels and its mailbox.
        log.spares = Spares::default();
    }
}
