//! The statements of a function. An instruction is only taken apart, so one that is unknown is written as it was read.

use std::fmt::{self, Display};
use std::rc::Rc;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Register {
    pub name: Rc<str>,
    /// The braces that declare it, which are 0 for the function's own. Inline assembly uses its names again.
    pub scope: u32,
    /// 1 for a predicate, and 0 for a vector.
    pub bits: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Operand {
    Register(Register),
    /// A predicate's opposite.
    Not(Register),
    Number(i64),
    /// A symbol, a label, or one of the hardware's registers.
    Name(Rc<str>),
    Address(Box<Operand>, i64),
    Vector(Vec<Operand>),
    /// The results or the arguments of a call.
    List(Vec<Operand>),
    /// Any other text, with the registers and names in it.
    Other(Rc<str>, Vec<Operand>),
}

#[derive(Clone, Debug)]
pub struct Instruction {
    pub guard: Option<Operand>,
    /// With all its qualifiers.
    pub opcode: Rc<str>,
    pub operands: Vec<Operand>,
    /// In the original code, or 0 if it has been added.
    pub line: u32,
    pub location: Option<Rc<Location>>,
}

/// What a `.loc` says.
#[derive(Debug)]
pub struct Location {
    pub file: i64,
    pub line: u32,
    pub inlined_at: Option<Rc<Location>>,
}

#[derive(Clone, Debug)]
pub enum Statement {
    Open,
    Close,
    Label(Rc<str>),
    Directive(String),
    Instruction(Instruction),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Generic,
    Global,
    Const,
    Shared,
    Local,
    Param,
}

impl Space {
    pub fn named(qualifier: &str) -> Option<Self> {
        Some(match qualifier.split("::").next()? {
            "global" => Self::Global,
            "const" => Self::Const,
            "shared" => Self::Shared,
            "local" => Self::Local,
            "param" => Self::Param,
            _ => return None,
        })
    }

    /// Whether its addresses are offsets into a window, which generic ones are not.
    pub fn is_window(self) -> bool {
        matches!(self, Self::Shared | Self::Local)
    }
}

/// The size of a type such as `u32` or `bf16x2`.
pub fn bits_of(qualifier: &str) -> Option<u32> {
    let (scalar, lanes) = qualifier
        .strip_suffix("x2")
        .map_or((qualifier, 1), |scalar| (scalar, 2));
    let digits = scalar
        .strip_prefix("bf")
        .or(scalar.strip_prefix(['b', 'f', 's', 'u']));
    match digits {
        Some(digits @ ("8" | "16" | "32" | "64" | "128")) => {
            Some(digits.parse::<u32>().ok()? * lanes)
        }
        _ => (qualifier == "pred").then_some(1),
    }
}

/// The size in bytes that such qualifiers as `v4` and `f32` give together.
pub fn bytes_of<'a>(qualifiers: impl Iterator<Item = &'a str> + Clone) -> Option<u64> {
    let lanes = qualifiers
        .clone()
        .find_map(|part| part.strip_prefix('v')?.parse::<u8>().ok());
    let bytes =
        u64::from(qualifiers.filter_map(bits_of).last()? / 8 * u32::from(lanes.unwrap_or(1)));
    (bytes > 0).then_some(bytes)
}

impl Operand {
    pub fn name(name: &str) -> Self {
        Self::Name(name.into())
    }

    pub fn register(&self) -> Option<&Register> {
        match self {
            Self::Register(register) | Self::Not(register) => Some(register),
            _ => None,
        }
    }

    /// The opposite of a predicate.
    pub fn negated(self) -> Self {
        match self {
            Self::Register(register) => Self::Not(register),
            Self::Not(register) => Self::Register(register),
            other => other,
        }
    }

