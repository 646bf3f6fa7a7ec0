//! Stream-ordered memory.
//!
//! Such a block exists only once its stream gets to the allocation, and is in use until a stream
//! gets to the free. Neither call may wait. So devsan's work goes into the same stream: the canaries
//! after the allocation, and the poison at the free. A fence follows each, and nothing but that
//! stream touches the block until the fence is reached.
//!
//! The wait that covers a free verifies the block where it lies. One that has to move on first is
//! [checked by its stream](async_check).

pub(super) mod async_check;
pub(super) mod captures;
pub(super) mod late_poison;

use devsan_shadow::{Block, Buffer, BufferRef, Lane, Memory, Pattern, Piece, Role, Span, Use};

use self::async_check::{Reader, ResultBuffer};
use super::backing::Placed;
use super::device::Attached;
use super::reclaim::Leeway;
use super::timeline::StreamRef;
use super::{Call, Checker, DeviceError, Progress};

/// A runtime's handle to an event of devsan's own. It lasts as long as the device of its stream.
#[derive(Clone, Copy, Debug)]
pub struct Fence(pub u64);

/// A device's streams. [`Device`](super::Device) says when these are called.
pub trait Streams {
    /// Gives `work` the stream of a lane, unless work from this thread would go elsewhere or disturb a capture.
    fn lend(&self, lane: Lane, work: &mut dyn FnMut(&dyn Stream));

    /// Whether the stream of `lane`, which may have been destroyed since, has reached a fence.
    fn progress(&self, lane: Lane, fence: Fence) -> Progress;
}

/// A stream of the program's that runs what it is given. None of these may wait for it.
pub trait Stream {
    fn lane(&self) -> Lane;

    /// The lane that may wait for this stream with no event, as it does for others, and they for it.
    fn common_lane(&self) -> Option<Lane>;

    /// Whether the stream's GPU can write the memory at `address`.
    fn reaches(&self, address: u64) -> Result<(), DeviceError>;

    /// # Safety
    /// The piece must be devsan's to write when the stream gets to it.
    unsafe fn fill(&self, piece: Piece, pattern: Pattern) -> Result<(), DeviceError>;

    /// Copies to memory from [`pin`](Self::pin).
    ///
    /// # Safety
    /// Both sides must be allocated when the stream gets to them.
    unsafe fn save(&self, from: Span, to: u64) -> Result<(), DeviceError>;

    /// Has `zones` compared with the canary, and written again where they differ. The outcome goes
    /// to pinned memory from `result`, where the reader that this returns can find it.
    /// [`check_by_copying`](async_check::check_by_copying) does that for any stream.
    ///
    /// # Safety
    /// The zones must be devsan's to write when the stream gets to them.
    unsafe fn check(&self, zones: &[Span], result: ResultBuffer) -> Result<Reader, DeviceError>;

    /// Pinned host memory that lasts as long as the device of [`lane`](Self::lane).
    fn pin(&self, len: u64) -> Result<u64, DeviceError>;

    /// Marks how far the stream has been given work, with a `spare` fence if there is one.
    fn record_fence(&self, spare: Option<Fence>) -> Result<Fence, DeviceError>;

    /// Has later work wait for a fence in the stream of `lane`, which is on loan unless it has been destroyed.
    fn wait_for_fence(&self, lane: Lane, fence: Fence);

    /// Gives a block back to its pool, in this stream's order.
    fn release(&self, block: Block);
}

impl Checker {
    /// Has a stream write the redzones of the buffer that it has just been given, and its `contents`.
    pub(super) fn initialize_in_order(
        &self,
        call: &Call,
        attached: &Attached,
        (buffer, record): Placed,
        stream: StreamRef,
        contents: Option<Pattern>,
    ) {
        let arms = !record.is_armed() && self.can_arm(attached, &record);
        let enqueue = || {
            if !record.is_guarded() {
                stream.stream.reaches(record.user.start)?;
            }
            let redzones = record
                .redzones()
                .filter(|_| arms)
                .map(|(_, span)| (span, Pattern::CANARY));
            let mut fills = redzones.chain(contents.map(|contents| (record.user, contents)));
            // SAFETY: the stream has just been given the block, and the program not yet.
            fills.try_for_each(|(span, pattern)| unsafe { fill(stream.stream, span, pattern) })
        };
        let recorded =
            (arms || contents.is_some()).then(|| self.enqueue_fenced(attached, stream, enqueue));

        let (lane, scope) = (stream.stream.lane(), call.scope());
        let state = &mut *self.state();
        // A lane with nothing slow in it may be busy only with devsan's fills, which prove nothing.
        let awaited = buffer.filter(|_| state.shadow.is_occupied(lane));
        let uses = awaited.map(|buffer| Use {
            buffer,
            role: Role::Range,
        });
        self.note_step(state, lane, call.work(uses.into_iter().collect()), scope);
        if let Some(recorded) = recorded.flatten() {
            state.add_fence(recorded, buffer.as_slice(), None);
            buffer
                .filter(|_| arms)
                .inspect(|&buffer| state.shadow.armed_in_order(buffer));
        }
    }

