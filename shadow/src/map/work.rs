//! Work and the buffers it uses: submitted, recorded, replayed, waited for.

use std::num::NonZeroU32;
use std::sync::Arc;

use hashbrown::HashMap;

use crate::buffer::Launch;
use crate::index::Tier;
use crate::{
    BufferRef, DeviceId, Finding, KernelId, Lane, Marker, Operation, Origin, Problem, Role,
    ScopeId, Shadow, Site, State, Step, Use, Work,
};

/// Names past this many are all one last name.
const MOST_NAMES: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Names {
    ids: HashMap<Arc<str>, KernelId>,
    names: Vec<Arc<str>>,
}

/// Work on a buffer that the host has not waited for.
#[derive(Clone, Debug)]
pub struct Unfinished {
    pub device: DeviceId,
    pub operation: Operation,
    /// If any of these has not been reached, the work is certainly unfinished.
    pub proofs: Vec<Marker>,
}

impl Shadow {
    pub fn kernel(&mut self, name: &str) -> KernelId {
        let Names { ids, names } = &mut self.kernels;
        let known = names.len() < MOST_NAMES || ids.contains_key(name);
        let name = if known {
            name
        } else {
            "<one of too many kernels to name>"
        };
        ids.get(name).copied().unwrap_or_else(|| {
            let id = KernelId(NonZeroU32::MIN.saturating_add(names.len() as u32));
            let name = Arc::<str>::from(name);
            names.push(name.clone());
            ids.insert(name, id);
            id
        })
    }

    pub fn kernel_name(&self, kernel: KernelId) -> String {
        self.kernels.names[kernel.0.get() as usize - 1].to_string()
    }

    pub(super) fn operation(&self, work: &Work) -> Operation {
        let described = |used: &Use| Some((used.role, self.get(used.buffer)?.describe()));
        Operation {
            site: work.site,
            kernel: work.kernel.map(|kernel| self.kernel_name(kernel)),
            buffers: work.uses.iter().filter_map(described).collect(),
        }
    }

    pub fn submit(
        &mut self,
        device: DeviceId,
        lane: Lane,
        steps: impl IntoIterator<Item = Step>,
        scope: Option<ScopeId>,
    ) {
        let mut pending = std::mem::take(&mut self.pending);
        let steps = steps.into_iter().map(|step| self.note_launch(step, scope));
        pending.submit(device, lane, steps);
        self.pending = pending;
    }

    /// Tells each buffer of a launch that the kernel had it. A kernel that is given a chunk can
    /// reach the redzones of the pool, so that buffer joins its uses.
    fn note_launch(&mut self, mut step: Step, scope: Option<ScopeId>) -> Step {
        let Step::Work(Work {
            site,
            kernel: Some(kernel),
            uses,
            ..
        }) = &mut step
        else {
            return step;
        };
        let launch = Launch {
            kernel: *kernel,
            stack: site.stack,
        };
        let mut next = 0;
        while let Some(&Use { buffer, .. }) = uses.get(next) {
            let repeated = uses[..next].iter().any(|earlier| earlier.buffer == buffer);
            next += 1;
            let Some(record) = self.get_mut(buffer).filter(|_| !repeated) else {
                continue;
            };
            let [first, second, _] = record.launches;
            record.launches = [Some(launch), first, second];
            if record.origin == Origin::Chunk {
                let start = record.user.start;
                let pool = self.index.find(Tier::Block, start);
                uses.extend(pool.map(|buffer| Use {
                    buffer,
                    role: Role::Indirect,
                }));
            }
            self.note(scope, buffer);
        }
        step
    }

    /// Adds steps to a list that runs later, any number of times.
    #[inline]
    pub fn record(&mut self, list: u64, steps: impl IntoIterator<Item = Step>) {
        self.recordings.entry(list).or_default().extend(steps);
    }

    pub fn recording(&self, list: u64) -> &[Step] {
        self.recordings.get(&list).map_or(&[], Vec::as_slice)
    }

    /// Empties a list, and keeps its room for the next recording if it will have one.
    pub fn discard_recording(&mut self, list: u64, reused: bool) {
        match self.recordings.get_mut(&list) {
            Some(steps) if reused => steps.clear(),
            _ => drop(self.recordings.remove(&list)),
        }
    }

    /// The recorded commands of `list` whose buffers have ended since.
    pub fn check_replay(&self, list: u64, site: Site) -> Vec<Finding> {
        let stale = |work: &Work| {
            work.uses.iter().find_map(|&Use { buffer, role }| {
                // With no record, the buffer may have been a mapping that has been made again.
                let record = self
                    .get(buffer)
                    .filter(|record| record.state != State::Live)?;
                (role != Role::Indirect).then(|| Finding {
                    problem: Problem::StaleReplay {
                        role,
                        recorded: self.operation(work),
                    },
                    address: record.user.start,
                    site: Some(site),
                    buffer: Some(record.describe()),
                })
            })
        };
        self.recording(list)
            .iter()
            .filter_map(Step::work)
            .filter_map(stale)
            .collect()
    }

    /// The host has seen `marker` reached. `done` gets the work that this proves finished.
    pub fn reached(&mut self, marker: Marker, mut done: impl FnMut(Work)) {
        self.pending.reached(marker, &mut done);
    }

    /// The host has waited for all of a device's work.
    pub fn idle(&mut self, device: DeviceId, mut done: impl FnMut(Work)) {
        for lane in self.pending.lanes_of(device) {
            self.pending.reached(Marker::Idle(lane), &mut done);
        }
    }

    /// `marker` is being reset, reused or destroyed.
    pub fn forget_marker(&mut self, marker: Marker) {
        self.pending.forget(marker, &mut |_| ());
    }

    /// Whether a device has work that nobody has seen finish.
    pub fn is_busy(&self, device: DeviceId) -> bool {
        self.pending.is_busy(device)
    }

    /// The markers that a lane may be waiting for.
    pub fn gates(&self, lane: Lane) -> Vec<Marker> {
        self.pending.gates(lane)
    }

    pub fn unfinished(&self, buffer: BufferRef) -> Vec<Unfinished> {
        let using = self.pending.using(buffer);
        using
            .map(|(device, work, proofs)| Unfinished {
                device,
                operation: self.operation(work),
                proofs,
            })
            .collect()
    }

    /// The last work given to a device that nobody has seen finish, most recent first. If it has none,
    /// then that of all others: a fault in a layered runtime's work is announced by the one beneath.
    pub fn pending(&self, device: DeviceId, most: usize) -> Vec<Operation> {
        self.pending
            .work_of(self.is_busy(device).then_some(device))
            .take(most)
            .map(|work| self.operation(work))
            .collect()
    }
}
