//! Stream-ordered memory.
//!
//! Such a block exists only once its stream gets to the allocation, and is in use until a stream
//! gets to the free. Neither call may wait. So devsan's work goes into the same stream: the canaries
//! after the allocation and, at the free, a copy of the redzones to the host and then the poison. A
//! fence follows each, and nothing else touches the block until that is reached.
//!
//! The copy is what the free is judged by. So the verdict does not depend on the block being held.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use devsan_shadow::{
    Block, Breach, Buffer, BufferRef, Damage, DeviceId, Heap, Job, Lane, Memory, Pattern, Piece,
    Role, Span, Step, Use, Work, Zones,
};
use hashbrown::HashMap;

use super::deferred::{Evidence, Unsettled};
use super::device::Attached;
use super::{Call, Checker, DeviceError, Request, read_host, split_for};

/// Pinned memory for saved redzones is allocated in at least this amount.
const CHUNK: u64 = 1 << 20;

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

/// The last step of devsan's on a block.
#[derive(Clone)]
pub(super) struct Behind {
    pub lane: Lane,
    pub fence: Arc<dyn Fence>,
}

pub(super) struct OrderedFree {
    behind: Behind,
    device: DeviceId,
    saved: Option<Saved>,
}

impl OrderedFree {
    pub fn involves(&self, device: DeviceId) -> bool {
        device == self.device || device == self.behind.lane.device
    }
}

/// Redzones on their way to the host.
struct Saved {
    record: Box<Buffer>,
    zones: Zones,
    /// Where they arrive, one after the other.
    slot: Span,
}

#[derive(Default)]
pub(super) struct Blocks {
    /// For each block whose stream has not been seen to catch up.
    pub fences: HashMap<BufferRef, Behind>,
    /// The starts of unused slots, by device and size.
    slots: HashMap<DeviceId, HashMap<u64, Vec<u64>>>,
}

impl Blocks {
    fn slots(&mut self, device: DeviceId, len: u64) -> &mut Vec<u64> {
        self.slots
            .entry(device)
            .or_default()
            .entry(len)
            .or_default()
    }

    /// Its pinned memory has ended with it.
    pub fn end(&mut self, device: DeviceId) {
        self.slots.remove(&device);
    }
}

impl Checker {
    pub(super) fn adopt_in_order(
        &self,
        call: &Call,
        attached: &Attached,
        record: Buffer,
        request: &Request,
        stream: &dyn Stream,
    ) {
        let arms = self.can_arm(attached, &record);
        let redzones = record
            .redzones()
            .filter(|_| arms)
            .map(|zone| (zone.1, Pattern::CANARY));
        let nans =
            request.pad && self.nan_fill.load(Relaxed) && self.can_guard(attached, record.memory);
        let fills: Vec<_> = redzones
            .chain(nans.then_some((record.user, Pattern::NAN)))
            .collect();
        let behind = self.in_order(attached, stream, !fills.is_empty(), || {
            stream.reaches(record.user.start)?;
            for &(span, pattern) in &fills {
                // SAFETY: the stream has just been given the block, and the program not yet.
                unsafe { fill(stream, span, pattern) }?;
            }
            Ok(())
        });

        let (site, scope, lane) = (call.site(), call.scope(), stream.lane());
        let state = &mut *self.state();
        let buffer = state.shadow.insert(record);
        // Behind nothing slow, a lane is busy with devsan's own fills, which prove nothing.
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
        if let Some((buffer, pool)) = buffer.zip(request.pool) {
            state.pools.allocated(pool, buffer, &state.shadow[buffer]);
        }
        if let Some((buffer, behind)) = buffer.zip(behind.as_ref()) {
            state.ordered.fences.insert(buffer, behind.clone());
            if arms {
                state.shadow.armed_in_order(buffer);
            }
        }
    }

