//! devsan's own work in a stream: the common part of [`Stream`](crate::checker::Stream), and releasing
//! blocks with no wait for the program's streams.

use std::marker::PhantomData;
use std::sync::OnceLock;
use std::time::Duration;

use devsan_shadow::{Block, Pattern, Piece, Span};

use super::Dialect;
use super::abi::*;
use crate::checker::{DeviceError, Fence, output};
use crate::report::sink;
use crate::sys::Backoff;

/// How long a [`ReleaseStream`] may take. It can share a hardware queue with a stream that is blocked.
const RELEASE_TIMEOUT: Duration = Duration::from_millis(100);

/// A stream that exists. Only a fill may be given to one that is being captured.
pub struct RawStream<S>(Handle, PhantomData<S>);

impl<S: Dialect> RawStream<S> {
    /// # Safety
    /// The stream must exist for as long as the value does.
    pub unsafe fn new(handle: Handle) -> Self {
        Self(handle, PhantomData)
    }

    fn enqueue(call: impl FnOnce() -> S) -> Result<(), DeviceError> {
        S::quietly(call).result().map_err(S::into)
    }

    /// # Safety
    /// The piece must be devsan's to write when the stream gets to it.
    pub unsafe fn fill(&self, piece: Piece, pattern: Pattern) -> Result<(), DeviceError> {
        // SAFETY: the caller's promise.
        Self::enqueue(|| unsafe {
            match piece {
                Piece::Byte { address, value } => (S::CALLS.set_bytes)(address, value, 1, self.0),
                Piece::Words { address, count } => {
                    (S::CALLS.set_words)(address, pattern.0, count, self.0)
                }
            }
        })
    }

    /// A failure leaves the span as it is.
    ///
    /// # Safety
    /// The span must be devsan's to write when the stream gets to it.
    pub unsafe fn fill_span(&self, span: Span, pattern: Pattern) {
        // SAFETY: the caller's promise.
        let fill = |piece| unsafe { self.fill(piece, pattern) };
        if let Err(DeviceError::Failed(why)) = pattern.pieces(span).try_for_each(fill) {
            sink::limit(format_args!(
                "some new memory is not filled, so reads of its unwritten bytes may be missed: {why}"
            ));
        }
    }

    /// # Safety
    /// Both sides must be allocated when the stream gets to them, and `to` must be pinned.
    pub unsafe fn save(&self, from: Span, to: Pointer) -> Result<(), DeviceError> {
        // SAFETY: the caller's promise.
        Self::enqueue(|| unsafe { (S::CALLS.copy_to_host)(to, from.start, from.len, self.0) })
    }

    pub fn record(&self, fence: Fence) -> Result<Fence, DeviceError> {
        // SAFETY: a fence is an event of devsan's that outlasts the stream.
        Self::enqueue(|| unsafe { (S::CALLS.record_event)(fence.0, self.0) }).map(|()| fence)
    }

    pub fn wait_for(&self, fence: Fence) {
        // SAFETY: a fence is an event of devsan's, and its device has not ended.
        S::quietly(|| unsafe { (S::CALLS.wait_for_event)(self.0, fence.0, 0) });
    }

    pub fn release(&self, block: Block) {
        // SAFETY: only the checker has a `Block`, and it hands each over once.
        S::quietly(|| unsafe { (S::CALLS.free_async)(block.span.start, self.0) });
    }
}

/// A fence for the streams of the current context.
pub fn new_fence<S: Dialect>() -> Result<Fence, S> {
    // SAFETY: it only makes an event.
    S::quietly(|| output(|out| unsafe { (S::CALLS.create_event)(out, EVENT_DISABLE_TIMING) }))
        .map(Fence)
}

/// A stream of devsan's own that only frees. An ordinary free would wait for every stream of the
/// program's, and one of those may be waiting for this thread. It ends with its context.
#[derive(Default)]
pub struct ReleaseStream(OnceLock<Handle>);

impl ReleaseStream {
    /// Frees device memory that no work is using. The context must be current, and this thread
    /// [apart from captures](Dialect::apart_from_captures). `false` if the stream cannot be made now,
    /// as on a full device.
    pub fn release<S: Dialect>(&self, blocks: &[Block]) -> bool {
        // The runtime clamps the priority to its highest, whose queues ordinary streams do not share.
        let create = || {
            // SAFETY: it only makes a stream.
            let made =
                output(|out| unsafe { (S::CALLS.create_stream)(out, STREAM_NON_BLOCKING, -100) });
            made.ok().map(|handle| self.0.get_or_init(|| handle))
        };
        let Some(&handle) = self.0.get().or_else(create) else {
            return false;
        };
        // SAFETY: the stream lasts as long as the context.
        unsafe {
            blocks
                .iter()
                .for_each(|&block| RawStream::<S>::new(handle).release(block));
            // Only a wait hands the memory on to other kinds of allocation. A query does not.
            if Backoff::until(RELEASE_TIMEOUT, || {
                (S::CALLS.query_stream)(handle) != S::NOT_READY
            }) {
                (S::CALLS.synchronize_stream)(handle);
            }
        }
        true
    }
}
