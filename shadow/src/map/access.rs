//! The range check, in full. [`Index::locate`](crate::Index::locate) is its fast path.

use crate::buffer::Canary;
use crate::index::Tier;
use crate::{Buffer, BufferRef, Finding, Id, Origin, Problem, Region, Role, Shadow, Span, Use};

impl Shadow {
    /// Whether a call may use `span`, and the buffer that it is in. The caller gives a finding its
    /// site; if the buffer is history, it should first make sure that the address has no new owner.
    pub fn check(&self, span: Span, role: Role) -> Result<Option<BufferRef>, Box<Finding>> {
        if span.len == 0 {
            return Ok(None);
        }
        // A pool may be cleared or copied whole, whatever chunks it has.
        let tiers = &Tier::INNERMOST_FIRST[usize::from(self.is_pool(span))..];
        let start = tiers
            .iter()
            .find_map(|&tier| self.index.find(tier, span.start));
        let runs_into = || {
            let buffer = self.block_at(span.last())?;
            let record = &self[buffer];
            (record.origin == Origin::Allocated && record.phase().is_live()).then_some(buffer)
        };
        let buffer = start.or_else(runs_into);
        buffer
            .map(|found| self.judge(found, span, role))
            .transpose()
    }

    /// Checks a copy of rows. In a reservation, what lies between them need not be mapped.
    pub fn check_region(
        &self,
        region: Region,
        role: Role,
    ) -> Result<Option<BufferRef>, Box<Finding>> {
        let hull = region.hull();
        self.check(hull, role).or_else(|finding| {
            let around = self.block_at(hull.start).map(|found| &self[found]);
            let is_sparse = around.is_some_and(|around| {
                around.origin == Origin::Reserved && around.user.covers(hull)
            });
            let mut rows = region.each_row().map(|row| self.check(row, role));
            match rows.next() {
                Some(Ok(first)) if is_sparse && rows.all(|row| row.is_ok()) => Ok(first),
                _ => Err(finding),
            }
        })
    }

    /// Checks a call that only names `span`. That may go on to the end of the buffer's last
    /// `granule`. Only padding and the quarantine can hide a bad range from the runtime, so other
    /// memory is left to that.
    pub fn check_range(&self, mut span: Span, granule: u64) -> Result<(), Box<Finding>> {
        let may_hide =
            |&found: &BufferRef| matches!(self[found].origin, Origin::Allocated | Origin::Imported);
        let Some(buffer) = self
            .block_at(span.start)
            .filter(may_hide)
            .filter(|_| span.len > 0)
        else {
            return Ok(());
        };
        let user = self[buffer].user;
        if Span::new(user.start, user.len.next_multiple_of(granule)).covers(span) {
            span = span.intersection(user).unwrap_or(user);
        }
        self.judge(buffer, span, Role::Range).map(drop)
    }

    /// Lets an access that starts in a live buffer run on into its back redzone, and no further, and
    /// one in an array anywhere in its slab.
    /// After a write the buffer's redzones are not read again, as they no longer hold the canary.
    pub fn tolerate(&mut self, span: Span, role: Role) -> Option<BufferRef> {
        let buffer = self.innermost(span.start)?;
        let record = &self[buffer];
        if record.origin == Origin::Array {
            // Without devsan this reaches the cache's other memory too.
            let slab = self.block_at(span.start)?;
            return self[slab].user.covers(span).then_some(slab);
        }
        let (_, back) = record.redzones().last()?;
        let is_harmless = record.phase().is_live()
            && record.user.contains(span.start)
            && back.contains(span.last());
        if is_harmless && role != Role::Source {
            self[buffer].redzones = Canary::Absent;
        }
        is_harmless.then_some(buffer)
    }

    fn judge(&self, buffer: BufferRef, span: Span, role: Role) -> Result<BufferRef, Box<Finding>> {
        let record = &self[buffer];
        let mut described = record.describe();
        let (problem, address) = if !record.phase().is_live() {
            (
                Problem::StaleUse {
                    role,
                    len: Some(span.len),
                    kernel: None,
                },
                span.start,
            )
        } else if let Some(address) = self.first_stray_byte(record, span) {
            // Adjacent mappings that the copy went through count as one buffer.
            if address > span.start {
                described.span.len = described.span.len.max(address - described.span.start);
            }
            (Problem::OutOfBounds { role, span }, address)
        } else {
            return Ok(buffer);
        };
        Err(Box::new(Finding {
            problem,
            address,
            site: None,
            buffer: Some(described),
        }))
    }

    fn first_stray_byte<'a>(&'a self, mut record: &'a Buffer, span: Span) -> Option<u64> {
        let origin = record.origin;
        if origin == Origin::Reserved || !record.user.contains(span.start) {
            return Some(span.start);
        }
        if self.is_section(record, span) {
            return None;
        }
        while record.user.end() < span.end() {
            let Ok(end) = u64::try_from(record.user.end()) else {
                return Some(u64::MAX);
            };
            let joins = matches!(origin, Origin::Mapped | Origin::Registered);
            match self
                .index
                .find(Tier::of(origin), end)
                .map(|next| &self[next])
            {
                Some(next) if joins && next.origin == origin && next.phase().is_live() => {
                    record = next;
                }
                _ => return Some(end),
            }
        }
        None
    }

    /// Whether `span` is a run of whole variables that starts with `first`, as a section of a module
    /// is when a profiler reads it.
    fn is_section(&self, first: &Buffer, span: Span) -> bool {
        let ends_it = |last: BufferRef| {
            (self[last].origin, self[last].user.end()) == (Origin::Global, span.end())
        };
        (first.origin, first.user.start) == (Origin::Global, span.start)
            && self.block_at(span.last()).is_some_and(ends_it)
    }

    /// Whether a command that runs in the context `user` may make this use of a buffer.
    pub fn check_context(&self, Use { buffer, role }: Use, user: Id) -> Option<Finding> {
        let record = self.get(buffer).filter(|_| role != Role::Indirect)?;
        // A chunk is where its pool is. Imports and mappings may be in several contexts at once.
        let block = self.block_at(record.user.start)?;
        let owner = self.devices.get(&self[block].device)?.place.context?;
        let is_foreign =
            self[block].origin == Origin::Allocated && owner.0 == user.0 && owner != user;
        is_foreign.then(|| Finding {
            problem: Problem::WrongContext {
                role,
                kernel: None,
                owner,
                user,
            },
            address: record.user.start,
            site: None,
            buffer: Some(record.describe()),
        })
    }
}
