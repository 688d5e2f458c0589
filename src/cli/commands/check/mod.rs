//! `larder check` finds out whether a module will run in the proxy, and whether it does its job.
//! `larder push` publishes a module after the same check.

mod advice;
mod candidate;
mod checker;
mod comparison;
mod fetch;
mod junit;
mod outcome;
mod plugin_args;
mod print;
pub(in crate::cli) mod push;
mod selection;

use std::{path::PathBuf, process::ExitCode};

use self::{
    checker::Checker, junit::JunitFile, outcome::Outcome, plugin_args::PluginArgs,
    selection::Selection,
};
use crate::{
    cli::{
        output::{Output, exit_code},
        pull_args::PullArgs,
    },
    config::Config,
};

#[derive(clap::Args, Default)]
pub(in crate::cli) struct Args {
    /// A file, or a URL as `warm` takes it [default: the declared plugins and their fallbacks]
    #[arg(value_name = "URL|PATH")]
    module: Option<String>,

    /// Check the plugins of these Kubernetes manifests: a file, a directory, or - for stdin
    // kubectl calls this flag `--filename`.
    #[arg(short, long = "file", alias = "filename", value_name = "FILE")]
    files: Vec<PathBuf>,

    /// Check only this plugin of --config or -f, or give its settings to URL|PATH
    #[arg(long, value_name = "NAME")]
    plugin: Option<String>,

    /// Run the tests in this file [default: the declared ones]
    #[arg(long, value_name = "FILE")]
    tests: Option<PathBuf>,

    /// Fail if the module does worse than this one, the release before it
    #[arg(long, value_name = "URL|PATH")]
    against: Option<String>,

    #[command(flatten)]
    settings: PluginArgs,

    /// Exit with 1 if the verdict is inconclusive, too
    #[arg(long)]
    strict: bool,

    /// Run the trial even if its verdict is stored, and store none
    #[arg(long)]
    fresh: bool,

    /// Also write the results to this file, as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,

    #[command(flatten)]
    pull_args: PullArgs,

    #[command(flatten)]
    output: Output,
}

/// Reads what it needs from disk, and returns the work for the runtime.
pub(in crate::cli) fn prepare(
    args: Args,
    config: &Config,
) -> anyhow::Result<impl Future<Output = anyhow::Result<ExitCode>> + use<>> {
    let selection = selection::select(&args, config)?;
    let names_a_file = args.module.is_some()
        && selection.iter().flatten().all(|candidate| candidate.request.source.is_file());
    let older = selection::older_module(&args, &selection)?;
    let checker = Checker::new(&args, config, names_a_file, older)?;
    let junit = args.junit.as_deref().map(JunitFile::create).transpose()?;
    Ok(async move { check_all(&args, &checker, selection, junit).await })
}

async fn check_all(
    args: &Args,
    checker: &Checker,
    selection: Selection,
    junit: Option<JunitFile>,
) -> anyhow::Result<ExitCode> {
    let are_several = selection.len() > 1;
    let (mut outcomes, mut printed) = (Vec::new(), Ok(()));
    for candidate in selection {
        let outcome = match candidate {
            Ok(candidate) => checker.check(candidate).await,
            Err(problem) => Outcome::NotChecked(None, problem),
        };
        printed = printed.and_then(|()| print::outcome(args.output, &outcome, are_several));
        outcomes.push(outcome);
        // If stdout is closed, only the file is a reason to go on.
        if printed.is_err() && junit.is_none() {
            break;
        }
    }
    if let Some(junit) = junit {
        junit.write(&outcomes, args.strict).await?;
    }
    printed?;
    if are_several {
        print::summary(args.output, &outcomes)?;
    }
    Ok(exit_code(outcomes.iter().all(|outcome| outcome.is_success(args.strict))))
}
