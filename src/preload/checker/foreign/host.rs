//! The host's end of a copy, and which leaks the host still points to.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use devsan_shadow::heap::{HeapBlock, InHeap};
use devsan_shadow::{
    BufferRef, Described, Finding, Leak, Memory, Origin, Problem, Region, Role, ScopeId, Span, Use,
    Uses,
};

use crate::checker::{Call, Checker, Refused};
use crate::options::Leaks;
use crate::sys::{self, sanitizers};

/// The program's own `malloc` and `new`.
pub trait HostHeap: Sync {
    fn locate(&self, span: Span) -> InHeap;

    fn describe(&self, block: &HeapBlock) -> Described;

    /// Has the block's free announced to [`Checker::free_host_block`].
    fn track(&self, block: &HeapBlock);

    /// Whether the memory at `address`, in a freed block, is certainly the allocator's still.
    fn is_kept(&self, block: &HeapBlock, address: u64) -> bool;

    /// For each buffer: does the program point to it, be that through `readable` ones? `None` if there
    /// is no telling.
    fn reaches(&self, buffers: &[Span], readable: &[Span]) -> Option<Vec<bool>>;
}

/// When a runtime touches host memory that is not pinned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::checker) enum Pageable {
    /// It may be done with it when the call returns, even if the copy is still queued.
    Staged,
    /// When the copy runs.
    InPlace,
}

pub(in crate::checker) struct Host {
    heap: Option<&'static dyn HostHeap>,
    leaks: Leaks,
    /// Until then, no buffer can lie in the heap.
    pub has_registered: AtomicBool,
}

impl Host {
    pub fn new(leaks: Leaks) -> Self {
        Self {
            heap: None,
            leaks,
            has_registered: AtomicBool::new(false),
        }
    }
}

impl Checker {
    pub fn know(&mut self, heap: &'static dyn HostHeap) {
        self.host.heap = Some(heap);
    }

    /// Checks a side that is in no buffer, or in one that may be registered host memory.
    #[inline(never)]
    pub(in crate::checker) fn check_host_side(
        &self,
        call: &Call,
        (mut region, role): (Region, Role),
        (buffer, mut pageable): (Option<BufferRef>, Pageable),
        uses: &mut Uses,
    ) -> Result<(), Refused> {
        if let Some(buffer) = buffer {
            let Some(start) = self.host_address(buffer, region.start) else {
                return Ok(());
            };
            (region.start, pageable) = (start, Pageable::InPlace);
        }
        if let Some(heap) = self.host.heap.filter(|_| region.hull().len > 0) {
            match heap.locate(region.hull()) {
                InHeap::Inside(block) if pageable == Pageable::InPlace => {
                    uses.extend(self.track(heap, &block).map(|buffer| Use { buffer, role }));
                }
                InHeap::Inside(_) | InHeap::Unknown => {}
                verdict => self.report_host_side(call, heap, verdict, region, role)?,
            }
        }
        match buffer {
            None if sanitizers::has_asan() => self.check_poison(call, region, role),
            _ => Ok(()),
        }
    }

    /// Where the host has the byte at `address` of a buffer, if that is registered memory.
    fn host_address(&self, buffer: BufferRef, address: u64) -> Option<u64> {
        let state = self.state();
        let record = state.shadow.get(buffer)?;
        let start = record.user.start;
        let host = state.aliases.get(&start).unwrap_or(&start);
        (record.origin == Origin::Registered).then(|| host + (address - start))
    }

    /// The registered memory that devices know by `start` is at `host` for the host.
    pub fn note_alias(&self, start: u64, host: u64) {
        self.state().aliases.insert(start, host);
    }

    fn track(&self, heap: &dyn HostHeap, block: &HeapBlock) -> Option<BufferRef> {
        let known = {
            let shadow = &self.state().shadow;
            let is_current =
                |&buffer: &BufferRef| block.is_tracked && shadow[buffer].user == block.span;
            shadow.heap_block_at(block.span.start).filter(is_current)
        };
        known.or_else(|| {
            let described = heap.describe(block);
            heap.track(block);
            self.state().shadow.track_heap_block(described)
        })
    }

