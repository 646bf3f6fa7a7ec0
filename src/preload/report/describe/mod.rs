//! Puts the shadow map's findings into words.

mod bad_access;
mod phrases;

use devsan_shadow::{
    BadFree, Culprit, Damage, Described, Finding, Leak, Memory, Operation, Origin, Phase, Problem,
    Reach, Role, Site, StackId, Threads, Zone,
};

use devsan_common::report::text::counted;

use self::phrases::{
    by, bytes, fate, index, kernel_named, overrun, range, subject, transfer, usage, whereabouts,
};
use super::kernels::writers;

/// A sentence, and the stack to print under it.
pub(super) type Passage = (String, StackId);

/// The stack that makes two findings of one kind the same bug.
///
/// Where a stray write was merely noticed is an accident of batching, so that is not it.
pub(super) fn guilty_stack(finding: &Finding) -> StackId {
    let site = guilty_site(finding).or(finding.buffer.map(|buffer| buffer.allocated));
    site.map_or(StackId::NONE, |site| site.stack)
}

/// The allocation of a buffer that a call misused. One call may be given many.
pub(super) fn allocation_stack(finding: &Finding) -> Option<StackId> {
    // The call that sees a fault has nothing to do with the buffer near it, and a kernel's line is wrong whichever
    // buffer shows that.
    let is_incidental = matches!(
        finding.problem,
        Problem::DeviceFault { .. } | Problem::BadAccess(_)
    );
    let buffer = guilty_site(finding)
        .and(finding.buffer)
        .filter(|_| !is_incidental);
    buffer.map(|buffer| buffer.allocated.stack)
}

fn guilty_site(finding: &Finding) -> Option<Site> {
    finding
        .site
        .filter(|_| !matches!(finding.problem, Problem::Written { certain: false, .. }))
}

pub(super) fn leak(leak: &Leak, ended_by: Option<Site>) -> Vec<Passage> {
    let Leak {
        first,
        bytes,
        count,
        ..
    } = leak;
    let things = match first.origin {
        Origin::Image => "image(s)",
        Origin::Physical => "physical memory object(s)",
        _ => "buffer(s)",
    };
    let text = format!("Leak of {bytes} byte(s) in {count} {things} allocated from:");
    let end = ended_by.map(|site| (format!("found{}", by(&site)), site.stack));
    [(text, first.allocated.stack)]
        .into_iter()
        .chain(reachability(leak).map(|text| (text, StackId::NONE)))
        .chain(end)
        .collect()
}

fn reachability(leak: &Leak) -> Option<String> {
    let them = if leak.count == 1 { "it" } else { "them" };
    Some(match leak.reachable? {
        0 => format!("lost: the program has no pointer to {them}"),
        all if all == leak.count => format!("still reachable: the program has a pointer to {them}"),
        some => format!("{} lost, and {some} still reachable", leak.count - some),
    })
}

/// What went wrong and where, then what led up to it.
pub(super) fn finding(finding: &Finding) -> Vec<Passage> {
    if let Problem::BadAccess(access) = &finding.problem {
        return bad_access::passages(finding, access);
    }
    let stack = guilty_site(finding).map_or(StackId::NONE, |site| site.stack);
    let mut passages = vec![(sentence(finding), stack)];
    match &finding.problem {
        Problem::StaleReplay { recorded, .. } => passages.push(operation("recorded", recorded)),
        Problem::FreeInFlight { pending, .. } => passages.push(operation("pending", pending)),
        Problem::NullPointer {
            failed: Some((site, size)),
            ..
        } => {
            let text = format!(
                "shortly before, an allocation of {} failed, asked for{}",
                bytes(*size),
                by(site)
            );
            passages.push((text, site.stack));
        }
        _ => {}
    }
    passages.extend(finding.buffer.iter().flat_map(history));
    match &finding.problem {
        Problem::Written {
            reach,
            kernels,
            first,
            certain,
            ..
        } => {
            passages.extend(neighbour(reach));
            let earlier = kernels.iter().skip(usize::from(*certain));
            // A loop launches from one place again and again.
            for launch in earlier.map(|kernel| operation("the buffer was last given to", kernel)) {
                if !passages.contains(&launch) {
                    passages.push(launch);
                }
            }
            let noticed = finding.site.filter(|_| !certain);
            passages.extend(noticed.map(|site| (format!("found{}", by(&site)), site.stack)));
            passages.extend(
                first
                    .iter()
                    .map(|kernel| operation("the buffer was first given to", kernel)),
            );
        }
        Problem::UnwrittenCopy { kernels, .. } | Problem::UnwrittenInput { kernels, .. } => {
            for launch in kernels
                .iter()
                .map(|kernel| operation("the buffer was given to", kernel))
            {
                if !passages.contains(&launch) {
                    passages.push(launch);
                }
            }
            passages.extend(kernels.is_empty().then(|| {
                (
                    "no kernel is known to have had the buffer".into(),
                    StackId::NONE,
                )
            }));
        }
        Problem::DeviceFault {
            pending, culprit, ..
        } => {
            let is_certain = matches!((&pending[..], culprit), ([work], Some(it)) if work.kernel.as_ref() == Some(&it.kernel));
            for work in pending {
                passages.push(operation(
                    if is_certain { "faulting" } else { "unfinished" },
                    work,
                ));
                passages.extend(work.buffers.iter().map(operand));
            }
        }
        _ => {}
    }
    passages
}

