//! What a function does with the values that it loads.

use std::collections::{HashMap, HashSet};

use crate::closure;
use crate::ptx::access::Access;
use crate::ptx::syntax::{Instruction, Operand, Register, Statement, bits_of};

/// The largest alignment of a structure whose padding a kernel is expected to move.
const LARGEST_ALIGNMENT: i64 = 64;

pub struct Uses {
    /// Others it only moves, or takes apart.
    pub computed: HashSet<Register>,
    /// Others have an effect only if a `selp` chooses them, so the compiler may have loaded them where the source does not.
    pub needed: HashSet<Register>,
    /// The base and the offset of each load.
    loaded: HashSet<(Operand, i64)>,
}

/// Whether it takes a member of 8 or 16 bits out of a word, whose other bytes may be padding.
fn takes_a_part(instruction: &Instruction) -> bool {
    let is_narrow = instruction
        .qualifiers()
        .filter_map(bits_of)
        .any(|bits| bits == 8 || bits == 16);
    match (instruction.mnemonic(), instruction.operands.last()) {
        ("cvt", _) => is_narrow && instruction.is_integral(),
        ("mov", _) => instruction.results().any(|result| result.bits < 32),
        ("and", Some(Operand::Number(0xff | 0xffff)))
        | ("shr", Some(Operand::Number(8 | 16 | 24)))
        | ("prmt" | "bfe", _) => true,
        _ => false,
    }
}

fn registers(operands: &[Operand]) -> Vec<Register> {
    operands
        .iter()
        .flat_map(Operand::elements)
        .filter_map(Operand::register)
        .cloned()
        .collect()
}

impl Uses {
    pub fn of(statements: &[Statement]) -> Self {
        let ([mut computed, mut needed], mut loaded) = ([Vec::new(), Vec::new()], HashSet::new());
        let [mut copies, mut inputs] = [HashMap::<_, Vec<_>>::new(), HashMap::new()];
        for instruction in statements.iter().filter_map(Statement::instruction) {
            let (mnemonic, sources) = (
                instruction.mnemonic(),
                instruction.operands.get(1..).unwrap_or_default(),
            );
            for operand in &instruction.operands {
                if let Operand::Address(base, offset) = operand {
                    [&mut computed, &mut needed]
                        .into_iter()
                        .for_each(|roots| roots.extend(base.register().cloned()));
                    loaded.extend((mnemonic == "ld").then(|| ((**base).clone(), *offset)));
                }
            }
            needed.extend(
                instruction
                    .guard
                    .as_ref()
                    .and_then(Operand::register)
                    .cloned(),
            );
            if instruction.results().next().is_none() || mnemonic == "atom" {
                needed.extend(registers(sources));
            }
            let unconditional = if mnemonic == "selp" {
                sources.get(2..).unwrap_or_default()
            } else {
                sources
            };
            instruction.results().for_each(|result| {
                inputs
                    .entry(result.clone())
                    .or_default()
                    .extend(registers(unconditional))
            });
            match mnemonic {
                _ if takes_a_part(instruction) => {}
                "st" | "stmatrix" => {}
                "mov" | "selp" | "shfl" => instruction.results().for_each(|result| {
                    copies
                        .entry(result.clone())
                        .or_default()
                        .extend(registers(sources))
                }),
                _ => computed.extend(registers(sources)),
            }
        }
        Self {
            computed: closure(computed, copies),
            needed: closure(needed, inputs),
            loaded,
        }
    }

    /// Whether another load reads a little before this one, so that the two may be parts of one structure.
    pub fn continues_a_load(&self, access: &Access) -> bool {
        (1..LARGEST_ALIGNMENT).any(|before| {
            self.loaded
                .contains(&(access.base.clone(), access.offset.wrapping_sub(before)))
        })
    }
}
