//! Copies and fills, and calls that only name a range.

use devsan_shadow::{
    BufferRef, Finding, Id, Kernel, Located, PAGE, Phase, Problem, Region, Role, Span, Step, Use,
    Uses, Work,
};

use crate::checker::foreign::host::Pageable;
use crate::checker::{Call, Checker, Code, Counter};
use crate::sys;

/// The call has been reported and must not be made. The hook returns the runtime's code for an
/// invalid argument, and sees to it that the call's completion event still fires.
#[derive(Clone, Copy, Debug)]
pub struct Refused;

/// What a call writes and reads. A side that has no address, such as an image, is `None`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sides {
    pub to: Option<Region>,
    pub from: Option<Region>,
}

impl Sides {
    #[inline(always)]
    pub fn copy(to: Region, from: Region) -> Self {
        Self {
            to: Some(to),
            from: Some(from),
        }
    }

    #[inline(always)]
    pub fn linear(to: u64, from: u64, size: u64) -> Self {
        Self::copy(Region::linear(to, size), Region::linear(from, size))
    }

    #[inline(always)]
    pub fn writing(to: Region) -> Self {
        Self {
            to: Some(to),
            from: None,
        }
    }

    #[inline(always)]
    pub fn reading(from: Region) -> Self {
        Self {
            to: None,
            from: Some(from),
        }
    }
}

/// Makes the call unless it has been refused.
#[inline]
pub fn unless_refused<T, E: Code>(checked: Result<T, Refused>, real: impl FnOnce() -> E) -> E {
    checked.map_or(E::INVALID_ARGUMENT, |_| real())
}

impl Call<'_> {
    /// This call's copy or fill, as a step.
    #[inline(always)]
    pub fn work(&self, uses: Uses) -> Step {
        Step::Work(Work {
            site: self.site(),
            kernel: None,
            uses,
            downloads: self.downloads.take(),
        })
    }

    /// The same for a call that waits for a download, and so can tell that it has [copied](Checker::copied).
    pub fn work_of_blocking_copy(&self, uses: Uses) -> Step {
        let downloads = self.downloads.take();
        let step = self.work(uses);
        self.downloads.set(downloads);
        step
    }

    /// Work of this call's that names no buffer. It counts, as it can be why a lane is busy.
    pub fn other_work(&self) -> Step {
        self.work(Uses::new())
    }
}

impl Checker {
    /// Checks a call that reads or writes memory, and returns the buffers that it uses. Of two wrong
    /// sides only the destination is reported.
    pub fn transfer(&self, call: &Call, sides: Sides) -> Result<Uses, Refused> {
        self.check_sides(call, sides, Pageable::Staged)
    }

    /// Checks a transfer of a runtime that touches even pageable host memory only when the work runs.
    pub fn transfer_in_place(&self, call: &Call, sides: Sides) -> Result<Uses, Refused> {
        self.check_sides(call, sides, Pageable::InPlace)
    }

    /// Checks a plain copy, for which the arithmetic of rows falls away.
    #[inline]
    pub fn copy(&self, call: &Call, to: u64, from: u64, size: u64) -> Result<Uses, Refused> {
        self.check_sides(call, Sides::linear(to, from, size), Pageable::InPlace)
    }

    /// Checks a call that names memory and neither reads nor writes it, such as a hint. The runtime
    /// cannot, as it takes padding and freed buffers for allocated.
    pub fn range(&self, call: &Call, span: Span) -> Result<(), Refused> {
        self.check_range(call, span, 1)
    }

    /// Checks the range of a call that works on whole pages, and so may be given the rest of the last one.
    pub fn pages(&self, call: &Call, span: Span) -> Result<(), Refused> {
        self.check_range(call, span, PAGE)
    }

    fn check_range(&self, call: &Call, span: Span, granule: u64) -> Result<(), Refused> {
        self.sink.count(Counter::OtherCalls);
        let checked = self.state().shadow.check_range(span, granule);
        match checked {
            Err(finding) if !self.has_new_owner(&finding, true) => Err(self.refuse(call, *finding)),
            _ => Ok(()),
        }
    }

    /// Reports a use of a buffer that is not of the context which `context_for` may give for its role.
    /// The command goes ahead: it harms no other buffer, and some drivers carry it out.
    pub fn check_contexts(
        &self,
        call: &Call,
        (uses, launched): (&[Use], Option<Kernel>),
        context_for: impl Fn(Role) -> Option<Id>,
    ) {
        let finding = {
            let shadow = &self.state().shadow;
            let check = |&used: &Use| shadow.check_context(used, context_for(used.role)?);
            let mut finding = uses.iter().find_map(check);
            if let Some(Problem::WrongContext { kernel, .. }) =
                finding.as_mut().map(|finding| &mut finding.problem)
            {
                *kernel = launched.map(|kernel| shadow.kernel_name(kernel.name));
            }
            finding
        };
        if let Some(finding) = finding {
            self.report(call, finding);
        }
    }

