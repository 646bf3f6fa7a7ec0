//! A suppression file that hides the bugs known today, and no others.

use std::io::{self, Write};

use devsan_shadow::Kind;

use crate::report::merge::Merged;
use crate::report::suppressions::{ANY_KIND, FINGERPRINT};
use crate::report::text::{headline, inert};

pub(super) fn write(merged: &Merged, out: &mut dyn Write) -> io::Result<()> {
    for bug in &merged.bugs {
        // A rule cannot name a kind that only a later release knows.
        let mut known = Kind::ALL.into_iter().map(Kind::name);
        let kind = known
            .find(|&kind| kind == bug.finding.kind)
            .unwrap_or(ANY_KIND);
        let rule = format!("{kind}:{FINGERPRINT}{}", bug.finding.fingerprint);
        writeln!(out, "# {}\n{}", headline(&bug.finding), inert(&rule))?;
    }
    Ok(())
}
