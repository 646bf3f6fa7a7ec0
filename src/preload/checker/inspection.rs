//! Verifying freed blocks in the order of a stream, so that they can move on without a wait.
//!
//! The stream compares a batch of canaries and leaves the outcome in pinned memory. Whatever it is
//! given later may use the blocks again. The outcome is judged once the stream has got that far.

use devsan_shadow::{
    Buffer, BufferRef, Corruption, Damage, DeviceId, Job, Lane, Memory, Pattern, Span, Step, Uses,
    Work, Zones,
};
use hashbrown::HashMap;

use super::deferred::Unsettled;
use super::device::Attached;
use super::ordered::{Behind, Order, fill};
use super::quarantine::Raised;
use super::{Checker, DeviceError, Stream};

/// Pinned memory is allocated in at least this amount.
const CHUNK: u64 = 1 << 20;

/// Gives the address of so many bytes of pinned memory. It may be asked once.
pub type Room<'a> = &'a mut dyn FnMut(u64) -> Result<u64, DeviceError>;

/// Reads the outcome that a stream has left at an address: the damage, by the index of its zone.
pub type Reader = unsafe fn(u64, &[Span]) -> Vec<(usize, Damage)>;

pub(super) struct Inspection {
    pub behind: Behind,
    /// Each buffer as it was, for its block may be another's by now.
    subjects: Vec<(BufferRef, Buffer, Zones)>,
    /// The zones of them all, in order.
    spans: Vec<Span>,
    room: Span,
    read: Reader,
}

/// The starts of unused pieces of pinned memory, by device and size.
#[derive(Default)]
pub(super) struct Rooms(HashMap<DeviceId, HashMap<u64, Vec<u64>>>);

impl Rooms {
    fn of(&mut self, device: DeviceId, len: u64) -> &mut Vec<u64> {
        self.0.entry(device).or_default().entry(len).or_default()
    }

    pub fn end(&mut self, device: DeviceId) {
        self.0.remove(&device);
    }
}

/// [`Stream::inspect`] for a stream that can only copy and fill.
///
/// # Safety
/// As for that.
pub unsafe fn by_copying(
    stream: &(impl Stream + ?Sized),
    zones: &[Span],
    room: Room,
) -> Result<Reader, DeviceError> {
    /// # Safety
    /// The zones must have been copied to `from`, one after the other.
    unsafe fn read(mut from: u64, zones: &[Span]) -> Vec<(usize, Damage)> {
        let damage = |(index, zone): (usize, &Span)| {
            // SAFETY: the caller's promise.
            let bytes = unsafe { std::slice::from_raw_parts(from as _, zone.len as _) };
            from += zone.len;
            Some((index, Damage::find(zone.start, bytes)?))
        };
        zones.iter().enumerate().filter_map(damage).collect()
    }
    let mut to = room(zones.iter().map(|zone| zone.len).sum())?;
    for &zone in zones {
        // SAFETY: the caller's promise, and there is room for all the zones.
        unsafe {
            stream.save(zone, to)?;
            fill(stream, zone, Pattern::CANARY)?;
        }
        to += zone.len;
    }
    Ok(read)
}

impl Checker {
    /// Puts a buffer in quarantine that a stream has been told to free. Those that it displaces
    /// become spares of that stream, if they are in the kind of memory that it `reaches`.
    pub(super) fn admit_in_order(
        &self,
        attached: &Attached,
        buffer: BufferRef,
        order: Order,
        reaches: Option<Memory>,
    ) {
        let mut state = self.state();
        let mut leaving = state.displaced_by(buffer);
        let excess = state.shadow.excess_spare(attached.id);
        if leaving.is_empty() && excess.is_none() {
            return;
        }
        // A suspect's poison may be too large for the room that an inspection takes.
        let is_fit = |it: &mut BufferRef| {
            let record = state.shadow.get(*it);
            record.is_some_and(|it| Some(it.memory) == reaches && !it.is_suspect())
                && !state.shadow.is_claimed(*it)
                && !state.deferred.is_inspected(*it)
        };
        let mut batch: Vec<_> = leaving.extract_if(.., is_fit).collect();
        let is_elsewhere = |it: &mut BufferRef| {
            let behind = state.ordered.fences.get(*it);
            behind.is_some_and(|it| it.stream != order.serial)
        };
        let elsewhere: Vec<_> = batch.extract_if(.., is_elsewhere).collect();
        let _leaving = Raised::leaving(self, &mut state);
        drop(state);

        for buffer in elsewhere {
            match attached.enter(|| self.has_caught_up(attached, buffer)) {
                Some(true) => batch.push(buffer),
                _ => leaving.push(buffer),
            }
        }
        let inspected = self.inspect(attached, &batch, order).unwrap_or_default();
        leaving.extend(batch.into_iter().filter(|it| !inspected.contains(it)));
        let leaving = self.verify_leaving(leaving);
        let unwanted = self
            .state()
            .keep_spares(attached.id, inspected, order.serial);
        for buffer in leaving.into_iter().chain(excess).chain(unwanted) {
            self.release(buffer, Some(order));
        }
    }

