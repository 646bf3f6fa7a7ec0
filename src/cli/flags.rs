//! Every option as a flag: `report_dir` is `--report-dir`.

use std::path::Path;
use std::{env, io};

use clap::{Arg, ArgMatches, Command, ValueHint};

use devsan_common::options::{self, DECLARED, Declared, Options};

/// The options that were given as flags, with their values.
#[derive(Clone, Default)]
pub(super) struct Flags(Vec<(&'static str, String)>);

impl Flags {
    /// The options in force, and the text of `DEVSAN_OPTIONS` that gives a program the same.
    pub fn resolve(&self) -> io::Result<(Options, String)> {
        let mut options = Options::from_environment().map_err(io::Error::other)?;
        let mut text = env::var(options::VARIABLE).unwrap_or_default();
        for (name, value) in &self.0 {
            options.set(name, value).map_err(io::Error::other)?;
            append(&mut text, name, value)?;
        }
        // The program's children may start in other folders.
        for (name, path) in options.paths() {
            append_path(&mut text, name, path)?;
        }
        // The launcher judges the whole tree of processes.
        if options.require_device {
            append(&mut text, "require_device", "0")?;
        }
        Ok((options, text))
    }
}

pub(super) fn append_path(text: &mut String, name: &str, path: &Path) -> io::Result<()> {
    let not_text = || io::Error::other(format!("the path of '{name}' is not UTF-8"));
    append(text, name, path.to_str().ok_or_else(not_text)?)
}

pub(super) fn append(text: &mut String, name: &str, value: &str) -> io::Result<()> {
    let unquotable = || io::Error::other(format!("the value of '{name}' has both kinds of quote"));
    let separator = if text.is_empty() { "" } else { ":" };
    *text += &format!(
        "{separator}{name}={}",
        options::quote(value).ok_or_else(unquotable)?
    );
    Ok(())
}

/// `--help` is taken, and does what the option does.
fn declared() -> impl Iterator<Item = &'static Declared> {
    DECLARED.iter().filter(|option| option.name != "help")
}

fn flag(
    &Declared {
        heading,
        name,
        default,
        help,
        placeholder,
        ..
    }: &Declared,
) -> Arg {
    let help = if default.is_empty() {
        help.into()
    } else {
        format!("{help} [default: {default}]")
    };
    let flag = Arg::new(name)
        .long(name.replace('_', "-"))
        .aliases(name.contains('_').then_some(name))
        .value_name(placeholder)
        .help(help)
        .help_heading(heading);
    match placeholder {
        // Without `--`, the word after a switch is the program.
        "BOOL" => flag
            .num_args(0..=1)
            .default_missing_value("1")
            .require_equals(!env::args_os().any(|word| word == "--")),
        "PATH" => flag.value_hint(ValueHint::AnyPath),
        _ => flag.allow_negative_numbers(true),
    }
}

impl clap::Args for Flags {
    fn augment_args(command: Command) -> Command {
        let variable = options::VARIABLE;
        command.args(declared().map(flag)).after_help(format!(
            "The checker's flags can be set in {variable} too, as in {variable}=halt_on_error=1:check_at=sync."
        ))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |option: &Declared| {
            Some((option.name, matches.get_one::<String>(option.name)?.clone()))
        };
        Ok(Self(declared().filter_map(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|more| self.0.extend(more.0))
    }
}
