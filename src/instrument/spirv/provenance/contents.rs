//! What loads, stores and copies do to the values that memory may hold.

use std::collections::BTreeSet;

use devsan_spirv::Id;
use devsan_spirv::names::{Decoration, Op, StorageClass};

use super::Provenance;
use super::memory::Reach;
use super::value::{Offset, Value, Variable, grow};
use crate::Doubts;

/// Each variable that an address may derive from costs a comparison.
const MOST_IN_TABLE: usize = 32;

/// The private and local variables that a pointer may lead into, and whether it may lead elsewhere. No other kernel
/// touches those, so all that they hold is known.
fn targets(pointer: &Value, width: Option<u64>) -> (Vec<(Variable, Reach)>, bool) {
    let is_own = |variable: &Variable| {
        matches!(
            variable.class,
            StorageClass::Function | StorageClass::Workgroup
        )
    };
    let own = pointer
        .variables
        .iter()
        .filter(|(variable, _)| is_own(variable));
    let own = Vec::from_iter(own.map(|&(variable, offset)| (variable, Reach::new(offset, width))));
    let is_elsewhere = pointer.may_be_in_buffer() || own.len() < pointer.variables.len();
    (own, is_elsewhere)
}

impl Provenance<'_> {
    pub(super) fn escape(&mut self, value: &Value) {
        value
            .variables
            .iter()
            .for_each(|&(variable, _)| self.memory.escape(variable));
    }

    pub(super) fn publish(&mut self, value: &Value) {
        let lasting = value.variables.iter().filter(|(variable, _)| {
            variable.frame.is_none() && variable.class != StorageClass::Workgroup
        });
        self.published
            .extend(lasting.map(|(variable, _)| variable.id));
    }

    /// The variables whose addresses are in a constant.
    fn variables_in(&self, constant: Id) -> Vec<Id> {
        let (mut seen, mut open, mut found) = (BTreeSet::new(), vec![constant], Vec::new());
        while let Some(id) = open.pop() {
            match self.module.definition(id).filter(|_| seen.insert(id)) {
                Some((Op::Variable, _)) => found.push(id),
                Some(
                    (Op::ConstantComposite | Op::SpecConstantComposite, [_, _, parts @ ..])
                    | (Op::SpecConstantOp, [_, _, _, parts @ ..]),
                ) => open.extend(parts),
                _ => {}
            }
        }
        found
    }

    /// What a constant variable holds, if that is zeroes, as when a compiler clears a structure, or a table of pointers.
    fn constant_contents(
        &self,
        Variable { id, class, .. }: Variable,
        width: Option<u64>,
    ) -> Option<Value> {
        let is_constant =
            class == StorageClass::UniformConstant || self.module.has(id, Decoration::Constant);
        let (Op::Variable, &[_, _, _, first]) =
            self.module.definition(id).filter(|_| is_constant)?
        else {
            return None;
        };
        if self.module.definition(first)?.0 == Op::ConstantNull {
            return Some(Value::constant(0));
        }
        (width.is_none_or(|width| width >= 8)).then_some(())?;
        let mut variables = Vec::from_iter(
            self.variables_in(first)
                .into_iter()
                .map(|id| (self.variable(None, id), Offset::Any)),
        );
        variables.sort_by_key(|entry| entry.0);
        (!variables.is_empty()).then(|| Value {
            is_unknown: variables.len() > MOST_IN_TABLE,
            variables,
            ..Value::default()
        })
    }

    /// What memory holds that outlasts the launch.
    fn lasting_contents(&mut self, pointer: &Value, width: Option<u64>) -> Value {
        let mut all = pointer.may_be_in_buffer().then(Value::unknown);
        for &(variable, _) in pointer.variables.iter().filter(|(variable, _)| {
            !matches!(
                variable.class,
                StorageClass::Function | StorageClass::Workgroup
            )
        }) {
            let mut contents = self
                .constant_contents(variable, width)
                .unwrap_or_else(Value::unknown);
            if contents.is_unknown {
                self.escape(&contents);
                contents.variables.clear();
            }
            grow(&mut all, &contents);
        }
        all.unwrap_or_default()
    }

    /// `None` if nothing has been stored there yet.
    pub(super) fn load(&mut self, pointer: &Value, width: Option<u64>) -> Option<Value> {
        let (own, is_elsewhere) = targets(pointer, width);
        let mut loaded = is_elsewhere.then(|| self.lasting_contents(pointer, width));
        for (variable, reach) in own {
            self.memory
                .load(variable, reach)
                .inspect(|value| _ = grow(&mut loaded, value));
        }
        loaded.or_else(|| self.is_settled.then(|| Value::number(Doubts::default())))
    }

    pub(super) fn store(&mut self, pointer: &Value, width: Option<u64>, value: &Value) {
        let (own, is_elsewhere) = targets(pointer, width);
        own.into_iter()
            .for_each(|(variable, reach)| self.memory.store(variable, reach, value));
        if is_elsewhere {
            self.escape(value);
            self.publish(value);
        }
    }

    pub(super) fn copy(&mut self, to: &Value, from: &Value, width: Option<u64>) {
        let ((own_targets, leaves), (sources, arrives)) =
            (targets(to, width), targets(from, width));
        for &source in &sources {
            own_targets
                .iter()
                .for_each(|&target| self.memory.copy(target, source));
            if let Some(value) = self.memory.load(source.0, source.1).filter(|_| leaves) {
                self.escape(&value);
                self.publish(&value);
            }
        }
        if arrives {
            let contents = self.lasting_contents(from, width);
            self.store(to, width, &contents);
        }
    }
}
