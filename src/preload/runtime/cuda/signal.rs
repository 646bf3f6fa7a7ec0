//! What a stream may wait for, or tell the host by, other than an event.

use devsan_shadow::{Span, Step};
use smallvec::smallvec;

use super::DRIVER;
use super::abi::*;
use super::stream::{Stream, enqueue};
use crate::checker::{Call, unless_refused};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::In;

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuLaunchHostFunc | cuLaunchHostFunc_ptsz(stream: Handle, function: Pointer, data: Pointer) -> Status =
        |call, pass, _| enqueue(call, stream, Step::Notify, pass);
    fn cuLaunchHostFunc_v2 | cuLaunchHostFunc_v2_ptsz | cuStreamAddCallback | cuStreamAddCallback_ptsz(
        stream: Handle, function: Pointer, data: Pointer, flags: u32,
    ) -> Status = |call, pass, _| enqueue(call, stream, Step::Notify, pass);

    fn cuStreamWaitValue32 | cuStreamWaitValue32_ptsz | cuStreamWaitValue32_v2 | cuStreamWaitValue32_v2_ptsz(
        stream: Handle, address: Pointer, value: u32, flags: u32,
    ) -> Status = |call, pass, _| on_word(call, stream, Span::new(address, 4), Step::Hold, pass);
    fn cuStreamWaitValue64 | cuStreamWaitValue64_ptsz | cuStreamWaitValue64_v2 | cuStreamWaitValue64_v2_ptsz(
        stream: Handle, address: Pointer, value: u64, flags: u32,
    ) -> Status = |call, pass, _| on_word(call, stream, Span::new(address, 8), Step::Hold, pass);
    fn cuStreamWriteValue32 | cuStreamWriteValue32_ptsz | cuStreamWriteValue32_v2 | cuStreamWriteValue32_v2_ptsz(
        stream: Handle, address: Pointer, value: u32, flags: u32,
    ) -> Status = |call, pass, _| on_word(call, stream, Span::new(address, 4), Step::Notify, pass);
    fn cuStreamWriteValue64 | cuStreamWriteValue64_ptsz | cuStreamWriteValue64_v2 | cuStreamWriteValue64_v2_ptsz(
        stream: Handle, address: Pointer, value: u64, flags: u32,
    ) -> Status = |call, pass, _| on_word(call, stream, Span::new(address, 8), Step::Notify, pass);
    fn cuStreamBatchMemOp | cuStreamBatchMemOp_ptsz | cuStreamBatchMemOp_v2 | cuStreamBatchMemOp_v2_ptsz(
        stream: Handle, count: u32, operations: In<WordOperation>, flags: u32,
    ) -> Status = |call, pass, _| {
        // SAFETY: the driver reads `count` of them.
        let mut words = unsafe { operations.array(count) }.iter().filter_map(WordOperation::word);
        unless_refused(words.try_for_each(|word| checker().range(call, word)), || both_ways(call, stream, pass))
    };

    fn cuSignalExternalSemaphoresAsync | cuSignalExternalSemaphoresAsync_ptsz(
        semaphores: Pointer, parameters: Pointer, count: u32, stream: Handle,
    ) -> Status = |call, pass, _| enqueue(call, stream, Step::Notify, pass);
    fn cuWaitExternalSemaphoresAsync | cuWaitExternalSemaphoresAsync_ptsz(
        semaphores: Pointer, parameters: Pointer, count: u32, stream: Handle,
    ) -> Status = |call, pass, _| enqueue(call, stream, Step::Hold, pass);
    /// These order the stream with the work of a graphics API.
    fn cuGraphicsMapResources | cuGraphicsMapResources_ptsz | cuGraphicsUnmapResources | cuGraphicsUnmapResources_ptsz(
        count: u32, resources: Pointer, stream: Handle,
    ) -> Status = |call, pass, _| both_ways(call, stream, pass);
    /// It writes to another machine, which may answer.
    fn cuFabricCpyBatchAsync | cuFabricCpyBatchAsync_ptsz(count: usize, copies: Pointer, flags: u64, stream: Handle) -> Status =
        |call, pass, _| both_ways(call, stream, pass);
}

impl WordOperation {
    fn word(&self) -> Option<Span> {
        match self.kind {
            STREAM_MEM_OP_WAIT_VALUE_32 | STREAM_MEM_OP_WRITE_VALUE_32 => {
                Some(Span::new(self.address, 4))
            }
            STREAM_MEM_OP_WAIT_VALUE_64 | STREAM_MEM_OP_WRITE_VALUE_64 => {
                Some(Span::new(self.address, 8))
            }
            _ => None,
        }
    }
}

fn on_word(
    call: &Call,
    stream: Handle,
    word: Span,
    step: Step,
    real: impl FnOnce() -> Status,
) -> Status {
    unless_refused(checker().range(call, word), || {
        enqueue(call, stream, step, real)
    })
}

fn both_ways(call: &Call, stream: Handle, real: impl FnOnce() -> Status) -> Status {
    Stream::named(call, stream).submit(call, smallvec![Step::Hold, Step::Notify], real)
}
