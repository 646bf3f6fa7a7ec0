//! Keeps the checks from changing how a kernel rounds.
//!
//! The assembler fuses a product into the additions that use it, if nothing else does and no branch lies between
//! them. A check's branch could part such a pair. It also lets the assembler compute a shared product anew for each
//! use, and then fuse what it would not have.

use std::collections::HashMap;

use super::block::Block;
use super::syntax::{Instruction, Operand, Register, Statement};

/// What must be done to a function, by the positions of its statements.
#[derive(Default)]
struct Plan {
    /// Products, each with the first addition that uses it.
    joined: HashMap<usize, usize>,
    /// Instructions that must round their own results.
    rounded: Vec<usize>,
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

pub fn preserve(mut statements: Vec<Statement>) -> Vec<Statement> {
    let mut uses: HashMap<&Register, Vec<usize>> = HashMap::new();
    for (at, instruction) in statements
        .iter()
        .enumerate()
        .filter_map(|(at, statement)| Some((at, statement.instruction()?)))
    {
        sources(instruction).for_each(|source| uses.entry(source).or_default().push(at));
    }
    let (mut plan, mut start) = (Plan::default(), 0);
    for run in statements.chunk_by(Statement::runs_into) {
        plan.add(&Block::new(run, &|_| false), start, &uses);
        start += run.len();
    }
    for &at in &plan.rounded {
        if let Statement::Instruction(instruction) = &mut statements[at]
            && may_fuse(instruction)
        {
            instruction.opcode = instruction.opcode.replacen('.', ".rn.", 1).into();
        }
    }
    let mut placed: Vec<_> = statements.into_iter().enumerate().collect();
    placed.sort_by_key(|&(at, _)| (plan.joined.get(&at).copied().unwrap_or(at), at));
    placed.into_iter().map(|(_, statement)| statement).collect()
}

impl Plan {
    /// The block begins at `start` in its function, which has these `uses` of each register.
    fn add(&mut self, block: &Block, start: usize, uses: &HashMap<&Register, Vec<usize>>) {
        let instruction = |at: usize| block.statements.get(at)?.instruction();
        let is_made_by_product = |source: &Operand, at| {
            block
                .value(source, at)
                .definition
                .and_then(instruction)
                .is_some_and(is_product)
        };
        for (at, product) in (0..block.statements.len())
            .filter_map(|at| Some((at, instruction(at).filter(|other| is_product(other))?)))
        {
            let Some(result) = product
                .operands
                .first()
                .filter(|result| result.register().is_some())
            else {
                continue;
            };
            let own_use = |&position: &usize| {
                let position = position.checked_sub(start)?;
                instruction(position)
                    .filter(|_| block.value(result, position).definition == Some(at))
                    .map(|user| (position, user))
            };
            let all = result
                .register()
                .and_then(|result| uses.get(result))
                .into_iter()
                .flatten();
            let Some(users) = all.map(own_use).collect::<Option<Vec<_>>>() else {
                continue;
            };
            let (sums, others): (Vec<_>, Vec<_>) =
                users.into_iter().partition(|user| is_sum(user.1));
            let Some(&(first, _)) = sums.first() else {
                continue;
            };
            if others.is_empty() {
                let is_unchanged =
                    |operand| block.value(operand, at + 1) == block.value(operand, first);
                let is_free = product.operands[1..]
                    .iter()
                    .all(|source| source != result && is_unchanged(source))
                    && sources(product).all(|source| source.scope == 0)
                    && block.statements[at..first]
                        .iter()
                        .fold(0, |depth, statement| depth + statement.nesting())
                        == 0;
                self.joined
                    .extend(is_free.then_some((start + at, start + first)));
            } else if others
                .iter()
                .all(|other| ["mov", "neg", "abs"].contains(&other.1.mnemonic()))
            {
                // These may lead on to additions, and be fused with them.
            } else if product.mnemonic() == "mul" {
                self.rounded.push(start + at);
            } else {
                let has_no_other = |(at, sum): &&(usize, &Instruction)| {
                    sum.operands[1..]
                        .iter()
                        .all(|source| source == result || !is_made_by_product(source, *at))
                };
                self.rounded
                    .extend(sums.iter().filter(has_no_other).map(|sum| start + sum.0));
            }
        }
    }
}
