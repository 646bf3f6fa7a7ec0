//! A module, with what it takes to look an id up.

use std::collections::{BTreeSet, HashMap};

use devsan_spirv::names::{AddressingModel, Capability, Decoration, Op, StorageClass};
use devsan_spirv::{Binary, Entry, Id, Instruction, Types, Variable, text};

use super::grammar::{self, Section};
use super::lines::Lines;
use super::{link, unsupported};
use crate::Error;

pub struct Module {
    pub(super) binary: Binary,
    pub(super) lines: Lines,
    pub(super) types: Types,
    pub(super) variables: Vec<Variable>,
    /// See [`link::join`].
    pub(super) misfits: BTreeSet<String>,
    entries: Vec<Entry>,
    /// The index of the instruction that defines each id, and its type.
    definitions: HashMap<Id, (usize, Option<Id>)>,
    /// The indices of the names and decorations of each id.
    annotations: HashMap<Id, Vec<usize>>,
    /// Where each function with a body ends, by where it starts.
    ends: HashMap<usize, usize>,
}

pub(super) fn damaged() -> Error {
    Error::Unsupported("has code that devsan cannot read".into())
}

impl Module {
    /// `parts` are those that a program has linked.
    pub fn new(mut parts: Vec<Binary>) -> Result<Self, Error> {
        let mut lines = Lines::default();
        parts.iter_mut().for_each(|part| lines.take_from(part));
        let (binary, misfits) = link::join(parts).ok_or_else(damaged)?;
        let (mut definitions, mut annotations, mut ends) =
            (HashMap::new(), HashMap::<_, Vec<_>>::new(), HashMap::new());
        for (index, instruction) in binary.instructions.iter().enumerate() {
            match instruction.parts() {
                (Op::MemoryModel, &[model, ..]) if model != AddressingModel::Physical64 as u32 => {
                    return unsupported("has 32-bit addresses");
                }
                (Op::Capability, &[needed]) if needed == Capability::VectorComputeINTEL as u32 => {
                    return unsupported("is explicit SIMD code");
                }
                (Op::TypeUntypedPointerKHR, _) => return unsupported("has pointers without types"),
                (Op::Name | Op::Decorate | Op::DecorateId | Op::DecorateString, &[target, ..]) => {
                    annotations.entry(target).or_default().push(index)
                }
                (Op::GroupDecorate, [_, targets @ ..]) => targets
                    .iter()
                    .for_each(|&target| annotations.entry(target).or_default().push(index)),
                _ => {}
            }
            if let Some((id, kind)) = grammar::result(instruction)
                && (id >= binary.header[3] || definitions.insert(id, (index, kind)).is_some())
            {
                return Err(damaged());
            }
        }
        let mut start = 0;
        for (section, unit) in grammar::units(&binary.instructions) {
            ends.extend((section == Section::Definitions).then_some((start, start + unit.len())));
            start += unit.len();
        }
        let (types, variables, entries) =
            (Types::of(&binary), binary.variables(), binary.entries());
        Ok(Self {
            binary,
            lines,
            types,
            variables,
            misfits,
            entries,
            definitions,
            annotations,
            ends,
        })
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn entry(&self, name: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.name == name)
    }

    pub(super) fn instructions(&self) -> &[Instruction] {
        &self.binary.instructions
    }

    pub(super) fn index_of(&self, id: Id) -> Option<usize> {
        Some(self.definitions.get(&id)?.0)
    }

    pub(super) fn definition(&self, id: Id) -> Option<(Op, &[u32])> {
        Some(self.instructions()[self.index_of(id)?].parts())
    }

    pub(super) fn type_of(&self, id: Id) -> Option<Id> {
        self.definitions.get(&id)?.1
    }

    pub(super) fn size_of_value(&self, id: Id) -> Option<u64> {
        Some(self.types.size(self.type_of(id)?)? as u64)
    }

    pub(super) fn pointee_of(&self, pointer: Id) -> Option<(StorageClass, Id)> {
        self.types.pointee(self.type_of(pointer)?)
    }

    /// The bytes that a load or a store of this type touches. A vector of three takes the room of four.
    pub(super) fn width_of(&self, kind: Id) -> Option<u64> {
        Some(match self.definition(kind)? {
            (Op::TypeVector, &[_, element, 3]) => 3 * self.types.size(element)?,
            _ => self.types.size(kind)?,
        } as u64)
    }

    pub(super) fn ids(&self, instruction: &Instruction) -> Option<Vec<usize>> {
        grammar::ids(instruction, |id| self.size_of_value(id) == Some(8))
    }

    /// The indices of the instructions of the function that starts here. Empty if it has no body.
    pub(super) fn body(&self, start: usize) -> std::ops::Range<usize> {
        start..self.ends.get(&start).copied().unwrap_or(start)
    }

    pub(super) fn annotations(&self, id: Id) -> impl Iterator<Item = &Instruction> {
        self.annotations
            .get(&id)
            .into_iter()
            .flatten()
            .map(|&index| &self.instructions()[index])
    }

    /// The operands of each such decoration, be it the id's own or that of a group.
    pub(super) fn decorations(&self, id: Id, wanted: Decoration) -> impl Iterator<Item = &[u32]> {
        let groups = self
            .annotations(id)
            .filter(|note| note.op() == Op::GroupDecorate)
            .map(|note| note.operands[0]);
        groups
            .chain([id])
            .flat_map(|target| self.annotations(target))
            .filter_map(move |note| match note.parts() {
                (Op::Decorate, [_, decoration, rest @ ..]) if *decoration == wanted as u32 => {
                    Some(rest)
                }
                _ => None,
            })
    }

    pub(super) fn has(&self, id: Id, decoration: Decoration) -> bool {
        self.decorations(id, decoration).next().is_some()
    }

    pub(super) fn name_of(&self, id: Id) -> Option<String> {
        let name = self
            .annotations(id)
            .find(|note| note.op() == Op::Name)
            .map(|note| &note.operands[1..]);
        name.or_else(|| self.decorations(id, Decoration::LinkageAttributes).next())
            .map(text)
    }

    /// Whether it is a variable that outlasts a launch, and that may change.
    pub(super) fn is_mutable_variable(&self, id: Id) -> bool {
        self.pointee_of(id)
            .is_some_and(|(class, _)| class == StorageClass::CrossWorkgroup)
            && !self.has(id, Decoration::Constant)
            && !self.has(id, Decoration::BuiltIn)
    }

    /// Where the code of a kernel starts. Most entry points only call a function of the same name, and LLVM's reader
    /// takes the two for one.
    pub(super) fn code_of(&self, entry: &Entry) -> Option<usize> {
        let start = self.index_of(entry.function)?;
        let code = self.instructions()[self.body(start)]
            .iter()
            .map(Instruction::parts);
        let (parameters, mut rest): (Vec<_>, Vec<_>) =
            code.partition(|parts| parts.0 == Op::FunctionParameter);
        rest.retain(|parts| {
            !matches!(
                parts.0,
                Op::Function | Op::Label | Op::Line | Op::Return | Op::FunctionEnd
            )
        });
        let code = match rest[..] {
            [(Op::FunctionCall, [_, _, callee, arguments @ ..])]
                if self.name_of(*callee).as_ref() == Some(&entry.name)
                    && arguments
                        .iter()
                        .map(Some)
                        .eq(parameters.iter().map(|parts| parts.1.get(1))) =>
            {
                self.index_of(*callee)?
            }
            _ => start,
        };
        (!self.body(code).is_empty()).then_some(code)
    }
}
