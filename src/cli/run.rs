//! `devsan run`.
//!
//! It puts the library in `LD_PRELOAD`, its flags in `DEVSAN_OPTIONS`, and a path for report files in
//! `DEVSAN_LAUNCHERS`. Each process below it sends its records to that [inbox](super::inbox).
//! A launcher inside another adds its path to the variable, so both get the reports.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use clap::ValueHint;

use super::flags::{self, Flags};
use super::launcher::{Launch, Outcome};
use super::report::{self, Output};
use super::rules::{self, Spool};
use super::simulate::Simulation;
use super::{child, preloadable, say, seconds};
use devsan_common::options::USAGE_EXIT;
use devsan_common::report::format::{Format, summary};
use devsan_common::report::text::Style;

const FILES: &str = "Files for CI";

const EXAMPLES: &str = "\
Examples:
  devsan run -- python train.py                          check a program
  devsan run --detect-uninitialized -- ./app             find reads of unwritten memory too
  devsan run --simulate ze -- ./app                      run with no GPU
  devsan run --require-device --junit out.xml -- ctest   check a test suite in CI";

/// Run a program, and every process below it, under the checker
///
/// The exit code is the program's own if it fails; else 23 if there is a finding; else 24 if
/// --require-device is on and nothing was checked; else 0.
#[derive(clap::Args)]
#[command(before_help = EXAMPLES)]
pub(super) struct Args {
    /// Wait so long for processes that outlive the program
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = seconds)]
    linger: Duration,
    #[command(flatten)]
    simulation: Simulation,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
    #[command(flatten)]
    flags: Flags,
    /// Write the findings to FILE as JUnit XML
    #[arg(long, value_name = "FILE", help_heading = FILES)]
    junit: Option<PathBuf>,
    /// Write the findings to FILE as SARIF 2.1.0
    #[arg(long, value_name = "FILE", help_heading = FILES)]
    sarif: Option<PathBuf>,
    /// Write the findings and the use of memory to FILE as one web page. It turns --memory on
    #[arg(long, value_name = "FILE", help_heading = FILES)]
    html: Option<PathBuf>,
    /// Rewrite the --suppressions file: add this run's findings, and drop fingerprints that hid nothing
    #[arg(long, help_heading = FILES)]
    update_baseline: bool,
    /// Name the suppression rules that hid nothing
    #[arg(long, help_heading = FILES)]
    list_unused: bool,
}

impl Args {
    pub fn execute(self) -> io::Result<u8> {
        let (mut options, mut text) = self.flags.resolve()?;
        if self.html.is_some() {
            // The user's own setting comes later, and wins.
            text.insert_str(0, "memory=1:");
        }
        // CMake has the test launcher list a program's tests too, and fails the build if that fails.
        options.require_device &= !self.command.iter().any(|word| word == "--gtest_list_tests");
        let mut baseline = None;
        if self.update_baseline {
            baseline = Some(rules::open_baseline(options.suppressions.as_deref())?);
            // Findings are expected, and must not keep a script from running the rest.
            options.exitcode = 0;
            flags::append(&mut text, "exitcode", "0")?;
        }
        let spool = options
            .suppressions
            .as_mut()
            .map(|path| Spool::unless_file(path, &mut text))
            .transpose()?;
        let rules = report::load_rules(options.suppressions.as_deref(), self.list_unused)?;
        let files = [
            (Format::Junit, &self.junit),
            (Format::Sarif, &self.sarif),
            (Format::Html, &self.html),
        ];
        let files = files
            .into_iter()
            .filter_map(|(format, path)| Some(Output::new(format, path.as_ref()?)));
        let files = files.collect::<io::Result<Vec<_>>>()?;

        if let Some(folder) = &options.report_dir {
            report::name_old_findings(folder);
        }

        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]);
        self.simulation.prepare(&mut command)?;
        let launch = Launch {
            options: &text,
            report_dir: options.report_dir.as_deref(),
            timeout: None,
            linger: self.linger,
        };
        let Outcome {
            status, mut merged, ..
        } = launch.run(&mut command)?;

        // This process may go on to die of the program's signal, with no destructor.
        drop(spool);

        self.simulation.conclude(status, &mut merged);
        report::name_skipped(&merged);
        if self.list_unused {
            report::name_unused(&rules, &merged);
        }
        let style = Style::choose(&options, &io::stderr());
        report::share_rules(&mut merged, rules, style);
        let failures = files
            .iter()
            .map(|file| file.write(&merged, &options))
            .chain(baseline.map(|path| {
                rules::update_baseline(&path, &merged, status.success(), self.simulation.is_on())
            }))
            .filter_map(Result::err)
            .map(say)
            .count();
        if merged.totals().is_zero()
            && let Ok(Some(obstacle)) = preloadable::obstacle(&self.command[0])
        {
            say(obstacle);
        }
        let verdict = report::verdict(&merged, options.exitcode, options.require_device);
        if matches!(status.signal(), Some(libc::SIGINT | libc::SIGTERM))
            && merged.totals().allocations > 0
            && merged.profiles().is_empty()
        {
            say("with --memory, a run that is interrupted says what it held and what had grown");
        }
        let closing =
            [summary::peaks, summary::list, summary::closing].map(|part| part(&merged, style));
        let _ = io::stderr().write_all(closing.concat().as_bytes());
        Ok(match (child::imitate(status), verdict) {
            // What could not be read may have been a finding.
            (0, 0) if failures > 0 || !merged.skipped.is_empty() => USAGE_EXIT,
            (0, verdict) => verdict,
            (own, _) => own,
        })
    }
}
