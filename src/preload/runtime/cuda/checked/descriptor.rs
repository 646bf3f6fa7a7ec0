//! The descriptors of the Tensor Memory Accelerator.

use devsan_shadow::Span;

use crate::checker::{Code, Descriptor};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::runtime::cuda::DRIVER;
use crate::runtime::cuda::abi::*;
use crate::sys::{In, Out};

/// The size of an element, by `CUtensorMapDataType`. Later types are packed.
const ELEMENT_BYTES: [u64; 13] = [1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4];

/// From the first byte of a tensor to its last. The innermost dimension has no stride.
fn extent(kind: u32, dimensions: &[u64], strides: &[u64]) -> Option<u64> {
    let (row, outer) = dimensions.split_first()?;
    let row = row.checked_mul(*ELEMENT_BYTES.get(kind as usize)?)?;
    outer
        .iter()
        .zip(strides)
        .try_fold(row, |all, (count, &stride)| {
            all.checked_add(count.checked_sub(1)?.checked_mul(stride)?)
        })
}

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuTensorMapEncodeTiled(
        out: Out<Descriptor>, kind: u32, rank: u32, start: Pointer, dimensions: In<u64>, strides: In<u64>,
        tile: Pointer, steps: Pointer, interleave: u32, swizzle: u32, promotion: u32, fill: u32,
    ) -> Status = |_, pass, _| pass().on_success(|| {
        // SAFETY: the driver has read as many.
        let len = unsafe { extent(kind, dimensions.array(rank), strides.array(rank.saturating_sub(1))) };
        if let (Some(descriptor), Some(len), 0) = (out.get(), len, interleave) {
            checker().note_descriptor(descriptor, Span::new(start, len));
        }
    });

    fn cuTensorMapReplaceAddress(descriptor: Out<Descriptor>, start: Pointer) -> Status = |_, pass, _| {
        let before = descriptor.get().and_then(|descriptor| checker().tensor_of(descriptor));
        pass().on_success(|| if let Some((descriptor, tensor)) = descriptor.get().zip(before) {
            checker().note_descriptor(descriptor, Span { start, ..tensor });
        })
    };
}
