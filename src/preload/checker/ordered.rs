//! Stream-ordered memory.
//!
//! Such a block exists only once its stream gets to the allocation, and is in use until a stream
//! gets to the free. Neither call may wait. So devsan's work goes into the same stream: the canaries
//! after the allocation, and the poison at the free. A fence follows each, and nothing but that
//! stream touches the block until the fence is reached.
//!
//! The wait that covers a free verifies the block where it lies. One that has to move on first is
//! [inspected](super::inspection) by its stream.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use devsan_shadow::{
    Block, Buffer, BufferRef, ByBuffer, DeviceId, Heap, Job, Lane, Memory, Pattern, Piece, Role,
    Span, Step, Use, Work,
};
use hashbrown::HashMap;

use super::deferred::Unsettled;
use super::device::Attached;
use super::inspection::{self, Reader, Room};
use super::{Call, Checker, DeviceError, Request};

/// A stream of the program's that runs what it is given. None of these may wait for it.
pub trait Stream {
    fn lane(&self) -> Lane;

    /// The lane that may wait for this stream with no event, as it does for others, and they for it.
    fn common_lane(&self) -> Option<Lane> {
        None
    }

    /// Whether the stream's GPU can write the memory at `address`.
    fn reaches(&self, _address: u64) -> Result<(), DeviceError> {
        Ok(())
    }

    /// # Safety
    /// The piece must be devsan's to write when the stream gets to it.
    unsafe fn fill(&self, piece: Piece, pattern: Pattern) -> Result<(), DeviceError>;

    /// Copies to memory from [`pin`](Self::pin).
    ///
    /// # Safety
    /// Both sides must be allocated when the stream gets to them.
    unsafe fn save(&self, from: Span, to: u64) -> Result<(), DeviceError>;

    /// Has `zones` compared with the canary, and written again where they differ. The outcome goes
    /// to pinned memory from `room`, where the result of this call can read it.
    ///
    /// # Safety
    /// The zones must be devsan's to write when the stream gets to them.
    unsafe fn inspect(&self, zones: &[Span], room: Room) -> Result<Reader, DeviceError> {
        // SAFETY: the caller's promise.
        unsafe { inspection::by_copying(self, zones, room) }
    }

    /// Pinned host memory that lasts as long as the device of [`lane`](Self::lane).
    fn pin(&self, len: u64) -> Result<u64, DeviceError>;

    /// Marks how far the stream has been given work.
    fn fence(&self) -> Result<Arc<dyn Fence>, DeviceError>;

    /// Gives a block back to its pool, in this stream's order. Returns whether it did.
    fn release(&self, block: Block) -> bool;
}

/// A point in a stream. Dropping one may call the driver.
pub trait Fence: Send + Sync {
    fn is_reached(&self) -> bool;

    /// Has a lane's later work wait for this point. The call must be about that lane's stream.
    fn hold_back(&self, _lane: Lane) {}

    /// Gives a block back to its pool, but not before this point.
    fn release_after(&self, block: Block);
}

/// The fence after devsan's latest work on a block, and the stream that it is in.
#[derive(Clone)]
pub(super) struct Behind {
    pub lane: Lane,
    /// See [`Blocks::serial`].
    pub stream: u32,
    pub fence: Arc<dyn Fence>,
}

#[derive(Default)]
pub(super) struct Blocks {
    /// For each block whose stream has not been seen to catch up.
    pub fences: ByBuffer<Behind>,
    pub rooms: inspection::Rooms,
    serials: HashMap<Lane, u32>,
    streams_seen: u32,
}

impl Blocks {
    /// A number for the stream of a lane. The next stream with that handle has another: it does not
    /// wait for what this one was given.
    pub fn serial(&mut self, lane: Lane) -> u32 {
        *self.serials.entry(lane).or_insert_with(|| {
            self.streams_seen = self.streams_seen.wrapping_add(1).max(1);
            self.streams_seen
        })
    }

    pub fn end_stream(&mut self, lane: Lane) {
        self.serials.remove(&lane);
    }

    /// Its streams and its pinned memory have ended with it.
    pub fn end(&mut self, device: DeviceId) {
        self.serials.retain(|lane, _| lane.device != device);
        self.rooms.end(device);
    }
}

/// A stream of the program's, with its [serial number](Blocks::serial).
#[derive(Clone, Copy)]
pub(super) struct Order<'a> {
    pub stream: &'a dyn Stream,
    pub serial: u32,
}

