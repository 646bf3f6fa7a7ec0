//! Counted loops of one block. An address that moves by a fixed step is checked before the loop, in its first
//! and its last round. Both accesses are sure to be made, and the others lie between them.

use std::collections::{BTreeMap, HashMap};

use super::block::{Block, Lookahead, Value};
use super::builder::Builder;
use super::syntax::{Operand, Register, bits_of};

/// How a value changes from one round to the next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    None,
    /// It is what this register held at the start of the round, plus something that does not change. That is
    /// given if it is a constant.
    Follows(Register, Option<i64>),
    /// By the same amount each time.
    Linear,
    Irregular,
}

pub struct Loop<'a> {
    block: &'a Block<'a>,
    /// The registers that each round moves by the same amount, which is given if it is a constant.
    counters: BTreeMap<Register, Option<i64>>,
    /// Of the result of each instruction.
    changes: HashMap<usize, Change>,
}

/// A loop goes on while `counter`, which moves by `step`, compares with `bound` in this way.
struct Condition {
    counter: Value,
    step: i64,
    comparison: &'static str,
    bound: Value,
    /// Such as `s32`.
    type_name: String,
}

/// Each comparison, with its opposite and its mirror image.
const COMPARISONS: [[&str; 3]; 6] = [
    ["eq", "ne", "eq"],
    ["ne", "eq", "ne"],
    ["lt", "ge", "gt"],
    ["le", "gt", "ge"],
    ["gt", "le", "lt"],
    ["ge", "lt", "le"],
];

fn relatives(comparison: &str) -> Option<[&'static str; 3]> {
    COMPARISONS.into_iter().find(|row| row[0] == comparison)
}

impl<'a> Loop<'a> {
    pub fn new(block: &'a Block<'a>) -> Self {
        // Every register is first taken for a counter, and those that come round as one are.
        let counters = block
            .definitions
            .keys()
            .map(|&register| (register.clone(), None))
            .collect();
        let mut own = Self {
            block,
            counters,
            changes: HashMap::new(),
        };
        own.follow_a_round();
        let step = |register: &Register| match own.change(&block.at_end(register)) {
            Change::Follows(origin, step) if origin == *register && register.scope == 0 => {
                Some((origin, step))
            }
            _ => None,
        };
        own.counters = own.counters.keys().filter_map(step).collect();
        own.follow_a_round();
        own
    }

    pub fn change(&self, value: &Value) -> Change {
        match (value.definition, value.operand.register()) {
            (Some(at), _) => self.changes.get(&at).cloned().unwrap_or(Change::Irregular),
            (None, Some(register)) if self.counters.contains_key(register) => {
                Change::Follows(register.clone(), Some(0))
            }
            (None, Some(register)) if self.block.definitions.contains_key(register) => {
                Change::Irregular
            }
            (None, _) => Change::None,
        }
    }

    fn follow_a_round(&mut self) {
        for at in 0..self.block.statements.len() {
            let Some(instruction) = self.block.repeatable(at) else {
                continue;
            };
            let sources = &instruction.operands[1..];
            let changes: Vec<_> = sources
                .iter()
                .map(|source| self.change(&self.block.value(source, at)))
                .collect();
            let moved = |origin: &Register, so_far: &Option<i64>, by: &Operand, sign: i64| {
                let distance = if let Operand::Number(distance) = by {
                    distance.checked_mul(sign)
                } else {
                    None
                };
                Change::Follows(
                    origin.clone(),
                    so_far.zip(distance).and_then(|(a, b)| a.checked_add(b)),
                )
            };
            let change = match (instruction.mnemonic(), &changes[..]) {
                _ if changes.iter().all(|change| *change == Change::None) => Change::None,
                _ if changes.contains(&Change::Irregular)
                    || instruction.has("hi")
                    || instruction.has("pred") =>
                {
                    Change::Irregular
                }
                ("mov", [same]) => same.clone(),
                ("add", [Change::Follows(origin, so_far), Change::None]) => {
                    moved(origin, so_far, &sources[1], 1)
                }
                ("add", [Change::None, Change::Follows(origin, so_far)]) => {
                    moved(origin, so_far, &sources[0], 1)
                }
                ("sub", [Change::Follows(origin, so_far), Change::None]) => {
                    moved(origin, so_far, &sources[1], -1)
                }
                // A narrower integer wraps round on purpose.
                ("cvt", _)
                    if instruction
                        .qualifiers()
                        .filter_map(bits_of)
                        .any(|bits| bits < 32) =>
                {
                    Change::Irregular
                }
                ("add" | "sub" | "neg" | "cvt" | "cvta", _)
                | ("mul" | "mad", [Change::None, ..] | [_, Change::None, ..])
                | ("shl", [_, Change::None]) => Change::Linear,
                _ => Change::Irregular,
            };
            self.changes.insert(at, change);
        }
    }

