//! What an instruction that touches no memory makes of the values that it is given.

use std::borrow::Cow;

use devsan_spirv::names::Op;
use devsan_spirv::{Id, Instruction};

use super::Provenance;
use super::value::{FrameId, Offset, Value, grow};
use crate::Doubts;

/// Whether its result is its first operand, as another type.
pub fn is_cast(op: Op) -> bool {
    matches!(
        op,
        Op::Bitcast
            | Op::CopyObject
            | Op::PtrCastToGeneric
            | Op::GenericCastToPtr
            | Op::GenericCastToPtrExplicit
            | Op::PtrCastToCrossWorkgroupALTERA
            | Op::CrossWorkgroupCastToPtrALTERA
    )
}

pub fn is_chain(op: Op) -> bool {
    matches!(
        op,
        Op::AccessChain | Op::InBoundsAccessChain | Op::PtrAccessChain | Op::InBoundsPtrAccessChain
    )
}

impl Provenance<'_> {
    /// `None` if it needs a value that is not there yet.
    pub(super) fn evaluate(&self, frame: FrameId, instruction: &Instruction) -> Option<Value> {
        let get = |id| self.value(frame, id).map(Cow::into_owned);
        let any_of = |ids: &mut dyn Iterator<Item = &Id>| {
            let mut all = None;
            ids.filter_map(|&id| self.value(frame, id))
                .for_each(|value| _ = grow(&mut all, &value));
            all
        };
        let (op, &[_, id, ref operands @ ..]) = instruction.parts() else {
            return Some(Value::number(Doubts::default()));
        };
        // Nothing wraps around in this range, whatever the width.
        let folded = |constant: Option<i64>| {
            constant.filter(|&constant| {
                i32::try_from(constant).is_ok() && self.module.size_of_value(id) >= Some(4)
            })
        };
        Some(match (op, operands) {
            (_, &[pointer, ref indices @ ..]) if is_chain(op) => {
                self.chain(frame, op, pointer, indices)?
            }
            (_, &[from, ..]) if is_cast(op) => get(from)?,
            (Op::ConvertPtrToU | Op::ConvertUToPtr | Op::ExpectKHR, &[from, ..]) => get(from)?,
            (Op::UConvert | Op::SConvert, &[from]) => {
                let from = get(from)?;
                Value {
                    constant: folded(
                        from.constant
                            .filter(|&constant| (0..128).contains(&constant)),
                    ),
                    ..Value::number(from.doubts)
                }
            }
            (Op::Phi, _) => any_of(&mut operands.iter().step_by(2))?,
            (Op::Select, [_, either @ ..]) => any_of(&mut either.iter())?,
            (Op::CompositeExtract | Op::VectorExtractDynamic, &[whole, ..]) => Value {
                constant: None,
                ..get(whole)?
            },
            (Op::CompositeInsert | Op::VectorInsertDynamic | Op::VectorShuffle, [_, _, ..]) => {
                Value {
                    constant: None,
                    ..any_of(&mut operands[..2].iter())?
                }
            }
            (Op::CompositeConstruct, _) => Value {
                constant: None,
                ..any_of(&mut operands.iter())?
            },
            (Op::SNegate, &[only]) => Value::constant(0).minus(get(only)?),
            (
                Op::IAdd
                | Op::ISub
                | Op::PtrDiff
                | Op::IMul
                | Op::ShiftLeftLogical
                | Op::ShiftRightArithmetic
                | Op::ShiftRightLogical
                | Op::SDiv
                | Op::UDiv
                | Op::BitwiseAnd
                | Op::BitwiseOr
                | Op::BitwiseXor,
                &[left, right],
            ) => {
                let (left, right) = (get(left)?, get(right)?);
                let constant =
                    left.constant
                        .zip(right.constant)
                        .and_then(|(left, right)| match op {
                            Op::IAdd => left.checked_add(right),
                            Op::ISub => left.checked_sub(right),
                            Op::IMul => left.checked_mul(right),
                            _ => None,
                        });
                folded(constant).map_or_else(|| combined(op, left, right), Value::constant)
            }
            _ => Value::number(Doubts::default()),
        })
    }

    fn chain(&self, frame: FrameId, op: Op, pointer: Id, indices: &[Id]) -> Option<Value> {
        let types = &self.module.types;
        let base = self.value(frame, pointer)?.into_owned();
        let (mut offset, mut doubts) = (Offset::Exact(0), Doubts::default());
        let mut kind = self.module.pointee_of(pointer).map(|(_, pointee)| pointee);
        let has_element = matches!(op, Op::PtrAccessChain | Op::InBoundsPtrAccessChain);
        for (position, &index) in indices.iter().enumerate() {
            let index = self.value(frame, index)?;
            let scaled = |element| {
                Some(Offset::Exact(
                    index.constant?.checked_mul(types.size(element)? as i64)?,
                ))
            };
            let descend = |outer| match types.element(outer) {
                _ if has_element && position == 0 => {
                    Some((scaled(outer).unwrap_or(Offset::Any), outer))
                }
                Some(element) => {
                    let last = types.size(outer)?.checked_sub(types.size(element)?);
                    Some((
                        scaled(element)
                            .or(last.map(|last| Offset::Between(0, last as i64)))
                            .unwrap_or(Offset::Any),
                        element,
                    ))
                }
                None => types
                    .member(outer, index.constant? as usize)
                    .map(|(at, member)| (Offset::Exact(at as i64), member)),
            };
            let step = kind.and_then(descend);
            (offset, kind) = (
                offset.plus(step.map_or(Offset::Any, |step| step.0)),
                step.map(|step| step.1),
            );
            doubts = doubts.or(index.doubts);
            doubts.may_be_distance |= index.is_pointer && index.has_origin();
        }
        // A whole address may be added to a null pointer.
        let is_unknown = base.is_unknown || !base.has_origin() && offset.range().is_none();
        Some(Value { is_unknown, ..base }.moved(offset, doubts))
    }
}

fn combined(op: Op, left: Value, right: Value) -> Value {
    match (op, left.constant, right.constant) {
        (Op::IAdd, ..) | (Op::BitwiseOr, _, Some(0..256)) => left.plus(Value {
            constant: right.constant.filter(|_| op == Op::IAdd),
            ..right
        }),
        (Op::ISub | Op::PtrDiff, ..) => left.minus(right),
        (Op::BitwiseAnd, _, Some(-4096..0)) => {
            let is_realigned =
                left.has_origin() && (left.is_pointer || left.is_unknown || !left.is_number);
            left.moved(
                Offset::Any,
                Doubts {
                    is_realigned,
                    ..Doubts::default()
                },
            )
        }
        // An address may come out of this with other low bits.
        (Op::BitwiseAnd | Op::BitwiseOr | Op::BitwiseXor, None, None)
            if left.is_pointer && left.has_origin() || right.is_pointer && right.has_origin() =>
        {
            Value::unknown()
        }
        // A distance stays one when it is counted in other units.
        (Op::BitwiseAnd | Op::BitwiseOr | Op::BitwiseXor, ..) | (_, None, None) => {
            Value::number(Doubts::default())
        }
        _ => Value::number(left.doubts.or(right.doubts)),
    }
}
