//! Keeps the checks from changing how a kernel rounds.
//!
//! The assembler may fuse a product into an addition, and whether it does depends on the branches around them. A
//! check's branch must not part a pair that would be fused. And where the original's machine code tells what became
//! of an addition, the same is asked for in so many words.

use std::collections::HashMap;

use super::block::Block;
use super::syntax::{Instruction, Operand, Register, Statement};

/// By the line of an addition, whether the original has it fused.
type Fusions = HashMap<u32, Option<bool>>;

/// The positions in a function at which each register is written, and read.
#[derive(Default)]
struct Mentions<'a> {
    statements: &'a [Statement],
    writes: HashMap<&'a Register, Vec<usize>>,
    reads: HashMap<&'a Register, Vec<usize>>,
}

fn may_fuse(instruction: &Instruction) -> bool {
    let is_rounded = ["rn", "rz", "rm", "rp"]
        .into_iter()
        .any(|mode| instruction.has(mode));
    instruction
        .qualifiers()
        .last()
        .is_some_and(|kind| kind.starts_with('f') || kind.starts_with("bf"))
        && !is_rounded
}

/// An approximate quotient ends with a multiplication too.
fn is_product(instruction: &Instruction) -> bool {
    ["mul", "div", "rcp", "sqrt"].contains(&instruction.mnemonic())
        && may_fuse(instruction)
        && instruction.guard.is_none()
}

fn is_sum(instruction: &Instruction) -> bool {
    ["add", "sub"].contains(&instruction.mnemonic()) && may_fuse(instruction)
}

fn sources(instruction: &Instruction) -> impl Iterator<Item = &Register> {
    instruction
        .operands
        .iter()
        .skip(1)
        .flat_map(Operand::elements)
        .filter_map(Operand::register)
}

pub fn preserve(statements: Vec<Statement>, fusions: &Fusions) -> Vec<Statement> {
    let (mentions, mut start) = (Mentions::of(&statements), 0);
    let (mut placed, mut joined) = (Vec::new(), HashMap::new());
    for run in statements.chunk_by(Statement::runs_into) {
        let block = Block::new(run, &|_| false);
        for (at, statement) in run.iter().enumerate() {
            let instruction = statement.instruction();
            let explicit = instruction
                .filter(|sum| is_sum(sum))
                .and_then(|sum| match (*fusions.get(&sum.line)?)? {
                    true => mentions.fused(&block, at, sum),
                    false => Some(Instruction {
                        opcode: sum.opcode.replacen('.', ".rn.", 1).into(),
                        ..sum.clone()
                    }),
                });
            placed.push((
                start + at,
                explicit.map_or_else(|| statement.clone(), Statement::Instruction),
            ));
            let product = instruction.filter(|product| is_product(product));
            joined.extend(product.and_then(|product| {
                Some((
                    start + at,
                    start + mentions.first_sum(&block, start, at, product)?,
                ))
            }));
        }
        start += run.len();
    }
    placed.sort_by_key(|&(at, _)| (joined.get(&at).copied().unwrap_or(at), at));
    placed.into_iter().map(|(_, statement)| statement).collect()
}

/// Whether the operands of the product at `at` are still to be had at `later`.
fn lasts_until(block: &Block, (at, product): (usize, &Instruction), later: usize) -> bool {
    let is_unchanged = |source| block.value(source, at) == block.value(source, later);
    product.operands[1..].iter().all(is_unchanged)
        && sources(product).all(|source| source.scope == 0)
        && block.statements[at..later]
            .iter()
            .map(Statement::nesting)
            .sum::<i32>()
            == 0
}

impl<'a> Mentions<'a> {
    fn of(statements: &'a [Statement]) -> Self {
        let mut all = Self {
            statements,
            ..Self::default()
        };
        for (at, instruction) in statements
            .iter()
            .enumerate()
            .filter_map(|(at, statement)| Some((at, statement.instruction()?)))
        {
            instruction
                .results()
                .for_each(|result| all.writes.entry(result).or_default().push(at));
            sources(instruction).for_each(|source| all.reads.entry(source).or_default().push(at));
        }
        all
    }

    /// Where in its block, which begins at `start`, a product is first used, if only that block's additions use it.
    fn first_sum(
        &self,
        block: &Block,
        start: usize,
        at: usize,
        product: &Instruction,
    ) -> Option<usize> {
        let result = product.operands.first()?;
        let is_own_sum = |&read: &usize| {
            (start..start + block.statements.len()).contains(&read)
                && self.statements[read].instruction().is_some_and(is_sum)
                && block.value(result, read - start).definition == Some(at)
        };
        let reads = self
            .reads
            .get(result.register()?)
            .filter(|reads| reads.iter().all(is_own_sum))?;
        Some(reads[0] - start).filter(|&first| lasts_until(block, (at, product), first))
    }

    /// The addition at `at` as one instruction with its product, if it has just one.
    fn fused(&self, block: &Block, at: usize, sum: &Instruction) -> Option<Instruction> {
        let [result, a, b] = &sum.operands[..] else {
            return None;
        };
        let product_in = |operand| {
            let made = block.value(operand, at).definition?;
            Some((
                made,
                block.statements[made]
                    .instruction()
                    .filter(|product| is_product(product))?,
            ))
        };
        let ((made, product), addend) = match (product_in(a), product_in(b)) {
            (Some(product), None) => (product, b),
            (None, Some(product)) => (product, a),
            _ => return None,
        };
        let (left, right) = match (product.mnemonic(), &product.operands[..]) {
            _ if sum.mnemonic() != "add" || !lasts_until(block, (made, product), at) => {
                return None;
            }
            ("mul", [_, left, right]) => (left, right.clone()),
            ("div", [_, left, right]) => (
                left,
                Operand::Other(
                    format!("0f{:08X}", self.constant(right)?.recip().to_bits()).into(),
                    Vec::new(),
                ),
            ),
            _ => return None,
        };
        let operands = vec![result.clone(), left.clone(), right, addend.clone()];
        Some(Instruction {
            opcode: sum.opcode.replacen("add", "fma.rn", 1).into(),
            operands,
            ..sum.clone()
        })
    }

    fn constant(&self, operand: &Operand) -> Option<f32> {
        let literal = match operand
            .register()
            .map(|register| self.writes.get(register).map(Vec::as_slice))
        {
            None => operand,
            Some(Some(&[only])) => self.statements[only]
                .instruction()
                .filter(|copy| copy.mnemonic() == "mov")?
                .operands
                .get(1)?,
            Some(_) => return None,
        };
        let bits = u32::from_str_radix(literal.to_string().strip_prefix("0f")?, 16).ok()?;
        Some(f32::from_bits(bits)).filter(|value| value.is_normal() && value.recip().is_normal())
    }
}
