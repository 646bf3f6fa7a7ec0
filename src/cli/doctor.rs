//! `devsan doctor`.

use std::ffi::OsString;
use std::io::{self, Read, Seek, Write};
use std::process::{Command, ExitStatus, Stdio};

use clap::{ValueEnum, ValueHint};

use super::probe::{self, Api};
use super::simulate::Simulation;
use super::{launcher, preloadable};
use crate::embed;
use devsan_common::report::merge::Merged;
use devsan_common::report::record::{LAUNCHERS, UNCHECKED_EXIT};
use devsan_common::report::text::inert;

/// Say which runtimes and devices are here, and prove on each runtime that planted bugs are caught
///
/// The exit code is 1 if a bug was missed or PROGRAM cannot be checked; else 24 if there is no
/// device; else 0.
#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    simulation: Simulation,
    /// Also have this program's loader load the checker, without running the program
    #[arg(value_hint = ValueHint::CommandName)]
    program: Option<OsString>,
}

#[derive(PartialEq)]
enum Health {
    Absent,
    Proven,
    Failed,
}

impl Args {
    pub fn execute(self) -> io::Result<u8> {
        let library = embed::library_path()?;
        let obstacle = self
            .program
            .as_deref()
            .map(|program| preloadable::proven_obstacle(program, &library))
            .transpose()?
            .flatten();
        line(&format!(
            "devsan {}: {}",
            env!("CARGO_PKG_VERSION"),
            library.display()
        ))?;
        let runtimes = Api::value_variants()
            .iter()
            .map(|&api| examine(api, &self.simulation));
        let runtimes = runtimes.collect::<io::Result<Vec<_>>>()?;
        match (&obstacle, &self.program) {
            (Some(obstacle), _) => line(&format!("FAILED: {obstacle}"))?,
            (None, Some(program)) => line(&format!("ok: {} can be checked", program.display()))?,
            (None, None) => line(
                "A static or setuid program ignores LD_PRELOAD; `devsan doctor PROGRAM` looks at yours.",
            )?,
        }
        if let Some(program) = &self.program {
            for api in preloadable::unchecked_apis(program) {
                line(&format!(
                    "warning: {} {}",
                    program.display(),
                    devsan_common::unchecked::remark(api)
                ))?;
            }
        }
        if !self.simulation.is_on() && runtimes.iter().all(|health| *health == Health::Absent) {
            line(
                "There is no GPU here. `devsan run --simulate ze` or `--simulate amd` needs none, and `devsan doctor` takes that flag too.",
            )?;
        }
        line("sudo, ssh, `env -i` and containers drop LD_PRELOAD: put `devsan run` inside them.")?;
        Ok(
            if obstacle.is_some() || runtimes.contains(&Health::Failed) {
                1
            } else if runtimes.contains(&Health::Proven) {
                0
            } else {
                UNCHECKED_EXIT
            },
        )
    }
}

/// Runs the probe under the checker. Returns how it ended, its reports and its output.
fn run_probe(
    api: Api,
    simulation: &Simulation,
    arguments: &[&str],
    options: &str,
) -> io::Result<(ExitStatus, Merged, String)> {
    let name = api
        .to_possible_value()
        .map(|value| value.get_name().to_owned());
    let mut transcript = memory_file()?;
    let mut command = Command::new(std::env::current_exe()?);
    command
        .arg("probe")
        .args(name)
        .args(arguments)
        .env_remove(LAUNCHERS);
    command
        .stdin(Stdio::null())
        .stdout(transcript.try_clone()?)
        .stderr(Stdio::null());
    simulation.prepare(&mut command)?;
    let options = &format!("exitcode=0 {options}");
    let launcher::Outcome { status, merged, .. } = launcher::Launch {
        options,
        ..Default::default()
    }
    .run(&mut command)?;

    let mut said = Vec::new();
    transcript.rewind()?;
    transcript.read_to_end(&mut said)?;
    Ok((status, merged, String::from_utf8_lossy(&said).into()))
}

/// Each runtime gets a process of its own, with default options: a broken driver may crash.
fn examine(api: Api, simulation: &Simulation) -> io::Result<Health> {
    let (status, merged, said) = run_probe(api, simulation, &[], "")?;
    line(api.title())?;
    said.lines()
        .try_for_each(|text| line(&format!("  {text}")))?;
    if status.code() == Some(probe::UNAVAILABLE.into()) {
        return Ok(Health::Absent);
    }
    merged
        .warnings
        .iter()
        .try_for_each(|warning| line(&format!("  warning: {warning}")))?;
    let mut health = Health::Proven;
    if !status.success() {
        line(&format!("  FAILED: the test program ended with {status}"))?;
        health = Health::Failed;
    }
    for kind in probe::PLANTED.map(devsan_shadow::Kind::name) {
        if merged.bugs.iter().any(|bug| bug.finding.kind == kind) {
            line(&format!("  ok: a planted {kind} was caught"))?;
        } else {
            line(&format!("  FAILED: a planted {kind} was missed"))?;
            health = Health::Failed;
        }
    }
    let count = said.lines().filter(|it| it.starts_with("device ")).count();
    (0..count).try_for_each(|device| examine_guard_pages(api, simulation, device))?;
    Ok(health)
}

/// A fault ends its context, so each device gets a process. Other checks do not depend on the result.
fn examine_guard_pages(api: Api, simulation: &Simulation, device: usize) -> io::Result<()> {
    let arguments = ["--overread", &device.to_string()];
    let (status, merged, said) = run_probe(api, simulation, &arguments, probe::overread::OPTIONS)?;
    let fault = devsan_shadow::Kind::DeviceFault.name();
    if merged.bugs.iter().any(|bug| bug.finding.kind == fault) {
        return line(&format!(
            "  ok: a read of a guard page faults on device {device}"
        ));
    }
    let verdict = if status.success() {
        format!(
            "a read of a guard page did not fault on device {device}, so do not rely on guard_pages"
        )
    } else {
        let why = said
            .lines()
            .skip(1)
            .last()
            .map_or_else(|| format!("it ended with {status}"), Into::into);
        format!("a guard page could not be tried on device {device}: {why}")
    };
    let reasons = merged.warnings.iter().filter(|it| it.contains("guard"));
    [&verdict]
        .into_iter()
        .chain(reasons)
        .try_for_each(|it| line(&format!("  warning: {it}")))
}

/// Unlike a pipe, it never fills up while we wait for the writer.
fn memory_file() -> io::Result<std::fs::File> {
    // SAFETY: the name ends in NUL, and a new descriptor has no other owner.
    unsafe {
        match libc::memfd_create(c"devsan-probe".as_ptr(), libc::MFD_CLOEXEC) {
            ..0 => Err(io::Error::last_os_error()),
            fd => Ok(std::os::fd::FromRawFd::from_raw_fd(fd)),
        }
    }
}

fn line(text: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{}", inert(text))
}
