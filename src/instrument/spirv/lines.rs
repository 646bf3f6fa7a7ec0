//! The source lines of instructions, from any of the three kinds of debug information.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use devsan_spirv::names::Op;
use devsan_spirv::{Binary, Id, Instruction, spelled, text};

use crate::SourceLine;

// The instructions of the sets for debug information.
const TEMPLATE: u32 = 14;
const FUNCTION: u32 = 20;
const BLOCK: u32 = 21;
const DISCRIMINATOR: u32 = 22;
const SCOPE: u32 = 23;
const NO_SCOPE: u32 = 24;
const INLINED_AT: u32 = 25;
const VARIABLE: u32 = 26;
const VALUE: u32 = 29;
const SOURCE: u32 = 35;
const LINE: u32 = 103;
const NO_LINE: u32 = 104;

/// How DPC++ starts the name of a kernel's parameter. The rest is the name of the variable that the lambda has captured.
pub const CAPTURED: &str = "_arg_";

/// Deeper than any compiler nests scopes or calls. A damaged module may have a cycle of them.
const DEEPEST: usize = 256;

struct Line {
    function: Arc<str>,
    file: Arc<str>,
    line: u32,
    inlined_at: Mark,
}

/// One more than a place in [`Lines`], or 0 for no line.
pub type Mark = u32;

#[derive(Default)]
pub struct Lines(Vec<Line>);

#[derive(Default)]
struct Debug {
    strings: HashMap<Id, Arc<str>>,
    numbers: HashMap<Id, u32>,
    /// The name of each set.
    sets: HashMap<Id, String>,
    /// The set, the number of the instruction, and its operands.
    records: HashMap<Id, (Id, u32, Vec<u32>)>,
    calls: HashMap<Id, Mark>,
}

/// Where the instructions are that come next.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Position {
    scope: Id,
    inlined_at: Id,
    file: Id,
    line: u32,
}

impl Debug {
    fn record(&self, id: Id) -> Option<(u32, &[u32])> {
        self.records
            .get(&id)
            .map(|(_, kind, operands)| (*kind, &operands[..]))
    }

    /// The newer sets have a constant where the older have a literal.
    fn number(&self, set: Id, word: u32) -> u32 {
        if self.sets[&set].starts_with("NonSemantic") {
            self.numbers.get(&word).copied().unwrap_or(0)
        } else {
            word
        }
    }

    fn file(&self, id: Id) -> Option<Arc<str>> {
        let name = if let Some((SOURCE, &[name, ..])) = self.record(id) {
            name
        } else {
            id
        };
        self.strings.get(&name).cloned()
    }

    /// A scope, and each around it.
    fn scopes(&self, innermost: Id) -> impl Iterator<Item = (u32, &[u32])> {
        let outer = |scope: &(u32, &[u32])| match *scope {
            (BLOCK, &[_, _, _, parent, ..])
            | (DISCRIMINATOR, &[_, _, parent, ..])
            | (TEMPLATE, &[parent, ..]) => self.record(parent),
            _ => None,
        };
        std::iter::successors(self.record(innermost), outer).take(DEEPEST)
    }

    fn function_of(&self, scope: Id) -> Option<Arc<str>> {
        let (_, function) = self.scopes(scope).find(|scope| scope.0 == FUNCTION)?;
        self.strings.get(function.first()?).cloned()
    }

    fn file_of(&self, scope: Id) -> Option<Id> {
        self.scopes(scope).find_map(|scope| match scope {
            (FUNCTION, &[_, _, source, ..]) | (BLOCK | DISCRIMINATOR, &[source, ..]) => {
                Some(source)
            }
            _ => None,
        })
    }

    fn line_of(&self, scope: Id) -> Option<u32> {
        let set = self.records.get(&scope)?.0;
        self.scopes(scope).find_map(|scope| match scope {
            (FUNCTION, &[_, _, _, line, ..]) | (BLOCK, &[_, line, ..]) => {
                Some(self.number(set, line)).filter(|&line| line > 0)
            }
            _ => None,
        })
    }

    /// The name of a variable, if it is a parameter that stands for what a lambda has captured.
    fn captured(&self, variable: Id) -> Option<Arc<str>> {
        let (VARIABLE, [name, ..]) = self.record(variable)? else {
            return None;
        };
        self.strings
            .get(name)
            .filter(|name| name.starts_with(CAPTURED))
            .cloned()
    }

    fn call(&self, inlined_at: Id) -> Option<Position> {
        let (set, INLINED_AT, operands) = self.records.get(&inlined_at)? else {
            return None;
        };
        let has_column = self.sets[set].ends_with(".200");
        let rest = operands.get(1 + usize::from(has_column)..)?;
        let scope = *rest.first()?;
        Some(Position {
            scope,
            inlined_at: rest.get(1).copied().unwrap_or(0),
            file: self.file_of(scope)?,
            line: self.number(*set, operands[0]),
        })
    }
}

