//! Graphs: the hooks, and the parameters of HIP's nodes.
//!
//! HIP cannot tell what a linear copy node does. So every copy is noted as it becomes a node, and one
//! that was not, as in a clone or a child, is unknown.

use devsan_shadow::Region;
use hashbrown::HashMap;

use super::abi::*;
use super::shape::{AnyCopy3d, sides_3d};
use super::status::quietly;
use super::stream::enqueue_steps;
use super::{API, HIP, launch, memory};
use crate::checker::{Call, Code, Command, Node, Sides, output};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::runtime::cuda_like::arguments;
use crate::runtime::cuda_like::graph::{self, ExecNode, admit};
use crate::sys::library::imports;
use crate::sys::{In, Lock, Map, Out, map};

imports! { in HIP;
    fn hipGraphKernelNodeGetParams(node: Handle, parameters: Out<KernelNode>) -> Status;
    fn hipGraphMemsetNodeGetParams(node: Handle, parameters: Out<MemsetNode>) -> Status;
    fn hipStreamGetCaptureInfo_v2(
        stream: Handle, status: Out<u32>, id: Out<u64>, graph: Out<Handle>, last: Out<Pointer>, count: Out<usize>
    ) -> Status;
}

hooks! { pub static HOOKS in HIP, exported = true;
    fn hipGraphInstantiate(out: Out<Handle>, graph: Handle, failed: Pointer, log: Pointer, log_size: usize) -> Status =
        |call, pass, _| graph::instantiate(call, out, graph, pass);
    fn hipGraphInstantiateWithFlags | hipGraphInstantiateWithParams(out: Out<Handle>, graph: Handle, how: u64) -> Status =
        |call, pass, _| graph::instantiate(call, out, graph, pass);
    fn hipGraphExecUpdate(executable: Handle, graph: Handle, failed: Pointer, outcome: Pointer) -> Status =
    |call, pass, _| {
        let status = pass();
        match status {
            SUCCESS => graph::define::<Status>(call, executable, graph),
            // One that fails may have updated some of the nodes.
            _ => checker().define_graph(call, API.id(executable), vec![Node::unknown()]),
        }
        status
    };
    fn hipGraphExecDestroy(executable: Handle) -> Status = |_, pass, _| graph::destroy(executable, pass);
    fn hipGraphDestroy(graph: Handle) -> Status = |_, pass, _| {
        COPIES.lock().remove(&graph);
        pass()
    };

    fn hipGraphLaunch | hipGraphLaunch_spt(executable: Handle, stream: Handle) -> Status = |call, pass, _| {
        graph::launch(call, executable, |steps| enqueue_steps(call, stream, steps, || memory::with_memory(pass)))
    };

    fn hipGraphAddMemcpyNode(out: Out<Handle>, graph: Handle, after: Pointer, count: usize, copy: In<PitchedCopy>) -> Status =
        |call, pass, _| add_copy(call, out, graph, copy.get().map(PitchedCopy::sides), pass);
    fn hipDrvGraphAddMemcpyNode(
        out: Out<Handle>, graph: Handle, after: Pointer, count: usize, copy: In<AnyCopy3d>, context: Handle,
    ) -> Status = |call, pass, _| add_copy(call, out, graph, sides_3d(copy), pass);
    fn hipGraphAddMemcpyNode1D(
        out: Out<Handle>, graph: Handle, after: Pointer, count: usize, dst: Pointer, src: Pointer, size: u64, kind: u32,
    ) -> Status = |call, pass, _| add_copy(call, out, graph, Some(Sides::linear(dst, src, size)), pass);
    fn hipGraphAddMemAllocNode(out: Pointer, graph: Handle, after: Pointer, count: usize, node: In<AllocationNode>) -> Status =
        |_, pass, _| pass().on_success(|| graph::note_allocation(node.get()));
    fn hipGraphAddMemsetNode(out: Pointer, graph: Handle, after: Pointer, count: usize, memset: In<MemsetNode>) -> Status =
        |call, pass, _| admit(call, memset.get().map(MemsetNode::sides), pass);

    fn hipGraphMemcpyNodeSetParams(node: Handle, copy: In<PitchedCopy>) -> Status =
        |call, pass, _| set_copy(call, node, copy.get().map(PitchedCopy::sides), pass);
    fn hipDrvGraphMemcpyNodeSetParams(node: Handle, copy: In<AnyCopy3d>) -> Status =
        |call, pass, _| set_copy(call, node, sides_3d(copy), pass);
    fn hipGraphMemcpyNodeSetParams1D(node: Handle, dst: Pointer, src: Pointer, size: u64, kind: u32) -> Status =
        |call, pass, _| set_copy(call, node, Some(Sides::linear(dst, src, size)), pass);
    fn hipGraphMemcpyNodeSetParamsToSymbol | hipGraphMemcpyNodeSetParamsFromSymbol(
        node: Handle, dst: Pointer, src: Pointer, size: u64, offset: u64, kind: u32,
    ) -> Status = |call, pass, _| set_copy(call, node, None, pass);
    fn hipGraphNodeSetParams(node: Handle, parameters: Pointer) -> Status = |call, pass, _| set_copy(call, node, None, pass);
    fn hipGraphDestroyNode(node: Handle) -> Status = |call, pass, _| set_copy(call, node, None, pass);
    fn hipGraphMemsetNodeSetParams(node: Handle, memset: In<MemsetNode>) -> Status =
        |call, pass, _| admit(call, memset.get().map(MemsetNode::sides), pass);

    fn hipGraphExecMemcpyNodeSetParams(executable: Handle, node: Handle, copy: In<PitchedCopy>) -> Status =
        |call, pass, _| ExecNode { executable, node }.set_transfer(call, copy.get().map(PitchedCopy::sides), pass);
    fn hipDrvGraphExecMemcpyNodeSetParams(executable: Handle, node: Handle, copy: In<AnyCopy3d>, context: Handle) -> Status =
        |call, pass, _| ExecNode { executable, node }.set_transfer(call, sides_3d(copy), pass);
    fn hipGraphExecMemcpyNodeSetParams1D(
        executable: Handle, node: Handle, dst: Pointer, src: Pointer, size: u64, kind: u32,
    ) -> Status = |call, pass, _| ExecNode { executable, node }.set_transfer(call, Some(Sides::linear(dst, src, size)), pass);
    fn hipGraphExecMemsetNodeSetParams(executable: Handle, node: Handle, memset: In<MemsetNode>) -> Status =
        |call, pass, _| ExecNode { executable, node }.set_transfer(call, memset.get().map(MemsetNode::sides), pass);
    fn hipGraphExecMemcpyNodeSetParamsToSymbol | hipGraphExecMemcpyNodeSetParamsFromSymbol(
        executable: Handle, node: Handle, dst: Pointer, src: Pointer, size: u64, offset: u64, kind: u32,
    ) -> Status = |call, pass, _| ExecNode { executable, node }.set_transfer(call, None, pass);
    fn hipDrvGraphExecMemsetNodeSetParams(executable: Handle, node: Handle, memset: Pointer, context: Handle) -> Status =
        |call, pass, _| ExecNode { executable, node }.set_transfer(call, None, pass);
    fn hipGraphExecNodeSetParams(executable: Handle, node: Handle, parameters: Pointer) -> Status =
        |call, pass, _| ExecNode { executable, node }.set_transfer(call, None, pass);
    fn hipGraphExecKernelNodeSetParams(executable: Handle, node: Handle, kernel: In<KernelNode>) -> Status = |call, pass, _| {
        // SAFETY: HIP has accepted these parameters.
        ExecNode { executable, node }.edit(call, pass, || vec![kernel.get().map_or(Command::Unknown, |kernel| unsafe { kernel.command() })])
    };
    fn hipGraphExecChildGraphNodeSetParams(executable: Handle, node: Handle, child: Handle) -> Status =
        |call, pass, _| ExecNode { executable, node }.edit(call, pass, || graph::child::<Status>(child));
    fn hipGraphExecEventRecordNodeSetEvent(executable: Handle, node: Handle, event: Handle) -> Status =
        |call, pass, _| ExecNode { executable, node }.edit(call, pass, || vec![graph::record::<Status>(event)]);
    fn hipGraphNodeSetEnabled(executable: Handle, node: Handle, enabled: u32) -> Status =
        |call, pass, _| ExecNode { executable, node }.set_enabled(call, enabled != 0, pass);
}

