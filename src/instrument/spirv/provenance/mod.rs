//! Where each value of a kernel comes from: an abstract interpretation that takes no account of the order of instructions.

pub mod arithmetic;
mod contents;
mod memory;
pub mod value;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use devsan_spirv::names::{Decoration, FunctionParameterAttribute, Op, StorageClass};
use devsan_spirv::{Entry, Id, Instruction, Parameter};

use self::memory::{Memory, Reach};
use self::value::{FrameId, Offset, Value, Variable, grow};
use super::access::Width;
use super::lines::Mark;
use super::module::damaged;
use super::{Module, grammar, unsupported};
use crate::{AccessKind, Argument, Doubts, Error};

const WORD: u64 = size_of::<u64>() as u64;
/// Of instructions, with each function counted for each path of calls that leads to it.
const LARGEST: usize = 1 << 21;
const DEEPEST: usize = 128;
const MOST_PASSES: usize = 64;

/// A function, as one path of calls reaches it.
pub struct Frame {
    /// The index of its first instruction.
    pub function: usize,
    /// With the line of the call.
    pub caller: Option<(FrameId, Mark)>,
    /// By the index of each call.
    pub callees: BTreeMap<usize, FrameId>,
    /// For each of its instructions. `None` until one is seen to have a value.
    values: Vec<Option<Value>>,
    returned: Option<Value>,
}

pub struct Provenance<'m> {
    pub module: &'m Module,
    /// The kernel's own comes first, and each caller before its callees.
    pub frames: Vec<Frame>,
    pub memory: Memory,
    /// The module's variables whose addresses may come from another kernel, or go to one.
    pub published: BTreeSet<Id>,
    size: usize,
    has_grown: bool,
    /// All stores have been seen, so a load that has no value reads what nothing wrote.
    pub is_settled: bool,
}

impl<'m> Provenance<'m> {
    pub fn of(module: &'m Module, entry: &Entry) -> Result<Self, Error> {
        let mut all = Self {
            module,
            frames: Vec::new(),
            memory: Memory::default(),
            published: BTreeSet::new(),
            size: 0,
            has_grown: false,
            is_settled: false,
        };
        all.add_frame(module.code_of(entry).ok_or_else(damaged)?, None)?;
        all.take_arguments(entry).ok_or_else(damaged)?;
        for _ in 0..MOST_PASSES {
            (all.has_grown, all.memory.has_grown) = (false, false);
            all.run(0)?;
            all.memory.spread_escapes();
            if !all.has_grown
                && !all.memory.has_grown
                && std::mem::replace(&mut all.is_settled, true)
            {
                return Ok(all);
            }
        }
        unsupported("is too intricate")
    }

    pub fn callers(&self, frame: FrameId) -> impl Iterator<Item = FrameId> {
        std::iter::successors(Some(frame), |&frame| Some(self.frames[frame].caller?.0))
    }

    fn add_frame(
        &mut self,
        function: usize,
        caller: Option<(FrameId, Mark)>,
    ) -> Result<FrameId, Error> {
        let callers = Vec::from_iter(
            caller
                .into_iter()
                .flat_map(|(frame, _)| self.callers(frame)),
        );
        if callers
            .iter()
            .any(|&frame| self.frames[frame].function == function)
        {
            return unsupported("is recursive");
        }
        let length = self.module.body(function).len();
        self.size += length;
        if self.size > LARGEST || callers.len() > DEEPEST {
            return unsupported("is too large");
        }
        self.frames.push(Frame {
            function,
            caller,
            callees: BTreeMap::new(),
            values: vec![None; length],
            returned: None,
        });
        Ok(self.frames.len() - 1)
    }

    pub fn parameter(&self, frame: FrameId, index: usize) -> Option<Id> {
        match self
            .module
            .instructions()
            .get(self.frames[frame].function + 1 + index)?
            .parts()
        {
            (Op::FunctionParameter, &[_, id]) => Some(id),
            _ => None,
        }
    }

    fn take_arguments(&mut self, entry: &Entry) -> Option<()> {
        for (index, &parameter) in entry.parameters.iter().enumerate() {
            let id = self.parameter(0, index)?;
            let (own, word) = (self.variable(Some(0), id), |offset| {
                Value::argument(Argument { index, offset })
            });
            let value = match parameter {
                Parameter::Pointer => Value {
                    doubts: Doubts::default(),
                    ..word(0)
                },
                Parameter::Local => Value::address_of(own),
                Parameter::Value(size) if self.module.pointee_of(id).is_some() => {
                    for offset in (0..size.min(1 << 16)).step_by(WORD as usize) {
                        self.memory.store(
                            own,
                            Reach::new(Offset::Exact(offset as i64), Some(WORD)),
                            &word(offset),
                        );
                    }
                    Value::address_of(own)
                }
                Parameter::Value(size) => (0..size.min(1 << 16))
                    .step_by(WORD as usize)
                    .fold(word(0), |all, offset| all.joined(&word(offset))),
                Parameter::Object => Value::number(Doubts::default()),
            };
            self.set(0, id, value);
        }
        Some(())
    }