    #[inline(always)]
    fn check_sides(
        &self,
        call: &Call,
        Sides { to, from }: Sides,
        pageable: Pageable,
    ) -> Result<Uses, Refused> {
        self.sink.count(Counter::Copies);
        if self.is_probe(Sides { to, from }) {
            return Ok(Uses::new());
        }
        let mut uses = Uses::new();
        if let Some(to) = to {
            self.check_side(call, to, Role::Destination, pageable, &mut uses)?;
        }
        if let Some(from) = from {
            self.check_side(call, from, Role::Source, pageable, &mut uses)?;
        }
        if let (Some(to), Some(from)) = (to, from)
            && to.hull().intersection(from.hull()).is_some()
            // A null pointer whose finding is suppressed is the runtime's to refuse.
            && to.start.min(from.start) >= PAGE
            && let Some(shared) = to.overlap(from)
        {
            return Err(self.refuse_overlap(call, to.hull(), from.hull(), shared));
        }
        if self.detect_uninitialized
            && let (Some(to), Some(from)) = (to, from)
        {
            self.note_copy(call, to, from, &uses);
        }
        Ok(uses)
    }

    #[inline(always)]
    fn check_side(
        &self,
        call: &Call,
        region: Region,
        role: Role,
        pageable: Pageable,
        uses: &mut Uses,
    ) -> Result<(), Refused> {
        let buffer = match self.index.locate(region.hull()) {
            Located::Inside(buffer) => Some(buffer),
            Located::Outside => None,
            Located::Unsure => self.check_fully(call, region, role)?,
        };
        match buffer {
            Some(buffer) => uses.push(Use { buffer, role }),
            None => self.check_not_null(call, region.hull(), role)?,
        }
        if self.looks_at_host(buffer) {
            self.check_host_side(call, (region, role), (buffer, pageable), uses)?;
        }
        Ok(())
    }

    #[cold]
    fn check_fully(
        &self,
        call: &Call,
        region: Region,
        role: Role,
    ) -> Result<Option<BufferRef>, Refused> {
        let checked = self.state().shadow.check_region(region, role);
        match checked {
            Ok(buffer) => Ok(buffer),
            Err(finding) if self.has_new_owner(&finding, true) => Ok(None),
            Err(finding) => self.refuse_unless_tolerated(call, *finding, region.hull(), role),
        }
    }

    /// A suppressed overrun that ends in the buffer's own redzone goes ahead, so that a program
    /// which passes without devsan passes with its baseline.
    fn refuse_unless_tolerated(
        &self,
        call: &Call,
        finding: Finding,
        span: Span,
        role: Role,
    ) -> Result<Option<BufferRef>, Refused> {
        if self.report(call, finding) {
            call.fails_the_run.set(true);
            return Err(Refused);
        }
        let tolerated = self.state().shadow.tolerate(span, role);
        if tolerated.is_none() {
            self.sink.refused(call.name);
        }
        tolerated.map(Some).ok_or(Refused)
    }

    /// Whether the finding is about a buffer that is history, and its address has since gone to an
    /// allocation that no hook saw or, where the call takes `host_memory`, to `malloc` or `mmap`.
    pub(in crate::checker) fn has_new_owner(&self, finding: &Finding, host_memory: bool) -> bool {
        let Some(old) = finding.buffer.filter(|buffer| !buffer.phase.is_allocated()) else {
            return false;
        };
        let (buffer, block) = {
            let shadow = &self.state().shadow;
            let Some(buffer) = shadow.innermost(finding.address) else {
                return true;
            };
            match &shadow[buffer] {
                // Chunks and mappings lie in something live, so nothing else can have come there.
                record if record.origin.is_inner() => return false,
                record => (buffer, record.block),
            }
        };
        let replaced = match self.allocation_at(finding.address) {
            // A driver may keep the buffers of a dead context, or put off a free.
            Some(now) => now != block || (block == old.span && old.phase == Phase::Released),
            None => host_memory && sys::is_readable(finding.address),
        };
        if replaced {
            self.state().shadow.forget_history(buffer);
        }
        replaced
    }

    #[cold]
    fn refuse_overlap(
        &self,
        call: &Call,
        destination: Span,
        source: Span,
        shared: Span,
    ) -> Refused {
        let buffer = {
            let shadow = &self.state().shadow;
            shadow
                .innermost(shared.start)
                .map(|buffer| shadow[buffer].describe())
        };
        let problem = Problem::Overlap {
            source,
            destination,
            shared,
        };
        self.refuse(
            call,
            Finding {
                problem,
                address: shared.start,
                site: None,
                buffer,
            },
        )
    }

    pub(in crate::checker) fn refuse(&self, call: &Call, finding: Finding) -> Refused {
        if self.report(call, finding) {
            call.fails_the_run.set(true);
        } else {
            self.sink.refused(call.name);
        }
        Refused
    }
}
