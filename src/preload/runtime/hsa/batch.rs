//! Many copies in one call, which ROCr has had since after 6.3.

use devsan_shadow::Uses;

use super::abi::recent::*;
use super::abi::*;
use super::copy::Order;
use super::{ROCR, event};
use crate::checker::{Call, Refused, Sides};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::report::sink;
use crate::sys::In;

hooks! { pub static HOOKS in ROCR, exported = true, nested = true;
    fn hsa_amd_memory_async_batch_copy(
        copies: In<BatchCopy>, len: u32, count: u32, after: In<Handle>,
    ) -> Status = |call, pass, _| {
        // SAFETY: the program passed that many copies and signals. Every version of a copy starts
        // with its number, and the rest is read only if that is known.
        unsafe {
            if len == 0 || copies.cast::<u16>().get() != Some(AMD_MEMORY_COPY_OP_VERSION) {
                warn_unknown();
                return pass();
            }
            let copies = copies.array(len);
            let BatchCopy { src_agent, dst_agent, completion, .. } = copies[0];
            let mut order = Order::new([src_agent, dst_agent], after, count, completion);
            order.polls_memory = copies.iter().any(|copy| copy.wait[1] != 0);
            order.submit(call, || check(call, copies), pass)
        }
    };
}

/// One bad copy refuses them all.
///
/// # Safety
/// As for [`entries`].
unsafe fn check(call: &Call, copies: &[BatchCopy]) -> Result<Uses, Refused> {
    let mut uses = Uses::new();
    // SAFETY: the caller's promise.
    for (dst, src, size) in copies.iter().flat_map(|copy| unsafe { entries(copy) }) {
        let checked = checker().transfer_in_place(call, Sides::linear(dst, src, size));
        let fire_all = |_: &_| copies.iter().for_each(|copy| event::fire(copy.completion));
        uses.extend(checked.inspect_err(fire_all)?);
    }
    // One signal proves nothing about a copy that has another.
    if copies
        .iter()
        .any(|copy| copy.completion != copies[0].completion)
    {
        uses.clear();
    }
    Ok(uses)
}

/// The destination, source and size of each copy that one operation stands for.
///
/// # Safety
/// Its lists must have the length that it gives.
unsafe fn entries(copy: &BatchCopy) -> Vec<(Pointer, Pointer, u64)> {
    let each = |words: u64| {
        // SAFETY: the caller's promise.
        let words = unsafe { In::from_raw(words as *const u64).array(copy.entries) };
        words.iter().copied()
    };
    let [size, _] = copy.size;
    match (copy.kind, copy.entries) {
        (AMD_MEMORY_COPY_OP_LINEAR, 0) => vec![(copy.dst, copy.src, size)],
        (AMD_MEMORY_COPY_OP_LINEAR, _) => {
            let pairs = each(copy.dst).zip(each(copy.src));
            pairs
                .zip(each(size))
                .map(|((dst, src), size)| (dst, src, size))
                .collect()
        }
        (AMD_MEMORY_COPY_OP_LINEAR_BROADCAST, _) => {
            each(copy.dst).map(|dst| (dst, copy.src, size)).collect()
        }
        _ => {
            warn_unknown();
            Vec::new()
        }
    }
}

fn warn_unknown() {
    sink::warn(
        "of the operations of hsa_amd_memory_async_batch_copy, only linear and broadcast copies are checked",
    );
}
