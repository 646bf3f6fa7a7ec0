//! The launcher and its subcommands.
