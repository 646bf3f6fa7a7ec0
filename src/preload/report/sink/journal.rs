//! Where this process's records go: a file and a queue for each launcher above it, and a file in
//! `report_dir`.

use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{fs, io};

use super::output;
use crate::options;
use devsan_common::report::memory::{LATEST, PARTIAL};
use devsan_common::report::queue::Address;
use devsan_common::report::record::{
    Event, LAUNCHERS, Process, Record, VERSION, unchecked_line, unique_name,
};

/// Where Open MPI, PMIx, MPICH and its kin, Cray's PALS, torchrun and Slurm put a process's rank.
/// Slurm is last, as the others may run inside one of its tasks.
const RANKS: [&str; 7] = [
    "OMPI_COMM_WORLD_RANK",
    "PMIX_RANK",
    "PMI_RANK",
    "MV2_COMM_WORLD_RANK",
    "PALS_RANKID",
    "RANK",
    "SLURM_PROCID",
];

/// In bytes, for each file.
const MOST_UNWRITTEN: usize = 1 << 20;

const NO_LAUNCHER: &str = "the `devsan run` that started this process has ended or is on another \
    host, and will not count its findings; report_dir would keep them";

static PREFIXES: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let text = env::var_os(LAUNCHERS).unwrap_or_default();
    let lines = text.as_bytes().split(|&byte| byte == b'\n');
    let lines = lines.filter(|line| !line.is_empty());
    lines.map(|line| OsStr::from_bytes(line).into()).collect()
});

/// One file for each launcher, which all its processes share.
static UNCHECKED: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let file = |prefix: &PathBuf| prefix.with_added_extension("unchecked.jsonl");
    PREFIXES.iter().map(file).collect()
});

/// Reads the environment before the program can clear it.
pub(super) fn start() {
    LazyLock::force(&UNCHECKED);
}

/// Whether the process has any report file.
pub fn is_kept() -> bool {
    !PREFIXES.is_empty() || options::get().report_dir.is_some()
}

/// Tells the launchers that `program` is being started without devsan. This is safe after `vfork`.
pub fn unchecked(program: &[u8]) {
    let name = program
        .utf8_chunks()
        .next()
        .map_or("", |chunk| chunk.valid());
    let mut buffer = [0; 512];
    if let Ok(line) = unchecked_line(name, &mut buffer) {
        for (prefix, path) in PREFIXES.iter().zip(&*UNCHECKED) {
            // A launcher that has ended no longer cares.
            Address::of(prefix).map(|queue| queue.send(0, line));
            let _ = output::append(path, line);
        }
    }
}

/// Made at the first event, so a process that uses no GPU leaves no file.
pub(super) struct Journal {
    process: Process,
    files: Vec<Destination>,
    has_missed_launcher: bool,
}

struct Destination {
    path: PathBuf,
    /// It is given up at the first failure, so a launcher that has the last record has them all.
    queue: Option<Address>,
    /// What could not be written, as when the process had no descriptor left. It goes before the
    /// next record, after a line break that ends any half of a line. A repeated record does no harm.
    unwritten: String,
}

impl Journal {
    pub fn new() -> Self {
        let mut prefixes = PREFIXES.clone();
        if let Some(folder) = &options::get().report_dir
            && !prefixes
                .iter()
                .any(|prefix| prefix.parent() == Some(folder))
        {
            prefixes.push(folder.join("devsan"));
        }
        let process = if prefixes.is_empty() {
            Process::default()
        } else {
            this_process()
        };
        let host = process
            .host
            .replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
        let name = format!("{host}.{}.{}.jsonl", process.pid, process.token);
        let file = |prefix: PathBuf| Destination {
            path: prefix.with_added_extension(&name),
            queue: Address::of(&prefix),
            unwritten: String::new(),
        };
        Self {
            process,
            files: prefixes.into_iter().map(file).collect(),
            has_missed_launcher: false,
        }
    }

    pub fn write(&mut self, event: Event) {
        if self.files.is_empty() {
            return;
        }
        let record = self.record(event);
        let Ok(line) = serde_json::to_string(&record).map(|json| json + "\n") else {
            return;
        };
        let sender = u64::from_str_radix(&self.process.token, 16).unwrap_or_default();
        for Destination {
            path,
            queue,
            unwritten,
        } in &mut self.files
        {
            queue.take_if(|queue| queue.send(sender, line.as_bytes()).is_err());
            let lines = format!("{unwritten}{line}");
            match output::append(path, lines.as_bytes()) {
                Ok(()) => unwritten.clear(),
                Err(_) if queue.is_some() && !is_in_report_dir(path) => {}
                // A daemon may well outlive its launcher. Only a finding is worth a warning.
                Err(why) if why.kind() == io::ErrorKind::NotFound && !is_in_report_dir(path) => {
                    if matches!(record.event, Event::Finding { .. })
                        && !std::mem::replace(&mut self.has_missed_launcher, true)
                    {
                        output::print(|style| style.warning(record.process.pid, NO_LAUNCHER));
                    }
                }
                Err(why) if unwritten.is_empty() => {
                    *unwritten = format!("\n{lines}");
                    let message = format!("cannot write {}: {why}", path.display());
                    output::print(|style| style.warning(record.process.pid, &message));
                }
                Err(_) if lines.len() < MOST_UNWRITTEN => *unwritten = lines,
                Err(_) => {}
            }
        }
    }

    fn record(&self, event: Event) -> Record {
        Record {
            devsan: VERSION,
            process: self.process.clone(),
            event,
        }
    }

    /// Keeps one event in a file beside each of the others, so that updates take no more room.
    /// Whenever the process is killed or the file is read, it is whole.
    pub fn replace_latest(&self, event: Event) -> io::Result<()> {
        let line = serde_json::to_string(&self.record(event))? + "\n";
        let replace = |file: &Destination| {
            let partial = file.path.with_extension(PARTIAL);
            let written = output::append(&partial, line.as_bytes())
                .and_then(|()| fs::rename(&partial, file.path.with_extension(LATEST)));
            written.or_else(|why| {
                let _ = fs::remove_file(&partial);
                let has_launcher_ended = why.kind() == io::ErrorKind::NotFound;
                has_launcher_ended.then_some(()).ok_or(why)
            })
        };
        self.files.iter().try_for_each(replace)
    }

    pub fn remove_latest(&self) {
        for file in self.files.iter().filter(|file| file.unwritten.is_empty()) {
            let _ = fs::remove_file(file.path.with_extension(LATEST));
        }
    }
}

fn is_in_report_dir(path: &Path) -> bool {
    path.parent() == options::get().report_dir.as_deref()
}

fn this_process() -> Process {
    let program = env::args_os().next().unwrap_or_default();
    let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_else(|_| "unknown".into());
    Process {
        token: unique_name(),
        host: host.trim().into(),
        pid: std::process::id(),
        rank: RANKS
            .iter()
            .find_map(|name| env::var(name).ok()?.parse().ok()),
        program: Path::new(&program)
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into(),
    }
}
