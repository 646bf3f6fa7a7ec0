//! Executable graphs. One is judged when it is launched, as it then is: until then its nodes may be
//! edited or disabled, and their memory mapped. That launch ties the nodes to their buffers, and
//! later ones are replays until the graph changes again. Before it, the graph's recording only
//! serves to remember buffers whose addresses may have been given out again by then.

use std::sync::Arc;

use devsan_shadow::{
    Arrays, Id, Kernel, Located, Marker, Origin, Region, Role, Site, Span, Step, Use, Work,
};
use hashbrown::{HashMap, HashSet};

use super::launch::words;
use crate::checker::{Call, Checker, Param, Refused, Sides, Signature, State, Steps};
use crate::clients;

#[derive(Clone)]
pub enum Command {
    Transfer(Sides),
    /// With the bytes of each argument, by its index.
    Kernel(Arc<Signature>, Arc<[Box<[u8]>]>),
    /// It gives an event a new meaning.
    Record(Marker),
    /// It may launch any kernel, wait for anything, or tell the host of its progress.
    Unknown,
}

pub struct Node {
    pub handle: u64,
    /// Several for a child graph, and none for an empty node.
    pub commands: Vec<Command>,
}

impl Node {
    /// Stands for all the nodes of a graph that cannot be read.
    pub fn unknown() -> Self {
        Self {
            handle: 0,
            commands: vec![Command::Unknown],
        }
    }
}

pub(in crate::checker) struct Graph {
    nodes: Vec<Node>,
    /// Where each handle is among them.
    positions: HashMap<u64, usize>,
    /// An update of the whole graph leaves these as they are.
    disabled: HashSet<u64>,
    /// The call that changed it last.
    changed: Site,
    /// Its recording is what it does now.
    is_recorded: bool,
    /// The events that its nodes recorded then.
    events: Vec<Marker>,
    arrays: Arrays,
}

impl Graph {
    fn commands(&self) -> Vec<Command> {
        // After an update from another graph, the runtime alone knows which node was meant.
        if !self
            .disabled
            .iter()
            .all(|handle| self.positions.contains_key(handle))
        {
            return vec![Command::Unknown];
        }
        let enabled = self
            .nodes
            .iter()
            .filter(|node| !self.disabled.contains(&node.handle));
        enabled.flat_map(|node| node.commands.clone()).collect()
    }

    fn lose_track(&mut self) {
        self.nodes = vec![Node::unknown()];
        self.positions.clear();
    }
}

impl Command {
    fn event(&self) -> Option<Marker> {
        match *self {
            Self::Record(event) => Some(event),
            _ => None,
        }
    }
}

impl Checker {
    /// Checks a copy or a fill that is being made a node, for what the runtime would have refused
    /// now but for padding and the quarantine.
    pub fn admit_node(&self, call: &Call, Sides { to, from }: Sides) -> Result<(), Refused> {
        let may_hide = |side: &Region| {
            self.lookup(side.start)
                .is_some_and(|known| known.origin != Origin::Reserved)
        };
        // Each side alone: a node may be made with one placeholder on both.
        let [to, from] = [to.map(Sides::writing), from.map(Sides::reading)];
        let mut sides = to
            .into_iter()
            .chain(from)
            .filter(|sides| sides.to.or(sides.from).as_ref().is_some_and(may_hide));
        sides.try_for_each(|side| self.transfer(call, side).map(drop))
    }

    /// `graph` has been instantiated with these nodes, or updated to them.
    pub fn define_graph(&self, call: &Call, graph: Id, nodes: Vec<Node>) {
        let commands = nodes.iter().flat_map(|node| &node.commands);
        let ties: Vec<_> = commands
            .filter_map(|command| self.tie(command, call.site()))
            .collect();
        let mut new = Graph {
            positions: nodes.iter().map(|node| node.handle).zip(0..).collect(),
            nodes,
            disabled: HashSet::new(),
            changed: call.site(),
            is_recorded: false,
            events: Vec::new(),
            arrays: match clients::checks_addresses_of_graph(call.site().stack) {
                true => Arrays::MayChange,
                false => Arrays::MustLive,
            },
        };
        let State {
            graphs,
            shadow,
            array_fills,
            ..
        } = &mut *self.state();
        array_fills.forget_captures();
        if let Some(old) = graphs.remove(&graph) {
            // The handle of a node that is gone may have come back for another.
            if old
                .disabled
                .iter()
                .any(|handle| old.positions.get(handle) != new.positions.get(handle))
            {
                new.lose_track();
            }
            new.disabled = old.disabled;
        }
        shadow.discard_recording(graph, true);
        shadow.record(graph, ties.into_iter().filter(|_| new.disabled.is_empty()));
        graphs.insert(graph, new);
    }

