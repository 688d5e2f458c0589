//! `larder check`: will this module run in the proxy?

mod plugin;
mod report;
mod subject;

use std::{path::Path, process::ExitCode};

use larder_cache::Module;
use larder_fetcher::{Approval, Code};
use larder_preflight::{Interface, Plugin, Report, Runner, Stage, Target, Verdict};

use self::{plugin::PluginArgs, report::Checked, subject::Subject};
use super::{
    output::{Output, exit_code},
    terms::Terms,
};
use crate::{config::Config, wire::Problem};

#[derive(clap::Args)]
pub(super) struct Args {
    /// A file, or a URL as `warm` takes it
    #[arg(value_name = "URL|PATH")]
    module: String,

    #[command(flatten)]
    plugin: PluginArgs,

    /// Exit with 1 if the verdict is inconclusive, too
    #[arg(long)]
    strict: bool,

    /// Run the trial even if its verdict is stored, and store none
    #[arg(long)]
    fresh: bool,

    #[command(flatten)]
    terms: Terms,

    #[command(flatten)]
    output: Output,
}

/// Reads what it needs from disk, and returns the work for the runtime.
pub(super) fn prepare(
    args: Args,
    config: &Config,
) -> anyhow::Result<impl Future<Output = anyhow::Result<ExitCode>> + use<>> {
    let plugin = args.plugin.read()?;
    let subject = Subject::new(&args, config)?;
    let preflight = config.preflight.as_ref().map(|preflight| {
        let runner = preflight.runner()?;
        let runner = if args.fresh { runner } else { runner.storing_in(config.trials_dir()) };
        anyhow::Ok((preflight.target.clone(), runner))
    });
    let preflight = preflight.transpose()?;
    Ok(async move { check(&args, &subject, &plugin, preflight).await })
}

async fn check(
    args: &Args,
    subject: &Subject,
    plugin: &Plugin,
    preflight: Option<(Target, Runner)>,
) -> anyhow::Result<ExitCode> {
    let (fetched, approval) = match subject.fetch().await {
        Ok((module, approval)) => (Ok(module), approval),
        Err(error) => (Err(error), Approval::default()),
    };
    let checked = |module: Option<Module>, interface, report| Checked {
        escapes_rules: subject.is_under_rules
            && module.is_some()
            && approval == Approval::default(),
        approval,
        name: subject.name.clone(),
        advice: plugin::advice(plugin, &report),
        module,
        interface,
        report,
    };
    let checked = match (fetched, preflight) {
        (Ok(module), Some((target, runner))) => {
            let (interface, report) = examine(&module.path, target, &runner, plugin).await?;
            checked(Some(module), Some(interface), report)
        }
        (Ok(module), None) => {
            let reason = "it is valid WebAssembly, and `host: none` asks for no more";
            checked(Some(module), None, Report::new(Verdict::Pass, Stage::Validate, reason))
        }
        (Err(error), _)
            if matches!(error.code(), Code::InvalidModule | Code::NoModule | Code::TooLarge) =>
        {
            checked(None, None, Report::new(Verdict::Fail, Stage::Validate, error.to_string()))
        }
        (Err(error), _) => {
            args.output.problem(&Problem::from(error).about(&subject.name))?;
            return Ok(ExitCode::FAILURE);
        }
    };
    args.output.result(&checked.json(), &checked)?;
    Ok(exit_code(match checked.report.verdict {
        Verdict::Pass => true,
        Verdict::Inconclusive => !args.strict,
        Verdict::Fail => false,
    }))
}

async fn examine(
    module: &Path,
    target: Target,
    runner: &Runner,
    plugin: &Plugin,
) -> anyhow::Result<(Interface, Report)> {
    let (path, host) = (module.to_owned(), target.host);
    let interface = tokio::task::spawn_blocking(move || target.check(&path)).await??;
    let report = if interface.problems.is_empty() {
        runner.trial(module, plugin).await
    } else {
        Report::new(Verdict::Fail, Stage::Interface, format!("it does not fit {host}"))
    };
    Ok((interface, report))
}
