//! Graphs. What one does is read from its nodes when it is instantiated, however they were made.

use devsan_shadow::{Id, Span};

use super::abi::*;
use super::driver::*;
use super::stream::{Stream, enqueue};
use super::{API, DRIVER, event, launch};
use crate::checker::{Call, Code, Command, Node, output, unless_refused};
use crate::process::checker;
use crate::process::hook::hooks;
use crate::runtime::{arguments, nodes};
use crate::sys::{In, Out};

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuGraphInstantiate | cuGraphInstantiate_v2(
        out: Out<Handle>, graph: Handle, failed: Pointer, log: Pointer, log_size: usize,
    ) -> Status = |call, pass, _| instantiate(call, out, graph, pass);
    fn cuGraphInstantiateWithFlags | cuGraphInstantiateWithParams | cuGraphInstantiateWithParams_ptsz(
        out: Out<Handle>, graph: Handle, how: u64,
    ) -> Status = |call, pass, _| instantiate(call, out, graph, pass);
    fn cuGraphExecUpdate(executable: Handle, graph: Handle, failed: Pointer, outcome: Pointer) -> Status =
        |call, pass, _| pass().on_success(|| define(call, executable, graph));
    fn cuGraphExecUpdate_v2(executable: Handle, graph: Handle, outcome: Pointer) -> Status =
        |call, pass, _| pass().on_success(|| define(call, executable, graph));
    fn cuGraphExecDestroy(executable: Handle) -> Status = |_, pass, _| {
        checker().forget_graph(id(executable));
        pass()
    };

    fn cuGraphLaunch | cuGraphLaunch_ptsz(executable: Handle, stream: Handle) -> Status = |call, pass, _| {
        match checker().launch_graph(call, id(executable)) {
            Ok(steps) => Stream::named(call, stream).submit(call, steps, || checker().with_memory(pass)),
            Err(_) => ERROR_INVALID_VALUE,
        }
    };
    fn cuGraphUpload | cuGraphUpload_ptsz(executable: Handle, stream: Handle) -> Status =
        |call, pass, _| enqueue(call, stream, call.other_work(), || checker().with_memory(pass));

    fn cuGraphAddMemcpyNode(
        out: Pointer, graph: Handle, after: Pointer, count: usize, copy: In<Copy3d>, context: Handle,
    ) -> Status = |call, pass, _| admit(call, &copying(copy), pass);
    fn cuGraphAddMemsetNode(
        out: Pointer, graph: Handle, after: Pointer, count: usize, memset: In<Memset>, context: Handle,
    ) -> Status = |call, pass, _| admit(call, &setting(memset), pass);
    fn cuGraphAddMemAllocNode(
        out: Pointer, graph: Handle, after: Pointer, count: usize, allocation: In<AllocationNode>,
    ) -> Status = |_, pass, _| pass().on_success(|| allocation.get().into_iter().for_each(note_allocation));
    fn cuGraphAddNode(out: Pointer, graph: Handle, after: Pointer, count: usize, any: Any) -> Status =
        |call, pass, _| add(call, any, pass);
    fn cuGraphAddNode_v2 | cuGraphAddNode_v3(
        out: Pointer, graph: Handle, after: Pointer, edges: Pointer, count: usize, any: Any,
    ) -> Status = |call, pass, _| add(call, any, pass);
    fn cuGraphMemcpyNodeSetParams(node: Handle, copy: In<Copy3d>) -> Status =
        |call, pass, _| admit(call, &copying(copy), pass);
    fn cuGraphMemsetNodeSetParams(node: Handle, memset: In<Memset>) -> Status =
        |call, pass, _| admit(call, &setting(memset), pass);
    fn cuGraphNodeSetParams | cuGraphNodeSetParams_v2(node: Handle, any: Any) -> Status =
        |call, pass, _| admit(call, &transferring(any), pass);

    fn cuGraphExecMemcpyNodeSetParams(executable: Handle, node: Handle, copy: In<Copy3d>, context: Handle) -> Status =
        |call, pass, _| admit(call, &copying(copy), || edit(call, (executable, node), pass, || vec![copying(copy)]));
    fn cuGraphExecMemsetNodeSetParams(executable: Handle, node: Handle, memset: In<Memset>, context: Handle) -> Status =
        |call, pass, _| admit(call, &setting(memset), || edit(call, (executable, node), pass, || vec![setting(memset)]));
    fn cuGraphExecKernelNodeSetParams(executable: Handle, node: Handle, start: In<KernelNodeStart>) -> Status =
    |call, pass, _| edit(call, (executable, node), pass, || {
        // SAFETY: the driver has accepted these parameters. Likewise below.
        vec![unsafe { launching(node, start.get().map(|start| KernelNode { start, ..KernelNode::default() })) }]
    });
    fn cuGraphExecKernelNodeSetParams_v2(executable: Handle, node: Handle, kernel: In<KernelNode>) -> Status =
        // SAFETY: as above.
        |call, pass, _| edit(call, (executable, node), pass, || vec![unsafe { launching(node, kernel.get()) }]);
    fn cuGraphExecChildGraphNodeSetParams(executable: Handle, node: Handle, child: Handle) -> Status =
        |call, pass, _| edit(call, (executable, node), pass, || nodes::as_one(nodes_of(child)));
    fn cuGraphExecEventRecordNodeSetEvent(executable: Handle, node: Handle, event: Handle) -> Status =
        |call, pass, _| edit(call, (executable, node), pass, || vec![Command::Record(event::marker(event))]);
    fn cuGraphExecNodeSetParams(executable: Handle, node: Handle, any: Any) -> Status = |call, pass, _| {
        // SAFETY: as above.
        admit(call, &transferring(any), || edit(call, (executable, node), pass, || unsafe { commands_from(node, any) }))
    };
    fn cuGraphNodeSetEnabled(executable: Handle, node: Handle, enabled: u32) -> Status =
        |call, pass, _| pass().on_success(|| checker().enable_node(call, id(executable), node as u64, enabled != 0));
}

