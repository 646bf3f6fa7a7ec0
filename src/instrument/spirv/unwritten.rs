//! Which accesses are tested for the pattern of unwritten memory, and how.

use std::collections::{HashMap, HashSet};

use devsan_spirv::names::{Op, StorageClass};
use devsan_spirv::{Id, Instruction};

use super::access::{Access, Width};
use super::plan::{Bounds, Plan};
use super::provenance::value::{FrameId, Variable};
use super::{Module, grammar};
use crate::{AccessKind, Check, Purpose, closure};

#[derive(Clone, Copy)]
pub enum Probe {
    /// The kernel computes with each of so many elements of so many bytes.
    Elements { count: u64, bytes: u64 },
    /// It goes by its [neighbourhood](crate::NEIGHBOURHOOD).
    Around,
}

/// What a function does with the values that it loads.
pub struct Uses {
    /// Others it only moves, or takes apart.
    computed: HashSet<Id>,
    /// Others have an effect only if a selection chooses them, so the compiler may have loaded them where the source does not.
    needed: HashSet<Id>,
}

impl Uses {
    pub fn may_be_speculative(&self, load: &Instruction) -> bool {
        matches!(load.parts(), (Op::Load, [_, result, ..]) if !self.needed.contains(result))
    }
}

impl Module {
    pub(super) fn uses_in(&self, function: usize) -> Uses {
        let [mut computed, mut needed] = [Vec::new(), Vec::new()];
        let [mut copies, mut inputs] = [HashMap::new(), HashMap::new()];
        for instruction in &self.instructions()[self.body(function)] {
            let (op, result) = (
                instruction.op(),
                grammar::result(instruction).map(|result| result.0),
            );
            let places = self
                .ids(instruction)
                .into_iter()
                .flatten()
                .filter(|&place| result.is_none() || place >= 2);
            let sources = Vec::from_iter(places.map(|place| instruction.operands[place]));
            match result {
                Some(result) if op == Op::Select => {
                    _ = inputs.insert(result, Vec::from_iter(sources.first().copied()))
                }
                Some(result) if op != Op::FunctionCall && self.accesses(instruction).is_empty() => {
                    _ = inputs.insert(result, sources.clone())
                }
                _ => needed.extend(&sources),
            }
            match (op, result) {
                (
                    Op::Phi | Op::Select | Op::Bitcast | Op::CopyObject | Op::CompositeExtract,
                    Some(result),
                ) => _ = copies.insert(result, sources),
                (Op::UConvert | Op::SConvert, Some(result))
                    if self.size_of_value(result) < Some(4) => {}
                (
                    Op::Store
                    | Op::FunctionCall
                    | Op::ReturnValue
                    | Op::CompositeInsert
                    | Op::CompositeConstruct
                    | Op::VectorShuffle,
                    _,
                ) => {}
                _ => computed.extend(sources),
            }
        }
        Uses {
            computed: closure(computed, copies),
            needed: closure(needed, inputs),
        }
    }

    pub(super) fn probe(
        &self,
        instruction: &Instruction,
        access: Access,
        uses: &Uses,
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
                uses.computed.contains(result)
            }
            _ => false,
        };
        Some(
            match self.width_of(self.types.element(pointee).unwrap_or(pointee)) {
                Some(bytes @ (4 | 8)) if is_computed && width <= 128 => Probe::Elements {
                    // SYCL computes with a vector of three as with one of four.
                    count: if width == 4 * bytes { 3 } else { width / bytes },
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

impl Plan {
    /// For the last guard of an instruction, whose `checks` are the last so far.
    pub(super) fn add_probe(
        &mut self,
        module: &Module,
        instruction: (FrameId, usize),
        probe: Probe,
        checks: &[usize],
    ) {
        let Self {
            guards,
            checked,
            marked,
            ..
        } = self;
        let Some(guard) = guards
            .get_mut(&instruction)
            .and_then(|guards| guards.last_mut())
        else {
            return;
        };
        guard.probe = Some((probe, checks.len()));
        for &check in checks {
            checked.checks.push(Check {
                purpose: if let Probe::Around = probe {
                    Purpose::Neighbourhood
                } else {
                    Purpose::Elements
                },
                ..checked.checks[check].clone()
            });
        }
        for &(bounds, _) in &guard.candidates {
            if let Bounds::Variable { variable, .. } | Bounds::Local { variable, .. } = bounds
                && module.can_mark(variable)
            {
                marked.insert(variable, bounds);
            }
        }
    }
}
