//! Finds the processes of a run that are still there, whoever has become their parent.
//!
//! Adopting them as a subreaper would be simpler, but a daemon may wait for its parent to become 1.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use procfs::process::{Process, Stat, StatFlags, all_processes};

use devsan_common::report::record::LAUNCHERS;

pub(super) struct Descendants {
    /// The line that their [`LAUNCHERS`] has.
    prefix: PathBuf,
    /// When the launcher started, in the kernel's ticks. Older processes are not looked into.
    since: u64,
}

pub(super) struct Descendant {
    pid: libc::pid_t,
    pub name: String,
    /// It is not known to be of this run.
    is_in_doubt: bool,
}

impl Descendants {
    pub fn of(prefix: PathBuf) -> Self {
        let own = Process::myself().and_then(|process| process.stat());
        Self {
            prefix,
            since: own.map_or(u64::MAX, |stat| stat.starttime),
        }
    }

    /// Those that are `known` count even if they have overwritten their environment with a title.
    pub fn find(&self, known: &[u32]) -> Vec<Descendant> {
        let describe = |process: Process| {
            let stat = process.stat().ok().filter(|stat| self.could_be(stat))?;
            let is_known = known.contains(&stat.pid.cast_unsigned());
            let environment = process.environ().ok().or(is_known.then(Default::default))?;
            let launchers = environment
                .get(OsStr::new(LAUNCHERS))
                .map_or(&[][..], |text| text.as_bytes());
            let is_ours = launchers
                .split(|&byte| byte == b'\n')
                .any(|line| line == self.prefix.as_os_str().as_bytes());
            // In the middle of `exec`, a process has no environment yet.
            let is_starting = || {
                process.stat().is_ok_and(|now| {
                    [now.env_end, stat.env_end].contains(&Some(0)) || now.env_end != stat.env_end
                })
            };
            (is_ours || is_known || (environment.is_empty() && is_starting())).then_some(
                Descendant {
                    pid: stat.pid,
                    name: stat.comm,
                    is_in_doubt: !is_ours,
                },
            )
        };
        let scan = || {
            all_processes()
                .into_iter()
                .flatten()
                .flatten()
                .filter_map(describe)
                .collect::<Vec<_>>()
        };
        // One scan can miss both a process that forks and ends meanwhile, and its child.
        Some(scan())
            .filter(|found| !found.is_empty())
            .unwrap_or_else(scan)
    }

    fn could_be(&self, stat: &Stat) -> bool {
        let has_no_program = (StatFlags::PF_KTHREAD | StatFlags::PF_EXITING).bits();
        stat.starttime >= self.since
            && stat.flags & has_no_program == 0
            && stat.pid.cast_unsigned() != std::process::id()
    }
}

impl Descendant {
    /// Returns whether the signal was sent.
    pub fn kill(&self) -> bool {
        // SAFETY: it takes two integers.
        !self.is_in_doubt && unsafe { libc::kill(self.pid, libc::SIGKILL) } == 0
    }
}