    /// A command with the live buffers that it surely uses. Nothing is checked.
    fn tie(&self, command: &Command, site: Site) -> Option<Step> {
        let used = |address, role: Role| match self.index.locate(Span::new(address, 1)) {
            Located::Inside(buffer)
                if !matches!(role, Role::Argument(_)) || self.index.starts_at(buffer, address) =>
            {
                Some(Use { buffer, role })
            }
            _ => None,
        };
        let (kernel, uses) = match command {
            Command::Transfer(Sides { to, from }) => {
                let sides = [(to, Role::Destination), (from, Role::Source)].into_iter();
                (
                    None,
                    sides
                        .filter_map(|(side, role)| used(side.as_ref()?.start, role))
                        .collect(),
                )
            }
            Command::Kernel(signature, arguments) => {
                let words = signature.params.iter().flat_map(|param| {
                    let words = words(&arguments[usize::from(param.index)]);
                    words.map(|address| (address, param.role()))
                });
                let certain = words.filter(|word| word.1.is_certain());
                let Signature { name, anywhere, .. } = **signature;
                (
                    Some(Kernel {
                        name,
                        anywhere,
                        is_stock: false,
                    }),
                    certain.filter_map(|word| used(word.0, word.1)).collect(),
                )
            }
            Command::Record(_) | Command::Unknown => return None,
        };
        Some(Step::Work(Work {
            site,
            kernel,
            uses,
            downloads: None,
        }))
    }

    /// One of its nodes does something else now.
    pub fn edit_node(&self, call: &Call, graph: Id, node: Node) {
        self.change_graph(call, graph, |graph| {
            match graph.positions.get(&node.handle) {
                Some(&position) => graph.nodes[position] = node,
                None => graph.lose_track(),
            }
        });
    }

    pub fn enable_node(&self, call: &Call, graph: Id, node: u64, is_enabled: bool) {
        self.change_graph(call, graph, |graph| {
            match is_enabled {
                true => graph.disabled.remove(&node),
                false => graph.disabled.insert(node),
            };
        });
    }

    fn change_graph(&self, call: &Call, graph: Id, change: impl FnOnce(&mut Graph)) {
        let site = call.site();
        let state = &mut *self.state();
        state.shadow.discard_recording(graph, true);
        if let Some(graph) = state.graphs.get_mut(&graph) {
            (graph.changed, graph.is_recorded) = (site, false);
            change(graph);
        }
    }

    pub fn forget_graph(&self, graph: Id) {
        let mut state = self.state();
        state.graphs.remove(&graph);
        state.shadow.discard_recording(graph, false);
    }

    /// Checks a launch, and returns its steps. A bad copy or fill refuses it.
    pub fn launch_graph(&self, call: &Call, graph: Id) -> Result<Steps, Refused> {
        self.poison_freed_arrays();
        let mut state = self.state();
        // Where nothing is held, a program may count on a new buffer at the address of the old one.
        let may_replay = state.shadow.has_quarantine() && !state.pools.has_exact_one;
        let Some(known) = state.graphs.get_mut(&graph) else {
            drop(state);
            return Ok(self.unknown_nodes(call).into_iter().collect());
        };
        let is_recorded = std::mem::replace(&mut known.is_recorded, true) && may_replay;
        let due = (!is_recorded).then(|| known.commands());
        if let Some(commands) = &due {
            known.events = commands.iter().filter_map(Command::event).collect();
        }
        let (changed, events, arrays) = (known.changed, known.events.clone(), known.arrays);
        events
            .into_iter()
            .for_each(|event| state.shadow.forget_marker(event));
        drop(state);

        match due {
            None => self.check_recording(call, graph, arrays)?,
            Some(commands) => {
                let forgotten = may_replay.then(|| {
                    let site = call.site();
                    self.state().shadow.check_forgotten(graph, site, arrays)
                });
                let steps = self
                    .reject_replay(call, forgotten.unwrap_or_default())
                    .and_then(|()| self.judge(call, &commands, changed));
                let mut state = self.state();
                state.shadow.discard_recording(graph, true);
                if let Some(known) = state.graphs.get_mut(&graph) {
                    known.is_recorded &= steps.is_ok();
                }
                state.shadow.record(graph, steps?);
            }
        }
        let mut steps = self.recording(graph);
        // Nodes run in any order, so a busy stream must not be blamed on the last of them.
        steps.push(call.other_work());
        Ok(steps)
    }

    fn judge(&self, call: &Call, commands: &[Command], site: Site) -> Result<Vec<Step>, Refused> {
        let (mut steps, mut is_understood) = (Vec::new(), true);
        for command in commands {
            match command {
                &Command::Transfer(sides) => steps.push(call.work(self.transfer(call, sides)?)),
                Command::Kernel(signature, arguments) => {
                    let read = |param: &Param| &*arguments[usize::from(param.index)];
                    steps.push(self.launch(call, signature, read));
                }
                Command::Record(_) | Command::Unknown => is_understood = false,
            }
        }
        for step in &mut steps {
            if let Step::Work(Work { site: recorded, .. }) = step {
                *recorded = site;
            }
        }
        if !is_understood {
            steps.extend(self.unknown_nodes(call));
        }
        Ok(steps)
    }

    fn unknown_nodes(&self, call: &Call) -> [Step; 2] {
        [self.launch_unknown(call, "(a graph)"), Step::Notify]
    }
}
