//! `larder check`: will this module run in the proxy?

mod advice;
mod fetch;
mod plugin_args;
mod report;
mod selection;

use std::process::ExitCode;

use larder_cache::Module;
use larder_fetcher::{Approval, Code};
use larder_plugins::Redactor;
use larder_preflight::{Interface, Report, Runner, Stage, Target, Verdict};

use self::{
    fetch::Fetchers,
    plugin_args::PluginArgs,
    report::{Checked, print_problem},
    selection::Subject,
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
    terms: PullArgs,

    #[command(flatten)]
    output: Output,
}

/// Reads what it needs from disk, and returns the work for the runtime.
pub(in crate::cli) fn prepare(
    args: Args,
    config: &Config,
) -> anyhow::Result<impl Future<Output = anyhow::Result<ExitCode>> + use<>> {
    let subjects = selection::select(&args, config)?;
    let names_a_file =
        args.module.is_some() && subjects.iter().all(|it| it.request.source.is_file());
    let fetchers = Fetchers::new(config, names_a_file)?;
    let preflight = config.preflight.as_ref().map(|preflight| {
        let runner = preflight.runner()?;
        let runner = if args.fresh {
            runner
        } else {
            // The runner creates no parent. If this fails, the check only stores nothing.
            let _ = std::fs::create_dir_all(&config.cache_dir);
            runner.storing_in(config.cache_dir.join("trials"))
        };
        anyhow::Ok((preflight.target.clone(), runner))
    });
    let checker = Checker { args, fetchers, preflight: preflight.transpose()? };
    Ok(async move { checker.check_all(&subjects).await })
}

struct Checker {
    args: Args,
    fetchers: Fetchers,
    /// `None` under `host: none`.
    preflight: Option<(Target, Runner)>,
}

impl Checker {
    async fn check_all(&self, subjects: &[Subject]) -> anyhow::Result<ExitCode> {
        let (output, are_several) = (self.args.output, subjects.len() > 1);
        let mut outcomes = Vec::new();
        for subject in subjects {
            outcomes.push(match self.check(subject).await? {
                Ok(checked) => {
                    let gap = if are_several { "\n" } else { "" };
                    output.result(&checked.json(), format_args!("{checked}{gap}"))?;
                    Some(checked.report.verdict)
                }
                Err(problem) => print_problem(output, subject, problem).map(|()| None)?,
            });
        }
        let count = |outcome| outcomes.iter().filter(|it| **it == outcome).count();
        let [passed, failed, inconclusive] =
            [Verdict::Pass, Verdict::Fail, Verdict::Inconclusive].map(Some).map(count);
        let unchecked = count(None);
        if are_several {
            output.summary(format_args!(
                "{passed} passed, {failed} failed, {inconclusive} inconclusive, {unchecked} not checked"
            ))?;
        }
        Ok(exit_code(failed + unchecked == 0 && !(self.args.strict && inconclusive > 0)))
    }

    /// The problem is why there is no verdict.
    async fn check<'a>(
        &self,
        subject: &'a Subject,
    ) -> anyhow::Result<Result<Checked<'a>, Problem>> {
        let (module, approval, (interface, mut report)) =
            match self.fetchers.fetch(&subject.request).await {
                Ok((module, approval)) => {
                    let result = self.examine(&module, subject).await?;
                    (Some(module), approval, result)
                }
                Err(error)
                    if matches!(
                        error.code(),
                        Code::InvalidModule | Code::NoModule | Code::TooLarge
                    ) =>
                {
                    let report = Report::new(Verdict::Fail, Stage::Validate, error.to_string());
                    (None, Approval::default(), (None, report))
                }
                Err(error) => return Ok(Err(error.into())),
            };
        if report.could_not_run {
            return Ok(Err(Problem::new(Code::Unavailable, report.reason)));
        }
        let advice = advice::for_report(subject, &report);
        if subject.declared.is_some() {
            // The file may hold secrets, and this output often goes to the log of a CI job.
            let redactor = Redactor::new(&subject.plugin);
            report.logs.iter_mut().for_each(|line| *line = redactor.apply(line));
            // Only such a reason names what the plugin asked for, such as a header.
            if report.verdict == Verdict::Inconclusive {
                report.reason = redactor.apply(&report.reason);
            }
        }
        let escapes_rules =
            self.fetchers.is_under_rules && module.is_some() && approval == Approval::default();
        Ok(Ok(Checked { subject, module, approval, escapes_rules, interface, report, advice }))
    }

    async fn examine(
        &self,
        module: &Module,
        subject: &Subject,
    ) -> anyhow::Result<(Option<Interface>, Report)> {
        let Some((target, runner)) = &self.preflight else {
            let reason = "it is valid WebAssembly, and `host: none` asks for no more";
            return Ok((None, Report::new(Verdict::Pass, Stage::Validate, reason)));
        };
        let (path, owned) = (module.path.clone(), target.clone());
        let interface = tokio::task::spawn_blocking(move || owned.check(&path)).await??;
        let report = if interface.problems.is_empty() {
            runner.trial(&module.path, &subject.plugin).await
        } else {
            Report::new(Verdict::Fail, Stage::Interface, format!("it does not fit {target}"))
        };
        Ok((Some(interface), report))
    }
}
