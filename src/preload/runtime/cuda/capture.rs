//! Stream captures, which many calls of devsan's own would spoil.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use super::DRIVER;
use super::abi::*;
use crate::process::hook::hooks;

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

fn begin_capture(real: impl FnOnce() -> Status) -> Status {
    if !MAY_BE_CAPTURING.swap(true, SeqCst) {
        // Not for ever: a spoiler may wait for this thread, and is harmless once it is waiting.
        for _ in (0..100).take_while(|_| SPOILERS.load(SeqCst) > 0) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    real()
}

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuStreamBeginCapture | cuStreamBeginCapture_ptsz(stream: Handle) -> Status = |_, pass, _| begin_capture(pass);
    fn cuStreamBeginCapture_v2 | cuStreamBeginCapture_v2_ptsz(stream: Handle, mode: u32) -> Status =
        |_, pass, _| begin_capture(pass);
    fn cuStreamBeginCaptureToGraph | cuStreamBeginCaptureToGraph_ptsz(
        stream: Handle, graph: Handle, nodes: Pointer, edges: Pointer, count: usize, mode: u32,
    ) -> Status = |_, pass, _| begin_capture(pass);
    fn cuStreamBeginRecaptureToGraph | cuStreamBeginRecaptureToGraph_ptsz(
        stream: Handle, mode: u32, graph: Handle, callback: Pointer, data: Pointer,
    ) -> Status = |_, pass, _| begin_capture(pass);
    fn cuStreamBeginCaptureToCig | cuStreamBeginCaptureToCig_ptsz(stream: Handle, parameters: Pointer) -> Status =
        |_, pass, _| begin_capture(pass);
}
