//! Poison that is put off while it could show nothing.
//!
//! With the pools off, a framework frees an array for nearly every kernel, and a fill for each costs a
//! fifth of a step. While one stream has all the work, and that is the framework's own kernels, the
//! freed blocks are only listed. Any other work has them poisoned first.

use devsan_shadow::{BufferRef, Lane, Pattern, Phase, Shadow, Step};

use super::{Stream, fill};
use crate::checker::{Checker, State};

#[derive(Default)]
pub(in crate::checker) struct Unpoisoned {
    /// The stream that freed them all.
    lane: Option<Lane>,
    /// Some may have left the quarantine since.
    blocks: Vec<BufferRef>,
}

impl Unpoisoned {
    /// Whether the blocks must be poisoned before `lane` is given these steps.
    #[inline]
    pub fn is_due_before(&self, lane: Option<Lane>, steps: &[Step]) -> bool {
        let is_harmless = |step: &Step| step.work().is_none_or(|work| work.is_stock());
        self.lane.is_some() && !(self.lane == lane && steps.iter().all(is_harmless))
    }

    pub fn may_join(&self, shadow: &Shadow, lane: Lane) -> bool {
        // No other thread could give a thread's own stream the fills.
        lane.thread == 0 && self.lane.is_none_or(|own| own == lane) && shadow.is_alone(lane)
    }
}

impl State {
    /// For a block that has just been quarantined.
    pub(super) fn put_off_poison(&mut self, lane: Lane, block: BufferRef) {
        let Unpoisoned { lane: own, blocks } = &mut self.unpoisoned;
        // Another thread has just begun a list for another stream. This block does without poison.
        if *own.get_or_insert(lane) != lane {
            return;
        }
        if blocks.len() == blocks.capacity() {
            blocks.retain(|&block| self.shadow.phase_of(block) == Some(Phase::Quarantined));
            blocks.reserve(blocks.len());
        }
        blocks.push(block);
    }
}

impl Checker {
    /// Has the stream that freed them poison the listed blocks, with one fence for them all.
    #[cold]
    pub fn poison_freed_arrays(&self) {
        let mut state = self.state();
        let Unpoisoned { lane, blocks } = std::mem::take(&mut state.unpoisoned);
        if let Some(lane) = lane {
            self.borrow_stream(state, lane, |stream| self.poison_in(stream, blocks));
        }
    }

    fn poison_in(&self, stream: &dyn Stream, mut blocks: Vec<BufferRef>) {
        let mut state = self.state();
        let own = state.timelines.identify(stream);
        // From the newest, which the quarantine finds at once.
        blocks.reverse();
        blocks.retain(|&block| {
            state.shadow.phase_of(block) == Some(Phase::Quarantined) && state.shadow.dequeue(block)
        });
        blocks.reverse();
        let plan = |&block: &BufferRef| {
            (
                state.shadow[block].device,
                state.shadow.poison_of(&state.shadow[block]),
                block,
            )
        };
        let plan: Vec<_> = blocks.iter().map(plan).collect();
        drop(state);

        for batch in plan.chunk_by(|a, b| a.0 == b.0) {
            // SAFETY: the blocks are held, and the stream gets to their frees first.
            let poison = |&(_, span, _): &_| unsafe { fill(stream, span, Pattern::CANARY) };
            let enqueue = || batch.iter().try_for_each(poison);
            let recorded = self
                .attached(batch[0].0)
                .and_then(|attached| self.enqueue_fenced(&attached, own, enqueue));
            let (blocks, mut state): (Vec<_>, _) = (
                batch.iter().map(|&(.., block)| block).collect(),
                self.state(),
            );
            if let Some(recorded) = recorded {
                state.add_fence(recorded, &blocks, None);
                blocks
                    .iter()
                    .for_each(|&block| state.shadow.poisoned_in_order(block));
            }
            blocks
                .into_iter()
                .for_each(|block| state.shadow.requeue(block));
        }
    }
}
