//! How an address passes through one instruction.

use super::syntax::{Instruction, Operand, Space, bits_of};

/// The widest element that a distance between two buffers is taken to be counted in.
const WIDEST_ELEMENT: i64 = 16;

#[derive(Clone, Copy, Debug)]
pub enum Flow<'a> {
    /// The result points into the same object as this does.
    Copy(&'a Operand),
    /// So it does, at an offset that is not known.
    Indexed(&'a Operand),
    /// So it does, with its low bits cleared.
    Aligned(&'a Operand),
    /// So it does in 32 bits, or in 64 again. Only an address in a window survives that.
    Resized(&'a Operand),
    /// So it does as a generic address, or else as one in this space.
    Converted {
        from: &'a Operand,
        space: Space,
        to_generic: bool,
    },
    Sum(&'a Operand, &'a Operand),
    Difference(&'a Operand, &'a Operand),
    Select(&'a Operand, &'a Operand, &'a Operand),
    /// The results are the words at this offset from a parameter.
    Parameter(&'a Operand, i64),
    /// The results are words from memory.
    Load,
    /// The result points into nothing that is known.
    Opaque,
}

impl<'a> Flow<'a> {
    pub fn of(instruction: &'a Instruction) -> Self {
        let [result, sources @ ..] = &instruction.operands[..] else {
            return Self::Opaque;
        };
        let mut sizes = instruction.qualifiers().filter_map(bits_of);
        let is_address_sized =
            instruction.is_integral() && sizes.clone().all(|bits| bits == 32 || bits == 64);
        match (instruction.mnemonic(), sources) {
            _ if !is_address_sized => Self::Opaque,
            ("ld", [Operand::Address(base, offset), ..]) if sizes.next() == Some(64) => {
                match instruction.space() {
                    Space::Param => Self::Parameter(base, *offset),
                    _ => Self::Load,
                }
            }
            _ if result.register().is_none() => Self::Opaque,
            ("mov", [from]) => Self::Copy(from),
            ("cvt", [from]) if sizes.next() == sizes.next() => Self::Copy(from),
            ("cvt", [from]) => Self::Resized(from),
            ("cvta", [from]) => Self::Converted {
                from,
                space: instruction.space(),
                to_generic: !instruction.has("to"),
            },
            ("add", [a, b]) => Self::Sum(a, b),
            // Compilers write this for a sum, where they know an address to be aligned.
            ("or", [a, b @ Operand::Number(0..=0xffff)]) => Self::Sum(a, b),
            ("sub", [a, b]) => Self::Difference(a, b),
            ("mad", [_, _, base]) => Self::Indexed(base),
            ("and", [from, Operand::Number(-4096..0)]) => Self::Aligned(from),
            ("selp", [a, b, predicate]) => Self::Select(a, b, predicate),
            _ => Self::Opaque,
        }
    }
}

/// Whether a distance between two buffers that goes into this instruction may still be one in its result.
pub fn keeps_distance(instruction: &Instruction) -> bool {
    match (instruction.mnemonic(), &instruction.operands[..]) {
        ("mul" | "mad", [_, _, factor, ..]) => {
            matches!(factor, Operand::Number(1..=WIDEST_ELEMENT))
        }
        ("shl", [_, _, shift]) => {
            matches!(*shift, Operand::Number(shift @ 0..63) if 1 << shift <= WIDEST_ELEMENT)
        }
        (mnemonic, _) => [
            "mov", "cvt", "cvta", "add", "sub", "neg", "shr", "div", "and", "or", "selp",
        ]
        .contains(&mnemonic),
    }
}