/// A `CUgraphNodeParams`.
type Any<'call> = In<'call, AnyNode<()>>;

fn id(executable: Handle) -> Id {
    API.id(executable as u64)
}

fn instantiate(call: &Call, out: Out<Handle>, graph: Handle, real: impl Fn() -> Status) -> Status {
    checker().with_memory(real).on_success(|| {
        checker().forget_graph(id(out.value()));
        define(call, out.value(), graph);
    })
}

fn define(call: &Call, executable: Handle, graph: Handle) {
    checker().define_graph(
        call,
        id(executable),
        apart_from_captures(|| nodes_of(graph)),
    );
}

/// Makes a call that gives a node this command, unless the driver alone would have refused it.
fn admit(call: &Call, command: &Command, real: impl FnOnce() -> Status) -> Status {
    match *command {
        Command::Transfer(sides) => unless_refused(checker().admit_node(call, sides), real),
        _ => real(),
    }
}

fn add(call: &Call, any: Any, real: impl FnOnce() -> Status) -> Status {
    admit(call, &transferring(any), real).on_success(|| {
        // SAFETY: that is what such a node has.
        unsafe { parameters(any, GRAPH_NODE_TYPE_MEM_ALLOC) }
            .into_iter()
            .for_each(note_allocation);
    })
}

fn edit(
    call: &Call,
    (executable, node): (Handle, Handle),
    real: impl FnOnce() -> Status,
    commands: impl FnOnce() -> Vec<Command>,
) -> Status {
    real().on_success(|| {
        let node = Node {
            handle: node as u64,
            commands: apart_from_captures(commands),
        };
        checker().edit_node(call, id(executable), node);
    })
}

/// A graph's own memory is unknown to the driver's queries, and may be where a buffer once was.
fn note_allocation(allocation: AllocationNode) {
    checker().note_untracked(Span::new(allocation.address, allocation.size));
}

fn copying(copy: In<Copy3d>) -> Command {
    copy.get()
        .map_or(Command::Unknown, |it| Command::Transfer(it.sides()))
}

fn setting(memset: In<Memset>) -> Command {
    memset
        .get()
        .map_or(Command::Unknown, |it| Command::Transfer(it.sides()))
}

