//! Graphs: the hooks, and the parameters of CUDA's nodes.

use super::abi::*;
use super::checked::{self, graph::Replay};
use super::driver::*;
use super::stream::{Stream, enqueue};
use super::{DRIVER, launch};
use crate::checker::{Call, Code, Command, Sides, output};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::runtime::cuda_like::arguments;
use crate::runtime::cuda_like::graph::{self, ExecNode, admit};
use crate::sys::{In, Out};

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuGraphInstantiate | cuGraphInstantiate_v2(
        out: Out<Handle>, graph: Handle, failed: Pointer, log: Pointer, log_size: usize,
    ) -> Status = |call, pass, _| instantiate(call, out, graph, pass);
    fn cuGraphInstantiateWithFlags | cuGraphInstantiateWithParams | cuGraphInstantiateWithParams_ptsz(
        out: Out<Handle>, graph: Handle, how: u64,
    ) -> Status = |call, pass, _| instantiate(call, out, graph, pass);
    fn cuGraphExecUpdate(executable: Handle, graph: Handle, failed: Pointer, outcome: Pointer) -> Status =
        |call, pass, _| pass().on_success(|| update(call, executable, graph));
    fn cuGraphExecUpdate_v2(executable: Handle, graph: Handle, outcome: Out<[u64; 3]>) -> Status =
        |call, pass, _| pass().on_success(|| update(call, executable, graph));
    fn cuGraphExecDestroy(executable: Handle) -> Status = |_, pass, _| {
        checked::graph::forget(executable);
        graph::destroy(executable, pass)
    };

    fn cuGraphLaunch | cuGraphLaunch_ptsz(executable: Handle, stream: Handle) -> Status = |call, pass, _| {
        graph::launch(call, executable, |steps| {
            let (stream, replay) = (Stream::named(call, stream), Replay::of(executable));
            let context = stream.running_context();
            let _launching = context.as_ref().map(|context| context.shared.launches.read());
            let lane = context.as_ref().map(|context| stream.lane_in(context));
            let checked = replay.as_ref().map(|replay| replay.checked.clone()).filter(|checked| !checked.is_empty());
            let real = || checker().with_memory(pass).on_success(|| replay.iter().for_each(Replay::count));
            checker().submit_checked(call, lane, steps, checked, real)
        })
    };
    fn cuGraphUpload | cuGraphUpload_ptsz(executable: Handle, stream: Handle) -> Status =
        |call, pass, _| enqueue(call, stream, call.other_work(), || checker().with_memory(pass));

    fn cuGraphAddMemcpyNode(
        out: Pointer, graph: Handle, after: Pointer, count: usize, copy: In<Copy3d>, context: Handle,
    ) -> Status = |call, pass, _| admit(call, copying(copy), pass);
    fn cuGraphAddMemsetNode(
        out: Pointer, graph: Handle, after: Pointer, count: usize, memset: In<Memset>, context: Handle,
    ) -> Status = |call, pass, _| admit(call, setting(memset), pass);
    fn cuGraphAddMemAllocNode(
        out: Pointer, graph: Handle, after: Pointer, count: usize, allocation: In<AllocationNode>,
    ) -> Status = |_, pass, _| pass().on_success(|| graph::note_allocation(allocation.get()));
    fn cuGraphAddNode(out: Pointer, graph: Handle, after: Pointer, count: usize, any: Any) -> Status =
        |call, pass, _| add(call, any, pass);
    fn cuGraphAddNode_v2 | cuGraphAddNode_v3(
        out: Pointer, graph: Handle, after: Pointer, edges: Pointer, count: usize, any: Any,
    ) -> Status = |call, pass, _| add(call, any, pass);
    fn cuGraphMemcpyNodeSetParams(node: Handle, copy: In<Copy3d>) -> Status =
        |call, pass, _| admit(call, copying(copy), pass);
    fn cuGraphMemsetNodeSetParams(node: Handle, memset: In<Memset>) -> Status =
        |call, pass, _| admit(call, setting(memset), pass);
    fn cuGraphNodeSetParams | cuGraphNodeSetParams_v2(node: Handle, any: Any) -> Status =
        |call, pass, _| admit(call, transferring(any), pass);

    fn cuGraphExecMemcpyNodeSetParams(executable: Handle, node: Handle, copy: In<Copy3d>, context: Handle) -> Status =
        |call, pass, _| ExecNode { executable, node }.set_transfer(call, copying(copy), pass);
    fn cuGraphExecMemsetNodeSetParams(executable: Handle, node: Handle, memset: In<Memset>, context: Handle) -> Status =
        |call, pass, _| ExecNode { executable, node }.set_transfer(call, setting(memset), pass);
    fn cuGraphExecKernelNodeSetParams(executable: Handle, node: Handle, start: In<KernelNodeStart>) -> Status = |call, pass, _| {
        let kernel = start.get().map(|start| KernelNode { start, ..KernelNode::default() });
        // SAFETY: the closure runs once the driver has accepted these parameters.
        ExecNode { executable, node }.edit(call, pass, || unsafe { edit_kernel(call, executable, node, kernel) })
    };
    fn cuGraphExecKernelNodeSetParams_v2(executable: Handle, node: Handle, kernel: In<KernelNode>) -> Status =
        // SAFETY: the closure runs once the driver has accepted these parameters.
        |call, pass, _| ExecNode { executable, node }.edit(call, pass, || unsafe { edit_kernel(call, executable, node, kernel.get()) });
    fn cuGraphExecChildGraphNodeSetParams(executable: Handle, node: Handle, child: Handle) -> Status =
        |call, pass, _| ExecNode { executable, node }.edit(call, pass, || edit_child(call, executable, node, child));
    fn cuGraphExecEventRecordNodeSetEvent(executable: Handle, node: Handle, event: Handle) -> Status =
        |call, pass, _| ExecNode { executable, node }.edit(call, pass, || vec![graph::record::<Status>(event)]);
    fn cuGraphExecNodeSetParams(executable: Handle, node: Handle, any: Any) -> Status = |call, pass, _| {
        // SAFETY: the driver has accepted these parameters.
        admit(call, transferring(any), || ExecNode { executable, node }.edit(call, pass, || unsafe { edit_any(call, executable, node, any) }))
    };
    fn cuGraphNodeSetEnabled(executable: Handle, node: Handle, enabled: u32) -> Status =
        |call, pass, _| ExecNode { executable, node }.set_enabled(call, enabled != 0, pass);
}

