//! Which accesses are tested for the pattern of unwritten memory, and how.

use std::collections::BTreeSet;

use devsan_spirv::names::{Op, StorageClass};
use devsan_spirv::{Id, Instruction};

use super::Module;
use super::access::{Access, Width};
use super::provenance::arithmetic::is_chain;
use super::provenance::value::Variable;
use crate::AccessKind;

#[derive(Clone, Copy)]
pub enum Probe {
    /// The kernel computes with each of so many elements of so many bytes.
    Elements { count: u64, bytes: u64 },
    /// It goes by its [neighbourhood](crate::NEIGHBOURHOOD).
    Around,
}

impl Module {
    /// The values that a function computes with. Others it only moves, or takes apart.
    pub(super) fn computed_with(&self, function: usize) -> BTreeSet<Id> {
        let computes = |instruction: &&Instruction| {
            let is_among =
                |first: Op, last: Op| (first as u16..=last as u16).contains(&instruction.opcode);
            match instruction.parts() {
                (Op::UConvert | Op::SConvert, &[kind, ..]) => self.width_of(kind) == Some(8),
                (
                    Op::ShiftLeftLogical
                    | Op::BitwiseOr
                    | Op::BitwiseXor
                    | Op::ExtInst
                    | Op::Load
                    | Op::Switch,
                    _,
                ) => true,
                (op, _) => {
                    is_chain(op)
                        || is_among(Op::ConvertFToU, Op::FConvert)
                        || is_among(Op::SNegate, Op::SMulExtended)
                        || is_among(Op::IEqual, Op::FUnordGreaterThanEqual)
                }
            }
        };
        let users = self.instructions()[self.body(function)]
            .iter()
            .filter(computes);
        let sources = |user: &Instruction| {
            let first = if user.op() == Op::Switch { 0 } else { 2 };
            Vec::from_iter(
                self.ids(user)
                    .into_iter()
                    .flatten()
                    .filter(|&place| place >= first)
                    .map(|place| user.operands[place]),
            )
        };
        users.flat_map(sources).collect()
    }

    pub(super) fn probe(
        &self,
        instruction: &Instruction,
        access: Access,
        computed: &BTreeSet<Id>,
    ) -> Option<Probe> {
        let (Width::Fixed(width @ 1..), (class, pointee)) =
            (access.width, self.pointee_of(access.pointer)?)
        else {
            return None;
        };
        let is_computed = match (access.kind, instruction.parts()) {
            _ if class == StorageClass::UniformConstant => return None,
            (AccessKind::Write, _) | (_, (Op::AtomicExchange | Op::GroupAsyncCopy, _)) => {
                return None;
            }
            (AccessKind::Atomic, _) => true,
            (_, (Op::Load | Op::AtomicLoad | Op::ExtInst, [_, result, ..])) => {
                computed.contains(result)
            }
            _ => false,
        };
        Some(
            match self.width_of(self.types.element(pointee).unwrap_or(pointee)) {
                Some(bytes @ (4 | 8)) if is_computed && width <= 128 => Probe::Elements {
                    count: width / bytes,
                    bytes,
                },
                _ => Probe::Around,
            },
        )
    }

    /// Whether a twin can fill it with the pattern: it has no first value, and is no copy of an argument.
    pub(super) fn can_mark(&self, variable: Variable) -> bool {
        match (variable.class, self.definition(variable.id)) {
            (
                StorageClass::Function | StorageClass::Workgroup,
                Some((Op::Variable, [_, _, _, first_value @ ..])),
            ) => first_value
                .iter()
                .all(|&value| matches!(self.definition(value), Some((Op::Undef, _)))),
            (class, _) => class == StorageClass::Workgroup,
        }
    }

    /// Whether even a read of it that is surely in bounds is worth a test. An unoptimized kernel has a private variable for each scalar.
    pub(super) fn is_always_probed(&self, variable: Variable) -> bool {
        let is_array = |(_, pointee)| matches!(self.definition(pointee), Some((Op::TypeArray, _)));
        self.can_mark(variable)
            && (variable.class == StorageClass::Workgroup
                || self.pointee_of(variable.id).is_some_and(is_array))
    }
}
