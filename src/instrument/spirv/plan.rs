//! Which accesses get a check, against what, and what each function must be given for that.

use std::collections::{BTreeMap, BTreeSet};

use devsan_spirv::names::{Decoration, Op, StorageClass};
use devsan_spirv::{Entry, Id, Parameter};

use super::access::{Access, Width};
use super::lines::Mark;
use super::provenance::Provenance;
use super::provenance::arithmetic::{is_cast, is_chain};
use super::provenance::value::{FrameId, Offset, Value, Variable};
use super::unwritten::Probe;
use crate::{Check, Checked, Doubts, Object, Place, Pointer, Purpose, Site, Word, intern};

/// Something that only the kernel's own function has, or one of a function's callers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    /// By its place in the table.
    Word(usize),
    /// As [`Record::thread`](crate::Record::thread) has it.
    Thread,
    Address(Variable),
}

/// Where the bounds come from of one of the objects that an address may be in.
#[derive(Clone, Copy)]
pub enum Bounds {
    Buffer {
        start: Need,
        size: Need,
    },
    Variable {
        variable: Variable,
        size: u64,
    },
    /// A local array of the launch.
    Local {
        variable: Variable,
        size: Need,
    },
    /// Those of `base` in the directory. It has two checks, of which the second is for a pointer into its buffer.
    Listed {
        base: Id,
        directory: Need,
        may_be_unlisted: bool,
    },
}

/// An access passes if it lies within any of its candidates.
pub struct Guard {
    pub access: Access,
    /// Each with its place in [`Checked::checks`].
    pub candidates: Vec<(Bounds, usize)>,
    /// With how much further on the checks for unwritten memory are than those of the candidates.
    pub probe: Option<(Probe, usize)>,
}

#[derive(Default)]
pub struct Plan {
    /// By the index of the instruction that they come before.
    pub guards: BTreeMap<(FrameId, usize), Vec<Guard>>,
    /// It has just the frames that get a copy of their function.
    pub needs: BTreeMap<FrameId, BTreeSet<Need>>,
    /// What a record is made with: where it goes, the flag, the launch and the thread.
    pub reporting: Vec<Need>,
    /// The pattern of unwritten memory.
    pub unwritten: Option<u32>,
    /// The arrays that are filled with it.
    pub marked: BTreeMap<Variable, Bounds>,
    pub checked: Checked,
}

struct Planner<'a> {
    provenance: &'a Provenance<'a>,
    entry: &'a Entry,
    plan: Plan,
}

enum Outcome {
    /// It cannot run, or is a plain use of a private variable, which is most often a register.
    Irrelevant,
    InBounds,
    Unchecked,
    /// With whether that covers every way in which it could go wrong.
    Guarded(Vec<(Bounds, Object)>, bool),
}

impl Plan {
    pub fn of(provenance: &Provenance, entry: &Entry, unwritten: Option<u32>) -> Self {
        let mut planner = Planner {
            provenance,
            entry,
            plan: Self {
                unwritten,
                ..Self::default()
            },
        };
        planner.plan.needs.entry(0).or_default();
        (0..provenance.frames.len()).for_each(|frame| planner.visit(frame));
        planner.plan
    }
}

