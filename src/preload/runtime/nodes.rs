//! Reading the nodes of a graph, which CUDA and HIP list in the same way.

use crate::checker::{Code, Command, Node, output};
use crate::sys::Out;

/// `list` is the runtime's call for the handles: it takes room for them, or none, and their count.
/// What cannot be read is unknown.
pub fn read<E: Code>(
    list: impl Fn(Out<u64>, Out<usize>) -> E,
    commands_of: impl Fn(u64) -> Result<Vec<Command>, E>,
) -> Vec<Node> {
    let handles = output(|count| list(Out::NULL, count)).and_then(|mut count| {
        let mut handles = vec![0; count];
        if count > 0 {
            list(Out::to_all(&mut handles), Out::to(&mut count)).result()?;
        }
        Ok(handles)
    });
    let node = |handle| Node {
        handle,
        commands: commands_of(handle).unwrap_or_else(|_| vec![Command::Unknown]),
    };
    handles.map_or_else(
        |_| vec![Node::unknown()],
        |it| it.into_iter().map(node).collect(),
    )
}

/// What a node does that runs a graph with these nodes.
pub fn as_one(nodes: Vec<Node>) -> Vec<Command> {
    nodes.into_iter().flat_map(|it| it.commands).collect()
}
