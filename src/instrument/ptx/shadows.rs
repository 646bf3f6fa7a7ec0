//! Bounds that travel beside a pointer, where only the running kernel can tell which object it is in.

use std::collections::HashMap;

use super::context::{Bounds, Context, Extra};
use super::flow::Flow;
use super::provenance::{Base, Provenance};
use super::syntax::{Instruction, Operand, Register, Statement};
use crate::Checked;

pub struct Shadows<'a> {
    pub provenance: &'a Provenance,
    pub context: &'a mut Context,
    pub checked: &'a mut Checked,
}

impl Shadows<'_> {
    /// Returns the statements with those added that keep the bounds of the `wanted` operands.
    pub fn maintain(&mut self, statements: Vec<Statement>, wanted: Vec<Operand>) -> Vec<Statement> {
        self.allot(&statements, wanted);
        for statement in statements {
            if let Statement::Instruction(instruction) = &statement {
                for (lane, result) in instruction.lanes() {
                    if let Some(shadow) = self.context.shadows.get(result).cloned() {
                        self.update(instruction, lane, &shadow);
                    }
                }
            }
            self.context.code.statements.push(statement);
        }
        std::mem::take(&mut self.context.code.statements)
    }

    /// Gives a shadow to each varying register that the `wanted` ones come from.
    fn allot(&mut self, statements: &[Statement], mut wanted: Vec<Operand>) {
        let mut definitions: HashMap<&Register, Vec<&Instruction>> = HashMap::new();
        for instruction in statements.iter().filter_map(Statement::instruction) {
            instruction
                .results()
                .for_each(|result| definitions.entry(result).or_default().push(instruction));
        }
        while let Some(operand) = wanted.pop() {
            let Some(register) = operand
                .register()
                .filter(|_| self.provenance.base(&operand) == Base::Varying)
            else {
                continue;
            };
            let Some(definitions) = definitions.remove(register) else {
                continue;
            };
            let [start, size] = [64; 2].map(|bits| self.context.code.register(bits));
            self.context
                .shadows
                .insert(register.clone(), Bounds { start, size });
            let flowing = definitions
                .iter()
                .filter(|definition| !matches!(Flow::of(definition), Flow::Opaque));
            wanted.extend(
                flowing
                    .flat_map(|definition| &definition.operands[1..])
                    .cloned(),
            );
        }
    }

    pub fn bounds(&mut self, operand: &Operand) -> Bounds {
        let shadow = operand
            .register()
            .and_then(|register| self.context.shadows.get(register))
            .cloned();
        shadow.unwrap_or_else(|| {
            self.context
                .bounds(&self.provenance.base(operand), self.checked)
        })
    }

    fn update(&mut self, instruction: &Instruction, lane: usize, shadow: &Bounds) {
        let new = match self.provenance.result(instruction, lane) {
            Base::Varying => self.varying_result(instruction, lane),
            fixed => self.context.bounds(&fixed, self.checked),
        };
        if new != *shadow {
            for (to, from) in [(&shadow.start, &new.start), (&shadow.size, &new.size)] {
                self.context
                    .code
                    .push(instruction.guard.as_ref(), "mov.b64", &[to, from]);
            }
        }
    }

    fn varying_result(&mut self, instruction: &Instruction, lane: usize) -> Bounds {
        match Flow::of(instruction) {
            Flow::Copy(from) | Flow::Indexed(from) | Flow::Aligned(from) | Flow::Resized(from) => {
                self.bounds(from)
            }
            Flow::Converted { from, space, .. } => {
                let bounds = self.bounds(from);
                if !space.is_window() {
                    return bounds;
                }
                let opcode = instruction.opcode.replace("u32", "u64");
                let start = self.context.code.compute(64, &opcode, &[&bounds.start]);
                let is_known = self.is_known(&bounds);
                self.select(&Bounds { start, ..bounds }, &Bounds::UNKNOWN, &is_known)
            }
            Flow::Sum(a, b) => match [a, b].map(|operand| self.bounds(operand)) {
                [only, Bounds::UNKNOWN] | [Bounds::UNKNOWN, only] => only,
                [a, b] => {
                    let (is_known, a_alone) = (self.is_known(&a), self.unless_known(&a, &b));
                    self.select(&a_alone, &b, &is_known)
                }
            },
            Flow::Difference(a, b) => {
                let [a, b] = [a, b].map(|operand| self.bounds(operand));
                self.unless_known(&a, &b)
            }
            Flow::Select(a, b, predicate) => {
                let [a, b] = [a, b].map(|operand| self.bounds(operand));
                self.select(&a, &b, predicate)
            }
            Flow::Parameter(..) | Flow::Opaque => self
                .provenance
                .argument(instruction, lane)
                .map_or(Bounds::UNKNOWN, |argument| Bounds {
                    start: self.context.extra(Extra::Start(argument)),
                    size: self.context.extra(Extra::Size(argument)),
                }),
        }
    }

    fn is_known(&mut self, bounds: &Bounds) -> Operand {
        self.context
            .code
            .compute(1, "setp.ne.u64", &[&bounds.size, &Bounds::UNKNOWN.size])
    }

    /// Neither the sum nor the difference of two pointers points anywhere.
    fn unless_known(&mut self, bounds: &Bounds, other: &Bounds) -> Bounds {
        if *other == Bounds::UNKNOWN {
            return bounds.clone();
        }
        let is_known = self.is_known(other);
        self.select(&Bounds::UNKNOWN, bounds, &is_known)
    }

    fn select(&mut self, a: &Bounds, b: &Bounds, predicate: &Operand) -> Bounds {
        let mut select = |a, b| {
            self.context
                .code
                .compute(64, "selp.b64", &[a, b, predicate])
        };
        Bounds {
            start: select(&a.start, &b.start),
            size: select(&a.size, &b.size),
        }
    }
}