/// A `CUgraphNodeParams`.
type Any<'call> = In<'call, AnyNode<()>>;

fn instantiate(call: &Call, out: Out<Handle>, graph: Handle, real: impl Fn() -> Status) -> Status {
    graph::instantiate(call, out, graph, real)
        .on_success(|| checked::graph::instantiated(call, out.value(), graph))
}

fn update(call: &Call, executable: Handle, graph: Handle) {
    graph::define::<Status>(call, executable, graph);
    checked::graph::updated(call, executable, graph);
}

/// # Safety
/// The parameters must be ones that the driver has accepted for `node`.
unsafe fn edit_kernel(
    call: &Call,
    executable: Handle,
    node: Handle,
    parameters: Option<KernelNode>,
) -> Vec<Command> {
    // Beside a function the driver ignores the other fields, which may be another kernel's or never have been set.
    let parameters = parameters.map(|all @ KernelNode { start, .. }| match start.function {
        0 => all,
        _ => KernelNode {
            start,
            ..KernelNode::default()
        },
    });
    // SAFETY: the caller's promise.
    unsafe {
        checked::graph::edited(call, executable, node, parameters);
        vec![launching(node, parameters)]
    }
}

fn edit_child(call: &Call, executable: Handle, node: Handle, child: Handle) -> Vec<Command> {
    checked::graph::child_edited(call, executable, node, child);
    graph::child::<Status>(child)
}

/// Kernels can change the arguments of such a node, or disable it.
pub fn is_device_updatable(node: Handle) -> bool {
    // SAFETY: there is room for any attribute.
    let attribute = output(|out| unsafe {
        cuGraphKernelNodeGetAttribute(node, LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE, out)
    });
    attribute.is_ok_and(|value| value[0] as u32 != 0)
}