    /// The elements of a vector or a list, or else the operand itself.
    pub fn elements(&self) -> &[Self] {
        match self {
            Self::Vector(parts) | Self::List(parts) | Self::Other(_, parts) => parts,
            single => std::slice::from_ref(single),
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &Rc<str>> {
        let parts = if let Self::Address(base, _) = self {
            base.elements()
        } else {
            self.elements()
        };
        parts.iter().filter_map(|part| {
            if let Self::Name(name) = part {
                Some(name)
            } else {
                None
            }
        })
    }
}

impl Instruction {
    pub fn new(opcode: &str, operands: impl Into<Vec<Operand>>) -> Self {
        Self {
            guard: None,
            opcode: opcode.into(),
            operands: operands.into(),
            line: 0,
            location: None,
        }
    }

    pub fn mnemonic(&self) -> &str {
        self.opcode.split('.').next().unwrap_or_default()
    }

    pub fn qualifiers(&self) -> impl Iterator<Item = &str> + Clone {
        self.opcode.split('.').skip(1)
    }

    pub fn has(&self, qualifier: &str) -> bool {
        self.qualifiers().any(|other| other == qualifier)
    }

    pub fn space(&self) -> Space {
        self.qualifiers()
            .find_map(Space::named)
            .unwrap_or(Space::Generic)
    }

    /// Whether it works on integers and predicates alone, and leaves the carry flag be.
    pub fn is_integral(&self) -> bool {
        let is_other = |part: &str| {
            part.starts_with(['f'])
                || part.starts_with("bf")
                || part.ends_with("x2")
                || ["cc", "sat"].contains(&part)
        };
        !self.qualifiers().any(is_other)
    }

    /// The registers that it may write, each with its place in their vector. Every instruction has its results first.
    pub fn lanes(&self) -> impl Iterator<Item = (usize, &Register)> {
        let is_place = |operand: &&Operand| matches!(operand, Operand::Other(text, _) if text.starts_with('['));
        let results = self
            .operands
            .first()
            .filter(|first| !is_place(first))
            .map_or(&[][..], Operand::elements)
            .iter();
        results
            .enumerate()
            .filter_map(|(lane, result)| Some((lane, result.register()?)))
    }

    pub fn results(&self) -> impl Iterator<Item = &Register> {
        self.lanes().map(|(_, result)| result)
    }

    /// Whether the next statement may fail to run after it.
    pub fn ends_block(&self) -> bool {
        matches!(
            self.mnemonic(),
            "bra" | "brx" | "call" | "ret" | "exit" | "trap" | "brkpt"
        )
    }

    /// For a call: what it calls, and the arguments.
    pub fn call(&self) -> Option<(&Operand, &[Operand])> {
        let mut operands = self
            .operands
            .iter()
            .skip_while(|operand| matches!(operand, Operand::List(_)));
        let callee = operands.next().filter(|_| self.mnemonic() == "call")?;
        Some((callee, operands.next().map_or(&[], Operand::elements)))
    }
}

impl Statement {
    /// Whether the two are in one block.
    pub fn runs_into(&self, next: &Self) -> bool {
        !self.instruction().is_some_and(Instruction::ends_block) && !matches!(next, Self::Label(_))
    }

    /// How much deeper in braces the next statement is.
    pub fn nesting(&self) -> i32 {
        i32::from(matches!(self, Self::Open)) - i32::from(matches!(self, Self::Close))
    }

    pub fn instruction(&self) -> Option<&Instruction> {
        match self {
            Self::Instruction(instruction) => Some(instruction),
            _ => None,
        }
    }
}

/// Items with commas between them.
pub struct Commas<'a, T>(pub &'a [T]);

impl<T: Display> Display for Commas<'_, T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut items = self.0.iter().enumerate();
        items.try_for_each(|(index, item)| {
            write!(out, "{}{item}", if index == 0 { "" } else { ", " })
        })
    }
}

impl Display for Operand {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Register(register) => write!(out, "{}", register.name),
            Self::Not(register) => write!(out, "!{}", register.name),
            Self::Number(number) => write!(out, "{number}"),
            Self::Name(text) | Self::Other(text, _) => write!(out, "{text}"),
            Self::Address(base, 0) => write!(out, "[{base}]"),
            Self::Address(base, offset) => write!(out, "[{base}+{offset}]"),
            Self::Vector(parts) => write!(out, "{{{}}}", Commas(parts)),
            Self::List(parts) => write!(out, "({})", Commas(parts)),
        }
    }
}

impl Display for Statement {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Open => write!(out, "\t{{"),
            Self::Close => write!(out, "\t}}"),
            Self::Label(name) => write!(out, "{name}:"),
            Self::Directive(text) => write!(out, "\t{text};"),
            Self::Instruction(Instruction {
                guard,
                opcode,
                operands,
                ..
            }) => {
                let guard = guard
                    .as_ref()
                    .map(|guard| format!("@{guard} "))
                    .unwrap_or_default();
                let gap = if operands.is_empty() { "" } else { " " };
                write!(out, "\t{guard}{opcode}{gap}{};", Commas(operands))
            }
        }
    }
}