impl Lines {
    /// Takes the debug information out of a module. What stays is an `OpLine` with a [`Mark`] for its line, wherever that changes.
    pub fn take_from(&mut self, binary: &mut Binary) {
        let (mut debug, mut marks, mut names) = (Debug::default(), HashMap::new(), BTreeMap::new());
        let (mut position, mut marked, mut is_in_block) =
            (Position::default(), Position::default(), false);
        for instruction in std::mem::take(&mut binary.instructions) {
            match instruction.parts() {
                (Op::String, [id, words @ ..]) => _ = debug.strings.insert(*id, text(words).into()),
                (Op::ExtInstImport, [id, name @ ..]) if text(name) != "OpenCL.std" => {
                    _ = debug.sets.insert(*id, text(name))
                }
                (
                    Op::ExtInst | Op::ExtInstWithForwardRefsKHR,
                    &[_, id, set, kind, ref operands @ ..],
                ) if debug.sets.contains_key(&set) => match (kind, operands) {
                    (SCOPE, &[scope, ref call @ ..]) => {
                        (position.scope, position.inlined_at) =
                            (scope, call.first().copied().unwrap_or(0))
                    }
                    (NO_SCOPE, _) => (position.scope, position.inlined_at) = (0, 0),
                    (LINE, &[file, line, ..]) => {
                        (position.file, position.line) = (file, debug.number(set, line))
                    }
                    (VALUE, &[variable, value, ..]) => {
                        names.extend(debug.captured(variable).map(|name| (value, name)))
                    }
                    (NO_LINE, _) => position.line = 0,
                    (
                        TEMPLATE | FUNCTION | BLOCK | DISCRIMINATOR | INLINED_AT | VARIABLE
                        | SOURCE,
                        _,
                    ) => _ = debug.records.insert(id, (set, kind, operands.into())),
                    _ => {}
                },
                (Op::Line, &[file, line, ..]) => (position.file, position.line) = (file, line),
                (Op::NoLine, _) => position.line = 0,
                (Op::Line | Op::SourceContinued, _) => {}
                (op, operands) => {
                    match (op, operands) {
                        (Op::Constant, &[_, id, value]) => _ = debug.numbers.insert(id, value),
                        (Op::Label, _) => {
                            (position, marked, is_in_block) =
                                (Position::default(), Position::default(), true)
                        }
                        (Op::FunctionEnd, _) => is_in_block = false,
                        _ if is_in_block && position != marked => {
                            marked = position;
                            let mark = *marks
                                .entry(position)
                                .or_insert_with(|| self.add(&mut debug, position, 0));
                            binary
                                .instructions
                                .push(Instruction::new(Op::Line, &[0, mark, 0]));
                        }
                        _ => {}
                    }
                    // The rest of `OpSource` names a string.
                    let kept = if op == Op::Source {
                        Instruction::new(op, &operands[..operands.len().min(2)])
                    } else {
                        instruction
                    };
                    binary.instructions.push(kept);
                }
            }
        }
        let name = |(id, name): (Id, Arc<str>)| {
            Instruction::new(Op::Name, &[vec![id], spelled(&name)].concat())
        };
        binary.instructions.extend(names.into_iter().map(name));
    }

    fn add(&mut self, debug: &mut Debug, position: Position, depth: usize) -> Mark {
        let known = debug.calls.get(&position.inlined_at).copied();
        let inlined_at = known.unwrap_or_else(|| {
            let call = debug.call(position.inlined_at).filter(|_| depth < DEEPEST);
            let mark = call.map_or(0, |call| self.add(debug, call, depth + 1));
            debug.calls.insert(position.inlined_at, mark);
            mark
        });
        // An optimizer gives line 0 to what it has merged from several, and the scope that is around them all.
        let place = if position.line > 0 {
            Some((position.file, position.line))
        } else {
            debug
                .file_of(position.scope)
                .zip(debug.line_of(position.scope))
        };
        let Some((Some(file), line)) = place.map(|(file, line)| (debug.file(file), line)) else {
            return inlined_at;
        };
        self.0.push(Line {
            function: debug.function_of(position.scope).unwrap_or_default(),
            file,
            line,
            inlined_at,
        });
        self.0.len() as Mark
    }

    /// A line, and then that of each call which it was inlined into.
    pub fn at(&self, mark: Mark) -> impl Iterator<Item = SourceLine> {
        let line = |mark: Mark| self.0.get((mark as usize).checked_sub(1)?);
        let lines = std::iter::successors(line(mark), move |inner| line(inner.inlined_at));
        lines.map(|line| SourceLine {
            function: line.function.to_string(),
            file: line.file.to_string(),
            line: line.line,
        })
    }
}