    /// Has a stream poison a buffer that it frees, and holds that if it `keeps` it. Returns whether it
    /// has. `record` is the buffer as it was while it lived.
    pub(super) fn free_in_order(
        &self,
        call: &Call,
        attached: &Attached,
        buffer: BufferRef,
        record: &Buffer,
        stream: &dyn Stream,
        keeps: bool,
    ) -> bool {
        if record.memory == Memory::Shared || !self.has_canaries(attached, record.memory) {
            return false;
        }
        let (lane, mut state) = (stream.lane(), self.state());
        let (own, poison) = (
            state.timelines.identify(stream),
            state.shadow.poison_of(record),
        );
        let may_quarantine = state.shadow.may_quarantine(record);
        let may_put_off = self.stands_in_for_pools
            && !record.exposed
            && state.unpoisoned.may_join(&state.shadow, lane);
        // Only the buffer's own GPU has written redzones, so those prove that it can reach the buffer.
        let is_home = state
            .devices
            .get(&lane.device)
            .is_some_and(|own| own.place.gpu == attached.place.gpu);
        drop(state);
        let reaches = (is_home && record.is_armed()) || stream.reaches(record.user.start).is_ok();
        // A correct program has this order already. Without it, unwritten canaries would be read.
        if let Some(arming) = record.busy_until().filter(|point| point.stream != own.id)
            && self.poll_point(arming).is_none()
        {
            self.order_after(attached, stream, arming);
        }
        let is_checked = reaches && record.is_armed();
        if !keeps && is_checked && self.check_in_stream(attached.id, own, &[buffer]) {
            return false;
        }
        let wants_poison = may_quarantine && is_checked && poison.len > 0;
        let poisons = wants_poison && !may_put_off;
        let enqueue = || {
            if poisons {
                // SAFETY: the block will be held, and is devsan's once the stream gets to the free.
                unsafe { fill(stream, poison, Pattern::CANARY) }
            } else {
                Ok(())
            }
        };
        let recorded = keeps
            .then(|| self.enqueue_fenced(attached, own, enqueue))
            .flatten();

        let (step, scope) = (call.other_work(), call.scope());
        let mut state = self.state();
        self.note_step(&mut state, lane, step, scope);
        let Some(recorded) = recorded else {
            return false;
        };
        state.add_fence(recorded, &[buffer], None);
        if poisons {
            state.shadow.poisoned_in_order(buffer);
        }
        let actions = state.shadow.hold(buffer);
        if wants_poison && !poisons {
            state.put_off_poison(lane, buffer);
        }
        drop(state);
        let stream = reaches.then_some((own, record.device, record.memory));
        self.reclaim(
            actions,
            Leeway {
                stream,
                ..Leeway::NONE
            },
        );
        true
    }

    /// Extends the poison of a buffer to its end, in the stream that has yet to get to its free.
    pub(super) fn poison_whole_in_order(&self, attached: &Attached, buffer: BufferRef) {
        let mut state = self.state();
        let record = state
            .shadow
            .get(buffer)
            .filter(|record| record.memory == Memory::Device);
        let plan = record.and_then(|record| {
            let (user, done) = (record.user, state.shadow.poison_of(record).len);
            Some((
                Span::new(user.start + done, user.len - done),
                record.busy_until()?.stream,
            ))
        });
        let Some((rest, id)) = plan.filter(|_| state.shadow.dequeue(buffer)) else {
            return;
        };
        drop(state);
        let recorded = self.borrow_by_id(id, |own| {
            // SAFETY: the block is held, and the stream gets to its free first.
            let enqueue = || unsafe { fill(own.stream, rest, Pattern::CANARY) };
            self.enqueue_fenced(attached, own, enqueue)
        });
        let mut state = self.state();
        if let Some(recorded) = recorded.flatten() {
            state.add_fence(recorded, &[buffer], None);
            state.shadow.poisoned_whole_in_order(buffer);
        }
        state.shadow.requeue(buffer);
    }
}

/// # Safety
/// The span must be devsan's to write when the stream gets to it.
unsafe fn fill(stream: &dyn Stream, span: Span, pattern: Pattern) -> Result<(), DeviceError> {
    // SAFETY: the caller's promise.
    pattern
        .pieces(span)
        .try_for_each(|piece| unsafe { stream.fill(piece, pattern) })
}
