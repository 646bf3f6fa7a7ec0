//! `devsan inject`: the launcher's side of [`sweep`].

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use clap::ValueHint;

use super::flags::Flags;
use super::simulate::Simulation;
use super::{cannot, child, launcher, report, say};
use crate::embed;
use devsan_common::injection;
use devsan_common::report::format::summary;
use devsan_common::report::merge::Merged;
use devsan_common::report::record::{Frame, unique_name};
use devsan_common::report::text::{counted, headline};

/// Giving up, even by `abort`, is a way to handle a failed allocation. These are not.
const CRASHES: [i32; 4] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE];
const INTERRUPTS: [i32; 4] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT];

/// Check a program's error paths, by failing each of its allocation sites in turn
///
/// The program runs once as it is, and then once for each stack that allocates, whose first
/// allocation fails as out of memory. It may then exit with any code.
///
/// The exit code is 23 if any run has a finding; else 1 if an error path crashes; else that of the
/// first run, as for `devsan run`.
#[derive(clap::Args)]
pub(super) struct Args {
    /// Stop after this many sites
    #[arg(long, value_name = "N", default_value_t = 1000)]
    max_sites: u64,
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
        let run = |folder: Option<&Folder>| {
            let mut command = Command::new(&self.command[0]);
            command
                .args(&self.command[1..])
                .env_remove(injection::VARIABLE);
            command.envs(folder.map(|folder| (injection::VARIABLE, &folder.0)));
            self.simulation.prepare(&mut command)?;
            launcher::launch(&mut command, &text, options.report_dir.as_deref())
                .inspect(|(_, merged)| report::name_skipped(merged))
        };

        let (first_status, mut first) = run(None)?;
        self.simulation.conclude(first_status, &mut first);
        let known = findings(&first);
        let folder = Folder::new()?;
        let (mut status, mut sites, mut bad_paths) = (first_status, 0, Vec::new());
        let (mut found, mut crashed) = (!known.is_empty(), false);
        while first.totals().allocations > 0 && !is_interrupted(status) {
            if sites == self.max_sites {
                say("--max-sites is reached; there may be more sites");
                break;
            }
            let merged;
            (status, merged) = run(Some(&folder))?;
            found |= !merged.bugs.is_empty();
            let Some(site) = folder.take_claim()? else {
                break;
            };
            sites += 1;
            say(format_args!("that was site {sites}, {site}"));

            let mut outcome: Vec<_> = findings(&merged).difference(&known).cloned().collect();
            if let Some(signal) = status.signal().filter(|signal| CRASHES.contains(signal)) {
                outcome.push(format!("a crash by signal {signal}"));
                crashed = true;
            }
            if !outcome.is_empty() {
                bad_paths.push((sites, site, outcome));
            }
        }
        drop(folder);

        for (number, site, outcome) in &bad_paths {
            say(format_args!("when site {number} fails, {site}:"));
            outcome.iter().for_each(|it| say(format_args!("    {it}")));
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
            () if crashed => 1,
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
fn is_interrupted(status: ExitStatus) -> bool {
    let signal = status.signal().or(status.code().map(|code| code - 128));
    signal.is_some_and(|signal| INTERRUPTS.contains(&signal))
}

struct Folder(PathBuf);

impl Folder {
    fn new() -> io::Result<Self> {
        let create = |parent: PathBuf| {
            let folder = std::path::absolute(parent.join(format!("devsan-{}", unique_name())))?;
            DirBuilder::new()
                .mode(0o700)
                .create(&folder)
                .map(|()| Self(folder))
        };
        let mut attempts = embed::temporary_folders().into_iter().map(create);
        attempts
            .find_map(Result::ok)
            .ok_or_else(|| io::Error::other("no temporary folder can be written to; set TMPDIR"))
    }

    /// Where an allocation failed in the last run, if one did.
    fn take_claim(&self) -> io::Result<Option<String>> {
        let claim = self.0.join(injection::CLAIM);
        let json = match fs::read(&claim) {
            Err(why) if why.kind() == io::ErrorKind::NotFound => return Ok(None),
            json => json.map_err(cannot("read", &claim))?,
        };
        fs::remove_file(&claim).map_err(cannot("remove", &claim))?;
        // The process may have been killed as it wrote.
        let frames: Vec<Frame> = serde_json::from_slice(&json).unwrap_or_default();
        Ok(Some(describe(&frames)))
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// Sites often share a wrapper, so this names its callers too.
fn describe(frames: &[Frame]) -> String {
    const NAMED: usize = 4;
    let name = |frame: &Frame| {
        let file = frame.file.as_ref().or(frame.module.as_ref());
        let file = file
            .and_then(|it| Path::new(it).file_name())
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
