//! Which records are bugs, and how many bugs they are.
//!
//! A correct kernel may leave the buffer that its pointer is in: by an end pointer, by one with a bias, or by the
//! distance to another buffer. Each of those ends up in another buffer, so an access that lands in none is a bug.

use std::sync::atomic::Ordering::Relaxed;

use devsan_instrument::{AccessKind, Doubts, Form, Object, Record, Site, Violation};
use devsan_shadow::{
    BadAccess, BufferRef, Effect, Extent, Finding, Occupant, Origin, Problem, ScopeId, Span,
    Target, Terms,
};

use super::bounds::{Bound, NOT_NULL};
use super::log::Evidence;
use super::strays::{NULL_PAGES, Stray};
use super::{CheckedLaunch, MOST_EXCUSES};
use crate::checker::Checker;
use crate::sys;

/// What every runtime aligns a buffer to, and every framework an array.
const ALIGNMENT: u64 = 256;

/// As an index or a pointer, the pattern of unwritten memory leads further than this. Such an access is part of the read that gave it.
const WILD: u64 = 1 << 30;

/// One bug of one launch.
pub(in crate::checker) struct Verdict {
    pub(super) finding: Finding,
    pub(super) scope: Option<ScopeId>,
    /// The blocks whose canaries it may have changed.
    pub(super) damaged: Vec<BufferRef>,
    /// It has touched an address that may have no memory.
    pub(super) may_fault: bool,
}

/// A violation that has no excuse.
struct Offence {
    access: BadAccess,
    address: u64,
    bound: Bound,
}

impl Offence {
    fn start(&self) -> u64 {
        self.address.wrapping_sub(self.access.offset as u64)
    }

    fn span(&self) -> Span {
        Span::new(self.address, self.access.width)
    }

    /// How far it is from its target.
    fn distance(&self) -> u64 {
        Span::new(self.start(), self.access.size).distance(self.address)
    }

    /// An update is a read and a write, and unrolling makes many of either.
    fn is_part_of(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.access, &other.access);
        let is_same_line = ours.source == theirs.source;
        let is_same_object = self.start() == other.start() && ours.target == theirs.target;
        let is_update = ours.effect == Effect::Read
            && is_same_object
            && (self.address == other.address || is_same_line && !ours.source.is_empty());
        is_update && theirs.effect != Effect::Read || is_same_line && ours.kind() == theirs.kind()
    }
}

/// For an object that is no buffer.
pub(super) fn target_of(object: &Object) -> Target {
    match object {
        Object::Variable(symbol) => Target::Variable(symbol.clone()),
        Object::Shared(symbol) => Target::Shared(symbol.clone()),
        Object::DynamicShared => Target::DynamicShared,
        Object::Local => Target::Local,
        Object::Buffer(_) | Object::Listed { .. } | Object::Varying => Target::Array,
    }
}

impl CheckedLaunch {
    /// Where the bounds of a record are among the launch's.
    pub(super) fn slot_of(&self, object: &Object, record: &Record) -> Option<usize> {
        match *object {
            Object::Buffer(pointer) => Some(pointer),
            // A searched buffer comes last, and has the most excuses.
            Object::Varying => self
                .bounds
                .iter()
                .rposition(|bound| bound.span() == Some(Span::new(record.start, record.size))),
            _ => None,
        }
    }

