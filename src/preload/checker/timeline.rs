//! Each stream's fences. Everything else holds a plain [`StreamPoint`], which needs no care when it is
//! copied or dropped, and one query retires all the earlier points of its stream.

use std::collections::{BTreeMap, VecDeque};
use std::num::NonZeroU32;

use devsan_shadow::{BufferRef, DeviceId, Lane, Marker, StreamId, StreamPoint, Time};
use hashbrown::HashMap;

use super::device::Attached;
use super::streams::async_check::AsyncCheck;
use super::{Checker, DeviceError, Fence, State, Stream};

/// A stream is polled at one fence in so many, so that the events of one that nobody waits for are reused.
const POLL_INTERVAL: u64 = 251;
/// How many streams a wait polls beside those that it is known to cover. The program can also wait
/// for a stream in ways that no hook sees.
const POLLED_IN_TURN: usize = 4;

/// A stream of the program's, with its identity.
#[derive(Clone, Copy)]
pub(super) struct StreamRef<'a> {
    pub stream: &'a dyn Stream,
    pub id: StreamId,
}

/// A fence that has been recorded, and has yet to be [put on its timeline](State::add_fence).
pub(super) struct Recorded {
    pub lane: Lane,
    pub point: StreamPoint,
    fence: Fence,
}

struct Entry {
    sequence: u64,
    fence: Fence,
    /// Its result can be read once the fence is reached.
    check: Option<Box<AsyncCheck>>,
}

struct Timeline {
    lane: Lane,
    /// Those that have not been seen to be reached, in order. It is never empty.
    entries: VecDeque<Entry>,
}

impl Timeline {
    fn position_of(&self, sequence: u64) -> usize {
        self.entries
            .partition_point(|entry| entry.sequence < sequence)
    }
}

#[derive(Default)]
pub(super) struct Timelines {
    /// Of the streams that exist.
    ids: HashMap<Lane, StreamId>,
    /// A stream that has been destroyed stays here until its work is done.
    active: BTreeMap<StreamId, Timeline>,
    /// Fences that can be recorded again, by the device of their streams.
    spare_fences: HashMap<DeviceId, Vec<Fence>>,
    /// How many threads are telling a stream to wait for a fence. If that fence were recorded again
    /// meanwhile, the stream would wait for unrelated work.
    borrowers: usize,
    last_id: u32,
    last_sequence: u64,
    last_polled: Option<StreamId>,
}

impl Timelines {
    pub fn new_id(&mut self) -> StreamId {
        self.last_id = self.last_id.wrapping_add(1).max(1);
        StreamId(NonZeroU32::new(self.last_id).expect("at least 1"))
    }

    pub fn identify<'a>(&mut self, stream: &'a dyn Stream) -> StreamRef<'a> {
        let lane = stream.lane();
        let id = self.ids.get(&lane).copied().unwrap_or_else(|| {
            let id = self.new_id();
            self.ids.insert(lane, id);
            id
        });
        StreamRef { stream, id }
    }

    /// The number of a new fence, and a spare one to record. This comes after the work is queued and
    /// before the fence is recorded, so every fence with a later number follows that work, whichever
    /// thread records it.
    fn draw(&mut self, device: DeviceId) -> (u64, Option<Fence>) {
        self.last_sequence += 1;
        let spare = self
            .spare_fences
            .get_mut(&device)
            .filter(|_| self.borrowers == 0);
        (self.last_sequence, spare.and_then(Vec::pop))
    }

    /// The next stream with this handle is another: it does not wait for what this one was given.
    pub fn end_stream(&mut self, lane: Lane) {
        self.ids.remove(&lane);
    }

    /// Forgets the streams and fences of a device. Returns the streams that had not finished.
    pub fn end_device(&mut self, device: DeviceId) -> Vec<StreamId> {
        self.ids.retain(|lane, _| lane.device != device);
        self.spare_fences.remove(&device);
        let lost = self
            .active
            .extract_if(.., |_, timeline| timeline.lane.device == device);
        lost.map(|(id, _)| id).collect()
    }

    /// The streams to poll after a wait that has retired steps of these lanes.
    pub fn due_after_wait(&mut self, lanes: &[(Lane, Time)]) -> Vec<StreamId> {
        if self.active.is_empty() {
            return Vec::new();
        }
        let mut streams: Vec<_> = lanes
            .iter()
            .filter_map(|(lane, _)| self.ids.get(lane))
            .copied()
            .collect();
        for _ in 0..POLLED_IN_TURN.min(self.active.len()) {
            let later = self
                .last_polled
                .and_then(|last| self.active.range(last..).find(|(id, _)| **id > last));
            self.last_polled = later.or(self.active.first_key_value()).map(|(&id, _)| id);
            streams.extend(self.last_polled);
        }
        streams.sort_unstable();
        streams.dedup();
        streams
    }

    pub fn all_active(&self) -> Vec<StreamId> {
        self.active.keys().copied().collect()
    }

    /// The first fence at or after `point`, with its own point. `None` if the stream has passed them all.
    pub fn fence_from(&self, point: StreamPoint) -> Option<(Lane, StreamPoint, Fence)> {
        let timeline = self.active.get(&point.stream)?;
        let &Entry {
            sequence, fence, ..
        } = timeline.entries.get(timeline.position_of(point.sequence))?;
        Some((timeline.lane, StreamPoint { sequence, ..point }, fence))
    }

    /// The next fence to ask about, among those before `ahead`: first the newest, as a stream that has
    /// been waited for is most often idle, and after that the middle one.
    pub fn probe(&self, stream: StreamId, ahead: Option<u64>) -> Option<StreamPoint> {
        let timeline = self.active.get(&stream)?;
        let index = match ahead {
            None => timeline.entries.len() - 1,
            Some(ahead) => timeline.position_of(ahead).checked_sub(1)? / 2,
        };
        let sequence = timeline.entries[index].sequence;
        Some(StreamPoint { stream, sequence })
    }

    pub fn oldest_check(&self, stream: StreamId) -> Option<StreamPoint> {
        let mut entries = self.active.get(&stream)?.entries.iter();
        let sequence = entries.find(|entry| entry.check.is_some())?.sequence;
        Some(StreamPoint { stream, sequence })
    }

    /// Drops the fences up to `point`, and returns their checks.
    pub fn retire(&mut self, point: StreamPoint) -> Vec<AsyncCheck> {
        let Some(Timeline { lane, entries }) = self.active.get_mut(&point.stream) else {
            return Vec::new();
        };
        let (spare, mut checks) = (
            self.spare_fences.entry(lane.device).or_default(),
            Vec::new(),
        );
        while let Some(entry) = entries.pop_front_if(|entry| entry.sequence <= point.sequence) {
            spare.push(entry.fence);
            checks.extend(entry.check.map(|check| *check));
        }
        if entries.is_empty() {
            self.active.remove(&point.stream);
        }
        checks
    }
}

