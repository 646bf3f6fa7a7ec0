//! New instructions, and the registers that they need.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::syntax::{Instruction, Operand, Register, Statement};

#[derive(Default)]
pub struct Builder {
    /// How many registers there are of each size.
    registers: BTreeMap<u32, u32>,
    labels: u32,
    pub statements: Vec<Statement>,
}

fn type_name(bits: u32) -> String {
    if bits == 1 {
        "pred".into()
    } else {
        format!("b{bits}")
    }
}

impl Builder {
    pub fn register(&mut self, bits: u32) -> Operand {
        let count = self.registers.entry(bits).or_default();
        *count += 1;
        let name = format!("%devsan_{}_{}", type_name(bits), *count - 1).into();
        Operand::Register(Register {
            name,
            scope: 0,
            bits,
        })
    }

    /// Adds a branch, and returns the label that it goes to.
    #[must_use]
    pub fn skip_unless(&mut self, predicate: Operand) -> Statement {
        let label = self.label();
        self.jump(Some(&predicate.negated()), &label);
        Statement::Label(label)
    }

    pub fn jump(&mut self, guard: Option<&Operand>, label: &Rc<str>) {
        self.push(guard, "bra", &[&Operand::Name(label.clone())]);
    }

    pub fn label(&mut self) -> Rc<str> {
        self.labels += 1;
        format!("$devsan_{}", self.labels).into()
    }

    pub fn declarations(&self) -> impl Iterator<Item = Statement> {
        let names = self
            .registers
            .iter()
            .map(|(&bits, count)| (type_name(bits), count));
        names.map(|(name, count)| {
            Statement::Directive(format!(".reg .{name} %devsan_{name}_<{count}>"))
        })
    }

    pub fn push(&mut self, guard: Option<&Operand>, opcode: &str, operands: &[&Operand]) {
        let operands: Vec<_> = operands.iter().copied().cloned().collect();
        self.statements.push(Statement::Instruction(Instruction {
            guard: guard.cloned(),
            ..Instruction::new(opcode, operands)
        }));
    }

    /// Adds an instruction whose result has so many bits, and returns that.
    pub fn compute(&mut self, bits: u32, opcode: &str, sources: &[&Operand]) -> Operand {
        let result = self.register(bits);
        self.push(None, opcode, &[&[&result], sources].concat());
        result
    }

    /// The same for an operation on signed integers of that size.
    pub fn integer(&mut self, bits: u32, operation: &str, sources: &[&Operand]) -> Operand {
        self.compute(bits, &format!("{operation}.s{bits}"), sources)
    }

    pub fn offset(&mut self, bits: u32, value: &Operand, distance: i64) -> Operand {
        match distance {
            0 => value.clone(),
            _ => self.integer(bits, "add", &[value, &Operand::Number(distance)]),
        }
    }

    /// `sign` is `s` or `u`, and says how to widen it.
    pub fn resize(&mut self, bits: u32, sign: char, value: &Operand) -> Operand {
        match value {
            Operand::Register(own) if own.bits != bits => self.compute(
                bits,
                &format!("cvt.{sign}{bits}.{sign}{}", own.bits),
                &[value],
            ),
            Operand::Name(_) => self.compute(bits, &format!("mov.u{bits}"), &[value]),
            _ => value.clone(),
        }
    }

    /// The first that is given, if it is the only one.
    pub fn join(&mut self, operation: &str, known: Option<Operand>, next: Operand) -> Operand {
        match known {
            Some(known) => self.compute(1, &format!("{operation}.pred"), &[&known, &next]),
            None => next,
        }
    }
}
