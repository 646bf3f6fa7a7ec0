//! Scans the inputs of PyTorch's own kernels for unwritten memory, in their stream.

use devsan_shadow::{Lane, Pattern};

use super::abi::Handle;
use super::channel;
use super::checked::Launch;
use super::context::Context;
use crate::checker::{Call, Input, Param, ParamKind, Signature, Words};
use crate::clients::aten::Reader;
use crate::process::checker;
use crate::runtime::cuda_like::arguments;

const BYTES_PER_BLOCK: u64 = 4 << 10;
/// Enough to fill any GPU.
const MOST_BLOCKS: u64 = 4096;

/// Comes just before `launch`, in the `stream` of `lane`.
///
/// # Safety
/// The arguments must be those of a launch of a kernel with this signature.
#[cold]
pub unsafe fn inputs(
    call: &Call,
    (context, stream, lane): (&Context, Handle, Lane),
    (reader, signature): (Reader, &Signature),
    launch: &Launch,
) -> Option<()> {
    let (last, channel) = (signature.params.last()?, context.shared.channel().ok()?);
    // SAFETY: the caller's promise. The first parameter of a reader has at least these four bytes.
    let read = unsafe { arguments::reader(launch.each, launch.extra) };
    let count = read(&Param {
        index: 0,
        offset: 0,
        size: 4,
        kind: ParamKind::Untyped,
    });
    let (output, spans) = reader.operands(u32::from_ne_bytes(*count.first_chunk()?), read(last))?;
    for span in spans {
        let input = Input {
            span,
            element: reader.element,
            kernel: signature.name,
            output,
        };
        checker().scan_input(call, lane, input, |Words { span, step }, result| {
            let blocks = span.len.div_ceil(BYTES_PER_BLOCK).min(MOST_BLOCKS) as usize;
            let arguments = [
                span.start,
                span.len,
                step,
                Pattern::UNWRITTEN.0.into(),
                result,
            ];
            // SAFETY: these are the kernel's parameters, and it reads only what the program's next kernel will.
            Ok(context.shared.enter(|| unsafe {
                channel::launch(
                    channel.scan,
                    blocks,
                    stream,
                    arguments.map(|word| word as usize),
                )
            })??)
        });
    }
    Some(())
}
