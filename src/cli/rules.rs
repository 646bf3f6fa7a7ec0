//! The suppression file of one `devsan run`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::{cannot, flags, say};
use crate::embed;
use devsan_common::report::format::baseline;
use devsan_common::report::merge::Merged;
use devsan_common::report::record::unique_name;
use devsan_common::report::text::counted;

/// A copy of rules that came through a pipe. A pipe can be read once, and each process needs them.
pub(super) struct Spool(PathBuf);

impl Spool {
    /// Points `path` and the option text at a copy, unless `path` is a file that all can open.
    pub fn unless_file(path: &mut PathBuf, options: &mut String) -> io::Result<Option<Self>> {
        // Such a name means another file, or none, in a child that has closed the descriptor.
        let is_descriptor = ["/dev/fd", "/dev/stdin", "/proc/self"]
            .iter()
            .any(|folder| path.starts_with(folder));
        if !is_descriptor && fs::metadata(&path).map_or(true, |metadata| metadata.is_file()) {
            return Ok(None);
        }
        let bytes = fs::read(&path).map_err(cannot("read suppressions", path))?;
        let create = |folder: PathBuf| {
            let path =
                std::path::absolute(folder.join(format!("devsan-{}.supp", unique_name()))).ok()?;
            let file = File::options()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(&path)
                .ok()?;
            Some((Self(path), file))
        };
        let created = embed::temporary_folders().into_iter().find_map(create);
        let (spool, mut file) = created
            .ok_or_else(|| io::Error::other("no temporary folder can be written to; set TMPDIR"))?;
        file.write_all(&bytes).map_err(cannot("write", &spool.0))?;
        flags::append_path(options, "suppressions", &spool.0)?;
        path.clone_from(&spool.0);
        Ok(Some(spool))
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// The file that `--update-baseline` rewrites. It is made if it is missing.
pub(super) fn open_baseline(path: Option<&Path>) -> io::Result<PathBuf> {
    let path = path.filter(|path| path.is_file() || !path.exists());
    let path = path.ok_or_else(|| {
        io::Error::other("--update-baseline needs --suppressions FILE, with a regular file")
    })?;
    let opened = File::options().append(true).create(true).open(path);
    opened
        .and_then(|_| path.canonicalize())
        .map_err(cannot("write", path))
}

/// Why a rule that hid nothing in this run may still be needed.
fn doubt(merged: &Merged, succeeded: bool, is_simulated: bool) -> Option<&'static str> {
    let is_cut_short = merged.processes.iter().any(|run| !run.leak_check);
    let doubts = [
        (!succeeded, "the program failed"),
        (merged.totals().is_zero(), "nothing was checked"),
        (!merged.unchecked.is_empty(), "a child was not checked"),
        (!merged.still_running.is_empty(), "a child is still running"),
        (
            !merged.warnings.is_empty(),
            "a warning says that a check did not run",
        ),
        (is_cut_short, "a process had no leak check"),
        (!merged.skipped.is_empty(), "a report could not be read"),
        (is_simulated, "a simulated GPU does not show every bug"),
    ];
    doubts
        .into_iter()
        .find_map(|(holds, why)| holds.then_some(why))
}

/// Adds rules for the run's findings, and drops those of bugs that the run proves fixed.
pub(super) fn update_baseline(
    path: &Path,
    merged: &Merged,
    succeeded: bool,
    is_simulated: bool,
) -> io::Result<()> {
    let doubt = doubt(merged, succeeded, is_simulated);
    let (old, mut new) = (fs::read(path).map_err(cannot("read", path))?, Vec::new());
    let unused = baseline::refresh(&old, merged, doubt.is_none(), &mut new)?;
    // Other runs may be reading the file, and must see the old one or the new one.
    let draft = path.with_added_extension(unique_name());
    let replaced = File::create_new(&draft)
        .and_then(|mut file| file.write_all(&new).and_then(|()| file.sync_all()))
        .and_then(|()| fs::set_permissions(&draft, fs::metadata(path)?.permissions()))
        .and_then(|()| fs::rename(&draft, path));
    replaced
        .inspect_err(|_| _ = fs::remove_file(&draft))
        .map_err(cannot("write", path))?;
    let added = merged
        .bugs
        .iter()
        .map(|bug| 1 + bug.other_buffers.len() as u64);
    let added = counted(added.sum(), "rule");
    let dropped = match (doubt, unused.out_of_reach) {
        (Some(why), _) => format!("none, as {why}"),
        (None, 0) => unused.dropped.to_string(),
        (None, kept) => format!(
            "{}; kept {kept} whose bugs were found with other options",
            unused.dropped
        ),
    };
    say(format_args!(
        "{}: added {added} and dropped {dropped}",
        path.display()
    ));
    Ok(())
}
