//! The `devsan` command. Each subcommand is a file with an `Args` and its `execute`.

mod child;
mod config;
mod descendants;
mod doctor;
mod flags;
mod inbox;
mod inject;
mod input;
mod launcher;
mod memory;
mod preloadable;
mod probe;
mod report;
mod rules;
mod run;
mod simulate;
mod witness;

use std::fmt::Display;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use clap::{CommandFactory, Parser};

use crate::embed;
use devsan_common::options::USAGE_EXIT;
use devsan_common::report::text::inert;

/// A sanitizer for GPU memory: Level Zero, HSA, HIP and CUDA, with no rebuild
#[derive(Parser)]
#[command(name = "devsan", version, args_override_self = true)]
enum Command {
    Run(run::Args),
    Report(report::Args),
    Memory(memory::Args),
    Doctor(doctor::Args),
    Inject(inject::Args),
    Config(config::Args),
    /// Print the path of libdevsan.so, for LD_PRELOAD
    LibPath,
    /// Print a shell's completions for this command
    Completions {
        shell: clap_complete::Shell,
    },
    /// Write the manual pages into a folder
    #[command(hide = true)]
    ManPages {
        folder: PathBuf,
    },
    #[command(hide = true)]
    Probe(probe::Args),
    #[command(hide = true)]
    Witness,
}

/// Runs the command line of this process, and returns its exit code.
pub fn main() -> u8 {
    let result = execute(Command::parse()).and_then(|code| io::stdout().flush().map(|()| code));
    result.unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "devsan: {error}");
        USAGE_EXIT
    })
}

fn execute(command: Command) -> io::Result<u8> {
    match command {
        Command::Run(args) => args.execute(),
        Command::Report(args) => args.execute(),
        Command::Memory(args) => args.execute(),
        Command::Doctor(args) => args.execute(),
        Command::Inject(args) => args.execute(),
        Command::Config(args) => args.execute(),
        Command::Probe(args) => args.execute(),
        Command::Witness => witness::serve(),
        Command::LibPath => print(&[embed::library_path()?.as_os_str().as_bytes(), b"\n"].concat()),
        Command::ManPages { folder } => clap_mangen::generate_to(Command::command(), &folder)
            .map(|()| 0)
            .map_err(cannot("write to", &folder)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "devsan", &mut script);
            print(&script)
        }
    }
}

fn print(bytes: &[u8]) -> io::Result<u8> {
    io::stdout().write_all(bytes).map(|()| 0)
}

/// Writes a line to standard error, if that is open.
fn say(message: impl Display) {
    let line = format!("devsan: {}\n", inert(&message.to_string()));
    let _ = io::stderr().write_all(line.as_bytes());
}

/// For `map_err`: puts `cannot VERB PATH` before an error.
fn cannot(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |why| {
        io::Error::new(
            why.kind(),
            format!("cannot {verb} {}: {why}", path.display()),
        )
    }
}

/// Parses the value of a flag. Anything above a year is as good as a year, and cannot overflow a clock.
fn seconds(text: &str) -> Result<std::time::Duration, &'static str> {
    const YEAR: f64 = 365.0 * 86_400.0;
    let seconds = text.parse().ok().filter(|&seconds: &f64| seconds >= 0.0);
    seconds
        .map(|seconds| std::time::Duration::from_secs_f64(seconds.min(YEAR)))
        .ok_or("expected a number of seconds")
}
