//! Blocks from the program's own allocation call, and how much padding they can afford.

use devsan_shadow::{Backing, Fit, Memory, Padding, Span};

use super::{Allocation, Placed};
use crate::checker::{Checker, Code, Counter, Request};
use crate::clients::sharing;

/// Drivers align a buffer of this size to a page of the GPU, and RDMA code rounds down to those.
const LARGE: u64 = 1 << 20;
const GPU_PAGE: u64 = 64 << 10;
/// Redzones may add one part in so many of a device's memory, unless `padding_mb` is given.
const SHARE: u64 = 16;

/// The block to ask for, and how a buffer lies in it.
#[derive(Clone, Copy)]
struct Plan {
    len: u64,
    padding: Padding,
    align: u64,
    /// It has only the padding that the driver's rounding gives for nothing.
    is_over_budget: bool,
}

impl Checker {
    /// `real` allocates so many bytes. It is called last with the size that the program asked for, so
    /// its errors are the program's own.
    pub(in crate::checker) fn place_in_block<E: Code>(
        &self,
        allocation: &Allocation,
        real: &mut dyn FnMut(u64) -> Result<u64, E>,
    ) -> Result<Placed, E> {
        let Allocation {
            request, attached, ..
        } = allocation;
        let size = request.size;
        let budget = self
            .padding_budget
            .or_else(|| Some(attached.total_memory()? / SHARE));
        let padding = self.padding_for(allocation);
        let mut state = self.state();
        let left =
            budget.map(|budget| budget.saturating_sub(state.shadow.padding_on(attached.place.gpu)));
        let plan = Self::plan(allocation, padding, left);
        let place = |block: Span| plan.padding.place(block, size, plan.align);
        let key = allocation.key(false, plan.len);
        let cached = key.and_then(|key| state.reuse_block(allocation, key, Fit::SameSize, &place));
        drop(state);

        let backing = if allocation.stream.is_some() {
            Backing::Pool
        } else {
            Backing::Driver
        };
        let mut obtain = |len| {
            let block = Span::new(real(len)?, len);
            Ok::<_, E>(self.record_block(allocation, block, backing, &place))
        };
        let placed = match cached.map_or_else(|| obtain(plan.len), Ok) {
            Ok(placed) => placed,
            Err(error) if error.is_out_of_memory() => {
                self.retry(Some((attached, request)), || {
                    // What is still cached after a flush cannot be released without a wait.
                    let larger = || {
                        self.state().reuse_block(
                            allocation,
                            allocation.key(false, size)?,
                            Fit::LongEnough,
                            &place,
                        )
                    };
                    let unpadded = |error| if plan.len == size { Err(error) } else { Ok(()) };
                    obtain(plan.len)
                        .or_else(|error| unpadded(error).and_then(|()| obtain(size)))
                        .or_else(|error| larger().ok_or(error))
                })?
            }
            // Padding can take a buffer past the driver's limit on one allocation.
            Err(_) if plan.len != size => self.retrying(|| obtain(size))?,
            Err(error) => return Err(error),
        };
        if plan.is_over_budget {
            self.sink.count(Counter::OverBudget);
            self.warn("padding_mb is used up, so some buffers have short redzones or none");
        } else if placed.1.block.len == size && plan.len > size {
            self.warn(
                "a buffer did not fit with its redzones, so writes around it are not checked",
            );
        }
        Ok(placed)
    }

    /// Whoever maps a block's descriptor takes its first byte for the buffer's.
    fn padding_for(
        &self,
        Allocation {
            request, attached, ..
        }: &Allocation,
    ) -> Padding {
        let is_at_risk = attached.capabilities.exports_descriptors
            && !request.migrates
            && self.padding.front > 0;
        match sharing::foreseen().filter(|_| is_at_risk && !self.insists_on_front) {
            Some(sharer) => {
                self.sink
                    .limit(&format!("no front redzones, as {}", sharer.doing()));
                Padding {
                    front: 0,
                    ..self.padding
                }
            }
            None => self.padding,
        }
    }

    /// `left` is what remains of the budget, if there is one.
    fn plan(allocation: &Allocation, padding: Padding, left: Option<u64>) -> Plan {
        let Request {
            size,
            align,
            granted,
            pad,
            memory,
            ..
        } = allocation.request;
        let is_wanted = pad && padding.back > 0 && (align == 0 || align.is_power_of_two());
        let align = if size >= LARGE {
            align.max(GPU_PAGE)
        } else {
            align
        };
        let full = padding
            .block_size(size, align, granted)
            .filter(|_| is_wanted);
        let footprint = allocation.attached.capabilities.footprint;
        let is_affordable = |len| {
            memory == Memory::Host
                || left.is_none_or(|left| footprint(len) - footprint(size) <= left)
        };
        let (padding, len) = match full {
            None => (Padding::NONE, size),
            Some(len) if is_affordable(len) => (padding, len),
            Some(_) => padding.within(size, footprint(size)),
        };
        Plan {
            len,
            padding,
            align,
            is_over_budget: full.is_some_and(|full| full != len),
        }
    }
}