fn add(call: &Call, any: Any, real: impl FnOnce() -> Status) -> Status {
    admit(call, transferring(any), real).on_success(|| {
        // SAFETY: that is what such a node has.
        graph::note_allocation(unsafe { parameters(any, GRAPH_NODE_TYPE_MEM_ALLOC) })
    })
}

fn copying(copy: In<Copy3d>) -> Option<Sides> {
    Some(copy.get()?.sides())
}

fn setting(memset: In<Memset>) -> Option<Sides> {
    Some(memset.get()?.sides())
}

/// # Safety
/// The parameters must be ones that the driver has accepted for `node`.
unsafe fn launching(node: Handle, parameters: Option<KernelNode>) -> Command {
    let Some(KernelNode { start, kernel, .. }) = parameters.filter(|_| !is_device_updatable(node))
    else {
        return Command::Unknown;
    };
    let signature = launch::known(if start.function == 0 {
        kernel
    } else {
        start.function
    })
    .signature
    .clone();
    // SAFETY: the caller's promise. A node has its arguments as a launch takes them.
    unsafe {
        arguments::command(
            signature,
            In::from_raw(start.arguments.cast()),
            In::from_raw(start.extra.cast()),
        )
    }
}

/// # Safety
/// A node of this `kind` must have a `T`.
unsafe fn parameters<T: Copy>(any: Any, kind: u32) -> Option<T> {
    any.get().filter(|node| node.kind == kind)?;
    // SAFETY: the caller's promise.
    Some(unsafe { any.cast::<AnyNode<T>>() }.get()?.parameters)
}

fn transferring(any: Any) -> Option<Sides> {
    // SAFETY: that is what such nodes have.
    unsafe {
        let copy = parameters(any, GRAPH_NODE_TYPE_MEMCPY).map(|node: CopyNode| node.copy.sides());
        copy.or_else(|| {
            parameters(any, GRAPH_NODE_TYPE_MEMSET).map(|memset: Memset| memset.sides())
        })
    }
}

/// # Safety
/// The parameters must be ones that the driver has accepted for `node`.
unsafe fn edit_any(call: &Call, executable: Handle, node: Handle, any: Any) -> Vec<Command> {
    // SAFETY: that is what such nodes have, and the caller's promise.
    unsafe {
        if let Some(child) = parameters(any, GRAPH_NODE_TYPE_GRAPH) {
            edit_child(call, executable, node, child)
        } else if let Some(event) = parameters(any, GRAPH_NODE_TYPE_EVENT_RECORD) {
            vec![graph::record::<Status>(event)]
        } else if let Some(kernel) = parameters(any, GRAPH_NODE_TYPE_KERNEL) {
            edit_kernel(call, executable, node, Some(kernel))
        } else {
            vec![graph::transfer(transferring(any))]
        }
    }
}

/// The bodies of conditional nodes may never run, so they are among what is unknown.
///
/// # Safety
/// The node must exist, and be of this `kind`.
pub unsafe fn command_of(node: Handle, kind: u32) -> Result<Command, Status> {
    // SAFETY: the caller's promise, and each query is the one for its type.
    Ok(unsafe {
        match kind {
            GRAPH_NODE_TYPE_MEMCPY => {
                Command::Transfer(output(|out| cuGraphMemcpyNodeGetParams(node, out))?.sides())
            }
            GRAPH_NODE_TYPE_MEMSET => {
                Command::Transfer(output(|out| cuGraphMemsetNodeGetParams(node, out))?.sides())
            }
            GRAPH_NODE_TYPE_KERNEL => launching(
                node,
                Some(output(|out| cuGraphKernelNodeGetParams_v2(node, out))?),
            ),
            GRAPH_NODE_TYPE_MEM_ALLOC => {
                graph::note_allocation(output(|out| cuGraphMemAllocNodeGetParams(node, out)).ok());
                Command::Unknown
            }
            _ => Command::Unknown,
        }
    })
}