fn sentence(finding: &Finding) -> String {
    let call = finding.site.map_or("the program", |site| *site.call);
    let buffer = finding.buffer.as_ref();
    let subject = buffer.map_or_else(|| "a buffer".into(), subject);
    match &finding.problem {
        Problem::StaleFree => format!("{call} frees {subject}{}", buffer.map_or("", fate)),
        Problem::BadFree(BadFree::Interior) => {
            format!(
                "{call} frees an address {}",
                whereabouts(finding.address, buffer)
            )
        }
        Problem::BadFree(BadFree::Foreign { history_full }) => {
            let doubt = if *history_full {
                ", or that was freed too long ago to remember"
            } else {
                ""
            };
            format!("{call} frees an address that the runtime did not allocate{doubt}")
        }
        Problem::BadFree(BadFree::OtherContext) => {
            format!("{call} frees {subject} that belongs to another context")
        }
        Problem::BadFree(BadFree::WrongFamily { expected }) => {
            format!(
                "{call} frees {subject} that must be freed by {}",
                expected.0
            )
        }
        Problem::OutOfBounds { role, span } => {
            let overrun = buffer
                .map(|buffer| overrun(*span, buffer))
                .unwrap_or_default();
            format!(
                "{call} {} {subject}{overrun}",
                transfer(*role, Some(span.len))
            )
        }
        Problem::NullPointer { role, span, .. } => {
            let offset = match span.start {
                0 => String::new(),
                offset => format!(", at offset {offset}"),
            };
            format!(
                "{call} {} a null pointer{offset}",
                transfer(*role, Some(span.len))
            )
        }
        Problem::HostPoisoned { role, span } => format!(
            "{call} {} host memory at {:#x}: AddressSanitizer has poisoned it from offset {}",
            transfer(*role, Some(span.len)),
            span.start,
            finding.address.wrapping_sub(span.start),
        ),
        Problem::StaleUse { role, len, kernel } => {
            let object = match buffer {
                Some(buffer) => format!("{subject}{}", fate(buffer)),
                None => "host memory that AddressSanitizer knows to be freed".into(),
            };
            format!("{call} {}", usage(*role, *len, kernel.as_deref(), &object))
        }
        Problem::StaleReplay { role, recorded } => {
            let fate = buffer.map_or("", fate);
            let usage = usage(
                *role,
                None,
                recorded.kernel.as_deref(),
                &format!("{subject}{fate}"),
            );
            format!("{call} runs a recorded command, which {usage}")
        }
        Problem::WrongContext {
            role,
            kernel,
            owner,
            user,
        } => {
            let object = format!("{subject} of context {:#x}", owner.1);
            let usage = usage(*role, None, kernel.as_deref(), &object);
            format!("{call} {usage}, but runs in context {:#x}", user.1)
        }
        Problem::Overlap {
            source,
            destination,
            shared,
        } => format!(
            "{call} copies {} to {}: they share {}",
            range(*source),
            range(*destination),
            bytes(shared.len),
        ),
        Problem::BadAccess(access) => bad_access::sentence(access, buffer),
        Problem::UnwrittenCopy { len, unwritten, .. } => {
            let offset = unwritten.longest.start - buffer.map_or(0, |buffer| buffer.span.start);
            let others = match unwritten.parts - 1 {
                0 => String::new(),
                more => format!(
                    ", nor {} in {}",
                    bytes(unwritten.bytes - unwritten.longest.len),
                    counted(more, "other place")
                ),
            };
            format!(
                "{call} copies {} of {subject} to the host, but nothing has written {} at offset {offset}{others}",
                bytes(*len),
                bytes(unwritten.longest.len)
            )
        }
        Problem::UnwrittenInput { input, .. } => format!(
            "a kernel of PyTorch's computes with {} of {subject}, but nothing has written at offset {}",
            bytes(input.len),
            finding.address - buffer.map_or(0, |buffer| buffer.span.start)
        ),
        Problem::Written {
            zone,
            damage,
            reach,
            certain,
            ..
        } => {
            let mut kernels: Vec<_> = writers(&finding.problem)
                .iter()
                .filter_map(|work| work.kernel.as_deref())
                .collect();
            kernels.sort_unstable();
            kernels.dedup();
            // The host can write other memory, and any kernel may have kept a stale pointer.
            let is_likely = *zone != Zone::Freed
                && buffer.is_some_and(|buffer| buffer.memory == Memory::Device);
            let writer = match kernels[..] {
                [] if *certain => call.into(),
                [] => "something".into(),
                [kernel] if *certain => kernel_named(kernel),
                [kernel] if is_likely => kernel_named(kernel) + " probably",
                [kernel] => kernel_named(kernel) + " possibly",
                _ => format!("one of {} kernels possibly", kernels.len()),
            };
            stray_write(&writer, *zone, (damage, reach), buffer)
        }
        Problem::FreeInFlight {
            confirmed: true, ..
        } => {
            format!("{call} frees {subject} while work that uses it is unfinished")
        }
        Problem::FreeInFlight {
            confirmed: false, ..
        } => {
            format!("{call} frees {subject} with no wait for the work that last used it")
        }
        Problem::DeviceFault {
            reason,
            located: true,
            ..
        } => {
            let place = whereabouts(finding.address, buffer);
            format!("the device faulted ({reason}) at an address {place}")
        }
        Problem::DeviceFault {
            reason,
            located: false,
            ..
        } => format!("the device faulted: {reason}"),
    }
}

