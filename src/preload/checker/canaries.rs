//! Writing canaries and reading them back, a batch at a time.

use std::sync::atomic::Ordering::Relaxed;

use devsan_shadow::{
    BufferRef, Claim, Corruption, Damage, Job, LaunchBarrier, Memory, Outcome, Pattern, ScopeId,
    Site, Span, StrayWrite, Zone,
};

use super::device::{Attached, whereabouts};
use super::{Call, Checker};
use crate::sys::Backoff;

/// How many buffers are claimed at a time.
const BATCH: usize = 256;
/// Bounds the host memory of one read-back.
const BATCH_BYTES: u64 = 4 << 20;

/// Why canaries are being read.
#[derive(Clone, Copy, Default)]
pub(super) struct Reason {
    /// The call that is looking.
    pub seen_at: Option<Site>,
    /// The scope that asks about these very buffers. It is charged for damage that no launch
    /// accounts for. A scope in which buffers merely happen to be read is never charged.
    pub asker: Option<ScopeId>,
    /// A wait has retired kernels, and all that ran since the last read are among the suspects.
    pub has_suspects: bool,
    /// Their context or the process is ending.
    pub is_last: bool,
}

impl Reason {
    pub fn asked_by(call: &Call) -> Self {
        Self {
            seen_at: Some(call.site()),
            asker: call.scope(),
            ..Self::default()
        }
    }

    fn job(self) -> Job {
        if self.is_last {
            Job::LastRead
        } else {
            Job::Read
        }
    }
}

/// Claims, each with what has come of it. They are given up even in a panic, as other threads wait
/// for that.
struct Claims<'a> {
    checker: &'a Checker,
    held: Vec<(Claim, Outcome)>,
}

impl Drop for Claims<'_> {
    fn drop(&mut self) {
        if !self.held.is_empty() {
            let shadow = &mut self.checker.state().shadow;
            self.held
                .iter()
                .for_each(|(claim, outcome)| shadow.finish(claim, *outcome));
        }
    }
}

impl<'a> Claims<'a> {
    fn new(checker: &'a Checker, claims: Vec<Claim>) -> Self {
        let locate = |mut claim: Claim| {
            claim.block.memory = whereabouts(claim.block.span, claim.block.memory, claim.migrates);
            (claim, Outcome::Untouched)
        };
        let held = claims.into_iter().map(locate).collect();
        Self { checker, held }
    }

    /// Waits for any other thread that has one of the buffers. It may have read too early.
    fn take(checker: &'a Checker, buffers: &[BufferRef], job: Job) -> Self {
        let mut backoff = Backoff::default();
        loop {
            let claims = checker.state().shadow.claim(buffers, job);
            match claims {
                Some(claims) => return Self::new(checker, claims),
                None if checker.has_panicked() => return Self::new(checker, Vec::new()),
                None => backoff.pause(),
            }
        }
    }

    /// Hands those that can be touched now to `work`, in batches of one device and kind of memory.
    fn each_batch(&mut self, mut work: impl FnMut(&Attached, Memory, &mut [(Claim, Outcome)])) {
        let checker = self.checker;
        let place =
            |(claim, _): &(Claim, _)| (claim.block.device, claim.block.memory == Memory::Host);
        self.held.sort_by_key(place);
        for group in self.held.chunk_by_mut(|a, b| place(a) == place(b)) {
            let (device, memory) = (group[0].0.block.device, group[0].0.block.memory);
            let Some(attached) = checker
                .attached(device)
                .filter(|attached| checker.has_canaries(attached, memory))
            else {
                continue;
            };
            attached.enter(|| {
                let mut bytes = 0;
                let ends_batch = |claim: &(Claim, _)| {
                    bytes += claim.0.zones.iter().map(|zone| zone.1.len).sum::<u64>();
                    bytes >= BATCH_BYTES && std::mem::take(&mut bytes) > 0
                };
                group
                    .split_inclusive_mut(ends_batch)
                    .for_each(|batch| work(&attached, memory, batch));
            });
        }
    }

