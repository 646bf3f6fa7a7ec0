//! What a function knows from its start: the host's table, its caller's bounds, and the addresses of arrays.
//!
//! Each is loaded once, at the top. The assembler sees that they are constants, and keeps no register for them.

use std::collections::HashMap;

use super::builder::Builder;
use super::provenance::{Array, Base};
use super::syntax::{Operand, Register, Space, Statement};
use crate::{Argument, Checked, UNBOUNDED, Word, intern};

/// The name of the parameter that a checked kernel gains.
pub const TABLE: &str = "devsan_table";

/// The first address of an object, and its size.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Bounds {
    pub start: Operand,
    pub size: Operand,
}

impl Bounds {
    pub const UNKNOWN: Self = Self {
        start: Operand::Number(0),
        size: Operand::Number(UNBOUNDED as i64),
    };
}

/// A parameter that a function gains.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Extra {
    Word(Word),
    Start(Argument),
    Size(Argument),
}

pub struct Context {
    is_kernel: bool,
    pub code: Builder,
    pub prologue: Vec<Statement>,
    /// For a kernel, these are all words.
    pub extras: Vec<Extra>,
    arrays: Vec<((Array, bool), Bounds)>,
    /// The bounds of the registers whose base is [varying](Base::Varying).
    pub shadows: HashMap<Register, Bounds>,
}

impl Extra {
    pub fn register(position: usize) -> Operand {
        Operand::Register(Register {
            name: format!("%devsan_extra_{position}").into(),
            scope: 0,
            bits: 64,
        })
    }
}

impl Context {
    pub fn new(is_kernel: bool) -> Self {
        Self {
            is_kernel,
            code: Builder::default(),
            prologue: Vec::new(),
            extras: Vec::new(),
            arrays: Vec::new(),
            shadows: HashMap::new(),
        }
    }

    pub fn extra(&mut self, extra: Extra) -> Operand {
        Extra::register(intern(&mut self.extras, extra))
    }

    pub fn word(&mut self, word: Word) -> Operand {
        self.extra(Extra::Word(word))
    }

    /// The bounds of a base that does not vary.
    pub fn bounds(&mut self, base: &Base, checked: &mut Checked) -> Bounds {
        match base {
            Base::Arguments(pointer) => {
                let pointer = intern(&mut checked.pointers, pointer.clone());
                Bounds {
                    start: self.word(Word::Start(pointer)),
                    size: self.word(Word::Limit { pointer, width: 1 }),
                }
            }
            Base::Array {
                array, is_generic, ..
            } => self.bounds_of_array(array, *is_generic),
            _ => Bounds::UNKNOWN,
        }
    }

    fn bounds_of_array(&mut self, array: &Array, is_generic: bool) -> Bounds {
        let key = (array.clone(), is_generic);
        if let Some((_, bounds)) = self.arrays.iter().find(|known| known.0 == key) {
            return bounds.clone();
        }
        let code = &mut self.code;
        std::mem::swap(&mut code.statements, &mut self.prologue);
        let symbol = code.resize(64, 'u', &Operand::Name(array.symbol.clone()));
        let mut start = code.offset(64, &symbol, array.offset);
        if is_generic {
            let opcode = if array.space == Space::Shared {
                "cvta.shared.u64"
            } else {
                "cvta.local.u64"
            };
            start = code.compute(64, opcode, &[&start]);
        }
        let size = array
            .size
            .map(|size| Operand::Number(size as i64))
            .unwrap_or_else(|| {
                let size = code.resize(32, 'u', &Operand::name("%dynamic_smem_size"));
                code.resize(64, 'u', &size)
            });
        std::mem::swap(&mut code.statements, &mut self.prologue);
        self.arrays.push((
            key,
            Bounds {
                start: start.clone(),
                size: size.clone(),
            },
        ));
        Bounds { start, size }
    }

    /// The declarations of the parameters that the function gains, and the statements that it starts with.
    pub fn finish(mut self, checked: &mut Checked) -> (Vec<String>, Vec<Statement>) {
        let (mut parameters, mut start) = (Vec::new(), Vec::from_iter(self.code.declarations()));
        for (position, extra) in self.extras.into_iter().enumerate() {
            let register = Extra::register(position);
            match extra {
                Extra::Word(word) if self.is_kernel => {
                    let place = Operand::Address(
                        Operand::name(TABLE).into(),
                        8 * checked.position_of(word) as i64,
                    );
                    start.push(Statement::Directive(format!(".reg .b64 {register}")));
                    self.code.push(None, "ld.param.u64", &[&register, &place]);
                }
                _ => parameters.push(format!(".reg .b64 {register}")),
            }
        }
        if self.is_kernel {
            parameters.push(format!(
                ".param .align 8 .b8 {TABLE}[{}]",
                8 * checked.table.len().max(1)
            ));
        }
        (parameters, [start, self.code.statements].concat())
    }
}
