//! Stream captures, which many calls of devsan's own would spoil.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use super::abi::*;
use super::driver::*;
use super::stream::Stream;
use super::{API, DRIVER};
use crate::checker::{Call, Capturing, Code, output};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::{Backoff, Lock, Map, Out, map};

/// Never cleared: a capture can end in more ways than there are hooks.
static MAY_BE_CAPTURING: AtomicBool = AtomicBool::new(false);
/// How many threads are in [`unless_capturing`].
static SPOILERS: AtomicU32 = AtomicU32::new(0);
/// Those whose latest record was in a capture. A wait for any other may block, and must not hold up loans.
static CAPTURED_EVENTS: Lock<Map<Handle, ()>> = Lock::new(map());

#[inline]
pub fn may_be_capturing() -> bool {
    MAY_BE_CAPTURING.load(SeqCst)
}

/// Makes a call that would spoil any thread's capture, unless there may be one.
pub fn unless_capturing<T>(spoiler: impl FnOnce() -> T) -> Option<T> {
    SPOILERS.fetch_add(1, SeqCst);
    let result = (!may_be_capturing()).then(spoiler);
    SPOILERS.fetch_sub(1, SeqCst);
    result
}

/// The identity of a stream's capture, and the graph that it is making.
fn capture_of(stream: Stream) -> Option<(u64, Handle)> {
    let (mut id, mut graph) = (0, 0);
    // SAFETY: the program passes this stream to the driver too, and the last two may be null.
    let status = output(|status| unsafe {
        cuStreamGetCaptureInfo_v2(
            stream.handle(),
            status,
            Out::to(&mut id),
            Out::to(&mut graph),
            0,
            0,
        )
    });
    (status == Ok(STREAM_CAPTURE_STATUS_ACTIVE)).then_some((id, graph))
}

/// The capture of a stream, if devsan serves its allocations.
pub fn followed(stream: Stream) -> Option<Capturing> {
    let (id, _) = checker().follows_captures().then(|| capture_of(stream))??;
    Some(Capturing {
        capture: API.id(id),
        stream: stream.handle(),
    })
}

/// Has the driver tell when the graph of a new capture has ended, with its clones, the executable
/// graphs that were made of them, and their launches. If it cannot, its buffers are kept until exit.
fn follow(id: u64, graph: Handle) {
    extern "C" fn ended(id: u64) {
        checker().graph_ended(API.id(id));
    }
    checker().capture_began(API.id(id));
    // SAFETY: the destructor calls no driver, and the graph is given the object's one reference.
    unsafe {
        let create = |out: Out<Handle>| {
            cuUserObjectCreate(out, id, ended, 1, USER_OBJECT_NO_DESTRUCTOR_SYNC)
        };
        if let Ok(object) = output(create) {
            cuGraphRetainUserObject(graph, object, 1, GRAPH_USER_OBJECT_MOVE);
        }
    }
}

fn begin_capture(call: &Call, stream: Handle, real: impl FnOnce() -> Status) -> Status {
    // Once it is being captured, a stream can run no fill of devsan's.
    checker().poison_freed_arrays();
    if !MAY_BE_CAPTURING.swap(true, SeqCst) {
        // A concurrent `cuCtxSynchronize` would invalidate the capture, so it gets a moment to finish.
        // Waiting longer could deadlock, and it is harmless once it has begun to wait.
        Backoff::until(Duration::from_millis(100), || SPOILERS.load(SeqCst) == 0);
    }
    let stream = Stream::named(call, stream);
    stream.begin_capture(real).on_success(|| {
        let capture = checker().follows_captures().then(|| capture_of(stream));
        capture
            .flatten()
            .into_iter()
            .for_each(|(id, graph)| follow(id, graph));
    })
}

/// The program is recording `event` in a stream, or with none destroying it.
pub fn note_event(event: Handle, stream: Option<Stream>) {
    if !may_be_capturing() {
        return;
    }
    if stream.is_some_and(Stream::is_capturing) {
        CAPTURED_EVENTS.lock().insert(event, ());
    } else {
        CAPTURED_EVENTS.lock().remove(&event);
    }
}

/// Has a stream wait for an event. If that was recorded in a capture, the stream joins it.
pub fn may_join(stream: Stream, event: Handle, real: impl FnOnce() -> Status) -> Status {
    if may_be_capturing() && CAPTURED_EVENTS.lock().contains_key(&event) {
        stream.begin_capture(real)
    } else {
        real()
    }
}

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuStreamBeginCapture | cuStreamBeginCapture_ptsz(stream: Handle) -> Status = |call, pass, _| begin_capture(call, stream, pass);
    fn cuStreamBeginCapture_v2 | cuStreamBeginCapture_v2_ptsz(stream: Handle, mode: u32) -> Status =
        |call, pass, _| begin_capture(call, stream, pass);
    fn cuStreamBeginCaptureToGraph | cuStreamBeginCaptureToGraph_ptsz(
        stream: Handle, graph: Handle, nodes: Pointer, edges: Pointer, count: usize, mode: u32,
    ) -> Status = |call, pass, _| begin_capture(call, stream, pass);
    fn cuStreamBeginRecaptureToGraph | cuStreamBeginRecaptureToGraph_ptsz(
        stream: Handle, mode: u32, graph: Handle, callback: Pointer, data: Pointer,
    ) -> Status = |call, pass, _| begin_capture(call, stream, pass);
    fn cuStreamBeginCaptureToCig | cuStreamBeginCaptureToCig_ptsz(stream: Handle, parameters: Pointer) -> Status =
        |call, pass, _| begin_capture(call, stream, pass);
}