    fn write(mut self) {
        let checker = self.checker;
        self.each_batch(|attached, memory, batch| {
            let spans: Vec<_> = batch
                .iter()
                .flat_map(|held| &held.0.zones)
                .map(|zone| zone.1)
                .collect();
            // SAFETY: the blocks are claimed, and the zones are redzones or freed.
            if unsafe { checker.fill_on(attached, memory, &spans, Pattern::CANARY) } {
                batch.iter_mut().for_each(|held| held.1 = Outcome::Intact);
            }
        });
    }

    /// The claims whose zones are damaged stay [`Outcome::Untouched`].
    fn read(&mut self) -> Vec<Corruption> {
        let (checker, mut damaged) = (self.checker, Vec::new());
        self.each_batch(|attached, memory, batch| {
            let claims: Vec<_> = batch.iter().map(|held| &held.0).collect();
            // SAFETY: the blocks are claimed, and this is inside the gate.
            let Some(found) = (unsafe { checker.damage_in(attached, memory, &claims) }) else {
                return;
            };
            for held in batch
                .iter_mut()
                .filter(|held| found.iter().all(|hit| hit.0 != held.0.buffer))
            {
                held.1 = Outcome::Intact;
            }
            damaged.extend(found);
        });
        let corruption = |(buffer, (zone, span), damage)| {
            let record = checker.state().shadow.get(buffer)?.clone();
            Some(Corruption {
                buffer,
                record,
                zone,
                span,
                damage,
            })
        };
        damaged.into_iter().filter_map(corruption).collect()
    }

    /// Writes the damaged zones again, so that this write is reported once and the next one too.
    fn mend(&mut self, corruptions: &[Corruption]) {
        let checker = self.checker;
        self.each_batch(|attached, memory, batch| {
            for (claim, outcome) in batch.iter_mut().filter(|held| held.1 == Outcome::Untouched) {
                let own = corruptions
                    .iter()
                    .filter(|corruption| corruption.buffer == claim.buffer);
                let spans: Vec<_> = own.map(|corruption| corruption.span).collect();
                if !spans.is_empty() {
                    // SAFETY: the block is claimed, and the zones are redzones or freed.
                    let mended =
                        unsafe { checker.fill_on(attached, memory, &spans, Pattern::CANARY) };
                    *outcome = if mended {
                        Outcome::Mended
                    } else {
                        Outcome::Lost
                    };
                }
            }
        });
    }
}

impl Checker {
    /// Writes what is due in these buffers.
    pub(super) fn write_canaries(&self, buffers: &[BufferRef]) {
        if !buffers.is_empty() {
            Claims::take(self, buffers, Job::Write).write();
        }
    }

    /// Returns once no canary is due, and none that was is still being written by another thread.
    pub(super) fn pass_barrier(&self, mut barrier: LaunchBarrier) {
        let mut backoff = Backoff::default();
        loop {
            match barrier {
                LaunchBarrier::Go => return,
                LaunchBarrier::Wait if self.has_panicked() => return,
                LaunchBarrier::Write(claims) => Claims::new(self, claims).write(),
                LaunchBarrier::Wait => backoff.pause(),
            }
            barrier = self.state().shadow.launch_barrier();
        }
    }

    /// Reads every canary now. Returns the number of findings.
    pub fn verify_all(&self, call: &Call) -> usize {
        let buffers = self.state().shadow.own(None);
        self.catch_up(&buffers) + self.verify(&buffers, Reason::asked_by(call))
    }

    /// Grows while canaries are being read, which tells a slow device from a thread that is stuck.
    pub fn batches_verified(&self) -> u64 {
        self.batches_verified.load(Relaxed)
    }

    /// Reads the canaries of these buffers. Returns the number of findings.
    pub(super) fn verify(&self, buffers: &[BufferRef], reason: Reason) -> usize {
        let mut damaged = Vec::new();
        for batch in buffers.chunks(BATCH) {
            let corruptions = Claims::take(self, batch, reason.job()).read();
            damaged.extend(corruptions.iter().map(|corruption| corruption.buffer));
            self.batches_verified.fetch_add(1, Relaxed);
        }
        if damaged.is_empty() {
            0
        } else {
            self.investigate(damaged, Vec::new(), reason)
        }
    }

