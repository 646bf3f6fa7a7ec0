//! Leaving out what a twin does not use. The other kernels would take time to compile, and their imports may be missing.

use std::collections::{HashMap, HashSet};

use devsan_spirv::names::{Decoration, LinkageType, Op, StorageClass};
use devsan_spirv::{Id, Instruction, text};

use crate::spirv::grammar::{self, Section};

/// The version of SPIR-V from which an entry point lists all the variables that it uses.
const LISTS_ALL_VARIABLES: u32 = 0x1_0400;

/// The ids in an instruction. All but the first of a switch are labels, which come with their function.
fn mentioned(instruction: &Instruction) -> Vec<Id> {
    let places = grammar::ids(instruction, |_| false).filter(|_| instruction.op() != Op::Switch);
    places.map_or_else(
        || instruction.operands[..instruction.operands.len().min(1)].into(),
        |places| {
            places
                .iter()
                .map(|&place| instruction.operands[place])
                .collect()
        },
    )
}

/// Whether it says something of its first operand, and is no use of that.
fn is_note(op: Op) -> bool {
    op == Op::TypeForwardPointer
        || matches!(grammar::section(op), Section::Names | Section::Decorations)
}

/// Those of the [units](grammar::units) that `kernel` needs, in the order of a module.
pub fn used_by<'a>(
    kernel: Id,
    units: impl Iterator<Item = &'a [Instruction]>,
    version: u32,
) -> Vec<Instruction> {
    let units = Vec::from_iter(units.flat_map(grammar::units));
    let may_go = |unit: &[Instruction]| {
        let op = unit[0].op();
        grammar::result(&unit[0])
            .filter(|_| {
                op.is_constant()
                    || op.is_type()
                    || matches!(
                        op,
                        Op::Variable | Op::Function | Op::ConstantFunctionPointerINTEL
                    )
            })
            .map(|result| result.0)
    };
    let optional = HashMap::<Id, &[Instruction]>::from_iter(
        units
            .iter()
            .filter_map(|&(_, unit)| Some((may_go(unit)?, unit))),
    );
    let mut open = vec![kernel];
    for &(_, unit) in units.iter().filter(|(_, unit)| may_go(unit).is_none()) {
        if unit[0].op() != Op::GroupDecorate {
            open.extend(
                mentioned(&unit[0])
                    .into_iter()
                    .skip(is_note(unit[0].op()).into()),
            );
        }
    }
    let mut live = HashSet::new();
    while let Some(id) = open.pop() {
        if live.insert(id) {
            open.extend(
                optional
                    .get(&id)
                    .copied()
                    .into_iter()
                    .flatten()
                    .flat_map(mentioned),
            );
        }
    }

    let mut kept = Vec::from_iter(
        units
            .into_iter()
            .filter(|(_, unit)| may_go(unit).is_none_or(|id| live.contains(&id))),
    );
    kept.sort_by_key(|unit| unit.0);
    let defined = HashSet::<Id>::from_iter(
        kept.iter()
            .flat_map(|unit| unit.1)
            .filter_map(|instruction| Some(grammar::result(instruction)?.0)),
    );
    let variables = kept.iter().filter_map(|(_, unit)| match unit[0].parts() {
        (Op::Variable, &[_, id, class, ..])
            if version >= LISTS_ALL_VARIABLES || class == StorageClass::Input as u32 =>
        {
            Some(id)
        }
        _ => None,
    });
    let variables = Vec::from_iter(variables);
    let is_function = |id: &Id| {
        optional
            .get(id)
            .is_some_and(|unit| unit[0].op() == Op::Function)
    };
    let tidied = |instruction: &Instruction| match instruction.parts() {
        (Op::Line, _) => None,
        (Op::EntryPoint, operands) => Some(Instruction::new(
            Op::EntryPoint,
            &[operands, &variables].concat(),
        )),
        (Op::GroupDecorate, operands) => {
            let operands =
                Vec::from_iter(operands.iter().copied().filter(|id| defined.contains(id)));
            (operands.len() > 1).then(|| Instruction::new(Op::GroupDecorate, &operands))
        }
        // LLVM's reader would turn a function of such a name into an intrinsic, and then refuse the module.
        (Op::Name, [target, name @ ..])
            if is_function(target) && text(name).starts_with("spirv.llvm_") =>
        {
            None
        }
        // Nothing links with a twin, and a compiler would keep what it exports.
        (Op::Decorate, [target, decoration, .., linkage])
            if *decoration == Decoration::LinkageAttributes as u32
                && *linkage != LinkageType::Import as u32
                && is_function(target) =>
        {
            None
        }
        (op, [target, ..]) if is_note(op) && !defined.contains(target) => None,
        _ => Some(instruction.clone()),
    };
    kept.iter()
        .flat_map(|unit| unit.1)
        .filter_map(tidied)
        .collect()
}
