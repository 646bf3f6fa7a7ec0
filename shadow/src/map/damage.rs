//! What damaged canaries mean: how many writes there were, whose they were, and who made them.

use crate::buffer::Launch;
use crate::index::Tier;
use crate::{
    Buffer, BufferRef, Damage, Finding, Operation, Problem, Reach, ScopeId, Shadow, Site, Span,
    Work, Zone,
};

/// A write that ends this close to the edge of a zone is taken to have crossed it. It need not
/// change every byte, and may leave gaps.
const NEAR: u64 = 64;
/// The widest gap that a driver's alignment leaves between two blocks that are neighbours.
const GAP: u64 = 2 << 20;

/// One zone that no longer holds its canary.
#[derive(Clone, Debug)]
pub struct Corruption {
    pub buffer: BufferRef,
    /// A copy, as the block may have gone back to its driver before its zones are looked at.
    pub record: Buffer,
    pub zone: Zone,
    pub span: Span,
    pub damage: Damage,
}

impl Corruption {
    fn is_near(&self, distance: u64) -> bool {
        distance <= NEAR.min(self.span.len / 4)
    }

    fn reaches_start(&self) -> bool {
        self.is_near(self.damage.span.start - self.span.start)
    }

    fn reaches_end(&self) -> bool {
        self.is_near(self.span.last() - self.damage.span.last())
    }

    fn fills(&self, zone: Zone) -> bool {
        self.zone == zone && self.reaches_start() && self.reaches_end()
    }

    fn leaves_block_upwards(&self) -> bool {
        self.zone == Zone::Back && self.reaches_end()
    }

    fn leaves_block_downwards(&self) -> bool {
        let has_front = self.record.redzones().any(|(zone, _)| zone == Zone::Front);
        (self.zone == Zone::Front || !has_front) && self.reaches_start()
    }
}

/// One stray write.
#[derive(Debug)]
pub struct StrayWrite {
    pub finding: Finding,
    /// The buffer that the write was meant for.
    pub buffer: BufferRef,
    /// The scope of the last kernel that could have done it, if `by_launch`. Else that of the free.
    pub scope: Option<ScopeId>,
    pub by_launch: bool,
}

impl Shadow {
    /// Up to `most` blocks in a row on each side that a write may have run on into, or come from.
    pub fn neighbours(
        &self,
        corruption: &Corruption,
        most: usize,
        wanted: impl Fn(&BufferRef) -> bool,
    ) -> Vec<BufferRef> {
        let row = |upwards| {
            let first = self.neighbour(corruption.record.block, upwards);
            let next = move |&buffer: &BufferRef| self.neighbour(self[buffer].block, upwards);
            std::iter::successors(first, next)
                .take(most)
                .take_while(&wanted)
        };
        let sides = [
            (corruption.leaves_block_downwards(), false),
            (corruption.leaves_block_upwards(), true),
        ];
        sides
            .into_iter()
            .filter(|side| side.0)
            .flat_map(|side| row(side.1))
            .collect()
    }

    fn neighbour(&self, block: Span, upwards: bool) -> Option<BufferRef> {
        let window = match upwards {
            true => Span::new(block.last().checked_add(1)?, GAP),
            false => Span::new(block.start.saturating_sub(GAP), block.start.min(GAP)),
        };
        let nearby = self.index.overlapping(Tier::Block, window).into_iter();
        let mut nearby = nearby.filter(|&buffer| self[buffer].phase().is_allocated());
        if upwards {
            nearby.next()
        } else {
            nearby.next_back()
        }
    }

    /// Whether one write runs from `lower` into `upper`.
    fn joins(&self, lower: &Corruption, upper: &Corruption) -> bool {
        if lower.buffer == upper.buffer {
            // An underflow and an overflow of a few bytes each also touch both ends of a buffer.
            let passes = lower.fills(lower.zone) || upper.fills(upper.zone);
            return passes && lower.reaches_end() && upper.reaches_start();
        }
        let gap = upper
            .record
            .block
            .start
            .wrapping_sub(lower.record.block.last());
        let is_between = |other: BufferRef| self[other].block.start < upper.record.block.start;
        lower.leaves_block_upwards()
            && upper.leaves_block_downwards()
            && gap <= GAP
            && !self
                .neighbour(lower.record.block, true)
                .is_some_and(is_between)
    }

    /// Tells the writes apart. `suspects` are the kernels that have finished since the canaries
    /// were last read, oldest first, where all of those are known. `seen_at` is the call that looked.
    pub fn explain(
        &self,
        mut corruptions: Vec<Corruption>,
        suspects: &[&Work],
        seen_at: Option<Site>,
    ) -> Vec<StrayWrite> {
        corruptions.sort_by_key(|corruption| corruption.span.start);
        let mut strays = Vec::new();
        for run in corruptions.chunk_by(|lower, upper| self.joins(lower, upper)) {
            let (long, rest) = split(run);
            let alone = rest.iter().map(|corruption| vec![corruption]);
            let writes = alone.chain(Some(long).filter(|long| !long.is_empty()));
            strays.extend(writes.map(|write| self.stray(&write, suspects, seen_at)));
        }
        strays
    }

