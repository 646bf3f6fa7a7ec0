//! A run of statements with one way in and one out, and how to compute a value of it ahead of time.

use std::collections::HashMap;
use std::ops::Range;

use super::builder::Builder;
use super::syntax::{Instruction, Operand, Register, Space, Statement, bits_of};

/// The longest chain of instructions that is repeated for one value.
pub const DEEPEST: usize = 48;

#[rustfmt::skip]
const CHEAP: [&str; 18] = [
    "mov", "cvt", "cvta", "add", "sub", "neg", "mul", "mad", "shl", "shr", "and", "or", "xor", "not", "min", "max", "setp", "selp",
];

pub struct Block<'a> {
    pub statements: &'a [Statement],
    /// Where each register is written, in order.
    pub definitions: HashMap<&'a Register, Vec<usize>>,
    /// Whether a name has one value throughout the function.
    is_constant: &'a dyn Fn(&str) -> bool,
}

/// An operand, as the statement at some position reads it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Value {
    pub operand: Operand,
    /// The statement of the block that wrote it, if one did.
    pub definition: Option<usize>,
}

impl Value {
    /// For an address: its base and its offset.
    fn base(&self) -> Option<(Self, i64)> {
        let Operand::Address(base, offset) = &self.operand else {
            return None;
        };
        Some((
            Self {
                operand: (**base).clone(),
                ..*self
            },
            *offset,
        ))
    }
}

impl<'a> Block<'a> {
    pub fn new(statements: &'a [Statement], is_constant: &'a dyn Fn(&str) -> bool) -> Self {
        let mut definitions: HashMap<_, Vec<_>> = HashMap::new();
        for (at, statement) in statements.iter().enumerate() {
            for result in statement
                .instruction()
                .into_iter()
                .flat_map(Instruction::results)
            {
                definitions.entry(result).or_default().push(at);
            }
        }
        Self {
            statements,
            definitions,
            is_constant,
        }
    }

    /// What a register holds after the last statement.
    pub fn at_end(&self, register: &Register) -> Value {
        self.value(&Operand::Register(register.clone()), self.statements.len())
    }

    pub fn value(&self, operand: &Operand, at: usize) -> Value {
        let read = if let Operand::Address(base, _) = operand {
            base
        } else {
            operand
        };
        let all = read
            .register()
            .and_then(|register| self.definitions.get(register));
        let definition = all.and_then(|all| {
            all[..all.partition_point(|&other| other < at)]
                .last()
                .copied()
        });
        Value {
            operand: operand.clone(),
            definition,
        }
    }

    /// The loads of one integer in this range that would read the same at its start.
    pub fn movable_loads(&self, range: Range<usize>) -> impl Iterator<Item = usize> {
        let is_plain_load = |load: &Instruction| {
            load.mnemonic() == "ld"
                && load.qualifiers().all(|part| {
                    ["global", "nc", "v2", "v4"].contains(&part) || bits_of(part).is_some()
                })
        };
        let may_pass = move |other: &Instruction| {
            is_plain_load(other) || other.mnemonic() == "fma" || CHEAP.contains(&other.mnemonic())
        };
        let is_index = move |load: &Instruction| {
            is_plain_load(load)
                && load.guard.is_none()
                && load.is_integral()
                && matches!(
                    load.operands[..],
                    [
                        Operand::Register(Register { bits: 16.., .. }),
                        Operand::Address(..)
                    ]
                )
        };
        let instructions =
            range.map_while(|at| Some((at, self.statements.get(at)?.instruction()?)));
        instructions
            .take_while(move |(_, next)| may_pass(next))
            .filter(move |(_, next)| is_index(next))
            .map(|(at, _)| at)
    }

    /// The instruction at `at`, if it costs little and its one result depends on its operands alone.
    pub fn repeatable(&self, at: usize) -> Option<&'a Instruction> {
        let instruction = self.statements[at].instruction().filter(|instruction| {
            instruction.guard.is_none()
                && (instruction.is_integral() || instruction.mnemonic() == "mov")
        })?;
        let [Operand::Register(Register { bits: 1.., .. }), sources @ ..] =
            &instruction.operands[..]
        else {
            return None;
        };
        let is_fixed = |source: &Operand| match source {
            Operand::Name(name) => (self.is_constant)(name),
            Operand::Address(base, _) => {
                matches!(&**base, Operand::Name(name) if (self.is_constant)(name))
            }
            _ => matches!(
                source,
                Operand::Register(_) | Operand::Not(_) | Operand::Number(_)
            ),
        };
        let is_cheap = CHEAP.contains(&instruction.mnemonic())
            || (instruction.mnemonic(), instruction.space()) == ("ld", Space::Param);
        (is_cheap && sources.iter().all(is_fixed)).then_some(instruction)
    }
}

