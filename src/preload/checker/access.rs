//! Copies and fills.

use devsan_shadow::{BufferRef, Finding, Located, Problem, Region, Role, Span, State, Use, Uses};

use super::device::allocation_at;
use super::{INDEX, report, state};
use crate::process::sanitizers::{self, Poisoned};
use crate::process::{self, Call};
use crate::report::sink;

/// The call has been reported and must not be made. The hook returns the runtime's code for an
/// invalid argument, and sees to it that the call's completion event still fires.
#[derive(Clone, Copy, Debug)]
pub struct Refused;

/// Returns the buffers that the copy uses.
#[inline(always)]
pub fn copy(call: &Call, destination: Region, source: Region) -> Result<Uses, Refused> {
    let uses = access(
        call,
        [(Role::Destination, destination), (Role::Source, source)],
    )?;
    match destination.overlap(source) {
        None => Ok(uses),
        Some(shared) => Err(refuse_overlap(
            call,
            destination.hull(),
            source.hull(),
            shared,
        )),
    }
}

#[inline]
pub fn fill(call: &Call, destination: Region) -> Result<Uses, Refused> {
    access(call, [(Role::Destination, destination)])
}

/// For any call that reads or writes memory. Of several wrong sides only the first is reported.
#[inline(always)]
pub fn access<const N: usize>(call: &Call, sides: [(Role, Region); N]) -> Result<Uses, Refused> {
    sink::count_copy();
    let mut uses = Uses::new();
    for (role, region) in sides {
        let span = region.hull();
        let buffer = match locate(span) {
            Located::Inside(buffer) => Some(buffer),
            Located::Outside => None,
            Located::Unsure => check_fully(call, span, role)?,
        };
        match buffer {
            Some(buffer) => uses.push(Use { buffer, role }),
            None if sanitizers::has_asan() => check_host(call, region, role)?,
            None => {}
        }
    }
    Ok(uses)
}

#[inline]
pub(super) fn locate(span: Span) -> Located {
    INDEX
        .get()
        .map_or(Located::Outside, |index| index.locate(span))
}

#[cold]
fn check_fully(call: &Call, span: Span, role: Role) -> Result<Option<BufferRef>, Refused> {
    let checked = state().shadow.check(span, role);
    match checked {
        Ok(buffer) => Ok(buffer),
        Err(finding) if has_new_owner(&finding, true) => Ok(None),
        Err(finding) => Err(refuse(call, *finding)),
    }
}

/// Whether the finding is about a buffer that is history, and its address has since gone to an
/// allocation that no hook saw or, where the call takes `host_memory`, to `malloc` or `mmap`.
pub(super) fn has_new_owner(finding: &Finding, host_memory: bool) -> bool {
    let Some(old) = finding.buffer else {
        return false;
    };
    if matches!(old.state, State::Live | State::Held) {
        return false;
    }
    let (buffer, block) = {
        let shadow = &state().shadow;
        let Some(buffer) = shadow.innermost(finding.address) else {
            return true;
        };
        match &shadow[buffer] {
            // Chunks and mappings lie in something live, so nothing else can have come there.
            record if record.origin.is_inner() => return false,
            record => (buffer, record.block),
        }
    };
    let replaced = match allocation_at(finding.address) {
        // A driver may keep the buffers of a dead context, or put off a free.
        Some(now) => now != block || (block == old.span && old.state == State::Released),
        None => host_memory && process::is_readable(finding.address),
    };
    if replaced {
        state().shadow.forget_history(buffer);
    }
    replaced
}

#[cold]
fn check_host(call: &Call, region: Region, role: Role) -> Result<(), Refused> {
    let Some(Poisoned { address, freed }) = region.each_row().find_map(sanitizers::first_poisoned)
    else {
        return Ok(());
    };
    let span = region.hull();
    let problem = match freed {
        true => Problem::StaleUse {
            role,
            len: Some(span.len),
            kernel: None,
        },
        false => Problem::HostPoisoned { role, span },
    };
    Err(refuse(
        call,
        Finding {
            problem,
            address,
            site: None,
            buffer: None,
        },
    ))
}

#[cold]
fn refuse_overlap(call: &Call, destination: Span, source: Span, shared: Span) -> Refused {
    let buffer = {
        let shadow = &state().shadow;
        shadow
            .innermost(shared.start)
            .map(|buffer| shadow[buffer].describe())
    };
    let problem = Problem::Overlap {
        source,
        destination,
        shared,
    };
    refuse(
        call,
        Finding {
            problem,
            address: shared.start,
            site: None,
            buffer,
        },
    )
}

fn refuse(call: &Call, finding: Finding) -> Refused {
    report(Finding {
        site: Some(call.site()),
        ..finding
    });
    Refused
}
