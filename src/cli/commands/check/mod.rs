//! `larder check` finds out whether a module will run in the proxy.

mod advice;
mod fetch;
mod plugin_args;
mod report;
mod selection;

use std::process::ExitCode;

use larder_cache::Module;
use larder_fetcher::{Code, SignatureCheck};
use larder_plugins::Redactor;
use larder_preflight::{Interface, Report, Runner, Stage, Target, Verdict};

use self::{
    fetch::CheckFetcher,
    plugin_args::PluginArgs,
    report::{CheckResult, print_problem},
    selection::Candidate,
};
use crate::{
    cli::{
        output::{Output, exit_code},
        pull_args::PullArgs,
    },
    config::Config,
    http::api_types::Problem,
};

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    /// A file, or a URL as `warm` takes it [default: the declared plugins and their fallbacks]
    #[arg(value_name = "URL|PATH")]
    module: Option<String>,

    /// Check only this declared plugin, or give its settings to URL|PATH
    #[arg(long, value_name = "NAME")]
    plugin: Option<String>,

    #[command(flatten)]
    settings: PluginArgs,

    /// Exit with 1 if the verdict is inconclusive, too
    #[arg(long)]
    strict: bool,

    /// Run the trial even if its verdict is stored, and store none
    #[arg(long)]
    fresh: bool,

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
    let candidates = selection::select(&args, config)?;
    let names_a_file = args.module.is_some()
        && candidates.iter().all(|candidate| candidate.request.source.is_file());
    let fetcher = CheckFetcher::new(config, names_a_file)?;
    let preflight = config.preflight.as_ref().map(|preflight| {
        let runner = preflight.runner()?;
        let runner = if args.fresh {
            runner
        } else {
            // The runner does not create the parent directory. If that fails here, the check merely
            // stores no verdict.
            let _ = std::fs::create_dir_all(&config.cache_dir);
            runner.storing_in(config.cache_dir.join("trials"))
        };
        anyhow::Ok((preflight.target.clone(), runner))
    });
    let checker = Checker { args, fetcher, preflight: preflight.transpose()? };
    Ok(async move { checker.check_all(&candidates).await })
}

struct Checker {
    args: Args,
    fetcher: CheckFetcher,
    /// This is `None` under `host: none`, which turns preflight off.
    preflight: Option<(Target, Runner)>,
}

impl Checker {
    async fn check_all(&self, candidates: &[Candidate]) -> anyhow::Result<ExitCode> {
        let (output, are_several) = (self.args.output, candidates.len() > 1);
        let mut outcomes = Vec::new();
        for candidate in candidates {
            outcomes.push(match self.check(candidate).await? {
                Ok(checked) => {
                    let gap = if are_several { "\n" } else { "" };
                    output.print_result(&checked.json(), format_args!("{checked}{gap}"))?;
                    Some(checked.report.verdict)
                }
                Err(problem) => print_problem(output, candidate, problem).map(|()| None)?,
            });
        }
        let count = |outcome| outcomes.iter().filter(|other| **other == outcome).count();
        let [passed, failed, inconclusive] =
            [Verdict::Pass, Verdict::Fail, Verdict::Inconclusive].map(Some).map(count);
        let unchecked = count(None);
        if are_several {
            output.print_summary(format_args!(
                "{passed} passed, {failed} failed, {inconclusive} inconclusive, {unchecked} not checked"
            ))?;
        }
        Ok(exit_code(failed + unchecked == 0 && !(self.args.strict && inconclusive > 0)))
    }

    /// The inner error says why no verdict could be reached.
    async fn check<'a>(
        &self,
        candidate: &'a Candidate,
    ) -> anyhow::Result<Result<CheckResult<'a>, Problem>> {
        let (module, signature_check, (interface, mut report)) =
            match self.fetcher.fetch(&candidate.request).await {
                Ok((module, signature_check)) => {
                    let result = self.run_preflight(&module, candidate).await?;
                    (Some(module), signature_check, result)
                }
                Err(error)
                    if matches!(
                        error.code(),
                        Code::InvalidModule | Code::NoModule | Code::TooLarge
                    ) =>
                {
                    let report = Report::new(Verdict::Fail, Stage::Validate, error.to_string());
                    (None, SignatureCheck::default(), (None, report))
                }
                Err(error) => return Ok(Err(error.into())),
            };
        if report.could_not_run {
            return Ok(Err(Problem::new(Code::Unavailable, report.reason)));
        }
        let advice = advice::for_report(candidate, &report);
        if candidate.declared.is_some() {
            // A declared plugin's settings may hold secrets, and this output often goes to a CI
            // log.
            let redactor = Redactor::new(&candidate.plugin);
            report.logs.iter_mut().for_each(|line| *line = redactor.apply(line));
            // Only an inconclusive trial's reason quotes what the plugin asked for, such as a
            // header.
            if report.verdict == Verdict::Inconclusive {
                report.reason = redactor.apply(&report.reason);
            }
        }
        let matches_no_rule = self.fetcher.checks_signatures
            && module.is_some()
            && signature_check == SignatureCheck::default();
        Ok(Ok(CheckResult {
            candidate,
            module,
            signature_check,
            matches_no_rule,
            interface,
            report,
            advice,
        }))
    }

    async fn run_preflight(
        &self,
        module: &Module,
        candidate: &Candidate,
    ) -> anyhow::Result<(Option<Interface>, Report)> {
        let Some((target, runner)) = &self.preflight else {
            let reason = "it is valid WebAssembly, and `host: none` asks for no more";
            return Ok((None, Report::new(Verdict::Pass, Stage::Validate, reason)));
        };
        let (path, owned_target) = (module.path.clone(), target.clone());
        let interface = tokio::task::spawn_blocking(move || owned_target.check(&path)).await??;
        let report = if interface.problems.is_empty() {
            runner.trial(&module.path, &candidate.plugin).await
        } else {
            Report::new(Verdict::Fail, Stage::Interface, format!("it does not fit {target}"))
        };
        Ok((Some(interface), report))
    }
}
