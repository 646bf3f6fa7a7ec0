//! The instructions that touch memory.

use devsan_spirv::names::{Op, StorageClass};
use devsan_spirv::{Id, Instruction};

use super::Module;
use crate::AccessKind::{self, Atomic, Read, Write};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Access {
    pub pointer: Id,
    pub kind: AccessKind,
    pub width: Width,
    /// It begins so many units after the pointer, and a unit has so many bytes.
    pub index: Option<(Id, u64)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Width {
    Fixed(u64),
    /// `count` units, whose starts are `stride` units apart.
    Counted {
        count: Id,
        unit: u64,
        stride: Option<Id>,
    },
    /// So many bytes for each work-item of the sub-group.
    SubGroup(u64),
    Unknown,
}

impl Module {
    pub(super) fn accesses(&self, instruction: &Instruction) -> Vec<Access> {
        let unit = |pointer| self.width_of(self.pointee_of(pointer)?.1);
        let access = |pointer, kind, width: Option<Width>| Access {
            pointer,
            kind,
            width: width.unwrap_or(Width::Unknown),
            index: None,
        };
        let plain = |pointer, kind| access(pointer, kind, unit(pointer).map(Width::Fixed));
        let counted = |count, unit, stride| Width::Counted {
            count,
            unit,
            stride,
        };
        match instruction.parts() {
            (Op::Load | Op::AtomicLoad, &[_, _, from, ..]) => vec![plain(from, Read)],
            (Op::Store | Op::AtomicStore | Op::AtomicFlagClear, &[to, ..]) => {
                vec![plain(to, Write)]
            }
            (op, &[_, _, pointer, ..]) if is_update(op) => vec![plain(pointer, Atomic)],
            (Op::CopyMemory, &[to, from, ..]) => vec![plain(to, Write), plain(from, Read)],
            (Op::CopyMemorySized, &[to, from, count, ..]) => {
                let width = Some(counted(count, 1, None));
                vec![access(to, Write, width), access(from, Read, width)]
            }
            (Op::GroupAsyncCopy, &[_, _, _, to, from, count, stride, ..]) => {
                let width = |pointer| {
                    let (class, element) = self.pointee_of(pointer)?;
                    Some(counted(
                        count,
                        self.types.size(element)? as u64,
                        (class != StorageClass::Workgroup).then_some(stride),
                    ))
                };
                vec![
                    access(to, Write, width(to)),
                    access(from, Read, width(from)),
                ]
            }
            (Op::SubgroupBlockReadINTEL, &[kind, _, from]) => {
                vec![access(from, Read, self.width_of(kind).map(Width::SubGroup))]
            }
            (Op::SubgroupBlockWriteINTEL, &[to, data]) => vec![access(
                to,
                Write,
                self.size_of_value(data).map(Width::SubGroup),
            )],
            (Op::CooperativeMatrixLoadKHR | Op::MaskedGatherINTEL, &[_, _, from, ..]) => {
                vec![access(from, Read, None)]
            }
            (Op::CooperativeMatrixStoreKHR, &[to, ..]) | (Op::MaskedScatterINTEL, &[_, to, ..]) => {
                vec![access(to, Write, None)]
            }
            (Op::ExtInst, &[_, _, _, number, ref operands @ ..]) => {
                Vec::from_iter(match (number, operands) {
                    // The math functions with a second result.
                    (30 | 31 | 36 | 45 | 52 | 58, &[.., to]) => Some(plain(to, Write)),
                    _ => self.vector_access(number, operands),
                })
            }
            _ => Vec::new(),
        }
    }

    /// OpenCL's `vloadn`, `vstoren` and their forms for halves.
    fn vector_access(&self, number: u32, operands: &[u32]) -> Option<Access> {
        let (kind, index, pointer, count) = match (number, operands) {
            (171 | 174 | 179, &[index, from, count]) => (Read, index, from, count),
            (173, &[index, from]) => (Read, index, from, 1),
            (172 | 175..=178 | 180 | 181, &[data, index, to, ..]) => {
                match self.definition(self.type_of(data)?)? {
                    (Op::TypeVector, &[_, _, count]) => (Write, index, to, count),
                    _ => (Write, index, to, 1),
                }
            }
            _ => return None,
        };
        let (element, count) = (
            self.types.size(self.pointee_of(pointer)?.1)? as u64,
            u64::from(count),
        );
        let is_aligned = number >= 179;
        let step = element
            * if is_aligned {
                count.next_power_of_two()
            } else {
                count
            };
        Some(Access {
            pointer,
            kind,
            width: Width::Fixed(element * count),
            index: Some((index, step)),
        })
    }
}

fn is_update(op: Op) -> bool {
    (Op::AtomicExchange as u32..=Op::AtomicXor as u32).contains(&(op as u32))
        || matches!(
            op,
            Op::AtomicFlagTestAndSet | Op::AtomicFMinEXT | Op::AtomicFMaxEXT | Op::AtomicFAddEXT
        )
}
