//! `devsan memory`. The process is not disturbed: it keeps a file up to date, and this reads it.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::{cannot, print, report};
use devsan_common::options::{self, Options};
use devsan_common::report::format::summary;
use devsan_common::report::memory::LATEST;
use devsan_common::report::merge::Merger;
use devsan_common::report::record::LAUNCHERS;
use devsan_common::report::text::Style;

/// Say what a running process holds, and which places have grown
#[derive(clap::Args)]
pub(super) struct Args {
    /// A process that runs with --memory, or one above it, such as its `devsan run`
    pid: u32,
}

impl Args {
    pub fn execute(self) -> io::Result<u8> {
        let options = Options::from_environment().map_err(io::Error::other)?;
        fs::metadata(proc(self.pid, ""))
            .map_err(|_| io::Error::other(format!("there is no process {}", self.pid)))?;
        let environment = proc(self.pid, "environ");
        fs::File::open(&environment).map_err(cannot("read", &environment))?;

        let family = family(self.pid);
        let prefixes: BTreeSet<_> = family.iter().filter_map(|&pid| prefix(pid)).collect();
        let mut merger = Merger::default();
        for &pid in &family {
            let files = prefixes.iter().flat_map(|prefix| files(prefix, pid));
            // The others are of killed processes that had the same id.
            if let Some(file) = files.max_by_key(|it| fs::metadata(it).ok()?.modified().ok()) {
                merger.read_file(&file)?;
            }
        }
        let (merged, style) = (merger.finish(), Style::choose(&options, &io::stdout()));
        let profiles = merged.profiles();
        if profiles.is_empty() {
            return Err(io::Error::other(format!(
                "neither process {} nor one below it has recorded an allocation; it must run under \
                 `devsan run --memory`, or with memory=1 and report_dir",
                self.pid
            )));
        }
        let texts = (profiles.iter()).map(|(run, profile)| summary::profile(run, profile, style));
        print(texts.collect::<String>().as_bytes())
    }
}

fn proc(pid: u32, file: &str) -> PathBuf {
    format!("/proc/{pid}/{file}").into()
}

/// A process and all those below it.
fn family(head: u32) -> Vec<u32> {
    let parent_of = |pid| -> Option<u32> {
        let status = fs::read(proc(pid, "status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let parent = status.lines().find_map(|it| it.strip_prefix("PPid:"))?;
        parent.trim().parse().ok()
    };
    let mut children = HashMap::<_, Vec<_>>::new();
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    for pid in entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
        children.entry(parent_of(pid)).or_default().push(pid);
    }
    let (mut family, mut next) = (Vec::new(), vec![head]);
    while let Some(pid) = next.pop() {
        next.extend(children.remove(&Some(pid)).unwrap_or_default());
        family.push(pid);
    }
    family
}

/// What the paths of a process's report files begin with, by the environment that it started with.
fn prefix(pid: u32) -> Option<PathBuf> {
    let environment = fs::read(proc(pid, "environ")).ok()?;
    let variable = |name: &str| {
        let mut entries = environment.split(|&byte| byte == 0);
        entries.find_map(|it| it.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
    };
    if let Some(launchers) = variable(LAUNCHERS) {
        let nearest = launchers.split(|&byte| byte == b'\n').next()?;
        return Some(OsStr::from_bytes(nearest).into());
    }
    let mut options = Options::default();
    let text = str::from_utf8(variable(options::VARIABLE)?).ok()?;
    let dir = options.apply(text).ok().and(options.report_dir)?;
    // Parsing has made a relative path start from our folder, and not from the process's.
    let ours = std::env::current_dir().ok();
    let relative = ours
        .filter(|_| options::is_relative(text, "report_dir"))
        .and_then(|ours| dir.strip_prefix(ours).ok());
    let folder = proc(pid, "cwd").join(relative.unwrap_or(&dir));
    Some(folder.join("devsan"))
}

/// The latest profiles under `prefix` of processes with this id. A name is `PREFIX.HOST.PID.TOKEN.LATEST`.
fn files(prefix: &Path, pid: u32) -> Vec<PathBuf> {
    let entries = prefix.parent().and_then(|it| report::list(it).ok());
    let is_its = |path: &PathBuf| {
        let rest = (path.as_os_str().as_bytes()).strip_prefix(prefix.as_os_str().as_bytes());
        let rest = String::from_utf8_lossy(rest.unwrap_or_default());
        rest.ends_with(LATEST) && rest.split('.').nth(2) == Some(&pid.to_string())
    };
    let paths = entries.into_iter().flatten().map(|entry| entry.path());
    paths.filter(is_its).collect()
}