    /// An access to `span` through `bound`, by no thread in particular.
    pub(super) fn describe(&self, site: &Site, span: Span, bound: &Bound) -> BadAccess {
        let (target, argument, object) = match *bound {
            Bound::Buffer(argument, Extent { described, .. }) => {
                let target = if described.phase.is_live() {
                    Target::Buffer
                } else {
                    Target::FreedBuffer
                };
                (target, argument, described.span)
            }
            Bound::Null(argument) => (Target::Null, Some(argument), Span::default()),
            Bound::Stray(argument, _) => (Target::Null, argument, Span::default()),
            Bound::None => (Target::Array, None, Span::default()),
        };
        let checked = &self.kernel.loaded.checked;
        BadAccess {
            kernel: self.kernel.loaded.symbol.clone(),
            source: self.kernel.source_of(site),
            effect: match site.kind {
                AccessKind::Read => Effect::Read,
                AccessKind::Write => Effect::Write,
                AccessKind::Atomic => Effect::Atomic,
            },
            is_unwritten: false,
            width: span.len,
            target,
            offset: span.start.wrapping_sub(object.start) as i64,
            size: object.len,
            position: None,
            shape: self.shape,
            argument: argument.map(|argument| (argument.index, self.kernel.params().len())),
            argument_name: argument
                .and_then(|argument| checked.names.get(&argument.index).cloned()),
            terms: match checked.form {
                Form::Ptx => Terms::Cuda,
                Form::Spirv => Terms::OpenCl,
            },
            victim: None,
            fault: None,
        }
    }

    /// The addresses that one of the arguments in `added` leads to from `pointer`, as a count of bytes or of elements.
    fn reached_by_arguments(
        &self,
        (pointer, added): (u64, u64),
        is_address: impl Fn(u64) -> bool,
    ) -> impl Iterator<Item = u64> {
        let arguments = self.arguments().enumerate();
        let arguments =
            arguments.filter(move |&(index, _)| added & Doubts::bit_of_argument(index) != 0);
        let numbers = arguments.flat_map(move |(_, bytes)| offsets_in(bytes, &is_address));
        numbers.flat_map(move |number| {
            (0..5).map(move |shift| pointer.wrapping_add_signed(number << shift))
        })
    }
}

/// The integers that an argument may hold. An address is none, or each half would excuse a bug in some runs.
fn offsets_in(argument: &[u8], is_address: impl Fn(u64) -> bool) -> Vec<i64> {
    let mut offsets = Vec::new();
    for word in argument.chunks(size_of::<u64>()) {
        let wide = word.try_into().map(u64::from_ne_bytes).ok();
        if !wide.is_some_and(&is_address) {
            let (halves, _) = word.as_chunks();
            offsets.extend(
                halves
                    .iter()
                    .map(|&half| i64::from(i32::from_ne_bytes(half))),
            );
            offsets.extend(wide.map(u64::cast_signed));
        }
    }
    offsets
}

/// Whether an unknown buffer could begin at `start` and reach `address`, beside the block that is the pointer's `own`.
fn could_be_buffer(start: u64, address: u64, own: Span) -> bool {
    start <= address
        && start.is_multiple_of(ALIGNMENT)
        && own
            .intersection(Span::new(start, address - start + 1))
            .is_none()
}

impl Checker {
    /// What a correct kernel could have meant by an address.
    fn occupant_of(&self, launch: &CheckedLaunch, address: u64) -> Occupant {
        let known = self.state().shadow.occupant(address, launch.displaced);
        match known {
            Occupant::Unknown
                if self.allocation_at(address).is_none() && !sys::is_readable(address) =>
            {
                Occupant::Nothing
            }
            known => known,
        }
    }

    /// Whether a correct kernel could have touched `span` through a pointer into its own buffer.
    fn has_excuse(
        &self,
        launch: &CheckedLaunch,
        (pointer, may_be_biased): (u64, bool),
        own: &Extent,
        doubts: Doubts,
        span: Span,
    ) -> bool {
        let kernel = &launch.kernel.loaded;
        let other = match self.occupant_of(launch, span.start) {
            _ if own.block.contains(span.start) => return false,
            Occupant::Nothing => return false,
            Occupant::Buffer(other) => Some(other.span),
            Occupant::Forgotten | Occupant::Unknown => None,
        };
        let is_stale = self.state().shadow.displaced() != launch.displaced;
        let other = other.filter(|_| !is_stale);
        let starts_other = |address: u64| match other {
            Some(other) => address == other.start,
            None => could_be_buffer(address, span.start, own.block),
        };
        let is_address = |word| word == pointer || self.state().shadow.innermost(word).is_some();
        let may_be_end =
            span.start < pointer && other.is_none_or(|other| other.end() == pointer.into());
        doubts.may_be_distance
            || !kernel.checked.has_plain_pointers && (may_be_end || may_be_biased)
            || launch
                .reached_by_arguments((pointer, doubts.added_arguments), is_address)
                .any(starts_other)
    }

