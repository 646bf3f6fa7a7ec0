//! Writing new instructions beside those of a module.

use std::collections::HashMap;

use devsan_spirv::names::{BuiltIn, Decoration, LinkageType, MemoryAccess, Op, StorageClass};
use devsan_spirv::{Id, Instruction, spelled};

use crate::spirv::{Module, grammar};

pub struct Builder<'m> {
    module: &'m Module,
    pub next_id: Id,
    /// New instructions that are in no function, in any order of sections.
    pub globals: Vec<Instruction>,
    /// The functions so far.
    pub code: Vec<Instruction>,
    /// Each type and constant, without its id.
    known: HashMap<Instruction, Id>,
    built_in: HashMap<u32, (Id, Id)>,
    pub word: Id,
    pub truth: Id,
}

impl<'m> Builder<'m> {
    pub fn new(module: &'m Module) -> Self {
        let types = module
            .instructions()
            .iter()
            .take_while(|instruction| instruction.op() != Op::Function);
        let types = types
            .filter(|instruction| instruction.op().is_type() && instruction.op() != Op::TypeStruct);
        let known = types
            .filter_map(|kind| {
                Some((
                    Instruction::new(kind.op(), kind.operands.get(1..)?),
                    grammar::result(kind)?.0,
                ))
            })
            .collect();
        let built_in = module.binary.decorated(Decoration::BuiltIn as u32);
        let built_in = built_in
            .filter_map(|(id, which)| Some((*which.first()?, (id, module.pointee_of(id)?.1))))
            .collect();
        let (globals, code) = Default::default();
        let mut builder = Self {
            module,
            next_id: module.binary.header[3],
            globals,
            code,
            known,
            built_in,
            word: 0,
            truth: 0,
        };
        (builder.word, builder.truth) = (
            builder.kind(Op::TypeInt, &[64, 0]),
            builder.kind(Op::TypeBool, &[]),
        );
        builder
    }

    pub fn id(&mut self) -> Id {
        self.next_id = self.next_id.wrapping_add(1);
        self.next_id.wrapping_sub(1)
    }

    pub fn global(&mut self, op: Op, operands: &[u32]) {
        self.globals.push(Instruction::new(op, operands));
    }

    /// `at` is where the id goes among the operands.
    fn intern(&mut self, op: Op, operands: &[u32], at: usize) -> Id {
        let key = Instruction::new(op, operands);
        self.known.get(&key).copied().unwrap_or_else(|| {
            let id = self.id();
            self.global(op, &[&operands[..at], &[id], &operands[at..]].concat());
            self.known.insert(key, id);
            id
        })
    }

    pub fn kind(&mut self, op: Op, operands: &[u32]) -> Id {
        self.intern(op, operands, 0)
    }

    pub fn pointer_to(&mut self, class: StorageClass, pointee: Id) -> Id {
        self.kind(Op::TypePointer, &[class as u32, pointee])
    }

    pub fn number(&mut self, value: u64) -> Id {
        self.intern(
            Op::Constant,
            &[self.word, value as u32, (value >> 32) as u32],
            1,
        )
    }

    pub fn narrow_number(&mut self, value: u32) -> Id {
        let narrow = self.kind(Op::TypeInt, &[32, 0]);
        self.intern(Op::Constant, &[narrow, value], 1)
    }

    pub fn truth_itself(&mut self) -> Id {
        self.intern(Op::ConstantTrue, &[self.truth], 1)
    }

    pub fn effect(&mut self, op: Op, operands: &[u32]) {
        self.code.push(Instruction::new(op, operands));
    }

    pub fn value(&mut self, op: Op, kind: Id, operands: &[u32]) -> Id {
        let id = self.id();
        self.effect(op, &[&[kind, id], operands].concat());
        id
    }

    /// An operation that gives 64 bits.
    pub fn wide(&mut self, op: Op, operands: &[Id]) -> Id {
        self.value(op, self.word, operands)
    }

    pub fn with_number(&mut self, op: Op, left: Id, right: u64) -> Id {
        let right = self.number(right);
        self.wide(op, &[left, right])
    }

    pub fn test(&mut self, op: Op, operands: &[Id]) -> Id {
        self.value(op, self.truth, operands)
    }

    pub fn choose<const N: usize>(&mut self, condition: Id, yes: [Id; N], no: [Id; N]) -> [Id; N] {
        std::array::from_fn(|at| self.wide(Op::Select, &[condition, yes[at], no[at]]))
    }

    /// One of the module's own integers, as 64 bits.
    pub fn widened(&mut self, value: Id, size: Option<u64>) -> Id {
        if size == Some(8) {
            value
        } else {
            self.wide(Op::UConvert, &[value])
        }
    }

    fn global_pointer(&mut self, kind: Id, base: Id, offset: usize) -> Id {
        let (pointer, address) = (
            self.pointer_to(StorageClass::CrossWorkgroup, kind),
            self.with_number(Op::IAdd, base, offset as u64),
        );
        self.value(Op::ConvertUToPtr, pointer, &[address])
    }

    pub fn load(&mut self, base: Id, offset: usize) -> Id {
        let from = self.global_pointer(self.word, base, offset);
        self.wide(Op::Load, &[from, MemoryAccess::ALIGNED.bits(), 8])
    }

    /// Such stores keep their order, so that the host finds a record whole if it finds its last word.
    pub fn publish(&mut self, (base, offset): (Id, usize), (kind, size): (Id, u32), value: Id) {
        let to = self.global_pointer(kind, base, offset);
        self.effect(
            Op::Store,
            &[
                to,
                value,
                (MemoryAccess::VOLATILE | MemoryAccess::ALIGNED).bits(),
                size,
            ],
        );
    }

    /// A module may have only one variable for each.
    fn built_in(&mut self, which: BuiltIn, kind: Id) -> (Id, Id) {
        let (id, kind) = self
            .built_in
            .get(&(which as u32))
            .copied()
            .unwrap_or_else(|| {
                let (pointer, id) = (self.pointer_to(StorageClass::Input, kind), self.id());
                let name = spelled(&format!("__spirv_BuiltIn{which:?}"));
                self.global(Op::Variable, &[pointer, id, StorageClass::Input as u32]);
                self.global(Op::Name, &[&[id], &name[..]].concat());
                self.global(
                    Op::Decorate,
                    &[id, Decoration::BuiltIn as u32, which as u32],
                );
                self.global(Op::Decorate, &[id, Decoration::Constant as u32]);
                self.global(
                    Op::Decorate,
                    &[
                        &[id, Decoration::LinkageAttributes as u32],
                        &name[..],
                        &[LinkageType::Import as u32],
                    ]
                    .concat(),
                );
                self.built_in.insert(which as u32, (id, kind));
                (id, kind)
            });
        (self.value(Op::Load, kind, &[id]), kind)
    }

    pub fn sides(&mut self, which: BuiltIn) -> [Id; 3] {
        let vector = self.kind(Op::TypeVector, &[self.word, 3]);
        let (sides, _) = self.built_in(which, vector);
        [0, 1, 2].map(|axis| self.wide(Op::CompositeExtract, &[sides, axis]))
    }

    pub fn sub_group_size(&mut self) -> Id {
        let narrow = self.kind(Op::TypeInt, &[32, 0]);
        let (size, kind) = self.built_in(BuiltIn::SubgroupSize, narrow);
        self.widened(size, self.module.types.size(kind).map(|size| size as u64))
    }
}