/// What the copy nodes of each graph do.
static COPIES: Lock<Map<Handle, HashMap<Handle, Sides>>> = Lock::new(map());

fn add_copy(
    call: &Call,
    out: Out<Handle>,
    graph: Handle,
    sides: Option<Sides>,
    real: impl FnOnce() -> Status,
) -> Status {
    admit(call, sides, real).on_success(|| {
        COPIES
            .lock()
            .entry(graph)
            .or_default()
            .extend(sides.map(|sides| (out.value(), sides)))
    })
}

fn set_copy(
    call: &Call,
    node: Handle,
    sides: Option<Sides>,
    real: impl FnOnce() -> Status,
) -> Status {
    admit(call, sides, real).on_success(|| {
        for copies in COPIES.lock().values_mut() {
            let was_known = copies.remove(&node).is_some();
            copies.extend(sides.filter(|_| was_known).map(|sides| (node, sides)));
        }
    })
}

/// A stream that is being captured has just been given a copy, which is now its last node.
pub fn captured_copy(stream: Handle, sides: Sides) {
    let (mut graph, mut last) = (0, 0);
    // SAFETY: it only fills these in. The list lasts until the stream's next call.
    let last = quietly(|| unsafe {
        let count = output(|count| {
            hipStreamGetCaptureInfo_v2(
                stream,
                Out::to(&mut 0),
                Out::to(&mut 0),
                Out::to(&mut graph),
                Out::to(&mut last),
                count,
            )
        });
        In::<Handle>::from_raw(last as _)
            .get()
            .filter(|_| count == Ok(1))
    });
    // A copy of no bytes may make no node, and must not be taken for the one before it.
    if let Some(node) = last.filter(|_| {
        sides
            .to
            .or(sides.from)
            .is_some_and(|side| side.hull().len > 0)
    }) {
        COPIES.lock().entry(graph).or_default().insert(node, sides);
    }
}

