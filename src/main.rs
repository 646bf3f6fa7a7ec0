//! The `devsan` command.

fn main() -> std::process::ExitCode {
    devsan::cli::main()
}
