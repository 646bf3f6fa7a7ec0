//! The records of loads that have found the pattern of unwritten memory.

use devsan_instrument::{AccessKind, Check, Object, Purpose, Record, UNBOUNDED};
use devsan_shadow::{BadAccess, BufferRef, Finding, Occupant, Problem, Site, Span, Target, Time};

use super::CheckedLaunch;
use super::bounds::Bound;
use super::verdict::target_of;
use crate::checker::{Checker, State};

struct Read {
    access: BadAccess,
    address: u64,
    bound: Bound,
    may_be_move: bool,
}

impl Read {
    fn buffer(&self) -> Option<BufferRef> {
        self.bound.extent().map(|extent| extent.buffer)
    }

    fn is_part_of(&self, other: &Self) -> bool {
        let start = |read: &Self| read.address.wrapping_sub(read.access.offset as u64);
        self.access.target == other.access.target && start(self) == start(other)
            || self.access.source == other.access.source
    }
}

impl CheckedLaunch {
    /// Those that its arguments point into.
    fn written_buffers(&self) -> impl Iterator<Item = BufferRef> {
        let checks = self.kernel.loaded.checked.checks.iter();
        let writes =
            checks.filter(|check| check.sites.iter().any(|site| site.kind != AccessKind::Read));
        writes.filter_map(|check| match check.object {
            Object::Buffer(pointer) => Some(self.bounds[pointer].extent()?.buffer),
            _ => None,
        })
    }
}

impl Checker {
    /// `None` for a record of another kind, and for a load that is out of bounds, which is a bug of its own.
    fn unwritten_read(&self, launch: &CheckedLaunch, record: &Record) -> Option<Read> {
        let Check {
            purpose,
            object,
            sites,
        } = launch.kernel.loaded.checked.unwritten_read(record)?;
        let (span, slot) = (
            Span::new(record.address, record.length.into()),
            launch.slot_of(object, record),
        );
        let may_be_buffer = matches!(
            object,
            Object::Buffer(_) | Object::Listed { .. } | Object::Varying
        );
        let state = self.state();
        let shadow = &state.shadow;
        let bound = match (
            slot.map(|slot| launch.bounds[slot]),
            shadow.occupant(span.start, launch.displaced),
        ) {
            (Some(bound @ Bound::Buffer(_, extent)), _) if extent.usable().covers(span) => bound,
            _ if !may_be_buffer => Bound::None,
            (_, Occupant::Nothing) => return None,
            (_, Occupant::Buffer(_)) if shadow.displaced() == launch.displaced => {
                Bound::Buffer(None, shadow.extent_around(span.start)?)
            }
            _ => Bound::None,
        };
        drop(state);
        let mut access = launch.describe(sites.first()?, span, &bound);
        (access.is_unwritten, access.position) = (
            true,
            Some(record.position(launch.shape.grid, launch.shape.block)),
        );
        match bound {
            // The buffer may have been freed since the launch.
            Bound::Buffer(..) => access.target = Target::Buffer,
            _ if record.size == UNBOUNDED => access.target = Target::Unknown,
            _ => {
                (access.target, access.offset, access.size) = (
                    target_of(object),
                    (span.start - record.start) as i64,
                    record.size,
                )
            }
        }
        Some(Read {
            access,
            address: span.start,
            may_be_move: *purpose == Purpose::Neighbourhood,
            bound,
        })
    }

    /// One object is one bug, however many lines read it, and so is one line.
    pub(super) fn judge_unwritten(
        &self,
        launch: &CheckedLaunch,
        records: &[Record],
        (site, time): (Site, Time),
    ) -> Vec<Finding> {
        let mut reads = Vec::from_iter(
            records
                .iter()
                .filter_map(|record| self.unwritten_read(launch, record)),
        );
        let mut state = self.state();
        let is_chance = |read: &Read| {
            let is_uploaded = |buffer| state.uploads.was_before(buffer, time);
            !read.may_be_move && read.access.width == 4 && read.buffer().is_some_and(is_uploaded)
        };
        reads.retain(|read| !is_chance(read));
        if reads.is_empty() {
            return Vec::new();
        }
        let (buffers, State { blamed, .. }) = (
            Vec::from_iter(reads.iter().filter_map(Read::buffer)),
            &mut *state,
        );
        // An array on the chip may only have been given what was unwritten in a buffer.
        let has_moved = reads
            .iter()
            .any(|read| read.may_be_move && read.buffer().is_some());
        reads.retain(|read| {
            read.buffer()
                .map_or(!has_moved, |buffer| !blamed.is_derived(buffer))
        });
        blamed.add(buffers.into_iter(), launch.written_buffers());
        drop(state);
        let mut bugs: Vec<Read> = Vec::new();
        for read in reads {
            if !bugs.iter().any(|bug| read.is_part_of(bug)) {
                bugs.push(read);
            }
        }
        let finding = |read: Read| Finding {
            problem: Problem::BadAccess(read.access.into()),
            address: read.address,
            site: Some(site),
            buffer: read.bound.extent().map(|extent| extent.described),
        };
        bugs.into_iter().map(finding).collect()
    }
}
