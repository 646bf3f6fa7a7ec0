//! Copies and fills.

use devsan_shadow::{Origin, Region, Uses};

use super::abi::*;
use super::guarded::{self, Guarded};
use super::{ROCR, event, session, unless_from_hip};
use crate::checker::{Call, Code, Refused, Sides, Steps, unless_refused};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::In;

hooks! { pub static HOOKS in ROCR, exported = true;
    fn hsa_memory_copy(dst: Pointer, src: Pointer, size: u64) -> Status = |call, pass, _| {
        let copy = || guarded::copy(dst, src, size, pass);
        unless_from_hip(pass, || blocking(call, Sides::copy(any_memory(dst, size), any_memory(src, size)), copy))
    };
    fn hsa_amd_memory_fill(dst: Pointer, value: u32, words: u64) -> Status = |call, pass, _| {
        let fill = || Guarded::at(dst).map_or_else(pass, |buffer| buffer.fill(dst, value, words));
        unless_from_hip(pass, || blocking(call, Sides::writing(Region::linear(dst, words.saturating_mul(4))), fill))
    };
    fn hsa_amd_ais_file_read(file: u64, dst: Pointer, size: u64, offset: i64, copied: Pointer, error: Pointer) -> Status =
        |call, pass, _| unless_from_hip(pass, || blocking(call, Sides::writing(Region::linear(dst, size)), pass));
    fn hsa_amd_ais_file_write(file: u64, src: Pointer, size: u64, offset: i64, copied: Pointer, error: Pointer) -> Status =
        |call, pass, _| unless_from_hip(pass, || blocking(call, Sides::reading(Region::linear(src, size)), pass));
}

// Nested, because HIP's copies are not checked here but can block a queue all the same.
hooks! { pub static ASYNC_HOOKS in ROCR, exported = true, nested = true;
    fn hsa_amd_memory_async_copy(
        dst: Pointer, dst_agent: Handle, src: Pointer, src_agent: Handle, size: u64,
        count: u32, after: In<Handle>, done: Handle,
    ) -> Status = |call, pass, _| {
        // SAFETY: the program passed that many signals.
        let order = unsafe { Order::new([src_agent, dst_agent], after, count, done) };
        order.copy(call, Region::linear(dst, size), Region::linear(src, size), pass)
    };
    fn hsa_amd_memory_async_copy_on_engine(
        dst: Pointer, dst_agent: Handle, src: Pointer, src_agent: Handle, size: u64,
        count: u32, after: In<Handle>, done: Handle, engine: u32, force: bool,
    ) -> Status = |call, pass, _| {
        // SAFETY: the program passed that many signals.
        let order = unsafe { Order::new([src_agent, dst_agent], after, count, done) };
        order.copy(call, Region::linear(dst, size), Region::linear(src, size), pass)
    };
    fn hsa_amd_memory_async_copy_rect(
        dst: In<Pitched>, dst_offset: In<Dim3>, src: In<Pitched>,
        src_offset: In<Dim3>, range: In<Dim3>, agent: Handle, direction: u32,
        count: u32, after: In<Handle>, done: Handle,
    ) -> Status = |call, pass, _| {
        // SAFETY: the program passed that many signals.
        let order = unsafe { Order::new([agent; 2], after, count, done) };
        match rectangle(dst, dst_offset, range).zip(rectangle(src, src_offset, range)) {
            Some((dst, src)) => order.copy(call, dst, src, pass),
            None => pass(),
        }
    };
}

pub fn blocking(call: &Call, sides: Sides, real: impl FnOnce() -> Status) -> Status {
    unless_refused(checker().transfer(call, sides), real).on_success(|| checker().copied(call))
}

/// A side of a blocking copy, which takes any host memory and so is not bound by a lock on a
/// part of it.
fn any_memory(start: Pointer, size: u64) -> Region {
    let is_locked = checker()
        .lookup(start)
        .is_some_and(|known| known.origin == Origin::Registered);
    Region::linear(start, if is_locked { 0 } else { size })
}

fn rectangle(side: In<Pitched>, offset: In<Dim3>, range: In<Dim3>) -> Option<Region> {
    let Pitched { base, pitch, slice } = side.get()?;
    let ([x, y, z], [width, rows, slices]) =
        (offset.get()?.map(u64::from), range.get()?.map(u64::from));
    let rows = Region::planar(base, width, rows, pitch);
    Some(
        Region {
            slices,
            slice_pitch: slice,
            ..rows
        }
        .at(x, y, z),
    )
}

/// Where and when an asynchronous copy runs.
pub struct Order<'a> {
    /// The first GPU among them does the work.
    agents: [Handle; 2],
    after: &'a [Handle],
    done: Handle,
    /// It waits for more than signals.
    pub polls_memory: bool,
}

impl<'a> Order<'a> {
    /// # Safety
    /// `after` must be null or point to `count` signals. They and `done` must be null or exist.
    pub unsafe fn new(
        agents: [Handle; 2],
        after: In<'a, Handle>,
        count: u32,
        done: Handle,
    ) -> Self {
        // SAFETY: the caller's promise.
        let after = unsafe { after.array(count) };
        Self {
            agents,
            after,
            done,
            polls_memory: false,
        }
    }

    fn copy(&self, call: &Call, dst: Region, src: Region, real: impl Fn() -> Status) -> Status {
        // ROCr accepts an empty copy and then forgets it, signal and all.
        if dst.hull().len == 0 {
            return real();
        }
        let check = || {
            checker()
                .transfer_in_place(call, Sides::copy(dst, src))
                .inspect_err(|_| event::fire(self.done))
        };
        self.submit(call, check, real)
    }

    pub fn submit(
        &self,
        call: &Call,
        check: impl FnOnce() -> Result<Uses, Refused>,
        real: impl Fn() -> Status,
    ) -> Status {
        let is_valid = self.done != 0 && !self.after.contains(&0);
        let session = session::current().filter(|_| is_valid);
        let admit = || match &session {
            Some(session) if self.is_gated() => session.transfers.admit_gated(&real),
            _ => real(),
        };
        unless_from_hip(admit, || {
            let Ok(uses) = check() else {
                return STATUS_ERROR_INVALID_ARGUMENT;
            };
            let Some(session) = &session else {
                return real();
            };
            // SAFETY: these signals exist, as `new` demands. Likewise below.
            let waits = self
                .after
                .iter()
                .map(|&signal| unsafe { event::awaited(signal) });
            let mut steps: Steps = waits.chain([call.work(uses)]).collect();
            // SAFETY: as above.
            steps.push(unsafe { event::completion(self.done) });
            // Nothing but signals orders copies, so each is in no lane. Once it is made, another
            // thread may see it end and reuse its signal.
            let status = checker().submit_early(
                call,
                session.device_among(&self.agents),
                None,
                steps,
                admit,
            );
            if !status.is_ok() {
                event::unwatch(self.done);
            }
            status
        })
    }

    fn is_gated(&self) -> bool {
        // SAFETY: the program is handing these signals to a GPU.
        self.polls_memory
            || self
                .after
                .iter()
                .any(|&signal| unsafe { event::value_of(signal) } != 0)
    }
}
