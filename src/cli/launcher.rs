//! Runs a tree of processes under the checker, and gathers what they all reported.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::{env, io};

use super::{cannot, child, say};
use crate::embed;
use devsan_common::report::merge::{Merged, Merger};
use devsan_common::report::record::{LAUNCHERS, unique_name};

/// Runs `command` with `options` as its `DEVSAN_OPTIONS`. Report files stay in `report_dir`, if
/// there is one. A program that cannot be started gives 126 or 127, as in a shell.
pub(super) fn launch(
    command: &mut Command,
    options: &str,
    report_dir: Option<&Path>,
) -> io::Result<(ExitStatus, Merged)> {
    let preload = preload(&embed::library_path()?, &variable(command, "LD_PRELOAD"));
    let inbox = Inbox::new(report_dir)?;
    // Launchers above this one want the reports too.
    let launchers = join(
        inbox.folder.join(&inbox.name),
        "\n",
        &variable(command, LAUNCHERS),
    );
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
        .env(devsan_common::options::VARIABLE, options);
    let status = child::run(command).unwrap_or_else(|why| {
        say(format_args!(
            "cannot run {}: {why}",
            command.get_program().display()
        ));
        ExitStatus::from_raw(
            if why.kind() == io::ErrorKind::NotFound {
                127
            } else {
                126
            } << 8,
        )
    });
    Ok((status, inbox.gather()?))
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

/// Where the processes of one run put their files.
struct Inbox {
    folder: PathBuf,
    /// Begins each file's name, as the folder may hold other runs too.
    name: String,
    temporary: bool,
}

impl Inbox {
    fn new(report_dir: Option<&Path>) -> io::Result<Self> {
        let name = format!("devsan-{}", unique_name());
        if let Some(folder) = report_dir {
            // Better to fail now than after an hour of tests.
            let trial = folder.join(&name);
            fs::create_dir_all(folder)
                .and_then(|()| File::create_new(&trial))
                .and_then(|_| fs::remove_file(&trial))
                .map_err(cannot("write to", folder))?;
            return Ok(Self {
                folder: folder.into(),
                name,
                temporary: false,
            });
        }
        let create = |parent: PathBuf| {
            let folder = std::path::absolute(parent.join(&name)).ok()?;
            DirBuilder::new()
                .mode(0o700)
                .create(&folder)
                .ok()
                .map(|()| folder)
        };
        let folder = embed::temporary_folders()
            .into_iter()
            .find_map(create)
            .ok_or_else(|| {
                io::Error::other(
                    "no temporary folder can be written to; set TMPDIR, or give --report-dir",
                )
            })?;
        Ok(Self {
            folder,
            name,
            temporary: true,
        })
    }

    fn gather(&self) -> io::Result<Merged> {
        let mut merger = Merger::default();
        match super::report::list(&self.folder) {
            Ok(entries) => {
                let ours = |entry: &&fs::DirEntry| {
                    entry
                        .file_name()
                        .as_bytes()
                        .starts_with(self.name.as_bytes())
                };
                entries
                    .iter()
                    .filter(ours)
                    .try_for_each(|entry| merger.read_file(&entry.path()))?;
            }
            // The program has cleaned up too well.
            Err(why) => merger.skip(&self.folder.display().to_string(), why),
        }
        Ok(merger.finish())
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        if self.temporary {
            let _ = fs::remove_dir_all(&self.folder);
        }
    }
}
