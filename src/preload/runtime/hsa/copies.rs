//! Copies and fills.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use devsan_shadow::{Lane, Origin, Region, Uses};

use super::abi::*;
use super::{ROCR, list, session, signals, unless_from_hip};
use crate::checker::{self, Refused};
use crate::process::Call;
use crate::process::hook::hooks;

hooks! { pub static HOOKS in ROCR, exported = true;
    fn hsa_memory_copy(dst: Pointer, src: Pointer, size: u64) -> Status =
        |call, pass, _| unless_from_hip(call, pass, || {
            checker::copy(call, any_memory(dst, size), any_memory(src, size))?;
            pass().ok()
        });
    fn hsa_amd_memory_fill(dst: Pointer, value: u32, words: u64) -> Status =
        |call, pass, _| unless_from_hip(call, pass, || {
            checker::fill(call, Region::linear(dst, words.saturating_mul(4)))?;
            pass().ok()
        });
}

// Nested, because HIP's copies are not checked here but can block a queue all the same.
hooks! { pub static ASYNC_HOOKS in ROCR, exported = true, nested = true;
    fn hsa_amd_memory_async_copy(
        dst: Pointer, dst_agent: Handle, src: Pointer, src_agent: Handle, size: u64,
        count: u32, after: *const Handle, done: Handle,
    ) -> Status = |call, pass, _| {
        // SAFETY: the program passed that many signals.
        let order = unsafe { Order::new([src_agent, dst_agent], after, count, done) };
        order.copy(call, Region::linear(dst, size), Region::linear(src, size), pass)
    };
    fn hsa_amd_memory_async_copy_on_engine(
        dst: Pointer, dst_agent: Handle, src: Pointer, src_agent: Handle, size: u64,
        count: u32, after: *const Handle, done: Handle, engine: u32, force: bool,
    ) -> Status = |call, pass, _| {
        // SAFETY: the program passed that many signals.
        let order = unsafe { Order::new([src_agent, dst_agent], after, count, done) };
        order.copy(call, Region::linear(dst, size), Region::linear(src, size), pass)
    };
    fn hsa_amd_memory_async_copy_rect(
        dst: Option<&Pitched>, dst_offset: Option<&Dim3>, src: Option<&Pitched>,
        src_offset: Option<&Dim3>, range: Option<&Dim3>, agent: Handle, direction: u32,
        count: u32, after: *const Handle, done: Handle,
    ) -> Status = |call, pass, _| {
        // SAFETY: the program passed that many signals.
        let order = unsafe { Order::new([agent; 2], after, count, done) };
        match rectangle(dst, dst_offset, range).zip(rectangle(src, src_offset, range)) {
            Some((dst, src)) => order.copy(call, dst, src, pass),
            None => pass(),
        }
    };
}

impl From<Refused> for Status {
    fn from(_: Refused) -> Self {
        STATUS_ERROR_INVALID_ARGUMENT
    }
}

/// A side of a blocking copy, which takes any host memory and so is not bound by a lock on a
/// part of it.
fn any_memory(start: Pointer, size: u64) -> Region {
    let is_locked = checker::lookup(start).is_some_and(|known| known.origin == Origin::Registered);
    Region::linear(start, if is_locked { 0 } else { size })
}

fn rectangle(
    side: Option<&Pitched>,
    offset: Option<&Dim3>,
    range: Option<&Dim3>,
) -> Option<Region> {
    let &Pitched { base, pitch, slice } = side?;
    let ([x, y, z], [width, rows, slices]) = (offset?.map(u64::from), range?.map(u64::from));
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

impl Order<'_> {
    /// # Safety
    /// `after` is null or points to `count` signals, and outlives the result.
    pub unsafe fn new(agents: [Handle; 2], after: *const Handle, count: u32, done: Handle) -> Self {
        // SAFETY: the caller's promise.
        let after = unsafe { list(after, count) };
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
        let check = || checker::copy(call, dst, src).inspect_err(|_| signals::fire(self.done));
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
        unless_from_hip(call, admit, || {
            let uses = check()?;
            // Noted first: once the copy is made, another thread may see it end and reuse its signal.
            if let Some(session) = &session {
                let device = session.device_among(&self.agents);
                let waits = self.after.iter().copied().map(signals::awaited);
                let rest = [checker::work(call, uses), signals::completion(self.done)];
                checker::submit(call, device, new_lane(), waits.chain(rest));
            }
            admit().ok().inspect_err(|_| signals::unwatch(self.done))
        })
    }

    fn is_gated(&self) -> bool {
        // SAFETY: the program is handing these signals to a GPU.
        self.polls_memory
            || self
                .after
                .iter()
                .any(|&signal| unsafe { signals::value_of(signal) } != 0)
    }
}

/// Nothing but signals orders copies, so each is alone in its lane.
fn new_lane() -> Lane {
    /// No handle of a lane, which is an address of the host's, has these bits.
    static NEXT: AtomicU64 = AtomicU64::new(0xa5 << 56);
    Lane(NEXT.fetch_add(1, Relaxed))
}
