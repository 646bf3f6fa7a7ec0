//! `devsan report`, and what `devsan run` shares with it.

use std::fs::{self, DirEntry, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use super::{cannot, say};
use devsan_common::options::{Options, USAGE_EXIT};
use devsan_common::report::format::Format;
use devsan_common::report::memory::PARTIAL;
use devsan_common::report::merge::{Merged, Merger};
use devsan_common::report::record::{NO_DEVICE_MESSAGE, POOL_STAYED_ON, UNCHECKED_EXIT};
use devsan_common::report::suppressions::Suppressions;
use devsan_common::report::text::Style;

/// Merge stored reports, so that a bug which many processes met is one finding
#[derive(clap::Args)]
pub(super) struct Args {
    /// Folders that report_dir named, or files from them. Folders inside are read too
    #[arg(required = true, value_name = "DIR")]
    sources: Vec<PathBuf>,
    #[arg(long, value_enum, default_value = "text", ignore_case = true)]
    format: Format,
    /// Write to FILE instead of standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Print every frame and whole names
    #[arg(long)]
    full_stacks: bool,
    /// Leave out the findings that the rules in FILE match
    #[arg(long, value_name = "FILE")]
    suppressions: Option<PathBuf>,
    /// Name the suppression rules that hid nothing, in the runs or now
    #[arg(long)]
    list_unused: bool,
    /// Exit with 23 if there is a finding; else with 2 if some input was skipped, or 24 if there is no report
    #[arg(long)]
    fail_on_findings: bool,
    /// Exit with 24 if no device call was checked
    #[arg(long)]
    require_device: bool,
}

impl Args {
    pub fn execute(self) -> io::Result<u8> {
        let mut options = Options::from_environment().map_err(io::Error::other)?;
        options.full_stacks |= self.full_stacks;
        let mut rules = load_rules(self.suppressions.as_deref(), self.list_unused)?;
        let mut merger = Merger::default();
        for source in &self.sources {
            if fs::metadata(source)
                .map_err(cannot("read", source))?
                .is_dir()
            {
                read_folder(&mut merger, list(source).map_err(cannot("read", source))?)?;
            } else {
                merger.read_file(source)?;
            }
        }
        let mut merged = merger.finish();
        let unclaimed = rules.unclaimed();
        merged.suppress(&mut rules);
        merged.share_rules(unclaimed);

        name_skipped(&merged);
        if self.list_unused {
            name_unused(&rules, &merged);
        }
        if let Some(path) = &self.output {
            Output::new(self.format, path)?.write(&merged, &options)?;
        } else {
            write(
                self.format,
                &merged,
                Style::choose(&options, &io::stdout()),
                io::stdout().lock(),
            )?;
        }
        let on_findings = if self.fail_on_findings {
            options.exitcode
        } else {
            0
        };
        if self.fail_on_findings && merged.bugs.is_empty() {
            if !merged.skipped.is_empty() {
                say("--fail-on-findings does not pass on input that could not be read");
                return Ok(USAGE_EXIT);
            }
            if merged.processes.is_empty() {
                say("--fail-on-findings does not pass with no report to read");
                return Ok(UNCHECKED_EXIT);
            }
        }
        Ok(verdict(&merged, on_findings, self.require_device))
    }
}

/// A folder's entries, in an order that does not depend on the file system.
pub(super) fn list(folder: &Path) -> io::Result<Vec<DirEntry>> {
    let mut entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    entries.retain(|entry| entry.path().extension().is_none_or(|it| it != PARTIAL));
    entries.sort_by_cached_key(DirEntry::file_name);
    Ok(entries)
}

fn read_folder(merger: &mut Merger, entries: Vec<DirEntry>) -> io::Result<()> {
    for entry in entries {
        let path = entry.path();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            match list(&path) {
                Ok(entries) => read_folder(merger, entries)?,
                Err(why) => merger.skip(&path.display().to_string(), why),
            }
        } else if path.is_file() {
            merger.read_file(&path)?;
        } else {
            // A pipe would block for ever, and a link to a folder may lead in a circle.
            merger.skip(&path.display().to_string(), "not a regular file");
        }
    }
    Ok(())
}

pub(super) fn load_rules(path: Option<&Path>, list_unused: bool) -> io::Result<Suppressions> {
    match path {
        Some(path) => Suppressions::load(path).map_err(io::Error::other),
        None if list_unused => Err(io::Error::other("--list-unused needs --suppressions FILE")),
        None => Ok(Suppressions::default()),
    }
}

pub(super) fn name_skipped(merged: &Merged) {
    merged
        .skipped
        .iter()
        .for_each(|what| say(format_args!("skipped {what}")));
}

/// `devsan report` on a reused folder would show bugs that may have been fixed since.
pub(super) fn name_old_findings(folder: &Path) {
    let has_finding = |path: &PathBuf| {
        let mut merger = Merger::default();
        path.is_file() && merger.read_file(path).is_ok() && !merger.finish().bugs.is_empty()
    };
    let entries = list(folder).unwrap_or_default();
    if entries
        .iter()
        .map(DirEntry::path)
        .any(|path| has_finding(&path))
    {
        say(format_args!(
            "{} already holds findings of another run; `devsan report` will show those too",
            folder.display()
        ));
    }
}

pub(super) fn name_unused(rules: &Suppressions, merged: &Merged) {
    for rule in rules
        .rules()
        .iter()
        .filter(|rule| !merged.suppressed.contains_key(&rule.to_string()))
    {
        say(format_args!(
            "unused suppression on line {}: {rule}",
            rule.line
        ));
    }
}

/// Prints the bugs that were hidden only because a rule served another line in another process.
pub(super) fn share_rules(merged: &mut Merged, rules: Suppressions, style: Style) {
    let pids: Vec<_> = merged.processes.iter().map(|run| run.process.pid).collect();
    let remarks = [
        "The rule for these callers also hid another line, in another process. Either may be new."
            .into(),
    ];
    for bug in merged.share_rules(rules) {
        let text = style.finding(pids[bug.witness], &bug.finding, &remarks);
        let _ = io::stderr().write_all(text.as_bytes());
    }
}

/// The exit code that the reports call for.
pub(super) fn verdict(merged: &Merged, on_findings: u8, require_device: bool) -> u8 {
    if !merged.bugs.is_empty() {
        on_findings
    } else if require_device && merged.totals().is_zero() {
        say(NO_DEVICE_MESSAGE);
        UNCHECKED_EXIT
    } else if merged.has_unwanted_pool {
        say(POOL_STAYED_ON);
        UNCHECKED_EXIT
    } else {
        0
    }
}

/// A file that a report will go to.
pub(super) struct Output<'a> {
    format: Format,
    path: &'a Path,
}

impl<'a> Output<'a> {
    /// Empties the file at once: a bad path shows before the run, and a stale report never stays.
    pub fn new(format: Format, path: &'a Path) -> io::Result<Self> {
        let output = Self { format, path };
        output
            .create()
            .map_err(cannot("write", path))
            .map(|_| output)
    }

    pub fn write(&self, merged: &Merged, options: &Options) -> io::Result<()> {
        let written = self
            .create()
            .and_then(|file| write(self.format, merged, Style::uncolored(options), file));
        written.map_err(cannot("write", self.path))
    }

    fn create(&self) -> io::Result<File> {
        self.path.parent().map_or(Ok(()), fs::create_dir_all)?;
        File::create(self.path)
    }
}

fn write(format: Format, merged: &Merged, style: Style, out: impl Write) -> io::Result<()> {
    let mut out = BufWriter::new(out);
    format.write(merged, style, &mut out)?;
    out.flush()
}
