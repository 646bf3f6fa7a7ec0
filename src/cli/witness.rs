//! Tells a signal that was sent to the launcher alone from one that its whole process group got.
//!
//! Nothing in a signal says which it is. So a second process stays in the group with every signal
//! blocked, and is asked whether it has the same one from the same sender. Linux signals a group's
//! newest members first.

use std::io::{self, Read, Write};
use std::mem::zeroed;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::ptr;
use std::time::Duration;

use libc::{c_int, pid_t};

/// A witness that `SIGSTOP` has stopped never answers.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
const LOADER: &str = "/lib64/ld-linux-x86-64.so.2";
/// The answer for a signal that has not come.
const NOBODY: pid_t = -1;

pub(super) struct Witness {
    process: Child,
    line: UnixStream,
}

impl Witness {
    pub fn start() -> io::Result<Self> {
        let (line, theirs) = UnixStream::pair()?;
        line.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        // With our name or our executable, `pkill devsan` and `kill $(pidof devsan)` would look like
        // signals to the group.
        let mut command = Command::new(LOADER);
        let own = format!("/proc/{}/exe", std::process::id());
        command.arg0("signal").args([&own, "witness"]);
        command.stdin(OwnedFd::from(theirs.try_clone()?));
        command.stdout(OwnedFd::from(theirs)).stderr(Stdio::null());
        // SAFETY: zeroes are a valid set, and both calls are allowed between fork and exec.
        unsafe {
            command.pre_exec(|| {
                let mut all = zeroed();
                libc::sigfillset(&raw mut all);
                libc::sigprocmask(libc::SIG_SETMASK, &raw const all, ptr::null_mut());
                Ok(())
            });
        }
        let process = command.spawn()?;
        Ok(Self { process, line })
    }

    /// Whether `sender` has sent it `signal` since it was last asked about that one.
    pub fn has_seen(&mut self, signal: c_int, sender: pid_t) -> io::Result<bool> {
        let mut answer = NOBODY.to_ne_bytes();
        self.line.write_all(&[signal as u8])?;
        self.line.read_exact(&mut answer)?;
        Ok(pid_t::from_ne_bytes(answer) == sender)
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// What the witness runs, until the launcher ends.
pub(super) fn serve() -> io::Result<u8> {
    for signal in io::stdin().lock().bytes() {
        let signal = signal?.into();
        // SAFETY: zeroes are valid for all three, which outlive the calls. A signal with no sender
        // has zeroes in that field.
        let sender = unsafe {
            let (mut one, mut info, now) = (zeroed(), zeroed(), zeroed());
            libc::sigaddset(&raw mut one, signal);
            let got = libc::sigtimedwait(&raw const one, &raw mut info, &raw const now);
            if got == signal { info.si_pid() } else { NOBODY }
        };
        io::stdout().write_all(&sender.to_ne_bytes())?;
        io::stdout().flush()?;
    }
    Ok(0)
}