    /// `write` starts at the buffer that it was meant for.
    fn stray(
        &self,
        write: &[&Corruption],
        suspects: &[&Work],
        seen_at: Option<Site>,
    ) -> StrayWrite {
        let (origin, farthest) = (write[0], write[write.len() - 1]);
        let Corruption {
            buffer,
            ref record,
            zone,
            ..
        } = *origin;
        let (kernels, certain) = self.culprits(origin, suspects);

        let mut others = write.chunk_by(|a, b| a.buffer == b.buffer).skip(1);
        let reach = match others.next() {
            Some(next) => {
                let near_side = if zone == Zone::Back {
                    Zone::Front
                } else {
                    Zone::Back
                };
                let entered = next
                    .iter()
                    .any(|corruption| corruption.zone != near_side || corruption.fills(near_side));
                Reach::Neighbour {
                    buffer: next[0].record.describe(),
                    entered,
                    more: others.count(),
                }
            }
            None if zone == Zone::Front && origin.reaches_start() => Reach::Beyond,
            None if zone == Zone::Back && origin.reaches_end() => Reach::Beyond,
            None => Reach::Contained,
        };
        let (lowest, highest) = if zone == Zone::Front {
            (farthest, origin)
        } else {
            (origin, farthest)
        };
        let start = lowest.damage.span.start;
        let damage = Damage {
            span: Span::new(start, highest.damage.span.last() - start + 1),
            bytes: lowest.damage.bytes.clone(),
        };
        let site = match certain {
            true => Some(kernels[0].site),
            // The record of a freed buffer names the free already.
            false => seen_at.filter(|_| record.phase().is_live()),
        };
        let is_named = |launch: &Launch| kernels.iter().any(|work| work.site.stack == launch.stack);
        let first = record
            .first_launch
            .own()
            .filter(|launch| suspects.is_empty() && !is_named(launch));
        let problem = Problem::Written {
            first: first.map(|launch| self.past_launch(launch).into()),
            zone,
            damage,
            reach,
            kernels,
            certain,
        };
        let scope = match record.launched {
            true => record.launch_scope,
            false => record.owner.scope().filter(|_| !record.phase().is_live()),
        };
        StrayWrite {
            finding: Finding {
                problem,
                address: start,
                site,
                buffer: Some(record.describe()),
            },
            buffer,
            scope,
            by_launch: record.launched,
        }
    }

    /// The kernels that had the buffer, most recent first, and whether it is certainly the first.
    fn culprits(&self, corruption: &Corruption, suspects: &[&Work]) -> (Vec<Operation>, bool) {
        // Work that may still be running could have done it too.
        let running = self.pending.work_of(None).filter(|_| !suspects.is_empty());
        let kernels: Vec<_> = running
            .chain(suspects.iter().rev().copied())
            .filter(|work| work.kernel.is_some() && work.may_reach(corruption.buffer))
            .take(corruption.record.launches.len())
            .map(|work| Operation {
                buffers: Vec::new(),
                ..self.operation(work)
            })
            .collect();
        if !kernels.is_empty() {
            let certain = kernels.len() == 1 && self.pending.is_complete();
            return (kernels, certain);
        }
        let past = corruption.record.launches.into_iter().flatten();
        (past.map(|launch| self.past_launch(launch)).collect(), false)
    }

    /// The first kernel of the program's own to have had a buffer and the last few of any, most recent first.
    pub fn kernels_of(&self, record: &Buffer) -> Vec<Operation> {
        let launches = record
            .launches
            .into_iter()
            .chain([record.first_launch.own()]);
        launches
            .flatten()
            .map(|launch| self.past_launch(launch))
            .collect()
    }

    fn past_launch(&self, Launch { kernel, stack }: Launch) -> Operation {
        Operation {
            site: Site {
                call: &"",
                stack,
                thread: 0,
            },
            kernel: Some(self.kernel_name(kernel)),
            buffers: Vec::new(),
        }
    }
}

/// Of corruptions that join, the one write that crosses from block to block, from its buffer outwards;
/// and those that are writes of their own.
fn split(run: &[Corruption]) -> (Vec<&Corruption>, &[Corruption]) {
    let (first, last) = (&run[0], &run[run.len() - 1]);
    let overflow = run
        .iter()
        .position(|corruption| corruption.fills(Zone::Back) && corruption.buffer != last.buffer);
    let underflow = run
        .iter()
        .rposition(|corruption| corruption.fills(Zone::Front) && corruption.buffer != first.buffer);
    // A write that covers the whole gap between two buffers could have gone either way.
    let goes_down = |up: usize, down: usize| {
        let ends_below = first.zone == Zone::Back && !first.reaches_start();
        ends_below || run[down].record.launched && !run[up].record.launched
    };
    match (overflow, underflow) {
        (up, Some(down)) if up.is_none_or(|up| goes_down(up, down)) => {
            (run[..=down].iter().rev().collect(), &run[down + 1..])
        }
        (Some(up), _) => (run[up..].iter().collect(), &run[..up]),
        (None, _) => (Vec::new(), run),
    }
}
