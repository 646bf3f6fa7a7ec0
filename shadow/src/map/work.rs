//! Work and the buffers it uses: submitted, waited for, and asked about at a free.

use std::num::NonZeroU32;
use std::sync::Arc;

use hashbrown::HashMap;

use crate::buffer::{FirstLaunch, Launch};
use crate::index::Tier;
use crate::pending::LastWork;
use crate::{
    BufferRef, BusyLane, DeviceId, KernelId, Lane, Marker, Operation, Origin, Retired, Role,
    RuntimeId, ScopeId, Shadow, Step, Time, Use, User, Work,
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
    /// If any of these has been reached, it is finished, whatever the others say.
    pub ends: Vec<Marker>,
    /// The host cannot have waited for it unseen.
    pub unwaited: bool,
}

impl Shadow {
    /// The error is the last name, which stands for all that there is no room for.
    pub fn kernel(&mut self, name: &str) -> Result<KernelId, KernelId> {
        let Names { ids, names } = &mut self.kernels;
        let fits = names.len() < MOST_NAMES || ids.contains_key(name);
        let name = if fits {
            name
        } else {
            "<one of too many kernels to name>"
        };
        let id = ids.get(name).copied().unwrap_or_else(|| {
            let id = KernelId(NonZeroU32::MIN.saturating_add(names.len() as u32));
            let name = Arc::<str>::from(name);
            names.push(name.clone());
            ids.insert(name, id);
            id
        });
        if fits { Ok(id) } else { Err(id) }
    }

    pub fn kernel_name(&self, kernel: KernelId) -> String {
        self.kernels.names[kernel.0.get() as usize - 1].to_string()
    }

    pub(super) fn operation(&self, work: &Work) -> Operation {
        let described = |used: &Use| Some((used.role, self.get(used.buffer)?.describe()));
        Operation {
            site: work.site,
            kernel: work.kernel.map(|kernel| self.kernel_name(kernel.name)),
            buffers: work.uses.iter().filter_map(described).collect(),
        }
    }

    /// The time of the last step that was submitted.
    pub fn now(&self) -> Time {
        self.pending.now()
    }

    /// Adds steps to a lane of `device` or, with none, steps that only markers order.
    pub fn submit(
        &mut self,
        device: DeviceId,
        lane: Option<Lane>,
        steps: impl IntoIterator<Item = Step>,
        scope: Option<ScopeId>,
    ) {
        let mut log = None;
        self.last_scope = scope;
        for mut step in steps {
            if let Step::Work(work) = &mut step {
                self.note_stream_of(&work.uses, lane);
                self.note_launch(work, scope);
            }
            let log = *log.get_or_insert_with(|| self.pending.open(device, lane));
            self.pending.push(log, step);
        }
        self.compact();
    }

    /// The scope that submitted work last, which is the likeliest cause of a fault.
    pub fn last_scope(&self) -> Option<ScopeId> {
        self.last_scope
    }

    fn compact(&mut self) {
        let matters = |buffer: BufferRef| {
            let record = self.buffers[buffer.entry as usize].as_ref();
            record.is_some_and(|record| record.phase().is_allocated())
                && self.index.current(buffer.entry) == buffer
        };
        self.pending.compact(matters);
    }

    /// Whether there has been too much pending work to keep, since this was last asked.
    pub fn take_overflow(&mut self) -> bool {
        std::mem::take(&mut self.pending.overflowed)
    }

