//! `require_device` with no launcher.
//!
//! It is the run that must check something, not each shell in it. So the first process judges
//! the whole tree, and the others leave it a sign, in a file that the environment names.

use std::env;
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::OnceLock;

use devsan_common::report::record::unique_name;

/// `PID:PATH`. The process id lets the first process stay first when it calls `exec`.
const VARIABLE: &str = "DEVSAN_REQUIRED_BY";

static FIRST: OnceLock<(u32, PathBuf)> = OnceLock::new();

pub(super) fn start() {
    let inherited = env::var(VARIABLE).ok().and_then(|text| {
        let (pid, sign) = text.split_once(':')?;
        Some((pid.parse().ok()?, sign.into()))
    });
    let _ = FIRST.set(inherited.unwrap_or_else(|| {
        let (pid, sign) = (
            std::process::id(),
            env::temp_dir().join(format!("devsan-{}", unique_name())),
        );
        crate::sys::set_variable(VARIABLE, format!("{pid}:{}", sign.display()));
        (pid, sign)
    }));
}

/// This process has checked its first call.
pub(super) fn satisfy() {
    if let Some((_, sign)) = FIRST.get().filter(|(pid, _)| *pid != std::process::id()) {
        // It exists already if another process was quicker.
        let _ = File::create_new(sign);
    }
}

/// This process has checked a call, and is about to become a program that would not know.
pub(super) fn satisfy_heir() {
    FIRST.get().inspect(|(_, sign)| _ = File::create_new(sign));
}

/// At exit: whether this is the first process, and no other has checked anything.
pub(super) fn is_unmet_below() -> bool {
    FIRST
        .get()
        .is_some_and(|(pid, sign)| *pid == std::process::id() && fs::remove_file(sign).is_err())
}
