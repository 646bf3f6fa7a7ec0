//! Verifying freed blocks in the order of a stream, so that they can move on without a wait.
//!
//! The stream compares a batch of canaries and leaves the result in pinned memory. Whatever it is
//! given later may use the blocks again. The result is judged once the stream has got that far.

use devsan_shadow::{
    Buffer, BufferRef, Corruption, Damage, DeviceId, Job, Memory, Pattern, Span, Step, Uses, Work,
    Zones,
};
use hashbrown::HashMap;

use super::{Stream, fill};
use crate::checker::canaries::Reason;
use crate::checker::timeline::StreamRef;
use crate::checker::{Checker, DeviceError, State};

/// Pinned memory is allocated in at least this amount.
const CHUNK: u64 = 1 << 20;

/// Gives the address of so many bytes of pinned memory. It may be asked once.
pub type ResultBuffer<'a> = &'a mut dyn FnMut(u64) -> Result<u64, DeviceError>;

/// Reads the result that a stream has left at an address: the damage, by the index of its zone.
pub type Reader = unsafe fn(u64, &[Span]) -> Vec<(usize, Damage)>;

pub(in crate::checker) struct AsyncCheck {
    /// Of the stream, which the pinned memory ends with.
    device: DeviceId,
    subjects: Vec<Subject>,
    /// The zones of them all, in order.
    spans: Vec<Span>,
    result: Span,
    read: Reader,
}

struct Subject {
    buffer: BufferRef,
    /// A copy, as the block may have been reused or released by the time that it is judged.
    record: Buffer,
    zones: Zones,
}

/// The starts of unused pieces of pinned memory, by device and size.
#[derive(Default)]
pub(in crate::checker) struct ResultBuffers(HashMap<DeviceId, HashMap<u64, Vec<u64>>>);

impl ResultBuffers {
    fn of(&mut self, device: DeviceId, len: u64) -> &mut Vec<u64> {
        self.0.entry(device).or_default().entry(len).or_default()
    }

    pub fn end_device(&mut self, device: DeviceId) {
        self.0.remove(&device);
    }
}

impl State {
    /// For a result that has been read, and that no stream will write again.
    pub(in crate::checker) fn keep_result_buffer(&mut self, device: DeviceId, result: Span) {
        if self.devices.contains_key(&device) {
            self.result_buffers
                .of(device, result.len)
                .push(result.start);
        }
    }
}

/// [`Stream::check`] for a stream that can only copy and fill.
///
/// # Safety
/// The zones must be devsan's to write when the stream gets to them.
pub unsafe fn check_by_copying(
    stream: &dyn Stream,
    zones: &[Span],
    result: ResultBuffer,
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
    let mut to = result(zones.iter().map(|zone| zone.len).sum())?;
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
    /// Has a stream verify freed blocks of a device, which no other work may be using when it gets
    /// to them. Returns whether it will.
    pub(in crate::checker) fn check_in_stream(
        &self,
        device: DeviceId,
        stream: StreamRef,
        blocks: &[BufferRef],
    ) -> bool {
        self.poll_checks(stream.id);
        let state = self.state();
        let subject = |&buffer: &BufferRef| {
            let record = state.shadow.get(buffer)?.clone();
            let zones = state.shadow.zones(&record, Job::Read);
            Some(Subject {
                buffer,
                record,
                zones,
            })
        };
        let subjects: Vec<_> = blocks.iter().filter_map(subject).collect();
        let attached = state.devices.get(&device).cloned();
        drop(state);
        // To the program, the check is a part of the last of these frees.
        let Some((attached, site)) =
            attached.zip(subjects.last().and_then(|last| last.record.ended))
        else {
            return false;
        };
        let zones = subjects.iter().flat_map(|subject| &subject.zones);
        let spans: Vec<_> = zones.map(|&(_, span)| span).collect();
        let (mut result, mut read) = (Span::default(), None);
        let recorded = self.enqueue_fenced(&attached, stream, || {
            let mut pin = |len| {
                self.result_buffer(stream.stream, len)
                    .inspect(|&span| result = span)
                    .map(|span| span.start)
            };
            // SAFETY: the blocks are freed, and still allocated when the stream gets to them.
            read = Some(unsafe { stream.stream.check(&spans, &mut pin) }?);
            Ok(())
        });
        let Some((recorded, read)) = recorded.zip(read) else {
            return false;
        };
        let (lane, state) = (recorded.lane, &mut *self.state());
        let step = Step::Work(Work {
            downloads: None,
            site,
            kernel: None,
            uses: Uses::new(),
        });
        self.note_step(state, lane, step, state.shadow.last_scope());
        let check = AsyncCheck {
            device: lane.device,
            subjects,
            spans,
            result,
            read,
        };
        state.add_fence(recorded, blocks, Some(check));
        true
    }

    pub(in crate::checker) fn result_buffer(
        &self,
        stream: &dyn Stream,
        len: u64,
    ) -> Result<Span, DeviceError> {
        let (device, len) = (stream.lane().device, len.next_power_of_two());
        if let Some(start) = self.state().result_buffers.of(device, len).pop() {
            return Ok(Span::new(start, len));
        }
        let chunk = Span::new(stream.pin(len.max(CHUNK))?, len.max(CHUNK));
        let others = chunk.pieces(len).skip(1).map(|piece| piece.start);
        self.state().result_buffers.of(device, len).extend(others);
        Ok(Span::new(chunk.start, len))
    }

    /// Reports the results of checks that their streams have finished. Returns the number of findings.
    pub(in crate::checker) fn judge_checks(&self, checks: Vec<AsyncCheck>) -> usize {
        let corruptions: Vec<_> = checks
            .iter()
            .flat_map(|check| self.corruptions_in(check))
            .collect();
        if corruptions.is_empty() {
            return 0;
        }
        self.investigate(Vec::new(), corruptions, Reason::default())
    }

    fn corruptions_in(&self, check: &AsyncCheck) -> Vec<Corruption> {
        let AsyncCheck {
            device,
            result,
            read,
            ..
        } = *check;
        let attached = self
            .attached(device)
            .filter(|attached| self.has_canaries(attached, Memory::Host));
        // SAFETY: the memory lasts as long as the device, and the stream has filled it for this reader.
        let damage = attached
            .and_then(|attached| attached.enter(|| unsafe { read(result.start, &check.spans) }));
        self.state().keep_result_buffer(device, result);
        let corruption = |(index, damage)| {
            let mut zones = (check.subjects.iter())
                .flat_map(|subject| subject.zones.iter().map(move |zone| (subject, zone)));
            let (subject, &(zone, span)) = zones.nth(index)?;
            let (buffer, record) = (subject.buffer, subject.record.clone());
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