fn stray_write(
    writer: &str,
    zone: Zone,
    (damage, reach): (&Damage, &Reach),
    buffer: Option<&Described>,
) -> String {
    let subject = buffer.map_or_else(|| "a buffer".into(), subject);
    let start = buffer.map_or(damage.span.start, |buffer| buffer.span.start);
    let offset = i128::from(damage.span.start) - i128::from(start);
    let place = match zone {
        Zone::Front => format!("before the start of {subject}"),
        Zone::Back => format!("past the end of {subject}"),
        Zone::Freed => format!("to {subject} after it was freed"),
    };
    let mut dump: Vec<_> = damage
        .bytes
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect();
    if (dump.len() as u64) < damage.span.len {
        dump.push("...".into());
    }
    let least = if *reach == Reach::Contained {
        ""
    } else {
        "at least "
    };
    let written = bytes(damage.span.len);
    format!(
        "{writer} wrote {least}{written} {place}, at offset {offset}: {}",
        dump.join(" ")
    )
}

/// The buffer that a long write ran on into.
fn neighbour(reach: &Reach) -> Option<Passage> {
    let Reach::Neighbour {
        buffer,
        entered,
        more,
    } = reach
    else {
        return None;
    };
    let part = if *entered { "" } else { "the redzone of " };
    let others = match more {
        0 => String::new(),
        more => format!(" and {} beyond it", counted(*more as u64, "buffer")),
    };
    let text = format!(
        "the write reached {part}its neighbour{others}: {}, {}, allocated{}",
        subject(buffer),
        range(buffer.span),
        by(&buffer.allocated)
    );
    Some((text, buffer.allocated.stack))
}

/// Where a buffer came from and, if it is gone, how it went.
fn history(buffer: &Described) -> Vec<Passage> {
    let (birth, death) = match buffer.origin {
        Origin::Allocated | Origin::Chunk | Origin::Array | Origin::Heap => ("allocated", "freed"),
        Origin::Image | Origin::Physical => ("created", "destroyed"),
        Origin::Reserved => ("reserved", "freed"),
        Origin::Mapped => ("mapped", "unmapped"),
        Origin::Imported => ("imported", "closed"),
        Origin::Registered => ("registered", "unregistered"),
        Origin::Global => ("looked up", "unloaded"),
    };
    let death = if buffer.phase == Phase::Ended {
        "shut down"
    } else {
        death
    };
    let site = buffer.allocated;
    let born = (
        format!("buffer {} {birth}{}", range(buffer.span), by(&site)),
        site.stack,
    );
    let died = buffer.ended.filter(|_| !buffer.phase.is_live());
    [born]
        .into_iter()
        .chain(died.map(|site| (format!("{death}{}", by(&site)), site.stack)))
        .collect()
}

fn operation(lead: &str, work: &Operation) -> Passage {
    let what = match &work.kernel {
        Some(name) => format!("{}, launched", kernel_named(name)),
        None => "work, submitted".into(),
    };
    (format!("{lead} {what}{}", by(&work.site)), work.site.stack)
}

/// Where in its grid a kernel faulted.
pub(super) fn culprit(culprit: &Culprit) -> String {
    let threads = culprit.threads.map(|Threads { block, first, last }| {
        let (block, first, last) = (index(block), index(first), index(last));
        match first == last {
            true => format!(", block {block}, thread {first}"),
            false => format!(", block {block}, one of the threads {first} to {last}"),
        }
    });
    let colon = if culprit.source.is_empty() { "" } else { ":" };
    format!(
        "in {}{}{colon}",
        kernel_named(&culprit.kernel),
        threads.unwrap_or_default()
    )
}

fn operand((role, buffer): &(Role, Described)) -> Passage {
    let role = match role {
        Role::Source => "source".into(),
        Role::Destination => "destination".into(),
        Role::Argument(index) | Role::Within(index) => format!("argument {index}"),
        Role::Range => "range".into(),
        Role::Indirect => "reachable".into(),
    };
    let (place, site) = (range(buffer.span), buffer.allocated);
    let (subject, fate) = (subject(buffer), fate(buffer));
    if !buffer.is_guarded {
        return (format!("  {role}: {place}, {subject}{fate}"), StackId::NONE);
    }
    let text = format!(
        "  {role}: {place}, {subject} with guard pages{fate}, allocated{}",
        by(&site)
    );
    (text, site.stack)
}
