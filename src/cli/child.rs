//! Running a program so that it, and whoever started us, can hardly tell that we stand between.

use std::mem::zeroed;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{io, ptr};

use libc::{SIG_BLOCK, SIG_DFL, SIG_IGN, SIG_SETMASK, SIGCHLD, SIGPIPE, c_int, sigset_t};

use super::witness::Witness;

/// The signals by which a user ends a run.
pub(super) const INTERRUPTS: [c_int; 4] =
    [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT];

/// Runs `command` to its end, handing on every signal that this process gets and it does not. Also
/// returns whether it was killed for taking longer than `timeout`.
pub(super) fn run(
    command: &mut Command,
    signals: &Signals,
    timeout: Option<Duration>,
) -> io::Result<(ExitStatus, bool)> {
    let mut witness = Witness::start().ok();
    let (inherited, parent) = (signals.inherited, std::process::id());
    // SAFETY: the closure makes system calls only, which is allowed between fork and exec.
    unsafe {
        command.pre_exec(move || {
            libc::signal(SIGCHLD, inherited.on_child);
            libc::signal(SIGPIPE, inherited.on_pipe);
            libc::sigprocmask(SIG_SETMASK, &raw const inherited.mask, ptr::null_mut());
            // The one signal that cannot be handed on.
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            if std::os::unix::process::parent_id() != parent {
                libc::raise(libc::SIGKILL);
            }
            Ok(())
        });
    }
    let mut child = command.spawn()?;
    let began = Instant::now();
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok((status, false));
        }
        let left = timeout.map(|timeout| timeout.saturating_sub(began.elapsed()));
        if left == Some(Duration::ZERO) {
            return Ok((child.kill().and_then(|()| child.wait())?, true));
        }
        stop_with(child.id());
        let Some(Arrival {
            signal,
            sender,
            is_from_terminal,
        }) = signals.next(left)
        else {
            continue;
        };
        let seen = witness
            .as_mut()
            .and_then(|witness| witness.has_seen(signal, sender).ok());
        // A late answer would be taken for that of the next question.
        witness.take_if(|_| seen.is_none());
        let id = child.id().cast_signed();
        // SAFETY: the child has not been waited for, so the id is still its own.
        unsafe {
            if !seen.unwrap_or(is_from_terminal) || libc::getpgid(id) != libc::getpgrp() {
                libc::kill(id, signal);
            }
        }
    }
}

/// Stops this process if the program has stopped itself for job control. The shell waits for us, and
/// would otherwise never get its terminal back.
fn stop_with(child: u32) {
    // SAFETY: zeroes are a valid `siginfo_t`, and its status stays zero if there is no news.
    unsafe {
        let mut info: libc::siginfo_t = zeroed();
        libc::waitid(
            libc::P_PID,
            child,
            &raw mut info,
            libc::WSTOPPED | libc::WNOHANG,
        );
        if let signal @ (libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU) = info.si_status() {
            libc::raise(signal);
        }
    }
}

/// The exit code of a program that exited. For one that was killed, this process dies the same way.
pub(super) fn imitate(status: ExitStatus) -> u8 {
    let Some(signal) = status.signal() else {
        return status.code().unwrap_or(1) as u8;
    };
    // SAFETY: these change only this process's own limits and signals, as it ends.
    unsafe {
        // Our core file would replace the program's.
        libc::prctl(libc::PR_SET_DUMPABLE, 0);
        libc::signal(signal, SIG_DFL);
        let mut others = zeroed();
        libc::sigfillset(&raw mut others);
        libc::sigdelset(&raw mut others, signal);
        libc::sigprocmask(SIG_SETMASK, &raw const others, ptr::null_mut());
        libc::raise(signal);
    }
    // The first process of a container cannot be killed from inside.
    128 + signal as u8
}

#[derive(Clone, Copy)]
struct Inherited {
    mask: sigset_t,
    on_child: libc::sighandler_t,
    on_pipe: libc::sighandler_t,
}

struct Arrival {
    signal: c_int,
    sender: libc::pid_t,
    is_from_terminal: bool,
}

/// While this lives, signals wait to be fetched. From the first on, a broken pipe is an error in this
/// process and not a signal, which would replace the verdict.
pub(super) struct Signals {
    taken: sigset_t,
    inherited: Inherited,
}

impl Signals {
    pub fn take() -> Self {
        static FIRST: std::sync::OnceLock<Inherited> = std::sync::OnceLock::new();
        // SAFETY: zeroes are a valid set, and no handler of ours is installed.
        unsafe {
            let (mut taken, mut mask) = (zeroed(), zeroed());
            libc::sigfillset(&raw mut taken);
            // Job control acts on the whole process group, and must stop us too.
            for signal in [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU] {
                libc::sigdelset(&raw mut taken, signal);
            }
            libc::sigprocmask(SIG_BLOCK, &raw const taken, &raw mut mask);
            let inherited = *FIRST.get_or_init(|| Inherited {
                mask,
                // Were it ignored, the child's status would be thrown away.
                on_child: libc::signal(SIGCHLD, SIG_DFL),
                on_pipe: libc::signal(SIGPIPE, SIG_IGN),
            });
            Self { taken, inherited }
        }
    }

    /// Waits a while, and returns whether the user has asked for an end.
    pub fn interrupt(&self, timeout: Duration) -> bool {
        self.next(Some(timeout))
            .is_some_and(|arrival| INTERRUPTS.contains(&arrival.signal))
    }

    /// Waits for a signal. `None` if none comes, or it is our own business.
    fn next(&self, timeout: Option<Duration>) -> Option<Arrival> {
        let timeout = timeout.map(|timeout| libc::timespec {
            tv_sec: timeout.as_secs().try_into().unwrap_or(i64::MAX),
            tv_nsec: timeout.subsec_nanos().into(),
        });
        let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: zeroes are a valid `siginfo_t`, and all that is pointed to outlives the call.
        let (signal, sender, code) = unsafe {
            let mut info: libc::siginfo_t = zeroed();
            let signal = libc::sigtimedwait(&raw const self.taken, &raw mut info, timeout);
            (signal, info.si_pid(), info.si_code)
        };
        (signal > 0 && signal != SIGCHLD).then_some(Arrival {
            signal,
            sender,
            is_from_terminal: code == libc::SI_KERNEL
                && matches!(signal, libc::SIGINT | libc::SIGQUIT | libc::SIGWINCH),
        })
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        // What came too late for the child was meant for the child, and must not cost the reports.
        let now = libc::timespec {
            tv_sec: 0,
            tv_nsec: 0,
        };
        // SAFETY: the sets and the time outlive the calls.
        unsafe {
            while libc::sigtimedwait(&raw const self.taken, ptr::null_mut(), &raw const now) > 0 {}
            libc::sigprocmask(SIG_SETMASK, &raw const self.inherited.mask, ptr::null_mut());
        }
    }
}
