//! Graphs. What one does is read from its nodes when it is instantiated, however they were made.
//!
//! HIP cannot tell what a linear copy node does. So every copy is noted as it becomes a node, and one
//! that was not, as in a clone or a child, is unknown.

use devsan_shadow::{Id, Region, Span};
use hashbrown::HashMap;

use super::abi::*;
use super::shape::{AnyCopy3d, sides_3d};
use super::status::{answer, quietly, unless_refused};
use super::stream::Stream;
use super::{API, HIP, context, event, launch, memory};
use crate::checker::{Call, Code, Command, Node, Sides, output};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::runtime::{arguments, nodes};
use crate::sys::library::imports;
use crate::sys::{In, Lock, Map, Out, map};

imports! { in HIP;
    fn hipGraphGetNodes(graph: Handle, nodes: Out<Handle>, count: Out<usize>) -> Status;
    fn hipGraphNodeGetType(node: Handle, kind: Out<u32>) -> Status;
    fn hipGraphKernelNodeGetParams(node: Handle, parameters: Out<KernelNode>) -> Status;
    fn hipGraphMemsetNodeGetParams(node: Handle, parameters: Out<MemsetNode>) -> Status;
    fn hipGraphChildGraphNodeGetGraph(node: Handle, graph: Out<Handle>) -> Status;
    fn hipGraphEventRecordNodeGetEvent(node: Handle, event: Out<Handle>) -> Status;
    fn hipStreamGetCaptureInfo_v2(
        stream: Handle, status: Out<u32>, id: Out<u64>, graph: Out<Handle>, last: Out<Pointer>, count: Out<usize>
    ) -> Status;
}

hooks! { pub static HOOKS in HIP, exported = true;
    fn hipGraphInstantiate(out: Out<Handle>, graph: Handle, failed: Pointer, log: Pointer, log_size: usize) -> Status =
        |call, pass, _| memory::with_memory(pass).on_success(|| instantiated(call, out.value(), graph));
    fn hipGraphInstantiateWithFlags | hipGraphInstantiateWithParams(out: Out<Handle>, graph: Handle, how: u64) -> Status =
        |call, pass, _| memory::with_memory(pass).on_success(|| instantiated(call, out.value(), graph));
    fn hipGraphExecUpdate(executable: Handle, graph: Handle, failed: Pointer, outcome: Pointer) -> Status =
    |call, pass, _| {
        let status = pass();
        // One that fails may have updated some of the nodes.
        let nodes = if status.is_ok() { quietly(|| nodes_of(graph)) } else { vec![Node::unknown()] };
        checker().define_graph(call, id(executable), nodes);
        status
    };
    fn hipGraphExecDestroy(executable: Handle) -> Status = |_, pass, _| {
        checker().forget_graph(id(executable));
        pass()
    };
    fn hipGraphDestroy(graph: Handle) -> Status = |_, pass, _| {
        COPIES.lock().remove(&graph);
        pass()
    };

    fn hipGraphLaunch | hipGraphLaunch_spt(executable: Handle, stream: Handle) -> Status = |call, pass, _| {
        match checker().launch_graph(call, id(executable)) {
            Ok(steps) => checker().submit(call, Stream::running(call, stream).map(|it| it.lane), steps, || memory::with_memory(pass)),
            Err(_) => answer(INVALID_VALUE),
        }
    };

    fn hipGraphAddMemcpyNode(out: Out<Handle>, graph: Handle, after: Pointer, count: usize, copy: In<PitchedCopy>) -> Status =
        |call, pass, _| add_copy(call, (out, graph), copy.get().map(PitchedCopy::sides), pass);
    fn hipDrvGraphAddMemcpyNode(
        out: Out<Handle>, graph: Handle, after: Pointer, count: usize, copy: In<AnyCopy3d>, context: Handle,
    ) -> Status = |call, pass, _| add_copy(call, (out, graph), sides_3d(copy), pass);
    fn hipGraphAddMemcpyNode1D(
        out: Out<Handle>, graph: Handle, after: Pointer, count: usize, dst: Pointer, src: Pointer, size: u64, kind: u32,
    ) -> Status = |call, pass, _| add_copy(call, (out, graph), Some(Sides::linear(dst, src, size)), pass);
    fn hipGraphAddMemAllocNode(out: Pointer, graph: Handle, after: Pointer, count: usize, node: In<AllocationNode>) -> Status =
    |_, pass, _| pass().on_success(|| if let Some(it) = node.get() {
        checker().note_untracked(Span::new(it.address, it.size));
    });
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
        |call, pass, _| edit_transfer(call, (executable, node), copy.get().map(PitchedCopy::sides), pass);
    fn hipDrvGraphExecMemcpyNodeSetParams(executable: Handle, node: Handle, copy: In<AnyCopy3d>, context: Handle) -> Status =
        |call, pass, _| edit_transfer(call, (executable, node), sides_3d(copy), pass);
    fn hipGraphExecMemcpyNodeSetParams1D(
        executable: Handle, node: Handle, dst: Pointer, src: Pointer, size: u64, kind: u32,
    ) -> Status = |call, pass, _| edit_transfer(call, (executable, node), Some(Sides::linear(dst, src, size)), pass);
    fn hipGraphExecMemsetNodeSetParams(executable: Handle, node: Handle, memset: In<MemsetNode>) -> Status =
        |call, pass, _| edit_transfer(call, (executable, node), memset.get().map(MemsetNode::sides), pass);
    fn hipGraphExecMemcpyNodeSetParamsToSymbol | hipGraphExecMemcpyNodeSetParamsFromSymbol(
        executable: Handle, node: Handle, dst: Pointer, src: Pointer, size: u64, offset: u64, kind: u32,
    ) -> Status = |call, pass, _| edit_transfer(call, (executable, node), None, pass);
    fn hipDrvGraphExecMemsetNodeSetParams(executable: Handle, node: Handle, memset: Pointer, context: Handle) -> Status =
        |call, pass, _| edit_transfer(call, (executable, node), None, pass);
    fn hipGraphExecNodeSetParams(executable: Handle, node: Handle, parameters: Pointer) -> Status =
        |call, pass, _| edit_transfer(call, (executable, node), None, pass);
    fn hipGraphExecKernelNodeSetParams(executable: Handle, node: Handle, kernel: In<KernelNode>) -> Status = |call, pass, _| {
        // SAFETY: HIP has accepted these parameters.
        edit(call, (executable, node), pass, || vec![kernel.get().map_or(Command::Unknown, |it| unsafe { it.command() })])
    };
    fn hipGraphExecChildGraphNodeSetParams(executable: Handle, node: Handle, child: Handle) -> Status =
        |call, pass, _| edit(call, (executable, node), pass, || nodes::as_one(nodes_of(child)));
    fn hipGraphExecEventRecordNodeSetEvent(executable: Handle, node: Handle, event: Handle) -> Status =
        |call, pass, _| edit(call, (executable, node), pass, || vec![Command::Record(event::marker(event))]);
    fn hipGraphNodeSetEnabled(executable: Handle, node: Handle, enabled: u32) -> Status =
        |call, pass, _| pass().on_success(|| checker().enable_node(call, id(executable), node, enabled != 0));
}