    #[cold]
    fn report_host_side(
        &self,
        call: &Call,
        heap: &dyn HostHeap,
        verdict: InHeap,
        region: Region,
        role: Role,
    ) -> Result<(), Refused> {
        let span = region.hull();
        let (problem, address, block) = match verdict {
            InHeap::Astride(block) => {
                // A pitch may lead from one block to another.
                let is_stray = |row| matches!(heap.locate(row), InHeap::Astride(_));
                let is_inside = |row| matches!(heap.locate(row), InHeap::Inside(_));
                let starts_inside = block.span.contains(span.start);
                let is_guilty = match starts_inside {
                    true => !region.each_row().all(is_inside),
                    false => region.each_row().any(is_stray),
                };
                if !is_guilty {
                    return Ok(());
                }
                let end = block.span.start + block.span.len;
                let address = if starts_inside { end } else { span.start };
                (Problem::OutOfBounds { role, span }, address, block)
            }
            InHeap::Freed(block) if self.has_no_new_owner(heap, &block, span.start) => {
                let (len, kernel) = (Some(span.len), None);
                (Problem::StaleUse { role, len, kernel }, span.start, block)
            }
            _ => return Ok(()),
        };
        // AddressSanitizer allocates in some of its interceptors, where no hook sees it.
        let is_clean = |row| sanitizers::first_poisoned(row).is_none();
        let is_clean_to_asan = sanitizers::has_asan() && region.each_row().all(is_clean);
        // Another thread may have been writing the record while it was read.
        if is_clean_to_asan || heap.locate(span) != verdict {
            return Ok(());
        }
        let finding = Finding {
            problem,
            address,
            site: None,
            buffer: Some(heap.describe(&block)),
        };
        // A suppressed copy goes ahead, as it would if the heap were not known.
        match self.report(call, finding) {
            true => Err(Refused),
            false => Ok(()),
        }
    }

    fn has_no_new_owner(&self, heap: &dyn HostHeap, block: &HeapBlock, address: u64) -> bool {
        heap.is_kept(block, address)
            || !sys::is_mapped(address) && self.allocation_at(address).is_none()
    }

    #[cold]
    fn check_poison(&self, call: &Call, region: Region, role: Role) -> Result<(), Refused> {
        let Some(poisoned) = region.each_row().find_map(sanitizers::first_poisoned) else {
            return Ok(());
        };
        let span = region.hull();
        let problem = match poisoned.freed {
            true => Problem::StaleUse {
                role,
                len: Some(span.len),
                kernel: None,
            },
            false => Problem::HostPoisoned { role, span },
        };
        Err(self.refuse(
            call,
            Finding {
                problem,
                address: poisoned.address,
                site: None,
                buffer: None,
            },
        ))
    }

    /// The program is freeing a block that is tracked. Returns whether work still uses it.
    pub fn free_host_block(&self, call: &Call, start: u64) -> bool {
        let tracked = {
            let shadow = &self.state().shadow;
            shadow
                .heap_block_at(start)
                .map(|buffer| (buffer, shadow[buffer].clone()))
        };
        tracked.is_some_and(|(buffer, record)| {
            let is_in_flight = self.report_if_in_flight(call, buffer, &record, |_| true);
            let site = call.site();
            self.state().shadow.free_heap_block(buffer, site);
            is_in_flight
        })
    }

    /// Says of each leak how much of it is reachable, or leaves that part out.
    pub(in crate::checker) fn sort_out(&self, leaks: &mut Vec<Leak>, scope: Option<ScopeId>) {
        let Some(heap) = self.host.heap else { return };
        // A search takes long in a large process, and most leaks of one are of this kind.
        leaks.retain(|leak| !self.sink.excuses(leak, scope));
        if leaks.is_empty() {
            return;
        }
        let (mut buffers, mut readable) = (Vec::new(), self.state().shadow.host_readable());
        for leak in leaks.iter() {
            buffers.extend(&leak.spans);
            // Those of a context that has just ended are live no more.
            if leak.first.memory != Memory::Device {
                readable.extend(&leak.spans);
            }
        }
        let Some(reached) = heap.reaches(&buffers, &readable) else {
            return;
        };
        let mut reached = reached.into_iter();
        leaks.retain_mut(|leak| {
            let reached: Vec<_> = reached.by_ref().take(leak.spans.len()).collect();
            leak.judge(&reached, self.host.leaks == Leaks::Lost)
        });
    }

    #[inline(always)]
    pub(in crate::checker) fn looks_at_host(&self, buffer: Option<BufferRef>) -> bool {
        match buffer {
            Some(_) => self.host.heap.is_some() && self.host.has_registered.load(Relaxed),
            None => self.host.heap.is_some() || sanitizers::has_asan(),
        }
    }
}
