//! What a picture of a finding shows.

use devsan_common::report::record::Layout;
use devsan_shadow::{BadFree, Finding, Problem, Span};

/// `None` if the finding is not about a place in or near a buffer.
pub(super) fn of(finding: &Finding) -> Option<Layout> {
    let at = |len| Span::new(finding.address, len);
    let access = match finding.problem {
        Problem::Overlap {
            source,
            destination,
            ..
        } => return Some(between(source, destination, false)),
        Problem::OutOfBounds { span, .. } => span,
        Problem::Written { ref damage, .. } => damage.span,
        Problem::BadAccess(ref access) => at(access.width),
        Problem::UnwrittenCopy { unwritten, .. } => unwritten.longest,
        Problem::UnwrittenInput { input, .. } => input,
        Problem::StaleUse { len, .. } => at(len.unwrap_or(0)),
        Problem::StaleFree
        | Problem::StaleReplay { .. }
        | Problem::BadFree(BadFree::Interior)
        | Problem::DeviceFault { located: true, .. } => at(0),
        _ => return None,
    };
    let buffer = finding.buffer?;
    // A stray write beside a buffer is often found as that is being freed.
    let is_beside =
        matches!(finding.problem, Problem::Written { .. }) && !buffer.span.contains(access.start);
    let freed = !buffer.phase.is_live() && !is_beside;
    Some(between(buffer.span, access, freed))
}

fn between(buffer: Span, access: Span, freed: bool) -> Layout {
    Layout {
        buffer_bytes: buffer.len,
        freed,
        offset: access.start.wrapping_sub(buffer.start).cast_signed(),
        access_bytes: access.len,
    }
}
