//! A suppression file that hides the bugs known today, and no others.

use std::io::{self, Write};

use crate::report::merge::Merged;
use crate::report::suppressions::FINGERPRINT;
use crate::report::text::{headline, inert};

pub(super) fn write(merged: &Merged, out: &mut dyn Write) -> io::Result<()> {
    for bug in &merged.bugs {
        let rule = format!(
            "{}:{FINGERPRINT}{}",
            bug.finding.kind, bug.finding.fingerprint
        );
        writeln!(out, "# {}\n{}", headline(&bug.finding), inert(&rule))?;
    }
    Ok(())
}
