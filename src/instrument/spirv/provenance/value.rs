//! What is known of a value before its kernel runs. It only ever grows, so the analysis ends.

use devsan_spirv::Id;
use devsan_spirv::names::StorageClass;

use crate::{Argument, Doubts};

/// A place in [`Provenance::frames`](super::Provenance::frames).
pub type FrameId = usize;

/// Each argument that an address may derive from costs a comparison.
const MOST_ARGUMENTS: usize = 8;

/// Memory whose address the kernel can take: a variable, a parameter that is a copy, or a local array of the launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Variable {
    /// `None` for one of the module's.
    pub frame: Option<FrameId>,
    pub id: Id,
    pub class: StorageClass,
}

/// How far into its variable an address is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offset {
    Exact(i64),
    /// It is in an array that lies there, unless its index is wrong.
    Between(i64, i64),
    Any,
}

impl Offset {
    pub fn range(self) -> Option<(i64, i64)> {
        match self {
            Self::Exact(at) => Some((at, at)),
            Self::Between(least, most) => Some((least, most)),
            Self::Any => None,
        }
    }

    pub fn plus(self, other: Self) -> Self {
        let sum = || {
            let (ours, theirs) = (self.range()?, other.range()?);
            let (least, most) = (ours.0.checked_add(theirs.0)?, ours.1.checked_add(theirs.1)?);
            Some(if let (Self::Exact(_), Self::Exact(_)) = (self, other) {
                Self::Exact(least)
            } else {
                Self::Between(least, most)
            })
        };
        sum().unwrap_or(Self::Any)
    }
}

/// A value may be any of the things that its fields allow. With none, it is zero.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Value {
    /// It may derive from these words, which may or may not be pointers.
    pub arguments: Vec<Argument>,
    pub variables: Vec<(Variable, Offset)>,
    /// It may come from memory that the analysis does not follow.
    pub is_unknown: bool,
    /// It may derive from no pointer at all.
    pub is_number: bool,
    /// It has surely been used as a pointer, so what is added to it is an offset.
    pub is_pointer: bool,
    pub constant: Option<i64>,
    /// Of an address; or of the addresses that a number is added to.
    pub doubts: Doubts,
}

impl Value {
    pub fn number(doubts: Doubts) -> Self {
        Self {
            is_number: true,
            doubts,
            ..Self::default()
        }
    }

    pub fn constant(value: i64) -> Self {
        Self {
            constant: Some(value),
            is_number: value != 0,
            is_pointer: value == 0,
            ..Self::default()
        }
    }

    pub fn unknown() -> Self {
        Self {
            is_unknown: true,
            ..Self::default()
        }
    }

    pub fn address_of(variable: Variable) -> Self {
        Self {
            variables: vec![(variable, Offset::Exact(0))],
            is_pointer: true,
            ..Self::default()
        }
    }

    pub fn argument(argument: Argument) -> Self {
        let doubts = Doubts {
            added_arguments: Doubts::bit_of_argument(argument.index),
            ..Doubts::default()
        };
        Self {
            arguments: vec![argument],
            doubts,
            ..Self::default()
        }
    }

    pub fn has_origin(&self) -> bool {
        self.may_be_in_buffer() || !self.variables.is_empty()
    }

    pub fn may_be_in_buffer(&self) -> bool {
        self.is_unknown || !self.arguments.is_empty()
    }

    fn is_address(&self) -> bool {
        self.is_pointer && self.has_origin()
    }

    /// Returns whether it has grown.
    pub fn join(&mut self, other: &Self) -> bool {
        if self == other {
            return false;
        }
        let before = self.clone();
        self.arguments.extend(&other.arguments);
        self.arguments.sort();
        self.arguments.dedup();
        self.is_unknown |= other.is_unknown || self.arguments.len() > MOST_ARGUMENTS;
        // The search for an unknown pointer finds the buffer of any argument.
        if self.is_unknown {
            self.arguments.clear();
        }
        for &(variable, offset) in &other.variables {
            match self
                .variables
                .binary_search_by_key(&variable, |known| known.0)
            {
                Ok(at) if self.variables[at].1 != offset => self.variables[at].1 = Offset::Any,
                Ok(_) => {}
                Err(at) => self.variables.insert(at, (variable, offset)),
            }
        }
        self.is_number |= other.is_number;
        self.is_pointer &= other.is_pointer;
        self.constant = self.constant.filter(|_| self.constant == other.constant);
        self.doubts = self.doubts.or(other.doubts);
        *self != before
    }

    pub fn joined(mut self, other: &Self) -> Self {
        self.join(other);
        self
    }

    pub fn into_pointer(self) -> Self {
        let lost = Self {
            is_unknown: self.is_number,
            is_pointer: true,
            ..Self::default()
        };
        Self {
            is_number: false,
            is_pointer: true,
            ..self
        }
        .joined(&lost)
    }

    /// For a value that is too narrow to be an address.
    pub fn into_number(self) -> Self {
        Self {
            constant: self.constant,
            ..Self::number(self.doubts)
        }
    }

    pub fn moved(mut self, by: Offset, doubts: Doubts) -> Self {
        self.variables
            .iter_mut()
            .for_each(|(_, offset)| *offset = offset.plus(by));
        Self {
            constant: None,
            doubts: self.doubts.or(doubts),
            ..self
        }
    }

    fn as_offset(&self) -> Offset {
        self.constant.map_or(Offset::Any, Offset::Exact)
    }

    pub fn plus(self, other: Self) -> Self {
        match (self.is_address(), other.is_address()) {
            (true, true) => Self::unknown(),
            (true, false) => self.moved(other.as_offset(), other.doubts),
            (false, true) => other.plus(self),
            // Either may turn out to be the pointer.
            (false, false) => {
                let is_number = [&self, &other]
                    .iter()
                    .all(|side| side.is_number || !side.has_origin());
                Self {
                    is_number,
                    is_pointer: false,
                    ..self.joined(&other)
                }
                .moved(Offset::Any, Doubts::default())
            }
        }
    }

    pub fn minus(self, other: Self) -> Self {
        let may_be_distance =
            other.is_address() || !self.is_address() && self.has_origin() && other.has_origin();
        let doubts = Doubts {
            may_be_distance,
            spans_arrays: !other.variables.is_empty(),
            ..Doubts::default()
        }
        .or(other.doubts);
        if other.is_address() {
            return Self::number(doubts.or(self.doubts));
        }
        self.plus(Self {
            constant: other.constant.and_then(i64::checked_neg),
            ..Self::number(doubts)
        })
    }
}

/// Returns whether `place` has grown.
pub fn grow(place: &mut Option<Value>, value: &Value) -> bool {
    match place {
        Some(known) => known.join(value),
        None => place.replace(value.clone()).is_none(),
    }
}
