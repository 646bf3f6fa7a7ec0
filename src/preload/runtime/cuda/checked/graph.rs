//! Twins in graphs. Only the executable graph gets them, as no query reads that back.

use std::sync::Arc;

use super::{Launch, Substitute, with_arguments};
use crate::checker::{Call, CheckedLaunch, Code, output};
use crate::options;
use crate::process::checker;
use crate::report::sink;
use crate::runtime::cuda::abi::*;
use crate::runtime::cuda::context::Context;
use crate::runtime::cuda::driver::*;
use crate::runtime::cuda::graph::{
    cuGraphExecKernelNodeSetParams_v2, cuGraphExecUpdate_v2, is_device_updatable,
};
use crate::runtime::cuda::launch;
use crate::runtime::cuda_like::Dialect;
use crate::runtime::cuda_like::graph::handles_of;
use crate::sys::{In, Lock, Map, Out, map};

/// `CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH`. Kernels launch such a graph, as it was last uploaded.
const DEVICE_LAUNCH: u64 = 4;

/// By node, the program's own kernels. `None` is one that is not checked.
type Nodes = Map<Handle, Option<CheckedLaunch>>;

/// What one launch of a graph runs of those.
#[derive(Clone)]
pub struct Replay {
    pub checked: Arc<[CheckedLaunch]>,
    unchecked: u64,
}

/// Each has its replay once it has been launched as it is now.
static GRAPHS: Lock<Map<Handle, (Nodes, Option<Replay>)>> = Lock::new(map());

impl Replay {
    pub fn of(executable: Handle) -> Option<Self> {
        let mut graphs = GRAPHS.lock();
        let (nodes, replay) = graphs.get_mut(&executable)?;
        let gather = || Self {
            checked: nodes.values().flatten().cloned().collect(),
            unchecked: nodes.values().filter(|launch| launch.is_none()).count() as u64,
        };
        Some(replay.get_or_insert_with(gather).clone())
    }

    pub fn count(&self) {
        checker().count_launches(self.checked.len() as u64, self.unchecked);
    }
}

/// The kernel nodes of a graph and its children.
fn kernel_nodes(graph: Handle) -> Vec<(Handle, KernelNode)> {
    // SAFETY: the node exists, and each query is the one for its type.
    let within = |node| unsafe {
        match output(|kind| cuGraphNodeGetType(node, kind))? {
            GRAPH_NODE_TYPE_KERNEL => output(|out| cuGraphKernelNodeGetParams_v2(node, out))
                .map(|parameters| vec![(node, parameters)]),
            GRAPH_NODE_TYPE_GRAPH => {
                output(|out| cuGraphChildGraphNodeGetGraph(node, out)).map(kernel_nodes)
            }
            _ => Ok(Vec::new()),
        }
    };
    handles_of::<Status>(graph)
        .into_iter()
        .flatten()
        .flat_map(within)
        .flatten()
        .collect()
}

/// Has `set` give a node its twin. `None` if its kernel is not the program's own.
///
/// # Safety
/// The parameters must be ones that the driver has accepted for `node`.
unsafe fn substitute(
    call: &Call,
    (node, parameters): (Handle, KernelNode),
    set: impl FnOnce(Handle, In<KernelNode>) -> Status,
) -> Option<Option<CheckedLaunch>> {
    let KernelNode {
        start,
        kernel,
        context,
    } = parameters;
    let function = if start.function == 0 {
        kernel
    } else {
        start.function
    };
    // Only a `CUkernel` surely tells which library it is from.
    let telling = if kernel == 0 { function } else { kernel };
    let own = launch::known(telling).own(call, telling)?.clone();
    let context = if context == 0 {
        Context::current()
    } else {
        Context::named(context)
    };
    let Some(context) = context.filter(|_| !is_device_updatable(node)) else {
        sink::limit(format_args!(
            "a kernel is not checked if the device can update its node"
        ));
        return Some(None);
    };
    // SAFETY: the caller's promise. A node has its arguments as a launch takes them.
    let substitute = unsafe {
        let (each, extra) = (
            In::from_raw(start.arguments.cast()),
            In::from_raw(start.extra.cast()),
        );
        Launch {
            function,
            shape: super::shape(start.shape),
            each,
            extra,
        }
        .substitute(call, &own, &context, true)
    };
    let (function, launch) = match substitute {
        Substitute::None => return None,
        Substitute::Unchecked => return Some(None),
        Substitute::Twin(function, launches) => (function, launches[0].clone()),
    };
    let status = with_arguments(&launch, |each| {
        let start = KernelNodeStart {
            function,
            arguments: each.as_ptr().cast(),
            extra: std::ptr::null(),
            ..start
        };
        set(
            node,
            In::to(&KernelNode {
                start,
                ..KernelNode::default()
            }),
        )
    });
    Some(status.is_ok().then_some(launch))
}

