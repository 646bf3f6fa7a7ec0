//! Which words of an instruction are ids, and where in a module it belongs.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use devsan_spirv::names::{MemoryAccess, Op};
use devsan_spirv::{Id, Instruction};
use rspirv::grammar::{INSTRUCTION_TABLE, LogicalOperand, OperandKind, OperandQuantifier};

fn operands_of(instruction: &Instruction) -> Option<&'static [LogicalOperand]> {
    static BY_OPCODE: LazyLock<BTreeMap<u16, &[LogicalOperand]>> = LazyLock::new(|| {
        INSTRUCTION_TABLE
            .iter()
            .map(|known| (known.opcode as u16, known.operands))
            .collect()
    });
    BY_OPCODE.get(&instruction.opcode).copied()
}

/// Its result, and the type of that if it has one.
pub fn result(instruction: &Instruction) -> Option<(Id, Option<Id>)> {
    match (
        operands_of(instruction)?.first()?.kind,
        &instruction.operands[..],
    ) {
        (OperandKind::IdResult, &[id, ..]) => Some((id, None)),
        (OperandKind::IdResultType, &[kind, id, ..]) => Some((id, Some(kind))),
        _ => None,
    }
}

/// The places of its ids among its operands, or `None` if it is not known. `is_wide` says whether a value has 64 bits.
pub fn ids(instruction: &Instruction, is_wide: impl Fn(Id) -> bool) -> Option<Vec<usize>> {
    let (op, words) = instruction.parts();
    let (mut places, mut at, end) = (Vec::new(), 0, words.len());
    for operand in operands_of(instruction)? {
        while let Some(&word) = words.get(at) {
            at += 1;
            match operand.kind {
                OperandKind::IdResultType
                | OperandKind::IdResult
                | OperandKind::IdRef
                | OperandKind::IdScope
                | OperandKind::IdMemorySemantics
                | OperandKind::PairIdRefIdRef => places.push(at - 1),
                OperandKind::PairIdRefLiteralInteger => {
                    places.push(at - 1);
                    at += 1;
                }
                OperandKind::PairLiteralIntegerIdRef => {
                    at += 1 + usize::from(is_wide(words[0]));
                    places.push(at - 1);
                }
                OperandKind::LiteralString => {
                    at += words[at - 1..]
                        .iter()
                        .take_while(|&&word| word >> 24 != 0)
                        .count()
                }
                OperandKind::MemoryAccess => {
                    at += usize::from(word & MemoryAccess::ALIGNED.bits() != 0);
                    let with_ids = MemoryAccess::MAKE_POINTER_AVAILABLE
                        | MemoryAccess::MAKE_POINTER_VISIBLE
                        | MemoryAccess::ALIAS_SCOPE_INTEL_MASK
                        | MemoryAccess::NO_ALIAS_INTEL_MASK;
                    let count = (word & with_ids.bits()).count_ones() as usize;
                    places.extend(at..at + count);
                    at += count;
                }
                OperandKind::ImageOperands => places.extend(std::mem::replace(&mut at, end)..end),
                OperandKind::Decoration | OperandKind::ExecutionMode
                    if matches!(op, Op::DecorateId | Op::ExecutionModeId) =>
                {
                    places.extend(at..end)
                }
                OperandKind::LiteralSpecConstantOpInteger => {
                    places.extend(match Op::from_u32(word) {
                        Some(Op::CompositeExtract) => at..at + 1,
                        Some(Op::CompositeInsert | Op::VectorShuffle) => at..at + 2,
                        _ => at..end,
                    })
                }
                _ => {}
            }
            if operand.quantifier != OperandQuantifier::ZeroOrMore {
                break;
            }
        }
    }
    // These loads and stores of OpenCL's end in a literal. Debug information, which has other sets, is gone by now.
    if op == Op::ExtInst && matches!(words.get(3), Some(171 | 174 | 176 | 178 | 179 | 181)) {
        places.pop();
    }
    places.retain(|&place| place < end);
    Some(places)
}

/// The parts of a module, in their order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Section {
    Capabilities,
    Extensions,
    Imports,
    Model,
    Entries,
    Modes,
    Sources,
    Names,
    Aliases,
    Decorations,
    Globals,
    Declarations,
    Definitions,
}

/// That of an instruction which is in no function.
pub fn section(op: Op) -> Section {
    match op {
        Op::Capability => Section::Capabilities,
        Op::Extension => Section::Extensions,
        Op::ExtInstImport => Section::Imports,
        Op::MemoryModel => Section::Model,
        Op::EntryPoint => Section::Entries,
        Op::ExecutionMode | Op::ExecutionModeId => Section::Modes,
        Op::String | Op::Source | Op::SourceContinued | Op::SourceExtension => Section::Sources,
        Op::Name | Op::MemberName | Op::ModuleProcessed => Section::Names,
        Op::AliasDomainDeclINTEL | Op::AliasScopeDeclINTEL | Op::AliasScopeListDeclINTEL => {
            Section::Aliases
        }
        _ if op.is_annotation() => Section::Decorations,
        _ => Section::Globals,
    }
}

/// Each function, and each other instruction alone.
pub fn units(mut rest: &[Instruction]) -> impl Iterator<Item = (Section, &[Instruction])> {
    std::iter::from_fn(move || {
        let op = rest.first()?.op();
        if op != Op::Function {
            return Some((section(op), rest.split_off(..1)?));
        }
        let end = rest
            .iter()
            .position(|instruction| instruction.op() == Op::FunctionEnd);
        let function = rest.split_off(..end.map_or(rest.len(), |end| end + 1))?;
        let has_body = function
            .iter()
            .any(|instruction| instruction.op() == Op::Label);
        Some((
            if has_body {
                Section::Definitions
            } else {
                Section::Declarations
            },
            function,
        ))
    })
}
