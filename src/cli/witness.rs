//! Tells a signal that was sent to the launcher alone from one that its whole process group got.
//!
//! Nothing in a signal says which it is. So a second process stays in the group with every signal
//! blocked, and is asked whether it has the same one. Linux signals a group's newest members first.

use std::io::{self, Read, Write};
use std::mem::zeroed;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::ptr;
use std::time::Duration;

use libc::c_int;

/// A witness that `SIGSTOP` has stopped never answers.
const PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Witness {
    process: Child,
    line: UnixStream,
}

impl Witness {
    pub fn start() -> io::Result<Self> {
        let (line, theirs) = UnixStream::pair()?;
        line.set_read_timeout(Some(PATIENCE))?;
        let mut command = Command::new("/proc/self/exe");
        // Under our name, `pkill devsan` would look like a signal to the group.
        command.arg0("signal").arg("witness");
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

    /// Whether it has got `signal` since it was last asked about that one.
    pub fn has_seen(&mut self, signal: c_int) -> io::Result<bool> {
        let mut byte = [signal as u8];
        self.line.write_all(&byte)?;
        self.line.read_exact(&mut byte).map(|()| byte != [0])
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
        // SAFETY: zeroes are a valid set and a valid time, and both outlive the calls.
        let is_pending = unsafe {
            let (mut one, now) = (zeroed(), zeroed());
            libc::sigaddset(&raw mut one, signal);
            libc::sigtimedwait(&raw const one, ptr::null_mut(), &raw const now) == signal
        };
        io::stdout().write_all(&[is_pending.into()])?;
        io::stdout().flush()?;
    }
    Ok(0)
}