    /// Returns what computes the values of the last round, before the loop. It goes on while `predicate` holds,
    /// and `first` computes the values of the first round.
    pub fn last_round(
        &self,
        predicate: &Operand,
        first: &mut Lookahead,
        code: &mut Builder,
    ) -> Option<Lookahead<'a>> {
        let condition = self.condition(predicate)?;
        let ends: Vec<_> = self
            .counters
            .keys()
            .map(|counter| (counter, self.block.at_end(counter)))
            .collect();
        let mut needed = ends
            .iter()
            .map(|end| &end.1)
            .chain([&condition.counter, &condition.bound]);
        let repeats = needed
            .all(|value| first.can_compute(value))
            .then(|| condition.repeats(first, code))??;
        let mut last = Lookahead::new(self.block, 0);
        last.inputs.clone_from(&first.inputs);
        for &(counter, ref end) in &ends {
            let (bits, before, after) = (
                counter.bits,
                first.compute(
                    &self.block.value(&Operand::Register(counter.clone()), 0),
                    code,
                ),
                first.compute(end, code),
            );
            let (step, repeats) = (
                code.integer(bits, "sub", &[&after, &before]),
                code.resize(bits, 'u', &repeats),
            );
            last.inputs.insert(
                counter.clone(),
                code.integer(bits, "mad.lo", &[&repeats, &step, &before]),
            );
        }
        Some(last)
    }

    fn condition(&self, predicate: &Operand) -> Option<Condition> {
        let at = self
            .block
            .value(predicate, self.block.statements.len())
            .definition?;
        let test = self.block.repeatable(at)?;
        let (["setp", comparison, type_name], [_, a, b]) = (
            &Vec::from_iter(test.opcode.split('.'))[..],
            &test.operands[..],
        ) else {
            return None;
        };
        let comparison = relatives(comparison)?[usize::from(matches!(predicate, Operand::Not(_)))];
        let [a, b] = [a, b].map(|operand| self.block.value(operand, at));
        let (origin, counter, comparison, bound) = match (self.change(&a), self.change(&b)) {
            (Change::Follows(origin, _), Change::None) => (origin, a, comparison, b),
            (Change::None, Change::Follows(origin, _)) => (origin, b, relatives(comparison)?[2], a),
            _ => return None,
        };
        let step = (*self.counters.get(&origin)?)
            .filter(|step| (1..1 << 24).contains(&step.unsigned_abs()))?;
        Some(Condition {
            counter,
            step,
            comparison,
            bound,
            type_name: type_name.to_string(),
        })
    }
}

impl Condition {
    /// How many rounds follow the first. A counter that overflows can only make them more.
    fn repeats(&self, first: &mut Lookahead, code: &mut Builder) -> Option<Operand> {
        let (bits, size) = (
            bits_of(&self.type_name).filter(|bits| [32, 64].contains(bits))?,
            self.step.abs(),
        );
        let is_inclusive = match (self.comparison, self.step > 0) {
            ("ne", _) | ("lt", true) | ("gt", false) => false,
            ("le", true) | ("ge", false) => true,
            _ => return None,
        };
        let [counter, bound] = [&self.counter, &self.bound].map(|value| first.compute(value, code));
        let [from, to] = if self.step > 0 {
            [&counter, &bound]
        } else {
            [&bound, &counter]
        };
        let distance = code.integer(bits, "sub", &[to, from]);
        let distance = code.offset(bits, &distance, if is_inclusive { 0 } else { -1 });
        // The assembler divides the long way even by a constant, which a short loop would notice.
        let (operation, by) = match size.count_ones() {
            1 => ("shr", size.ilog2().into()),
            _ => ("div", size),
        };
        let further = code.compute(
            bits,
            &format!("{operation}.u{bits}"),
            &[&distance, &Operand::Number(by)],
        );
        let repeats = code.offset(bits, &further, 1);
        let goes_on = code.compute(
            1,
            &format!("setp.{}.{}", self.comparison, self.type_name),
            &[&counter, &bound],
        );
        Some(code.integer(bits, "selp", &[&repeats, &Operand::Number(0), &goes_on]))
    }
}
