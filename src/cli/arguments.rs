//! Adjusts clap: empty `LARDER_*` variables are ignored, and each command's help stays short.

use std::ffi::OsString;

use clap::{Arg, ArgMatches, Command, builder::StyledStr};

pub(super) fn parse(
    command: Command,
    args: impl IntoIterator<Item = impl Into<OsString> + Clone>,
) -> Result<ArgMatches, clap::Error> {
    let command = command.mut_args(ignore_empty_variable);
    let settings: Vec<Arg> =
        command.get_arguments().filter(|arg| arg.is_global_set()).cloned().collect();
    command
        .mut_subcommands(|command| {
            with_brief_help(command.mut_args(ignore_empty_variable), &settings)
        })
        .try_get_matches_from(args)
}

/// Templates often set a variable to the empty string when they mean to leave it unset.
fn ignore_empty_variable(arg: Arg) -> Arg {
    match arg.get_env().and_then(std::env::var_os) {
        Some(value) if value.is_empty() => arg.env(None),
        _ => arg,
    }
}

/// Hides the global settings, except `--config`, from a command's options. The command's help ends
/// by saying where they are explained, and `--help` also lists their names.
fn with_brief_help(command: Command, settings: &[Arg]) -> Command {
    let is_shown = |setting: &Arg| setting.get_id() == "config";
    let hidden = settings.iter().filter(|setting| !is_shown(setting));
    let names: Vec<_> = hidden.filter_map(Arg::get_long).map(|name| format!("--{name}")).collect();
    let names: String = names.chunks(4).map(|line| format!("\n  {}", line.join(", "))).collect();

    let footer = |examples: Option<&StyledStr>, end: &str| {
        let examples = examples.map(|text| format!("{text}\n\n")).unwrap_or_default();
        format!(
            "{examples}Every command also takes the settings that `larder --help` explains{end}"
        )
    };
    let short = footer(command.get_after_help(), ".");
    let long =
        footer(command.get_after_long_help().or(command.get_after_help()), &format!(":{names}"));
    // Clap passes a global flag on only to the commands that have no copy of their own.
    let copies = settings.iter().map(|arg| arg.clone().help_heading(None).hide(!is_shown(arg)));
    command.args(copies).after_help(short).after_long_help(long)
}