    /// The error is the slot of the bounds, if those are in doubt.
    fn judge_violation(
        &self,
        launch: &CheckedLaunch,
        record: &Record,
        violation: Violation,
    ) -> Result<Offence, Option<usize>> {
        let Violation {
            object,
            site,
            offset,
            width,
        } = violation;
        let span = Span::new(record.start.wrapping_add_signed(offset), width);
        let slot = launch.slot_of(object, record);
        let mut bound = match *object {
            Object::Listed { is_at_start } => self.listed_bound(record, is_at_start).ok_or(None)?,
            _ => slot.map_or(Bound::None, |slot| launch.bounds[slot]),
        };
        // A kernel may choose between a buffer and no buffer.
        if matches!(bound, Bound::Buffer(..)) && span.start < NULL_PAGES {
            bound = Bound::Stray(None, 0);
        }
        let mut stray = None;
        let is_excused = match (slot, &bound) {
            // The word around the last byte reaches past it.
            _ if site.doubts.is_realigned
                && Span::new(record.start, record.size)
                    .intersection(span)
                    .is_some() =>
            {
                return Err(None);
            }
            (Some(slot), &Bound::Buffer(Some(argument), ref own)) => {
                let pointer = launch.word(argument).unwrap_or_default();
                let has_changed = || {
                    launch
                        .extent_of(&self.state().shadow, argument, pointer)
                        .is_none_or(|now| now.usable().covers(span))
                };
                let may_be_biased = pointer != own.described.span.start
                    || slot >= launch.kernel.loaded.checked.pointers.len();
                launch.is_replayed && has_changed()
                    || self.has_excuse(launch, (pointer, may_be_biased), own, site.doubts, span)
            }
            (_, Bound::Buffer(_, own)) => {
                let may_be_biased = *object != Object::Listed { is_at_start: true };
                self.has_excuse(
                    launch,
                    (record.start, may_be_biased),
                    own,
                    site.doubts,
                    span,
                )
            }
            (_, &Bound::Stray(argument, pointer)) => {
                stray = self.judge_stray(launch, (argument, pointer), span);
                stray.is_none()
            }
            (_, Bound::Null(_)) => span.start >= NOT_NULL.start || sys::is_mapped(span.start),
            _ => false,
        };
        if is_excused {
            return Err(slot);
        }
        if let (Some(Stray::Misused(extent)), Bound::Stray(argument, _)) = (&stray, bound) {
            bound = Bound::Buffer(argument, *extent);
        }
        let mut access = launch.describe(site, span, &bound);
        access.position = Some(record.position(launch.shape.grid, launch.shape.block));
        if let Some(Stray::Lost(target)) = stray {
            access.target = target;
        }
        if let Bound::None = bound {
            (access.offset, access.size) = (offset, record.size);
            access.target = target_of(object);
        }
        Ok(Offence {
            access,
            address: span.start,
            bound,
        })
    }

