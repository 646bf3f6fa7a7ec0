//! Many operations in one call, which HIP has had since after 6.3. One bad one refuses them all.

use devsan_shadow::{Span, Step, Uses};
use smallvec::smallvec;

use super::HIP;
use super::abi::recent::*;
use super::abi::*;
use super::status::{answer, unless_refused};
use super::stream::{enqueue, enqueue_steps};
use crate::checker::{Call, Sides};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::report::sink;
use crate::sys::{In, Out};

hooks! { pub static HOOKS in HIP, exported = true;
    fn hipMemcpyBatchAsync(
        dsts: In<Pointer>, srcs: In<Pointer>, sizes: In<u64>, count: u64, attributes: In<CopyAttributes>,
        starts: Pointer, attribute_count: u64, failed: Out<usize>, stream: Handle,
    ) -> Status = |call, pass, _| {
        // SAFETY: the program passed lists of these lengths.
        let ([dsts, srcs, sizes], attributes) =
            unsafe { ([dsts, srcs, sizes].map(|it| it.array(count)), attributes.array(attribute_count)) };
        if attributes.iter().any(|it| it.flags & COPY_NOT_PLAIN != 0) {
            sink::warn("a hipMemcpyBatchAsync with swaps or indirect copies is not checked");
            return enqueue(call, stream, call.other_work(), pass);
        }
        let each = dsts.iter().zip(srcs).zip(sizes);
        copies(call, each.map(|((&dst, &src), &size)| Sides::linear(dst, src, size)), failed, stream, pass)
    };
    fn hipMemcpy3DBatchAsync(count: u64, list: In<BatchCopy>, failed: Out<usize>, flags: u64, stream: Handle) -> Status =
        // SAFETY: the program passed that many.
        |call, pass, _| copies(call, unsafe { list.array(count) }.iter().map(|it| it.sides()), failed, stream, pass);

    fn hipStreamBatchMemOp(stream: Handle, count: u32, list: In<ValueOperation>, flags: u32) -> Status = |call, pass, _| {
        // SAFETY: the program passed that many.
        let checked = unsafe { list.array(count) }.iter().filter_map(word).try_for_each(|it| checker().range(call, it));
        unless_refused(checked, || enqueue_steps(call, stream, smallvec![Step::Hold, Step::Notify], pass))
    };
}

fn copies(
    call: &Call,
    each: impl Iterator<Item = Sides>,
    failed: Out<usize>,
    stream: Handle,
    real: impl FnOnce() -> Status,
) -> Status {
    let mut uses = Uses::new();
    for (index, sides) in each.enumerate() {
        let Ok(more) = checker().transfer(call, sides) else {
            failed.set(index);
            return answer(INVALID_VALUE);
        };
        uses.extend(more);
    }
    enqueue(call, stream, call.work(uses), real)
}

fn word(operation: &ValueOperation) -> Option<Span> {
    let sizes = [(VALUE_OPERATIONS_32, 4), (VALUE_OPERATIONS_64, 8)];
    let (_, size) = sizes.iter().find(|it| it.0.contains(&operation.kind))?;
    Some(Span::new(operation.address, *size))
}
