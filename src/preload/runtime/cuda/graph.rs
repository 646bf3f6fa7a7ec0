//! Graphs. A captured call is checked but not submitted. What a graph does is read from its nodes
//! when it is instantiated, however they were made, and checked again at each launch.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use devsan_shadow::Step;

use super::abi::*;
use super::copy::{check_copy, check_memset};
use super::driver::*;
use super::launch;
use super::stream::Stream;
use crate::checker;
use crate::process::Call;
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

/// Adds a step for each node that is understood. The bodies of conditional nodes may never run.
fn add_steps(call: &Call, graph: Handle, steps: &mut Vec<Step>) -> Result<(), Status> {
    // SAFETY: the program has just passed the graph, and there is room for `count` nodes.
    let nodes = unsafe {
        let mut count = get(|count| cuGraphGetNodes(graph, std::ptr::null_mut(), count))?;
        let mut nodes = vec![0; count];
        cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count).result()?;
        nodes
    };
    for node in nodes {
        // SAFETY: the node is the graph's, and each query is the one for its type.
        let uses = unsafe {
            match get(|kind| cuGraphNodeGetType(node, kind))? {
                GRAPH_NODE_TYPE_MEMCPY => {
                    check_copy(call, &get(|it| cuGraphMemcpyNodeGetParams(node, it))?)
                }
                GRAPH_NODE_TYPE_MEMSET => {
                    check_memset(call, &get(|it| cuGraphMemsetNodeGetParams(node, it))?)
                }
                GRAPH_NODE_TYPE_KERNEL => {
                    let node = get(|it| cuGraphKernelNodeGetParams_v2(node, it))?;
                    let function = if node.function == 0 {
                        node.kernel
                    } else {
                        node.function
                    };
                    steps.push(launch::check(call, function, node.arguments, node.extra));
                    continue;
                }
                GRAPH_NODE_TYPE_GRAPH => {
                    add_steps(
                        call,
                        get(|child| cuGraphChildGraphNodeGetGraph(node, child))?,
                        steps,
                    )?;
                    continue;
                }
                _ => continue,
            }
        };
        steps.extend(uses.map(|uses| checker::work(call, uses)));
    }
    Ok(())
}

/// Once the driver has agreed, notes that `executable` does what `graph` does now.
fn record(
    call: &Call,
    status: Status,
    executable: impl FnOnce() -> Handle,
    graph: Handle,
) -> Status {
    if status == SUCCESS {
        let (executable, mut steps) = (executable() as u64, Vec::new());
        // Captured now, one stack serves every node, however routine its kernel is.
        call.site();
        // The steps before a node that cannot be read still hold.
        let _ = apart_from_captures(|| add_steps(call, graph, &mut steps));
        checker::discard_recording(executable, false);
        checker::record(executable, steps);
    }
    status
}

fn instantiated(call: &Call, status: Status, place: *mut Handle, graph: Handle) -> Status {
    // SAFETY: the driver has just stored the executable graph there.
    record(call, status, || unsafe { *place }, graph)
}

/// Makes a call after which `executable` no longer does what was recorded.
fn discard(executable: Handle, real: impl FnOnce() -> Status) -> Status {
    checker::discard_recording(executable as u64, false);
    real()
}

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuStreamBeginCapture | cuStreamBeginCapture_ptsz(stream: Handle) -> Status = |_, pass, _| begin_capture(pass);
    fn cuStreamBeginCapture_v2 | cuStreamBeginCapture_v2_ptsz(stream: Handle, mode: u32) -> Status =
        |_, pass, _| begin_capture(pass);
    fn cuStreamBeginCaptureToGraph | cuStreamBeginCaptureToGraph_ptsz(
        stream: Handle, graph: Handle, nodes: Pointer, edges: Pointer, count: usize, mode: u32,
    ) -> Status = |_, pass, _| begin_capture(pass);

    fn cuGraphInstantiate | cuGraphInstantiate_v2(
        place: *mut Handle, graph: Handle, failed: Pointer, log: Pointer, log_size: usize,
    ) -> Status = |call, pass, _| instantiated(call, pass(), place, graph);
    fn cuGraphInstantiateWithFlags | cuGraphInstantiateWithParams | cuGraphInstantiateWithParams_ptsz(
        place: *mut Handle, graph: Handle, how: u64,
    ) -> Status = |call, pass, _| instantiated(call, pass(), place, graph);

    fn cuGraphExecUpdate(executable: Handle, graph: Handle, failed: Pointer, outcome: Pointer) -> Status =
        |call, pass, _| record(call, pass(), || executable, graph);
    fn cuGraphExecUpdate_v2(executable: Handle, graph: Handle, outcome: Pointer) -> Status =
        |call, pass, _| record(call, pass(), || executable, graph);

    fn cuGraphExecKernelNodeSetParams | cuGraphExecKernelNodeSetParams_v2 | cuGraphExecNodeSetParams
    | cuGraphExecChildGraphNodeSetParams(executable: Handle, node: Handle, parameters: Pointer) -> Status =
        |_, pass, _| discard(executable, pass);
    fn cuGraphExecMemcpyNodeSetParams | cuGraphExecMemsetNodeSetParams(
        executable: Handle, node: Handle, parameters: Pointer, context: Handle,
    ) -> Status = |_, pass, _| discard(executable, pass);
    fn cuGraphNodeSetEnabled(executable: Handle, node: Handle, enabled: u32) -> Status =
        |_, pass, _| discard(executable, pass);
    fn cuGraphExecDestroy(executable: Handle) -> Status = |_, pass, _| discard(executable, pass);

    fn cuGraphLaunch | cuGraphLaunch_ptsz(executable: Handle, stream: Handle) -> Status = |call, pass, _| {
        if checker::check_replay(call, executable as u64).is_err() {
            return ERROR_INVALID_VALUE;
        }
        checker::before_unknown_launch();
        let (stream, status) = (Stream::named(call, stream), pass());
        stream.submitted(call, status, checker::recording(executable as u64));
        // Nodes run in any order, and some are not recorded: a last step stands for the rest.
        stream.enqueued(call, status, None)
    };
}