    pub fn value(&self, frame: FrameId, id: Id) -> Option<Cow<'_, Value>> {
        let (index, frame) = (self.module.index_of(id)?, &self.frames[frame]);
        if let Some(own) = index
            .checked_sub(frame.function)
            .and_then(|at| frame.values.get(at))
        {
            return own.as_ref().map(Cow::Borrowed);
        }
        Some(Cow::Owned(
            match self.module.instructions()[index].parts() {
                (Op::Variable, _) => Value::address_of(self.variable(None, id)),
                (Op::Constant, &[_, _, low]) => Value::constant((low as i32).into()),
                (Op::Constant, &[_, _, low, high]) => {
                    Value::constant(i64::from(high as i32) << 32 | i64::from(low))
                }
                (Op::ConstantNull, _) => Value::constant(0),
                (Op::Undef, _) => Value {
                    is_pointer: true,
                    ..Value::default()
                },
                _ => self.typed(id, Value::number(Doubts::default())),
            },
        ))
    }

    pub fn variable(&self, frame: Option<FrameId>, id: Id) -> Variable {
        let class = self
            .module
            .pointee_of(id)
            .map_or(StorageClass::Generic, |(class, _)| class);
        Variable { frame, id, class }
    }

    fn typed(&self, id: Id, value: Value) -> Value {
        match self.module.size_of_value(id) {
            _ if self.module.pointee_of(id).is_some() => value.into_pointer(),
            Some(..WORD) => value.into_number(),
            _ => value,
        }
    }

    fn set(&mut self, frame: FrameId, id: Id, value: Value) {
        let value = self.typed(id, value);
        let Frame {
            function, values, ..
        } = &mut self.frames[frame];
        if let Some(place) = self
            .module
            .index_of(id)
            .and_then(|index| values.get_mut(index.checked_sub(*function)?))
        {
            self.has_grown |= grow(place, &value);
        }
    }

    fn run(&mut self, frame: FrameId) -> Result<(), Error> {
        let (module, mut line) = (self.module, 0);
        for index in module.body(self.frames[frame].function) {
            let instruction = &module.instructions()[index];
            match instruction.parts() {
                (Op::Nop, _) => return unsupported("has an instruction that devsan does not know"),
                (Op::FunctionPointerCallINTEL, _) => {
                    return unsupported("calls a function through a pointer");
                }
                (Op::Line, &[_, mark, _]) => line = mark,
                (Op::Label, _) => line = 0,
                (Op::Function | Op::FunctionParameter, _) => {}
                (Op::FunctionCall, &[_, id, callee, ref arguments @ ..])
                    if let Some(function) = module
                        .index_of(callee)
                        .filter(|&start| !module.body(start).is_empty()) =>
                {
                    let known = self.frames[frame].callees.get(&index).copied();
                    let callee =
                        known.map_or_else(|| self.add_frame(function, Some((frame, line))), Ok)?;
                    self.frames[frame].callees.insert(index, callee);
                    for (index, &argument) in arguments.iter().enumerate() {
                        self.pass(frame, argument, (callee, index));
                    }
                    self.run(callee)?;
                    self.frames[callee]
                        .returned
                        .clone()
                        .inspect(|value| self.set(frame, id, value.clone()));
                }
                _ => _ = self.step(frame, instruction),
            }
        }
        Ok(())
    }

    fn pass(
        &mut self,
        frame: FrameId,
        argument: Id,
        (callee, index): (FrameId, usize),
    ) -> Option<()> {
        let (id, mut value) = (
            self.parameter(callee, index)?,
            self.value(frame, argument)?.into_owned(),
        );
        if self
            .module
            .decorations(id, Decoration::FuncParamAttr)
            .any(|attribute| attribute == [FunctionParameterAttribute::ByVal as u32])
        {
            let own = Value::address_of(self.variable(Some(callee), id));
            self.copy(
                &own,
                &value,
                self.module
                    .pointee_of(id)
                    .and_then(|(_, kind)| self.module.width_of(kind)),
            );
            value = own;
        }
        self.set(callee, id, value);
        Some(())
    }

    /// The width of an access, if it is the same each time.
    pub fn fixed_width(&self, frame: FrameId, width: Width) -> Option<u64> {
        match width {
            Width::Fixed(width) => Some(width),
            Width::Counted {
                count,
                unit,
                stride: None,
            } => u64::try_from(self.value(frame, count)?.constant?)
                .ok()?
                .checked_mul(unit),
            _ => None,
        }
    }

    /// `None` if it needs a value that is not there yet.
    fn step(&mut self, frame: FrameId, instruction: &Instruction) -> Option<()> {
        let module = self.module;
        let get = |id| self.value(frame, id).map(Cow::into_owned);
        let width = |pointer| module.width_of(module.pointee_of(pointer)?.1);
        if let (op, &[_, _, left, right]) = instruction.parts()
            && (is_comparison(op) || matches!(op, Op::ISub | Op::PtrDiff))
        {
            let sides = [get(left)?, get(right)?];
            for (own, other) in [(&sides[0], &sides[1]), (&sides[1], &sides[0])] {
                if other.is_pointer && other.may_be_in_buffer() {
                    self.publish(own);
                }
            }
        }
        let get = |id| self.value(frame, id).map(Cow::into_owned);
        match instruction.parts() {
            (Op::Variable, &[_, id, _, ref first @ ..]) => {
                let own = Value::address_of(self.variable(Some(frame), id));
                first
                    .first()
                    .and_then(|&first| get(first))
                    .inspect(|first| self.store(&own, width(id), first));
                self.set(frame, id, own);
            }
            (Op::Load, &[_, id, from, ..]) => {
                let mut loaded = self.load(&get(from)?, width(from))?;
                loaded.doubts.may_be_distance |= loaded.is_unknown
                    && !loaded.is_pointer
                    && module.pointee_of(id).is_none()
                    && width(from) >= Some(WORD);
                // The bytes of an address may be put together again.
                if width(from) < Some(WORD) {
                    self.escape(&loaded);
                }
                self.set(frame, id, loaded);
            }
            (Op::Store, &[to, value, ..]) => self.store(&get(to)?, width(to), &get(value)?),
            (Op::CopyMemory | Op::CopyMemorySized, &[to, from, ..]) => {
                let width = self.fixed_width(frame, module.accesses(instruction).first()?.width);
                self.copy(&get(to)?, &get(from)?, width);
            }
            (Op::ReturnValue, &[value]) => {
                let value = get(value)?;
                self.has_grown |= grow(&mut self.frames[frame].returned, &value);
            }
            (op, _) if only_looks(op) => grammar::result(instruction)
                .into_iter()
                .for_each(|(id, _)| self.set(frame, id, Value::number(Doubts::default()))),
            _ => self.compute(frame, instruction)?,
        }
        Some(())
    }

    /// For all other instructions. The address of a variable escapes unless it lives on in the result.
    fn compute(&mut self, frame: FrameId, instruction: &Instruction) -> Option<()> {
        let (result, accesses) = (
            grammar::result(instruction).map(|result| result.0),
            self.module.accesses(instruction),
        );
        let mut value = result.map_or(Some(Value::default()), |_| {
            self.evaluate(frame, instruction)
        })?;
        for access in &accesses {
            let pointer = self.value(frame, access.pointer)?.into_owned();
            let width = self
                .fixed_width(frame, access.width)
                .filter(|_| access.index.is_none());
            if access.kind != AccessKind::Write {
                value.join(&self.load(&pointer, width).unwrap_or_default());
                value.doubts.may_be_distance |=
                    result.and_then(|id| self.module.size_of_value(id)) >= Some(WORD);
            }
            if access.kind != AccessKind::Read {
                self.store(&pointer, width, &Value::number(Doubts::default()));
            }
        }
        let value = result.map_or(Value::default(), |id| self.typed(id, value));
        for place in self.module.ids(instruction)? {
            let id = instruction.operands[place];
            let operand = self.value(frame, id).filter(|_| {
                Some(id) != result && accesses.iter().all(|access| access.pointer != id)
            });
            let variables = operand
                .iter()
                .flat_map(|operand| &operand.variables)
                .map(|&(variable, _)| variable);
            for lost in Vec::from_iter(
                variables.filter(|&variable| value.variables.iter().all(|kept| kept.0 != variable)),
            ) {
                self.memory.escape(lost);
            }
        }
        result.inspect(|&id| self.set(frame, id, value.clone()));
        Some(())
    }
}

/// Whether an instruction may be given an address and yet neither keeps nor follows it.
fn only_looks(op: Op) -> bool {
    is_comparison(op)
        || matches!(
            op,
            Op::LifetimeStart
                | Op::LifetimeStop
                | Op::GroupWaitEvents
                | Op::GenericPtrMemSemantics
                | Op::Branch
        )
}

fn is_comparison(op: Op) -> bool {
    (Op::IEqual as u32..=Op::SLessThanEqual as u32).contains(&(op as u32))
        || matches!(op, Op::PtrEqual | Op::PtrNotEqual)
}
