//! Writing a twin: a copy of each function that leads to a check, for each path of calls that does.

mod builder;
mod checks;
mod helpers;
mod prune;
mod unwritten;

use std::collections::{BTreeMap, HashMap};

use devsan_spirv::names::{
    Capability, Decoration, ExecutionModel, FunctionParameterAttribute, MemoryAccess, Op,
    StorageClass,
};
use devsan_spirv::{Binary, Entry, Id, Instruction, spelled};

use self::builder::Builder;
use super::plan::{Bounds, Need, Plan};
use super::provenance::Provenance;
use super::provenance::value::{FrameId, Variable};
use super::{Module, Passing, grammar};

struct Emitter<'a> {
    module: &'a Module,
    provenance: &'a Provenance<'a>,
    plan: &'a Plan,
    passing: Passing,
    out: Builder<'a>,
    report: Id,
    search: Id,
    /// The functions that fill a private and a local array with the pattern of unwritten memory.
    markers: Option<[Id; 2]>,
    /// The id of each copy.
    copies: BTreeMap<FrameId, Id>,
    function: Function,
}

/// The copy that is being written.
#[derive(Default)]
struct Function {
    frame: FrameId,
    renamed: HashMap<Id, Id>,
    given: BTreeMap<Need, Id>,
    /// The pointers that are looked up where they are made, and so outside the loops that use them. Each has its directory.
    bases: BTreeMap<Id, Need>,
    /// The address of each of those, and the start and the size of its buffer.
    found: HashMap<Id, [Id; 3]>,
    /// Products that wait for their first use. A check between the two would keep them from being fused, and change a rounding.
    products: Vec<Instruction>,
}

/// `None` if the module is damaged.
pub fn twin(
    provenance: &Provenance,
    plan: &Plan,
    entry: &Entry,
    passing: Passing,
) -> Option<Binary> {
    let module = provenance.module;
    let mut out = Builder::new(module);
    let (report, search) = (out.define_report(), out.define_search());
    let markers = plan.unwritten.map(|pattern| {
        [StorageClass::Function, StorageClass::Workgroup]
            .map(|class| out.define_marker(class, pattern))
    });
    let copies = plan.needs.keys().map(|&frame| (frame, out.id())).collect();
    let mut emitter = Emitter {
        module,
        provenance,
        plan,
        passing,
        out,
        report,
        search,
        markers,
        copies,
        function: Function::default(),
    };
    plan.needs
        .keys()
        .try_for_each(|&frame| emitter.copy(frame))?;

    let Emitter {
        mut out, copies, ..
    } = emitter;
    let (kernel, name) = (copies[&0], spelled(&entry.name));
    out.global(
        Op::EntryPoint,
        &[&[ExecutionModel::Kernel as u32, kernel], &name[..]].concat(),
    );
    out.global(Op::Name, &[&[kernel], &name[..]].concat());
    let mut instructions = Vec::new();
    for (_, unit) in grammar::units(module.instructions()) {
        match unit[0].parts() {
            (op @ (Op::ExecutionMode | Op::ExecutionModeId), [function, mode @ ..])
                if *function == entry.function =>
            {
                out.global(op, &[&[kernel], mode].concat())
            }
            (Op::EntryPoint | Op::ExecutionMode | Op::ExecutionModeId, _) => {}
            _ => instructions.push(unit),
        }
    }
    let added = [out.globals, out.code].concat();
    let mut header = module.binary.header;
    header[3] = Some(out.next_id).filter(|&bound| bound > header[3])?;
    let mut binary = Binary {
        header,
        instructions: prune::used_by(
            kernel,
            instructions
                .into_iter()
                .chain(grammar::units(&added).map(|unit| unit.1)),
            header[1],
        ),
    };
    binary.require(Capability::Int64);
    Some(binary)
}

