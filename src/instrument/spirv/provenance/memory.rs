//! What each private or local variable may hold, at any time.
//!
//! Unoptimized code keeps every pointer in one, and optimized code a copy of the structure that it was given.

use std::collections::{BTreeMap, BTreeSet};

use devsan_spirv::names::StorageClass;

use super::value::{Offset, Value, Variable, grow};

/// The first byte of some in a variable, and the one after the last.
type Bytes = (i64, i64);

const ALL: Bytes = (i64::MIN, i64::MAX);

/// The bytes that an access may touch, and whether it touches just those.
#[derive(Clone, Copy)]
pub struct Reach(Bytes, bool);

impl Reach {
    pub fn new(offset: Offset, width: Option<u64>) -> Self {
        let bytes = || {
            Some((
                offset.range()?.0,
                offset.range()?.1.checked_add_unsigned(width?)?,
            ))
        };
        bytes().map_or(Self(ALL, false), |bytes| {
            Self(bytes, matches!(offset, Offset::Exact(_)))
        })
    }
}

#[derive(Default)]
pub struct Memory {
    cells: BTreeMap<Variable, BTreeMap<Bytes, Value>>,
    /// Their addresses have gone where the analysis does not follow, so they may hold anything.
    pub escaped: BTreeSet<Variable>,
    pub has_grown: bool,
}

fn blurred(value: &Value) -> Value {
    Value {
        constant: None,
        ..value.clone()
    }
}

fn covers(outer: Bytes, inner: Bytes) -> bool {
    outer.0 <= inner.0 && inner.1 <= outer.1
}

impl Memory {
    fn overlapping(
        &self,
        variable: Variable,
        (start, end): Bytes,
    ) -> impl Iterator<Item = (Bytes, &Value)> {
        let cells = self.cells.get(&variable).into_iter().flatten();
        cells
            .filter(move |(bytes, _)| bytes.0 < end && start < bytes.1)
            .map(|(bytes, value)| (*bytes, value))
    }

    /// `None` if nothing has been stored there yet.
    pub fn load(&self, variable: Variable, Reach(wanted, is_exact): Reach) -> Option<Value> {
        let mut loaded = self.escaped.contains(&variable).then(Value::unknown);
        for (bytes, value) in self.overlapping(variable, wanted) {
            let part = match () {
                _ if is_exact && bytes == wanted => value,
                _ if covers(bytes, wanted) || covers(wanted, bytes) || !is_exact => &blurred(value),
                // Parts of two words, as in a packed structure.
                _ => &Value::unknown().joined(value),
            };
            grow(&mut loaded, part);
        }
        loaded
    }

    pub fn store(&mut self, variable: Variable, Reach(bytes, is_exact): Reach, value: &Value) {
        // Each work-item has its own private variables, and may find the address of another's in local memory.
        let private = value.variables.iter().filter(|(pointee, _)| {
            variable.class == StorageClass::Workgroup && pointee.class == StorageClass::Function
        });
        let is_foreign = private.map(|&(pointee, _)| self.escape(pointee)).count() > 0;
        let value = if is_foreign {
            &Value::unknown().joined(value)
        } else {
            value
        };
        let (cells, value) = (
            self.cells.entry(variable).or_default(),
            if is_exact { value } else { &blurred(value) },
        );
        self.has_grown |= match cells.get_mut(&bytes) {
            Some(known) => known.join(value),
            None => cells.insert(bytes, value.clone()).is_none(),
        };
    }

    /// A copy between known places keeps the members of a structure apart.
    pub fn copy(&mut self, (to, target): (Variable, Reach), (from, source): (Variable, Reach)) {
        let (Reach((start, _), true), Reach(wanted, true), false) =
            (target, source, self.escaped.contains(&from))
        else {
            self.load(from, Reach(source.0, false))
                .inspect(|value| self.store(to, Reach(target.0, false), value));
            return;
        };
        let cells = self.overlapping(from, wanted).map(|(bytes, value)| {
            let [first, end] = [bytes.0.max(wanted.0), bytes.1.min(wanted.1)]
                .map(|at| at.wrapping_sub(wanted.0).wrapping_add(start));
            let is_cut = !covers(wanted, bytes) && !covers(bytes, wanted);
            (
                Reach((first, end), covers(wanted, bytes)),
                if is_cut {
                    Value::unknown().joined(value)
                } else {
                    value.clone()
                },
            )
        });
        for (reach, value) in Vec::from_iter(cells) {
            self.store(to, reach, &value);
        }
    }

    pub fn escape(&mut self, variable: Variable) {
        self.has_grown |= self.escaped.insert(variable);
    }

    /// What an escaped variable points to has escaped too.
    pub fn spread_escapes(&mut self) {
        let values = self
            .escaped
            .iter()
            .filter_map(|variable| self.cells.get(variable))
            .flat_map(BTreeMap::values);
        for (variable, _) in Vec::from_iter(values.flat_map(|value| value.variables.clone())) {
            self.escape(variable);
        }
    }
}
