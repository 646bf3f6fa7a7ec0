//! Which accesses can be checked, against what, and what a report says of each.

use super::access::{Access, accesses, described};
use super::checks::Placer;
use super::context::Bounds;
use super::provenance::Base;
use super::syntax::{Instruction, Operand, Space, Statement};
use crate::{AccessKind, Object, Place, Site, SourceLine, intern};

/// Triton's name for all its shared memory. Its compiler alone makes the addresses in there.
const TRITON_SHARED: &str = "global_smem";

/// An access that needs a check.
pub struct Due {
    pub at: usize,
    pub access: Access,
    pub object: Object,
    pub bounds: Bounds,
    pub site: Site,
}

impl Placer<'_> {
    /// Counts the accesses of a block, and returns those that have to be checked as it runs.
    pub(super) fn due(&mut self, run: &[Statement]) -> Vec<Due> {
        let mut due = Vec::new();
        for (at, instruction) in run
            .iter()
            .enumerate()
            .filter_map(|(at, statement)| Some((at, statement.instruction()?)))
        {
            if let Some((Operand::Name(callee), _)) = instruction.call() {
                let place = self.place_of(instruction);
                self.shadows
                    .checked
                    .calls
                    .entry(callee.to_string())
                    .or_default()
                    .push(place);
            }
            if self.note_descriptor(instruction) {
                continue;
            }
            for access in accesses(instruction) {
                let space = access
                    .as_ref()
                    .map_or(instruction.space(), |access| access.space);
                if self.is_tritons_own(space) && !instruction.has("tensor") {
                    continue;
                }
                let Some((object, access)) =
                    access.and_then(|access| Some((self.object(&access)?, access)))
                else {
                    self.shadows.checked.coverage.unchecked += 1;
                    continue;
                };
                match self.shadows.provenance.base(&access.base) {
                    Base::Loaded => self.shadows.checked.coverage.unchecked += 1,
                    _ => self.shadows.checked.coverage.checked += 1,
                }
                if !self.surely_fits(&access) {
                    let (bounds, site) = (
                        self.shadows.bounds(&access.base),
                        self.site(instruction, access.kind, &access.base, access.width),
                    );
                    due.push(Due {
                        at,
                        access,
                        object,
                        bounds,
                        site,
                    });
                }
            }
        }
        due
    }

    pub(super) fn is_tritons_own(&self, space: Space) -> bool {
        space == Space::Shared && self.mentions.contains_key(TRITON_SHARED)
    }

    /// Returns whether the instruction copies a tensor whose descriptor is among the kernel's arguments.
    fn note_descriptor(&mut self, copy: &Instruction) -> bool {
        let Some((descriptor, kind)) = described(copy) else {
            return false;
        };
        let Some(argument) = self.shadows.provenance.argument_at(descriptor) else {
            return false;
        };
        let site = self.site(copy, kind, descriptor, 0);
        self.shadows.checked.described.push((argument, site));
        self.shadows.checked.coverage.checked += 1;
        true
    }

    /// `None` if the address is not known to be one of the space that the access is in.
    pub(super) fn object(&mut self, access: &Access) -> Option<Object> {
        let is_wide = access
            .base
            .register()
            .is_none_or(|register| register.bits == 64);
        let spans_arrays = self
            .shadows
            .provenance
            .value(&access.base)
            .doubts
            .spans_arrays;
        if spans_arrays || !is_wide && !access.space.is_window() {
            return None;
        }
        match self.shadows.provenance.base(&access.base) {
            Base::Varying => Some(Object::Varying),
            Base::Loaded if matches!(access.space, Space::Generic | Space::Global) => {
                Some(Object::Varying)
            }
            Base::Arguments(pointer) if matches!(access.space, Space::Generic | Space::Global) => {
                Some(Object::Buffer(intern(
                    &mut self.shadows.checked.pointers,
                    pointer,
                )))
            }
            Base::Array {
                array, is_generic, ..
            } => {
                let is_its_space = match array.space.is_window() {
                    true => {
                        access.space
                            == if is_generic {
                                Space::Generic
                            } else {
                                array.space
                            }
                    }
                    false => !access.space.is_window(),
                };
                is_its_space.then(|| match (array.space, array.size) {
                    (Space::Shared, None) => Object::DynamicShared,
                    (Space::Shared, Some(_)) => Object::Shared(array.symbol.to_string()),
                    (Space::Local, _) => Object::Local,
                    _ => Object::Variable(array.symbol.to_string()),
                })
            }
            _ => None,
        }
    }

    pub(super) fn surely_fits(&self, access: &Access) -> bool {
        let Base::Array {
            array,
            offset: Some(offset),
            ..
        } = self.shadows.provenance.base(&access.base)
        else {
            return false;
        };
        array
            .size
            .filter(|_| access.pitch.is_none())
            .is_some_and(|size| {
                (offset.wrapping_add(access.offset) as u64) < crate::limit(size, access.width)
            })
    }

    pub(super) fn site(
        &self,
        instruction: &Instruction,
        kind: AccessKind,
        base: &Operand,
        width: u64,
    ) -> Site {
        Site {
            offset: 0,
            width,
            kind,
            doubts: self.shadows.provenance.value(base).doubts,
            place: self.place_of(instruction),
        }
    }

    fn place_of(&self, instruction: &Instruction) -> Place {
        let locations = std::iter::successors(instruction.location.as_deref(), |location| {
            location.inlined_at.as_deref()
        });
        let source = locations
            .filter(|location| location.line > 0)
            .filter_map(|location| {
                Some(SourceLine {
                    function: String::new(),
                    file: self.files.get(&location.file)?.to_string(),
                    line: location.line,
                })
            });
        Place {
            function: self.function.into(),
            code_line: instruction.line,
            source: source.collect(),
        }
    }
}
