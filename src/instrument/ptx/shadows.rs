//! Bounds that travel beside a pointer, where only the running kernel can tell which object it is in.

use std::collections::HashMap;

use super::context::{Bounds, Context, Extra};
use super::flow::Flow;
use super::provenance::{Base, Provenance};
use super::syntax::{Instruction, Operand, Register, Statement};
use crate::{Checked, Word};

pub struct Shadows<'a> {
    pub provenance: &'a Provenance,
    pub context: &'a mut Context,
    pub checked: &'a mut Checked,
    /// Among how many of the launch's buffers a pointer from memory is looked for.
    pub buffers: usize,
}

impl Shadows<'_> {
    /// Returns the statements with those added that keep the bounds of the `wanted` operands.
    pub fn maintain(&mut self, statements: Vec<Statement>, wanted: Vec<Operand>) -> Vec<Statement> {
        self.allot(&statements, wanted);
        for statement in statements {
            let Statement::Instruction(instruction) = &statement else {
                self.context.code.statements.push(statement);
                continue;
            };
            let mut loaded = Vec::new();
            for (lane, result) in instruction.lanes() {
                let Some(shadow) = self.context.shadows.get(result).cloned() else {
                    continue;
                };
                match self.provenance.result(instruction, lane) {
                    Base::Loaded if instruction.mnemonic() == "ld" => {
                        loaded.push((Operand::Register(result.clone()), shadow))
                    }
                    base if base.needs_shadow() => {
                        let new = self.varying_result(instruction, lane);
                        self.assign(&shadow, &new, instruction);
                    }
                    fixed => {
                        let new = self.context.bounds(&fixed, self.checked);
                        self.assign(&shadow, &new, instruction);
                    }
                }
            }
            self.context.code.statements.push(statement.clone());
            for (pointer, shadow) in loaded {
                let found = self.search(&pointer);
                self.assign(&shadow, &found, instruction);
            }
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
                .filter(|_| self.provenance.base(&operand).needs_shadow())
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
            for definition in definitions {
                let base = self.provenance.result(definition, 0);
                // Beside a pointer, a loaded word is an index, and to look for its buffer would only be slow.
                let is_index = |source: &&Operand| {
                    base == Base::Varying
                        && matches!(Flow::of(definition), Flow::Sum(..))
                        && self.provenance.base(source) == Base::Loaded
                };
                if base.needs_shadow() {
                    wanted.extend(
                        definition.operands[1..]
                            .iter()
                            .filter(|source| !is_index(source))
                            .cloned(),
                    );
                }
            }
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

    fn assign(&mut self, shadow: &Bounds, new: &Bounds, instruction: &Instruction) {
        if new != shadow {
            for (to, from) in [(&shadow.start, &new.start), (&shadow.size, &new.size)] {
                self.context
                    .code
                    .push(instruction.guard.as_ref(), "mov.b64", &[to, from]);
            }
        }
    }

    /// The bounds of the launch's buffer that `pointer` leads into, if there is one.
    fn search(&mut self, pointer: &Operand) -> Bounds {
        (0..self.buffers).fold(Bounds::UNKNOWN, |found, nth| {
            let [start, size] =
                [Word::StartOfNth(nth), Word::SizeOfNth(nth)].map(|word| self.context.word(word));
            let offset = self.context.code.integer(64, "sub", &[pointer, &start]);
            let is_inside = self
                .context
                .code
                .compute(1, "setp.lt.u64", &[&offset, &size]);
            self.select(&Bounds { start, size }, &found, &is_inside)
        })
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
            Flow::Parameter(..) | Flow::Load | Flow::Opaque => self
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
