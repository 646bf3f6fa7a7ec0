//! Finds the kernels in which the sub-groups of a work-group may disagree on which operations of a sub-group they run.
//!
//! This is the usual analysis of divergence. A value is varying if it may differ among the work-items of a work-group. A block is
//! divergent if a branch on a varying value decides whether, or how often, it runs. What is not known counts as varying.

use std::collections::{HashMap, HashSet};

use spirv::{BuiltIn, Decoration, Op, Scope, StorageClass};

use super::{Binary, Id, Instruction};

/// The built-in variables that are the same throughout a work-group.
const UNIFORM: [BuiltIn; 9] = [
    BuiltIn::WorkDim,
    BuiltIn::GlobalSize,
    BuiltIn::GlobalOffset,
    BuiltIn::NumWorkgroups,
    BuiltIn::WorkgroupId,
    BuiltIn::WorkgroupSize,
    BuiltIn::EnqueuedWorkgroupSize,
    BuiltIn::NumSubgroups,
    BuiltIn::SubgroupMaxSize,
];

/// What decides whether an operation of a sub-group runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Divergence {
    /// The place of the sub-group alone, so that the kernel is right for sub-groups of any width.
    BySubGroup,
    ByWorkItem,
}

#[derive(Default)]
struct Function<'a> {
    parameters: Vec<Id>,
    /// The instructions of each block, by its label.
    blocks: HashMap<Id, Vec<&'a Instruction>>,
}

#[derive(Default)]
struct Module<'a> {
    functions: HashMap<Id, Function<'a>>,
    types: HashSet<Id>,
    /// The constants that name the scope of a work-group.
    whole_group: HashSet<Id>,
    /// The blocks that have an operation of a sub-group.
    collective: HashSet<Id>,
    /// The variables whose contents vary, and the results of operations on sub-groups.
    sources: HashSet<Id>,
    /// How much a sum of built-in values grows from one work-item of a sub-group to the next.
    slopes: HashMap<Id, i32>,
    truths: HashSet<Id>,
    /// What is the same throughout a sub-group: its number, and the index of its first work-item.
    of_sub_group: HashSet<Id>,
}

impl Binary {
    /// By the names of the kernels that have any. Calls into other modules are not followed.
    pub fn divergence(&self) -> HashMap<String, Divergence> {
        let module = Module::of(self);
        if module.collective.is_empty() {
            return HashMap::new();
        }
        let divergent = self
            .entries()
            .into_iter()
            .filter(|entry| module.diverges(entry.function, &HashSet::new()));
        let kind = |kernel| {
            if module.diverges(kernel, &module.of_sub_group) {
                Divergence::ByWorkItem
            } else {
                Divergence::BySubGroup
            }
        };
        divergent
            .map(|entry| (entry.name, kind(entry.function)))
            .collect()
    }
}

impl<'a> Module<'a> {
    fn of(binary: &'a Binary) -> Self {
        let (mut module, mut function, mut block) = (Self::default(), None, None);
        for (id, which) in binary.decorated(Decoration::BuiltIn as u32) {
            match which.first().copied().and_then(BuiltIn::from_u32) {
                Some(which) if UNIFORM.contains(&which) => _ = module.slopes.insert(id, 0),
                which => {
                    use BuiltIn::{
                        GlobalInvocationId, LocalInvocationId, SubgroupId,
                        SubgroupLocalInvocationId,
                    };
                    module.sources.insert(id);
                    module.slopes.extend(
                        matches!(
                            which,
                            Some(
                                GlobalInvocationId | LocalInvocationId | SubgroupLocalInvocationId
                            )
                        )
                        .then_some((id, 1)),
                    );
                    module
                        .of_sub_group
                        .extend((which == Some(SubgroupId)).then_some(id));
                }
            }
        }
        for instruction in &binary.instructions {
            match instruction.parts() {
                (op, &[id, ..]) if op.is_type() => _ = module.types.insert(id),
                (Op::Constant, &[_, id, scope]) if scope == Scope::Workgroup as u32 => {
                    _ = module.whole_group.insert(id)
                }
                (Op::ConstantTrue, &[_, id]) => _ = module.truths.insert(id),
                (Op::Function, &[_, id, ..]) => (function, block) = (Some(id), None),
                (Op::FunctionParameter, &[_, id]) if let Some(function) = function => module
                    .functions
                    .entry(function)
                    .or_default()
                    .parameters
                    .push(id),
                (Op::Label, &[id]) => block = Some(id),
                (Op::Line | Op::NoLine | Op::FunctionEnd, _) => {}
                _ if let Some((function, block)) = function.zip(block) => {
                    module.add(function, block, instruction)
                }
                _ => {}
            }
        }
        module
    }

    fn add(&mut self, function: Id, block: Id, instruction: &'a Instruction) {
        let (op, operands) = instruction.parts();
        let name = format!("{op:?}");
        let is_of_sub_group = match (op, operands) {
            (Op::ControlBarrier, [scope, ..]) => !self.whole_group.contains(scope),
            (Op::GroupWaitEvents, _) => false,
            (_, [_, _, scope, ..]) if name.starts_with("Group") => {
                !self.whole_group.contains(scope)
            }
            // Each work-item does its own part of a block's read or write.
            _ => name.starts_with("Subgroup") && !name.starts_with("SubgroupBlock"),
        };
        let is_private = matches!((op, operands), (Op::Variable, &[_, _, class, ..]) if class == StorageClass::Function as u32);
        if is_private
            || op == Op::FunctionCall
            || ["Atomic", "Group", "Subgroup"]
                .iter()
                .any(|kind| name.starts_with(kind))
        {
            self.sources.extend(self.result(instruction));
        }
        if let Some((id, slope)) = self.result(instruction).zip(self.slope(instruction)) {
            self.slopes.insert(id, slope);
            self.of_sub_group.extend((slope == 0).then_some(id));
        }
        self.collective.extend(is_of_sub_group.then_some(block));
        self.functions
            .entry(function)
            .or_default()
            .blocks
            .entry(block)
            .or_default()
            .push(instruction);
    }

