//! When canaries are written and read, and by whom.
//!
//! ```text
//! Absent -> Due -> Writing -> Armed
//! ```
//!
//! Copies are checked as they are made, so in memory that is not exposed only a kernel can write
//! where it should not. Two savings follow, and neither can change a verdict:
//!
//! - While no kernel is running, a canary stays due. The next launch has all of them written.
//! - A canary that was intact with no kernel running is not read again before the next launch.

use smallvec::SmallVec;

use crate::buffer::Canary;
use crate::{Block, Buffer, BufferRef, Placement, Shadow, Span, Zone};

/// How many buffers are claimed for one write.
const BATCH: usize = 256;

/// In order of address.
pub type Zones = SmallVec<[(Zone, Span); 3]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    /// The canaries that are due.
    Write,
    /// Those that are armed.
    Read,
    /// Those that are armed, as a context or the process ends. Then even live buffers that migrate are read.
    LastRead,
}

/// The right of one thread to a block, which stays allocated until [`Shadow::finish`].
#[derive(Clone, Debug)]
pub struct Claim {
    pub buffer: BufferRef,
    pub block: Block,
    pub zones: Zones,
    pub migrates: bool,
    job: Job,
    epoch: u64,
    /// No kernel was running when it was made.
    quiet: bool,
    /// No pending work had been given the buffer.
    unused: bool,
    /// Launches are waiting for it.
    holds_launches: bool,
}

/// What came of a [`Claim`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The zones were written, or read and found intact.
    Intact,
    /// They were damaged, and have been written again.
    Mended,
    /// The block is as it was.
    Untouched,
    /// The zones no longer hold the canary.
    Lost,
}

/// What a launch has to do next.
#[derive(Debug)]
pub enum LaunchBarrier {
    Go,
    /// Write these, and ask again.
    Write(Vec<Claim>),
    /// Another thread is at work on a canary that is due. Ask again.
    Wait,
}

pub(super) struct Launches {
    /// One more than the number that have begun.
    epoch: u64,
    /// Those that have begun, and are not pending work yet.
    under_way: usize,
    /// The buffers whose canaries wait for the next one.
    due: Vec<BufferRef>,
    /// How many of those have been claimed, and are not written yet.
    writing: usize,
    /// The buffers that a kernel has had since they were last read.
    launched: Vec<BufferRef>,
}

impl Default for Launches {
    fn default() -> Self {
        Self {
            epoch: 1,
            under_way: 0,
            due: Vec::new(),
            writing: 0,
            launched: Vec::new(),
        }
    }
}

impl Shadow {
    /// Comes before a step that [needs canaries](crate::Step::needs_canaries) is submitted, which
    /// must then wait for [`LaunchBarrier::Go`].
    pub fn begin_launch(&mut self) {
        self.launches.epoch += 1;
        self.launches.under_way += 1;
    }

    /// The launch is pending work now, or has failed.
    pub fn end_launch(&mut self) {
        // In a child that a signal handler forked during a launch, the count began anew.
        self.launches.under_way = self.launches.under_way.saturating_sub(1);
    }

    #[inline]
    pub fn launch_barrier(&mut self) -> LaunchBarrier {
        while !self.launches.due.is_empty() {
            let rest = self.launches.due.len().saturating_sub(BATCH);
            let batch = self.launches.due[rest..].to_vec();
            let Some(mut claims) = self.claim(&batch, Job::Write) else {
                return LaunchBarrier::Wait;
            };
            self.launches.due.truncate(rest);
            if !claims.is_empty() {
                claims
                    .iter_mut()
                    .for_each(|claim| claim.holds_launches = true);
                self.launches.writing += claims.len();
                return LaunchBarrier::Write(claims);
            }
        }
        if self.launches.writing == 0 {
            LaunchBarrier::Go
        } else {
            LaunchBarrier::Wait
        }
    }

    fn is_quiet(&self) -> bool {
        self.launches.under_way == 0 && !self.pending.has_kernels()
    }

    /// Makes the redzones of a new buffer due, unless it has them. Returns whether the caller must
    /// write them before its call returns.
    #[must_use]
    pub fn arm(&mut self, buffer: BufferRef) -> bool {
        let is_due =
            |record: &&mut Buffer| record.placement != Placement::PLAIN && !record.is_armed();
        let Some(record) = self.get_mut(buffer).filter(is_due) else {
            return false;
        };
        record.redzones = Canary::Due;
        !self.put_off(buffer)
    }