    /// Has a stream verify these freed buffers, which no other work may be using when it gets to
    /// them. Returns those that have canaries, or `None` if there are none or the stream refuses.
    pub(super) fn inspect(
        &self,
        attached: &Attached,
        buffers: &[BufferRef],
        order: Order,
    ) -> Option<Vec<BufferRef>> {
        self.poll_inspections();
        let subjects: Vec<_> = {
            let shadow = &self.state().shadow;
            let subject = |&buffer: &BufferRef| {
                let record = shadow.get(buffer)?;
                let zones = shadow.zones(record, Job::Read);
                (!zones.is_empty()).then(|| (buffer, record.clone(), zones))
            };
            buffers.iter().filter_map(subject).collect()
        };
        let zones = subjects.iter().flat_map(|it| &it.2);
        let spans: Vec<_> = zones.map(|zone| zone.1).collect();
        let (mut room, mut read) = (None, None);
        let behind = self.in_order(attached, order, !spans.is_empty(), || {
            let mut give = |len| Ok(room.insert(self.take_room(order.stream, len)?).start);
            // SAFETY: the blocks are freed, and still allocated when the stream gets to them.
            read = Some(unsafe { order.stream.inspect(&spans, &mut give) }?);
            Ok(())
        })?;

        let buffers: Vec<_> = subjects.iter().map(|it| it.0).collect();
        // To the program, this is a part of the last of the frees.
        let (_, last, _) = subjects.last()?;
        let (lane, site) = (behind.lane, last.ended?);
        let step = Step::Work(Work {
            site,
            kernel: None,
            uses: Uses::new(),
        });
        let inspection = Inspection {
            behind: behind.clone(),
            subjects,
            spans,
            room: room?,
            read: read?,
        };
        let mut state = self.state();
        let scope = state.shadow.last_scope();
        self.note_steps(&mut state, (lane.device, Some(lane)), [step], scope);
        let overtake = |&buffer: &BufferRef| {
            let fence = state.ordered.fences.insert(buffer, behind.clone());
            (fence, state.deferred.take(buffer))
        };
        let overtaken: Vec<_> = buffers.iter().map(overtake).collect();
        // The first buffer stands for the batch.
        state.shadow.await_lane(buffers[0], lane);
        let inspection = Unsettled::Inspected(Box::new(inspection));
        let none = state.deferred.add(buffers[0], attached.id, inspection);
        drop(state);
        drop((overtaken, none));
        Some(buffers)
    }

    /// For blocks that must go although their streams have yet to get to their frees: has those streams
    /// inspect them. Returns whether each could.
    pub(super) fn inspect_early(&self, buffers: &[BufferRef]) -> bool {
        let mut batches: HashMap<_, Vec<_>> = HashMap::new();
        let state = self.state();
        for &buffer in buffers {
            let (behind, record) = (state.deferred.behind(buffer), state.shadow.get(buffer));
            if let Some((behind, record)) = behind.zip(record)
                && !state.shadow.zones(record, Job::Read).is_empty()
            {
                let key = (
                    record.device,
                    record.memory == Memory::Device,
                    behind.lane,
                    behind.stream,
                );
                batches.entry(key).or_default().push(buffer);
            }
        }
        drop(state);
        let inspect = |((device, is_on_device, lane, serial), batch): ((_, _, Lane, _), Vec<_>)| {
            let stream = &*self
                .stream_numbered(lane, serial)
                .filter(|_| is_on_device)?;
            self.inspect(&*self.attached(device)?, &batch, Order { stream, serial })
        };
        batches
            .into_iter()
            .map(inspect)
            .filter(Option::is_none)
            .count()
            == 0
    }

    fn take_room(&self, stream: &dyn Stream, len: u64) -> Result<Span, DeviceError> {
        let (device, len) = (stream.lane().device, len.next_power_of_two());
        if let Some(start) = self.state().ordered.rooms.of(device, len).pop() {
            return Ok(Span::new(start, len));
        }
        let chunk = Span::new(stream.pin(len.max(CHUNK))?, len.max(CHUNK));
        let others = chunk.pieces(len).skip(1).map(|room| room.start);
        self.state().ordered.rooms.of(device, len).extend(others);
        Ok(Span::new(chunk.start, len))
    }

    /// The outcome of an inspection that its stream has finished.
    pub(super) fn corruptions_in(&self, inspection: Inspection) -> Vec<Corruption> {
        let Inspection {
            behind,
            subjects,
            spans,
            room,
            read,
        } = inspection;
        let device = behind.lane.device;
        let attached = self.attached(device);
        let attached = attached.filter(|it| self.has_canaries(it, Memory::Host));
        // SAFETY: the room lasts as long as the device, and the stream has filled it for this reader.
        let damage = attached.and_then(|it| it.enter(|| unsafe { read(room.start, &spans) }));
        let mut state = self.state();
        if state.devices.contains_key(&device) {
            state.ordered.rooms.of(device, room.len).push(room.start);
        }
        drop(state);
        let corruption = |(index, damage)| {
            let mut zones = subjects
                .iter()
                .flat_map(|it| it.2.iter().map(move |zone| (it, zone)));
            let (&(buffer, ref record, _), &(zone, span)) = zones.nth(index)?;
            let record = record.clone();
            Some(Corruption {
                buffer,
                record,
                zone,
                span,
                damage,
            })
        };
        damage
            .into_iter()
            .flatten()
            .filter_map(corruption)
            .collect()
    }
}