fn substitute_all(
    call: &Call,
    graph: Handle,
    set: impl Fn(Handle, In<KernelNode>) -> Status,
) -> Nodes {
    // SAFETY: the driver has just given these parameters.
    let each = |node: (Handle, _)| Some((node.0, unsafe { substitute(call, node, &set) }?));
    kernel_nodes(graph).into_iter().filter_map(each).collect()
}

fn set_in(executable: Handle) -> impl Fn(Handle, In<KernelNode>) -> Status {
    // SAFETY: the program has just used the graph.
    let is_open = output(|flags| unsafe { cuGraphExecGetFlags(executable, flags) })
        .is_ok_and(|flags| flags & DEVICE_LAUNCH == 0);
    move |node, parameters| match is_open {
        // SAFETY: the node is one of the graph's.
        true => unsafe { cuGraphExecKernelNodeSetParams_v2(executable, node, parameters) },
        false => {
            sink::limit(format_args!(
                "a kernel is not checked if the device can launch its graph"
            ));
            ERROR_NOT_SUPPORTED
        }
    }
}

fn define(executable: Handle, nodes: impl FnOnce() -> Nodes) {
    if options::get().checks_kernels() {
        let nodes = Status::apart_from_captures(nodes);
        GRAPHS.lock().insert(executable, (nodes, None));
    }
}

pub fn instantiated(call: &Call, executable: Handle, graph: Handle) {
    define(executable, || {
        substitute_all(call, graph, set_in(executable))
    });
}

/// An executable graph knows its nodes only as those of its first graph, so it takes its twins by a second update.
pub fn updated(call: &Call, executable: Handle, graph: Handle) {
    let unchecked = || substitute_all(call, graph, |_, _| ERROR_NOT_SUPPORTED);
    // SAFETY: the program has just used both graphs, and the clone is devsan's. There is room for the outcome.
    define(executable, || unsafe {
        let Ok(clone) = output(|out| cuGraphClone(out, graph)) else {
            return unchecked();
        };
        let (nodes, mut outcome) = (
            substitute_all(call, clone, |node, parameters| {
                cuGraphKernelNodeSetParams_v2(node, parameters)
            }),
            [0_u64; 3],
        );
        let is_done = nodes.values().all(Option::is_none)
            || cuGraphExecUpdate_v2(executable, clone, Out::to(&mut outcome)).is_ok();
        cuGraphDestroy(clone);
        if is_done { nodes } else { unchecked() }
    });
}

/// # Safety
/// The parameters must be ones that the driver has just accepted for `node`.
pub unsafe fn edited(
    call: &Call,
    executable: Handle,
    node: Handle,
    parameters: Option<KernelNode>,
) {
    let Some(parameters) = parameters.filter(|_| options::get().checks_kernels()) else {
        return;
    };
    // SAFETY: the caller's promise.
    let launch = Status::apart_from_captures(|| unsafe {
        substitute(call, (node, parameters), set_in(executable))
    });
    if let Some((nodes, replay)) = GRAPHS.lock().get_mut(&executable) {
        nodes.remove(&node);
        nodes.extend(launch.map(|launch| (node, launch)));
        *replay = None;
    }
}

/// A child of the executable graph has taken the parameters of `child`, and with them its originals.
pub fn child_edited(call: &Call, executable: Handle, node: Handle, child: Handle) {
    // SAFETY: the driver has just found the node to have a graph.
    let own = output(|out| unsafe { cuGraphChildGraphNodeGetGraph(node, out) }).map(kernel_nodes);
    for ((node, _), (_, parameters)) in own.into_iter().flatten().zip(kernel_nodes(child)) {
        // SAFETY: the driver has paired the nodes in this order too.
        unsafe { edited(call, executable, node, Some(parameters)) };
    }
}

pub fn forget(executable: Handle) {
    GRAPHS.lock().remove(&executable);
}