impl State {
    /// Notes that a stream has work on `buffers` until a fence, and a `check` whose result is there then.
    pub(super) fn add_fence(
        &mut self,
        recorded: Recorded,
        buffers: &[BufferRef],
        check: Option<AsyncCheck>,
    ) {
        let Recorded { lane, point, fence } = recorded;
        let timeline = self
            .timelines
            .active
            .entry(point.stream)
            .or_insert_with(|| Timeline {
                lane,
                entries: VecDeque::new(),
            });
        let (sequence, check) = (point.sequence, check.map(Box::new));
        // Threads that share a stream may get here out of order.
        timeline.entries.insert(
            timeline.position_of(sequence),
            Entry {
                sequence,
                fence,
                check,
            },
        );
        buffers
            .iter()
            .for_each(|&buffer| self.shadow.used_until(buffer, point));
    }
}

impl Checker {
    /// Has `enqueue` give a stream work on the memory of `attached`, and records a fence after it.
    /// `None` if either fails.
    pub(super) fn enqueue_fenced(
        &self,
        attached: &Attached,
        StreamRef { stream, id }: StreamRef,
        enqueue: impl FnOnce() -> Result<(), DeviceError>,
    ) -> Option<Recorded> {
        let lane = stream.lane();
        let fenced = || {
            enqueue()?;
            let (sequence, spare) = self.state().timelines.draw(lane.device);
            Ok((sequence, stream.record_fence(spare)?))
        };
        let (sequence, fence) = self.unless_failed(attached, attached.enter(fenced)?)?;
        if sequence % POLL_INTERVAL == 0 {
            self.poll_stream(id);
        }
        let point = StreamPoint {
            stream: id,
            sequence,
        };
        Some(Recorded { lane, point, fence })
    }

    /// Has the later work of `stream` wait for a point of another.
    pub(super) fn order_after(&self, attached: &Attached, stream: &dyn Stream, point: StreamPoint) {
        let mut state = self.state();
        let Some((lane, _, fence)) = state.timelines.fence_from(point) else {
            return;
        };
        state.timelines.borrowers += 1;
        self.borrow(state, Marker::Idle(lane), || {
            attached.enter(|| stream.wait_for_fence(lane, fence))
        });
        let timelines = &mut self.state().timelines;
        // In a child that a signal handler forked meanwhile, the count began anew.
        timelines.borrowers = timelines.borrowers.saturating_sub(1);
    }

    /// Runs `work` with the stream of this identity, if it still exists and this thread can give it work now.
    pub(super) fn borrow_by_id<T>(
        &self,
        id: StreamId,
        work: impl FnOnce(StreamRef) -> T,
    ) -> Option<T> {
        let state = self.state();
        let lane = state.timelines.active.get(&id)?.lane;
        (state.timelines.ids.get(&lane) == Some(&id)).then_some(())?;
        self.borrow_stream(state, lane, |stream| work(StreamRef { stream, id }))
    }
}
