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
use crate::sys::Out;

/// Never cleared: a capture can end in more ways than there are hooks.
static MAY_BE_CAPTURING: AtomicBool = AtomicBool::new(false);
/// How many threads are in [`unless_capturing`].
static SPOILERS: AtomicU32 = AtomicU32::new(0);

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

/// The capture of a stream, if devsan lends memory to it.
pub fn lending(stream: Stream) -> Option<Capturing> {
    let (id, _) = checker()
        .stands_in_for_pools()
        .then(|| capture_of(stream))??;
    Some(Capturing {
        capture: API.id(id),
        stream: stream.handle() as u64,
    })
}

/// Has the driver tell when the graph of a new capture has ended, with its clones, the executable
/// graphs that were made of them, and their launches. If it cannot, what is lent stays so until exit.
fn follow((id, graph): (u64, Handle)) {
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
    if !MAY_BE_CAPTURING.swap(true, SeqCst) {
        // Not for ever: a spoiler may wait for this thread, and is harmless once it is waiting.
        for _ in (0..100).take_while(|_| SPOILERS.load(SeqCst) > 0) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    real().on_success(|| {
        let capture = checker()
            .stands_in_for_pools()
            .then(|| capture_of(Stream::named(call, stream)));
        capture.flatten().into_iter().for_each(follow);
    })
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
