//! How a module's types and constants lie in memory, by the rules of OpenCL C.

use std::collections::{BTreeSet, HashMap};

use spirv::{Decoration, Op, StorageClass};

use super::{Binary, Id};

/// No variable is larger than a GPU's memory, and a damaged module must not take all of the host's.
const LARGEST: usize = 1 << 32;

pub struct Types {
    types: HashMap<Id, Type>,
    constants: HashMap<Id, (Op, Vec<u32>)>,
}

#[derive(Clone)]
struct Type {
    size: usize,
    alignment: usize,
    shape: Shape,
}

#[derive(Clone)]
enum Shape {
    Scalar,
    Pointer(StorageClass, Id),
    /// An array or a vector, of this type.
    Repeated(Id),
    /// The offset and the type of each member.
    Members(Vec<(usize, Id)>),
}

impl Type {
    fn aligned(size: usize, shape: Shape) -> Self {
        Self {
            size,
            alignment: size.max(1),
            shape,
        }
    }
}

impl Types {
    pub fn of(binary: &Binary) -> Self {
        let packed: BTreeSet<Id> = binary
            .decorated(Decoration::CPacked as u32)
            .map(|(id, _)| id)
            .collect();
        let mut all = Self {
            types: HashMap::new(),
            constants: HashMap::new(),
        };
        for (op, operands) in binary.parts().take_while(|(op, _)| *op != Op::Function) {
            match operands {
                [id, rest @ ..]
                    if let Some(defined) = all.define(op, rest, packed.contains(id)) =>
                {
                    _ = all.types.insert(*id, defined)
                }
                [_, id, value @ ..] if op.is_constant() || op == Op::Undef => {
                    _ = all.constants.insert(*id, (op, value.into()))
                }
                _ => {}
            }
        }
        all
    }

    fn define(&self, op: Op, operands: &[u32], is_packed: bool) -> Option<Type> {
        let pointer = |class, pointee| {
            Some(Type::aligned(
                size_of::<u64>(),
                Shape::Pointer(StorageClass::from_u32(class)?, pointee),
            ))
        };
        let defined = match (op, operands) {
            (Op::TypeBool, _) => Type::aligned(1, Shape::Scalar),
            (Op::TypeEvent, _) => Type::aligned(size_of::<u64>(), Shape::Scalar),
            (Op::TypeInt | Op::TypeFloat, &[bits, ..]) => Type::aligned(
                (bits as usize).div_ceil(8).next_power_of_two(),
                Shape::Scalar,
            ),
            (Op::TypePointer, &[class, pointee]) => pointer(class, pointee)?,
            (Op::TypeForwardPointer | Op::TypeUntypedPointerKHR, &[class]) => pointer(class, 0)?,
            (Op::TypeVector, &[element, count]) => Type::aligned(
                self.size(element)?
                    .checked_mul((count as usize).next_power_of_two())?,
                Shape::Repeated(element),
            ),
            (Op::TypeArray, &[element, length]) => {
                let ((Op::Constant | Op::SpecConstant, &[length, ..]), of) =
                    (self.constant(length)?, self.types.get(&element)?)
                else {
                    return None;
                };
                Type {
                    size: of.size * length as usize,
                    alignment: of.alignment,
                    shape: Shape::Repeated(element),
                }
            }
            (Op::TypeStruct, members) => {
                let (mut size, mut alignment, mut placed) = (0_usize, 1, Vec::new());
                for &id in members {
                    let member = self.types.get(&id)?;
                    let own = if is_packed { 1 } else { member.alignment };
                    let offset = size.next_multiple_of(own);
                    placed.push((offset, id));
                    (size, alignment) = (offset + member.size, alignment.max(own));
                }
                Type {
                    size: size.next_multiple_of(alignment),
                    alignment,
                    shape: Shape::Members(placed),
                }
            }
            _ => return None,
        };
        Some(defined).filter(|defined| defined.size < LARGEST)
    }

    pub fn size(&self, id: Id) -> Option<usize> {
        Some(self.types.get(&id)?.size)
    }

    fn constant(&self, id: Id) -> Option<(Op, &[u32])> {
        self.constants
            .get(&id)
            .map(|(op, operands)| (*op, &operands[..]))
    }

    /// The type of an array's or a vector's elements.
    pub fn element(&self, id: Id) -> Option<Id> {
        match self.types.get(&id)?.shape {
            Shape::Repeated(element) => Some(element),
            _ => None,
        }
    }

    /// The offset and the type of a structure's member.
    pub fn member(&self, id: Id, index: usize) -> Option<(usize, Id)> {
        match &self.types.get(&id)?.shape {
            Shape::Members(members) => members.get(index).copied(),
            _ => None,
        }
    }

    pub fn pointee(&self, id: Id) -> Option<(StorageClass, Id)> {
        match self.types.get(&id)?.shape {
            Shape::Pointer(class, pointee) => Some((class, pointee)),
            _ => None,
        }
    }

    /// The bytes of a variable of this type. `None` if only a linker could tell.
    pub fn contents(&self, kind: Id, value: Option<Id>) -> Option<Vec<u8>> {
        let mut bytes = vec![0; self.size(kind)?];
        value.map_or(Some(()), |value| self.write(kind, value, &mut bytes))?;
        Some(bytes)
    }

    fn write(&self, kind: Id, value: Id, out: &mut [u8]) -> Option<()> {
        let (kind, (op, operands)) = (self.types.get(&kind)?, self.constant(value)?);
        match op {
            Op::ConstantNull | Op::Undef | Op::ConstantFalse | Op::SpecConstantFalse => {}
            Op::ConstantTrue | Op::SpecConstantTrue => *out.first_mut()? = 1,
            Op::Constant | Op::SpecConstant => {
                let bytes = operands.iter().flat_map(|word| word.to_le_bytes());
                out.iter_mut()
                    .zip(bytes)
                    .take(kind.size)
                    .for_each(|(place, byte)| *place = byte);
            }
            Op::ConstantComposite | Op::SpecConstantComposite => {
                for (index, &part) in operands.iter().enumerate() {
                    let (offset, member) = match &kind.shape {
                        Shape::Repeated(element) => (index * self.size(*element)?, *element),
                        Shape::Members(members) => *members.get(index)?,
                        Shape::Scalar | Shape::Pointer(..) => return None,
                    };
                    self.write(member, part, out.get_mut(offset..)?)?;
                }
            }
            _ => return None,
        }
        Some(())
    }
}
