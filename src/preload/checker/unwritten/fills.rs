//! What new memory starts out with.

use std::sync::atomic::Ordering::Relaxed;

use devsan_shadow::{Array, BufferRef, Home, Lane, Memory, Pattern, Region, Span, Step};
use hashbrown::HashMap;
use smallvec::{SmallVec, smallvec};

use crate::checker::{Checker, Fence};

/// A kernel judges a narrow load by the aligned bytes around it, so an array is filled up to a multiple of this.
const GRANULE: u64 = 16;

#[derive(Default)]
pub(in crate::checker) struct ArrayFills {
    /// For each live array, the lane that fills it, and then the others that have been made to wait for that.
    lanes: HashMap<BufferRef, SmallVec<[Lane; 1]>>,
    fences: HashMap<Lane, Fence>,
}

impl ArrayFills {
    #[inline]
    pub fn forget_array(&mut self, array: BufferRef) {
        if !self.lanes.is_empty() {
            self.lanes.remove(&array);
        }
    }

    pub fn forget_lane(&mut self, lane: Lane) {
        self.lanes.retain(|_, lanes| {
            let is_its_own = lanes[0] == lane;
            lanes.retain(|other| *other != lane);
            !is_its_own
        });
    }
}

impl Checker {
    /// The pattern for new memory, if the options ask for one.
    #[inline]
    pub fn fresh_pattern(&self) -> Option<Pattern> {
        let nans = self.nan_fill.load(Relaxed).then_some(Pattern::NAN);
        self.detect_uninitialized
            .then_some(Pattern::UNWRITTEN)
            .or(nans)
    }

    /// The one that checked kernels are to look for.
    pub fn pattern_for_kernels(&self) -> Option<u32> {
        self.detect_uninitialized.then_some(Pattern::UNWRITTEN.0)
    }

    /// For an array that has just been allocated. `fill` writes a span in the order of the stream that is its home.
    #[inline]
    pub fn fill_array(&self, Array { size, block, home }: Array, fill: impl FnOnce(Span, Pattern)) {
        let Some(pattern) = self.fresh_pattern() else {
            return;
        };
        let state = self.state();
        let gpu_of = |device| Some(state.devices.get(&device)?.place.gpu);
        let slab = state
            .shadow
            .block_at(block.start)
            .map(|slab| &state.shadow[slab]);
        let is_ordered = match home {
            // The default stream of another GPU has no order with the work that last used the block.
            Home::Stream(lane) => {
                slab.is_some_and(|slab| gpu_of(slab.device) == gpu_of(lane.device))
            }
            Home::Graph => true,
            Home::Unknown => false,
        };
        // The host may write managed memory at once, ahead of any stream.
        let is_on_device = slab.is_none_or(|slab| slab.memory == Memory::Device);
        drop(state);
        if !(is_ordered && is_on_device) {
            return self.sink.limit("an array in managed memory, or of an unknown stream, is not filled, so reads of its unwritten bytes may be missed");
        }
        fill(
            Span::new(block.start, size.next_multiple_of(GRANULE).min(block.len)),
            pattern,
        );
        let state = &mut *self.state();
        if let (Home::Stream(lane), Some(array)) = (home, state.shadow.array_at(block.start)) {
            state.array_fills.lanes.insert(array, smallvec![lane]);
        }
    }

    /// Has `lane` wait for the fills of other streams' arrays among these steps. A program that knows a new array to be idle may use it
    /// on any stream at once, and a late fill would destroy what that writes.
    #[cold]
    pub(in crate::checker) fn await_array_fills(&self, lane: Lane, steps: &[Step]) {
        let (mut homes, mut state) = (Vec::new(), self.state());
        for used in steps
            .iter()
            .filter_map(Step::work)
            .flat_map(|work| &work.uses)
        {
            if let Some(lanes) = state
                .array_fills
                .lanes
                .get_mut(&used.buffer)
                .filter(|lanes| !lanes.contains(&lane))
            {
                homes.extend(Some(lanes[0]).filter(|home| !homes.contains(home)));
                lanes.push(lane);
            }
        }
        drop(state);
        let borrow = |lane: Lane| self.ask(lane.device, |device| device.streams()?.borrow(lane))?;
        for home in homes {
            let spare = self.state().array_fills.fences.get(&home).copied();
            if let Some((filler, user)) = borrow(home).zip(borrow(lane))
                && let Ok(fence) = filler.record_fence(spare)
            {
                user.wait_for_fence(home, fence);
                self.state().array_fills.fences.insert(home, fence);
            }
        }
    }

    /// `rows` are what the program has asked for of a pitched buffer that it has yet to be given. The rest is not its to write.
    pub fn fill_between_rows(&self, rows: Region) {
        if !self.detect_uninitialized || rows.width >= rows.row_pitch {
            return;
        }
        let state = self.state();
        let attached = state
            .shadow
            .block_at(rows.start)
            .and_then(|buffer| state.devices.get(&state.shadow[buffer].device).cloned());
        drop(state);
        let gaps = Vec::from_iter(
            Region {
                width: rows.row_pitch - rows.width,
                ..rows.at(rows.width, 0, 0)
            }
            .each_row(),
        );
        if let Some(attached) =
            attached.filter(|attached| self.has_canaries(attached, Memory::Device))
        {
            // SAFETY: the block is allocated, and the program has yet to be given it.
            attached
                .enter(|| unsafe { self.fill_on(&attached, Memory::Device, &gaps, Pattern::NAN) });
        }
    }
}
