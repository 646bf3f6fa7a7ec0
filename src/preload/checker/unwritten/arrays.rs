//! Filling the arrays of a framework's cache. Work may still be using the block of a new array, so its fill has to take its turn.

use std::collections::BTreeMap;

use devsan_shadow::{Array, BufferRef, DeviceId, Home, Lane, Marker, Memory, Pattern, Span, Step};
use hashbrown::{HashMap, HashSet};

use crate::checker::{Checker, Fence};

/// A kernel judges a narrow load by the aligned bytes around it, so an array is filled up to a multiple of this.
const GRANULE: u64 = 16;

struct Fill {
    home: Lane,
    /// The other lanes that have been made to wait for it.
    followers: Vec<Lane>,
    /// It comes right behind. A later one could be behind work that waits for the other lane.
    fence: Fence,
}

/// A fence costs nearly as much as a fill, and many programs never need one.
/// While all work is a framework's own and in one default stream, a later fence is as good.
#[derive(Default)]
struct Fencing {
    only_lane: Option<Lane>,
    /// Other work has come, so fences can be put off no longer.
    is_due: bool,
    /// An array stays here until it has its fence. Else a second thread would find nothing to wait for while the first records it.
    put_off: HashSet<BufferRef>,
}

/// A default stream goes by a number that is no address. Any other could be destroyed, captured or another thread's by the time of its fences.
fn is_default(lane: Lane) -> bool {
    lane.handle <= 1 && lane.thread == 0
}

impl Fencing {
    /// Returns whether the fence for a fill in `lane` can wait.
    fn put_off(&mut self, lane: Lane, array: BufferRef) -> bool {
        !self.is_due
            && is_default(lane)
            && *self.only_lane.get_or_insert(lane) == lane
            && self.put_off.insert(array)
    }

    /// Comes before `steps`. Returns the arrays that need their fences first, and their lane.
    fn admit(&mut self, lane: Lane, steps: &[Step]) -> (Lane, Vec<BufferRef>) {
        let ends_by_itself = |step: &Step| match step {
            Step::Work(work) => work.is_stock(),
            Step::Signal(_) => true,
            Step::Wait(_) | Step::Hold | Step::Notify => false,
        };
        let home = *self.only_lane.get_or_insert(lane);
        self.is_due = self.is_due || home != lane || !steps.iter().all(ends_by_itself);
        let due = self.is_due.then_some(&self.put_off);
        (home, due.into_iter().flatten().copied().collect())
    }
}

#[derive(Default)]
pub(in crate::checker) struct ArrayFills {
    of_live: HashMap<BufferRef, Fill>,
    fencing: Fencing,
    spare_fences: HashMap<DeviceId, Vec<Fence>>,
    /// What captures have been given since a graph was last made.
    captured: Ranges,
    /// What any capture has been given or has freed. A graph may have yet to read it.
    left_to_graphs: Ranges,
}

/// The end and the start of each. They do not overlap.
#[derive(Default)]
struct Ranges(BTreeMap<u64, u64>);

impl Ranges {
    /// Returns whether it had any of these bytes before.
    fn add(&mut self, span: Span) -> bool {
        let (mut start, mut end, mut had_some) = (span.start, span.start + span.len, false);
        while let Some((&their_end, &their_start)) = self
            .0
            .range(start + 1..)
            .next()
            .filter(|(_, start)| **start < end)
        {
            self.0.remove(&their_end);
            (start, end, had_some) = (start.min(their_start), end.max(their_end), true);
        }
        self.0.insert(end, start);
        had_some
    }
}

impl ArrayFills {
    #[inline]
    pub fn forget_array(&mut self, array: BufferRef) {
        if !self.fencing.put_off.is_empty() {
            self.fencing.put_off.remove(&array);
        }
        if !self.of_live.is_empty()
            && let Some(Fill { home, fence, .. }) = self.of_live.remove(&array)
        {
            self.keep_spare(home, fence);
        }
    }

    fn keep_spare(&mut self, lane: Lane, fence: Fence) {
        self.spare_fences
            .entry(lane.device)
            .or_default()
            .push(fence);
    }

    fn add(&mut self, array: BufferRef, home: Lane, fence: Fence) {
        self.of_live.insert(
            array,
            Fill {
                home,
                followers: Vec::new(),
                fence,
            },
        );
    }

    /// Its handle may come back for a stream that has waited for nothing.
    pub fn forget_lane(&mut self, lane: Lane) {
        for fill in self.of_live.values_mut() {
            fill.followers.retain(|&other| other != lane);
        }
    }

    pub fn forget_captures(&mut self) {
        self.captured.0.clear();
    }

    /// A capture has freed this. Its nodes may read it all the same, and have yet to run.
    pub fn leave_to_graph(&mut self, span: Span) {
        self.left_to_graphs.add(span);
    }
}

