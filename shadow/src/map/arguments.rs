//! What a kernel's arguments prove.
//!
//! An argument need not be where its kernel goes: kernels take end pointers, biased pointers, and
//! the start of a reservation with an index. So only the very start of a freed buffer is accused.
//! A pointer further in makes the buffer a *suspect*: all of it is poisoned, and a write tells.

use crate::index::Tier;
use crate::{Finding, Origin, Problem, Role, Shadow, Span, Use};

impl Role {
    /// The role of an argument that is not the start of its buffer.
    #[inline]
    pub fn within(self) -> Self {
        match self {
            Self::Argument(index) => Self::Within(index),
            other => other,
        }
    }
}

impl Shadow {
    /// Whether a kernel may be given `address`, and what it then uses. `takes_only_starts` is
    /// asked of the kernel if the start of a freed array is also the end of a live buffer.
    pub fn check_argument(
        &self,
        address: u64,
        role: Role,
        takes_only_starts: impl FnOnce() -> bool,
    ) -> Result<Option<Use>, Box<Finding>> {
        let Some(buffer) = self.innermost(address) else {
            return Ok(None);
        };
        let record = &self[buffer];
        let role = if address == record.user.start {
            role
        } else {
            role.within()
        };
        let used = Use { buffer, role };
        let is_end_of_live = || {
            let before = self
                .innermost(address.wrapping_sub(1))
                .map(|found| &self[found]);
            before.is_some_and(|before| {
                before.phase().is_live() && before.user.end() == address.into()
            })
        };
        let is_surely_meant =
            || record.origin == Origin::Array && role.is_certain() && takes_only_starts();
        if record.phase().is_live() {
            Ok(Some(used))
        } else if !record.user.contains(address) || (is_end_of_live() && !is_surely_meant()) {
            Ok(None)
        } else if self.is_certain(&used) {
            Err(Box::new(Finding {
                problem: Problem::StaleUse {
                    role,
                    len: None,
                    kernel: None,
                },
                address,
                site: None,
                buffer: Some(record.describe()),
            }))
        } else {
            Ok(self.is_suspect(&used).then_some(used))
        }
    }

    /// Whether this use is a bug if its buffer has ended.
    pub(super) fn is_certain(&self, &Use { buffer, role }: &Use) -> bool {
        let may_be_base = || {
            self.get(buffer).is_some_and(|record| {
                record.origin == Origin::Mapped && self.has_mappings_beside(record.user)
            })
        };
        role.is_certain() && !(matches!(role, Role::Argument(_)) && may_be_base())
    }

    /// Whether the reservation around `span` has a live mapping outside it.
    pub fn has_mappings_beside(&self, span: Span) -> bool {
        let reservation = self.block_at(span.start).map(|found| self[found].user);
        let mappings = reservation.map(|range| self.index.overlapping(Tier::Mapping, range));
        let mut mappings = mappings.into_iter().flatten().map(|found| &self[found]);
        mappings.any(|mapping| mapping.phase().is_live() && !span.covers(mapping.user))
    }

    /// Whether the buffer of this use is to be [poisoned whole](Self::poison_whole).
    pub fn is_suspect(&self, used: &Use) -> bool {
        matches!(used.role, Role::Within(_))
            && self.get(used.buffer).is_some_and(|record| {
                record.phase().is_held() && record.origin == Origin::Allocated
            })
    }

    /// Notes that a use of the freed buffer at `address` has been reported, so that what the same
    /// work then writes there is not reported again.
    pub fn note_misuse(&mut self, address: u64) {
        if let Some(buffer) = self.block_at(address)
            && self[buffer].phase().is_held()
        {
            self[buffer].misused = true;
        }
    }
}