    fn slope(&self, instruction: &Instruction) -> Option<i32> {
        let of = |id| self.slopes.get(id).copied();
        match instruction.parts() {
            (Op::Load | Op::Bitcast | Op::UConvert, [_, _, from, ..])
            | (Op::CompositeExtract, [_, _, from, 0]) => of(from),
            (Op::Select, [_, _, condition, from, _]) if self.truths.contains(condition) => of(from),
            (Op::IAdd, [_, _, left, right]) => of(left)?.checked_add(of(right)?),
            (Op::ISub, [_, _, left, right]) => of(left)?.checked_sub(of(right)?),
            _ => None,
        }
    }

    fn result(&self, instruction: &Instruction) -> Option<Id> {
        let &[kind, id] = instruction.operands.first_chunk()?;
        self.types.contains(&kind).then_some(id)
    }

    /// The values that are `given` count as uniform.
    fn diverges(&self, kernel: Id, given: &HashSet<Id>) -> bool {
        // Labels and functions are in this set too, if they are divergent.
        let (mut varying, mut reached) = (&self.sources - given, HashSet::from([kernel]));
        let mut followed = HashSet::new();
        loop {
            let before = (varying.len(), reached.len());
            for (id, function) in Vec::from_iter(
                reached
                    .iter()
                    .filter_map(|id| self.functions.get_key_value(id)),
            ) {
                for (&label, block) in &function.blocks {
                    varying.extend(varying.contains(id).then_some(label));
                    let is_divergent = varying.contains(&label);
                    if is_divergent && self.collective.contains(&label) {
                        return true;
                    }
                    for instruction in block {
                        match instruction.parts() {
                            (Op::FunctionCall, [_, _, callee, arguments @ ..])
                                if let Some(called) = self.functions.get(callee) =>
                            {
                                let passed = called
                                    .parameters
                                    .iter()
                                    .zip(arguments)
                                    .filter(|(_, argument)| varying.contains(argument));
                                varying.extend(Vec::from_iter(
                                    passed
                                        .map(|(parameter, _)| parameter)
                                        .chain(is_divergent.then_some(callee)),
                                ));
                                reached.insert(*callee);
                            }
                            (Op::BranchConditional | Op::Switch, [condition, ..])
                                if varying.contains(condition) && followed.insert(label) =>
                            {
                                // A phi names the blocks that lead to it, so one where the paths meet varies as well.
                                varying.extend(function.decided_by(label));
                            }
                            _ if is_divergent
                                || inputs(instruction).iter().any(|id| varying.contains(id)) =>
                            {
                                varying.extend(
                                    self.result(instruction)
                                        .filter(|id| is_divergent || !given.contains(id)),
                                )
                            }
                            _ => {}
                        }
                    }
                }
            }
            if before == (varying.len(), reached.len()) {
                return false;
            }
        }
    }
}

/// The operands of an instruction with a result, less the literals, which could pass for ids.
fn inputs(instruction: &Instruction) -> &[Id] {
    let operands = instruction.operands.get(2..).unwrap_or_default();
    let ids = match instruction.op() {
        Op::Load | Op::CompositeExtract | Op::GenericCastToPtrExplicit => operands.get(..1),
        Op::CompositeInsert | Op::VectorShuffle => operands.get(..2),
        Op::ExtInst => operands.get(2..),
        _ => Some(operands),
    };
    ids.unwrap_or_default()
}

impl Function<'_> {
    fn successors(&self, label: Id) -> impl Iterator<Item = Id> {
        let targets = match self.blocks[&label].last().map(|last| last.parts()) {
            Some(
                (Op::Branch, targets) | (Op::BranchConditional | Op::Switch, [_, targets @ ..]),
            ) => targets,
            _ => &[],
        };
        targets
            .iter()
            .copied()
            .filter(|target| self.blocks.contains_key(target))
    }

    /// The blocks that can run after `branch` and before `stop`, nearest first.
    fn between(&self, branch: Id, stop: Option<Id>) -> Vec<Id> {
        let (mut found, mut seen, mut done) = (vec![branch], HashSet::<Id>::from_iter(stop), 0);
        while let Some(&label) = found.get(done) {
            found.extend(self.successors(label).filter(|&next| seen.insert(next)));
            done += 1;
        }
        found.split_off(1)
    }

    /// The blocks after a branch, up to the first that all paths from there to a return pass.
    fn decided_by(&self, branch: Id) -> Vec<Id> {
        let returns = |label: &Id| {
            self.blocks[label]
                .last()
                .is_some_and(|last| matches!(last.op(), Op::Return | Op::ReturnValue))
        };
        let after = self.between(branch, None);
        let regions = after
            .iter()
            .filter(|&&label| label != branch)
            .map(|&join| self.between(branch, Some(join)));
        regions
            .into_iter()
            .find(|region| !region.iter().any(returns))
            .unwrap_or_else(|| after.clone())
    }
}