    /// For a buffer that is live again. A launch passes over the redzones of one that is being released.
    pub(crate) fn resume_arming(&mut self, buffer: BufferRef) {
        if self[buffer].redzones == Canary::Due {
            self.launches.due.push(buffer);
        }
    }

    /// Makes the poison of a freed buffer due, which no work may still be using. Returns whether the
    /// caller must write it before its call returns.
    #[must_use]
    pub(crate) fn poison(&mut self, buffer: BufferRef) -> bool {
        self.make_poison_due(buffer) && !self.put_off(buffer)
    }

    /// Makes the poison of a buffer due once a wait has covered its free. Other threads may have made
    /// that wait too, so no launch may pass from this moment on.
    pub(crate) fn poison_before_any_launch(&mut self, buffer: BufferRef) {
        if self.make_poison_due(buffer) {
            self.launches.due.push(buffer);
        }
    }

    fn make_poison_due(&mut self, buffer: BufferRef) -> bool {
        let record = &self[buffer];
        let wanted = record.redzones != Canary::Absent
            && record.poison == Canary::Absent
            && record.busy_until().is_none()
            && self.poison_of(record).len > 0
            && self.may_quarantine(record);
        if wanted {
            self[buffer].poison = Canary::Due;
        }
        wanted
    }

    /// Leaves what is due in a buffer to the next launch, if nothing could write to it sooner.
    fn put_off(&mut self, buffer: BufferRef) -> bool {
        let can_wait = !self[buffer].exposed && self.is_quiet();
        if can_wait {
            let mut due = std::mem::take(&mut self.launches.due);
            self.push_pruned(&mut due, buffer, |record| record.phase().is_allocated());
            self.launches.due = due;
        }
        can_wait
    }

    /// A stream of the program's is writing the redzones of a new buffer, in its own order.
    pub fn armed_in_order(&mut self, buffer: BufferRef) {
        if let Some(record) = self.get_mut(buffer) {
            record.redzones = Canary::Armed;
        }
    }

    /// A stream of the program's is writing the poison of a freed buffer, in its own order.
    pub fn poisoned_in_order(&mut self, buffer: BufferRef) {
        if let Some(record) = self.get_mut(buffer) {
            record.poison = Canary::Armed;
        }
    }

    /// Whether a freed buffer has poison that does not yet go on to its end.
    pub fn is_poisoned_in_part(&self, buffer: BufferRef) -> bool {
        self.get(buffer).is_some_and(|record| {
            record.phase().is_held() && record.poison != Canary::Absent && !record.suspect
        })
    }

    /// Extends such poison before the next launch. What was there must have been verified.
    pub fn poison_whole(&mut self, buffer: BufferRef) {
        if self.is_poisoned_in_part(buffer) {
            let record = &mut self[buffer];
            (record.suspect, record.poison) = (true, Canary::Due);
            self.launches.due.push(buffer);
            // It becomes the newest in quarantine, so that it is verified again, and late enough.
            if self.dequeue(buffer) {
                self.requeue(buffer);
            }
        }
    }

    /// A stream of the program's is writing the rest of the poison, in its own order.
    pub fn poisoned_whole_in_order(&mut self, buffer: BufferRef) {
        if let Some(record) = self.get_mut(buffer) {
            record.suspect = true;
        }
    }

    /// The start of a buffer, in whole words so that one fill does it; or all of a suspect.
    pub fn poison_of(&self, record: &Buffer) -> Span {
        match record.suspect {
            true => record.user,
            false => Span::new(
                record.user.start,
                record.user.len.min(self.limits.poison) & !3,
            ),
        }
    }

    /// The zones of a buffer that `job` is about.
    pub fn zones(&self, record: &Buffer, job: Job) -> Zones {
        let wanted = match job {
            Job::Write => Canary::Due,
            Job::Read | Job::LastRead => Canary::Armed,
        };
        let mut zones = Zones::new();
        if record.redzones == wanted {
            zones.extend(record.redzones());
        }
        if record.poison == wanted && (job == Job::Write || !record.misused) {
            let after_front = zones.iter().filter(|zone| zone.0 == Zone::Front).count();
            zones.insert(after_front, (Zone::Freed, self.poison_of(record)));
        }
        zones
    }

    /// Whether a thread is at work on the block, so that it may not be released yet.
    pub fn is_claimed(&self, buffer: BufferRef) -> bool {
        self.get(buffer)
            .is_some_and(|record| record.claimed && !self.is_inherited(record))
    }