    /// Tells each buffer of a launch that the kernel had it. A kernel that is given a chunk can
    /// reach the redzones of the pool, so that buffer joins its uses.
    fn note_launch(
        &mut self,
        Work {
            site, kernel, uses, ..
        }: &mut Work,
        scope: Option<ScopeId>,
    ) {
        let Some(kernel) = kernel else { return };
        let launch = Launch {
            kernel: kernel.name,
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
            (record.launches, record.launch_scope) = ([Some(launch), first, second], scope);
            record.first_launch = match record.first_launch {
                FirstLaunch::Stock(_) if !kernel.is_stock => FirstLaunch::Own(launch),
                FirstLaunch::Stock(_) if first.is_none() => FirstLaunch::Stock(launch.stack),
                settled => settled,
            };
            let (origin, start) = (record.origin, record.user.start);
            if origin == Origin::Allocated && !std::mem::replace(&mut record.launched, true) {
                self.note_launched(buffer);
            } else if origin.is_pooled() {
                let pool = self.index.find(Tier::Block, start);
                let pool = pool.filter(|&pool| uses.iter().all(|used| used.buffer != pool));
                uses.extend(pool.map(|buffer| Use {
                    buffer,
                    role: Role::Indirect,
                }));
            }
            self.add_to_scope(scope, buffer);
        }
    }

    /// The host has seen `marker` reached, by a call that began at `began`.
    pub fn reached(&mut self, marker: Marker, began: Time, retired: &mut Retired) {
        self.pending.reached(marker, began, retired);
    }

    /// The host has waited for all that a device was given up to `began`.
    pub fn idle(&mut self, device: DeviceId, began: Time, retired: &mut Retired) {
        self.pending.idle(device, began, retired);
    }

    /// `marker` is being reset, reused or destroyed.
    pub fn forget_marker(&mut self, marker: Marker) {
        if let Marker::Idle(lane) = marker {
            self.homes.forget(lane);
        }
        self.pending.forget(marker);
        self.compact();
    }

    /// Whether `marker` stands for pending work. If so, the program has not destroyed it.
    pub fn is_pending(&self, marker: Marker) -> bool {
        self.pending.has(marker)
    }

    /// The events that pending work waits for, and that none signals.
    pub fn unrecorded_events(&self, runtime: RuntimeId) -> Vec<Marker> {
        let is_wanted = |marker: &Marker| matches!(marker, Marker::Event(id) if id.0 == runtime);
        self.pending.unsignalled().filter(is_wanted).collect()
    }

    /// The host will learn unseen when `marker` is reached.
    pub fn lose_sight_of(&mut self, marker: Marker) {
        self.pending.lose_sight_of(marker);
    }

    /// The markers that a lane may be waiting for, or `None` if it may be waiting for another thing.
    pub fn awaited_markers(&self, lane: Lane) -> Option<Vec<Marker>> {
        self.pending.awaited_markers(lane)
    }

    /// For each lane, the last work that certainly uses `buffer`.
    pub fn unfinished(&mut self, buffer: BufferRef) -> Vec<Unfinished> {
        self.pending.index();
        self.pending
            .last_work(buffer)
            .map(|pending| self.describe(pending))
            .collect()
    }

    /// Those of them that the next step of `lane` does not wait for. `common` is a lane that may wait
    /// for the others with no marker, and they for it.
    pub fn unordered(
        &mut self,
        buffer: BufferRef,
        lane: Lane,
        common: Option<Lane>,
    ) -> Vec<Unfinished> {
        if self.pending.is_alone(lane) {
            return Vec::new();
        }
        self.pending.index();
        let mut unordered = self.pending.unordered_work(buffer, lane);
        unordered.retain(|pending| pending.unwaited);
        // Each device has such a lane, and the order may pass through any of them.
        let is_common = |other: Lane| common.is_some_and(|common| common.handle == other.handle);
        if unordered.is_empty() || self.pending.lanes().chain([lane]).any(is_common) {
            return Vec::new();
        }
        unordered
            .into_iter()
            .map(|pending| self.describe(pending))
            .collect()
    }

    fn describe(&self, last: LastWork) -> Unfinished {
        Unfinished {
            device: last.device,
            operation: self.operation(last.work),
            proofs: last.proofs,
            ends: last.ends,
            unwaited: last.unwaited,
        }
    }

