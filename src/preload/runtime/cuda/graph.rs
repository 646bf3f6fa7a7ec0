//! Graphs. A captured call is checked but not submitted. What a graph does is read from its nodes
//! when it is instantiated, however they were made, and checked again at each launch.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use devsan_shadow::{Step, Uses};

use super::abi::*;
use super::driver::*;
use super::stream::Stream;
use super::{API, DRIVER, launch};
use crate::checker::{Call, Code, output};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::sys::{In, Out};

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

/// Adds a step for each node that is understood. Returns whether they all are: the bodies of
/// conditional nodes, for one, may never run.
fn add_steps(call: &Call, graph: Handle, steps: &mut Vec<Step>) -> Result<bool, Status> {
    // SAFETY: the program has just passed the graph, and there is room for `count` nodes.
    let nodes = unsafe {
        let mut count = output(|count| cuGraphGetNodes(graph, Out::NULL, count))?;
        let mut nodes = vec![0; count];
        cuGraphGetNodes(graph, Out::to_all(&mut nodes), Out::to(&mut count)).result()?;
        nodes
    };
    let transfer = |sides| checker().transfer(call, sides).map(|uses| call.work(uses));
    let mut is_understood = true;
    for node in nodes {
        // SAFETY: the node is the graph's, each query is the one for its type, and the driver gives
        // the arguments of a kernel as a launch takes them.
        unsafe {
            match output(|kind| cuGraphNodeGetType(node, kind))? {
                GRAPH_NODE_TYPE_MEMCPY => steps.extend(transfer(
                    output(|it| cuGraphMemcpyNodeGetParams(node, it))?.sides(),
                )),
                GRAPH_NODE_TYPE_MEMSET => steps.extend(transfer(
                    output(|it| cuGraphMemsetNodeGetParams(node, it))?.sides(),
                )),
                GRAPH_NODE_TYPE_KERNEL => {
                    let node = output(|it| cuGraphKernelNodeGetParams_v2(node, it))?;
                    let function = if node.function == 0 {
                        node.kernel
                    } else {
                        node.function
                    };
                    let (each, extra) = (
                        In::from_raw(node.arguments.cast()),
                        In::from_raw(node.extra.cast()),
                    );
                    steps.push(launch::check(call, function, each, extra));
                }
                GRAPH_NODE_TYPE_GRAPH => {
                    is_understood &= add_steps(
                        call,
                        output(|child| cuGraphChildGraphNodeGetGraph(node, child))?,
                        steps,
                    )?;
                }
                kind => is_understood &= kind == GRAPH_NODE_TYPE_EMPTY,
            }
        }
    }
    Ok(is_understood)
}

/// Stands for nodes that may launch any kernel, or tell the host of their progress.
fn unknown_nodes(call: &Call) -> [Step; 2] {
    [checker().launch_unknown(call, "(a graph)"), Step::Notify]
}

/// Notes that `executable` does what `graph` does now.
fn record(call: &Call, executable: Handle, graph: Handle) {
    let mut steps = Vec::new();
    if apart_from_captures(|| add_steps(call, graph, &mut steps)) != Ok(true) {
        steps.extend(unknown_nodes(call));
    }
    checker().discard_recording(API.id(executable as u64), false);
    checker().record(API.id(executable as u64), steps);
}

/// Makes a call after which `executable` no longer does what was recorded.
fn discard(executable: Handle, real: impl FnOnce() -> Status) -> Status {
    checker().discard_recording(API.id(executable as u64), false);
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
        out: Out<Handle>, graph: Handle, failed: Pointer, log: Pointer, log_size: usize,
    ) -> Status = |call, pass, _| pass().on_success(|| record(call, out.value(), graph));
    fn cuGraphInstantiateWithFlags | cuGraphInstantiateWithParams | cuGraphInstantiateWithParams_ptsz(
        out: Out<Handle>, graph: Handle, how: u64,
    ) -> Status = |call, pass, _| pass().on_success(|| record(call, out.value(), graph));

    fn cuGraphExecUpdate(executable: Handle, graph: Handle, failed: Pointer, outcome: Pointer) -> Status =
        |call, pass, _| pass().on_success(|| record(call, executable, graph));
    fn cuGraphExecUpdate_v2(executable: Handle, graph: Handle, outcome: Pointer) -> Status =
        |call, pass, _| pass().on_success(|| record(call, executable, graph));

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
        let executable = API.id(executable as u64);
        if checker().check_replay(call, executable).is_err() {
            return ERROR_INVALID_VALUE;
        }
        let mut steps = checker().recording(executable);
        if steps.is_empty() {
            steps.extend(unknown_nodes(call));
        }
        // Nodes run in any order, so a busy stream must not be blamed on the last of them.
        steps.push(call.work(Uses::new()));
        Stream::named(call, stream).submit(call, steps, pass)
    };
}