impl Planner<'_> {
    fn visit(&mut self, frame: FrameId) {
        let (provenance, mut line) = (self.provenance, 0);
        let module = provenance.module;
        // An update reads and writes one address, and one check serves both.
        let mut in_block: Vec<(Access, Vec<usize>)> = Vec::new();
        let function = provenance.frames[frame].function;
        let uses = self.plan.unwritten.map(|_| module.uses_in(function));
        for index in module.body(function) {
            let instruction = &module.instructions()[index];
            match instruction.parts() {
                // A load that has been moved has no line. That before it is most often the line of its address.
                (Op::Line, &[_, mark, _]) if mark > 0 => line = mark,
                (Op::Label, _) => (line, in_block) = (0, Vec::new()),
                _ => {}
            }
            for mut access in module.accesses(instruction) {
                let Some(pointer) = provenance.value(frame, access.pointer) else {
                    continue;
                };
                let width = provenance.fixed_width(frame, access.width);
                access.width = width.map_or(access.width, Width::Fixed);
                let probe = uses
                    .as_ref()
                    .and_then(|uses| module.probe(instruction, access, uses));
                let is_probed = probe.is_some()
                    && uses
                        .as_ref()
                        .is_some_and(|uses| !uses.may_be_speculative(instruction));
                let outcome = self.judge(frame, access, &pointer, is_probed);
                let coverage = &mut self.plan.checked.coverage;
                match outcome {
                    Outcome::Irrelevant => {}
                    Outcome::InBounds | Outcome::Guarded(_, true) => coverage.checked += 1,
                    Outcome::Unchecked | Outcome::Guarded(_, false) => coverage.unchecked += 1,
                }
                let Outcome::Guarded(candidates, _) = outcome else {
                    continue;
                };
                let index_doubts = access
                    .index
                    .and_then(|(index, _)| provenance.value(frame, index))
                    .map(|index| index.doubts);
                // The host cannot tell which of several a pointer with a bias was meant for.
                let several = Doubts {
                    may_be_distance: candidates.len() > 1,
                    ..Doubts::default()
                };
                let doubts = pointer
                    .doubts
                    .or(index_doubts.unwrap_or_default())
                    .or(several);
                let site = Site {
                    offset: 0,
                    width: width.unwrap_or(0),
                    kind: access.kind,
                    doubts,
                    place: self.place(frame, index, line),
                };
                let earlier = in_block.iter().rev().take(16).find(|(earlier, _)| {
                    *earlier
                        == Access {
                            kind: earlier.kind,
                            ..access
                        }
                });
                let checks = earlier
                    .map(|(_, checks)| checks.clone())
                    .unwrap_or_else(|| self.guard((frame, index), access, candidates));
                checks
                    .iter()
                    .for_each(|&check| self.plan.checked.checks[check].sites.push(site.clone()));
                if let Some(probe) = probe.filter(|_| earlier.is_none()) {
                    self.plan.add_probe(module, (frame, index), probe, &checks);
                }
                in_block.push((access, checks));
            }
        }
    }

    fn place(&self, frame: FrameId, index: usize, line: Mark) -> Place {
        let calls = self
            .provenance
            .callers(frame)
            .filter_map(|frame| Some(self.provenance.frames[frame].caller?.1));
        let source = [line]
            .into_iter()
            .chain(calls)
            .flat_map(|mark| self.provenance.module.lines.at(mark));
        Place {
            function: self.entry.name.clone(),
            code_line: index as u32 + 1,
            source: source.collect(),
        }
    }

    fn word(&mut self, word: Word) -> Need {
        Need::Word(self.plan.checked.position_of(word))
    }

    fn judge(
        &mut self,
        frame: FrameId,
        access: Access,
        pointer: &Value,
        is_probed: bool,
    ) -> Outcome {
        use StorageClass::{CrossWorkgroup, Function, Generic, UniformConstant, Workgroup};
        let (provenance, module) = (self.provenance, self.provenance.module);
        let Some((class, _)) = module
            .pointee_of(access.pointer)
            .filter(|_| access.width != Width::Unknown)
        else {
            return Outcome::Unchecked;
        };
        let may_be_in = |variable: Variable| {
            variable.class == class || class == Generic && variable.class != UniformConstant
        };
        let is_alive = |variable: Variable| {
            variable
                .frame
                .is_none_or(|owner| provenance.callers(frame).any(|caller| caller == owner))
        };
        let mut variables = Vec::from_iter(
            pointer
                .variables
                .iter()
                .filter(|(variable, _)| is_alive(*variable)),
        );
        let (mut arguments, may_be_buffer) = (
            &pointer.arguments[..],
            !matches!(class, Function | Workgroup),
        );
        let is_listed = pointer.is_unknown || !pointer.has_origin();
        // A pointer that can be in no object of its class comes from a cast that fails on a GPU, and succeeds on a CPU.
        if is_listed
            || may_be_buffer && !arguments.is_empty()
            || variables.iter().any(|(variable, _)| may_be_in(*variable))
        {
            variables.retain(|(variable, _)| may_be_in(*variable));
            arguments = if may_be_buffer { arguments } else { &[] };
        }
        let fits = |&&(variable, offset): &&(Variable, Offset)| match (
            offset,
            access.width,
            self.size_of(variable),
        ) {
            _ if is_probed && module.is_always_probed(variable) => false,
            (Offset::Exact(at @ 0..), Width::Fixed(width), Some(size)) => {
                access.index.is_none() && (at as u64).saturating_add(width) <= size
            }
            _ => module.has(variable.id, Decoration::BuiltIn),
        };
        if !is_listed && arguments.is_empty() && variables.iter().all(fits) {
            let counts = |(variable, _): &&(Variable, _)| {
                variable.class != Function && !module.has(variable.id, Decoration::BuiltIn)
            };
            return if variables.iter().any(counts) {
                Outcome::InBounds
            } else {
                Outcome::Irrelevant
            };
        }
        if is_listed && !may_be_buffer || pointer.doubts.spans_arrays {
            return Outcome::Unchecked;
        }
        let Some(mut candidates) = variables
            .iter()
            .map(|&&(variable, _)| self.bounds_of(variable))
            .collect::<Option<Vec<_>>>()
        else {
            return Outcome::Unchecked;
        };
        for &argument in arguments {
            let slot = intern(
                &mut self.plan.checked.pointers,
                Pointer {
                    added: [argument].into(),
                    ..Pointer::default()
                },
            );
            candidates.push((
                Bounds::Buffer {
                    start: self.word(Word::Start(slot)),
                    size: self.word(Word::Size(slot)),
                },
                Object::Buffer(slot),
            ));
        }
        let may_be_unlisted = !matches!(class, CrossWorkgroup | Generic)
            || provenance
                .memory
                .escaped
                .iter()
                .any(|&variable| may_be_in(variable));
        if is_listed {
            let bounds = Bounds::Listed {
                base: self.base_of(access.pointer),
                directory: self.word(Word::Directory),
                may_be_unlisted,
            };
            candidates.push((bounds, Object::Listed { is_at_start: true }));
        }
        Outcome::Guarded(candidates, !(is_listed && may_be_unlisted))
    }

    fn launchs_local(&self, variable: Variable) -> Option<usize> {
        let mut locals = (0..self.entry.parameters.len())
            .filter(|&index| self.entry.parameters[index] == Parameter::Local);
        locals.find(|&index| {
            variable.frame == Some(0) && self.provenance.parameter(0, index) == Some(variable.id)
        })
    }

    fn size_of(&self, variable: Variable) -> Option<u64> {
        let module = self.provenance.module;
        let size = module.types.size(module.pointee_of(variable.id)?.1)?;
        (size > 0 && self.launchs_local(variable).is_none()).then_some(size as u64)
    }

    fn bounds_of(&mut self, variable: Variable) -> Option<(Bounds, Object)> {
        if let Some(index) = self.launchs_local(variable) {
            return Some((
                Bounds::Local {
                    variable,
                    size: self.word(Word::SizeOfLocal(index)),
                },
                Object::DynamicShared,
            ));
        }
        let name = self
            .provenance
            .module
            .name_of(variable.id)
            .unwrap_or_default();
        let object = match variable.class {
            StorageClass::Function => Object::Local,
            StorageClass::Workgroup => Object::Shared(name),
            _ => Object::Variable(name),
        };
        Some((
            Bounds::Variable {
                variable,
                size: self.size_of(variable)?,
            },
            object,
        ))
    }

    /// The one value that a pointer is made from in its function, whatever is added to it.
    fn base_of(&self, pointer: Id) -> Id {
        let (mut seen, mut open, mut bases, mut nearest) =
            (BTreeSet::new(), vec![pointer], Vec::new(), None);
        while let Some(id) = open.pop() {
            let module = self.provenance.module;
            match module.definition(id) {
                _ if !seen.insert(id) => {}
                Some((op, &[_, _, from, ..]))
                    if (is_cast(op) || is_chain(op)) && module.pointee_of(from).is_some() =>
                {
                    open.push(from)
                }
                Some((Op::Phi, [_, _, incoming @ ..])) => {
                    nearest.get_or_insert(id);
                    open.extend(incoming.iter().step_by(2));
                }
                _ => bases.push(id),
            }
        }
        if let [only] = bases[..] {
            only
        } else {
            nearest.unwrap_or(pointer)
        }
    }

    /// Returns its checks.
    fn guard(
        &mut self,
        (frame, index): (FrameId, usize),
        access: Access,
        candidates: Vec<(Bounds, Object)>,
    ) -> Vec<usize> {
        if self.plan.reporting.is_empty() {
            self.plan.reporting = vec![
                self.word(Word::Records),
                self.word(Word::Flag),
                self.word(Word::Launch),
                Need::Thread,
            ];
        }
        let (first, mut needs) = (self.plan.checked.checks.len(), self.plan.reporting.clone());
        let mut guard = Guard {
            access,
            candidates: Vec::new(),
            probe: None,
        };
        for (bounds, object) in candidates {
            let checks = &mut self.plan.checked.checks;
            guard.candidates.push((bounds, checks.len()));
            checks.push(Check {
                purpose: Purpose::Bounds,
                object,
                sites: Vec::new(),
            });
            match bounds {
                Bounds::Buffer { start, size } => needs.extend([start, size]),
                Bounds::Variable { variable, .. } => {
                    needs.extend(variable.frame.map(|_| Need::Address(variable)))
                }
                Bounds::Local { variable, size } => needs.extend([Need::Address(variable), size]),
                Bounds::Listed { directory, .. } => {
                    checks.push(Check {
                        purpose: Purpose::Bounds,
                        object: Object::Listed { is_at_start: false },
                        sites: Vec::new(),
                    });
                    needs.push(directory);
                }
            }
        }
        for frame in self.provenance.callers(frame) {
            // A caller comes before its callees, so this frame is the owner or above it.
            needs.retain(
                |need| !matches!(need, Need::Address(variable) if variable.frame >= Some(frame)),
            );
            self.plan.needs.entry(frame).or_default().extend(&needs);
        }
        self.plan
            .guards
            .entry((frame, index))
            .or_default()
            .push(guard);
        (first..self.plan.checked.checks.len()).collect()
    }
}
