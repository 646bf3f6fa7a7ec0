//! Runs a tree of processes under the checker, and gathers what they all reported.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{env, io};

use super::child::{self, Signals};
use super::descendants::Descendants;
use super::inbox::Inbox;
use super::say;
use crate::embed;
use devsan_common::report::merge::Merged;
use devsan_common::report::record::LAUNCHERS;

/// How often the processes that outlive the program are looked for.
const LINGER_POLL: Duration = Duration::from_millis(20);

/// How to run a program.
#[derive(Clone, Copy, Default)]
pub(super) struct Launch<'a> {
    /// Its `DEVSAN_OPTIONS`.
    pub options: &'a str,
    /// Where report files stay, if anywhere.
    pub report_dir: Option<&'a Path>,
    /// When to kill it and every process below it.
    pub timeout: Option<Duration>,
    /// How long to wait for the processes that outlive it.
    pub linger: Duration,
}

pub(super) struct Outcome {
    /// A program that cannot be started gives 126 or 127, as in a shell.
    pub status: ExitStatus,
    pub has_timed_out: bool,
    pub merged: Merged,
}

impl Launch<'_> {
    pub fn run(self, command: &mut Command) -> io::Result<Outcome> {
        let inbox = Inbox::new(self.report_dir)?;
        self.set_environment(command, &inbox.prefix())?;
        let descendants = Descendants::of(inbox.prefix());
        let signals = Signals::take();
        let (status, has_timed_out, still_running) = inbox.listen(|| {
            let (status, has_timed_out) = child::run(command, &signals, self.timeout)
                .unwrap_or_else(|why| (cannot_run(command, &why), false));
            let find = || descendants.find(&inbox.unfinished());
            let deadline = Instant::now() + self.linger;
            let mut left = find();
            while !left.is_empty()
                && status.signal().is_none()
                && Instant::now() < deadline
                && !signals.interrupt(LINGER_POLL)
            {
                left = find();
            }
            while has_timed_out && left.drain(..).filter(|process| process.kill()).count() > 0 {
                left = find();
            }
            (status, has_timed_out, left)
        });
        drop(signals);
        let mut merged = inbox.gather()?;
        merged.still_running = still_running
            .into_iter()
            .map(|process| process.name)
            .collect();
        Ok(Outcome {
            status,
            has_timed_out,
            merged,
        })
    }

    fn set_environment(self, command: &mut Command, prefix: &Path) -> io::Result<()> {
        let preload = preload(&embed::library_path()?, &variable(command, "LD_PRELOAD"));
        // Launchers above this one want the reports too.
        let launchers = join(prefix, "\n", &variable(command, LAUNCHERS));
        // GCC's AddressSanitizer insists on being the first library, which matters only to one that
        // replaces `malloc`. The user's own setting comes later, and wins.
        let asan = join(
            "verify_asan_link_order=0",
            ":",
            &variable(command, "ASAN_OPTIONS"),
        );
        command
            .env("LD_PRELOAD", preload)
            .env(LAUNCHERS, launchers)
            .env("ASAN_OPTIONS", asan)
            .env(devsan_common::options::VARIABLE, self.options);
        Ok(())
    }
}

fn cannot_run(command: &Command, why: &io::Error) -> ExitStatus {
    say(format_args!(
        "cannot run {}: {why}",
        command.get_program().display()
    ));
    let code = if why.kind() == io::ErrorKind::NotFound {
        127
    } else {
        126
    };
    ExitStatus::from_raw(code << 8)
}

/// What `command` would see.
fn variable(command: &Command, name: &str) -> OsString {
    match command.get_envs().find(|(key, _)| *key == name) {
        Some((_, value)) => value.unwrap_or_default().into(),
        None => env::var_os(name).unwrap_or_default(),
    }
}

fn join(first: impl Into<OsString>, separator: &str, rest: &OsStr) -> OsString {
    let mut all = first.into();
    if !rest.is_empty() {
        all.push(separator);
        all.push(rest);
    }
    all
}

/// Ours goes first, since the user's may be the GPU runtime itself. Any other copy of ours goes.
pub(super) fn preload(library: &Path, users: &OsStr) -> OsString {
    let entries = users
        .as_bytes()
        .split(|byte| b": ".contains(byte))
        .map(OsStr::from_bytes);
    entries
        .filter(|entry| Path::new(entry).file_name() != library.file_name())
        .fold(library.into(), |all, entry| join(all, ":", entry))
}
