//! The `devsan` command.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::ExitCode;

use clap::Parser;

use crate::embed;

#[derive(Parser)]
#[command(name = "devsan", version, about)]
enum Command {
    /// Run a program under the checker
    Run {
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Print the path of libdevsan.so, for LD_PRELOAD
    LibPath,
}

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    execute(Command::parse()).unwrap_or_else(|error| {
        eprintln!("devsan: {error}");
        ExitCode::from(2)
    })
}

fn execute(command: Command) -> io::Result<ExitCode> {
    let library = embed::library_path()?;
    match command {
        Command::Run { command } => {
            let mut preload = library.into_os_string();
            if let Some(own) = std::env::var_os("LD_PRELOAD") {
                preload.push(":");
                preload.push(own);
            }
            let mut program = std::process::Command::new(&command[0]);
            Err(program
                .args(&command[1..])
                .env("LD_PRELOAD", preload)
                .exec())
        }
        Command::LibPath => {
            println!("{}", library.display());
            Ok(ExitCode::SUCCESS)
        }
    }
}
