//! The ways in which a correct kernel may have made an address that leaves its object.

use std::collections::HashMap;

use super::flow::{Flow, keeps_distance};
use super::provenance::{Base, Provenance};
use super::syntax::{Instruction, Operand, Register, Space};
use crate::{Checked, Doubts, Object};

impl Provenance {
    /// As [`Doubts::added_arguments`] has them. A called function may be given any of its kernel's.
    fn arguments_read_by(&self, load: &Instruction) -> u64 {
        match (load.mnemonic(), load.operands.get(1)) {
            ("ld", Some(Operand::Address(from, _)))
                if let Base::Parameter { index, .. } = self.base(from) =>
            {
                if self.is_kernel {
                    Doubts::bit_of_argument(index)
                } else {
                    u64::MAX
                }
            }
            _ => 0,
        }
    }

    pub(super) fn doubts(&self, instruction: &Instruction, result: &Register) -> Doubts {
        let sources = &instruction.operands[1..];
        let of_all = |sources: &[Operand]| {
            sources.iter().fold(Doubts::default(), |all, source| {
                all.or(self.value(source).doubts)
            })
        };
        let inherited = match keeps_distance(instruction) {
            true => of_all(sources),
            false if instruction.mnemonic() == "mad" => {
                of_all(sources.last().map_or(&[], std::slice::from_ref))
            }
            false => Doubts::default(),
        };
        let difference = match Flow::of(instruction) {
            Flow::Difference(a, b) => Some([a, b].map(|operand| self.base(operand))),
            _ => None,
        };
        let is_loaded = ["ld", "ldu", "atom"].contains(&instruction.mnemonic())
            && self.argument(instruction, 0).is_none();
        let is_returned = is_loaded && instruction.space() == Space::Param;
        let is_address =
            |source| matches!(self.base(source), base if base.may_point() || base == Base::Loaded);
        inherited.or(Doubts {
            may_be_distance: result.bits == 64
                && (is_loaded || difference.as_ref().is_some_and(|both| both.iter().all(Base::may_point))),
            added_arguments: self.arguments_read_by(instruction),
            is_realigned: instruction.mnemonic() == "and" && sources.iter().any(is_address)
                || is_returned && result.bits == 64,
            spans_arrays: matches!(&difference, Some([Base::Array { array: a, .. }, Base::Array { array: b, .. }]) if a != b),
        })
    }
}

/// A call, with the doubts about all that it passes.
pub struct Passed {
    pub caller: String,
    pub callee: String,
    pub doubts: Doubts,
}

/// A function has only the bounds of its arguments, so its accesses get their doubts afterwards. The calls of a
/// function come before the calls to it.
pub fn hand_down(calls: Vec<Passed>, checked: &mut Checked) {
    let mut inherited = HashMap::<String, Doubts>::new();
    for Passed {
        caller,
        callee,
        doubts,
    } in calls.into_iter().rev()
    {
        let doubts = doubts.or(inherited.get(&caller).copied().unwrap_or_default());
        let known = inherited.entry(callee).or_default();
        *known = known.or(doubts);
    }
    let checks = checked
        .checks
        .iter_mut()
        .filter(|check| check.object == Object::Varying);
    for site in checks.flat_map(|check| &mut check.sites) {
        site.doubts = site.doubts.or(inherited
            .get(&site.place.function)
            .copied()
            .unwrap_or_default());
    }
}
