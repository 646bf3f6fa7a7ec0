//! Which values a function computes with. Others it only moves, or takes apart.

use std::collections::{HashMap, HashSet};

use crate::ptx::syntax::{Instruction, Operand, Register, Statement, bits_of};

fn takes_a_part(instruction: &Instruction) -> bool {
    let is_narrow = instruction
        .qualifiers()
        .filter_map(bits_of)
        .any(|bits| bits == 8 || bits == 16);
    match instruction.mnemonic() {
        "cvt" => is_narrow && instruction.is_integral(),
        "mov" => instruction.results().any(|result| result.bits < 32),
        other => ["and", "prmt", "bfe", "shr"].contains(&other),
    }
}

pub fn computed_with(statements: &[Statement]) -> HashSet<Register> {
    let (mut open, mut copies) = (Vec::new(), HashMap::<_, Vec<_>>::new());
    for instruction in statements.iter().filter_map(Statement::instruction) {
        let bases = instruction.operands.iter().filter_map(|operand| {
            if let Operand::Address(base, _) = operand {
                base.register()
            } else {
                None
            }
        });
        open.extend(bases);
        let sources = instruction
            .operands
            .iter()
            .skip(1)
            .flat_map(Operand::elements)
            .filter_map(Operand::register);
        match instruction.mnemonic() {
            _ if takes_a_part(instruction) => {}
            "st" | "stmatrix" => {}
            "mov" | "selp" | "shfl" => instruction
                .results()
                .for_each(|result| copies.entry(result).or_default().extend(sources.clone())),
            _ => open.extend(sources),
        }
    }
    let mut found = HashSet::new();
    while let Some(register) = open.pop() {
        open.extend(copies.remove(register).into_iter().flatten());
        found.insert(register.clone());
    }
    found
}