impl Checker {
    pub(super) fn order<'a>(&self, stream: &'a dyn Stream) -> Order<'a> {
        let lane = stream.lane();
        let serial = self.state().ordered.serial(lane);
        Order { stream, serial }
    }

    /// The stream of a lane, if it is still the one with this serial number and can be given work.
    pub(super) fn stream_numbered(&self, lane: Lane, serial: u32) -> Option<Box<dyn Stream>> {
        let is_same = self.state().ordered.serials.get(&lane) == Some(&serial);
        is_same.then(|| self.ask(lane.device, |it| it.stream(lane)))??
    }

    /// Records a new stream-ordered buffer. A spare has its redzones already, and `behind` is its last fence.
    pub(super) fn adopt_in_order(
        &self,
        call: &Call,
        attached: &Attached,
        (record, behind): (Buffer, Option<Behind>),
        request: &Request,
        order: Order,
    ) {
        let Order { stream, .. } = order;
        let arms = behind.is_none() && self.can_arm(attached, &record);
        let fills_with_nans = request.pad
            && self.nan_fill.load(Relaxed)
            && self.has_canaries(attached, record.memory);
        let filled = self.in_order(attached, order, arms || fills_with_nans, || {
            if !record.is_guarded() {
                stream.reaches(record.user.start)?;
            }
            let redzones = record.redzones().filter(|_| arms);
            let mut fills = redzones
                .map(|zone| (zone.1, Pattern::CANARY))
                .chain(fills_with_nans.then_some((record.user, Pattern::NAN)));
            // SAFETY: the stream has just been given the block, and the program not yet.
            fills.try_for_each(|(span, pattern)| unsafe { fill(stream, span, pattern) })
        });
        let is_armed = arms && filled.is_some();
        // Fences are dropped after the lock is.
        let (mut behind, _outdated) = match filled {
            Some(filled) => (Some(filled), behind),
            None => (behind, None),
        };

        let _displaced;
        let (site, scope, lane) = (call.site(), call.scope(), stream.lane());
        let state = &mut *self.state();
        let buffer = state.shadow.insert(record);
        // A lane with nothing slow in it may be busy only with devsan's fills, which prove nothing.
        let awaited = buffer.filter(|_| state.shadow.is_occupied(lane));
        let uses = awaited
            .map(|buffer| Use {
                buffer,
                role: Role::Range,
            })
            .into_iter()
            .collect();
        let step = Step::Work(Work {
            site,
            kernel: None,
            uses,
        });
        self.note_steps(state, (lane.device, Some(lane)), [step], scope);
        let Some(buffer) = buffer else { return };
        if let Some(pool) = request.pool {
            let record = &state.shadow[buffer];
            let is_pools_own = !record.is_guarded();
            state.pools.allocated(pool, buffer, record, is_pools_own);
        }
        if is_armed {
            state.shadow.armed_in_order(buffer);
        }
        _displaced = behind
            .take()
            .and_then(|it| state.ordered.fences.insert(buffer, it));
    }

    /// Has `work` add to a stream if that is `wanted`, and returns the fence after it.
    pub(super) fn in_order(
        &self,
        attached: &Attached,
        Order { stream, serial }: Order,
        wanted: bool,
        work: impl FnOnce() -> Result<(), DeviceError>,
    ) -> Option<Behind> {
        let fenced = || work().and_then(|()| stream.fence());
        match wanted.then(|| attached.enter(fenced))?? {
            Ok(fence) => Some(Behind {
                lane: stream.lane(),
                stream: serial,
                fence,
            }),
            Err(error) => {
                self.succeeded(attached, Err(error));
                None
            }
        }
    }

    /// Returns whether the block is held. `record` is the buffer as it was while it lived.
    pub(super) fn free_in_order(
        &self,
        call: &Call,
        buffer: BufferRef,
        record: &Buffer,
        may_hold: bool,
        stream: &dyn Stream,
    ) -> bool {
        let lane = stream.lane();
        let mut state = self.state();
        let serial = state.ordered.serial(lane);
        let is_armed = !state.shadow.zones(record, Job::Read).is_empty();
        let poison = state.shadow.poison_of(record);
        let arming = state.ordered.fences.get(buffer);
        let arming = arming.filter(|it| it.stream != serial).cloned();
        let attached = state.devices.get(&record.device).cloned();
        let streams_gpu = state.devices.get(&lane.device).map(|it| it.place.gpu);
        drop(state);
        let Some(attached) = attached
            .filter(|it| record.memory != Memory::Shared && self.has_canaries(it, record.memory))
        else {
            return false;
        };
        let (order, hold) = (
            Order { stream, serial },
            may_hold && attached.place.heap == Heap::Ordered,
        );
        // The GPU that has armed it reaches it.
        let is_reached =
            || streams_gpu == Some(attached.place.gpu) || stream.reaches(record.user.start).is_ok();
        let is_checked = is_armed && is_reached();
        let poisons = hold && is_checked && poison.len > 0;
        // A correct program has this order already. Without it, unwritten canaries would be read.
        if let Some(arming) = arming {
            attached.enter(|| (!arming.fence.is_reached()).then(|| arming.fence.hold_back(lane)));
        }
        if !hold && is_checked && self.inspect(&attached, &[buffer], order).is_some() {
            return false;
        }
        let behind = self.in_order(
            &attached,
            order,
            hold || record.is_guarded(),
            || match poisons {
                // SAFETY: the block will be held, and is devsan's once the stream gets to the free.
                true => unsafe { fill(stream, poison, Pattern::CANARY) },
                false => Ok(()),
            },
        );

        let (step, scope) = (call.other_work(), call.scope());
        let mut state = self.state();
        self.note_steps(&mut state, (lane.device, Some(lane)), [step], scope);
        let Some(behind) = behind else {
            // An earlier fence says nothing of the work since.
            let outdated = state.ordered.fences.remove(buffer);
            drop((state, outdated));
            return false;
        };
        let earlier = state.ordered.fences.insert(buffer, behind.clone());
        if poisons {
            state.shadow.poisoned_in_order(buffer);
        }
        let overtaken = hold.then(|| {
            state.shadow.await_lane(buffer, lane);
            state
                .deferred
                .add(buffer, record.device, Unsettled::InOrder(behind))
        });
        drop(state);
        drop((earlier, overtaken));
        if hold {
            self.admit_in_order(
                &attached,
                buffer,
                order,
                is_checked.then_some(record.memory),
            );
        }
        hold
    }

    /// Extends the poison of a buffer to its end, in the `lane` that has yet to get to its free.
    pub(super) fn poison_whole_in_order(&self, attached: &Attached, buffer: BufferRef, lane: Lane) {
        let mut state = self.state();
        let record = state
            .shadow
            .get(buffer)
            .filter(|it| it.memory == Memory::Device);
        let spans = record.map(|it| (it.user, state.shadow.poison_of(it).len));
        // Out of the quarantine, no other thread can release it.
        let Some((user, done)) =
            spans.filter(|_| state.shadow.is_pending(lane) && state.shadow.discharge(buffer))
        else {
            return;
        };
        drop(state);
        let rest = Span::new(user.start + done, user.len - done);
        let behind = self
            .ask(lane.device, |it| it.stream(lane))
            .flatten()
            .and_then(|stream| {
                // SAFETY: the block is held, and the stream gets to its free first.
                self.in_order(attached, self.order(&*stream), true, || unsafe {
                    fill(&*stream, rest, Pattern::CANARY)
                })
            });
        let mut state = self.state();
        let earlier = behind.and_then(|behind| {
            state.shadow.poisoned_whole_in_order(buffer);
            state.ordered.fences.insert(buffer, behind)
        });
        state.shadow.readmit(buffer);
        drop(state);
        drop(earlier);
    }

    pub(super) fn is_reached(&self, behind: &Behind) -> bool {
        let attached = self.attached(behind.lane.device);
        let attached = attached.filter(|it| self.is_usable(it));
        attached.and_then(|it| it.enter(|| behind.fence.is_reached())) == Some(true)
    }

    /// Whether no stream has yet to do devsan's work on a block, or the program's before that.
    pub(super) fn has_caught_up(&self, attached: &Attached, buffer: BufferRef) -> bool {
        self.unreached_fence(attached, buffer).is_none()
    }

    /// Must be called inside the gate of `attached`.
    pub(super) fn unreached_fence(&self, attached: &Attached, buffer: BufferRef) -> Option<Behind> {
        if attached.place.heap != Heap::Ordered {
            return None;
        }
        let behind = self.state().ordered.fences.get(buffer).cloned();
        behind.filter(|behind| !behind.fence.is_reached())
    }
}

/// # Safety
/// As for [`Stream::fill`].
pub(super) unsafe fn fill(
    stream: &(impl Stream + ?Sized),
    span: Span,
    pattern: Pattern,
) -> Result<(), DeviceError> {
    for piece in pattern.pieces(span) {
        // SAFETY: the caller's promise.
        unsafe { stream.fill(piece, pattern) }?;
    }
    Ok(())
}
