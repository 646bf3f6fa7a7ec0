//! The instructions that compare one access with its bounds.

use devsan_spirv::Id;
use devsan_spirv::names::{Op, StorageClass};

use super::Emitter;
use super::unwritten::Sought;
use crate::spirv::access::Width;
use crate::spirv::plan::{Bounds, Guard, Need};
use crate::spirv::provenance::value::Variable;
use crate::{AccessKind, UNBOUNDED};

/// For a record: the number of its check, the address, and the start and the size of the object.
type Facts = [Id; 4];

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
    pub(super) fn bounds(
        &mut self,
        (bounds, check): (Bounds, usize),
        class: StorageClass,
    ) -> Option<[Id; 3]> {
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

    pub(super) fn check(
        &mut self,
        Guard {
            access,
            candidates,
            probe,
        }: &Guard,
    ) -> Option<()> {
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
        let (mut nearest, mut within) = (None::<(Id, Facts)>, None::<Facts>);
        for (&[check, start, size], (bounds, _)) in all.iter().zip(candidates) {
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
            // Work-items race to store a record, and each has its private arrays elsewhere. So those are recorded as if they began at 0.
            let is_private = matches!(bounds, Bounds::Variable { variable, .. } if variable.class == StorageClass::Function);
            let own = if is_private {
                [check, offset, zero, size]
            } else {
                [check, address, start, size]
            };
            let mut distance = zero;
            if all.len() > 1 {
                let (before, after) = (
                    out.wide(Op::ISub, &[start, address]),
                    out.wide(Op::ISub, &[offset, limit]),
                );
                let is_before = out.test(Op::ULessThan, &[address, start]);
                distance = out.wide(Op::Select, &[is_before, before, after]);
            }
            // A bad access goes by the candidate that it is nearest to.
            nearest = Some(nearest.map_or((distance, own), |(least, other)| {
                let is_nearer = out.test(Op::ULessThan, &[distance, least]);
                (
                    out.wide(Op::Select, &[is_nearer, distance, least]),
                    out.choose(is_nearer, own, other),
                )
            }));
            within = probe.map(|_| within.map_or(own, |other| out.choose(is_outside, other, own)));
        }
        self.record(is_bad, nearest?.1, width, &reporting);
        if let (Some((probe, distance)), Some([check, recorded, start, size]), Some(pattern)) =
            (*probe, within, self.plan.unwritten)
        {
            let out = &mut self.out;
            let offset = out.wide(Op::ISub, &[recorded, start]);
            // What other groups update with atomics may be stale in a cache.
            let is_atomic = access.kind == AccessKind::Atomic && class != StorageClass::Function;
            let [is_unwritten, further, width] = out.probe(
                probe,
                Sought {
                    class,
                    is_atomic,
                    pattern,
                },
                [address, width, offset, size],
            );
            let facts = [
                out.with_number(Op::IAdd, check, distance as u64),
                out.wide(Op::IAdd, &[recorded, further]),
                start,
                size,
            ];
            self.record(is_unwritten, facts, width, &reporting);
        }
        Some(())
    }

    fn record(
        &mut self,
        condition: Id,
        [check, address, start, size]: Facts,
        width: Id,
        reporting: &[Id],
    ) {
        let nothing = self.out.kind(Op::TypeVoid, &[]);
        let arguments = [self.report, condition, check, address, width, start, size];
        self.out
            .value(Op::FunctionCall, nothing, &[&arguments, reporting].concat());
    }
}