impl MemsetNode {
    fn sides(self) -> Sides {
        let width = self.width.saturating_mul(self.element_size.into());
        Sides::writing(Region::planar(self.dst, width, self.height, self.pitch))
    }
}

impl KernelNode {
    /// # Safety
    /// HIP must have accepted it.
    unsafe fn command(self) -> Command {
        // SAFETY: the caller's promise. A node has its arguments as a launch takes them.
        unsafe {
            let (each, extra) = (
                In::from_raw(self.arguments as _),
                In::from_raw(self.extra as _),
            );
            arguments::command(launch::signature_of_either(self.function), each, extra)
        }
    }
}

/// # Safety
/// The node must exist, and be of this `kind`.
pub unsafe fn command_of(graph: Handle, node: Handle, kind: u32) -> Result<Command, Status> {
    // SAFETY: the caller's promise, and each query is the one for its type.
    Ok(unsafe {
        match kind {
            GRAPH_NODE_TYPE_MEMSET => {
                Command::Transfer(output(|out| hipGraphMemsetNodeGetParams(node, out))?.sides())
            }
            GRAPH_NODE_TYPE_KERNEL => {
                output(|out| hipGraphKernelNodeGetParams(node, out))?.command()
            }
            _ => graph::transfer(
                COPIES
                    .lock()
                    .get(&graph)
                    .and_then(|copies| copies.get(&node).copied()),
            ),
        }
    })
}
