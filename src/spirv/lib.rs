//! A SPIR-V module as a list of instructions, which keeps those that it does not know as they are.

#![forbid(unsafe_code)]

mod divergence;
mod edit;
mod layout;

use std::collections::{BTreeSet, HashMap};

use spirv::{
    Decoration, ExecutionMode, FunctionParameterAttribute, LinkageType, MAGIC_NUMBER, Op,
    StorageClass,
};

pub use self::divergence::Divergence;
pub use self::layout::Types;
pub use spirv as names;

const HEADER_WORDS: usize = 5;

pub type Id = u32;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Instruction {
    pub opcode: u16,
    pub operands: Vec<u32>,
}

impl Instruction {
    pub fn new(op: Op, operands: &[u32]) -> Self {
        Self {
            opcode: op as u16,
            operands: operands.into(),
        }
    }

    /// One that is newer than this crate reads as `OpNop`.
    pub fn op(&self) -> Op {
        Op::from_u32(self.opcode.into()).unwrap_or(Op::Nop)
    }

    pub fn parts(&self) -> (Op, &[u32]) {
        (self.op(), &self.operands)
    }
}

#[derive(Clone)]
pub struct Binary {
    /// The magic number, the version, the generator, the bound of the ids, and a zero.
    pub header: [u32; HEADER_WORDS],
    pub instructions: Vec<Instruction>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Parameter {
    Pointer,
    /// An array in local memory, of a size that each launch gives.
    Local,
    /// So many bytes.
    Value(usize),
    /// An image, a sampler or a pipe.
    Object,
}

impl Parameter {
    /// The bytes of an argument. That of a local array is its size.
    pub fn size(self) -> usize {
        match self {
            Self::Value(size) => size,
            _ => size_of::<u64>(),
        }
    }
}

#[derive(Clone)]
pub struct Entry {
    pub function: Id,
    pub name: String,
    pub parameters: Vec<Parameter>,
    /// Each is zero unless the kernel requires one.
    pub group_size: [u32; 3],
    pub sub_group_size: u32,
}

/// A variable in global or constant memory that the host or another module can ask for.
pub struct Variable {
    pub id: Id,
    /// Its symbol, and the name for the host if it has another.
    pub names: Vec<String>,
    pub alignment: usize,
    /// `None` if another module defines it.
    pub contents: Option<Vec<u8>>,
}

/// The names that a module needs of others, and those that it offers.
#[derive(Default)]
pub struct Linkage {
    pub imports: BTreeSet<String>,
    pub exports: BTreeSet<String>,
}

impl Linkage {
    /// The places of those `libraries` that define what `own` lack, or what one of those libraries does.
    pub fn needed(own: &[&Self], libraries: &[&Self]) -> Vec<usize> {
        let (mut parts, mut chosen) = (own.to_vec(), Vec::new());
        loop {
            let is_lacking = |name: &String| {
                parts.iter().any(|part| part.imports.contains(name))
                    && !parts.iter().any(|part| part.exports.contains(name))
            };
            let Some(next) = libraries
                .iter()
                .position(|library| library.exports.iter().any(is_lacking))
            else {
                return chosen;
            };
            parts.push(libraries[next]);
            chosen.push(next);
        }
    }
}

/// The words of a string.
pub fn spelled(text: &str) -> Vec<u32> {
    let mut bytes = text.as_bytes().to_vec();
    bytes.resize(bytes.len() / 4 * 4 + 4, 0);
    Vec::from_iter(
        bytes
            .as_chunks()
            .0
            .iter()
            .map(|&word| u32::from_le_bytes(word)),
    )
}

/// The string at the start of `words`.
pub fn text(words: &[u32]) -> String {
    let bytes = words.iter().flat_map(|word| word.to_le_bytes());
    String::from_utf8_lossy(&Vec::from_iter(bytes.take_while(|&byte| byte != 0))).into()
}

impl Binary {
    /// The modules that follow each other in `bytes`. `None` unless that is all there is.
    pub fn read_all(bytes: &[u8]) -> Option<Vec<Self>> {
        let words: Vec<u32> = bytes
            .as_chunks()
            .0
            .iter()
            .map(|&word| u32::from_le_bytes(word))
            .collect();
        let (mut rest, mut all) = (&words[..], Vec::<Self>::new());
        while let Some(&first) = rest.first() {
            if first == MAGIC_NUMBER {
                let header = rest.split_off(..HEADER_WORDS)?.try_into().ok()?;
                all.push(Self {
                    header,
                    instructions: Vec::new(),
                });
            } else {
                // The high half of an instruction's first word is its length.
                let operands = rest.split_off(..(first >> 16) as usize)?.get(1..)?.into();
                all.last_mut()?.instructions.push(Instruction {
                    opcode: first as u16,
                    operands,
                });
            }
        }
        Some(all).filter(|all| !all.is_empty())
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut words = self.header.to_vec();
        for Instruction { opcode, operands } in &self.instructions {
            words.push((operands.len() as u32 + 1) << 16 | u32::from(*opcode));
            words.extend(operands);
        }
        words.into_iter().flat_map(u32::to_le_bytes).collect()
    }

