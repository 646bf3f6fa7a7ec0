//! The instructions that compare one access with its bounds.

use devsan_spirv::Id;
use devsan_spirv::names::{Op, StorageClass};

use super::Emitter;
use crate::UNBOUNDED;
use crate::spirv::access::Width;
use crate::spirv::plan::{Bounds, Guard, Need};
use crate::spirv::provenance::value::Variable;

impl Emitter<'_> {
    /// The address of a pointer of type `kind`, as one of `class` would have it. A GPU marks local and private addresses
    /// when it makes them generic.
    fn address(&mut self, mut pointer: Id, kind: Id, class: StorageClass) -> Option<Id> {
        let (own, pointee) = self.module.types.pointee(kind)?;
        if own != class && class == StorageClass::Generic && own != StorageClass::UniformConstant {
            let generic = self.out.pointer_to(class, pointee);
            pointer = self.out.value(Op::PtrCastToGeneric, generic, &[pointer]);
        }
        Some(self.out.wide(Op::ConvertPtrToU, &[pointer]))
    }

    pub(super) fn look_up(&mut self, base: Id) -> Option<[Id; 3]> {
        let directory = self.given(*self.function.bases.get(&base)?)?;
        let address = self.out.wide(Op::ConvertPtrToU, &[self.renamed(base)]);
        let [start, size] = self.out.look_up(self.search, directory, address);
        self.function.found.extend(
            self.function
                .renamed
                .contains_key(&base)
                .then_some((base, [address, start, size])),
        );
        Some([address, start, size])
    }

    fn integer(&mut self, id: Id) -> Id {
        self.out
            .widened(self.renamed(id), self.module.size_of_value(id))
    }

    fn width(&mut self, width: Width) -> Option<Id> {
        let (count, unit) = match width {
            Width::Fixed(bytes) => return Some(self.out.number(bytes)),
            Width::Unknown => return None,
            Width::SubGroup(unit) => (self.out.sub_group_size(), unit),
            Width::Counted {
                count,
                unit,
                stride: None,
            } => (self.integer(count), unit),
            Width::Counted {
                count,
                unit,
                stride: Some(stride),
            } => {
                let (count, stride, out) =
                    (self.integer(count), self.integer(stride), &mut self.out);
                let (gaps, zero) = (out.with_number(Op::ISub, count, 1), out.number(0));
                let last = out.wide(Op::IMul, &[gaps, stride]);
                let (all, is_empty) = (
                    out.with_number(Op::IAdd, last, 1),
                    out.test(Op::IEqual, &[count, zero]),
                );
                (out.wide(Op::Select, &[is_empty, zero, all]), unit)
            }
        };
        Some(self.out.with_number(Op::IMul, count, unit))
    }

    /// The number of a candidate's check, and its start and size.
    fn bounds(&mut self, (bounds, check): (Bounds, usize), class: StorageClass) -> Option<[Id; 3]> {
        let mut start_of = |variable: Variable| {
            self.address(
                self.given(Need::Address(variable))?,
                self.module.type_of(variable.id)?,
                class,
            )
        };
        let (start, size) = match bounds {
            Bounds::Buffer { start, size } => (self.given(start)?, self.given(size)?),
            Bounds::Variable { variable, size } => (start_of(variable)?, self.out.number(size)),
            Bounds::Local { variable, size } => (start_of(variable)?, self.given(size)?),
            Bounds::Listed {
                base,
                may_be_unlisted,
                ..
            } => {
                let [address, start, mut size] = self
                    .function
                    .found
                    .get(&base)
                    .copied()
                    .or_else(|| self.look_up(base))?;
                let out = &mut self.out;
                let [zero, unbounded, at_start, within] =
                    [0, UNBOUNDED, check as u64, check as u64 + 1].map(|value| out.number(value));
                if may_be_unlisted {
                    let is_unlisted = out.test(Op::IEqual, &[start, zero]);
                    size = out.wide(Op::Select, &[is_unlisted, unbounded, size]);
                }
                let is_at_start = out.test(Op::IEqual, &[address, start]);
                return Some([
                    out.wide(Op::Select, &[is_at_start, at_start, within]),
                    start,
                    size,
                ]);
            }
        };
        Some([self.out.number(check as u64), start, size])
    }

    pub(super) fn check(&mut self, Guard { access, candidates }: &Guard) -> Option<()> {
        let (kind, (class, _)) = (
            self.module.type_of(access.pointer)?,
            self.module.pointee_of(access.pointer)?,
        );
        let (mut address, width) = (
            self.address(self.renamed(access.pointer), kind, class)?,
            self.width(access.width)?,
        );
        if let Some((index, unit)) = access.index {
            let index = self.integer(index);
            let offset = self.out.with_number(Op::IMul, index, unit);
            address = self.out.wide(Op::IAdd, &[address, offset]);
        }
        let all = candidates
            .iter()
            .map(|&candidate| self.bounds(candidate, class))
            .collect::<Option<Vec<_>>>()?;
        let reporting = self
            .plan
            .reporting
            .iter()
            .map(|&need| self.given(need))
            .collect::<Option<Vec<_>>>()?;
        let (zero, out) = (self.out.number(0), &mut self.out);
        let mut is_bad = out.test(Op::INotEqual, &[width, zero]);
        // The record goes by the candidate that the address is nearest to.
        let mut nearest: Option<[Id; 4]> = None;
        for &[check, start, size] in &all {
            let (offset, slack) = (
                out.wide(Op::ISub, &[address, start]),
                out.with_number(Op::ISub, width, 1),
            );
            let (room, has_room) = (
                out.wide(Op::ISub, &[size, slack]),
                out.test(Op::UGreaterThan, &[size, slack]),
            );
            let limit = out.wide(Op::Select, &[has_room, room, zero]);
            let is_outside = out.test(Op::UGreaterThanEqual, &[offset, limit]);
            is_bad = out.test(Op::LogicalAnd, &[is_bad, is_outside]);
            let mut own = [check, start, size, zero];
            if all.len() > 1 {
                let (before, after) = (
                    out.wide(Op::ISub, &[start, address]),
                    out.wide(Op::ISub, &[offset, limit]),
                );
                let is_before = out.test(Op::ULessThan, &[address, start]);
                own[3] = out.wide(Op::Select, &[is_before, before, after]);
            }
            nearest = Some(nearest.map_or(own, |other| {
                let is_nearer = out.test(Op::ULessThan, &[own[3], other[3]]);
                std::array::from_fn(|at| out.wide(Op::Select, &[is_nearer, own[at], other[at]]))
            }));
        }
        let ([check, start, size, _], nothing) = (nearest?, out.kind(Op::TypeVoid, &[]));
        out.value(
            Op::FunctionCall,
            nothing,
            &[
                &[self.report, is_bad, check, address, width, start, size],
                &reporting[..],
            ]
            .concat(),
        );
        Some(())
    }
}
