//! Where the checks of a function go, and which accesses share one.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use super::block::{Block, DEEPEST, Lookahead, Value};
use super::context::Bounds;
use super::emit::{Test, emit};
use super::loops::{Change, Loop};
use super::shadows::Shadows;
use super::sites::Due;
use super::syntax::{Instruction, Operand, Statement};
use crate::{Check, Object, Purpose, Site};

/// The most checks before one branch. Each keeps an address in registers from there to its access.
const MOST_TOGETHER: usize = 8;
/// The same before a loop, where each keeps two addresses and no load waits for the branch.
const MOST_BEFORE_LOOP: usize = 2;
/// How many statements ahead a check is made, and how far ahead accesses may join one that is made anyway.
const AHEAD: usize = 160;
const FAR_AHEAD: usize = 2048;

/// What accesses must have in common to share a check.
#[derive(PartialEq)]
struct Key {
    base: Value,
    bits: u32,
    bounds: [Value; 2],
    conditions: Vec<Value>,
}

struct Group {
    key: Key,
    /// Each with its distance from the base.
    members: Vec<(i64, Due)>,
}

pub struct Placer<'a> {
    pub shadows: Shadows<'a>,
    pub function: &'a str,
    pub files: &'a HashMap<i64, &'a str>,
    pub mentions: &'a HashMap<Rc<str>, usize>,
    pub is_constant: &'a dyn Fn(&str) -> bool,
    /// The loads that are made early, by the position of the copy that stands in for each.
    pub moved: HashMap<usize, Instruction>,
}

fn is_brace(statement: &Statement) -> bool {
    matches!(statement, Statement::Open | Statement::Close)
}

impl Key {
    fn of(due: &Due, block: &Block, ahead: &mut Lookahead) -> (Self, i64) {
        let value = |operand| block.value(operand, due.at);
        let (base, constant) = ahead.split(value(&due.access.base));
        let guard = block.statements[due.at]
            .instruction()
            .and_then(|instruction| instruction.guard.as_ref());
        let key = Self {
            base,
            bits: if due.access.space.is_window() { 32 } else { 64 },
            bounds: [&due.bounds.start, &due.bounds.size].map(value),
            conditions: guard
                .into_iter()
                .chain(&due.access.condition)
                .map(value)
                .collect(),
        };
        (key, constant.wrapping_add(due.access.offset))
    }

    fn values(&self) -> impl Iterator<Item = &Value> {
        [&self.base]
            .into_iter()
            .chain(&self.bounds)
            .chain(&self.conditions)
    }
}

impl Group {
    fn takes(&self, key: &Key, offset: i64) -> bool {
        let has_length = |value: &Value| {
            value
                .operand
                .register()
                .is_some_and(|register| register.bits > 1)
        };
        self.key == *key
            && self.members[0].0.abs_diff(offset) < 1 << 24
            && !key.conditions.iter().any(has_length)
    }
}

/// An unrolled loop may make the very same access hundreds of times, and the first check does for all.
fn drop_repeats(due: &mut Vec<Due>, block: &Block) {
    let mut seen = HashSet::new();
    due.retain(
        |Due {
             at, access, bounds, ..
         }| {
            let guard = block.statements[*at]
                .instruction()
                .and_then(|instruction| instruction.guard.as_ref());
            let operands = [&access.base, &bounds.start, &bounds.size]
                .into_iter()
                .chain(guard)
                .chain(&access.condition);
            let values: Vec<_> = operands.map(|operand| block.value(operand, *at)).collect();
            seen.insert((
                values,
                access.offset,
                access.width,
                access.pitch,
                access.kind,
            ))
        },
    );
}

/// Puts accesses in groups, and leaves in `due` the ones that `may_start` none and join none.
fn group(
    due: &mut Vec<Due>,
    block: &Block,
    ahead: &mut Lookahead,
    reach: usize,
    mut may_start: impl FnMut(&Key, &Due, usize, &mut Lookahead) -> bool,
) -> Vec<Group> {
    let mut groups = Vec::<Group>::new();
    let near = due.partition_point(|due| due.at < reach);
    let mut left = Vec::new();
    for next in due.drain(..near) {
        let ((key, offset), count) = (Key::of(&next, block, ahead), groups.len());
        match groups.iter_mut().find(|group| group.takes(&key, offset)) {
            Some(group) => group.members.push((offset, next)),
            None if may_start(&key, &next, count, ahead) => groups.push(Group {
                key,
                members: vec![(offset, next)],
            }),
            None => left.push(next),
        }
    }
    due.splice(..0, left);
    groups
}

