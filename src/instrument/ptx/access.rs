//! Which instructions touch memory, and where.

use super::syntax::{Instruction, Operand, Space, bytes_of};
use crate::AccessKind::{self, Atomic, Read, Write};

#[derive(Clone, Debug)]
pub struct Access {
    pub kind: AccessKind,
    pub space: Space,
    pub base: Operand,
    pub offset: i64,
    pub width: u64,
    /// A predicate that must hold as well as the instruction's guard, or else how many of the bytes are read.
    pub condition: Option<Operand>,
}

/// `None` stands for an access whose bytes cannot be told.
pub fn accesses(instruction: &Instruction) -> Vec<Option<Access>> {
    let mut addresses = instruction
        .operands
        .iter()
        .filter(|operand| matches!(operand, Operand::Address(..)));
    let mut next = |kind, space, width: Option<u64>| match addresses.next()? {
        Operand::Address(base, offset) => Some(Access {
            kind,
            space,
            base: (**base).clone(),
            offset: *offset,
            width: width?,
            condition: None,
        }),
        _ => None,
    };
    let (space, width) = (instruction.space(), bytes_of(instruction.qualifiers()));
    // Each thread names a row of 16 bytes. With fewer than four matrices, some of them go unused.
    let row = (instruction.has("x4") && instruction.has("m8n8")).then_some(16);
    let single = match instruction.mnemonic() {
        _ if space == Space::Param => return Vec::new(),
        "st" if instruction.has("bulk") => None,
        "ld" | "ldu" => next(Read, space, width),
        "st" => next(Write, space, width),
        "atom" | "red" => next(Atomic, space, width),
        "ldmatrix" => next(Read, space, row),
        "stmatrix" => next(Write, space, row),
        "cp" if instruction.has("ca") || instruction.has("cg") => {
            let width = match instruction.operands.get(2) {
                Some(&Operand::Number(width @ 1..=16)) => Some(width as u64),
                _ => None,
            };
            let (to, from) = (
                next(Write, Space::Shared, width),
                next(Read, Space::Global, width),
            );
            return [to]
                .into_iter()
                .chain(from.map_or(Some(None), |from| {
                    source_of_copy(instruction, from).map(Some)
                }))
                .collect();
        }
        "cp" if instruction.has("bulk")
            && space != Space::Generic
            && !instruction.has("prefetch") =>
        {
            None
        }
        "wmma" if !instruction.has("mma") => None,
        _ => return Vec::new(),
    };
    vec![single]
}

/// An asynchronous copy may read only a part of its bytes, or none, and fill the rest with zeros.
fn source_of_copy(copy: &Instruction, whole: Access) -> Option<Access> {
    let has_policy = copy.has("L2::cache_hint");
    match copy.operands[..copy.operands.len() - usize::from(has_policy)].get(3) {
        None => Some(whole),
        Some(&Operand::Number(read)) => (read > 0).then_some(Access {
            width: whole.width.min(read as u64),
            ..whole
        }),
        Some(ignores)
            if ignores
                .register()
                .is_some_and(|register| register.bits == 1) =>
        {
            Some(Access {
                condition: Some(ignores.clone().negated()),
                ..whole
            })
        }
        Some(read) => Some(Access {
            condition: Some(read.clone()),
            ..whole
        }),
    }
}
