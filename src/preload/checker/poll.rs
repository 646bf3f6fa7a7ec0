//! Asking the runtimes whether the work on freed blocks has finished. Each function carries out what
//! the answer makes due, and returns the number of findings.

use devsan_shadow::{BufferRef, Lane, Marker, StreamId, StreamPoint};

use super::canaries::Reason;
use super::reclaim::Leeway;
use super::{Checker, Progress};

impl Checker {
    /// `None` unless the point has been reached. A query that fails proves nothing.
    pub(super) fn poll_point(&self, point: StreamPoint) -> Option<usize> {
        let mut state = self.state();
        let Some((lane, point, fence)) = state.timelines.fence_from(point) else {
            return Some(0);
        };
        let attached = state
            .devices
            .get(&lane.device)
            .filter(|attached| self.is_usable(attached))?
            .clone();
        // To answer, HIP looks at the fence's stream.
        let progress = self.borrow(state, Marker::Idle(lane), || {
            attached.enter(|| Some(attached.device.streams()?.progress(lane, fence)))?
        })??;
        (progress == Progress::Reached).then_some(())?;
        state = self.state();
        let (checks, actions) = (
            state.timelines.retire(point),
            state.shadow.reached_point(point),
        );
        drop(state);
        Some(self.judge_checks(checks) + self.reclaim(actions, Leeway::NONE))
    }

    /// Finds out how far a stream has got, by bisection.
    pub(super) fn poll_stream(&self, stream: StreamId) -> usize {
        let (mut ahead, mut findings) = (None, 0);
        loop {
            let Some(point) = self.state().timelines.probe(stream, ahead) else {
                return findings;
            };
            match self.poll_point(point) {
                Some(more) if ahead.is_none() => return more,
                Some(more) => findings += more,
                None => ahead = Some(point.sequence),
            }
        }
    }

    pub(super) fn poll_all_streams(&self) -> usize {
        let streams = self.state().timelines.all_active();
        streams
            .into_iter()
            .map(|stream| self.poll_stream(stream))
            .sum()
    }

    /// Judges the checks that a stream has finished, with one query for each and one more.
    pub(super) fn poll_checks(&self, stream: StreamId) -> usize {
        let oldest = || self.state().timelines.oldest_check(stream);
        std::iter::from_fn(|| self.poll_point(oldest()?)).sum()
    }

    /// Asks about the points that these blocks are busy until, but for those of the stream `except`.
    pub(super) fn poll_blocks(&self, blocks: &[BufferRef], except: Option<StreamId>) -> usize {
        let state = self.state();
        let points = blocks
            .iter()
            .filter_map(|&block| state.shadow.get(block)?.busy_until());
        let mut points: Vec<_> = points
            .filter(|point| Some(point.stream) != except)
            .collect();
        drop(state);
        points.sort_unstable();
        points.dedup();
        let streams = points.chunk_by(|a, b| a.stream == b.stream);
        streams
            .flat_map(|points| points.iter().map_while(|&point| self.poll_point(point)))
            .sum()
    }

    /// Asks about the lanes that a block is awaiting. `None` unless they are all idle.
    fn poll_work(&self, block: BufferRef) -> Option<usize> {
        let lanes = self.state().shadow.awaited_lanes(block)?;
        let is_idle = |&lane: &Lane| self.progress_of_lane(lane) == Some(Progress::Reached);
        lanes.iter().all(is_idle).then_some(())?;
        let actions = self.state().shadow.work_finished(vec![block]);
        Some(self.reclaim(actions, Leeway::NONE))
    }

    /// Asks about the blocks that are awaiting work in turn, until one still is. This finds those
    /// whose waits went unseen.
    pub(super) fn poll_work_in_turn(&self) -> usize {
        let next = || self.state().shadow.next_awaiting_work();
        std::iter::from_fn(|| self.poll_work(next()?)).sum()
    }

    /// Verifies the blocks whose streams have been seen to get to their frees.
    pub(super) fn verify_finished_frees(&self) -> usize {
        let blocks = self.state().shadow.take_unverified();
        self.verify(&blocks, Reason::default())
    }

    /// Finishes every free in a stream that can be finished now, and the deferred frees among `blocks`.
    pub(super) fn catch_up(&self, blocks: &[BufferRef]) -> usize {
        let awaiting: Vec<_> = {
            let shadow = &self.state().shadow;
            blocks
                .iter()
                .copied()
                .filter(|&block| shadow.awaited_lanes(block).is_some())
                .collect()
        };
        let deferred: usize = awaiting
            .into_iter()
            .filter_map(|block| self.poll_work(block))
            .sum();
        deferred + self.poll_all_streams() + self.verify_finished_frees()
    }
}