/// What the copy nodes of each graph do.
static COPIES: Lock<Map<Handle, HashMap<Handle, Sides>>> = Lock::new(map());

fn id(executable: Handle) -> Id {
    API.id(executable)
}

fn instantiated(call: &Call, executable: Handle, graph: Handle) {
    checker().forget_graph(id(executable));
    checker().define_graph(call, id(executable), quietly(|| nodes_of(graph)));
}

/// Makes a call that gives a node this transfer, unless HIP alone would have refused it.
fn admit(call: &Call, sides: Option<Sides>, real: impl FnOnce() -> Status) -> Status {
    unless_refused(checker().admit_node(call, sides.unwrap_or_default()), real)
}

fn add_copy(
    call: &Call,
    (out, graph): (Out<Handle>, Handle),
    sides: Option<Sides>,
    real: impl FnOnce() -> Status,
) -> Status {
    admit(call, sides, real).on_success(|| {
        COPIES
            .lock()
            .entry(graph)
            .or_default()
            .extend(sides.map(|it| (out.value(), it)))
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
            copies.extend(sides.filter(|_| was_known).map(|it| (node, it)));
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
    if let Some(node) = last.filter(|_| sides.to.or(sides.from).is_some_and(|it| it.hull().len > 0))
    {
        COPIES.lock().entry(graph).or_default().insert(node, sides);
    }
}

fn edit_transfer(
    call: &Call,
    node: (Handle, Handle),
    sides: Option<Sides>,
    real: impl FnOnce() -> Status,
) -> Status {
    admit(call, sides, || {
        edit(call, node, real, || {
            vec![sides.map_or(Command::Unknown, Command::Transfer)]
        })
    })
}

fn edit(
    call: &Call,
    (executable, handle): (Handle, Handle),
    real: impl FnOnce() -> Status,
    commands: impl FnOnce() -> Vec<Command>,
) -> Status {
    real().on_success(|| {
        checker().edit_node(
            call,
            id(executable),
            Node {
                handle,
                commands: quietly(commands),
            },
        )
    })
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

fn nodes_of(graph: Handle) -> Vec<Node> {
    nodes::read(
        // SAFETY: the program has just passed the graph, and there is room for `count` nodes.
        |out, count| unsafe { hipGraphGetNodes(graph, out, count) },
        |node| commands_of(graph, node),
    )
}

fn commands_of(graph: Handle, node: Handle) -> Result<Vec<Command>, Status> {
    // SAFETY: the node exists, and each query is the one for its type.
    let command = unsafe {
        match output(|kind| hipGraphNodeGetType(node, kind))?
            .wrapping_sub((context::major_version() == 5).into())
        {
            NODE_EMPTY => return Ok(Vec::new()),
            NODE_GRAPH => {
                return output(|it| hipGraphChildGraphNodeGetGraph(node, it))
                    .map(nodes_of)
                    .map(nodes::as_one);
            }
            NODE_MEMSET => {
                Command::Transfer(output(|it| hipGraphMemsetNodeGetParams(node, it))?.sides())
            }
            NODE_KERNEL => output(|it| hipGraphKernelNodeGetParams(node, it))?.command(),
            NODE_EVENT_RECORD => Command::Record(event::marker(output(|it| {
                hipGraphEventRecordNodeGetEvent(node, it)
            })?)),
            _ => {
                let noted = COPIES
                    .lock()
                    .get(&graph)
                    .and_then(|it| it.get(&node).copied());
                noted.map_or(Command::Unknown, Command::Transfer)
            }
        }
    };
    Ok(vec![command])
}
