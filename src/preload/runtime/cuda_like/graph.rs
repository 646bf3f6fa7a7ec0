//! Graphs. What one does is read from its nodes when it is instantiated, however they were made.

use devsan_shadow::{Marker, Span};

use super::Dialect;
use super::abi::*;
use crate::checker::{Call, Command, Node, Sides, Steps, output};
use crate::process::checker;
use crate::sys::Out;

/// A node of an executable graph.
#[derive(Clone, Copy)]
pub struct ExecNode {
    pub executable: Handle,
    pub node: Handle,
}

pub fn instantiate<S: Dialect>(
    call: &Call,
    out: Out<Handle>,
    graph: Handle,
    real: impl Fn() -> S,
) -> S {
    S::with_memory(real).on_success(|| {
        checker().forget_graph(S::API.id(out.value()));
        define::<S>(call, out.value(), graph);
    })
}

/// From now on `executable` does what `graph` does.
pub fn define<S: Dialect>(call: &Call, executable: Handle, graph: Handle) {
    checker().define_graph(
        call,
        S::API.id(executable),
        S::apart_from_captures(|| nodes_of::<S>(graph)),
    );
}

pub fn destroy<S: Dialect>(executable: Handle, real: impl FnOnce() -> S) -> S {
    checker().forget_graph(S::API.id(executable));
    real()
}

/// Has `submit` launch a graph, unless that is refused.
pub fn launch<S: Dialect>(call: &Call, executable: Handle, submit: impl FnOnce(Steps) -> S) -> S {
    checker()
        .launch_graph(call, S::API.id(executable))
        .map_or_else(|_| S::refusal(), submit)
}

/// Makes a call that gives a node a transfer, unless the runtime alone would have refused that.
pub fn admit<S: Dialect>(call: &Call, sides: Option<Sides>, real: impl FnOnce() -> S) -> S {
    match sides.map(|sides| checker().admit_node(call, sides)) {
        Some(Err(_)) => S::refusal(),
        _ => real(),
    }
}

/// A graph's own memory is unknown to the runtime's queries, and may be where a buffer once was.
pub fn note_allocation(allocation: Option<AllocationNode>) {
    if let Some(AllocationNode { address, size, .. }) = allocation {
        checker().note_untracked(Span::new(address, size));
    }
}

/// The command of a node with these sides, which are `None` if they cannot be read.
pub fn transfer(sides: Option<Sides>) -> Command {
    sides.map_or(Command::Unknown, Command::Transfer)
}

pub fn record<S: Dialect>(event: Handle) -> Command {
    Command::Record(Marker::Event(S::API.id(event)))
}

/// What a node does that runs this graph.
pub fn child<S: Dialect>(graph: Handle) -> Vec<Command> {
    nodes_of::<S>(graph)
        .into_iter()
        .flat_map(|node| node.commands)
        .collect()
}

impl ExecNode {
    /// Makes a call that changes the node, which from then on has these `commands`.
    pub fn edit<S: Dialect>(
        self,
        call: &Call,
        real: impl FnOnce() -> S,
        commands: impl FnOnce() -> Vec<Command>,
    ) -> S {
        real().on_success(|| {
            let (handle, commands) = (self.node, S::apart_from_captures(commands));
            checker().edit_node(call, S::API.id(self.executable), Node { handle, commands });
        })
    }

    pub fn set_transfer<S: Dialect>(
        self,
        call: &Call,
        sides: Option<Sides>,
        real: impl FnOnce() -> S,
    ) -> S {
        admit(call, sides, || {
            self.edit(call, real, || vec![transfer(sides)])
        })
    }

    pub fn set_enabled<S: Dialect>(
        self,
        call: &Call,
        is_enabled: bool,
        real: impl FnOnce() -> S,
    ) -> S {
        real().on_success(|| {
            checker().enable_node(call, S::API.id(self.executable), self.node, is_enabled)
        })
    }
}

pub fn handles_of<S: Dialect>(graph: Handle) -> Result<Vec<Handle>, S> {
    // SAFETY: the program has just passed the graph, and there is room for `count` nodes.
    let list =
        |out: Out<Handle>, count: Out<usize>| unsafe { (S::CALLS.graph_nodes)(graph, out, count) };
    let mut count = output(|count| list(Out::NULL, count))?;
    let mut handles = vec![0; count];
    if count > 0 {
        list(Out::to_all(&mut handles), Out::to(&mut count)).result()?;
    }
    Ok(handles)
}

/// What cannot be read is unknown.
fn nodes_of<S: Dialect>(graph: Handle) -> Vec<Node> {
    let node = |handle| Node {
        handle,
        commands: commands_of::<S>(graph, handle).unwrap_or_else(|_| vec![Command::Unknown]),
    };
    handles_of::<S>(graph).map_or_else(
        |_| vec![Node::unknown()],
        |handles| handles.into_iter().map(node).collect(),
    )
}

fn commands_of<S: Dialect>(graph: Handle, node: Handle) -> Result<Vec<Command>, S> {
    // SAFETY: the node exists, and each query is the one for its type.
    Ok(unsafe {
        match output(|kind| (S::CALLS.node_type)(node, kind))? {
            GRAPH_NODE_TYPE_EMPTY => Vec::new(),
            GRAPH_NODE_TYPE_GRAPH => child::<S>(output(|out| (S::CALLS.child_graph)(node, out))?),
            GRAPH_NODE_TYPE_EVENT_RECORD => vec![record::<S>(output(|out| {
                (S::CALLS.recorded_event)(node, out)
            })?)],
            kind => vec![S::command_of(graph, node, kind)?],
        }
    })
}
