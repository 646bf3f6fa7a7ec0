//! Which object each register points into.
//!
//! Compilers give nearly every value a register of its own, so the order of the instructions is ignored: a
//! register stands for all that is ever put in it.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use super::body::Body;
use super::flow::Flow;
use super::module::{Function, Module, Variable};
use super::syntax::{Instruction, Operand, Register, Space};
use crate::{Argument, Doubts, Pointer};

/// A variable, or one array of a function's frame.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Array {
    pub symbol: Rc<str>,
    pub space: Space,
    /// From the symbol.
    pub offset: i64,
    /// `None` for dynamic shared memory.
    pub size: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Base {
    /// Nothing is known to be put in it yet.
    #[default]
    Unset,
    Constant,
    /// An offset, or a pointer that cannot be followed.
    Unknown,
    /// A word from memory. If it is used as a pointer, it is looked for among the buffers of the launch.
    Loaded,
    Arguments(Pointer),
    Array {
        array: Array,
        is_generic: bool,
        offset: Option<i64>,
    },
    /// The address of a parameter itself.
    Parameter {
        index: usize,
        offset: Option<i64>,
    },
    /// Only the running kernel can tell, so its bounds travel beside it.
    Varying,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Value {
    pub base: Base,
    pub doubts: Doubts,
}

pub struct Provenance {
    pub is_kernel: bool,
    symbols: HashMap<Rc<str>, Base>,
    /// Where the arrays of the frame start.
    frame: BTreeSet<i64>,
    registers: HashMap<Register, Value>,
}

impl Base {
    /// What a register is that may hold either.
    fn or(self, other: Self) -> Self {
        use Base::*;
        match (self, other) {
            (Unset, only) | (only, Unset) => only,
            (a, b) if a == b => a,
            // A null pointer, or an offset of zero.
            (Constant, other) | (other, Constant) => other.moved(None),
            (Loaded, Unknown) | (Unknown, Loaded) => Loaded,
            (Arguments(a), Arguments(b))
                if a.added.is_subset(&b.added) || b.added.is_subset(&a.added) =>
            {
                Arguments(a.plus(b))
            }
            (a, b) if a.clone().moved(None) == b.clone().moved(None) => a.moved(None),
            _ => Varying,
        }
    }

    fn moved(mut self, distance: Option<i64>) -> Self {
        if let Self::Array { offset, .. } | Self::Parameter { offset, .. } = &mut self {
            *offset = offset
                .zip(distance)
                .and_then(|(offset, distance)| offset.checked_add(distance));
        }
        self
    }

    fn plus(self, other: Self) -> Self {
        use Base::*;
        match (self, other) {
            (Unset, _) | (_, Unset) => Unset,
            (Array { .. } | Parameter { .. }, Array { .. } | Parameter { .. }) => Unknown,
            (base @ (Array { .. } | Parameter { .. }), _)
            | (_, base @ (Array { .. } | Parameter { .. })) => base.moved(None),
            (Varying, _) | (_, Varying) => Varying,
            (Arguments(a), Arguments(b)) => Arguments(a.plus(b)),
            (base @ Arguments(_), _) | (_, base @ Arguments(_)) => base,
            (Loaded, _) | (_, Loaded) => Loaded,
            (Constant, Constant) => Constant,
            _ => Unknown,
        }
    }

    fn minus(self, other: Self) -> Self {
        use Base::*;
        match (self, other) {
            (Unset, _) | (_, Unset) => Unset,
            (Constant, Constant) => Constant,
            (_, Array { .. } | Parameter { .. }) | (Constant | Unknown, _) => Unknown,
            (Arguments(a), Arguments(b)) => {
                let subtracted = &b.added | &b.subtracted;
                Arguments(a.plus(Pointer {
                    added: BTreeSet::new(),
                    subtracted,
                }))
            }
            (Loaded, Arguments(_) | Varying) => Unknown,
            (_, Varying) => Varying,
            (base, _) => base.moved(None),
        }
    }

    fn converted(self, to: Space, to_generic: bool) -> Self {
        match self {
            Self::Array {
                array,
                is_generic,
                offset,
            } if array.space == to && (is_generic != to_generic || !to.is_window()) => {
                Self::Array {
                    array,
                    is_generic: to_generic && to.is_window(),
                    offset,
                }
            }
            Self::Arguments(_) | Self::Loaded if to == Space::Global => self,
            Self::Parameter { .. } if to == Space::Param => self,
            Self::Unset | Self::Varying => self,
            _ => Self::Unknown,
        }
    }

    fn resized(self) -> Self {
        match self {
            Self::Array {
                ref array,
                is_generic: false,
                ..
            } if array.space.is_window() => self,
            Self::Unset | Self::Constant | Self::Varying => self,
            _ => Self::Unknown,
        }
    }

    /// Whether its bounds have to travel beside it.
    pub fn needs_shadow(&self) -> bool {
        matches!(self, Self::Varying | Self::Loaded)
    }

    pub fn may_point(&self) -> bool {
        matches!(
            self,
            Self::Arguments(_) | Self::Array { .. } | Self::Varying
        )
    }
}

impl Pointer {
    fn plus(mut self, other: Self) -> Self {
        self.added.extend(other.added);
        self.subtracted.extend(other.subtracted);
        self
    }
}

fn base_of_variable(variable: &Variable) -> Base {
    let Variable { space, size, .. } = *variable;
    let array = Array {
        symbol: variable.name.into(),
        space,
        offset: 0,
        size,
    };
    match size.is_some() && space != Space::Param || space == Space::Shared {
        true => Base::Array {
            array,
            is_generic: false,
            offset: Some(0),
        },
        false => Base::Unknown,
    }
}

/// LLVM gives a function one frame, and takes the address of each array in it by just this instruction.
fn offset_in_frame(instruction: &Instruction) -> Option<i64> {
    match &instruction.operands[..] {
        [_, Operand::Register(frame), Operand::Number(offset @ 0..)]
            if &*instruction.opcode == "add.u64" =>
        {
            ["%SP", "%SPL"].contains(&&*frame.name).then_some(*offset)
        }
        _ => None,
    }
}

impl Provenance {
    pub fn of(module: &Module, function: &Function, body: &Body) -> Self {
        let variables = body
            .outer_names()
            .filter_map(|name| module.variables.get(name))
            .chain(&body.variables);
        let variables =
            variables.map(|variable| (variable.name.into(), base_of_variable(variable)));
        let parameters = function.parameters.iter().enumerate();
        let parameters = parameters.map(|(index, &(name, _))| {
            (
                name.into(),
                Base::Parameter {
                    index,
                    offset: Some(0),
                },
            )
        });
        let mut known = Self {
            is_kernel: function.is_kernel,
            symbols: variables.chain(parameters).collect(),
            frame: body.instructions().filter_map(offset_in_frame).collect(),
            registers: HashMap::new(),
        };
        // A register only ever moves towards `Varying`, so this ends.
        while body.instructions().fold(false, |has_changed, instruction| {
            known.learn(instruction) | has_changed
        }) {}
        known
    }

    pub fn value(&self, operand: &Operand) -> Value {
        let base = match operand {
            Operand::Register(register) => {
                return self.registers.get(register).cloned().unwrap_or_default();
            }
            Operand::Number(_) => Base::Constant,
            Operand::Name(name) => self.symbols.get(name).cloned().unwrap_or(Base::Unknown),
            _ => Base::Unknown,
        };
        Value {
            base,
            doubts: Doubts::default(),
        }
    }

    pub fn base(&self, operand: &Operand) -> Base {
        self.value(operand).base
    }

    /// Whether it is a parameter, or a variable that the whole function can see.
    pub fn is_symbol(&self, name: &str) -> bool {
        self.symbols
            .get(name)
            .is_some_and(|base| *base != Base::Unknown)
    }

    /// Returns whether that was news.
    fn learn(&mut self, instruction: &Instruction) -> bool {
        let mut has_changed = false;
        for (lane, result) in instruction.lanes() {
            let (base, doubts) = (
                self.result(instruction, lane),
                self.doubts(instruction, result),
            );
            let known = self.registers.entry(result.clone()).or_default();
            let new = Value {
                base: known.base.clone().or(base),
                doubts: known.doubts.or(doubts),
            };
            has_changed |= *known != new;
            *known = new;
        }
        has_changed
    }

    /// What one instruction puts in one of its results.
    pub fn result(&self, instruction: &Instruction, lane: usize) -> Base {
        match Flow::of(instruction) {
            Flow::Copy(from) => self.base(from),
            Flow::Indexed(from) => self.base(from).plus(Base::Unknown),
            Flow::Aligned(from) => self.base(from).moved(None),
            Flow::Resized(from) => self.base(from).resized(),
            Flow::Converted {
                from,
                space,
                to_generic,
            } => self.base(from).converted(space, to_generic),
            Flow::Sum(from, &Operand::Number(distance)) => match offset_in_frame(instruction) {
                Some(offset) => self.array_in_frame(self.base(from), offset),
                None => self
                    .base(from)
                    .moved(Some(distance).filter(|_| instruction.mnemonic() == "add")),
            },
            Flow::Sum(a, b) => self.base(a).plus(self.base(b)),
            Flow::Difference(a, b) => self.base(a).minus(self.base(b)),
            Flow::Select(a, b, _) => self.base(a).or(self.base(b)),
            Flow::Parameter(from, _) if self.base(from) == Base::Unset => Base::Unset,
            Flow::Parameter(..) => match self.argument(instruction, lane) {
                Some(argument) if self.is_kernel => Base::Arguments(Pointer {
                    added: [argument].into(),
                    ..Pointer::default()
                }),
                Some(_) => Base::Varying,
                None => Base::Loaded,
            },
            Flow::Load => Base::Loaded,
            Flow::Opaque => Base::Unknown,
        }
    }

    /// The word of the function's own arguments that an instruction loads.
    pub fn argument(&self, instruction: &Instruction, lane: usize) -> Option<Argument> {
        let Flow::Parameter(from, distance) = Flow::of(instruction) else {
            return None;
        };
        let Base::Parameter { index, offset } = self.base(from).moved(Some(distance)) else {
            return None;
        };
        Some(Argument {
            index,
            offset: usize::try_from(offset?).ok()? + 8 * lane,
        })
    }

    /// The kernel's argument that this is the address of.
    pub fn argument_at(&self, address: &Operand) -> Option<Argument> {
        match self.base(address) {
            Base::Parameter { index, offset } if self.is_kernel => Some(Argument {
                index,
                offset: usize::try_from(offset?).ok()?,
            }),
            _ => None,
        }
    }

    fn array_in_frame(&self, frame: Base, start: i64) -> Base {
        let Base::Array {
            array: whole @ Array {
                size: Some(size), ..
            },
            is_generic,
            offset: Some(0),
        } = frame
        else {
            return frame.moved(Some(start));
        };
        let end = self
            .frame
            .range(start..)
            .nth(1)
            .map_or(size, |&next| next as u64);
        let array = Array {
            offset: start,
            size: Some(end.saturating_sub(start as u64)),
            ..whole
        };
        Base::Array {
            array,
            is_generic,
            offset: Some(0),
        }
    }
}