    /// Reports the damage to `buffers`, and that which is `known` from saved redzones. One long
    /// write may have crossed several blocks, so their neighbours are read with them.
    #[cold]
    pub(super) fn investigate(
        &self,
        buffers: Vec<BufferRef>,
        known: Vec<Corruption>,
        reason: Reason,
    ) -> usize {
        let mut wanted: Vec<_> = known
            .iter()
            .map(|corruption| corruption.buffer)
            .chain(buffers.clone())
            .collect();
        let (mut claims, corruptions) = loop {
            wanted.sort_unstable();
            wanted.dedup();
            let mut claims = Claims::take(self, &wanted, reason.job());
            let corruptions = [known.clone(), claims.read()].concat();
            let state = self.state();
            let is_unread = |buffer: &BufferRef| wanted.binary_search(buffer).is_err();
            // Each round reaches twice as far, so that a write across a whole pool takes few.
            let further = corruptions.iter().flat_map(|corruption| {
                state.shadow.neighbours(corruption, wanted.len(), is_unread)
            });
            let further: Vec<_> = further.collect();
            drop(state);
            if further.is_empty() {
                break (claims, corruptions);
            }
            wanted.extend(further);
        };
        claims.mend(&corruptions);
        let strays = {
            let state = self.state();
            let suspects = state
                .retired_kernels
                .iter()
                .flat_map(|kernels| kernels.iter());
            let suspects: Vec<_> = suspects.filter(|_| reason.has_suspects).collect();
            state.shadow.explain(corruptions, &suspects, reason.seen_at)
        };
        // Still under the claims: a free of one of these buffers must not return before the report.
        let report = |stray: StrayWrite| {
            let is_askers = !stray.by_launch && buffers.contains(&stray.buffer);
            let scope = reason.asker.filter(|_| is_askers).or(stray.scope);
            self.report_stray(stray, scope)
        };
        self.judge_all_launches() + strays.into_iter().map(report).sum::<usize>()
    }

    /// The zones that are damaged. `None` if they cannot be read.
    ///
    /// # Safety
    /// The claims must be held, and the caller must be inside the gate.
    unsafe fn damage_in(
        &self,
        attached: &Attached,
        memory: Memory,
        claims: &[&Claim],
    ) -> Option<Vec<Damaged>> {
        let zones = || {
            claims
                .iter()
                .flat_map(|claim| claim.zones.iter().map(|&zone| (claim.buffer, zone)))
        };
        let exact: Vec<_> = zones().map(|(_, (_, span))| span).collect();
        // SAFETY: the caller's promise.
        if memory != Memory::Host && unsafe { attached.device.surely_intact(&exact) } {
            return Some(Vec::new());
        }
        // The zones of a small freed buffer touch, but for its odd bytes, and make one read.
        let (mut reads, mut offsets, mut total) = (Vec::<Span>::new(), Vec::new(), 0);
        for claim in claims {
            let first_read = reads.len();
            for &(_, span) in &claim.zones {
                match reads[first_read..].last_mut() {
                    Some(read) if span.start - read.last() <= 4 => {
                        total += span.start - read.last() - 1;
                        read.len = span.start - read.start + span.len;
                    }
                    _ => reads.push(span),
                }
                offsets.push(total as usize);
                total += span.len;
            }
        }
        let mut bytes = vec![0; total as usize];
        // SAFETY: the caller's promise, as each read lies in one block.
        unsafe { self.read_on(attached, memory, &reads, &mut bytes) }.then(|| {
            let damaged = |((buffer, zone @ (_, span)), at): ((_, (_, Span)), usize)| {
                Some((
                    buffer,
                    zone,
                    Damage::find(span.start, &bytes[at..][..span.len as usize])?,
                ))
            };
            zones().zip(offsets).filter_map(damaged).collect()
        })
    }
}

type Damaged = (BufferRef, (Zone, Span), Damage);