    pub fn parts(&self) -> impl Iterator<Item = (Op, &[u32])> {
        self.instructions.iter().map(Instruction::parts)
    }

    /// Each target of a decoration, with the rest of its operands.
    pub fn decorated(&self, wanted: u32) -> impl Iterator<Item = (Id, &[u32])> {
        self.parts().filter_map(move |parts| match parts {
            (Op::Decorate, [target, decoration, rest @ ..]) if *decoration == wanted => {
                Some((*target, rest))
            }
            _ => None,
        })
    }

    pub fn entries(&self) -> Vec<Entry> {
        let types = Types::of(self);
        let by_value = [FunctionParameterAttribute::ByVal as u32];
        let copied = self
            .decorated(Decoration::FuncParamAttr as u32)
            .filter(|(_, attribute)| *attribute == by_value);
        let copied: BTreeSet<Id> = copied.map(|(parameter, _)| parameter).collect();
        let parameter = |kind: Id, id: Id| match types.pointee(kind) {
            Some((StorageClass::Workgroup, _)) => Parameter::Local,
            Some((class, pointee)) if class == StorageClass::Function || copied.contains(&id) => {
                types
                    .size(pointee)
                    .map_or(Parameter::Object, Parameter::Value)
            }
            Some(_) => Parameter::Pointer,
            None => types.size(kind).map_or(Parameter::Object, Parameter::Value),
        };
        let (mut entries, mut indices, mut current) = (Vec::new(), HashMap::new(), None);
        for parts in self.parts() {
            match parts {
                (Op::EntryPoint, [_, function, name @ ..]) => {
                    indices.insert(*function, entries.len());
                    entries.push(Entry {
                        function: *function,
                        name: text(name),
                        parameters: Vec::new(),
                        group_size: [0; 3],
                        sub_group_size: 0,
                    });
                }
                (Op::ExecutionMode, [function, mode, values @ ..])
                    if let Some(&index) = indices.get(function) =>
                {
                    match (ExecutionMode::from_u32(*mode), values) {
                        (Some(ExecutionMode::LocalSize), &[x, y, z]) => {
                            entries[index].group_size = [x, y, z]
                        }
                        (Some(ExecutionMode::SubgroupSize), &[size]) => {
                            entries[index].sub_group_size = size
                        }
                        _ => {}
                    }
                }
                (Op::Function, [_, function, ..]) => current = indices.get(function).copied(),
                (Op::FunctionParameter, &[kind, id]) if let Some(index) = current => {
                    entries[index].parameters.push(parameter(kind, id))
                }
                _ => {}
            }
        }
        entries
    }

    pub fn linkage(&self) -> Linkage {
        let mut linkage = Linkage::default();
        for (_, attributes) in self.decorated(Decoration::LinkageAttributes as u32) {
            let is_import = attributes.last() == Some(&(LinkageType::Import as u32));
            let names = if is_import {
                &mut linkage.imports
            } else {
                &mut linkage.exports
            };
            names.insert(text(attributes));
        }
        linkage
    }

    /// One whose first value has the address of another is left out.
    pub fn variables(&self) -> Vec<Variable> {
        let types = Types::of(self);
        let symbols: HashMap<_, _> = self
            .decorated(Decoration::LinkageAttributes as u32)
            .collect();
        let for_host = edit::HOST_ACCESS
            .into_iter()
            .flat_map(|decoration| self.decorated(decoration));
        let for_host: HashMap<_, _> = for_host
            .filter_map(|(id, operands)| Some((id, operands.get(1..)?)))
            .collect();
        let alignments: HashMap<_, _> = self.decorated(Decoration::Alignment as u32).collect();
        let built_in: HashMap<_, _> = self.decorated(Decoration::BuiltIn as u32).collect();
        let variable = |parts: (Op, &[u32])| {
            let (Op::Variable, &[kind, id, _, ref first_value @ ..]) = parts else {
                return None;
            };
            let (StorageClass::CrossWorkgroup | StorageClass::UniformConstant, pointee) =
                types.pointee(kind)?
            else {
                return None;
            };
            let names: Vec<_> = [&symbols, &for_host]
                .iter()
                .filter_map(|names| Some(text(names.get(&id)?)))
                .collect();
            let is_import = symbols
                .get(&id)
                .is_some_and(|symbol| symbol.last() == Some(&(LinkageType::Import as u32)));
            if names.is_empty() || built_in.contains_key(&id) {
                return None;
            }
            let contents = if is_import {
                None
            } else {
                Some(types.contents(pointee, first_value.first().copied())?)
            };
            let alignment = alignments
                .get(&id)
                .and_then(|operands| operands.first())
                .map_or(0, |&bytes| bytes as usize);
            Some(Variable {
                id,
                names,
                alignment,
                contents,
            })
        };
        self.parts().filter_map(variable).collect()
    }
}