impl Emitter<'_> {
    fn renamed(&self, id: Id) -> Id {
        self.function.renamed.get(&id).copied().unwrap_or(id)
    }

    fn given(&self, need: Need) -> Option<Id> {
        match need {
            Need::Address(Variable { frame, id, .. })
                if frame.is_none_or(|owner| owner == self.function.frame) =>
            {
                Some(self.renamed(id))
            }
            _ => self.function.given.get(&need).copied(),
        }
    }

    /// Gives each result a new id with the old one's decorations.
    fn rename(&mut self, code: &[Instruction]) {
        for (index, (old, _)) in code.iter().filter_map(grammar::result).enumerate() {
            let new = if index == 0 {
                self.copies[&self.function.frame]
            } else {
                self.out.id()
            };
            self.function.renamed.insert(old, new);
            for note in self.module.annotations(old) {
                match note.parts() {
                    (Op::Name, _) => {}
                    (Op::Decorate, &[_, decoration, ..])
                        if decoration == Decoration::LinkageAttributes as u32 => {}
                    (Op::GroupDecorate, &[group, ..]) => {
                        self.out.global(Op::GroupDecorate, &[group, new])
                    }
                    (op, operands) => self.out.global(op, &[&[new], &operands[1..]].concat()),
                }
            }
        }
    }

    fn copy(&mut self, frame: FrameId) -> Option<()> {
        let (module, plan) = (self.module, self.plan);
        let body = module.body(self.provenance.frames[frame].function);
        let guards = plan
            .guards
            .range((frame, 0)..(frame + 1, 0))
            .flat_map(|(_, guards)| guards);
        let bases = guards
            .flat_map(|guard| &guard.candidates)
            .filter_map(|candidate| match candidate.0 {
                Bounds::Listed {
                    base, directory, ..
                } => Some((base, directory)),
                _ => None,
            });
        self.function = Function {
            frame,
            bases: bases.collect(),
            ..Function::default()
        };
        self.rename(&module.instructions()[body.clone()]);
        let first_block = body
            .clone()
            .find(|&index| module.instructions()[index].op() == Op::Label)?;
        let head = &module.instructions()[body.start..first_block];
        let mut table = self.signature(head)?;
        let mut made = Vec::from_iter(
            head.iter()
                .filter_map(|parameter| Some(grammar::result(parameter)?.0)),
        );
        let mut has_begun = false;
        for index in first_block..body.end {
            let instruction = &module.instructions()[index];
            // Nothing may come between these and the start of their block.
            if !matches!(
                instruction.op(),
                Op::Label | Op::Phi | Op::Variable | Op::Line
            ) {
                table.take().inspect(|&table| self.read_table(table));
                if !std::mem::replace(&mut has_begun, true) {
                    self.mark_arrays()?;
                }
                made.drain(..).for_each(|id| _ = self.look_up(id));
            }
            plan.guards
                .get(&(frame, index))
                .into_iter()
                .flatten()
                .try_for_each(|guard| self.check(guard))?;
            self.keep(index, instruction)?;
            made.extend(grammar::result(instruction).map(|result| result.0));
        }
        Some(())
    }

    /// Writes the start of the function, with the parameters that it gains. Returns that of the table, if it is the kernel.
    fn signature(&mut self, head: &[Instruction]) -> Option<Option<Id>> {
        let (frame, out) = (self.function.frame, &mut self.out);
        let (Op::Function, &[result, _, control, kind]) = head.first()?.parts() else {
            return None;
        };
        let (Op::TypeFunction, [_, kinds @ ..]) = self.module.definition(kind)? else {
            return None;
        };
        let gained = if frame == 0 {
            let length = out.number(self.plan.checked.table.len().max(1) as u64);
            let words = out.kind(Op::TypeArray, &[out.word, length]);
            let table = out.kind(Op::TypeStruct, &[words]);
            vec![out.pointer_to(self.passing.class(), table)]
        } else {
            let kind = |need: &Need| {
                if let Need::Address(variable) = need {
                    self.module.type_of(variable.id)
                } else {
                    Some(out.word)
                }
            };
            self.plan.needs[&frame]
                .iter()
                .map(kind)
                .collect::<Option<_>>()?
        };
        let kind = out.kind(Op::TypeFunction, &[kinds, &gained].concat());
        out.effect(Op::Function, &[result, self.copies[&frame], control, kind]);
        head[1..]
            .iter()
            .try_for_each(|parameter| self.keep(0, parameter))?;
        let ids = Vec::from_iter(
            gained
                .into_iter()
                .map(|kind| self.out.value(Op::FunctionParameter, kind, &[])),
        );
        if frame > 0 {
            self.function.given = self.plan.needs[&frame].iter().copied().zip(ids).collect();
            return Some(None);
        }
        self.out
            .global(Op::Decorate, &[ids[0], Decoration::Alignment as u32, 8]);
        if self.passing == Passing::ByValue {
            self.out.global(
                Op::Decorate,
                &[
                    ids[0],
                    Decoration::FuncParamAttr as u32,
                    FunctionParameterAttribute::ByVal as u32,
                ],
            );
        }
        Some(Some(ids[0]))
    }

    fn read_table(&mut self, table: Id) {
        let out = &mut self.out;
        for &need in &self.plan.needs[&0] {
            let value = match need {
                Need::Word(position) => {
                    let (kind, zero, position) = (
                        out.pointer_to(self.passing.class(), out.word),
                        out.narrow_number(0),
                        out.number(position as u64),
                    );
                    let word = out.value(
                        Op::InBoundsPtrAccessChain,
                        kind,
                        &[table, zero, zero, position],
                    );
                    out.wide(Op::Load, &[word, MemoryAccess::ALIGNED.bits(), 8])
                }
                _ => out.thread(),
            };
            self.function.given.insert(need, value);
        }
    }

    /// Writes one of the original's instructions.
    fn keep(&mut self, index: usize, original: &Instruction) -> Option<()> {
        let (frame, mut kept) = (self.function.frame, original.clone());
        let ids = self.module.ids(original)?;
        ids.iter()
            .for_each(|&place| kept.operands[place] = self.renamed(original.operands[place]));
        let callee = self.provenance.frames[frame]
            .callees
            .get(&index)
            .and_then(|callee| self.copies.get_key_value(callee));
        if let Some((callee, &copy)) = callee {
            kept.operands[2] = copy;
            kept.operands.extend(
                self.plan.needs[callee]
                    .iter()
                    .map(|&need| self.given(need))
                    .collect::<Option<Vec<_>>>()?,
            );
        }
        let is_in_variable = || {
            self.provenance
                .value(frame, original.operands[1])
                .is_some_and(|value| !value.variables.is_empty())
        };
        match kept.op() {
            Op::Line => return Some(()),
            // A compiler would take the marks of an array for dead stores.
            Op::LifetimeStart | Op::LifetimeStop if self.markers.is_some() => return Some(()),
            // A compiler that knows the size of the object could take the promise for proof that a check passes.
            Op::InBoundsAccessChain if kept.operands.len() > 2 && is_in_variable() => {
                kept.opcode = Op::AccessChain as u16
            }
            Op::InBoundsPtrAccessChain if kept.operands.len() > 2 && is_in_variable() => {
                kept.opcode = Op::PtrAccessChain as u16
            }
            _ => {}
        }
        let (products, op) = (&mut self.function.products, kept.op());
        if matches!(op, Op::FMul | Op::FNegate) && kept.operands.len() > 2 && products.len() < 64 {
            products.push(kept);
            return Some(());
        }
        let ends_block = (Op::LoopMerge as u32..=Op::Unreachable as u32).contains(&(op as u32))
            || matches!(op, Op::LoopControlINTEL | Op::FunctionEnd);
        let (mut used, mut due) = (
            Vec::from_iter(ids.iter().map(|&place| kept.operands[place])),
            Vec::new(),
        );
        for at in (0..products.len()).rev() {
            if ends_block || used.contains(&products[at].operands[1]) {
                used.extend(&products[at].operands[2..]);
                due.push(products.remove(at));
            }
        }
        self.out.code.extend(due.into_iter().rev().chain([kept]));
        Some(())
    }
}

impl Passing {
    fn class(self) -> StorageClass {
        match self {
            Self::ByValue => StorageClass::Function,
            Self::ByAddress => StorageClass::CrossWorkgroup,
        }
    }
}