/// Computes later values of a block just before one of its statements, by repeating their instructions with new
/// registers. The assembler then finds each twice, and keeps one.
pub struct Lookahead<'a> {
    block: &'a Block<'a>,
    start: usize,
    /// What stands in for some of the registers that the block starts with.
    pub inputs: HashMap<Register, Operand>,
    /// The loads that it may repeat too. The originals must then use [what it has loaded](Self::loaded).
    pub early_loads: Vec<usize>,
    reachable: HashMap<usize, bool>,
    computed: HashMap<usize, Operand>,
}

impl<'a> Lookahead<'a> {
    pub fn new(block: &'a Block<'a>, start: usize) -> Self {
        Self {
            block,
            start,
            inputs: HashMap::new(),
            early_loads: Vec::new(),
            reachable: HashMap::new(),
            computed: HashMap::new(),
        }
    }

    fn repeatable(&self, at: usize) -> Option<&'a Instruction> {
        let load = self.block.statements[at]
            .instruction()
            .filter(|_| self.early_loads.contains(&at));
        load.or_else(|| self.block.repeatable(at))
    }

    pub fn loaded(&self) -> impl Iterator<Item = (usize, Operand)> {
        self.early_loads
            .iter()
            .filter_map(|&at| Some((at, self.computed.get(&at)?.clone())))
    }

    pub fn can_compute(&mut self, value: &Value) -> bool {
        self.can_reach(value, DEEPEST)
    }

    fn can_reach(&mut self, value: &Value, depth: usize) -> bool {
        if let Some((base, _)) = value.base() {
            return self.can_reach(&base, depth);
        }
        let Some(at) = value.definition.filter(|&at| at >= self.start) else {
            let is_visible = value
                .operand
                .register()
                .is_none_or(|register| register.scope == 0);
            return is_visible && self.block.value(&value.operand, self.start) == *value;
        };
        if let Some(&known) = self.reachable.get(&at) {
            return known;
        }
        let block = self.block;
        let is_reachable = depth > 0
            && self.repeatable(at).is_some_and(|instruction| {
                instruction.operands[1..]
                    .iter()
                    .all(|source| self.can_reach(&block.value(source, at), depth - 1))
            });
        self.reachable.insert(at, is_reachable);
        is_reachable
    }

    /// Splits an address into a constant, and a value that others may share.
    pub fn split(&mut self, mut value: Value) -> (Value, i64) {
        let mut constant = 0i64;
        while let Some((at, instruction)) = value
            .definition
            .and_then(|at| Some((at, self.block.repeatable(at)?)))
        {
            let (from, distance) = match (instruction.mnemonic(), &instruction.operands[1..]) {
                (
                    "add",
                    [
                        from @ Operand::Register(_),
                        Operand::Number(distance @ -0x100_0000..0x100_0000),
                    ],
                ) => (from, *distance),
                ("mov", [from @ Operand::Register(_)]) => (from, 0),
                _ => break,
            };
            let from = self.block.value(from, at);
            if !self.can_compute(&from) {
                break;
            }
            (value, constant) = (from, constant + distance);
        }
        (value, constant)
    }

    /// The value must be one that it [can compute](Self::can_compute), or that the statement at its start reads.
    pub fn compute(&mut self, value: &Value, code: &mut Builder) -> Operand {
        if let Some((base, offset)) = value.base() {
            return Operand::Address(self.compute(&base, code).into(), offset);
        }
        let Some(register) = value.operand.register() else {
            return value.operand.clone();
        };
        let repeated = value
            .definition
            .filter(|&at| at >= self.start)
            .and_then(|at| Some((at, self.repeatable(at)?)));
        let result = match repeated {
            None => self
                .inputs
                .get(register)
                .cloned()
                .unwrap_or_else(|| Operand::Register(register.clone())),
            Some((at, _)) if self.computed.contains_key(&at) => self.computed[&at].clone(),
            Some((at, instruction)) => {
                let block = self.block;
                let sources = instruction.operands[1..]
                    .iter()
                    .map(|source| self.compute(&block.value(source, at), code));
                let sources: Vec<_> = sources.collect();
                let result = code.compute(
                    register.bits,
                    &instruction.opcode,
                    &Vec::from_iter(&sources),
                );
                self.computed.insert(at, result.clone());
                result
            }
        };
        if matches!(value.operand, Operand::Not(_)) {
            result.negated()
        } else {
            result
        }
    }
}