    pub(super) fn judge_launch(
        &self,
        Evidence {
            launch,
            records,
            site,
            scope,
            time,
            is_preview,
            was_judged,
        }: Evidence,
    ) -> Vec<Verdict> {
        let (mut offences, mut doubted) = (Vec::new(), Vec::new());
        for record in &records {
            for violation in launch.kernel.loaded.checked.violations(*record) {
                match self.judge_violation(&launch, record, violation) {
                    Ok(offence) => offences.push(offence),
                    Err(slot) => doubted.extend(slot.filter(|slot| !doubted.contains(slot))),
                }
            }
        }
        for slot in doubted
            .into_iter()
            .filter(|_| offences.is_empty() && !was_judged)
        {
            let before = launch.kernel.excuses[slot]
                .update(Relaxed, Relaxed, |count| MOST_EXCUSES.min(count + 1));
            if before + 1 == MOST_EXCUSES {
                self.sink.limit("a kernel's pointer is no longer checked once it has led into another buffer in four launches, each time with an excuse");
            }
        }
        if is_preview {
            return Vec::new();
        }
        let unwritten = self.judge_unwritten(&launch, &records, (site, time));
        let is_wild = !unwritten.is_empty()
            && offences
                .extract_if(.., |offence| offence.distance() > WILD)
                .count()
                > 0;
        // Each bug goes by its write, if it has one, and by the access that is nearest to its target.
        offences.sort_by_key(|offence| (offence.access.effect == Effect::Read, offence.distance()));
        let mut bugs: Vec<Vec<Offence>> = Vec::new();
        for offence in offences {
            match bugs
                .iter_mut()
                .find(|bug| bug.iter().any(|known| offence.is_part_of(known)))
            {
                Some(bug) => bug.push(offence),
                None => bugs.push(vec![offence]),
            }
        }
        let unwritten = unwritten.into_iter().map(|finding| {
            let may_be_pointer =
                matches!(&finding.problem, Problem::BadAccess(access) if access.width == 8);
            Verdict {
                finding,
                scope,
                damaged: Vec::new(),
                may_fault: is_wild || may_be_pointer,
            }
        });
        let shadow = &self.state().shadow;
        let verdict = |bug: Vec<Offence>| {
            let Offence {
                access,
                address,
                bound,
            } = &bug[0];
            let own = bound.extent();
            let victim = match shadow.occupant(*address, launch.displaced) {
                Occupant::Buffer(other) if shadow.displaced() == launch.displaced => Some(other),
                _ => None,
            };
            let victim = victim.filter(|other| {
                other.phase.is_live()
                    && own.is_some_and(|own| !own.block.contains(other.span.start))
            });
            let writes = bug
                .iter()
                .filter(|offence| offence.access.effect != Effect::Read);
            let damaged = writes.flat_map(|write| {
                let own = write.bound.extent();
                let own = own
                    .filter(|own| own.described.origin == Origin::Allocated)
                    .map(|own| own.buffer);
                own.into_iter().chain(shadow.canaries_under(write.span()))
            });
            Verdict {
                finding: Finding {
                    problem: Problem::BadAccess(
                        BadAccess {
                            victim,
                            ..access.clone()
                        }
                        .into(),
                    ),
                    address: *address,
                    site: Some(site),
                    buffer: own.map(|own| own.described),
                },
                scope,
                damaged: damaged.collect(),
                may_fault: bug
                    .iter()
                    .map(Offence::span)
                    .any(|span| !shadow.is_backed(span.start) || !shadow.is_backed(span.last())),
            }
        };
        unwritten.chain(bugs.into_iter().map(verdict)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_halves_of_an_address_are_no_offsets() {
        let pointer = 0x7f47_d483_0400_u64;
        let argument = [&pointer.to_ne_bytes()[..], &(-256_i32).to_ne_bytes()].concat();
        assert_eq!(offsets_in(&argument, |word| word == pointer), [-256]);
        assert_eq!(offsets_in(&512_u64.to_ne_bytes(), |_| false), [512, 0, 512]);
    }

    #[test]
    fn an_unknown_buffer_does_not_reach_across_a_known_one() {
        let own = Span::new(0x1000, 0x400);
        assert!(could_be_buffer(0x1400, 0x1410, own) && could_be_buffer(0xf00, 0xff0, own));
        assert!(!could_be_buffer(0xf00, 0x1410, own) && !could_be_buffer(0x1100, 0x1410, own));
    }
}