    /// Whether any pending work is known to have a block or an array in it, or may have one that has been forgotten.
    pub fn may_be_in_use(&self, block: BufferRef) -> bool {
        let has_it = |used: &Use| {
            self.get(used.buffer)
                .is_none_or(|record| self[block].block.contains(record.user.start))
        };
        self.pending
            .work_of(None)
            .any(|work| work.may_reach(block) || work.uses.iter().any(has_it))
    }

    /// Those with pending work.
    pub fn lanes(&self) -> Vec<Lane> {
        self.pending.lanes().collect()
    }

    /// Whether no other lane has pending work.
    pub fn is_alone(&self, lane: Lane) -> bool {
        self.pending.is_alone(lane)
    }

    /// Whether a lane has a step that can take long.
    pub fn is_occupied(&self, lane: Lane) -> bool {
        self.pending.is_occupied(lane)
    }

    /// None of the proofs of [`unfinished`](Self::unfinished) held.
    pub fn mark_complete(&mut self, buffer: BufferRef) {
        self.pending.drop_waits_before(buffer);
    }

    pub fn users(&mut self, buffer: BufferRef) -> Vec<User> {
        self.pending.users(buffer)
    }

    /// The lanes whose work a blocking release on `device` would wait for, and which either have steps
    /// from before `began` or may stall.
    pub fn lanes_beside(&self, device: DeviceId, began: Time) -> Vec<BusyLane> {
        let place_of = |device| Some(self.devices.get(&device)?.place);
        let is_beside = |other| {
            place_of(device)
                .zip(place_of(other))
                .is_some_and(|(own, other)| {
                    own.gpu == other.gpu && own.context.is_none_or(|_| own.context == other.context)
                })
        };
        self.pending.unfinished_lanes(is_beside, began).collect()
    }

    /// The last work given to a device that nobody has seen finish, most recent first. If it has none,
    /// then that of all others: a fault in a layered runtime's work is announced by the one beneath.
    pub fn pending(&self, device: DeviceId, most: usize) -> Vec<Operation> {
        let is_busy = self.pending.work_of(Some(device)).next().is_some();
        let all = || self.pending.work_of(is_busy.then_some(device));
        // Stream-ordered allocations and frees are work too, and would crowd out the kernels.
        let is_telling = |work: &&Work| {
            work.kernel.is_some() || work.uses.iter().any(|used| used.role != Role::Range)
        };
        let has_telling = all().any(|pending| is_telling(&pending));
        all()
            .filter(|pending| !has_telling || is_telling(pending))
            .take(most)
            .map(|work| self.operation(work))
            .collect()
    }

    /// The pending work that may have faulted. Where the runtime has named a `culprit`, that is its
    /// launches with those arguments, less the ones that a report could not tell apart.
    pub fn suspects_of_fault(
        &self,
        device: DeviceId,
        culprit: Option<&crate::Culprit>,
        most: usize,
    ) -> Vec<Operation> {
        let fits = |work: &&Work| {
            let (Some(culprit), Some(kernel)) = (culprit, work.kernel) else {
                return false;
            };
            let is_argument = |used: &Use| {
                let block = self.get(used.buffer).map(|record| record.block);
                block.is_none_or(|block| {
                    culprit
                        .arguments
                        .iter()
                        .any(|&argument| block.contains(argument))
                })
            };
            self.kernel_name(kernel.name) == culprit.kernel
                && (culprit.arguments.is_empty() || work.uses.iter().all(is_argument))
        };
        let mut launches: Vec<&Work> = Vec::new();
        for work in self.pending.work_of(Some(device)).filter(fits) {
            let is_alike =
                |other: &&Work| other.site.stack == work.site.stack && other.uses == work.uses;
            if launches.len() < most && !launches.iter().any(is_alike) {
                launches.push(work);
            }
        }
        if launches.is_empty() {
            return self.pending(device, most);
        }
        launches
            .into_iter()
            .map(|work| self.operation(work))
            .collect()
    }
}