    /// Claims those of the buffers on which there is something to do. `None`, and no claim at all,
    /// if another thread has one of them: so no thread ever waits while it holds a claim.
    pub fn claim(&mut self, buffers: &[BufferRef], job: Job) -> Option<Vec<Claim>> {
        if buffers.iter().any(|&buffer| self.is_claimed(buffer)) {
            return None;
        }
        Some(
            buffers
                .iter()
                .filter_map(|&buffer| self.claim_one(buffer, job))
                .collect(),
        )
    }

    fn claim_one(&mut self, buffer: BufferRef, job: Job) -> Option<Claim> {
        let epoch = self.launches.epoch;
        let record = self
            .get(buffer)
            .filter(|record| record.phase().is_allocated() && record.busy_until().is_none())
            .filter(|record| !record.claimed && !self.is_inherited(record))?;
        let is_known = job != Job::Write && !record.exposed && record.intact_in == epoch;
        if is_known || (job == Job::Read && record.migrates && record.phase().is_live()) {
            return None;
        }
        let zones = Some(self.zones(record, job)).filter(|zones| !zones.is_empty())?;
        let unused =
            record.launched && self.launches.under_way == 0 && !self.pending.is_used(buffer);
        let quiet = self.is_quiet();
        let record = &mut self[buffer];
        record.claimed = true;
        if job == Job::Write {
            record.change_canaries(Canary::Due, Canary::Writing);
        }
        let block = record.as_block();
        Some(Claim {
            buffer,
            block,
            zones,
            migrates: record.migrates,
            job,
            epoch,
            quiet,
            unused,
            holds_launches: false,
        })
    }

    /// Gives a claim up.
    pub fn finish(&mut self, claim: &Claim, outcome: Outcome) {
        let writing = &mut self.launches.writing;
        *writing = writing.saturating_sub(claim.holds_launches.into());
        let no_launch_since = claim.epoch == self.launches.epoch;
        // The runtime may have ended the block behind devsan's back, and given out its address.
        let Some(record) = self.get_mut(claim.buffer) else {
            return;
        };
        debug_assert!(record.claimed);
        record.claimed = false;
        match (claim.job, outcome) {
            (Job::Write, Outcome::Intact) => record.change_canaries(Canary::Writing, Canary::Armed),
            (Job::Write, _) => record.change_canaries(Canary::Writing, Canary::Absent),
            (_, Outcome::Untouched) => {}
            (_, Outcome::Lost) => record.change_canaries(Canary::Armed, Canary::Absent),
            (_, Outcome::Intact | Outcome::Mended) => {
                record.intact_in = if claim.quiet { claim.epoch } else { 0 };
                record.launched &= !(claim.unused && no_launch_since);
            }
        }
        if matches!(outcome, Outcome::Mended | Outcome::Lost) {
            record.class = None;
        }
    }

    /// Notes that a kernel has been given a buffer that none had since it was last read.
    pub(super) fn note_launched(&mut self, buffer: BufferRef) {
        let mut launched = std::mem::take(&mut self.launches.launched);
        self.push_pruned(&mut launched, buffer, Buffer::is_launched);
        self.launches.launched = launched;
    }

    /// The buffers that a kernel has had since they were last read.
    pub fn launched(&mut self) -> Vec<BufferRef> {
        let mut launched = std::mem::take(&mut self.launches.launched);
        self.prune(&mut launched, Buffer::is_launched);
        self.launches.launched.clone_from(&launched);
        launched
    }

    /// Before `list` has to grow, it loses what is no longer `wanted`.
    pub(crate) fn push_pruned(
        &self,
        list: &mut Vec<BufferRef>,
        buffer: BufferRef,
        wanted: fn(&Buffer) -> bool,
    ) {
        if list.len() == list.capacity() {
            self.prune(list, wanted);
            list.reserve(list.len());
        }
        list.push(buffer);
    }

    fn prune(&self, list: &mut Vec<BufferRef>, wanted: fn(&Buffer) -> bool) {
        list.retain(|&buffer| self.get(buffer).is_some_and(wanted));
        // The list is made of long runs, which only the stable sort takes advantage of.
        list.sort();
        list.dedup();
    }
}

impl Buffer {
    fn is_launched(&self) -> bool {
        self.launched && self.phase().is_allocated()
    }

    fn change_canaries(&mut self, from: Canary, to: Canary) {
        for canary in [&mut self.redzones, &mut self.poison] {
            if *canary == from {
                *canary = to;
            }
        }
    }
}
