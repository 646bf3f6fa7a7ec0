//! Which instructions touch memory, and where.

use std::num::NonZeroU8;

use super::syntax::{Instruction, Operand, Register, Space, bytes_of};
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
    /// If the condition is a number with no known limit: the access covers that many times this, and its width more.
    pub pitch: Option<u64>,
}

impl Access {
    /// The same with `count` times `pitch` more bytes.
    fn extended(self, count: &Operand, pitch: u64) -> Option<Self> {
        match *count {
            Operand::Number(count @ 0..0x100_0000) => {
                let width = self.width + count as u64 * pitch;
                (width > 0).then_some(Self { width, ..self })
            }
            Operand::Register(Register { bits: 32, .. }) => Some(Self {
                condition: Some(count.clone()),
                pitch: Some(pitch),
                ..self
            }),
            _ => None,
        }
    }
}

/// For a copy of a tensor: the address of its descriptor, and what it does to the tensor.
pub fn described(copy: &Instruction) -> Option<(&Operand, AccessKind)> {
    let kind = match copy.operands.first()? {
        _ if copy.mnemonic() != "cp" || !copy.has("tensor") || copy.has("prefetch") => return None,
        Operand::Address(..) => Read,
        _ if copy.has("reduce") => Atomic,
        _ => Write,
    };
    Some((
        copy.operands
            .get(usize::from(kind == Read))?
            .elements()
            .first()?,
        kind,
    ))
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
            pitch: None,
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
        "cp" if instruction.has("prefetch") || space == Space::Generic => return Vec::new(),
        "cp" if instruction.has("tensor") => None,
        "cp" if instruction.has("bulk") => {
            let mut spaces = instruction.qualifiers().filter_map(Space::named);
            let side = |kind| {
                next(kind, spaces.next()?, Some(0))?.extended(instruction.operands.get(2)?, 1)
            };
            return [
                if instruction.has("reduce") {
                    Atomic
                } else {
                    Write
                },
                Read,
            ]
            .map(side)
            .into();
        }
        "wmma" if !instruction.has("mma") => {
            tile(instruction).and_then(|(lines, length, element)| {
                let kind = if instruction.has("load") { Read } else { Write };
                let packed = Operand::Number(length as i64);
                next(kind, space, Some(length * element))?.extended(
                    instruction.operands.get(2).unwrap_or(&packed),
                    (lines - 1) * element,
                )
            })
        }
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

/// The matrix that a warp loads or stores: how many rows or columns lie a stride apart, the elements of each, and
/// their size.
fn tile(instruction: &Instruction) -> Option<(u64, u64, u64)> {
    let [m, n, k] = instruction.qualifiers().find_map(|shape| {
        let (m, rest) = shape.strip_prefix('m')?.split_once('n')?;
        let (n, k) = rest.split_once('k')?;
        let [m, n, k] = [m, n, k].map(|extent| extent.parse::<NonZeroU8>().ok());
        Some([m?, n?, k?].map(|extent| u64::from(extent.get())))
    })?;
    let (rows, columns) = match instruction.qualifiers().nth(1)? {
        "a" => (m, k),
        "b" => (k, n),
        _ => (m, n),
    };
    let element = if instruction.has("tf32") {
        4
    } else {
        bytes_of(instruction.qualifiers())?
    };
    Some(if instruction.has("col") {
        (columns, rows, element)
    } else {
        (rows, columns, element)
    })
}