    /// Has `work` add to a stream if that is `wanted`, and returns the fence after it.
    fn in_order(
        &self,
        attached: &Attached,
        stream: &dyn Stream,
        wanted: bool,
        work: impl FnOnce() -> Result<(), DeviceError>,
    ) -> Option<Behind> {
        let fenced = || work().and_then(|()| stream.fence());
        match wanted.then(|| attached.enter(fenced))?? {
            Ok(fence) => Some(Behind {
                lane: stream.lane(),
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
        self.poll_deferred(Evidence::AskFences);
        let (lane, state) = (stream.lane(), self.state());
        let (zones, poison) = (
            state.shadow.zones(record, Job::Read),
            state.shadow.poison_of(record),
        );
        let attached = state.devices.get(&record.device).cloned();
        drop(state);
        let Some(attached) = attached
            .filter(|it| record.memory != Memory::Shared && self.can_guard(it, record.memory))
        else {
            return false;
        };
        let hold = may_hold && attached.place.heap == Heap::Ordered;
        let mut slot = None;
        let behind = self.in_order(&attached, stream, hold || !zones.is_empty(), || {
            if zones.is_empty() || stream.reaches(record.user.start).is_err() {
                return Ok(());
            }
            // A correct program has this order already. Without it, unwritten canaries would be saved.
            if let Some(arming) = self
                .unreached_fence(&attached, buffer)
                .filter(|it| it.lane != lane)
            {
                arming.fence.hold_back(lane);
            }
            let mut to = slot
                .insert(self.take_slot(stream, zones.iter().map(|it| it.1.len).sum())?)
                .start;
            for &(_, zone) in &zones {
                // SAFETY: the block is the program's until the stream gets to the free, and the
                // slot has room for all its zones.
                unsafe { stream.save(zone, to) }?;
                to += zone.len;
            }
            if hold {
                // SAFETY: the block will be held, and is devsan's once the stream gets to the free.
                unsafe { fill(stream, poison, Pattern::CANARY) }?;
            }
            Ok(())
        });

        let (step, scope) = (call.other_work(), call.scope());
        let mut state = self.state();
        self.note_steps(&mut state, (lane.device, Some(lane)), [step], scope);
        let Some((behind, freed)) = behind.clone().zip(state.shadow.get(buffer).cloned()) else {
            return false;
        };
        let saved = slot.map(|slot| Saved {
            record: Box::new(freed),
            zones,
            slot,
        });
        if saved.is_some() {
            state
                .shadow
                .hand_over_redzones(buffer, hold && poison.len > 0);
        }
        let earlier = state.ordered.fences.insert(buffer, behind.clone());
        state.shadow.await_lane(buffer, lane);
        let free = OrderedFree {
            behind,
            device: record.device,
            saved,
        };
        state.deferred.add(buffer, Unsettled::InOrder(free));
        drop(state);
        drop(earlier);
        if hold {
            self.admit(buffer, Some(stream));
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
                self.in_order(attached, &*stream, true, || unsafe {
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

    fn take_slot(&self, stream: &dyn Stream, len: u64) -> Result<Span, DeviceError> {
        let (device, len) = (stream.lane().device, len.next_power_of_two());
        if let Some(start) = self.state().ordered.slots(device, len).pop() {
            return Ok(Span::new(start, len));
        }
        let chunk = Span::new(stream.pin(len.max(CHUNK))?, len.max(CHUNK));
        let others = chunk.pieces(len).skip(1).map(|slot| slot.start);
        self.state().ordered.slots(device, len).extend(others);
        Ok(Span::new(chunk.start, len))
    }

    pub(super) fn is_reached(&self, free: &OrderedFree) -> bool {
        let attached = self
            .attached(free.behind.lane.device)
            .filter(|it| self.is_usable(it));
        attached.and_then(|it| it.enter(|| free.behind.fence.is_reached())) == Some(true)
    }

    /// The damage to the redzones of a free that is over, or `None` if they were not saved.
    pub(super) fn read_saved(&self, buffer: BufferRef, free: OrderedFree) -> Option<Vec<Breach>> {
        let Saved {
            record,
            zones,
            slot,
        } = free.saved?;
        let device = free.behind.lane.device;
        let attached = self
            .attached(device)
            .filter(|it| self.can_guard(it, Memory::Host))?;
        let mut bytes = vec![0; slot.len as usize];
        // SAFETY: the slot is pinned memory that lasts as long as the device.
        let read = || unsafe { read_host(&[slot], &mut bytes) };
        attached.enter(read)?.ok()?;
        let mut state = self.state();
        if state.devices.contains_key(&device) {
            state.ordered.slots(device, slot.len).push(slot.start);
        }
        drop(state);
        let parts = zones
            .iter()
            .zip(split_for(zones.iter().map(|zone| zone.1), &mut bytes));
        let breach = |(&(zone, span), (_, bytes)): (&(_, Span), (_, &mut [u8]))| {
            let damage = Damage::find(span.start, bytes)?;
            Some(Breach {
                buffer,
                record: (*record).clone(),
                zone,
                span,
                damage,
            })
        };
        Some(parts.filter_map(breach).collect())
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
        let behind = self.state().ordered.fences.get(&buffer).cloned();
        behind.filter(|behind| !behind.fence.is_reached())
    }
}

/// # Safety
/// As for [`Stream::fill`].
unsafe fn fill(stream: &dyn Stream, span: Span, pattern: Pattern) -> Result<(), DeviceError> {
    for piece in pattern.pieces(span) {
        // SAFETY: the caller's promise.
        unsafe { stream.fill(piece, pattern) }?;
    }
    Ok(())
}