/// # Safety
/// The parameters must be ones that the driver has accepted for `node`.
unsafe fn launching(node: Handle, parameters: Option<KernelNode>) -> Command {
    // SAFETY: there is room for any attribute.
    let attribute = output(|out| unsafe {
        cuGraphKernelNodeGetAttribute(node, LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE, out)
    });
    // Kernels can change the arguments of such a node, or disable it.
    let is_device_updatable = attribute.is_ok_and(|it| it[0] as u32 != 0);
    let Some(KernelNode { start, kernel, .. }) = parameters.filter(|_| !is_device_updatable) else {
        return Command::Unknown;
    };
    let signature = launch::signature(if start.function == 0 {
        kernel
    } else {
        start.function
    });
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
    any.get().filter(|it| it.kind == kind)?;
    // SAFETY: the caller's promise.
    Some(unsafe { any.cast::<AnyNode<T>>() }.get()?.parameters)
}

fn transferring(any: Any) -> Command {
    // SAFETY: that is what such nodes have.
    let sides = unsafe {
        let copy = parameters(any, GRAPH_NODE_TYPE_MEMCPY).map(|it: CopyNode| it.copy.sides());
        copy.or_else(|| parameters(any, GRAPH_NODE_TYPE_MEMSET).map(|it: Memset| it.sides()))
    };
    sides.map_or(Command::Unknown, Command::Transfer)
}

/// # Safety
/// The parameters must be ones that the driver has accepted for `node`.
unsafe fn commands_from(node: Handle, any: Any) -> Vec<Command> {
    // SAFETY: that is what such nodes have, and the caller's promise.
    unsafe {
        if let Some(child) = parameters(any, GRAPH_NODE_TYPE_GRAPH) {
            nodes::as_one(nodes_of(child))
        } else if let Some(event) = parameters(any, GRAPH_NODE_TYPE_EVENT_RECORD) {
            vec![Command::Record(event::marker(event))]
        } else if let Some(kernel) = parameters(any, GRAPH_NODE_TYPE_KERNEL) {
            vec![launching(node, Some(kernel))]
        } else {
            vec![transferring(any)]
        }
    }
}

fn nodes_of(graph: Handle) -> Vec<Node> {
    nodes::read(
        // SAFETY: the program has just passed the graph, and there is room for `count` nodes.
        |out, count| unsafe { cuGraphGetNodes(graph, out, count) },
        |node| commands_of(node as Handle),
    )
}

/// The bodies of conditional nodes may never run, so they are among what is unknown.
fn commands_of(node: Handle) -> Result<Vec<Command>, Status> {
    // SAFETY: the node exists, and each query is the one for its type.
    let command = unsafe {
        match output(|kind| cuGraphNodeGetType(node, kind))? {
            GRAPH_NODE_TYPE_EMPTY => return Ok(Vec::new()),
            GRAPH_NODE_TYPE_GRAPH => {
                return output(|it| cuGraphChildGraphNodeGetGraph(node, it))
                    .map(nodes_of)
                    .map(nodes::as_one);
            }
            GRAPH_NODE_TYPE_MEMCPY => {
                Command::Transfer(output(|it| cuGraphMemcpyNodeGetParams(node, it))?.sides())
            }
            GRAPH_NODE_TYPE_MEMSET => {
                Command::Transfer(output(|it| cuGraphMemsetNodeGetParams(node, it))?.sides())
            }
            GRAPH_NODE_TYPE_KERNEL => launching(
                node,
                Some(output(|it| cuGraphKernelNodeGetParams_v2(node, it))?),
            ),
            GRAPH_NODE_TYPE_EVENT_RECORD => Command::Record(event::marker(output(|it| {
                cuGraphEventRecordNodeGetEvent(node, it)
            })?)),
            GRAPH_NODE_TYPE_MEM_ALLOC => {
                note_allocation(output(|it| cuGraphMemAllocNodeGetParams(node, it))?);
                Command::Unknown
            }
            _ => Command::Unknown,
        }
    };
    Ok(vec![command])
}
