//! HIP's side of [`VirtualMemory`], from HIP 6 on.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use devsan_shadow::{Lane, Span};

use super::abi::*;
use super::device::{self, Kind};
use super::event::{hipEventDestroy, hipEventQuery, hipEventRecord};
use super::memory::hipMalloc;
use super::virtual_memory::{hipMemAddressFree, hipMemAddressReserve};
use super::{context, stream};
use crate::checker::{Code, Device, Fence, Paging, VirtualMemory, output};
use crate::process::checker;
use crate::runtime::cuda_like::stream::new_fence;
use crate::runtime::cuda_like::{Dialect, guard};
use crate::runtime::hsa::{self, gaps};
use crate::sys::Backoff;

/// How long the default stream may take before it counts as blocked.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
/// How long it is given after that, until it moves again.
const SECOND_CHANCE: Duration = Duration::from_millis(2);

pub struct Mapper {
    ordinal: Ordinal,
    ready: OnceLock<Option<Ready>>,
    was_blocked: AtomicBool,
}

struct Ready {
    paging: Paging,
    has_only_peers: bool,
    /// An ordinary buffer of this GPU. ROCr does not say whose a mapping is.
    sample: Pointer,
    beneath: Arc<dyn Device>,
}

impl Mapper {
    pub fn new(ordinal: Ordinal) -> Self {
        Self {
            ordinal,
            ready: OnceLock::new(),
            was_blocked: AtomicBool::new(false),
        }
    }

    fn ready(&self) -> Option<&Ready> {
        self.ready.get()?.as_ref()
    }

    /// The GPU as ROCr drives it, once it may have mappings.
    pub fn beneath(&self) -> Option<Arc<dyn Device>> {
        Some(self.ready()?.beneath.clone())
    }

    fn calls<T>(&self, calls: impl FnOnce() -> Result<T, Status>) -> Option<T> {
        Status::apart_from_captures(|| context::on(self.ordinal, calls)).ok()
    }

    fn survey(&self) -> Result<Ready, Status> {
        let paging = (context::major_version() >= 6).then(|| guard::paging::<Status>(self.ordinal));
        let paging = paging.flatten().ok_or(NOT_SUPPORTED)?;
        // SAFETY: it only allocates. The sample is kept, as a free waits for every stream.
        let sample = output(|out| unsafe { hipMalloc(out, 1) })?;
        let beneath = hsa::device_at(sample).ok_or(NOT_SUPPORTED)?;
        Ok(Ready {
            paging,
            has_only_peers: guard::has_only_peers::<Status>(self.ordinal),
            sample,
            beneath,
        })
    }

    fn free_addresses(&self, span: Span) {
        // SAFETY: the reservation is devsan's, and has no mapping.
        self.calls(|| unsafe { hipMemAddressFree(span.start, span.len) }.result());
    }
}

/// Whether the default stream gets to its end in time.
fn default_stream_drains(timeout: Duration) -> Result<bool, Status> {
    let Fence(event) = new_fence::<Status>()?;
    // SAFETY: the event is made and destroyed here.
    unsafe {
        hipEventRecord(event, 0);
        let has_drained = Backoff::until(timeout, || hipEventQuery(event) != NOT_READY);
        hipEventDestroy(event);
        Ok(has_drained)
    }
}

impl VirtualMemory for Mapper {
    fn paging(&self, _size: u64) -> Option<Paging> {
        let ready = self.ready.get_or_init(|| self.calls(|| self.survey()));
        Some(ready.as_ref()?.paging)
    }

    fn obstacle(&self) -> Option<&'static str> {
        // HIP does not stage a copy of mapped memory, so a GPU that is no peer would fault on it.
        if self.ready().is_some_and(|ready| !ready.has_only_peers) {
            return Some("some GPUs cannot reach each other's memory");
        }
        // HIP maps in the default stream and waits for it, perhaps behind work that this thread has yet to release.
        let timeout = if self.was_blocked.load(Relaxed) {
            SECOND_CHANCE
        } else {
            DRAIN_TIMEOUT
        };
        let lane = Lane::new(device::attach(self.ordinal, Kind::Device), 0);
        let is_busy = || Ok(stream::is_default_accessible() && !default_stream_drains(timeout)?);
        let is_blocked = checker().borrow_default(lane, || self.calls(is_busy)) == Some(Some(true));
        self.was_blocked.store(is_blocked, Relaxed);
        is_blocked.then_some("HIP maps memory in the default stream, which stayed busy")
    }

    fn reserve(&self, len: u64) -> Option<u64> {
        gaps::reserve(len)
    }

    fn unreserve(&self, reservation: Span) {
        gaps::unreserve(reservation);
    }

    fn map(&self, span: Span) -> Option<u64> {
        let _exclusive = gaps::exclusive();
        let take = || {
            self.calls(|| {
                // SAFETY: HIP takes the addresses only if they are free.
                output(|out| unsafe { hipMemAddressReserve(out, span.len, 0, span.start, 0) })
            })
        };
        gaps::hand_over(span, take, |other| self.free_addresses(other))?;
        let open_to_host = || {
            self.ready()
                .and_then(|ready| hsa::open_to_host(span, ready.sample))
                .ok_or(NOT_SUPPORTED)
        };
        self.calls(|| {
            // SAFETY: HIP has just reserved the span.
            unsafe { guard::map(self.ordinal, span, open_to_host) }
                .inspect_err(|_| self.free_addresses(span))
        })
    }

    fn unmap(&self, span: Span, handle: u64) {
        let _exclusive = gaps::exclusive();
        self.calls(|| {
            // SAFETY: both are from `map`, and nothing uses them.
            unsafe { guard::unmap::<Status>(span, handle) };
            Ok(())
        });
        gaps::take_back(span, |span| self.free_addresses(span));
    }

    fn is_stalled(&self) -> bool {
        false
    }
}
