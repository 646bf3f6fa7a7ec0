//! `devsan inject`: the launcher's side of [`injection`].

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{fs, io};

use clap::ValueHint;

use super::child::{self, INTERRUPTS};
use super::flags::Flags;
use super::inbox::TemporaryFolder;
use super::input::Input;
use super::launcher::{Launch, Outcome};
use super::simulate::Simulation;
use super::{cannot, report, say, seconds};
use devsan_common::injection::{self, CRASHES};
use devsan_common::options::USAGE_EXIT;
use devsan_common::report::format::summary;
use devsan_common::report::merge::Merged;
use devsan_common::report::record::Frame;
use devsan_common::report::text::{counted, headline};

/// An error path hangs if it takes so many times as long as the first run, and [`GRACE`] more.
const SLOWDOWN: u32 = 10;
const GRACE: Duration = Duration::from_secs(5);

/// Check a program's error paths, by failing each of its allocation sites in turn
///
/// The program runs once as it is, and then once for each stack that allocates, whose first
/// allocation fails as out of memory. It may then exit with any code.
///
/// The exit code is 23 if any run has a finding; else 1 if an error path crashes or hangs; else that of the
/// first run, as for `devsan run`.
#[derive(clap::Args)]
pub(super) struct Args {
    /// Stop after this many sites
    #[arg(long, value_name = "N", default_value_t = 1000)]
    max_sites: u64,
    /// Take an error path for hung after so long [default: 10 times the first run, and 5 more]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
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
}

impl Args {
    pub fn execute(self) -> io::Result<u8> {
        let (options, text) = self.flags.resolve()?;
        report::load_rules(options.suppressions.as_deref(), false)?;
        let folder = TemporaryFolder::new()?;
        let (mut input, mut is_incomplete) = (Input::new(&folder.0)?, false);
        // Only the first run has no limit, and no failure.
        let mut run = |timeout: Option<Duration>| {
            let mut command = Command::new(&self.command[0]);
            command
                .args(&self.command[1..])
                .stdin(input.for_next_run()?)
                .env_remove(injection::VARIABLE);
            command.envs(timeout.map(|_| (injection::VARIABLE, &folder.0)));
            self.simulation.prepare(&mut command)?;
            let launch = Launch {
                options: &text,
                report_dir: options.report_dir.as_deref(),
                timeout,
                linger: self.linger,
            };
            launch.run(&mut command).inspect(|outcome| {
                report::name_skipped(&outcome.merged);
                is_incomplete |= !outcome.merged.skipped.is_empty();
            })
        };

        let began = Instant::now();
        let Outcome {
            status: first_status,
            merged: mut first,
            ..
        } = run(None)?;
        let timeout = self.timeout.unwrap_or(began.elapsed() * SLOWDOWN + GRACE);
        self.simulation.conclude(first_status, &mut first);
        let known = findings(&first);
        let (mut status, mut sites, mut bad_paths) = (first_status, 0, Vec::new());
        let (mut found, mut has_failed) = (!known.is_empty(), false);
        while first.totals().allocations > 0 && !is_interrupted(status) {
            if sites == self.max_sites {
                say("--max-sites is reached; there may be more sites");
                break;
            }
            let outcome = run(Some(timeout))?;
            status = outcome.status;
            found |= !outcome.merged.bugs.is_empty();
            let Some(claim) = take(&folder.0.join(injection::CLAIM))? else {
                if outcome.has_timed_out {
                    say(
                        "a run passed --timeout before any allocation failed; there may be more sites",
                    );
                    has_failed = true;
                }
                break;
            };
            // The process may have been killed as it wrote.
            let site = describe(&serde_json::from_slice::<Vec<_>>(&claim).unwrap_or_default());
            sites += 1;
            say(format_args!("that was site {sites}, {site}"));

            let mut bugs: Vec<_> = findings(&outcome.merged)
                .difference(&known)
                .cloned()
                .collect();
            let failure = match crash(&outcome, &folder.0)? {
                Some(signal) => Some(format!("a crash by signal {signal}")),
                None => outcome
                    .has_timed_out
                    .then(|| format!("a hang, for {timeout:.1?}")),
            };
            has_failed |= failure.is_some();
            bugs.extend(failure);
            if !bugs.is_empty() {
                bad_paths.push((sites, site, bugs));
            }
        }
        drop(folder);

        for (number, site, bugs) in &bad_paths {
            say(format_args!("when site {number} fails, {site}:"));
            bugs.iter().for_each(|bug| say(format_args!("    {bug}")));
        }
        let verdict = report::verdict(&first, options.exitcode, options.require_device);
        say(format_args!(
            "{} with no failure; failed {} in turn, {} with a bug on the error path{}",
            counted(first.bugs.len() as u64, "finding"),
            counted(sites, "allocation site"),
            bad_paths.len(),
            summary::simulation(&first),
        ));
        Ok(match () {
            () if is_interrupted(status) => child::imitate(status),
            () if found => options.exitcode,
            () if has_failed => 1,
            () if is_incomplete && first_status.success() => USAGE_EXIT,
            () if first_status.success() => verdict,
            () => child::imitate(first_status),
        })
    }
}

fn findings(merged: &Merged) -> BTreeSet<String> {
    merged
        .bugs
        .iter()
        .map(|bug| headline(&bug.finding))
        .collect()
}

/// A shell or an interpreter may turn the signal into an exit code.
fn signal_behind(status: ExitStatus) -> Option<i32> {
    status.signal().or(status.code().map(|code| code - 128))
}

fn is_interrupted(status: ExitStatus) -> bool {
    signal_behind(status).is_some_and(|signal| INTERRUPTS.contains(&signal))
}

/// The signal by which a process of the run crashed, if one did.
fn crash(Outcome { status, merged, .. }: &Outcome, folder: &Path) -> io::Result<Option<i32>> {
    let told = take(&folder.join(injection::CRASH))?.and_then(|bytes| bytes.first().copied());
    // A program that has reached its exit handlers may have picked such a code itself.
    let is_cut_short = status.signal().is_some() || merged.processes.iter().any(|run| !run.ended);
    let seen = signal_behind(*status).filter(|signal| is_cut_short && CRASHES.contains(signal));
    Ok(seen.or(told.map(i32::from)))
}

/// Reads and removes a file, if the last run has left it.
fn take(path: &Path) -> io::Result<Option<Vec<u8>>> {
    let bytes = match fs::read(path) {
        Err(why) if why.kind() == io::ErrorKind::NotFound => return Ok(None),
        bytes => bytes.map_err(cannot("read", path))?,
    };
    fs::remove_file(path).map_err(cannot("remove", path))?;
    Ok(Some(bytes))
}

/// Sites often share a wrapper, so this names its callers too.
fn describe(frames: &[Frame]) -> String {
    const NAMED: usize = 4;
    let name = |frame: &Frame| {
        let file = frame.file.as_ref().or(frame.module.as_ref());
        let file = file
            .and_then(|path| Path::new(path).file_name())
            .unwrap_or_default();
        let place = match frame.line {
            Some(line) => format!(":{line}"),
            None => format!("+{:#x}", frame.offset.unwrap_or(0)),
        };
        let function = frame.function.as_deref().unwrap_or("?");
        format!("{function} ({}{place})", file.display())
    };
    let only_vendors = frames.iter().all(|frame| frame.vendor);
    let users = frames.iter().filter(|frame| only_vendors || !frame.vendor);
    match &users.take(NAMED).map(name).collect::<Vec<_>>()[..] {
        [] => "at an unknown place".into(),
        names => format!("in {}", names.join(" < ")),
    }
}
