//! Small changes to a module.

use std::collections::{BTreeSet, HashMap};

use spirv::{Capability, Decoration, ExecutionMode, FunctionControl, Op};

use super::layout::Types;
use super::{Binary, Id, Instruction, text};

/// The decoration that names a variable for the host, by its number today and by that of its draft.
pub const HOST_ACCESS: [u32; 2] = [Decoration::HostAccessINTEL as u32, 6147];

impl Binary {
    pub fn new_id(&mut self) -> Id {
        let bound = &mut self.header[3];
        std::mem::replace(bound, bound.wrapping_add(1))
    }

    pub fn require(&mut self, capability: Capability) {
        if !self
            .parts()
            .any(|parts| parts == (Op::Capability, &[capability as u32]))
        {
            self.instructions
                .insert(0, Instruction::new(Op::Capability, &[capability as u32]));
        }
    }

    /// `value_of` gives so many bytes of the value for a specialization constant's number, if the program has one.
    pub fn specialize(&mut self, value_of: impl Fn(u32, usize) -> Option<Vec<u8>>) {
        let (types, numbers) = (
            Types::of(self),
            HashMap::<_, _>::from_iter(self.decorated(Decoration::SpecId as u32)),
        );
        let specialized = |(index, parts): (usize, (Op, &[u32]))| {
            let (
                op @ (Op::SpecConstant | Op::SpecConstantTrue | Op::SpecConstantFalse),
                &[kind, id, ..],
            ) = parts
            else {
                return None;
            };
            let mut value = value_of(*numbers.get(&id)?.first()?, types.size(kind)?)?;
            value.resize(value.len().next_multiple_of(size_of::<u32>()), 0);
            let words = Vec::from_iter(
                value
                    .as_chunks()
                    .0
                    .iter()
                    .map(|&word| u32::from_le_bytes(word)),
            );
            let instruction = match (op, &words[..]) {
                (Op::SpecConstant, _) => Instruction::new(op, &[&[kind, id], &words[..]].concat()),
                (_, [0]) => Instruction::new(Op::SpecConstantFalse, &[kind, id]),
                _ => Instruction::new(Op::SpecConstantTrue, &[kind, id]),
            };
            Some((index, instruction))
        };
        for (index, instruction) in Vec::from_iter(self.parts().enumerate().filter_map(specialized))
        {
            self.instructions[index] = instruction;
        }
    }

    /// A compiler spends time on debug information, and may not know this kind of it.
    pub fn strip_debug_information(&mut self) {
        let mut sets = BTreeSet::new();
        self.instructions
            .retain(|instruction| match instruction.parts() {
                (Op::ExtInstImport, [id, name @ ..])
                    if text(name).to_lowercase().contains("debug") =>
                {
                    !sets.insert(*id)
                }
                (Op::ExtInst | Op::ExtInstWithForwardRefsKHR, [_, _, set, ..]) => {
                    !sets.contains(set)
                }
                (Op::Line | Op::NoLine, _) => false,
                _ => true,
            });
    }

    /// Takes out the wish to leave functions unoptimized, which PoCL's reader cannot take.
    pub fn allow_optimization(&mut self) {
        self.instructions.retain_mut(|instruction| {
            if let (Op::Function, [_, _, control, _]) =
                (instruction.op(), &mut instruction.operands[..])
            {
                *control &= !(FunctionControl::OPT_NONE_EXT | FunctionControl::DONT_INLINE).bits();
            }
            match instruction.parts() {
                (Op::Capability, &[capability]) => capability != Capability::OptNoneEXT as u32,
                (Op::Extension, name) => !text(name).ends_with("_optnone"),
                _ => true,
            }
        });
    }

    /// Makes sub-groups so wide, in those of the `chosen` kernels that leave that open.
    pub fn fix_sub_group_size(&mut self, size: u32, chosen: impl Fn(&str) -> bool) {
        let open = self
            .entries()
            .into_iter()
            .map(|entry| entry.sub_group_size == 0 && chosen(&entry.name));
        let entries = self
            .parts()
            .enumerate()
            .filter(|(_, (op, _))| *op == Op::EntryPoint);
        let (mut modes, mut after) = (Vec::new(), 0);
        for ((index, (_, operands)), is_open) in entries.zip(open) {
            modes.extend(operands.get(1).filter(|_| is_open).map(|&function| {
                Instruction::new(
                    Op::ExecutionMode,
                    &[function, ExecutionMode::SubgroupSize as u32, size],
                )
            }));
            after = index + 1;
        }
        self.instructions.splice(after..after, modes);
        self.require(Capability::SubgroupDispatch);
    }

    /// Replaces variables by the addresses at which the host and other modules have them.
    pub fn place(&mut self, variables: &[(Id, usize)]) {
        if variables.is_empty() {
            return;
        }
        let addresses: HashMap<Id, usize> = variables.iter().copied().collect();
        let is_wide =
            |instruction: &Instruction| matches!(instruction.parts(), (Op::TypeInt, [_, 64, _]));
        let mut wide = self
            .instructions
            .iter()
            .position(is_wide)
            .map(|index| self.instructions.remove(index));
        let wide_id = wide
            .get_or_insert_with(|| Instruction::new(Op::TypeInt, &[self.new_id(), 64, 0]))
            .operands[0];
        for mut instruction in std::mem::take(&mut self.instructions) {
            match instruction.parts() {
                (Op::Name | Op::Decorate | Op::DecorateId | Op::DecorateString, [target, ..])
                    if addresses.contains_key(target) =>
                {
                    continue;
                }
                (Op::EntryPoint, [_, _, rest @ ..]) => {
                    let mut interface = instruction
                        .operands
                        .split_off(instruction.operands.len().min(3 + text(rest).len() / 4));
                    interface.retain(|id| !addresses.contains_key(id));
                    instruction.operands.extend(interface);
                }
                (Op::Variable, &[kind, id, ..]) if let Some(&address) = addresses.get(&id) => {
                    let number = self.new_id();
                    self.instructions.push(Instruction::new(
                        Op::Constant,
                        &[wide_id, number, address as u32, (address >> 32) as u32],
                    ));
                    instruction = Instruction::new(
                        Op::SpecConstantOp,
                        &[kind, id, Op::ConvertUToPtr as u32, number],
                    );
                }
                // The type of an address comes before all others, and so before each variable.
                (op, _) if op.is_type() => self.instructions.extend(wide.take()),
                _ => {}
            }
            self.instructions.push(instruction);
        }
        self.require(Capability::Int64);
    }
}
