//! Running a command to its end, and judging what came of it.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fmt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

const ERROR: &str = "ERROR: DevSanitizer: ";

/// What tests do with a [`Command`].
pub trait Run {
    /// Puts `entry` at the front of a list such as `LD_PRELOAD`.
    fn prepend(&mut self, variable: &str, entry: impl AsRef<OsStr>) -> &mut Self;

    /// Preloads devsan. Of two calls, the later one's options win.
    fn checked(&mut self, options: &str) -> &mut Self;

    /// Runs to the end, in a temporary folder unless it has one. Panics if that takes longer than
    /// `TIMEOUT` seconds, which is there to end hangs and far above what any test needs.
    fn run(&mut self) -> Outcome {
        self.run_for(Duration::from_secs(super::number("TIMEOUT", 120)))
    }

    /// The same, with a limit of its own.
    fn run_for(&mut self, limit: Duration) -> Outcome;
}

impl Run for Command {
    fn prepend(&mut self, variable: &str, entry: impl AsRef<OsStr>) -> &mut Self {
        let mut list = entry.as_ref().to_owned();
        if let Some(rest) = variable_of(self, variable) {
            list.push(":");
            list.push(rest);
        }
        self.env(variable, list)
    }

    fn checked(&mut self, options: &str) -> &mut Self {
        let library = super::lib_path().to_str().unwrap();
        if !variable_of(self, "LD_PRELOAD").is_some_and(|list| list.contains(library)) {
            self.prepend("LD_PRELOAD", library);
        }
        let earlier = variable_of(self, "DEVSAN_OPTIONS").unwrap_or_default();
        self.env("DEVSAN_OPTIONS", format!("{earlier} {options}").trim())
    }

    fn run_for(&mut self, limit: Duration) -> Outcome {
        // A folder of an earlier run is gone by now.
        let scratch = tempfile::tempdir().unwrap();
        if !self.get_current_dir().is_some_and(|dir| dir.exists()) {
            self.current_dir(&scratch);
        }
        let command = format!("{self:?}");
        self.stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0);
        let child = self
            .spawn()
            .unwrap_or_else(|error| panic!("{command}: {error}"));
        let group = child.id() as i32;

        let (finished, watchdog) = mpsc::channel::<()>();
        let watchdog = std::thread::spawn(move || {
            let hung = watchdog.recv_timeout(limit) == Err(mpsc::RecvTimeoutError::Timeout);
            if hung {
                // SAFETY: `kill` takes no pointer, and the group holds only the child's processes.
                unsafe { libc::kill(-group, libc::SIGKILL) };
            }
            hung
        });
        let output = child.wait_with_output().unwrap();
        drop(finished);

        let outcome = Outcome {
            code: output
                .status
                .code()
                .unwrap_or_else(|| 128 + output.status.signal().unwrap()),
            stdout: String::from_utf8_lossy(&output.stdout).into(),
            stderr: String::from_utf8_lossy(&output.stderr).into(),
            command,
        };
        assert!(
            !watchdog.join().unwrap(),
            "still running after {limit:?}\n{outcome}"
        );
        outcome
    }
}

/// What the command sets `name` to.
fn variable_of(command: &Command, name: &str) -> Option<String> {
    let (_, value) = command.get_envs().find(|(key, _)| *key == name)?;
    Some(value?.to_str()?.to_owned())
}

/// A finished process.
pub struct Outcome {
    /// As a shell gives it: 128 plus the signal for a process that was killed.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
    command: String,
}

impl Outcome {
    /// The kind and the text of each report, in order.
    pub fn reports(&self) -> impl Iterator<Item = (&str, &str)> {
        let texts = self.stderr.split(ERROR).skip(1);
        texts.map(|text| (text.split([' ', ':', '\n']).next().unwrap(), text))
    }

    /// The kinds that were reported.
    pub fn kinds(&self) -> BTreeSet<&str> {
        self.reports().map(|(kind, _)| kind).collect()
    }

    #[track_caller]
    pub fn assert_exit(&self, code: i32) -> &Self {
        assert!(self.code == code, "expected exit code {code}\n{self}");
        self
    }

    /// Exit code 0, no finding and no warning.
    #[track_caller]
    pub fn assert_clean(&self) -> &Self {
        let complains = self.stderr.contains(ERROR) || self.stderr.contains("WARNING: DevSan");
        assert!(!complains, "expected no finding and no warning\n{self}");
        self.assert_exit(0)
    }

    /// Exit code 23, and findings of exactly these kinds.
    #[track_caller]
    pub fn assert_finds(&self, kinds: &[&str]) -> &Self {
        assert!(
            self.kinds() == kinds.iter().copied().collect(),
            "expected {kinds:?}\n{self}"
        );
        self.assert_exit(23)
    }

    /// Standard error holds `text`.
    #[track_caller]
    pub fn assert_says(&self, text: &str) -> &Self {
        assert!(self.stderr.contains(text), "expected {text:?}\n{self}");
        self
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            code,
            stdout,
            stderr,
            command,
        } = self;
        write!(
            f,
            "{command}\nexit code {code}\n--- stdout\n{stdout}--- stderr\n{stderr}"
        )
    }
}