impl Checker {
    /// For an array that has just been allocated. `fill` writes a span in the order of the stream that is its home.
    #[inline]
    pub fn fill_array(&self, Array { size, block, home }: Array, fill: impl FnOnce(Span, Pattern)) {
        if !self.detect_uninitialized {
            return;
        }
        let (span, state) = (
            Span::new(block.start, size.next_multiple_of(GRANULE).min(block.len)),
            self.state(),
        );
        // The host may write managed memory at once, ahead of any stream.
        let slab = state
            .shadow
            .block_at(block.start)
            .map(|slab| &state.shadow[slab])
            .filter(|slab| slab.memory == Memory::Device);
        let gpu_of = |device| Some(state.devices.get(&device)?.place.gpu);
        // The default stream of another GPU has no order with the work that last used the block.
        let is_ordered = |slab_device| !matches!(home, Home::Stream(lane) if gpu_of(slab_device) != gpu_of(lane.device));
        let can_fill = slab.is_some_and(|slab| is_ordered(slab.device));
        drop(state);
        match home {
            Home::Stream(lane) if can_fill => {
                fill(span, Pattern::UNWRITTEN);
                self.fence_fill(lane, block.start);
            }
            Home::Graph if can_fill => self.fill_in_capture(span, fill),
            _ => self.sink.limit("an array in managed memory, or of an unknown stream, is not filled, so reads of its unwritten bytes may be missed"),
        }
    }

    /// For memory that a capture has just been given, and that lasts between the runs of its graph. `add_node` has each run fill it.
    /// That would destroy an input which the program writes between the runs, so it is done only where earlier nodes would too.
    pub fn fill_in_capture(&self, span: Span, add_node: impl FnOnce(Span, Pattern)) {
        if !self.detect_uninitialized {
            return;
        }
        let mut state = self.state();
        let may_be_needed = state.array_fills.left_to_graphs.add(span);
        let is_reused = state.array_fills.captured.add(span);
        let is_idle = state
            .shadow
            .block_at(span.start)
            .is_some_and(|slab| !state.shadow.may_be_in_use(slab));
        drop(state);
        if is_reused {
            add_node(span, Pattern::UNWRITTEN);
        } else if is_idle && !may_be_needed {
            // SAFETY: no pending work has the block, and the program has yet to be given this part of it.
            unsafe { self.fill_at_once(span.start, &[span], Pattern::UNWRITTEN) };
        }
    }

    /// For an array that is about to be freed while some stream may be being captured.
    #[cold]
    pub fn leave_array_to_graph(&self, address: u64) {
        let state = &mut *self.state();
        if let Some(array) = state.shadow.array_at(address) {
            state.array_fills.leave_to_graph(state.shadow[array].block);
        }
    }

    fn fence_fill(&self, lane: Lane, address: u64) -> Option<()> {
        let mut state = self.state();
        let array = state.shadow.array_at(address)?;
        if !state.array_fills.fencing.put_off(lane, array) {
            drop(state);
            let fence = self.record_fill_fence(lane)?;
            self.state().array_fills.add(array, lane, fence);
        }
        Some(())
    }

    /// Another thread may have done the same meanwhile. Its fence stands, as this one could be behind that thread's work.
    fn fence_fill_late(&self, lane: Lane, array: BufferRef) {
        let fence = self.record_fill_fence(lane);
        let fills = &mut self.state().array_fills;
        match (fills.fencing.put_off.remove(&array), fence) {
            (true, Some(fence)) => fills.add(array, lane, fence),
            (false, Some(fence)) => fills.keep_spare(lane, fence),
            (_, None) => {}
        }
    }

    fn record_fill_fence(&self, lane: Lane) -> Option<Fence> {
        let mut state = self.state();
        let spares = state.array_fills.spare_fences.get_mut(&lane.device);
        let spare = spares.and_then(Vec::pop);
        self.borrow_stream(state, lane, |stream| stream.record_fence(spare).ok())?
    }

    /// Has `lane` wait for the fills of other streams' arrays among these steps. A program that knows a new array to be idle may use it
    /// on any stream at once, and a late fill would destroy what that writes.
    #[cold]
    pub(in crate::checker) fn await_array_fills(&self, lane: Lane, steps: &[Step]) {
        let (home, unfenced) = self.state().array_fills.fencing.admit(lane, steps);
        for array in unfenced {
            self.fence_fill_late(home, array);
        }
        let (mut due, mut state) = (Vec::new(), self.state());
        for used in steps
            .iter()
            .filter_map(Step::work)
            .flat_map(|work| &work.uses)
        {
            if let Some(fill) = state
                .array_fills
                .of_live
                .get_mut(&used.buffer)
                .filter(|fill| fill.home != lane && !fill.followers.contains(&lane))
            {
                due.push((fill.home, fill.fence));
                fill.followers.push(lane);
            }
        }
        if !due.is_empty() {
            self.borrow_stream(state, lane, |stream| {
                for (home, fence) in due {
                    self.borrow(self.state(), Marker::Idle(home), || {
                        stream.wait_for_fence(home, fence)
                    });
                }
            });
        }
    }
}
