//! How the command line is read, and how its help is laid out.

use std::ffi::OsString;

use clap::{ArgMatches, Command};

pub(super) fn parse(
    command: Command,
    args: impl IntoIterator<Item = impl Into<OsString> + Clone>,
) -> Result<ArgMatches, clap::Error> {
    // Templates set variables to nothing when they mean unset.
    let skip_if_empty = |arg: clap::Arg| match arg.get_env().and_then(std::env::var_os) {
        Some(value) if value.is_empty() => arg.env(None),
        _ => arg,
    };
    let command =
        command.mut_args(skip_if_empty).mut_subcommands(|command| command.mut_args(skip_if_empty));
    command.try_get_matches_from(args)
}