impl Placer<'_> {
    /// Returns the statements with their checks.
    pub fn place(&mut self, statements: &[Statement]) -> Vec<Statement> {
        let (mut depth, mut start) = (0, 0);
        for run in statements.chunk_by(Statement::runs_into) {
            start += run.len();
            let block = Block::new(run, self.is_constant);
            let (mut due, mut loaded) = (self.due(run), HashMap::new());
            drop_repeats(&mut due, &block);
            if let Some(predicate) = self
                .loops_while(run, statements.get(start))
                .filter(|_| depth == 0 && !due.is_empty())
            {
                self.check_before_loop(&block, &predicate, &mut due);
            }
            for (at, statement) in run.iter().enumerate() {
                if due.first().is_some_and(|first| first.at == at) {
                    // Inline assembly may hide a register of the function's behind one of its own.
                    let brace = (depth > 0)
                        .then(|| run[at..].iter().position(is_brace))
                        .flatten();
                    self.check_ahead(
                        &block,
                        at,
                        at + brace.unwrap_or(FAR_AHEAD),
                        &mut due,
                        &mut loaded,
                    );
                }
                depth += statement.nesting();
                let code = &mut self.shadows.context.code;
                if let Some((early, load)) = loaded.get(&at).zip(statement.instruction())
                    && let Some(result) = load.results().next()
                {
                    self.moved.insert(code.statements.len(), load.clone());
                    let opcode = format!("mov.b{}", result.bits);
                    code.push(None, &opcode, &[&load.operands[0], early]);
                } else {
                    code.statements.push(statement.clone());
                }
            }
        }
        std::mem::take(&mut self.shadows.context.code.statements)
    }

    /// If a block is a loop that is entered only from above: the predicate that makes it go round again.
    fn loops_while(&self, run: &[Statement], next: Option<&Statement>) -> Option<Operand> {
        let [Statement::Label(top), .., Statement::Instruction(last)] = run else {
            return None;
        };
        let goes_back = |jump: &Instruction| {
            jump.mnemonic() == "bra" && jump.operands == [Operand::Name(top.clone())]
        };
        let guard = last
            .guard
            .clone()
            .filter(|_| last.mnemonic() == "bra" && self.mentions.get(top) == Some(&1))?;
        match next.and_then(Statement::instruction) {
            _ if goes_back(last) => Some(guard),
            Some(jump) if goes_back(jump) && jump.guard.is_none() => Some(guard.negated()),
            _ => None,
        }
    }

    /// Loads of indices that need no further check are made early, so that what they index can be checked here too.
    /// Otherwise each gather of an unrolled loop would wait for the one before it. `loaded` gets their results.
    fn check_ahead(
        &mut self,
        block: &Block,
        start: usize,
        reach: usize,
        due: &mut Vec<Due>,
        loaded: &mut HashMap<usize, Operand>,
    ) {
        let mut ahead = Lookahead::new(block, start);
        let is_checked = |at: &usize| {
            !loaded.contains_key(at) && due.binary_search_by_key(at, |due| due.at).is_err()
        };
        ahead.early_loads = block
            .movable_loads(start..reach.min(start + AHEAD))
            .filter(is_checked)
            .collect();
        let groups = group(due, block, &mut ahead, reach, |key, due, count, ahead| {
            due.at == start
                || count < MOST_TOGETHER
                    && due.at < start + AHEAD
                    && key.values().all(|value| ahead.can_compute(value))
        });
        let tests: Vec<_> = groups
            .iter()
            .map(|group| (self.register(group), group))
            .collect();
        let tests: Vec<_> = tests
            .into_iter()
            .map(|(check, group)| self.test(check, group, &mut ahead))
            .collect();
        emit(&tests, self.shadows.context);
        loaded.extend(ahead.loaded());
    }

    fn check_before_loop(&mut self, block: &Block, predicate: &Operand, due: &mut Vec<Due>) {
        let (own, mut first) = (Loop::new(block), Lookahead::new(block, 0));
        let set_up = self.take_set_up();
        let code = &mut self.shadows.context.code;
        let before = code.statements.len();
        let above = Block::new(&set_up, self.is_constant);
        let mut ahead = Lookahead::new(&above, 0);
        for result in set_up
            .iter()
            .filter_map(Statement::instruction)
            .flat_map(Instruction::results)
        {
            first
                .inputs
                .insert(result.clone(), ahead.compute(&above.at_end(result), code));
        }
        let mut last = own.last_round(predicate, &mut first, &mut self.shadows.context.code);
        let stays = |value: &Value| own.change(value) == Change::None;
        let groups = group(due, block, &mut first, usize::MAX, |key, _, _, first| {
            let is_regular =
                stays(&key.base) || last.is_some() && own.change(&key.base) != Change::Irregular;
            is_regular
                && key.values().skip(1).all(stays)
                && key.values().all(|value| first.can_compute(value))
        });
        if groups.is_empty() {
            self.shadows.context.code.statements.truncate(before);
        }
        for groups in groups.chunks(MOST_BEFORE_LOOP) {
            let mut tests = Vec::new();
            for group in groups {
                let check = self.register(group);
                // Where both fail, the record of the first round is stored last.
                if let Some(last) = last.as_mut().filter(|_| !stays(&group.key.base)) {
                    tests.push(self.test(check, group, last));
                }
                tests.push(self.test(check, group, &mut first));
            }
            emit(&tests, self.shadows.context);
        }
        self.shadows.context.code.statements.extend(set_up);
    }

    /// Takes back the last instructions that were written, which start the counters of a loop. With a branch between
    /// them and the loop, the assembler would not unroll it.
    fn take_set_up(&mut self) -> Vec<Statement> {
        let written = &mut self.shadows.context.code.statements;
        let recent = Block::new(
            &written[written.len().saturating_sub(DEEPEST)..],
            self.is_constant,
        );
        let positions = (0..recent.statements.len()).rev();
        let count = positions
            .take_while(|&at| recent.repeatable(at).is_some())
            .count();
        written.split_off(written.len() - count)
    }

    /// Adds a group to the table of checks, and returns its place there.
    fn register(&mut self, group: &Group) -> usize {
        let lowest = group
            .members
            .iter()
            .map(|member| member.0)
            .min()
            .unwrap_or_default();
        let sites = group.members.iter().map(|(offset, due)| Site {
            offset: offset.abs_diff(lowest),
            ..due.site.clone()
        });
        let checks = &mut self.shadows.checked.checks;
        checks.push(Check {
            purpose: Purpose::Bounds,
            object: group.members[0].1.object.clone(),
            sites: sites.collect(),
        });
        checks.len() - 1
    }

    fn test(
        &mut self,
        check: usize,
        Group { key, members }: &Group,
        ahead: &mut Lookahead,
    ) -> Test {
        let Check { object, sites, .. } = &self.shadows.checked.checks[check];
        let mut compute = |value| ahead.compute(value, &mut self.shadows.context.code);
        let is_predicate = |condition: &Operand| {
            condition
                .register()
                .is_some_and(|register| register.bits == 1)
        };
        let (guards, mut lengths): (Vec<_>, Vec<_>) = key
            .conditions
            .iter()
            .map(&mut compute)
            .partition(is_predicate);
        Test {
            check,
            bits: key.bits,
            base: compute(&key.base),
            offset: members[0].0.wrapping_sub_unsigned(sites[0].offset),
            width: sites
                .iter()
                .map(|site| site.offset + site.width)
                .max()
                .unwrap_or(1),
            length: lengths.pop(),
            pitch: members[0].1.access.pitch,
            guards,
            bounds: Bounds {
                start: compute(&key.bounds[0]),
                size: compute(&key.bounds[1]),
            },
            pointer: if let Object::Buffer(pointer) = object {
                Some(*pointer)
            } else {
                None
            },
        }
    }
}
