//! JUnit XML: one failed test case per bug.

use std::io::{self, Write};

use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use super::{bug_text, summary};
use crate::report::fold::short_name;
use crate::report::merge::{Bug, Merged};
use crate::report::text::{Style, headline, inert};

pub(super) fn write(merged: &Merged, style: Style, out: &mut dyn Write) -> io::Result<()> {
    let style = Style {
        color: false,
        ..style
    };
    let mut suite = TestSuite::new("devsan");
    suite.add_test_cases(merged.bugs.iter().map(|bug| failure(merged, bug, style)));
    if merged.bugs.is_empty() {
        // Several CI systems take a file with no test case for an error.
        let status = if merged.processes.is_empty() {
            TestCaseStatus::skipped()
        } else {
            TestCaseStatus::success()
        };
        let mut case = TestCase::new("no findings", status);
        case.set_classname("devsan");
        suite.add_test_case(case);
    }
    if let Some(skips) = summary::skips(merged) {
        let mut status = TestCaseStatus::skipped();
        status.set_message(format!("ran on a simulated GPU, with {skips}"));
        let mut case = TestCase::new("kernels that the simulated GPU cannot run", status);
        case.set_classname("devsan");
        suite.add_test_case(case);
    }
    suite.set_system_out(summary::closing(merged, style));
    let mut report = Report::new("devsan");
    report.add_test_suite(suite);
    report.serialize(out).map_err(io::Error::other)
}

fn failure(merged: &Merged, bug: &Bug, style: Style) -> TestCase {
    let finding = &bug.finding;
    let mut status = TestCaseStatus::non_success(NonSuccessKind::Failure);
    status
        .set_type(inert(&finding.kind))
        .set_message(headline(finding))
        .set_description(bug_text(merged, bug, style));

    // CI systems follow a test by its name, so that has no line number in it.
    let site = finding.site();
    let function = site
        .and_then(|site| site.function.as_deref())
        .unwrap_or("<unknown>");
    let culprit = match &finding.suspect {
        Some(kernel) => format!("kernel {}", short_name(kernel)),
        None => function.into(),
    };
    let name = format!("{} in {culprit} [{}]", finding.kind, finding.fingerprint);
    let mut case = TestCase::new(inert(&name), status);
    case.set_classname(inert(&format!("devsan.{}", finding.kind)));
    case.add_property(("count", bug.count.to_string().as_str()));
    if let Some((file, line)) = site.and_then(|site| site.file.as_ref().zip(site.line)) {
        case.extra.insert("file".into(), inert(file).into());
        case.extra.insert("line".into(), line.to_string().into());
    }
    case
}
